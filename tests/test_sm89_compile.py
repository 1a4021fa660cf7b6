"""The SM89 kernels, compiled for a real sm_89 with no GPU: their instructions, registers and memory."""

import itertools
import re
import subprocess

import pytest

from fp8dispatch.device import described
from fp8dispatch_backends.cutlass import compiler
from fp8dispatch_backends.cutlass.sm89.kernel import ARCH, PTX_ARCH, TILES, Kernel
from tests.support import E4M3, E5M2, OCP, Case, routes_of
from tests.test_cutlass_compile import NVDISASM

K_BLOCKS = (0, 128, 64, 32)
NAMES = {E4M3: "E4M3", E5M2: "E5M2"}


def sample():
    """Every tile with every K block, in the pairs of formats by turns."""
    pairs = list(itertools.product(OCP, repeat=2))
    for (i, tile), (j, k_block) in itertools.product(enumerate(TILES), enumerate(K_BLOCKS)):
        yield Kernel(tile, *pairs[(i + j) % 4], k_block)


@pytest.mark.parametrize("kernel", list(sample()), ids=str)
def test_kernel_compiles_to_what_it_means(kernel, tmp_path):
    binary, report = compiler.compile_program(kernel.program, ARCH)
    (tmp_path / "kernel.cubin").write_bytes(binary)
    code = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)

    tall, narrow = (NAMES[x] for x in (kernel.a_dtype, kernel.b_dtype)[:: 1 if kernel.tiled else -1])
    assert set(re.findall(r"\w+MMA\S*", code)) == {f"QMMA.16832.F32.{tall}.{narrow}"}
    if kernel.tiled:
        assert re.search(r"LDGSTS\S*BYPASS\S*\.128", code)
        assert "LDSM.16.M88.4" in code
    else:
        assert re.search(r"LDG\S*\.NA\S*\.128", code)
    assert " 0 bytes stack frame, 0 bytes spill stores" in report
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 208
    assert "bytes smem" not in report  # all of it is dynamic, and counted below


def test_sums_are_promoted_every_128_of_k():
    """Of the four products that cover 128 of K, the first starts from zero and not from the running sum."""
    ptx = compiler.binary(Kernel(TILES[-1], E4M3, E4M3, 0).program, PTX_ARCH).decode()
    chains = {}
    for result, start in re.findall(r"mma\.sync\S+ \{(%\w+).*\{(%\w+)[^{]*\};", ptx):
        chains[result] = chains.get(start, 0) + 1
        assert start in chains or re.search(rf"mov\.\w+\s+{start}, (0f)?0+;", ptx)
    assert max(chains.values()) == 4


def test_every_kernel_fits_shared_memory():
    for tile, k_block in itertools.product(TILES, K_BLOCKS):
        kernel = Kernel(tile, E4M3, E4M3, k_block)
        assert kernel.stages >= 2 or not kernel.tiled
        assert kernel.shared_bytes <= described("sm89").shared_memory


def test_each_tile_is_the_best_for_some_problem():
    shapes = [(1, 1024), (16, 4096), (32, 4096), (128, 4096), (4096, 4096)]
    offered = (routes_of("cutlass", Case(m, n, 4096), "sm89") for m, n in shapes)
    assert tuple(min(routes, key=lambda x: x.cost).offer.kernel.tile for routes in offered) == TILES
