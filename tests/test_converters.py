"""Every offer of the NVIDIA quantizers and copy kernel writes the reference's bytes, and nothing else."""

import functools
from dataclasses import replace

import pytest
import torch

from fp8dispatch import dequantize, fp8_gemm, quantize, registry
from fp8dispatch.both_layouts import Cast, quantize_both
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import probe
from tests import conversions
from tests.conversions import COLUMN, ROW, TENSOR, sample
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
    bytes_of,
)
from tests.test_overlap import on_hopper, run_behind_a_late_copy

TARGET = probe(DEVICE)
BLOCKS = [TENSOR, ROW, COLUMN, (1, 128), (128, 1), (128, 128), (1, 32), (64, 1), (32, 64)]
PAIRS = [(x, x) for x in (TENSOR, ROW, (1, 128), (128, 128))] + [(ROW, (1, 128)), (TENSOR, ROW), (None, ROW)]
SINGLES_AND_PAIRS = [(block, None) for block in BLOCKS] + PAIRS
gpu = pytest.mark.gpu


def offers(request, processors=None):
    """With fewer processors a small matrix takes the kernels and the loops of a large one."""
    if TARGET.vendor == "amd":
        pytest.skip("needs an NVIDIA GPU")
    backend = registry.backends()["cutlass"]
    method = backend.repack if isinstance(request, RepackRequest) else backend.quantize
    return method(request, replace(TARGET, processors=processors or TARGET.processors))


def assert_quantizes(*arguments, processors=None, **options):
    return conversions.assert_quantizes(
        functools.partial(offers, processors=processors), DEVICE, *arguments, **options
    )


@gpu
@pytest.mark.parametrize("blocks", SINGLES_AND_PAIRS, ids=str)
def test_every_shape(blocks):
    for shape in [(1, 1), (1, 264), (264, 1), (9, 7), (130, 24), (16, 1024), (259, 264), (136, 261)]:
        for padded in (True, False):
            assert_quantizes(sample(*shape), "packed", blocks, padded=padded)
    assert_quantizes(sample(400, 648), "packed", blocks, processors=1)


@gpu
@pytest.mark.parametrize("blocks", [(TENSOR, None), (ROW, None), ((1, 128), None), (ROW, (1, 128))], ids=str)
@pytest.mark.parametrize(("source", "dtypes"), [(FP16, (E5M2, E4M3)), (FP32, (E4M3, E5M2))], ids=str)
def test_every_layout_and_type(blocks, source, dtypes):
    for layout in LAYOUTS:
        assert_quantizes(sample(136, 144, source), layout, blocks, dtypes=dtypes)


@gpu
@pytest.mark.parametrize("blocks", SINGLES_AND_PAIRS, ids=str)
def test_every_option_with_values_that_are_not_finite(blocks):
    presets = ["number", "amax"] + ["grid"] * (None in blocks)
    for options in [{}, {"amax_limit": 1.3}, *({"preset": x} for x in presets)]:
        for flag in (False, True):
            assert_quantizes(
                sample(130, 136, non_finite=flag), "packed", blocks, power_of_two=not flag, **options
            )


@gpu
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("source", [BF16, FP16], ids=str)
def test_every_value_of_the_source(source, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(source).view(512, 128)
    for preset in (None, "number"):
        assert_quantizes(x, "packed", [ROW], dtypes=[dtype], preset=preset)


@gpu
@pytest.mark.parametrize("columns", [264, 4096, 4097, 7168, 14336, 28672, 65536])
def test_a_row_is_read_once(columns):
    for processors in (None, 1):
        assert "quantize_segments" in assert_quantizes(
            sample(3, columns), "packed", [ROW], processors=processors
        )


@gpu
@pytest.mark.parametrize(("shape", "block"), [((2, 70000), ROW), ((9000, 16), COLUMN), ((300, 2048), TENSOR)])
def test_scales_with_many_partial_maxima(shape, block):
    assert "quantize_maxima" in assert_quantizes(sample(*shape), "packed", [block])


@gpu
@pytest.mark.parametrize("blocks", [[COLUMN], [ROW, ROW], [TENSOR, ROW], [(1, 128), ROW]], ids=str)
def test_the_maxima_of_a_narrow_matrix_are_folded(blocks):
    assert "quantize_fold" in assert_quantizes(sample(250_000, 9, non_finite=True), "packed", blocks)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(1100, 136), (133, 1100)], ids=str)
