"""How a tensor of the model is put together from tensors on disk, and taken apart again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8dispatch.formats import OCP
from fp8dispatch.hf.checkpoint import Stored
from fp8dispatch.quantization import dequantize

E8M0 = torch.float8_e8m0fnu


@dataclass(frozen=True)
class Placement:
    """A stored tensor's place. Its last two axes are a grid, of which each cell may be repeated."""

    name: str
    key: str
    stored_shape: tuple[int, ...]
    stored_dtype: torch.dtype
    index: tuple[Any, ...]
    grid: tuple[int, ...]
    repeats: tuple[int, int]

    @staticmethod
    def of(
        stored: Stored, index: tuple[Any, ...], grid: tuple[int, ...], repeats: tuple[int, int] = (1, 1)
    ) -> "Placement":
        assert stored.dtype is not None
        return Placement(stored.name, stored.key, stored.shape, stored.dtype, index, grid, repeats)

    def write(self, whole: Tensor, tensor: Tensor) -> None:
        place = whole[self.index]
        tensor = (tensor.view(E8M0) if tensor.dtype == torch.uint8 else tensor).reshape(self.grid)
        for axis, repeats in zip((-2, -1), self.repeats, strict=True):
            if repeats > 1:
                tensor = tensor.float().repeat_interleave(repeats, axis).narrow(axis, 0, place.shape[axis])
        place.copy_(tensor.view(place.shape))

    def read(self, whole: Tensor) -> Tensor:
        """The stored tensor again, bit for bit, on the host."""
        part = whole[self.index]
        if self.repeats != (1, 1):
            part = part[..., :: self.repeats[0], :: self.repeats[1]]
        dtype = E8M0 if self.stored_dtype == torch.uint8 else self.stored_dtype
        part = part.to("cpu", copy=True).to(dtype).view(self.stored_dtype)
        return part.reshape(self.stored_shape).contiguous()


@dataclass(frozen=True)
class Assembly:
    """FP8 data or fp32 scales. Nothing is rounded on the way in or out."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: list[Placement]
    positive: bool = False  # inputs are divided by it

    @property
    def sources(self) -> list[str]:
        return [placement.key for placement in self.placements]

    def is_stored_as(self, name: str) -> bool:
        """Whether it is FP8 data that lies on disk whole, under this name."""
        return self.dtype in OCP and self.sources == [name]

    def gather(self, tensors: Mapping[str, Tensor]) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device=tensors[self.sources[0]].device)
        for placement in self.placements:
            placement.write(whole, tensors[placement.key])
        if self.dtype not in OCP and not self._usable(whole):
            name = next(x.name for x in self.placements if not self._usable(whole[x.index]))
            raise ValueError(f"{name} holds a scale that is not finite{' and positive' * self.positive}")
        return whole

    def scatter(self, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
        return ((placement.key, placement.read(whole)) for placement in self.placements)

    def _usable(self, scales: Tensor) -> bool:
        return scales.is_meta or bool((scales.isfinite() & (scales > 0 if self.positive else True)).all())


@dataclass(frozen=True)
class Widening:
    """An FP8 weight whose module needs its real values, such as a router's."""

    data: Tensor
    scale: Tensor
    stored: dict[str, Tensor]  # the weight and its scales, as they were read
    dtype: torch.dtype

    def values(self) -> Tensor:
        return dequantize(self.data, self.scale, self.dtype)

    def scatter(self, key: str, values: Tensor) -> dict[str, Tensor]:
        """What was read, unless the values have been changed since."""
        return self.stored if torch.equal(values.cpu(), self.values().to(values.dtype)) else {key: values}
