"""What every backend must compute, on whatever device is here. Only its own refusal skips a case."""

import itertools
from dataclasses import replace

import pytest
import torch

from fp8dispatch import fp8_gemm
from tests.support import (
    BACKENDS,
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FORMATS,
    FP16,
    FP32,
    GRIDS,
    LAYOUTS,
    SCALINGS,
    Case,
    Problem,
    assert_close,
    assert_equal,
    quantized,
    skip_if_declined,
)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

# Most cases share one ragged shape, so that they share compiled kernels too.
BASE = Case(70, 200, 336)
BLOCKS = replace(BASE, scaling="blockwise")

SHAPES = [
    *(
        Case(*shape, scaling, out_dtype=BF16, out=None)
        for shape in [
            (1, 1, 1),
            (1, 512, 1024),
            (6, 131, 77),
            (129, 257, 129),
            (256, 384, 512),
            (300, 1, 640),
        ]
        for scaling in SCALINGS
    ),
    *(Case(8, 256, k, "blockwise") for k in (64, 192, 320, 640, 12800)),
    *(Case(8, n, 256, "blockwise") for n in (16, 192, 576, 2112)),
    *(
        Case(*shape, scaling, bias=FP32, accumulate=accumulate)
        for shape in [(0, 16, 32), (5, 0, 32), (5, 16, 0)]
        for scaling, accumulate in [("tensorwise", False), ("rowwise", True), ("blockwise", False)]
    ),
]
GRID_MIXES = [
    *(replace(BASE, scaling=scaling) for scaling in GRIDS),
    *(Case(260, 200, 336, scaling) for scaling in ("block_by_group", "block_by_block")),
    *(replace(case, scale_dtype=x) for case in (BASE, BLOCKS) for x in (BF16, FP16, torch.float8_e8m0fnu)),
    *(
        replace(BASE, scaling=x, scale_dtype=float)
        for x in ("tensorwise", "tensor_by_row", "group_by_tensor")
    ),
]
FORMAT_PAIRS = [
    replace(BASE, scaling=SCALINGS[(index + index // 4) % 4], formats=pair)
    for index, pair in enumerate(itertools.product(FORMATS, repeat=2))
]
EPILOGUES = [
    *(replace(BASE, out_dtype=dtype, bias=BF16) for dtype in (BF16, FP16, FP32, *FORMATS)),
    *(replace(BASE, out_dtype=BF16, bias=dtype) for dtype in (FP16, FP32, torch.float64, E4M3)),
    *(
        replace(case, out_dtype=x, bias=FP32, accumulate=True)
        for case in (BASE, BLOCKS)
        for x in (BF16, FP32)
    ),
    replace(BASE, out_dtype=FP16),
    replace(BASE, out_dtype=FP16, accumulate=True),
    replace(BASE, scaling="tensorwise", out_dtype=E4M3, scale_dtype=float, out=None),
    replace(BLOCKS, out_dtype=E4M3, out="odd_pitch"),
    *(replace(BASE, scaling=scaling, out_dtype=BF16, fast_accum=True) for scaling in SCALINGS),
]
STRIDES = [
    *(
        replace(case, bias=BF16, out_dtype=BF16, **{argument: layout})
        for argument, case in [
            ("a", BASE),
            ("b", BLOCKS),
            ("vectors", BASE),
            ("vectors", BLOCKS),
            ("out", BASE),
        ]
        for layout in LAYOUTS[1:]
    ),
    Case(4, 256, 256, a="padded", out="padded"),
    Case(4, 131, 250, "groupwise", a="padded", b="padded", out="stepped", accumulate=True),
]
ACCURACY = [
    *(Case(64, 256, 4096, x, values=values) for x in SCALINGS for values in ("normal", "same_sign")),
    *(Case(m, 128, 32768, values="same_sign") for m in (2, 64)),
    replace(BASE, values="normal", out_dtype=BF16, bias=BF16),
    replace(BASE, values="same_sign", out_dtype=BF16, fast_accum=True),
]
CASES = list(dict.fromkeys(SHAPES + GRID_MIXES + FORMAT_PAIRS + EPILOGUES + STRIDES + ACCURACY))
SANITIZED = [
    *(Case(m, 131, 272, x, out_dtype=BF16, bias=BF16) for m in (3, 133) for x in SCALINGS),
    Case(3, 77, 2200, "blockwise", out_dtype=BF16, a="padded", b="padded", out="odd_pitch", accumulate=True),
    Case(133, 131, 77, out_dtype=BF16, a="offset", b="transposed", vectors="stepped", out="transposed"),
    Case(133, 136, 272, "groupwise", out_dtype=BF16, vectors="transposed", out="padded"),
    Case(133, 131, 100, "blocks_of_32", out_dtype=E4M3, a="stepped", b="odd_pitch", out="offset"),
]


def run(backend, *operands, **options):
    arguments = dict(zip(("a", "b", "scale_a", "scale_b"), operands, strict=False)) | options
    skip_if_declined(backend, **arguments)
    return fp8_gemm(**arguments, backend=backend)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_result(backend, case):
    problem = Problem(case)
    problem.check(run(backend, **problem.arguments()))


@pytest.mark.sanitizer
@pytest.mark.parametrize("case", SANITIZED, ids=str)
def test_stays_inside_its_tensors(backend, case):
    problem = Problem(case, frugal=True)
    problem.check(run(backend, **problem.arguments()))


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_stays_inside_a_long_scale_vector(backend):
    m, n, k = 8352, 1536, 4096
    a, b = (torch.full((rows, k), 0x38, dtype=torch.uint8).to(DEVICE).view(E4M3) for rows in (m, n))  # ones
    scale_a, scale_b = 2.0 ** (torch.arange(m)[:, None] % 5), 2.0 ** (torch.arange(n)[None] % 3)
    result = run(backend, a, b.t(), scale_a.to(DEVICE), scale_b.to(DEVICE))
    assert torch.equal(result.cpu(), (k * scale_a * scale_b).to(BF16))


def full(shape, value, dtype=E4M3):
    return torch.full(shape, value, device=DEVICE, dtype=FP32).to(dtype)


def test_scale_grid_is_not_read_as_padded_or_transposed(backend):
    scale_b = torch.tensor([[1.0, 4.0], [2.0, 8.0]], device=DEVICE)
    result = run(backend, full((4, 256), 1), full((256, 256), 1).t(), full((4, 2), 1, FP32), scale_b)
    assert_equal(result, torch.cat([full((4, 128), 384, BF16), full((4, 128), 1536, BF16)], 1))


def test_long_sums_are_promoted(backend):
    result = run(backend, full((512, 8192), 1 / 32, E5M2), full((512, 8192), 3, E5M2).t(), 1.0, 1.0)
    assert_equal(result, full((512, 512), 768, BF16))


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_byte_keeps_its_value(backend, dtype, side):
    """Each is alone in its row, so subnormals are not lost in a sum, and NaN spoils no other."""
    data = torch.zeros(256, 128, dtype=torch.uint8)
    data[:, 5] = torch.arange(256)
    values = data.view(dtype)[:, 5].float()
    data, ones = data.view(dtype).to(DEVICE), full((16, 128), 1)
    operands = (data, ones.t()) if side == "a" else (ones, data.t())
    result = run(backend, *operands, 1.0, 1.0, out_dtype=FP32).cpu()
    result, finite = result if side == "a" else result.t(), values.isfinite()
    assert_equal(result[finite], values[finite, None].expand(-1, 16))
    assert not result[~finite].isfinite().any()


@pytest.mark.parametrize("case", [BASE, BLOCKS, replace(BASE, out_dtype=E4M3), Case(6, 200, 2048)], ids=str)
def test_nan_stays_in_its_row_and_column(backend, case):
    arguments = Problem(case).arguments()
    expected = run(backend, **arguments).float().clone()
    arguments["a"].view(torch.uint8)[3, -1] = arguments["b"].view(torch.uint8)[0, 130] = 0x7F
    expected[3] = expected[:, 130] = torch.nan
    assert_equal(run(backend, **arguments).float(), expected)


def test_scales_are_not_rounded(backend):
    scale_a, scale_b = full((16, 1), 1 + 2**-12, FP32), full((1, 16), 1 + 2**-11, FP32)
    result = run(backend, full((16, 128), 1), full((16, 128), 1).t(), scale_a, scale_b, out_dtype=FP32)
    assert_equal(result, 128 * scale_a * scale_b)


@pytest.mark.parametrize("added", ["bias", "out"])
def test_result_is_rounded_once(backend, added):
    """257 is halfway between two bf16 values: rounded first, and again after adding 1, it would give 256."""
    a, b, ones = full((16, 272), 1), full((16, 272), 1), full((16, 16), 1, BF16)
    a.view(torch.uint8)[:, 257:] = 0
    options = {"bias": ones[0]} if added == "bias" else {"out": ones, "accumulate": True}
    assert_equal(run(backend, a, b.t(), 1.0, 1.0, **options), full((16, 16), 258, BF16))


@pytest.mark.parametrize("case", [Case(8, 256, 12800, "blockwise"), Case(8, 256, 12800), BASE], ids=str)
def test_runs_give_the_same_bits(backend, case):
    arguments = Problem(replace(case, values="normal", out=None)).arguments()
    first = run(backend, **arguments)
    assert all(torch.equal(fp8_gemm(**arguments, backend=backend), first) for _ in range(5))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_unquantized_operands(backend, scaling):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 336, generator=generator).to(DEVICE, BF16) for rows in (70, 200))
    x[5], bias = 0, w[:, 0].contiguous()
    a, b = quantized(x, w, scaling)
    result = run(backend, x, w.t(), bias=bias, scaling=scaling)
    assert_close(result, a @ b.t() + bias, a, b)
    assert_equal(result[5], bias)
