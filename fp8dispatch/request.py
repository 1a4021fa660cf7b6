"""The jobs that a backend can be asked for. A request is checked, hashable and holds no tensors."""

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


@dataclass(frozen=True, slots=True)
class QuantizeRequest:
    """Quantize `source` into `data`, with one scale for each `block`.

    Launched with ``(source, data, scale)``. A static scale is read (and rounded in place, if
    `power_of_two` asks), and any other is written.
    """

    source: Layout
    data: Layout
    scale: Layout  # fp32
    block: Block
    static: bool = False
    amax_limit: float | None = None
    power_of_two: bool = False


@dataclass(frozen=True, slots=True)
class RepackRequest:
    """Copy FP8 `source` into the corner of a row-major `target`, and fill the rest with zeros.

    A target in bf16 gets the same values, and one in the fnuz twin gets half of each.
    Launched with ``(source, target)``.
    """

    source: Layout
    target: Layout


Request = GemmRequest | QuantizeRequest | RepackRequest
