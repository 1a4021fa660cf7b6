"""The requests that bring operands to FP8, and into the layout that a kernel needs."""

from dataclasses import dataclass

from fp8dispatch.grid import Block
from fp8dispatch.layout import Layout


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
