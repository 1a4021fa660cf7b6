"""The compile-time side of the SM89 kernels: their tiles, and how each divides shared memory."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fp8dispatch.device import KIB
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.formats import FORMAT_NAMES, ROOT
from fp8dispatch_backends.sources import Program

ARCH, PTX_ARCH = "sm_89", "compute_89"
TILE_K = 128
SHARED_BYTES = 99 * KIB


class Tile(NamedTuple):
    """One block's work: `m` rows of the activation by `n` rows of the weight."""

    family: Literal["tiled", "stream"]
    m: int
    n: int
    warps: int
    depth: int  # blocks of K: the most stages of `tiled`, or those that a warp of `stream` has in flight

    def count(self, request: GemmRequest) -> int:
        return ceil_div(request.m, self.m) * ceil_div(request.n, self.n)


TILES = (
    Tile("stream", 8, 16, warps=8, depth=2),
    Tile("stream", 16, 32, warps=8, depth=1),
    Tile("stream", 32, 32, warps=8, depth=1),
    Tile("tiled", 64, 64, warps=4, depth=4),
    Tile("tiled", 128, 128, warps=8, depth=3),
)


@dataclass(frozen=True)
class Kernel:
    """One binary. The output's format, the bias and accumulation are decided at launch."""

    tile: Tile
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    k_block: int

    def __str__(self) -> str:
        formats = f"{FORMAT_NAMES[self.a_dtype]} by {FORMAT_NAMES[self.b_dtype]}"
        sums = f"blocks of {self.k_block}" if self.k_block else "promoted"
        return f"{self.tile.family} {self.tile.m}x{self.tile.n}, {formats}, {sums}"

    @property
    def tiled(self) -> bool:
        return self.tile.family == "tiled"

    @property
    def stage_bytes(self) -> int:
        scales = TILE_K // self.k_block if self.k_block else 0
        return (self.tile.m + self.tile.n) * (TILE_K + 4 * scales)

    @property
    def stages(self) -> int:
        return min(self.tile.depth, SHARED_BYTES // self.stage_bytes)

    @property
    def sum_pitch(self) -> int:
        """`tiled` writes pairs along a row of sums, and `stream` single values down every other row."""
        return self.tile.n + (8 if self.tiled else 4)

    @property
    def shared_bytes(self) -> int:
        sums = 4 * self.tile.m * self.sum_pitch
        return max(sums, self.stages * self.stage_bytes) if self.tiled else self.tile.warps * sums

    @property
    def program(self) -> Program:
        operands = (self.a_dtype, self.b_dtype) if self.tiled else (self.b_dtype, self.a_dtype)
        formats = "".join(FORMAT_NAMES[dtype] for dtype in operands).upper()
        defines = {
            "MMA_ATOM": f"SM89_16x8x32_F32{formats}F32_TN",
            "TILE_M": self.tile.m,
            "TILE_N": self.tile.n,
            "WARPS": self.tile.warps,
            "K_BLOCK": self.k_block,
            "SUM_PITCH": self.sum_pitch,
            **({"STAGES": self.stages} if self.tiled else {"BATCH": self.tile.depth}),
        }
        return Program(ROOT, f"sm89/{self.tile.family}.cuh", tuple(defines.items()))
