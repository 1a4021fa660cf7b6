"""The conversion kernels, compiled with no GPU: their accesses and registers, and the choice among them."""

import re
import subprocess

import pytest

from fp8dispatch import registry
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import described
from fp8dispatch.layout import Layout
from fp8dispatch_backends.cutlass import compiler
from tests.conversions import COLUMN, ROW, TENSOR, quantize_request
from tests.support import BF16, E4M3, FP16, FP32
from tests.test_cutlass_compile import NVDISASM


def chosen(request, target="sm90"):
    verdict = registry.rank(request, described(target))[0]
    assert verdict.backend == "cutlass"
    return verdict.route.offer.schedule


def disassembled(job, folder, arch="sm_90"):
    binary, report = compiler.compile_program(job.program, arch)
    assert set(re.findall(r"(\d+) bytes stack frame", report)) == {"0"}
    (folder / "kernel.cubin").write_bytes(binary)
    return subprocess.check_output([NVDISASM, "-c", folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "blocks", "passes"),
    [
        (BF16, (16, 4096), [ROW], ["quantize_segments"]),
        (BF16, (16, 4096), [TENSOR], ["quantize_segments"]),
        (BF16, (4096, 53248), [ROW], ["quantize_segments"]),
        (FP32, (4096, 28672), [ROW], ["quantize_segments"]),
        (FP16, (4096, 4096), [(1, 128)], ["quantize_segments"]),
        (BF16, (4096, 4096), [(128, 128)], ["quantize_tiles"]),
        (BF16, (4099, 4096), [(1, 128), (1, 128)], ["quantize_tiles"]),
        (BF16, (4096, 4096), [COLUMN], ["find_maxima", "quantize_tiles"]),
        (FP16, (4096, 4096), [TENSOR, TENSOR], ["find_maxima", "quantize_tiles"]),
        (BF16, (4099, 4096), [ROW, ROW], ["find_maxima", "quantize_tiles"]),
        (FP32, (4096, 4096), [ROW, ROW], ["find_maxima", "quantize_tiles"]),
    ],
    ids=str,
)
def test_a_quantizer_loads_vectors_and_only_after_its_wait(dtype, shape, blocks, passes, tmp_path):
    job = chosen(quantize_request(Layout.packed(dtype, *shape), blocks))
    assert [launched.name for launched in job.passes] == passes
    code = disassembled(job, tmp_path)
    # Single words are presets and partial maxima. A read-only load could pass the wait.
    assert set(re.findall(r"LDG\S*", code)) - {"LDG.E"} == {"LDG.E.128"}
    assert "F2FP.SATFINITE.E4M3" in code
    for name in passes:
        assert re.findall(r"PREEXIT|ACQBULK|LDG|STG", code.split(f".text.{name}:")[1])[:3] == [
            "PREEXIT",
            "ACQBULK",
            "LDG",
        ]


@pytest.mark.parametrize("target", ["sm75", "sm80", "sm89", "sm120"])
def test_other_gpus_and_odd_widths(target, tmp_path):
    for blocks in ([ROW], [ROW, ROW]):
        job = chosen(quantize_request(Layout.packed(BF16, 512, 4097), blocks), target)
        code = disassembled(job, tmp_path, target.replace("sm", "sm_"))
        assert (".E4M3" in code) == (described(target).capability >= 89)


@pytest.mark.parametrize(
    ("source", "load"),
    [(Layout.packed(E4M3, 512, 4097), "LDG.E"), (Layout.packed(E4M3, 512, 4096).t(), "LDG.E.64")],
)
def test_the_copy_moves_words(source, load, tmp_path):
    code = disassembled(chosen(RepackRequest(source, Layout.packed(E4M3, *source.shape, 128))), tmp_path)
    assert {load, "STG.E.64"} <= set(re.findall(r"(?:LDG|STG)\S*", code))
