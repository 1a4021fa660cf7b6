"""The requests that bring operands to FP8, and into the layout that a kernel needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fp8dispatch.grid import WHOLE, Block, grid_shape
from fp8dispatch.layout import ALIGNED, Layout, round_up

SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal
SECTOR = 32  # bytes; rows that start between two are slower to write


@dataclass(frozen=True, slots=True)
class Preset:
    """What the caller gives in place of the maxima that a quantizer would find."""

    grid: Layout | None  # fp32, with stride 0 where one value serves a whole axis; None for a Python number
    is_amax: bool = False  # else it holds the scales themselves


@dataclass(frozen=True, slots=True)
class QuantizeRequest:
    """Quantize `source` into the row-major `data`, and write one scale for each `block`.

    Launched with ``(source, preset, data, scale)``, and then the data and scale of `transposed`, if any.
    """

    source: Layout
    data: Layout
    scale: Layout  # fp32
    block: Block
    preset: Preset | None = None
    amax_limit: float | None = None
    power_of_two: bool = False
    transposed: "QuantizeRequest | None" = None  # a second result, from `source.t()` with the same options

    @staticmethod
    def for_gemm(source: Layout, block: Block, dtype: torch.dtype) -> "QuantizeRequest":
        """A request whose results have the pitches that every GEMM kernel reads best."""
        data = _padded(dtype, source.shape, SECTOR)
        floats = 1 if block[1] in (WHOLE, 1) else ALIGNED // 4
        scale = _padded(torch.float32, grid_shape(source.shape, block), floats)
        return QuantizeRequest(source, data, scale, block)

    @property
    def preset_is_tensor(self) -> bool:
        return self.preset is not None and self.preset.grid is not None

    @property
    def preset_is_number(self) -> bool:
        return self.preset is not None and self.preset.grid is None

    @property
    def parts(self) -> tuple["QuantizeRequest", ...]:
        """One request for each result."""
        return (replace(self, transposed=None), self.transposed) if self.transposed else (self,)

    def allocators(self, device: torch.device) -> list[Callable[[], torch.Tensor]]:
        """For the results, in the order in which a launch takes them."""
        return [x.allocator(device) for part in self.parts for x in (part.data, part.scale)]

    def write_scales(self, given: torch.Tensor | float, scale: torch.Tensor) -> None:
        """Form the scales from the blocks' maxima, or from the preset. This defines their bits."""
        scale = self.scale.view(scale)
        if isinstance(given, torch.Tensor):
            given = given.detach()
            scale.copy_(self.preset.grid.view(given) if self.preset and self.preset.grid else given)
        else:
            scale.fill_(given)
        if self.preset is None or self.preset.is_amax:
            if self.amax_limit is not None:
                scale.clamp_(max=self.amax_limit)
            # By a tensor, since on a GPU torch divides by a number through its rounded reciprocal.
            scale.div_(torch.full_like(scale, torch.finfo(self.data.dtype).max)).clamp_(min=SMALLEST_SCALE)
        if self.power_of_two:
            rounded = ((scale.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
            scale.copy_(torch.where(scale.isfinite(), rounded, scale))


@dataclass(frozen=True, slots=True)
class RepackRequest:
    """Copy FP8 `source` into the corner of a row-major `target`, and fill the rest with zeros.

    A target in bf16 gets the same values, and one in the fnuz twin gets half of each.
    Launched with ``(source, target)``.
    """

    source: Layout
    target: Layout


def _padded(dtype: torch.dtype, shape: tuple[int, int], multiple: int) -> Layout:
    """`Layout.packed` that leaves no guard on a symbolic size."""
    return Layout(dtype, shape, (round_up(torch.sym_max(shape[1], 1), multiple), 1))  # type: ignore[arg-type]
