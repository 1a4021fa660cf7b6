"""The Triton backend's binaries. Triton chose their lane layouts, so they check the interpreter too."""

import struct
from dataclasses import replace

import pytest
import torch

from tests.gfx942.interpreter.code_object import kernels
from tests.gfx942.interpreter.wave import LANES
from tests.support import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP16, FP32, Case, Problem, run_every_route

pytestmark = pytest.mark.gfx942
launch = pytest.importorskip("fp8dispatch_backends.triton.launch")

RAGGED = Case(131, 136, 272, a="padded", b="padded", out="padded")
# By the height of the tile that runs them.
CASES = [
    (16, Case(5, 72, 1040, "blockwise", out_dtype=BF16, bias=BF16)),
    (16, Case(13, 67, 272, "blocks_of_32", (E5M2_FNUZ, E5M2_FNUZ), E4M3_FNUZ)),
    (32, Case(27, 72, 272, "tensorwise", (E5M2, E4M3), FP16, scale_dtype=float)),
    (64, replace(RAGGED, n=61, scaling="groupwise", bias=FP32, accumulate=True, out="odd_pitch")),
    (128, replace(RAGGED, scaling="rowwise", formats=(E4M3, E5M2), out_dtype=BF16)),
    (128, replace(RAGGED, scaling="blockwise")),
]


def flattened(values):
    for value in values:
        yield from flattened(value) if isinstance(value, tuple) else [value]


def packed(value, size):
    if isinstance(value, float):
        return struct.pack("<f", value)
    return (value.data_ptr() if isinstance(value, torch.Tensor) else value or 0).to_bytes(size, "little")


@pytest.mark.parametrize(("height", "case"), CASES, ids=str)
def test_binary_gives_the_right_result(gpu, monkeypatch, height, case):
    def load(constants, device, size):
        compiled = launch.compile_kernel(constants, device)
        kernel, threads = kernels(compiled.asm["hsaco"])[compiled.name], LANES * compiled.metadata.num_warps

        def run(*arguments):
            # The last argument is the compile-time one, and Triton adds two pointers of its own.
            values = zip([*flattened(arguments[:-1]), None, None], kernel.parameters, strict=True)
            given = [packed(value, parameter[".size"]) for value, parameter in values]
            gpu.run(kernel, (*size, 1), threads, given, dynamic_lds=compiled.metadata.shared)

        return run

    monkeypatch.setattr(launch, "load_compiled", load)
    assert run_every_route("triton", Problem(case), lambda route: route.offer.kernel.tile.m == height)
    assert gpu.launches
