"""The forms in which arguments may come, and the errors for those that are malformed."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8dispatch import dequantize, explain, fp8_gemm, quantize
from tests.support import BF16, CPU, DEVICE, E4M3, FP16, FP32, META, Case, Problem, assert_close, assert_equal


def ones(*shape, dtype=FP32, device=CPU):
    return torch.ones(shape, device=device).to(dtype)


def fp8(*shape):
    return ones(*shape, dtype=E4M3)


WELL_FORMED = {"a": fp8(4, 256), "b": fp8(256, 48), "scale_a": 1.0, "scale_b": 1.0}
LONG = {"a": fp8(32, 4096), "b": fp8(4096, 32)}  # 32 rows, 32 columns, and 32 blocks along K
MALFORMED = [
    ({"a": np.ones((4, 256))}, TypeError, "a must be a tensor, not ndarray"),
    ({"a": ones(4, 256, dtype=torch.int8)}, TypeError, "a is int8; it must be one of float8_e4m3fn"),
    ({"a": ones(4, 256, dtype=torch.float64), "scale_a": None}, TypeError, "a is float64"),
    ({"a": ones(4, 256).to_sparse(), "scale_a": None}, TypeError, "sparse"),
    ({"a": fp8()}, ValueError, r"a must be \[..., K\]"),
    ({"b": fp8(2, 256, 48)}, ValueError, r"b \[K, N\]"),
    ({"b": fp8(48, 256)}, ValueError, r"passed as w.t\(\)"),
    ({"b": fp8(128, 48)}, ValueError, r"b must be \[256, N\], not \[128, 48\]"),
    ({"b": fp8(256, 48).to(META)}, ValueError, "b is on meta but a is on cpu"),
    ({"scale_a": None}, ValueError, "needs scale_a"),
    ({"scale_b": None}, ValueError, "needs scale_b"),
    ({"a": ones(4, 256, dtype=BF16)}, ValueError, "takes no scale_a"),
    ({"a": (fp8(4, 256), 1.0)}, ValueError, "no further scale_a"),
    ({"b": (fp8(256, 48), 1.0, 1.0), "scale_b": None}, ValueError, r"must be \(data, scale\)"),
    ({"scale_a": "1"}, TypeError, "scale_a must be a tensor or a float, not str"),
    ({"scale_a": True}, TypeError, "not bool"),
    ({"scale_a": ones(4, 1, dtype=torch.uint8)}, TypeError, "scale_a is uint8"),
    ({"scale_a": ones(3, 1)}, ValueError, "Along M it may have 1 or 4"),
    ({"scale_a": ones(4, 3)}, ValueError, r"along K 1 or 2 \(blocks of 128\)"),
    ({"scale_a": ones(256)}, ValueError, r"one scale for each row is \[4, 1\]"),
    ({"scale_a": ones(4, 256)}, ValueError, "each element of K"),
    ({"scale_b": ones(256, 1)}, ValueError, "each element of K"),
    ({"scale_b": ones(48, 1)}, ValueError, r"is a .t\(\) missing"),
    ({"scale_b": ones(47)}, ValueError, r"\[N\] = \[48\]"),
    ({"b": fp8(256, 384), "scale_b": ones(3, 2)}, ValueError, r"is a .t\(\) missing"),
    (LONG | {"scale_b": ones(32, 1)}, ValueError, r"Pass it as \[1, 32\]"),
    (LONG | {"scale_a": ones(1, 32)}, ValueError, r"Pass it as \[32, 1\]"),
    (LONG | {"a": fp8(4, 32, 4096), "scale_a": ones(4, 32)}, ValueError, r"Pass it as \[4, 32, 1\]"),
    ({"bias": ones(4, 48)}, ValueError, r"bias must be \[N\] = \[48\]"),
    ({"bias": ones(48, dtype=torch.int32)}, TypeError, "bias is int32"),
    ({"bias": 1.0}, TypeError, "bias must be a tensor"),
    ({"out_dtype": torch.float64}, TypeError, "out_dtype is torch.float64"),
    ({"out_dtype": [BF16]}, TypeError, "out_dtype is"),
    ({"out_dtype": BF16}, ValueError, "out is float32 but out_dtype is"),
    ({"out": ones(48, 4)}, ValueError, r"out must be \[4, 48\]"),
    ({"out": fp8(4, 48)}, ValueError, "needs out_scale"),
    ({"out": fp8(4, 48), "out_scale": ones(4, 1)}, ValueError, "one element"),
    (
        {"out": fp8(4, 48), "out_scale": 1.0, "accumulate": True},
        ValueError,
        "accumulate=True needs an out of",
    ),
    ({"out_scale": 1.0}, ValueError, "out_scale is for an FP8 output"),
    ({"out": None, "accumulate": True}, ValueError, "no out was given"),
    ({"fast_accum": "no"}, TypeError, "True or False"),
    ({"scaling": "per_token"}, ValueError, "choose from tensorwise, rowwise"),
    ({"backend": "cublas"}, ValueError, "unknown backend 'cublas'; choose from auto"),
    ({"backend": 0}, TypeError, "backend must be a name"),
]


@pytest.mark.parametrize("function", [fp8_gemm, explain])
@pytest.mark.parametrize(("change", "error", "message"), MALFORMED, ids=[x[2] for x in MALFORMED])
def test_malformed_call(function, change, error, message):
    out = torch.zeros(4, 48)
    arguments = WELL_FORMED | {"out": None if "a" in change or "b" in change else out} | change
    with pytest.raises(error, match=message):
        function(**arguments)
    assert not out.any()
    assert out._version == 0


@pytest.mark.parametrize(
    "meant",
    [
        {"scale_b": ones(32, 1), "scaling": "blockwise"},
        {"scale_b": ones(32, 1), "scale_a": ones(32, 32)},
        {"b": quantize(ones(32, 4096), (128, 128)).t(), "scale_b": None},
    ],
)
def test_blocks_that_look_transposed_can_be_meant(meant):
    assert_equal(fp8_gemm(**WELL_FORMED | LONG | meant), torch.full((32, 32), 4096, dtype=BF16))


def test_every_spelling_of_rowwise_scales():
    problem = Problem(Case(6, 40, 64, out=None))
    a, b, scale_a, scale_b, *_ = problem.arguments().values()
    for operands in [
        (a, b, scale_a[:, 0], scale_b[0]),
        ((a, scale_a), (b, scale_b)),
        (a.view(2, 3, 64), b, scale_a.view(2, 3, 1), scale_b),
        (a.view(2, 3, 64), b, scale_a.view(6), scale_b),
        (a.view(2, 3, 64), b, scale_a, scale_b),
        [torch.nn.Parameter(x, requires_grad=False) for x in (a, b, scale_a, scale_b)],
    ]:
        problem.check(fp8_gemm(*operands, out_dtype=FP32).view(6, 40))
    assert_equal(fp8_gemm(a[2], b, scale_a[2], scale_b, out_dtype=FP32), problem.expected[2].float())


@pytest.mark.parametrize(
    "scale",
    [2, 2.0, np.float32(2), np.float64(2), torch.tensor(2.0), *(2 * ones(*[1] * rank) for rank in (1, 2, 3))],
    ids=repr,
)
def test_every_spelling_of_one_scale(scale):
    a, b = fp8(4, 16).to(DEVICE), fp8(8, 16).to(DEVICE).t()
    for given_scale in (scale, scale.to(DEVICE) if isinstance(scale, torch.Tensor) else scale):
        assert_equal(fp8_gemm(a, b, given_scale, given_scale), 64 * ones(4, 8, dtype=BF16))


def test_a_plan_does_not_keep_a_number():
    a, b = fp8(4, 16).to(DEVICE), fp8(8, 16).to(DEVICE).t()
    assert [fp8_gemm(a, b, scale, 1.0)[0, 0].item() for scale in (1.0, 2.0, 0.5)] == [16, 32, 8]


@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
def test_leading_axes_that_are_no_matrix(scaling):
    problem = Problem(Case(6, 40, 256, scaling, accumulate=True))
    arguments = problem.arguments()
    swapped = {name: arguments[name].view(2, 3, -1).transpose(0, 1) for name in ("a", "scale_a", "out")}
    assert fp8_gemm(**arguments | swapped) is swapped["out"]
    problem.check(arguments["out"])


def test_output_dtype_defaults():
    x, w8 = ones(4, 16, dtype=FP16), quantize(ones(8, 16), "row").t()
    assert fp8_gemm(quantize(x, "row"), w8).dtype == BF16
    assert fp8_gemm(quantize(x, "row"), ones(16, 8)).dtype == BF16
    assert fp8_gemm(x, w8).dtype == FP16
    assert fp8_gemm(x, w8, out=ones(4, 8)).dtype == FP32


@pytest.mark.parametrize(("weight", "chosen"), [("tensor", "row"), ("row", "row"), ((128, 128), (1, 128))])
def test_an_unquantized_operand_follows_the_other(weight, chosen):
    generator = torch.Generator().manual_seed(0)
    x, w = (1000 * torch.randn(rows, 320, generator=generator).to(DEVICE) for rows in (6, 200))
    w8 = quantize(w, weight)
    a, b = dequantize(*quantize(x, chosen), torch.float64), dequantize(*w8, torch.float64)
    assert_close(fp8_gemm(x, w8.t()), a @ b.t(), a, b)


@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=str)
@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "blockwise"])
def test_empty_unquantized_operands(shape, scaling):
    m, n, k = shape
    x, w, bias = (ones(*size, device=DEVICE) for size in ((m, k), (k, n), (n,)))
    assert_equal(fp8_gemm(x, w, bias=bias, scaling=scaling), ones(m, n))


def test_out_must_not_overlap_itself():
    with pytest.raises(ValueError, match="out overlaps itself"):
        fp8_gemm(**WELL_FORMED, out=ones(1, 48).expand(4, 48))


@pytest.mark.parametrize("name", ["a", "scale_a", "bias"])
def test_out_must_not_overlap_an_input(name):
    out = ones(4, 16)
    shared = {"a": out, "scale_a": out[:, :1], "bias": out[3]}[name]
    arguments = {"a": fp8(4, 16), "scale_a": None if name == "a" else 1.0, "b": ones(16, 16), name: shared}
    fp8_gemm(**arguments, out=ones(4, 16))  # the plan is warm, and the addresses are still checked
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        fp8_gemm(**arguments, out=out)
    assert_equal(out, ones(4, 16))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8), st.integers(1, 2)), min_size=2, max_size=2))
def test_windows_of_one_buffer_are_refused_only_if_they_overlap(corners):
    buffer, cells = ones(12, 12), torch.arange(144).view(12, 12)
    first, second = ((slice(y, y + 3 * step, step), slice(x, x + 4)) for y, x, step in corners)
    overlap = bool(set(cells[first].flatten().tolist()) & set(cells[second].flatten().tolist()))
    try:
        result = fp8_gemm(buffer[first], ones(4, 4), out=buffer[second])
    except ValueError:
        assert overlap or corners[0][2] != corners[1][2]  # interleaving at two pitches is not worked out
    else:
        assert not overlap
        torch.testing.assert_close(result, 4 * ones(3, 4))
