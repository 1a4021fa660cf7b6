"""Refuses an `out` that shares memory with itself or with an input."""

from collections.abc import Callable
from typing import Any

import torch

from fp8dispatch.arguments import Call
from fp8dispatch.layout import Spec


def overlap_guard(call: Call, out: Spec, offsets: Spec | None = None) -> Callable[..., None]:
    """Check `out` against itself now, and return the check of each call's addresses."""
    if 0 in out.shape:
        return lambda *arguments: None
    axes, reach = _axes(out), out.dtype.itemsize
    for stride, size in axes:
        if stride < reach:
            raise ValueError(
                f"out overlaps itself: its shape is {list(out.shape)} and its strides {out.strides}"
            )
        reach += stride * (size - 1)
    given = [(Call._fields.index(name), name, spec) for name, spec in call.tensors().items()]
    inputs = [
        (index, name, spec, _span(spec, _axes(spec)))
        for index, name, spec in given + ([(-1, "offsets", offsets)] if offsets else [])
        if name != "out" and spec.device == out.device and 0 not in spec.shape
    ]
    out_index = Call._fields.index("out")

    def guard(*arguments: Any) -> None:
        start = torch.Tensor.data_ptr(arguments[out_index])
        for index, name, spec, span in inputs:
            distance = arguments[index].data_ptr() - start
            if -span < distance < reach and not _side_by_side(out, spec, distance):
                raise ValueError(f"out overlaps {name} in memory; pass a separate tensor")

    return guard


def _axes(spec: Spec) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each axis that moves, the innermost first."""
    pairs = zip(spec.strides, spec.shape, strict=True)
    return sorted((stride * spec.dtype.itemsize, size) for stride, size in pairs if size > 1)


def _span(spec: Spec, axes: list[tuple[int, int]]) -> int:
    return spec.dtype.itemsize + sum(stride * (size - 1) for stride, size in axes)


def _side_by_side(first: Spec, second: Spec, distance: int) -> bool:
    """Whether two interleaved tensors are different columns of one buffer, `distance` bytes apart."""
    for pitch in {stride for stride, _ in _axes(first) + _axes(second) if stride}:
        width_1, width_2 = (
            _span(spec, [axis for axis in _axes(spec) if axis[0] % pitch]) for spec in (first, second)
        )
        if width_1 <= distance % pitch <= pitch - width_2:
            return True
    return False
