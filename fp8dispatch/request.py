"""The GEMM that a backend is asked for. A request is checked, hashable and holds no tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fp8dispatch.grid import SCALINGS, WHOLE, Block
from fp8dispatch.layout import Layout

# Runs one request on the current device and stream. Its arguments are listed with each request.
Launch = Callable[..., None]

GroupAxis = Literal["m", "k"]
K_GROUP_MULTIPLE = 128


@dataclass(frozen=True, slots=True)
class Operand:
    """One side of a GEMM with K as its second axis: `a` as [M, K], or `b` as [N, K]."""

    data: Layout
    scale: Layout | None  # the grid, with stride 0 along a WHOLE axis; None for a Python number
    block: Block  # an axis that has a single scale is always WHOLE

    @property
    def shifts(self) -> tuple[int, int]:
        """By how many bits a row's and a column's index are shifted to give their scale's."""
        row_shift, k_shift = (max(size, 1).bit_length() - 1 for size in self.block)
        return row_shift, k_shift

    @property
    def scale_strides(self) -> tuple[int, int]:
        """The grid's strides in elements, which are 0 for a number."""
        return self.scale.strides if self.scale else (0, 0)


@dataclass(frozen=True, slots=True)
class Groups:
    """How `offsets` (int32 [count], contiguous, on the device) divide a GEMM into many.

    Group g ends at ``clamp(max(offsets[: g + 1]), 0, size of the axis)`` and starts where the one before
    it ends, so no offsets reach out of bounds. What lies outside a group never shows in it, not even a NaN.

    Along "m" each group has its own rows of `a` and `out`, and its own matrix of `b`. Rows past the last
    group are written as zeros, or left as they are with `accumulate`.

    Along "k" each group has its own columns of `a` and `b`, and its own matrix of `out`, in which an empty
    group gives zeros. K and every offset are multiples of K_GROUP_MULTIPLE, and there is no bias.

    The request's layouts are those of group 0. The strides below are the elements from one group's first
    element to the next one's, and 0 where all share one matrix. Rows and blocks of a shared matrix count from
    its own start, not the group's. Groups may interleave, as the column ranges of one wide matrix do.
    """

    count: int
    axis: GroupAxis = "m"
    b_stride: int = 0
    scale_a_stride: int = 0  # along "m" it is 0 unless `a` has a single scale for each group
    scale_b_stride: int = 0
    bias_stride: int = 0
    out_stride: int = 0


@dataclass(frozen=True, slots=True)
class GemmRequest:
    """``out = ((a * scale_a) @ (b * scale_b).T + bias [+ out]) [/ out_scale]``.

    Launched with ``(a, b, scale_a, scale_b, bias, out, out_scale)``, and then ``offsets`` if it has groups.
    """

    a: Operand
    b: Operand
    out: Layout  # [M, N]; an FP8 one comes with an out_scale
    bias: Layout | None = None  # [1, N]
    out_scale: Layout | None = None  # [1, 1]; None for a Python number, and where `out` is not FP8
    accumulate: bool = False
    fast_accum: bool = False
    groups: Groups | None = None

    @property
    def m(self) -> int:
        return self.a.data.shape[0]

    @property
    def n(self) -> int:
        return self.b.data.shape[0]

    @property
    def k(self) -> int:
        return self.a.data.shape[1]

    @property
    def k_block(self) -> int:
        """The finest block along K on either side, or WHOLE if the scales can wait for the epilogue."""
        return min((side.block[1] for side in (self.a, self.b) if side.block[1]), default=WHOLE)

    @property
    def scaling(self) -> str:
        """The scaling's name, or its blocks where it has none."""
        blocks = self.a.block, self.b.block
        spelled = " by ".join("x".join(str(size or "all") for size in block) for block in blocks)
        return next((name for name, known in SCALINGS.items() if known == blocks), spelled)
