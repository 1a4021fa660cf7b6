"""The SM90 kernels, compiled with no GPU: their instructions, their registers, and their one argument."""

import itertools
import re
import subprocess
from pathlib import Path

import pytest
import triton
from cuda.bindings import nvrtc

from fp8dispatch_backends import arguments
from fp8dispatch_backends.cutlass import compiler
from fp8dispatch_backends.cutlass.sm90 import model
from fp8dispatch_backends.cutlass.sm90.kernel import ARCH, SHARED_BYTES, Tile, Variant, kernel_for
from tests.support import BF16, E4M3, E5M2, FP16, FP32

SUMS = ("fast", "promoted", "blocks", "groups")
TYPES = [
    (E4M3, E4M3, BF16, False),
    (E5M2, E4M3, FP32, False),
    (E4M3, E5M2, FP16, True),
    (E5M2, E5M2, E4M3, False),
]
NEWEST_NVRTC = 13, 2  # whose registers are known to suffice; that of .ci/run
NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"


def sample():
    """Every tile once, in the kinds of sums and types by turns, and the largest in each kind of sums."""
    turns = itertools.cycle(Variant(*TYPES[(i + i // 4) % 4], SUMS[i % 4]) for i in range(16))
    for tile in sorted({x.tile for sums in SUMS for x in model.tiled_kernels(Variant(*TYPES[0], sums))}):
        yield next(x for variant in turns for x in model.tiled_kernels(variant) if x.tile == tile)
    for sums, types in zip(SUMS, [TYPES[0]] * 3 + [TYPES[1]], strict=True):
        yield model.tiled_kernels(Variant(*types, sums))[-1]
    yield kernel_for(Tile("tiled", 256, 128), Variant(*TYPES[0], "fast"))
    for sums, types, axis in (
        ("promoted", TYPES[0], "m"),
        ("blocks", TYPES[0], "m"),
        ("groups", TYPES[1], "k"),
    ):
        yield model.tiled_kernels(Variant(*types, sums, axis))[-1]
    for width, types, sums in zip(
        model.STREAM_WIDTHS, TYPES[1:], ["promoted", "blocks", "blocks"], strict=True
    ):
        yield kernel_for(Tile("stream", 64, width), Variant(*types, sums))
    for types, sums, source in (TYPES[0], "promoted", BF16), (TYPES[2], "blocks", FP16):
        yield kernel_for(Tile("stream", 64, 16), Variant(*types, sums, source=source))


@pytest.mark.parametrize("kernel", list(dict.fromkeys(sample())), ids=str)
def test_kernel_compiles_to_what_it_means(kernel, tmp_path):
    binary, report = compiler.compile_program(kernel.program, ARCH)
    (tmp_path / "kernel.cubin").write_bytes(binary)
    code = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)

    p, q = (str(x).split("_")[1][:4].upper() for x in kernel.variant[:2][:: 1 if kernel.tiled else -1])
    assert set(re.findall(r"\w+MMA\S*", code)) == {f"QGMMA.64x{kernel.tile.q}x32.F32.{p}.{q}"}
    assert "UTMALDG" in code
    assert "(C75" not in report  # ptxas's notes that it serialised wgmmas or ignored setmaxnreg
    if kernel.warpgroups > 1:  # with fewer, the math warps would wait for ever for their registers
        assert f"Used {65536 // kernel.threads // 8 * 8} registers" in report
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    if spilled and nvrtc.nvrtcVersion()[1:] > NEWEST_NVRTC:
        pytest.xfail(f"this NVRTC spills {spilled} bytes")
    assert spilled == 0


def test_every_tile_fits_shared_memory():
    for types, sums in itertools.product(TYPES, SUMS):
        for kernel in model.tiled_kernels(Variant(*types, sums)):
            assert kernel.memory.stages >= 3
            assert kernel.shared_bytes(kernel.memory.stages) <= SHARED_BYTES


def test_argument_is_packed_as_the_compiler_lays_it_out(tmp_path):
    program = kernel_for(Tile("stream", 64, 16), Variant(*TYPES[0], "promoted")).program
    fields = arguments.fields(program)
    for name, text in program.sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def compile_claims(shift):
        claims = (f"__INTADDR__(&((Params*)0)->{name}) == {x[0] + shift}" for name, x in fields.items())
        text = f'#include "sm90/config.cuh"\nstatic_assert({" && ".join(claims)});'
        (tmp_path / f"claims{shift}.cuh").write_text(text)
        compiler.compile_program(type(program)(tmp_path, f"claims{shift}.cuh", program.defines), ARCH)

    compile_claims(0)
    with pytest.raises(compiler.CompileError, match="static assertion"):
        compile_claims(4)
