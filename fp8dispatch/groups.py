"""Where the groups of a grouped GEMM lie: in memory, and along the axis that its offsets divide.

Nothing here reads the offsets on the host, and every shape follows from other shapes alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dispatch.layout import Layout, allocator
from fp8dispatch.request import GemmRequest

A, B, SCALE_A, SCALE_B, BIAS, OUT, OUT_SCALE, OFFSETS = range(8)  # the arguments of a GEMM's launch
STRIDES = {B: "b_stride", SCALE_A: "scale_a_stride", SCALE_B: "scale_b_stride"}
STRIDES |= {BIAS: "bias_stride", OUT: "out_stride"}


class Stack(NamedTuple):
    """The matrices of one argument: one for each group, or a single one."""

    count: int = 1  # type: ignore[assignment]
    stride: int = 0  # in elements

    def view(self, layout: Layout, tensor: Tensor) -> Tensor:
        return tensor.as_strided((self.count, *layout.shape), (self.stride, *layout.strides))

    def allocator(self, layout: Layout, device: torch.device) -> Callable[[], Tensor]:
        return allocator((self.count, *layout.shape), layout.dtype, device, (self.stride, *layout.strides))

    def packed(self, layout: Layout) -> "Stack":
        """As many matrices of `layout`, each right after the one before."""
        span = max(1, *(size * step for size, step in zip(layout.shape, layout.strides, strict=True)))
        return Stack(self.count, span if self.count > 1 else 0)

    def tall(self, layout: Layout) -> Layout | None:
        """All the rows as one matrix, if a single stride steps through them."""
        rows, columns = layout.shape
        if self.count > 1 and self.stride != rows * layout.strides[0]:
            return None
        return replace(layout, shape=(self.count * rows, columns))

    def rows_aligned(self, layout: Layout, alignment: int) -> bool:
        steps_well = self.stride > 0 and self.stride * layout.dtype.itemsize % alignment == 0
        return layout.rows_aligned(alignment) and (self.count == 1 or steps_well)


def stack_of(request: GemmRequest, argument: int) -> Stack:
    groups = request.groups
    if groups is None or groups.count == 1 or argument not in STRIDES:
        return Stack()
    stride = getattr(groups, STRIDES[argument])
    always_stacked = argument == (B if groups.axis == "m" else OUT)
    return Stack(groups.count, stride) if stride or always_stacked else Stack()


def with_stacks(request: GemmRequest, stacks: Mapping[int, Stack]) -> GemmRequest:
    """The request, with the groups of these arguments lying as given."""
    if request.groups is None:
        return request
    strides: dict[str, Any] = {
        STRIDES[index]: stacks[index].stride for index in stacks.keys() & STRIDES.keys()
    }
    return replace(request, groups=replace(request.groups, **strides))


def group_ends(offsets: Tensor, size: int) -> Tensor:
    """Where each group really ends, whatever the offsets hold."""
    return offsets.cummax(0).values.clamp(0, size)


def group_of_each(offsets: Tensor, size: int) -> Tensor:
    """The group of each index of the axis. Past the last group it is the number of groups."""
    indices = torch.arange(size, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(group_ends(offsets, size), indices, right=True)


def padded_order(offsets: Tensor, size: int, multiple: int) -> tuple[Tensor, Tensor]:
    """The axis with each group padded to a `multiple`, at a length that holds any groups.

    Returns the index that each place comes from, which is `size` for padding, and the new offsets.
    """
    count = offsets.shape[0]
    length = min(size, (size + count * (multiple - 1)) // multiple) * multiple
    # Each has a 0 in front and a last group after it, which is empty and takes the places left over.
    bounds = torch.nn.functional.pad(group_ends(offsets, size), (1, 1))
    sizes = bounds[1:-1] - bounds[:-2]
    ends = ((sizes + (multiple - 1)) // multiple * multiple).cumsum(0, dtype=torch.int32)
    places = torch.arange(length, dtype=torch.int32, device=offsets.device)
    group = torch.searchsorted(ends, places, right=True)
    source = places - torch.nn.functional.pad(ends, (1, 0))[group] + bounds[group]
    return torch.where(source < bounds[group + 1], source, size), ends
