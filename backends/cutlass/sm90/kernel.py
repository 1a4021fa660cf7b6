"""The compile-time side of the SM90 kernels: a tile, and the variant of it that a request needs."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ceil_div, round_up
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.formats import FORMAT_CODES, FORMAT_NAMES
from fp8dispatch_backends.sources import Program

ROOT = Path(__file__).parents[1]
ARCH = "sm_90a"
TILE_K = 128
SHARED_BYTES = 227 * 1024
COMMON_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)  # CuTe has the rest in a header that takes long to parse


@dataclass(frozen=True)
class Tile:
    """The shape of one block's work. config.cuh explains the names."""

    family: Literal["tiled", "stream"]
    p: int
    q: int
    groups: int
    partials: int
    stages: int = 0
    trace: bool = False


@dataclass(frozen=True)
class Kernel:
    """One binary."""

    tile: Tile
    p_dtype: torch.dtype
    q_dtype: torch.dtype
    out_dtype: torch.dtype
    staged_dtype: torch.dtype
    granule: int

    @staticmethod
    def serving(request: GemmRequest, tile: Tile) -> "Kernel":
        p, q = (request.a, request.b) if tile.family == "tiled" else (request.b, request.a)
        granule = 0
        if request.k_block:
            granule = (
                math.gcd(tile.q, 128)
                if q.block[0] in (128, WHOLE) and tile.family == "tiled"
                else 1
            )
        staged = torch.float32 if request.accumulate else request.out.dtype
        return _interned(tile, p.data.dtype, q.data.dtype, request.out.dtype, staged, granule)

    def __str__(self) -> str:
        tile = self.tile
        sums = "block-scaled" if self.granule else "promoted" if tile.partials else "fast"
        formats = "{} by {} to {}".format(
            *map(FORMAT_NAMES.get, (self.p_dtype, self.q_dtype, self.out_dtype))
        )
        return f"{tile.family} {tile.p}x{tile.q}, {formats}, {sums}"

    @functools.cached_property
    def sum_registers(self) -> int:
        tile = self.tile
        return tile.p * tile.q // (128 * tile.groups) + tile.partials * tile.q // 2 + (self.granule == 1) * tile.q // 4

    @functools.cached_property
    def math_registers(self) -> int:
        """What the math warps get from the loading warps, or 0 if an even share is enough."""
        if self.tile.family == "stream" or self.tile.groups == 1 or self.sum_registers <= 96 and self.tile.groups == 2:
            return 0
        return 232 if self.tile.groups == 2 else 160

    @functools.cached_property
    def threads(self) -> int:
        helpers = 128 if self.tile.family == "tiled" else 64
        return 128 * self.tile.groups + helpers

    @functools.cached_property
    def most_resident(self) -> int:
        """The blocks that an SM's registers are made to hold."""
        if self.math_registers:
            return 1
        warps_per_quarter = 512 // round_up(self.sum_registers + 48, 8)
        return max(
            1, min(4 * warps_per_quarter // (self.threads // 32), 4 if self.tile.family == "stream" else 2)
        )

    @property
    def stage_bytes(self) -> int:
        return (self.tile.p + self.tile.q) * TILE_K

    @functools.cached_property
    def box_bytes(self) -> int:
        return math.gcd(self.tile.q * self.staged_dtype.itemsize, 128)

    @functools.cached_property
    def memory(self) -> tuple[int, int, int]:
        """The most stages, the output boxes of each warp, and the bytes before the first stage."""
        tile = self.tile
        if tile.family == "stream":
            stages = min(12, (SHARED_BYTES - 8192) // self.stage_bytes)
            return stages, 0, round_up(4 * tile.q + 64 + self._ring_bytes(stages), 1024)
        factors, one_box_each = 8 * tile.q + 4 * tile.p + 32, 4 * tile.groups * 16 * self.box_bytes
        whole_tile = tile.p * tile.q * self.staged_dtype.itemsize // one_box_each
        for stages in range(tile.stages or 12, 1, -1):
            fixed = factors + self._ring_bytes(stages)
            boxes = min(whole_tile, (SHARED_BYTES - stages * self.stage_bytes - fixed) // one_box_each)
            # Past four stages, a tile that leaves in one round is worth more than another stage.
            if boxes > 0 and (
                boxes == whole_tile or (stages <= 4 and 4 * boxes >= whole_tile) or stages <= 3
            ):
                boxes = ceil_div(whole_tile, ceil_div(whole_tile, boxes))
                return stages, boxes, round_up(boxes * one_box_each + fixed, 1024)
        raise AssertionError(f"{self} does not fit shared memory")

    def _ring_bytes(self, stages: int) -> int:
        slot = round_up(4 * (self.tile.p + self.tile.q // self.granule), 32) if self.granule else 0
        batches = ceil_div(stages, 4) + 1
        return 16 * (stages + batches) + 64 + 4 * batches * slot

    def shared_bytes(self, stages: int, splits: int = 1) -> int:
        inbox = 32 * self.tile.p * ceil_div(self.tile.q // 8, splits) * (splits - 1)
        return self.memory[2] + stages * self.stage_bytes + inbox

    @functools.cached_property
    def program(self) -> Program:
        tile, (stages, boxes, offset) = self.tile, self.memory
        width, formats = (
            tile.q,
            (FORMAT_NAMES[self.p_dtype] + FORMAT_NAMES[self.q_dtype]).upper(),
        )
        per_slab = tile.q * self.staged_dtype.itemsize // self.box_bytes
        defines: dict[str, object] = {
            "MMA_ATOM": f"MMA_64x{width}x32_F32{formats}_SS_TN",
            "GROUPS": tile.groups,
            "SLABS": tile.p // (64 * tile.groups),
            "TILE_Q": tile.q,
            "PARTIALS": tile.partials,
            "GRANULE": self.granule,
            "MULTICAST": tile.family == "tiled",
            "TRACE": tile.trace,
            "SCALE_BATCHES": ceil_div(stages, 4) + 1,
            "OUT_FORMAT": FORMAT_CODES[self.out_dtype],
            "STAGED_FORMAT": FORMAT_CODES[self.staged_dtype],
            "BOX_BYTES": self.box_bytes,
            "BOXES": min(boxes, per_slab),
            "BUFFERS": max(1, boxes // per_slab),
            "MAX_STAGES": stages,
            "STAGES_OFFSET": offset,
            "THREADS": self.threads,
            "MIN_BLOCKS": self.most_resident,
            "MATH_REGISTERS": self.math_registers,
        }
        if width not in COMMON_WIDTHS:
            defines["CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"] = 1
        return Program(ROOT, f"sm90/{tile.family}.cuh", tuple(defines.items()))


_interned = functools.cache(Kernel)  # so that what a kernel derives is derived once
