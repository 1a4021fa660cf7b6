"""The forms that a grouped call takes, its errors, and how it works with the rest of torch."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fp8dispatch import (
    MismatchError,
    UnsupportedError,
    explain,
    fp8_grouped_gemm,
    quantize,
    quantize_groups,
    registry,
)
from fp8dispatch.settings import CHECK
from tests.grouped.support import GroupedCase, GroupedProblem, divisions, spans
from tests.support import BACKENDS, BF16, DEVICE, FP32, GRIDS, SCALINGS, quantized, skip_if_declined

BASE = GroupedCase(70, 200, 336, out_dtype=BF16, offsets=(9, 9, 10, 47, 66))
NAMED = {(None, None): "tensor", (1, None): "row"}


def wide():
    seeded = torch.Generator().manual_seed(0)
    a, w = (torch.randn(shape, generator=seeded).to(DEVICE, BF16) for shape in ((70, 336), (5, 200, 336)))
    a, w = (
        a * torch.arange(1, 71, device=DEVICE)[:, None],
        w * torch.arange(1, 6, device=DEVICE)[:, None, None],
    )
    return a, w, torch.tensor(BASE.offsets, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_group_is_quantized_as_it_would_be_alone(scaling):
    a, w, offsets = wide()
    pair, block = quantize_groups(w.mT, scaling), GRIDS[scaling][1]
    got = fp8_grouped_gemm(a, w.mT, offsets=offsets, scaling=scaling, out_dtype=FP32)
    assert torch.equal(got, fp8_grouped_gemm(a, pair, offsets=offsets, scaling=scaling, out_dtype=FP32))
    assert not got[66:].any()
    for group, rows in enumerate(spans(BASE.offsets, 70)):
        alone = quantize(w[group], NAMED.get(block, block)).t()
        assert torch.equal(pair.data[group].float(), alone.data.float())
        assert torch.equal(pair.scale[group], alone.scale)
        x, y = quantized(a[rows], w[group], scaling)
        assert (got[rows] - x @ y.t()).norm() <= 1e-3 * (x @ y.t()).norm()


def test_scales_and_offsets_in_their_other_forms():
    rowwise = GroupedProblem(replace(BASE, bias=BF16))
    given = rowwise.arguments()
    for change in (
        {"scale_a": given["scale_a"][:, 0], "scale_b": given["scale_b"][:, 0]},
        {"bias": given["bias"][:, None]},
        {"offsets": given["offsets"].long()},
        {"offsets": given["offsets"].repeat_interleave(2)[::2]},
    ):
        rowwise.check(fp8_grouped_gemm(**rowwise.arguments(**change)))
    tensorwise = GroupedProblem(replace(BASE, scaling="tensorwise", scale_a_per_group=True))
    for shape in (5,), (5, 1):
        scales = {name: tensorwise.arguments()[name].view(shape) for name in ("scale_a", "scale_b")}
        tensorwise.check(fp8_grouped_gemm(**tensorwise.arguments(**scales)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_all_groups_share(backend):
    given = GroupedProblem(replace(BASE, out=None)).arguments(backend=backend)
    given["b"] = given["b"][:1].expand(5, -1, -1)
    skip_if_declined(**given)
    expected = fp8_grouped_gemm(
        **given | {"b": given["b"].clone(), "scale_b": torch.full((5,), 2.0).to(DEVICE)}
    )
    for scale in 2.0, torch.tensor(2.0), 2 + empty(1, 1, 200), torch.tensor([2.0], device=DEVICE).expand(5):
        assert torch.equal(fp8_grouped_gemm(**given | {"scale_b": scale}), expected)


def empty(*shape, dtype=FP32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"offsets": None}, TypeError, "offsets must be a tensor"),
        (lambda x: {"offsets": [9, 9, 10, 47, 66]}, TypeError, "offsets must be a tensor"),
        (lambda x: {"offsets": x["offsets"].float()}, TypeError, "int32"),
        (lambda x: {"offsets": x["offsets"][None]}, ValueError, r"offsets must be \[G\]"),
        (lambda x: {"offsets": x["offsets"].to("meta")}, ValueError, "offsets is on meta"),
        (lambda x: {"offsets": empty(6, dtype=torch.int32)}, ValueError, "leading 0"),
        (lambda x: {"offsets": x["out"].view(torch.int32)[0, :5]}, ValueError, "out overlaps offsets"),
        (lambda x: {"b": x["b"].mT}, ValueError, r"w\.mT"),
        (lambda x: {"b": x["b"][0]}, ValueError, r"b \[G, K, N\]"),
        (lambda x: {"scale_b": None}, ValueError, "needs scale_b"),
        (lambda x: {"scale_b": empty(200)}, ValueError, r"\[G, N\] = \[5, 200\]"),
        (lambda x: {"scale_b": empty(5, 2, 3)}, ValueError, "transpose would fit"),
        (lambda x: {"scale_b": empty(3, 8)}, ValueError, "quantize_groups"),
        (lambda x: {"scale_a": empty(6)}, ValueError, "scale_a is"),
        (lambda x: {"a": x["a"][:5], "scale_a": empty(5), "scale_b": empty(5)}, ValueError, "as many groups"),
        (lambda x: {"a": x["a"][:1].expand(600, -1), "scale_a": empty(5, 1)}, ValueError, "blocks of 128"),
        (lambda x: {"bias": empty(200)}, ValueError, r"bias must be \[G, N\]"),
        (lambda x: {"out": empty(66, 200, dtype=BF16)}, ValueError, "out must be"),
        (lambda x: {"scaling": ["rowwise"]}, TypeError, "scaling must be"),
        (lambda x: {"backend": "nowhere"}, ValueError, "unknown backend"),
    ],
)
def test_a_malformed_call_says_why_and_writes_nothing(change, error, message):
    given = GroupedProblem(BASE).arguments()
    with pytest.raises(error, match=message):
        fp8_grouped_gemm(**given | change(given))
    assert given["out"].isnan().all()


class DenseOnly(type(registry.backends()["emulate"])):
    is_reference = False

    def needs(self, request, device):
        return replace(super().needs(request, device), group_axes=())


class OffByOne(type(registry.backends()["emulate"])):
    is_reference = False

    def gemm(self, request, device):
        (offer,) = super().gemm(request, device)
        return [replace(offer, build=lambda: lambda *given: offer.build()(*given[:-1], given[-1] + 1))]


def test_a_backend_without_groups_declines(plant):
    plant("dense", DenseOnly())
    given = GroupedProblem(BASE).arguments(backend="dense")
    assert explain(**given).backend is None
    with pytest.raises(UnsupportedError, match="no kernel for groups"):
        fp8_grouped_gemm(**given)


def test_checking_passes_right_results_and_finds_a_wrong_boundary(plant, monkeypatch):
    monkeypatch.setenv(CHECK, "1")
    problem = GroupedProblem(replace(BASE, scaling="blockwise", bias=BF16, accumulate=True, gap=1))
    problem.check(fp8_grouped_gemm(**problem.arguments()))
    a, w, offsets = wide()
    fp8_grouped_gemm(a, w.requires_grad_().mT, offsets=offsets).sum().backward()
    plant("faulty", OffByOne())
    with pytest.raises(MismatchError, match=r"At \[9, "):
        fp8_grouped_gemm(**problem.arguments(backend="faulty"))


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm90", "sm120", "gfx942"])
def test_every_gpu_has_a_kernel(target):
    a, w, offsets = wide()
    for scaling in SCALINGS:
        explanation = explain(a, w.mT, offsets=offsets, scaling=scaling, target=target)
        assert explanation.backend not in (None, "emulate")
        assert "in 5 groups" in str(explanation) and "quantizes b" in str(explanation)


def test_tensors_without_data():
    a, w, offsets = (x.to("meta") for x in wide())
    assert fp8_grouped_gemm(a, w.mT, offsets=offsets, scaling="blockwise").shape == (70, 200)
    real = wide()
    with FakeTensorMode() as mode:
        a, w, offsets = map(mode.from_tensor, real)
        assert fp8_grouped_gemm(a, quantize_groups(w.mT), offsets=offsets).dtype == BF16


@pytest.mark.parametrize("out", ["padded", None])
def test_compiled_with_dynamic_shapes(out):
    torch.compiler.reset()
    compiled = torch.compile(fp8_grouped_gemm, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in 70, 93:
        problem = GroupedProblem(replace(BASE, m=m, scaling="blockwise", bias=BF16, out=out))
        problem.check(compiled(**problem.arguments()))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_offsets_change_between_replays(backend, scaling):
    cases = divisions(replace(BASE, scaling=scaling))
    problem = GroupedProblem(cases[0])
    given = problem.arguments(backend=backend)
    skip_if_declined(**given)
    fp8_grouped_gemm(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a synchronisation would fail here
        fp8_grouped_gemm(**given)
    for case in cases:
        given["offsets"].copy_(torch.tensor(case.offsets))
        given["out"].fill_(torch.nan)
        graph.replay()
        assert torch.equal(given["out"], fp8_grouped_gemm(**given | {"out": None, "backend": "emulate"}))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS[:3])
def test_a_training_step_never_waits_for_the_device(scaling):
    a, w, offsets = wide()
    leaves = [x.requires_grad_() for x in (a, w, empty(5, 200))]

    def step():
        y = fp8_grouped_gemm(a, w.mT, offsets=offsets, bias=leaves[2], scaling=scaling)
        return torch.autograd.grad(y, leaves, y.detach())

    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "blockwise"])
def test_quantized_groups_need_no_copy_whatever_k_is(scaling):
    a, b = torch.randn(9, 200), quantize_groups(torch.randn(3, 200, 40), scaling)
    offsets = torch.tensor([2, 2, 9], dtype=torch.int32)
    route = explain(a, b, offsets=offsets, scaling=scaling, target="sm90", backend="cutlass").route
    assert b.data.shape == (3, 200, 40)
    assert not route.staging.notes
