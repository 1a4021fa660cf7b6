"""The interpreter and the inspection must notice faults that are planted in the real kernel."""

import shutil

import pytest

from fp8dispatch_backends import cache
from fp8dispatch_backends.hip import kernel
from tests.gfx942.interpreter.memory import Fault
from tests.gfx942.test_kernels import inspect
from tests.support import E4M3_FNUZ, Case, Problem, run_every_route

pytestmark = pytest.mark.gfx942

TILE = kernel.TILES[3]
CASE = Case(50, 61, 528, "groupwise", (E4M3_FNUZ, E4M3_FNUZ), a="padded", b="padded", out="padded")
BARRIER = "__syncthreads();  // "

# name -> the file, what is replaced and by what, and the complaint
FAULTS = {
    "write during reads": ("main_loop", f"{BARRIER}every wave has its", "//", "LDS race"),
    "read before writes": ("main_loop", f"{BARRIER}every wave has written", "//", "LDS race"),
    "slab reused early": ("epilogue", f"{BARRIER}every wave has read", "//", "LDS race"),
    "slab read early": ("epilogue", f"{BARRIER}the slab is whole", "//", "LDS race"),
    "tile never written": ("operand", "+ i * ROWS_PER_LOAD * CHUNKS]", "]", "unwritten LDS"),
    "beyond LDS": ("operand", "first[i * FRAGMENT * CHUNKS]", "first[i * 128 * CHUNKS]", "LDS access out"),
    "rows past the end": ("operand", "smaller(side.rows - first_row, ROWS)", "ROWS", "out of bounds"),
    "into a row's padding": ("operand", "column < k_end", "column <= k_end", "out of bounds"),
    "scale past the end": ("common", "smaller(row, rows - 1)", "row", "out of bounds"),
    "store past a row": ("epilogue", " && column + 4 <= p.n", "", "out of bounds"),
    "unknown opcode": ("gemm", "Tile tile =", "__builtin_amdgcn_s_sleep(1); Tile tile =", "unknown opcode"),
    "wrong swizzle": (
        "operand",
        "threadIdx.x % CHUNKS) +",
        "threadIdx.x % CHUNKS ^ wave_m()) +",
        "are wrong",
    ),
    "no swizzle": ("operand", "(chunk ^ row % 8)", "chunk", "bank conflicts"),
}


def run_and_inspect(gpu):
    def wanted(route):
        return route.offer.kernel.tile == TILE and route.offer.schedule.splits == 1

    assert run_every_route("hip", Problem(CASE), wanted)
    inspect(gpu.launches[0], TILE)


def test_sound_kernel_passes(gpu):
    run_and_inspect(gpu)


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_caught(gpu, monkeypatch, tmp_path, fault):
    name, right, wrong, complaint = FAULTS[fault]
    sources = shutil.copytree(kernel.SOURCES, tmp_path / "sources")
    text = (sources / f"{name}.hip").read_text()
    assert text.count(right) == 1
    (sources / f"{name}.hip").write_text(text.replace(right, wrong))
    monkeypatch.setattr(kernel, "SOURCES", sources)
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    with pytest.raises((Fault, AssertionError), match=complaint):
        run_and_inspect(gpu)