def test_a_fold_takes_the_longer_side(shape):
    with conversions.folding_early():
        assert "quantize_fold" in assert_quantizes(sample(*shape), "packed", [ROW, ROW], processors=6)


@gpu
@pytest.mark.parametrize("processors", [None, 1])
def test_the_maximum_of_unaligned_rows_may_lie_anywhere(processors):
    for place in (0, 128 * 261, -1):
        x = sample(256, 261)
        x.view(-1)[place] = 1e9
        assert_quantizes(x, "packed", [TENSOR, TENSOR], processors=processors)


@gpu
@pytest.mark.parametrize("blocks", [[ROW], [(1, 128)], [(128, 128)], [COLUMN], [(1, 128), (1, 128)]], ids=str)
def test_rows_at_every_offset(blocks):
    for columns in (33, 1031, 1036, 1039):
        for layout in ("packed", "odd_pitch"):
            for processors in (None, 1):
                assert_quantizes(sample(35, columns), layout, blocks, padded=False, processors=processors)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("block", [ROW, (1, 128), (1, 32)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_block_takes_several_short_rows(dtype, block):
    for rows, columns, task in (
        (1031, 9, "spans"),
        (259, 120, "spans"),
        (43, 507, "spans"),
        (43, 577, "segments"),
    ):
        for flag in (False, True):
            x = sample(rows, columns, dtype, non_finite=flag)
            for layout, wanted in (("packed", task), ("odd_pitch", "segments")):
                assert f"quantize_{wanted}" in assert_quantizes(
                    x, layout, [block], padded=False, processors=1
                )


@gpu
@pytest.mark.sanitizer
@pytest.mark.skipif(TARGET.capability < 90, reason="needs clusters")
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_blocks_of_a_cluster_share_their_maxima(dtype):
    for flag in (False, True):
        for rows in (515, 1027, 4096):
            x = sample(rows, 40, dtype, non_finite=flag)
            assert "quantize_strips" in assert_quantizes(x, "packed", [COLUMN])
            assert "quantize_segments_strips" in assert_quantizes(x, "packed", [ROW, ROW])
    for shape in ((1, 128), (16, 4096), (61, 4224), (131, 261), (700, 40)):
        for place in (0, shape[0] * shape[1] // 3, -1):
            x = sample(*shape, dtype)
            x.view(-1)[place] = 1e9
            assert_quantizes(x, "packed", [TENSOR])


@gpu
@pytest.mark.parametrize(
    ("of_x", "of_weight", "preset", "launches"),
    [
        ([ROW, ROW], [ROW], None, 1),
        ([ROW, ROW], [None, ROW], None, 1),
        ([TENSOR, TENSOR], [TENSOR], None, 2),
        ([TENSOR, TENSOR], [None, TENSOR], "amax", 2),
        ([(1, 128), (1, 128)], [(128, 128)], None, 1),
    ],
    ids=str,
)
def test_two_matrices_share_their_launches(of_x, of_weight, preset, launches):
    if TARGET.vendor == "amd":
        pytest.skip("needs an NVIDIA GPU")
    for tokens, processors in ((3, TARGET.processors), (700, TARGET.processors), (700, 1)):
        device = replace(TARGET, processors=processors)
        offer_for = functools.partial(registry.backends()["cutlass"].quantize_jointly, device=device)
        sides = (sample(tokens, 264), of_x, {}), (sample(136, 264), of_weight, {"preset": preset})
        assert len(conversions.assert_quantizes_jointly(offer_for, DEVICE, *sides)) <= launches


@gpu
@on_hopper
@pytest.mark.parametrize("of_weight", [[ROW], [ROW, ROW], [TENSOR]], ids=str)
def test_a_folded_matrix_shares_its_launches(of_weight):
    offer_for = functools.partial(registry.backends()["cutlass"].quantize_jointly, device=TARGET)
    sides = (sample(250_000, 16), [ROW, ROW], {}), (sample(300, 16), of_weight, {})
    assert "fold" in conversions.assert_quantizes_jointly(offer_for, DEVICE, *sides)[1]


@gpu
@on_hopper
@pytest.mark.parametrize("blocks", [(ROW, None), (TENSOR, None), (ROW, ROW), (TENSOR, TENSOR)], ids=str)
# With many rows, the last of two or three launches loads before its wait.
@pytest.mark.parametrize("shape", [(16, 2048), (2048, 2048), (250_000, 16)], ids=str)
def test_a_quantizer_waits_for_its_predecessor(shape, blocks):
    casts = [block and Cast(block) for block in blocks]
    x = sample(*shape).to(DEVICE)
    wanted, true = quantize_both(x, *casts), bytes_of(x).clone()
    for graphed in (False, True):
        found = []
        quantize_both(x.fill_(1), *casts)  # which leaves stale values in the caches
        run_behind_a_late_copy(
            true, bytes_of(x), lambda to=found: to.extend(quantize_both(x, *casts)), graphed
        )
        for ours, theirs in zip(filter(None, found), filter(None, wanted), strict=True):
            assert_equal(ours.data, theirs.data)
            assert_equal(ours.scale, theirs.scale)


@gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_repack(layout):
    for shape in [(1, 1), (1, 21), (21, 1), (3, 5), (136, 256), (131, 261)]:
        conversions.assert_repacks(offers, DEVICE, shape, layout, shape)
        conversions.assert_repacks(
            offers, DEVICE, shape, layout, (shape[0] + 130, shape[1] + 11), pitch_multiple=1
        )


@gpu
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3_FNUZ), (E5M2, E5M2_FNUZ)], ids=str)
def test_repack_as_the_fnuz_twin(dtypes):
    conversions.assert_repacks(offers, DEVICE, (64, 136), "packed", (64, 136), dtypes)


