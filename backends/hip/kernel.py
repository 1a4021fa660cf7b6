"""What a binary is compiled for."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Operand
from fp8dispatch_backends.sources import Program

SOURCES = Path(__file__).parent
ARCH = "gfx942"
K_BLOCK = 128
LANES = 64
FORMATS = {torch.float8_e4m3fnuz: "fp8", torch.float8_e5m2fnuz: "bf8"}
OUTPUTS = {torch.bfloat16: "__bf16", torch.float16: "_Float16", torch.float32: "float"}


@dataclass(frozen=True)
class Tile:
    """The part of the result that one workgroup computes, and how."""

    m: int
    n: int
    k: int
    waves_m: int
    waves_n: int
    resident: int  # workgroups on one compute unit, as its LDS and registers allow
    stages: int  # steps of K that are on their way from global memory
    scaled_stages: int  # the same where block scales take registers too; 0 if they do not fit at all

    @property
    def threads(self) -> int:
        return LANES * self.waves_m * self.waves_n

    def count(self, request: GemmRequest) -> int:
        return ceil_div(request.m, self.m) * ceil_div(request.n, self.n)


TILES = (
    Tile(192, 256, 128, 2, 4, resident=1, stages=1, scaled_stages=0),
    Tile(256, 128, 128, 4, 2, resident=1, stages=2, scaled_stages=1),
    Tile(128, 128, 128, 2, 2, resident=2, stages=2, scaled_stages=1),
    Tile(64, 64, 256, 2, 2, resident=2, stages=2, scaled_stages=2),
    Tile(32, 64, 256, 1, 4, resident=2, stages=2, scaled_stages=2),
    Tile(16, 64, 256, 1, 4, resident=3, stages=2, scaled_stages=2),
)


@dataclass(frozen=True)
class Kernel:
    """One binary. It holds no size, so a weight needs only a few for all its batch sizes."""

    tile: Tile
    stages: int
    formats: tuple[torch.dtype, torch.dtype]
    scales: tuple[str, str]  # members of the source's `Scales`
    out: torch.dtype

    @property
    def program(self) -> Program:
        tile = self.tile
        defines = {
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "TILE_K": tile.k,
            "WAVES_M": tile.waves_m,
            "WAVES_N": tile.waves_n,
            "WAVES_PER_SIMD": tile.resident * tile.waves_m * tile.waves_n // 4,
            "STAGES": self.stages,
            "A_FORMAT": FORMATS[self.formats[0]],
            "B_FORMAT": FORMATS[self.formats[1]],
            "A_SCALES": self.scales[0],
            "B_SCALES": self.scales[1],
            "OUT_TYPE": OUTPUTS[self.out],
        }
        return Program(SOURCES, "gemm.hip", tuple(defines.items()))

    def __str__(self) -> str:
        tile = self.tile
        return f"{tile.m}x{tile.n}x{tile.k}, {self.stages}-stage prefetch, scales {'/'.join(self.scales)}"


def kernels(request: GemmRequest) -> Iterator[Kernel]:
    """The kernel of each tile that can serve a request."""
    formats = request.a.data.dtype, request.b.data.dtype
    for tile in TILES:
        stages = tile.scaled_stages if request.k_block else tile.stages
        if stages and _fits_32_bits(request, tile):
            yield Kernel(tile, stages, formats, (_scales(request.a), _scales(request.b)), request.out.dtype)


def _scales(side: Operand) -> str:
    rows, depth = side.block
    return "epilogue" if depth == WHOLE else "each" if rows == 1 else "shared"


def _fits_32_bits(request: GemmRequest, tile: Tile) -> bool:
    """Tensors may be of any size, but an axis, a tile's span in memory and the grid's threads may not."""
    spans = (
        min(side.shape[0], rows) * side.strides[0]
        for side, rows in ((request.a.data, tile.m), (request.b.data, tile.n))
    )
    return max(request.m, request.n, *spans, tile.count(request) * tile.threads) < 2**31
