"""What is decided at launch, and so costs no further binary."""

import math
from typing import NamedTuple

from fp8dispatch.layout import Layout, ceil_div
from fp8dispatch_backends.cutlass.sm90.kernel import TILE_K

BAND_BYTES, BAND_ROWS = 16 << 20, 2048  # the activations that L2 keeps while a band is crossed, at least


def bands(m: int, k: int, teams: int) -> int:
    """Into how many the rows are cut. Tiles in turn are small, and need more readers of a weight at once."""
    return ceil_div(m, max(BAND_ROWS * teams, BAND_BYTES // k))


def straddling(operand: Layout) -> float:
    """The share of its rows that start within a line of L2, so that two blocks of K read each line."""
    return 1 - math.gcd(operand.strides[0], TILE_K) / TILE_K


class Schedule(NamedTuple):
    """How a kernel's blocks divide one problem."""

    stages: int
    tiles: int = 0  # stream: the tiles that the weight's rows are cut into
    splits: int = 1  # the blocks of a cluster, each with its part of K
    cluster_p: int = 1  # tiled: the blocks of a cluster that share a tile of Q
    cluster_q: int = 1  # ... and that share a tile of P
    turns: int = 1  # stream: the tiles that a block takes, one after another
    swapped: bool = False  # P is the weight, as it always is in stream
    on_demand: bool = False  # groups along M: a cluster that has finished a tile takes whichever is next
    lingers: bool = False  # tiled: the next kernel starts only when this one has ended

    def __str__(self) -> str:
        share = f"K split {self.splits} ways"
        if self.tiles:
            share = f"{self.turns} to a block" if self.turns > 1 else share
            return f"({self.stages} stages, {self.tiles} tiles of the weight, {share})"
        share = share if self.splits > 1 else f"clusters of {self.cluster_p}x{self.cluster_q}"
        options = ", swapped" * self.swapped + ", tiles on demand" * self.on_demand
        options += ", lingering" * self.lingers
        return f"({self.stages} stages, {share}{options})"
