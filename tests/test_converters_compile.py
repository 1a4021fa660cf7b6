"""The conversion kernels, compiled with no GPU: their accesses and registers, and the choice among them."""

import re
import subprocess

import pytest

from fp8dispatch import registry
from fp8dispatch.both_layouts import joint_offer
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import described
from fp8dispatch.layout import Layout
from fp8dispatch_backends.cutlass import compiler
from fp8dispatch_backends.cutlass.division import inverses
from tests.conversions import COLUMN, ROW, TENSOR, quantize_request
from tests.support import BF16, E4M3, FP16, FP32
from tests.test_cutlass_compile import NVDISASM


def chosen(request, target="sm90"):
    verdict = registry.rank(request, described(target))[0]
    assert verdict.backend == "cutlass"
    return verdict.route.offer.schedule


def code_and_frames(launched, folder, arch="sm_90"):
    binary, report = compiler.compile_program(launched.program, arch)
    (folder / "kernel.cubin").write_bytes(binary)
    code = subprocess.check_output([NVDISASM, "-c", folder / "kernel.cubin"], text=True)
    return code, set(re.findall(r"(\d+) bytes stack frame", report))


def disassembled(launched, folder, arch="sm_90"):
    code, frames = code_and_frames(launched, folder, arch)
    assert frames == {"0"}
    return code


def request_for(shape, blocks, dtype=BF16, **options):
    return quantize_request(Layout.packed(dtype, *shape), blocks, **options)


def tasks_of(job):
    return [launched.name.removeprefix("quantize_") for launched in job.passes]


@pytest.mark.parametrize(
    ("dtype", "shape", "blocks", "passes"),
    [
        (BF16, (16, 4096), [ROW], ["segments"]),
        (BF16, (16, 4096), [TENSOR], ["segments"]),
        (BF16, (128, 4096), [TENSOR], ["segments"]),
        (BF16, (4096, 53248), [ROW], ["segments"]),
        (FP32, (4096, 28672), [ROW], ["segments"]),
        (FP16, (4096, 4096), [(1, 128)], ["segments"]),
        (BF16, (4096, 4096), [(128, 128)], ["blocks"]),
        (BF16, (4099, 4096), [(1, 128), (1, 128)], ["tiles"]),
        (BF16, (4096, 4096), [COLUMN], ["strips"]),
        (BF16, (8192, 4096), [COLUMN], ["maxima", "tiles"]),
        (BF16, (16384, 4096), [COLUMN], ["maxima", "tiles"]),
        (FP16, (4096, 4096), [TENSOR, TENSOR], ["maxima", "tiles"]),
        (BF16, (2048, 2048), [ROW, ROW], ["segments_strips"]),
        (BF16, (4099, 4096), [ROW, ROW], ["maxima", "tiles"]),
        (FP32, (32768, 4096), [ROW, ROW], ["maxima", "tiles"]),
        (BF16, (131072, 256), [ROW, ROW], ["maxima", "fold", "tiles"]),
    ],
    ids=str,
)
def test_a_quantizer_loads_vectors_and_casts_in_hardware(dtype, shape, blocks, passes, tmp_path):
    job = chosen(request_for(shape, blocks, dtype))
    assert tasks_of(job) == passes
    for launched in job.passes:
        code = disassembled(launched, tmp_path)
        # Single words are presets and partial maxima. A read-only load could pass the wait.
        assert set(re.findall(r"LDG\S*", code)) - {"LDG.E"} == {"LDG.E.128"}
        assert re.findall(r"PREEXIT|ACQBULK|LDG|STG", code)[:2] == ["PREEXIT", "ACQBULK"]
    assert "F2FP.SATFINITE.E4M3" in code


