"""Every tile with every kind of main loop: its binary is inspected, and run with K whole and split."""

import itertools
import re
import shutil
from dataclasses import replace

import pytest

from fp8dispatch_backends.arguments import fields
from fp8dispatch_backends.hip.kernel import SOURCES, TILES
from tests.gfx942.interpreter.memory import LDS_BYTES
from tests.support import (
    BF16,
    E4M3_FNUZ,
    E5M2_FNUZ,
    FP16,
    FP32,
    GRIDS,
    Case,
    Problem,
    routes_of,
    run_every_route,
)

pytestmark = pytest.mark.gfx942

REGISTERS_PER_SIMD = 512
# For each member of the kernel's `Scales`, the blocks that lead to it.
BLOCKS = {
    "epilogue": [(1, None), (None, None), (32, None)],
    "shared": [(128, 128), (32, 128), (64, 128), (None, 128)],
    "each": [(1, 128)],
}
FORMATS = list(itertools.product((E4M3_FNUZ, E5M2_FNUZ), repeat=2))
OPTIONS = [
    {"out": "padded"},
    {"out": "padded", "bias": BF16, "accumulate": True, "vectors": "transposed"},
    {"out": "odd_pitch", "bias": FP16, "scale_dtype": float},
    {"out": "stepped", "bias": FP32, "accumulate": True, "vectors": "stepped"},
    {"out": "transposed", "accumulate": True, "scale_dtype": float},
]


def configurations():
    """Formats, output types and what is decided at launch take turns."""
    for turn, (tile, *scales) in enumerate(itertools.product(TILES, BLOCKS, BLOCKS)):
        if tile.scaled_stages or scales == ["epilogue"] * 2:
            blocks = tuple(BLOCKS[side][turn // 2 % len(BLOCKS[side])] for side in scales)
            types = FORMATS[turn % 4], (BF16, FP16, FP32)[(turn + turn // 9) % 3]
            # A whole and a partial tile along one axis; a whole turn of the loop, and a partial block of K.
            m, n = (tile.m + 19, tile.n - 3) if turn % 2 else (tile.m - 3, tile.n + 70)
            options = OPTIONS[turn % len(OPTIONS)]
            case = Case(m, n, 2 * tile.k + 144, "planted", *types, a="padded", b="padded", **options)
            yield pytest.param(
                tile, tuple(scales), blocks, case, id="-".join([f"{tile.m}x{tile.n}", *scales])
            )


def main_loop(kernel):
    """The instructions from the first MFMA's loop head to the branch that returns to it."""
    products = [at for at, x in kernel.instructions.items() if "mfma" in x.opcode]
    for at, branch in kernel.instructions.items():
        if at > products[-1] and branch.opcode.startswith("s_cbranch"):
            head = branch.next_address + 4 * (branch.operands[0] - 2**16)
            assert kernel.entry < head < products[0]
            return [x for address, x in kernel.instructions.items() if head <= address <= at]


def inspect(launched, tile):
    metadata, loop = launched.kernel.metadata, main_loop(launched.kernel)
    assert metadata[".private_segment_fixed_size"] == metadata[".sgpr_spill_count"] == 0
    assert metadata[".group_segment_fixed_size"] * tile.resident <= LDS_BYTES
    assert metadata[".vgpr_count"] * tile.resident * tile.threads // 256 <= REGISTERS_PER_SIMD

    def count(pattern):
        return sum(bool(re.fullmatch(pattern, x.opcode)) for x in loop)

    # All the arithmetic and all the operands' bytes of its steps go through these instructions.
    steps = count("s_barrier") // 2
    assert count(r"v_mfma_f32_16x16x32_(fp8|bf8)_(fp8|bf8)") * 16 * 16 * 32 * (tile.threads // 64) == (
        steps * tile.m * tile.n * tile.k
    )
    for opcode in ("buffer_load_dwordx4", "ds_write_b128"):
        assert count(opcode) * 16 * tile.threads == steps * (tile.m + tile.n) * tile.k
    assert count("ds_read.*") == count("ds_read_b128") > 0
    assert not [x.text for x in loop if "vmcnt(0)" in x.text], "the loop waits for all that it has prefetched"
    assert sum(launched.bank_conflicts[x] for x in loop) == 0, "the loop has bank conflicts"


@pytest.mark.parametrize(("tile", "scales", "blocks", "case"), list(configurations()))
def test_configuration(gpu, monkeypatch, tile, scales, blocks, case):
    case = replace(case, m=max(case.m, (blocks[0][0] or 0) + 1), n=max(case.n, (blocks[1][0] or 0) + 1))
    monkeypatch.setitem(GRIDS, case.scaling, blocks)

    def wanted(route):
        assert route.offer.kernel.scales == scales
        return route.offer.kernel.tile == tile and route.offer.schedule.splits <= 2

    assert run_every_route("hip", Problem(case), wanted)
    inspect(gpu.launches[0], tile)
    assert {x.kernel.name for x in gpu.launches} == {"gemm", "join_splits"}


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (8, 2), (11, 3)])
def test_tile_order_reaches_each_tile_once(gpu, rows, columns):
    tile = TILES[-1]
    problem = Problem(Case(rows * tile.m, columns * tile.n, 16, accumulate=True))
    assert run_every_route("hip", problem, lambda route: route.offer.kernel.tile == tile)


def test_launcher_and_compiler_agree_on_the_arguments(gpu, tmp_path):
    from fp8dispatch_backends.hip.compiler import binary

    program = routes_of("hip", Case(16, 16, 16))[0].offer.kernel.program
    claims = [
        f"static_assert(__builtin_offsetof(Params, {name}) == {offset});"
        for name, (offset, _, _) in fields(program).items()
    ]
    shutil.copytree(SOURCES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "claims.hip").write_text("\n".join(['#include "gemm.hip"', *claims]))
    assert binary(replace(program, root=tmp_path, main="claims.hip"))

    (tmp_path / "false.hip").write_text(f'#include "gemm.hip"\n{claims[1].replace("==", "!=")}')
    with pytest.raises(RuntimeError, match="static assertion failed"):
        binary(replace(program, root=tmp_path, main="false.hip"))
