"""The quantizers and the copy kernel, compiled by hiprtc and interpreted, against the reference's bytes."""

import functools
from dataclasses import replace

import pytest
import torch

from fp8dispatch import registry
from fp8dispatch_backends.cutlass.convert import Converters
from tests.conversions import COLUMN, ROW, TENSOR, assert_quantizes, assert_repacks, folding_early, sample
from tests.support import BF16, CPU, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FNUZ, FP16, FP32

pytestmark = pytest.mark.gfx942


def offers_of(method, device):
    """With one processor a small matrix takes the kernels and the loops of a large one."""
    return functools.partial(method, registry.backends()["hip"], device=replace(device, processors=1))


@pytest.mark.parametrize(
    ("dtype", "shape", "layout", "blocks"),
    [
        (BF16, (3, 776), "packed", [ROW]),
        (FP16, (35, 261), "odd_pitch", [(1, 128)]),
        (FP32, (9, 136), "packed", [TENSOR]),
        (BF16, (264, 136), "transposed", [COLUMN]),
        (BF16, (400, 136), "packed", [ROW, ROW]),
        (BF16, (128, 133), "packed", [TENSOR, TENSOR]),
        (BF16, (131, 136), "packed", [(1, 128), (128, 128)]),
    ],
    ids=str,
)
def test_quantizers(gpu, device, dtype, shape, layout, blocks):
    check = functools.partial(assert_quantizes, offers_of(Converters.quantize, device), CPU, dtypes=FNUZ)
    check(sample(*shape, dtype), layout, blocks)
    check(sample(*shape, dtype, non_finite=True), layout, blocks, amax_limit=1.3, power_of_two=True)
    check(sample(*shape, dtype, non_finite=True), layout, blocks, preset="amax")
    assert not any(launched.kernel.metadata[".private_segment_fixed_size"] for launched in gpu.launches)


@pytest.mark.parametrize(
    ("dtype", "shape", "blocks"),
    [
        (BF16, (9, 1031), [ROW]),
        (BF16, (9, 45), [ROW]),
        (BF16, (203, 45), [ROW]),
        (FP32, (59, 141), [(1, 128)]),
        (FP32, (19, 141), [(128, 128)]),
        (BF16, (35, 133), [(1, 128), COLUMN]),
    ],
    ids=str,
)
def test_rows_at_every_offset_touch_no_other_byte(gpu, device, dtype, shape, blocks):
    for layout in ("packed", "odd_pitch"):
        offers = offers_of(Converters.quantize, device)
        assert_quantizes(offers, CPU, sample(*shape, dtype), layout, blocks, dtypes=FNUZ, padded=False)


@pytest.mark.parametrize(("shape", "blocks"), [((400, 24), [COLUMN]), ((19, 400), [ROW, ROW])], ids=str)
def test_folded_maxima(gpu, device, shape, blocks):
    offers = offers_of(Converters.quantize, device)
    with folding_early():
        assert "quantize_fold" in assert_quantizes(offers, CPU, sample(*shape), "packed", blocks, dtypes=FNUZ)


@pytest.mark.parametrize("dtype", [*FNUZ, E4M3], ids=str)
def test_every_bf16(gpu, device, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).view(32, 2048)
    offers = offers_of(Converters.quantize, device)
    assert_quantizes(
        lambda request: offers(request)[:1], CPU, x, "packed", [ROW], dtypes=[dtype], preset="number"
    )


@pytest.mark.parametrize(
    ("shape", "layout", "dtypes"),
    [
        ((131, 261), "packed", (E4M3, E4M3_FNUZ)),
        ((19, 77), "odd_pitch", (E4M3, E4M3)),
        ((131, 136), "transposed", (E5M2, E5M2_FNUZ)),
    ],
    ids=str,
)
def test_repack(gpu, device, shape, layout, dtypes):
    assert_repacks(
        offers_of(Converters.repack, device), CPU, shape, layout, (shape[0], shape[1] + 11), dtypes
    )
