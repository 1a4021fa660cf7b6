"""`quantize` against an oracle in numpy, byte for byte, and `dequantize`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8dispatch import dequantize, quantize, quantize_groups
from fp8dispatch.device import probe
from fp8dispatch_backends.emulate import convert
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    FORMATS,
    FP16,
    FP32,
    LAYOUTS,
    assert_equal,
    dequantized,
    place,
)

NAMED = {"tensor": (None, None), "row": (1, None), "column": (None, 1)}
GRANULARITIES = [*NAMED, (1, 128), (128, 1), (128, 128), (1, 32), (64, 64)]
# Mantissa bits, exponent bias, and the number of finite values from zero up.
ENCODINGS = {E4M3: (3, 7, 127), E5M2: (2, 15, 124), E4M3_FNUZ: (3, 8, 128), E5M2_FNUZ: (2, 16, 128)}


def magnitudes(dtype):
    """The value of each non-negative finite byte."""
    bits, bias, count = ENCODINGS[dtype]
    exponent, mantissa = np.divmod(np.arange(count), 2**bits)
    return np.ldexp((exponent > 0) + mantissa / 2**bits, np.maximum(exponent, 1) - bias)


def encode(values, dtype):
    table, size = magnitudes(dtype), np.abs(values).astype(np.float64)
    halfway = (table[:-1] + table[1:]) / 2
    down, up = (np.searchsorted(halfway, size, side) for side in ("left", "right"))
    code = np.where(down % 2, up, down)  # they differ on a tie, which goes to the even one
    negative = np.signbit(values) & ((code > 0) | (dtype in (E4M3, E5M2)))
    return (code + 128 * negative).astype(np.uint8)


def oracle(x, granularity, dtype, amax_limit=None, power_of_two=False):
    x = x.float().cpu().numpy()
    height, width = (
        step or size for step, size in zip(NAMED.get(granularity, granularity), x.shape, strict=True)
    )
    amax = np.maximum.reduceat(np.abs(x), range(0, x.shape[0], height), axis=0)
    amax = np.maximum.reduceat(amax, range(0, x.shape[1], width), axis=1)
    amax = np.minimum(amax, np.float32(amax_limit or np.inf))
    scale = np.maximum(amax / np.float32(magnitudes(dtype)[-1]), np.finfo(np.float32).smallest_normal)
    if power_of_two:
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    inverse = (np.float32(1) / scale).repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
    return encode(x * inverse, dtype), scale


def assert_matches_oracle(x, granularity, dtype=E4M3, **options):
    data, scale = quantize(x, granularity, dtype=dtype, **options)
    expected_data, expected_scale = oracle(x, granularity, dtype, **options)
    assert (data.dtype, data.device, scale.device) == (dtype, x.device, x.device)
    assert_equal(scale, torch.from_numpy(expected_scale))
    assert_equal(data.view(torch.uint8), torch.from_numpy(expected_data))


def sample(rows, columns, dtype=BF16):
    """Values over many binades, with a row of zeros."""
    generator = torch.Generator().manual_seed(rows * columns)
    x = torch.randn(rows, columns, generator=generator) * 2 ** (2 * torch.randn(rows, 1, generator=generator))
    x[rows // 2] *= rows == 1
    return x.to(dtype)


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
@pytest.mark.parametrize(
    ("source", "dtype"), list(zip((BF16, FP16, FP32, BF16), FORMATS, strict=True)), ids=str
)
def test_bytes(granularity, source, dtype):
    assert_matches_oracle(sample(200, 333, source).to(DEVICE), granularity, dtype)


@given(
    st.integers(1, 260),
    st.integers(1, 260),
    st.sampled_from(GRANULARITIES),
    st.sampled_from(LAYOUTS),
    st.sampled_from([None, 1.5]),
    st.booleans(),
)
def test_bytes_for_any_shape_layout_and_option(rows, columns, granularity, layout, amax_limit, power_of_two):
    x = place(sample(rows, columns), layout, DEVICE)
    assert_matches_oracle(x, granularity, amax_limit=amax_limit, power_of_two=power_of_two)


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_bytes_across_bands(monkeypatch, granularity):
    monkeypatch.setattr(convert, "BAND_ELEMENTS", 5000)
    assert_matches_oracle(sample(300, 140), granularity)


@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e37])
def test_bytes_at_the_ends_of_fp32(size):
    assert_matches_oracle(torch.linspace(-size, size, 256).view(2, 128).to(DEVICE), "row")


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_finite_bf16_rounds_to_nearest_even_and_saturates(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16)
    x = x[x.isfinite()]
    data, _ = quantize(x.to(DEVICE), "tensor", dtype=dtype, scale=1.0)
    assert_equal(data.view(torch.uint8), torch.from_numpy(encode(x.float().numpy(), dtype)))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"scale": 1.0}, {"amax_limit": 2.0}, {"power_of_two": True}], ids=str
)
def test_nan_and_inf_come_back_non_finite(dtype, options):
    x = torch.ones(4, 8, device=DEVICE)
    x[0, 1], x[1, 2], x[2, 3] = torch.nan, torch.inf, -torch.inf
    back = dequantize(*quantize(x, "row", dtype=dtype, **options))
    assert not back[~x.isfinite()].isfinite().any()
    assert_equal(back[3], x[3].to(BF16))


def test_a_power_of_two_scale_is_rounded_before_the_data():
    x = torch.tensor([[3.0, 1.5, -0.75, 0.0]], device=DEVICE)
    assert_equal(dequantize(*quantize(x, "row", power_of_two=True), FP32), x)


def test_static_scales():
    x = sample(200, 333).to(DEVICE)
    data, scale = quantize(x, (128, 128))
    given_scale = scale.clone()
    assert_equal(quantize(x, (128, 128), scale=given_scale).data, data)
    assert_equal(quantize(x.t(), (128, 128), scale=given_scale.t()).data, data.t())
    quantize(x, (128, 128), scale=given_scale, power_of_two=True)
    assert_equal(given_scale, scale)
    for one in (0.5, torch.tensor(0.5), torch.tensor([0.5], dtype=BF16, device=DEVICE)):
        pair = quantize(torch.full((3, 2), 500.0, device=DEVICE), "row", dtype=E4M3, scale=one)
        assert (pair.data.float().unique().tolist(), pair.scale.tolist()) == ([448], [[0.5]] * 3)


@pytest.mark.parametrize(
    ("granularity", "shape"),
    [
        ("tensor", (1, 1)),
        ("row", (50, 3, 1)),
        ("column", (1, 200)),
        ((1, 128), (50, 3, 2)),
        ((128, 128), (2, 2)),
    ],
    ids=str,
)
def test_leading_axes_count_as_rows(granularity, shape):
    x = sample(150, 200).to(DEVICE).view(3, 50, 200).transpose(0, 1)
    pair, flat = quantize(x, granularity), quantize(x.reshape(150, 200), granularity)
    assert (pair.scale.shape, pair.data.dtype) == (shape, probe(DEVICE).e4m3)
    assert_equal(dequantize(*pair), dequantize(*flat).view(x.shape))


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
@pytest.mark.parametrize("shape", [(0, 200), (200, 0)], ids=str)
def test_empty(granularity, shape):
    pair = quantize(torch.empty(shape, device=DEVICE), granularity)
    assert pair.scale.isfinite().all()
    assert dequantize(*pair).shape == shape


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_dequantize(granularity):
    pair = quantize(sample(200, 333).to(DEVICE), granularity)
    expected = dequantized(*pair, NAMED.get(granularity, granularity)).float()
    assert_equal(dequantize(*pair, FP32), expected)
    assert_equal(dequantize(*pair.t()), expected.t().to(BF16))


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "blockwise", "groupwise"])
@pytest.mark.parametrize("groups", [1, 3])
def test_a_stack_is_dequantized_and_transposed_matrix_by_matrix(scaling, groups):
    pair = quantize_groups(sample(groups * 200, 333).to(DEVICE).view(groups, 200, 333), scaling)
    expected = torch.stack([dequantize(*matrix) for matrix in zip(*pair, strict=True)])
    assert_equal(dequantize(*pair), expected)
    assert_equal(dequantize(*pair.t()), expected.mT)


X = torch.ones(4, 256)
X8 = X.to(E4M3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(X8, "row"), TypeError, "x is float8_e4m3fn"),
        (lambda: quantize([1.0], "row"), TypeError, "x must be a tensor"),
        (lambda: quantize(X[0, 0], "tensor"), ValueError, "at least one axis"),
        (lambda: quantize(X, "rowwise"), ValueError, "choose 'tensor', 'row'"),
        (lambda: quantize(X, (1, 100)), ValueError, "sides are 1, 32, 64 or 128"),
        (lambda: quantize(X, (1, 1)), ValueError, "unknown granularity"),
        (lambda: quantize(X, "row", dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: quantize(X, "row", scale=0.0), ValueError, "scale must be positive"),
        (lambda: quantize(X, "row", scale=1e60), ValueError, "normal in fp32"),
        (lambda: quantize(X, "row", scale=torch.ones(1, 4)), ValueError, r"the grid \[4, 1\]"),
        (lambda: quantize(X, "row", amax_limit=float("nan")), ValueError, "amax_limit must be positive"),
        (lambda: quantize(X, "row", amax_limit=1.0, scale=1.0), ValueError, "cannot go with a static"),
        (lambda: quantize(X.view(2, 2, 256), (128, 128)).t(), ValueError, "span the matrices"),
        (lambda: dequantize(X, 1.0), TypeError, "data is float32"),
        (lambda: dequantize(X8, None), TypeError, "scale must be a tensor or a float"),
        (lambda: dequantize(X8[0, 0], torch.ones(2)), ValueError, "data has no axis"),
        (lambda: quantize_groups(X[None], ["rowwise"]), ValueError, "unknown scaling"),
        (lambda: dequantize(X8, torch.ones(4, 3)), ValueError, "no grid over data"),
        (lambda: dequantize(X8[:, :4], torch.ones(4)), ValueError, "does not say how it lies"),
    ],
)
def test_malformed_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
