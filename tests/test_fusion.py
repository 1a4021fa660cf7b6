"""With very few rows the SM90 kernel quantizes the activation itself, and must give the two steps' bits."""

import pytest
import torch

from fp8dispatch import Quantized, explain, fp8_gemm, plan, quantize, verify
from fp8dispatch.activations import quantizing_gemm
from fp8dispatch.errors import MismatchError
from fp8dispatch.grid import SCALINGS, grid_shape
from fp8dispatch.settings import CHECK
from fp8dispatch_backends.cutlass.sm90.model import SM_SHARED_BYTES
from tests.conftest import forget_plans
from tests.support import BF16, DEVICE, E4M3, FP16, FP32, assert_equal, bytes_of
from tests.test_overlap import on_hopper, run_behind_a_late_copy

GRANULARITIES = [("tensor", "tensor"), ("row", "row"), ("row", (128, 128)), ((1, 128), (128, 128))]
# Between them: K whole and split, a partial block, one block, and several tiles to a block.
SHAPES = [(1, 4096, 4096), (2, 272, 584), (3, 1000, 2048), (4, 8000, 128), (2, 20000, 648)]


def explained(x, scaling="rowwise", target="sm90"):
    k = (x.data if isinstance(x, Quantized) else x).shape[-1]
    weight = torch.empty(4096, k, dtype=E4M3)
    scale = torch.empty(grid_shape((4096, k), SCALINGS[scaling][1]))
    return explain(x, Quantized(weight, scale).t(), scaling=scaling, target=target)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_decoding_step_is_one_launch(scaling):
    explanation = explained(torch.empty(1, 1, 4096, dtype=BF16), scaling)
    assert explanation.route.quantizes
    assert "quantizing bf16" in str(explanation)
    assert not explanation.preparation


@pytest.mark.parametrize(
    ("x", "target"),
    [
        (torch.empty(5, 1024, dtype=BF16), "sm90"),
        (torch.empty(4, 8192, dtype=BF16), "sm90"),
        (torch.empty(1, 4096, dtype=FP32), "sm90"),
        (torch.empty(1, 4100, dtype=BF16), "sm90"),
        (torch.empty(1, 4097, dtype=BF16)[:, 1:], "sm90"),
        (torch.empty(1, 4096, dtype=BF16), "sm89"),
    ],
)
def test_the_rest_is_quantized_first(x, target):
    explanation = explained(x, target=target)
    assert not explanation.route.quantizes
    assert explanation.preparation


@pytest.mark.parametrize(("scaling", "of_x"), [("rowwise", "row"), ("blockwise", (1, 128))])
def test_behind_a_quantizer_only_the_stages_differ(scaling, of_x):
    """So the sums keep their order, and no second block fits beside one."""
    x = torch.empty(16, 4096, dtype=BF16)
    behind, alone = (explained(a, scaling).route.offer for a in (x, quantize(x, of_x)))
    assert behind.kernel == alone.kernel
    assert behind.schedule._replace(stages=0) == alone.schedule._replace(stages=0)
    sizes = [
        offer.kernel.shared_bytes(offer.schedule.stages, offer.schedule.splits) for offer in (alone, behind)
    ]
    assert sizes[0] < SM_SHARED_BYTES / 2 < sizes[1]


@pytest.fixture
def launches(monkeypatch):
    """Whether each plan that has been built quantizes in its GEMM."""
    found, build = [], plan.registry.build

    def recording(*arguments):
        route, launch = build(*arguments)
        found.append(route.quantizes)
        return route, launch

    forget_plans()
    monkeypatch.setattr(plan.registry, "build", recording)
    return found


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("of_x", "of_weight"), GRANULARITIES)
@pytest.mark.parametrize("option", [pytest.param(None, marks=pytest.mark.sanitizer), "scale", "amax_limit"])
def test_it_gives_the_bits_of_the_two_steps(of_x, of_weight, option, launches):
    options = {option: torch.tensor(0.004, device=DEVICE) if option == "scale" else 1.5} if option else {}
    for m, n, k in SHAPES:
        weight, bias = quantize(torch.randn(n, k, device=DEVICE), of_weight), torch.randn(n, device=DEVICE)
        for dtype, special in (BF16, 0.0), (FP16, 300.0), (BF16, torch.nan), (FP16, -torch.inf):
            buffer = torch.full((m, k + 8), torch.nan, dtype=dtype, device=DEVICE)
            x = buffer[:, :k].copy_(torch.randn(m, k) * torch.logspace(-2, 1, m)[:, None])
            x[-1, -130:] = special
            launches.clear()
            got = quantizing_gemm(x, *weight, bias, of_x, out_dtype=FP32, backend="cutlass", **options)
            assert not launches or any(launches)
            a = quantize(x, of_x, **options)
            assert_equal(
                got, fp8_gemm(a, weight.t(), bias=bias, out_dtype=FP32, backend="cutlass"), (m, n, k)
            )


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize(("of_x", "of_weight"), GRANULARITIES[1::2])
@pytest.mark.parametrize("late", ["x", "scale"])
def test_it_waits_for_its_predecessor(of_x, of_weight, late, graphed):
    weight, results = quantize(torch.randn(272, 1024, device=DEVICE), of_weight), []
    x = torch.randn(2, 1024, dtype=BF16, device=DEVICE)
    scale = torch.full((4,), 0.01, device=DEVICE)[:1] if late == "scale" else None

    def call():
        results.append(quantizing_gemm(x, *weight, None, of_x, scale, out_dtype=FP32, backend="cutlass"))

    call()
    buffer = bytes_of(x if scale is None else scale)
    true = buffer.clone()
    buffer.fill_(0xFF)
    run_behind_a_late_copy(true, buffer, call, graphed)
    assert torch.equal(*results)


@pytest.mark.gpu
@on_hopper
def test_the_check_covers_it(monkeypatch, launches):
    monkeypatch.setenv(CHECK, "1")
    x, weight = torch.randn(1, 512, dtype=BF16, device=DEVICE), torch.randn(272, 512, device=DEVICE)
    fp8_gemm(x, quantize(weight, "row").t(), out_dtype=FP32, backend="cutlass")
    assert any(launches)

    def with_other_data(launch, *rest):
        return verify.verified(lambda a, *others: launch(-a, *others), *rest)

    monkeypatch.setattr(plan, "verified", with_other_data)
    forget_plans()
    with pytest.raises(MismatchError, match="quantizing bf16"):
        fp8_gemm(x, quantize(weight, "row").t(), out_dtype=FP32, backend="cutlass")


@pytest.mark.parametrize(("of_x", "of_weight"), GRANULARITIES[1::2])
def test_a_compiled_graph_keeps_the_steps_together(of_x, of_weight):
    weight, graphs = quantize(torch.randn(144, 256, device=DEVICE), of_weight), []
    x = torch.randn(2, 256, dtype=BF16, device=DEVICE)
    compiled = torch.compile(
        lambda x: quantizing_gemm(x, *weight, None, of_x),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    assert torch.equal(compiled(x), quantizing_gemm(x, *weight, None, of_x))
    assert graphs[0].code.count("torch.ops.fp8dispatch.") == 1
