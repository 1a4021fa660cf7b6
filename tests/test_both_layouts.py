"""`quantize_both` and `quantizing_gemm` give what `quantize` and `fp8_gemm` give."""

import pytest
import torch

from fp8dispatch import explain, fp8_gemm, quantize
from fp8dispatch.activations import quantizing_gemm
from fp8dispatch.both_layouts import Cast, quantize_both
from fp8dispatch.formats import E5M2
from fp8dispatch.grid import WHOLE
from tests.support import DEVICE

BLOCKS = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), (1, 128): (1, 128), (128, 128): (128, 128)}


def assert_same(ours, wanted):
    assert ours.data.dtype == wanted.data.dtype
    assert torch.equal(ours.data.view(torch.uint8), wanted.data.view(torch.uint8))
    assert torch.equal(ours.scale, wanted.scale)


@pytest.mark.parametrize("granularity", BLOCKS)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (130, 259)])
def test_both_results_are_those_of_quantize(granularity, shape):
    x = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    plain, transposed = quantize_both(x, Cast(BLOCKS[granularity]), Cast(BLOCKS[granularity], E5M2))
    assert_same(plain, quantize(x, granularity))
    assert_same(transposed, quantize(x.t().contiguous(), granularity, dtype=E5M2))
    assert not plain.data.requires_grad
    assert not plain.scale.requires_grad
    assert plain.data.stride(0) % 16 == transposed.data.stride(0) % 16 == 0
    skipped, alone = quantize_both(x, None, Cast(BLOCKS[granularity], E5M2))
    assert skipped is None
    assert_same(alone, transposed)


def test_the_results_need_no_copy():
    plain, transposed = quantize_both(torch.randn(33, 70), Cast((1, 128)), Cast((1, 128)))
    for side in (plain, transposed):
        assert "aligned rows" not in str(explain(side, side.t(), target="sm90", backend="cutlass"))


@pytest.mark.parametrize("rows", [0, 7])
def test_a_shard_takes_the_whole_tensors_amax_or_scale(rows):
    whole, cast = torch.randn(20, 40, device=DEVICE), Cast((WHOLE, WHOLE))
    wanted = quantize(whole, "tensor")
    for preset in ({"amax": whole.abs().max()}, {"scale": wanted.scale}):
        plain, transposed = quantize_both(whole[:rows], cast, cast, **preset)
        assert_same(plain, wanted._replace(data=wanted.data[:rows]))
        assert_same(transposed, plain.t())


def test_one_graph_serves_every_size():
    casts = Cast((1, 128)), Cast((1, WHOLE), E5M2)
    torch.library.opcheck(
        torch.ops.fp8dispatch.quantize_both, (torch.randn(3, 130), None, *casts[0], *casts[1], False, False)
    )
    compiled = torch.compile(
        lambda x: quantize_both(x, *casts), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    compiled(torch.randn(5, 300))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(131, 700)
        for ours, wanted in zip(compiled(x), quantize_both(x, *casts), strict=True):
            assert_same(ours, wanted)


@pytest.mark.parametrize(
    "of_x, of_weight", [("tensor", "tensor"), ("tensor", "row"), ("row", "row"), ((1, 128), (128, 128))]
)
@pytest.mark.parametrize("option", [None, "scale", "amax_limit"])
def test_quantizing_gemm_is_its_two_steps(of_x, of_weight, option):
    x, bias = torch.randn(2, 3, 512, device=DEVICE).half(), torch.randn(144, device=DEVICE).half()
    weight = quantize(torch.randn(144, 512, device=DEVICE), of_weight)
    options = {option: torch.tensor(0.004, device=DEVICE) if option == "scale" else 1.5} if option else {}
    wanted = fp8_gemm(quantize(x, of_x, **options), weight.t(), bias=bias, out_dtype=x.dtype)
    assert torch.equal(quantizing_gemm(x, *weight, bias, of_x, **options), wanted)


def test_malformed_calls():
    x, cast = torch.ones(4, 8), Cast((1, WHOLE))
    with pytest.raises(ValueError, match="must be a matrix"):
        quantize_both(x[0], cast, cast)
    with pytest.raises(TypeError, match="x is int32"):
        quantize_both(x.int(), cast, cast)
    with pytest.raises(ValueError, match="must have one element"):
        quantize_both(x, cast, cast, amax=torch.ones(4, 1))


def test_a_lazily_negated_matrix_keeps_its_sign():
    x = torch.randn(40, 72, device=DEVICE)
    results = quantize_both(torch.complex(x, -x).conj().imag, Cast(BLOCKS["row"]), Cast(BLOCKS["row"]))
    for ours, matrix in zip(results, (x, x.t().contiguous()), strict=True):
        assert_same(ours, quantize(matrix, "row"))
