"""The compile-time side of the SM90 kernels: a tile, and the variant of it that a request needs."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fp8dispatch.formats import FP8
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ALIGNED, ceil_div, round_up
from fp8dispatch.request import GemmRequest, GroupAxis
from fp8dispatch_backends.cutlass.formats import FORMAT_CODES, FORMAT_NAMES, ROOT
from fp8dispatch_backends.sources import Program

ARCH = "sm_90a"
TILE_K = 128
MOST_STAGES = 12
MOST_GROUPS = 512  # their table is in shared memory
SHARED_BYTES = 227 * 1024
COMMON_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)  # CuTe has the rest in a header that takes long to parse


# "blocks" have one scale for 128 columns of the weight, and "groups" may have one for each.
Sums = Literal["fast", "promoted", "blocks", "groups"]


class Tile(NamedTuple):
    """The shape of one block's work. config.cuh explains P and Q."""

    family: Literal["tiled", "stream"]
    p: int
    q: int
    teams: int = 1  # warpgroups that take whole tiles in turn; if 1, they share each


class Variant(NamedTuple):
    """What a kernel must know of a request at compile time."""

    a_dtype: torch.dtype
    b_dtype: torch.dtype
    out_dtype: torch.dtype
    accumulate: bool
    sums: Sums
    group_axis: GroupAxis | None = None
    by_lanes: bool = False  # TMA cannot address `out`, or add to it
    source: torch.dtype | None = None  # of an activation that the kernel quantizes itself

    @staticmethod
    def of(request: GemmRequest) -> "Variant":
        out, groups = request.out.tidy(), request.groups
        in_16_bits = request.accumulate and out.dtype != torch.float32
        ends = math.gcd(request.n, groups.out_stride if groups else 0) * out.dtype.itemsize
        by_lanes = in_16_bits or ends % ALIGNED != 0 or not out.rows_aligned(ALIGNED)
        sums: Sums = "fast" if request.fast_accum else "promoted"
        if request.k_block:
            sums = "blocks" if request.b.block[0] in (128, WHOLE) else "groups"
        types = request.a.data.dtype, request.b.data.dtype, out.dtype
        return Variant(*types, in_16_bits, sums, groups.axis if groups else None, by_lanes)


class Memory(NamedTuple):
    """How a kernel divides shared memory."""

    stages: int  # at most
    boxes: int  # for each math warp's output
    stages_offset: int


