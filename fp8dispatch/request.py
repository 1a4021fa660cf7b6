"""The GEMM that a backend is asked for. A request is checked, hashable and holds no tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from fp8dispatch.grid import SCALINGS, WHOLE, Block
from fp8dispatch.layout import Layout

# Runs one request on the current device and stream. Its arguments are listed with each request.
Launch = Callable[..., None]


@dataclass(frozen=True, slots=True)
class Operand:
    """One side of a GEMM with K as its second axis: `a` as [M, K], or `b` as [N, K]."""

    data: Layout
    scale: Layout | None  # the grid, with stride 0 along a WHOLE axis; None for a Python number
    block: Block  # an axis that has a single scale is always WHOLE


@dataclass(frozen=True, slots=True)
class GemmRequest:
    """``out = ((a * scale_a) @ (b * scale_b).T + bias [+ out]) [/ out_scale]``.

    Launched with ``(a, b, scale_a, scale_b, bias, out, out_scale)``.
    """

    a: Operand
    b: Operand
    out: Layout  # [M, N]; an FP8 one comes with an out_scale
    bias: Layout | None = None  # [1, N]
    out_scale: Layout | None = None  # [1, 1]; None for a Python number, and where `out` is not FP8
    accumulate: bool = False
    fast_accum: bool = False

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