@pytest.mark.parametrize(
    ("of_x", "of_weight", "passes"),
    [
        ([ROW, ROW], [None, ROW], ["segments_strips_strips"]),
        ([TENSOR, TENSOR], [TENSOR], ["maxima_maxima", "tiles_tiles"]),
        ([(1, 128), (1, 128)], [(128, 128)], ["tiles_tiles"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [3, 2048])
def test_a_layers_operands_share_their_launches(tokens, of_x, of_weight, passes, tmp_path):
    requests = request_for((tokens, 2048), of_x), request_for((2048, 2048), of_weight)
    job = joint_offer(requests, described("sm90")).schedule
    assert tasks_of(job) == passes
    codes, frames = zip(*(code_and_frames(launched, tmp_path) for launched in job.passes), strict=True)
    assert "F2FP.SATFINITE.E4M3" in codes[-1]
    if passes == ["tiles_tiles"] and frames == ({"8"},) and compiler.nvrtc.nvrtcVersion()[1:] >= (13, 2):
        pytest.xfail("this NVRTC spills one address")
    assert frames == ({"0"},) * len(passes)


def test_users_see_a_quantizer_by_its_launches_names():
    x = request_for((2048, 2048), [TENSOR])
    kernel = joint_offer((x, x), described("sm90")).kernel
    assert str(kernel) == "quantize_maxima_maxima, then quantize_tiles_tiles"


def test_operands_stay_apart_if_read_differently_or_where_kernels_need_a_trial():
    x = request_for((64, 2048), [ROW])
    assert joint_offer((x, x), described("sm90"))
    assert not joint_offer((x, x), described("sm89"))
    for shape, dtype in ((64, 2048), FP32), ((64, 2049), BF16), ((0, 2048), BF16):
        assert not joint_offer((x, request_for(shape, [ROW], dtype)), described("sm90"))


@pytest.mark.parametrize("target", ["sm75", "sm80", "sm89", "sm90", "sm100", "sm120"])
def test_other_gpus_and_odd_widths(target, tmp_path):
    for blocks in ([ROW], [ROW, ROW]):
        job = chosen(request_for((512, 4097), blocks, padded=len(blocks) > 1), target)
        code = "".join(disassembled(x, tmp_path, target.replace("sm", "sm_")) for x in job.passes)
        assert (".E4M3" in code) == (described(target).capability >= 89)
        assert re.search(r"LDG.E.(64|128)", code) and "STG.E.64" in code


@pytest.mark.parametrize("blocks", [[ROW], [COLUMN], [ROW, ROW], [(1, 128), (1, 128)]], ids=str)
def test_large_unaligned_rows_stay_in_registers(blocks, tmp_path):
    job = chosen(request_for((8192, 4097), blocks, padded=len(blocks) > 1))
    code = "".join(disassembled(launched, tmp_path) for launched in job.passes)
    assert ("CCTL.E.PF2" in code) == (tasks_of(job) == ["segments"])


@pytest.mark.parametrize("columns", [33, 64, 197, 576, 577, 768, 1025, 1500, 2049, 5001])
def test_rows_of_any_length_keep_their_blocks_busy(columns, tmp_path):
    """An H100 starts less than one block a nanosecond, in which time its memory moves a thousand elements."""
    (launched,) = chosen(request_for((2**17, columns), [ROW], padded=False)).passes
    in_block = 2**17 * columns / launched.blocks
    assert in_block > 2000 and in_block / launched.threads > 14
    disassembled(launched, tmp_path)


@pytest.mark.parametrize("blocks", [[TENSOR, TENSOR], [COLUMN]], ids=str)
@pytest.mark.parametrize("shape", [(8192, 4097), (4099, 4104), (16384, 7168), (131072, 197)], ids=str)
def test_the_maxima_are_found_by_one_well_filled_wave(shape, blocks):
    launched = chosen(request_for(shape, blocks)).passes[0]
    room = dict(launched.program.defines)["RESIDENT_BLOCKS"] * described("sm90").processors
    assert launched.name == "quantize_maxima" and 2 * room / 3 < launched.blocks <= room


@pytest.mark.parametrize("target", ["sm90", "sm100"])
@pytest.mark.parametrize(
    ("source", "store"),
    [
        (Layout.packed(E4M3, 4096, 4097), "STG.E.128"),
        (Layout.packed(E4M3, 512, 4096).t(), "STG.E.64"),
        (Layout.packed(E4M3, 512, 4097).t(), "STG.E.64"),
    ],
)
def test_the_copy_moves_words(source, store, target, tmp_path):
    (launched,) = chosen(RepackRequest(source, Layout.packed(E4M3, *source.shape, 128)), target).passes
    code = disassembled(launched, tmp_path, target.replace("sm", "sm_"))
    assert re.search(r"LDG.E.(64|128)", code) and store in code


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 33, 257, 4096, 65537, 2**31 - 1025])
def test_a_divisors_inverse_divides_exactly(divisor):
    inverse = inverses(some=divisor)["some_inverse"]
    last = (2**31 - 1) // divisor * divisor
    assert inverse < 2**64
    for value in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
        assert 2 * value * inverse >> 64 == value // divisor