@dataclass(frozen=True)
class Kernel:
    """One binary. Get it from `kernel_for`, so that what it derives is derived once."""

    tile: Tile
    variant: Variant

    def __str__(self) -> str:
        grouped = f", grouped along {self.variant.group_axis}" if self.variant.group_axis else ""
        formats = "{} by {} to {}".format(*(FORMAT_NAMES[dtype] for dtype in self.variant[:3]))
        source = f", quantizing {FORMAT_NAMES[self.variant.source]}" if self.variant.source else ""
        shape = f"{self.tile.family} {self.tile.p}x{self.tile.q}{' in turn' * (self.tile.teams > 1)}"
        return f"{shape}, {formats}, {self.variant.sums}{grouped}{source}"

    @functools.cached_property
    def tiled(self) -> bool:
        return self.tile.family == "tiled"

    @functools.cached_property
    def warpgroups(self) -> int:
        """The warpgroups that multiply."""
        return 3 if self.tile.p == 192 else min(self.tile.p // 64, 2)

    @functools.cached_property
    def slabs(self) -> int:
        """The parts of 64 rows that each of them owns."""
        return self.tile.p * self.tile.teams // 64 // self.warpgroups

    @functools.cached_property
    def may_swap(self) -> bool:
        """Whether a tiled kernel's main loop is the same for either order of the operands."""
        variant = self.variant
        plain_store = self.staged_dtype.itemsize == 2 and not (variant.by_lanes or variant.group_axis)
        return self.tiled and plain_store and not self.granule and variant.a_dtype == variant.b_dtype

    @functools.cached_property
    def may_split(self) -> bool:
        """Whether the blocks of a cluster can share one tile's K. Larger tiles leave no room for an inbox."""
        small = self.tile.p == 128 and self.tile.q <= 128 and self.tile.teams == 1
        return not self.tiled or (small and not self.variant.group_axis)

    @functools.cached_property
    def quantizers(self) -> int:
        """The warps that quantize."""
        return 8 if self.variant.source else 0

    @functools.cached_property
    def partials(self) -> int:
        """Two sets hide a promotion, where they fit. Two warpgroups also hide each other's additions."""
        if self.variant.sums == "fast":
            return 0
        widest = 128 if self.variant.sums == "blocks" else 96
        return 2 if self.warpgroups == 1 or (self.tile.p == 128 and self.tile.q <= widest) else 1

    @functools.cached_property
    def batch(self) -> int:
        """The blocks whose scales come together, and after which the tensor cores' queue drains."""
        dense_groups = self.variant.sums == "groups" and not self.variant.group_axis
        widest = dense_groups and self.tile[1:3] in ((256, 96), (128, 160))
        return 8 if widest or (self.partials == 2 and self.tiled) else 4

    @functools.cached_property
    def granule(self) -> int:
        """The columns of the tile that share a block scale, or 0 without block scales."""
        if self.variant.sums in ("fast", "promoted"):
            return 0
        return math.gcd(self.tile.q, 128) if self.tiled and self.variant.sums == "blocks" else 1

    @functools.cached_property
    def sum_registers(self) -> int:
        width = self.tile.q
        return (self.slabs + self.partials) * width // 2 + (width // 4 if self.granule == 1 else 0)

    @functools.cached_property
    def math_registers(self) -> int:
        """What each math warp takes from the warps that load, or 0 where there are enough for all."""
        if self.warpgroups == 3:
            return 160 if self.sum_registers > 112 else 152
        return 0 if self.warpgroups == 1 else 224 if self.variant.group_axis else 232

    @functools.cached_property
    def most_resident(self) -> int:
        """The blocks that an SM's registers are made to hold."""
        if self.quantizers:
            return 2
        return 1 if self.tiled else 4 if self.sum_registers <= 32 else 3 if self.sum_registers <= 64 else 2

    @functools.cached_property
    def threads(self) -> int:
        return 128 * self.warpgroups + (128 if self.tiled else 64) + 32 * self.quantizers

    @functools.cached_property
    def stage_bytes(self) -> int:
        return (self.tile.p + self.tile.q) * TILE_K

    @functools.cached_property
    def staged_dtype(self) -> torch.dtype:
        return torch.float32 if self.variant.accumulate else self.variant.out_dtype

    @functools.cached_property
    def box_bytes(self) -> int:
        return math.gcd(self.tile.q * self.staged_dtype.itemsize, 128)

    @functools.cached_property
    def memory(self) -> Memory:
        p, q = self.tile.p, self.tile.q
        if not self.tiled:
            return Memory(MOST_STAGES, 0, round_up(self._with_rings(8 * q + 64, MOST_STAGES), 1024))
        teams = self.tile.teams
        factors = teams * (4 * (p + q + (max(p, q) if self.may_swap else q)) + 88) + 56 * self.may_split
        groups = 8 * MOST_GROUPS + 256 if self.variant.group_axis else 0  # their table, and the tickets
        box_each = 4 * self.warpgroups * 16 * self.box_bytes
        whole_tile = teams * p * q * self.staged_dtype.itemsize // box_each
        for stages in range(MOST_STAGES, 2, -1):
            fixed = self._with_rings(factors + groups, stages)
            boxes = min(whole_tile, (SHARED_BYTES - stages * self.stage_bytes - fixed) // box_each)
            # Past four stages, a tile that leaves at once is worth more than another, unless that is hidden.
            if boxes == whole_tile or (boxes > 0 and (stages <= 4 or teams > 1)):
                boxes = ceil_div(whole_tile, ceil_div(whole_tile, boxes))
                return Memory(stages, boxes, round_up(boxes * box_each + fixed, 1024))
        raise AssertionError(f"{self} does not fit shared memory")

    @functools.cached_property
    def stages_whole_tile(self) -> bool:
        """Whether a warp can stage all its results without waiting for any to leave."""
        return self.memory.boxes * self.box_bytes == self.slabs * self.tile.q * self.staged_dtype.itemsize

    def _with_rings(self, before: int, stages: int) -> int:
        """The bytes `before` the rings, and then their barriers and the block scales."""
        scales = self.tile.p + self.tile.q // self.granule + 4 * (self.granule == 1) if self.granule else 0
        batches, alignment = ceil_div(stages, self.batch) + 1, 32 * self.batch
        barriers = round_up(before + 16 * stages + 16, alignment) + alignment
        return barriers + batches * round_up(4 * self.batch * scales, alignment)

    def shared_bytes(self, stages: int, splits: int = 1) -> int:
        # The sums that a block owns: a warpgroup's, or its share of each warp's pieces.
        owned = 64 * self.tile.q if self.tiled else 8 * self.tile.p * ceil_div(self.tile.q // 8, splits)
        return self.memory.stages_offset + stages * self.stage_bytes + 4 * owned * (splits - 1)

    @functools.cached_property
    def program(self) -> Program:
        tile, (stages, boxes, stages_offset) = self.tile, self.memory
        operands = self.variant[:2] if self.tiled else self.variant[1::-1]
        formats = "".join(FORMAT_NAMES[dtype] for dtype in operands).upper()
        boxes_per_slab = tile.q * self.staged_dtype.itemsize // self.box_bytes
        one_by_one = self.box_bytes == 128 and self.stages_whole_tile  # each leaves as soon as it is full
        in_round = 1 if one_by_one else max(min(boxes, boxes_per_slab), 1)
        defines: dict[str, object] = {
            "MMA_ATOM": f"MMA_64x{tile.q}x32_F32{formats}_SS_TN",
            "TILED": self.tiled,
            "GROUP_AXIS": (None, "m", "k").index(self.variant.group_axis),
            "MOST_GROUPS": MOST_GROUPS,
            "WARPGROUPS": self.warpgroups,
            "QUANTIZERS": self.quantizers,
            "SOURCE_IS_FP16": self.variant.source == torch.float16,
            "Q_FORMAT": FP8.index(operands[1]),
            "SLABS": self.slabs,
            "IN_TURN": tile.teams > 1,
            "TILE_Q": tile.q,
            "PARTIALS": self.partials,
            "BATCH": self.batch,
            "GRANULE": self.granule,
            "OUT_FORMAT": FORMAT_CODES[self.variant.out_dtype],
            "STAGED_FORMAT": FORMAT_CODES[self.staged_dtype],
            "OUT_BY_TMA": not self.variant.by_lanes,
            "BOX_BYTES": self.box_bytes,
            "BOXES": in_round,
            "BUFFERS": boxes // in_round,
            "MAX_STAGES": stages,
            "STAGES_OFFSET": stages_offset,
            "THREADS": self.threads,
            "MIN_BLOCKS": self.most_resident,
            "MATH_REGISTERS": self.math_registers,
            "MAY_SWAP": self.may_swap,
            "MAY_SPLIT": self.may_split,
        }
        if tile.q not in COMMON_WIDTHS:
            defines["CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"] = 1
        return Program(ROOT, f"sm90/{tile.family}.cuh", tuple(defines.items()))


kernel_for = functools.cache(Kernel)