@gpu
@pytest.mark.sanitizer
def test_ragged_edges_of_exact_allocations():
    x = sample(131, 261).to(DEVICE)
    for source in (x, x[:, :136].contiguous()):
        for block, granularity in ((TENSOR, "tensor"), (ROW, "row"), ((1, 128), (1, 128))):
            plain, transposed = quantize_both(source, Cast(block), Cast(block))
            assert_equal(plain.data, quantize(source, granularity).data)
            assert_equal(transposed.data, quantize(source.t().contiguous(), granularity).data)
    a, b = quantize(x, "row"), quantize(x.t().contiguous(), "column")
    wanted = dequantize(*a, FP32).cpu() @ dequantize(*b, FP32).cpu()
    assert (fp8_gemm(a, b, out_dtype=FP32).cpu() - wanted).norm() < 2e-3 * wanted.norm()


@gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB")
    corner = sample(128, 32768).to(DEVICE)
    x = torch.zeros(65536 + 128, 32768, dtype=BF16, device=DEVICE)
    x[-128:] = corner
    for block in (TENSOR, ROW, (1, 128)):
        wanted, wanted_transposed = quantize_both(corner, Cast(block), Cast(block))
        assert_equal(quantize_both(x, Cast(block), None)[0].data[-128:], wanted.data)
        assert_equal(quantize_both(x, Cast(block), Cast(block))[1].data[:, -128:], wanted_transposed.data)
