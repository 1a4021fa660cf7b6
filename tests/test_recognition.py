"""A call that differs from an earlier one in anything that its plan depends on is not taken for it."""

import functools
import itertools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch._dynamo.convert_frame import input_codes
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fp8dispatch import UnsupportedError, fp8_gemm, fp8_grouped_gemm, gemm, plan, quantize, recognition
from fp8dispatch.activations import quantizing_gemm
from tests.support import BF16, DEVICE, E4M3, E5M2, FP16, LAYOUTS, Case, Problem

BASE = Case(48, 48, 256, bias=BF16, out_dtype=BF16)
LOOKALIKES = [
    *(replace(BASE, **{name: x}) for name, x in itertools.product(("a", "b", "vectors", "out"), LAYOUTS)),
    *(replace(BASE, scaling=x) for x in ("tensorwise", "blockwise", "groupwise")),
    replace(BASE, scaling="tensorwise", scale_dtype=float),
    replace(BASE, scale_dtype=BF16),
    replace(BASE, formats=(E5M2, E4M3)),
    replace(BASE, bias=FP16),
    replace(BASE, bias=None),
    replace(BASE, out=None),
    replace(BASE, accumulate=True),
]


def test_calls_of_one_shape_keep_their_own_plans():
    for case in itertools.chain.from_iterable((BASE, x, x) for x in LOOKALIKES):
        problem = Problem(case)
        problem.check(fp8_gemm(**problem.arguments()))


def test_a_repeated_call_is_not_described_again():
    weight = quantize(torch.randn(32, 64, device=DEVICE), "row").t()
    first, second = (quantize(torch.randn(8, 64, device=DEVICE), "row") for _ in range(2))
    expected = fp8_gemm(second, weight)
    fp8_gemm(first, weight)
    look_ups = plan.cached_plan.cache_info()
    assert torch.equal(fp8_gemm(second, weight), expected)
    assert plan.cached_plan.cache_info() == look_ups


def test_only_so_many_calls_are_remembered(monkeypatch):
    assert recognition.lookalikes.cache_info().maxsize is not None
    monkeypatch.setattr(recognition, "lookalikes", functools.lru_cache(3)(recognition.lookalikes.__wrapped__))
    for rows in 2 * [*range(1, 9)]:
        assert fp8_gemm(*operands(rows)).eq(64).all()
    assert recognition.lookalikes.cache_info().currsize == 3


def test_a_gradient_is_noticed_after_a_call_without_one():
    x, weight = torch.randn(8, 64, device=DEVICE), torch.randn(64, 32, device=DEVICE)
    assert not fp8_gemm(x, weight).requires_grad
    assert fp8_gemm(x.requires_grad_(), weight).requires_grad


def operands(rows=8, value=1.0):
    """FP8 data and scales whose product is 64 * value everywhere."""
    a, b = (torch.ones(size, 64, device=DEVICE).to(E4M3) for size in (rows, 32))
    return a, b.t(), torch.full((rows, 1), value, device=DEVICE), torch.ones(1, 32, device=DEVICE)


def test_equal_sizes_in_another_shape():
    a, b, scale_a, scale_b = operands()
    for shape in 2 * [(8,), (2, 4), (4, 2)]:
        assert fp8_gemm(a.view(*shape, 64), b, scale_a.view(*shape, 1), scale_b).shape == (*shape, 32)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_a_known_call_takes_new_scales(as_tensors):
    a, b = operands()[:2]
    for scales in (1.0, 1.0, 1.0), (2.0, 4.0, 16.0), (0.5, 2.0, 8.0):
        x, y, z = (torch.tensor(scale, device=DEVICE) if as_tensors else scale for scale in scales)
        result = fp8_gemm(a, b, x, y, out_scale=z, out_dtype=E4M3)
        assert result.float().eq(64 * x * y / z).all()


@pytest.mark.parametrize("moved", range(5))
def test_a_tensor_that_has_lost_its_alignment(moved):
    tensors = [*operands(), torch.ones(32, device=DEVICE)]
    for _ in range(2):
        fp8_gemm(*tensors[:4], bias=tensors[4])
    x = tensors[moved]
    tensors[moved] = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
    look_ups = plan.cached_plan.cache_info()
    assert fp8_gemm(*tensors[:4], bias=tensors[4]).eq(65).all()
    assert plan.cached_plan.cache_info() != look_ups


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_must_intercept_a_call_sees_one_that_is_known():
    tensors = operands()
    for _ in range(2):
        fp8_gemm(*tensors)
    assert "fp8dispatch.gemm" in make_fx(lambda: fp8_gemm(*tensors))().code
    assert "fp8dispatch.gemm" in make_fx(torch.func.functionalize(lambda *x: fp8_gemm(*x)))(*tensors).code
    traced = torch.jit._trace.trace(lambda *x: fp8_gemm(*x), tensors, check_trace=False)
    assert "fp8dispatch::gemm" in str(traced.graph)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward mode"):
        fp8_gemm(*tensors[:3], forward_ad.make_dual(tensors[3], torch.ones_like(tensors[3])))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_a_transform_sees_a_known_call_on_tensors_that_it_has_not_wrapped(transform, monkeypatch):
    tensors, through_torch = operands(), []
    for _ in range(2):
        fp8_gemm(*tensors)
    monkeypatch.setattr(gemm, "gemm_through_torch", lambda *call: through_torch.append(call))
    transform(lambda x: (fp8_gemm(*tensors), x.sum())[1])(torch.ones(2))
    assert len(through_torch) == 1


def test_threads_that_share_a_plan_and_a_stream():
    def run(value):
        tensors = operands(value=value)
        return torch.stack([fp8_gemm(*tensors) for _ in range(300)]).eq(64 * value).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(run, (1.0, 2.0, 3.0, 4.0)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("entry", ["gemm", "quantize", "quantizing_gemm", "grouped"])
def test_dynamo_leaves_the_eager_path_alone_once_it_has_given_up_on_an_entry_point(entry):
    a, b, scale_a, scale_b = operands(rows=11)
    x, offsets = a.to(BF16), torch.tensor([11], dtype=torch.int32, device=DEVICE)
    function, arguments = {
        "gemm": (fp8_gemm, (a, b, scale_a, scale_b)),
        "quantize": (quantize, (x, "row")),
        "quantizing_gemm": (quantizing_gemm, (x, b.t(), scale_b.t(), None, "row")),
        "grouped": (fp8_grouped_gemm, (a, b[None], scale_a, scale_b[None], offsets)),
    }[entry]
    torch.compiler.reset()
    # As after an error: the frame itself runs eagerly, and those that it calls are still compiled.
    given_up = torch.compiler.disable(function, recursive=False)
    compiled = torch.compile(lambda: given_up(*arguments), backend="eager")
    results = compiled(), compiled(), function(*arguments)
    assert all(torch.equal(y[0].float(), results[2][0].float()) for y in results)
    tried = {code.co_name for code in (x() for x in input_codes.seen) if code}
    assert "<lambda>" in tried and not tried & {"find_plan", "_plan", "plan", "signature", "short", "launch"}


def test_dynamo_after_an_error():
    a, b, scale_a, scale_b = operands(rows=13)
    torch.compiler.reset()
    compiled = torch.compile(lambda a: fp8_gemm(a, (b, scale_b)), backend="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(ValueError, match="a pair passed as a"):
            compiled((a, scale_a, None))
        assert all(compiled((a, scale_a)).eq(64).all() for _ in range(2))
    assert not [x for x in caught if "Dynamo" in str(x.message)]
