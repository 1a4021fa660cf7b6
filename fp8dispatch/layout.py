"""Where a tensor's elements lie in memory, without the tensor."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import torch

from fp8dispatch.private import empty_on_current_gpu

ALIGNED = 16  # bytes; no kernel asks for more
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """The least one that is no smaller."""
    return 1 << (value - 1).bit_length()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


class Spec(NamedTuple):
    """A caller's tensor of any rank. Its sizes are symbolic under `torch.compile`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    misalignment: int  # its address modulo ALIGNED
    requires_grad: bool


Signature = tuple[object, ...] | type
Argument = Spec | type  # anything but a tensor is known by its type alone


def signature(value: object) -> Signature:
    """The fields of a plain tensor's Spec as a bare tuple, which is cheaper to make; else its type.

    A lazily negated tensor, such as ``z.conj().imag``, is not plain: its memory holds other values.
    """
    x: Any = value
    if type(x) not in PLAIN_TENSORS or x.is_neg():
        return type(x)
    return x.dtype, x.shape, x.stride(), x.device, x.data_ptr() & 15, x.requires_grad


def from_signature(value: Signature) -> Argument:
    return Spec._make(value) if isinstance(value, tuple) else value


def describe(value: object) -> Argument:
    """Like `signature`, for a tensor that may be fake or a subclass and so have no address."""
    if not isinstance(value, torch.Tensor):
        return type(value)
    if value.layout != torch.strided or value.is_nested:
        raise TypeError("sparse and nested tensors are not supported; pass a dense one")
    return Spec(value.dtype, value.shape, value.stride(), value.device, 0, value.requires_grad)


@final
@dataclass(frozen=True, slots=True)
class Layout:
    """A matrix in memory. With any tensor that starts at the same address it gives the matrix itself.

    Launches are handed the caller's tensors as they are, of whatever shape, and read them by the
    request's layouts, since making a view costs as much as a third of a launch.
    """

    dtype: torch.dtype
    shape: tuple[int, int]
    strides: tuple[int, int]  # in elements
    alignment: int = ALIGNED  # of the first element's address, in bytes

    @staticmethod
    def packed(dtype: torch.dtype, rows: int, columns: int, pitch_multiple: int = 1) -> "Layout":
        """A fresh row-major matrix whose rows are a multiple of `pitch_multiple` elements apart."""
        return Layout(dtype, (rows, columns), (round_up(max(columns, 1), pitch_multiple), 1))

    @staticmethod
    def flatten(spec: Spec) -> "Layout | None":
        """The tensor with its leading axes as rows, or None if no single stride steps through them."""
        *leading, (columns, column_stride) = [(1, 1), *zip(spec.shape, spec.strides, strict=True)]
        rows = math.prod(size for size, _ in leading)
        if rows * columns == 0:
            return Layout.packed(spec.dtype, rows, columns)
        axes = [(size, stride) for size, stride in leading if size > 1]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
            return None
        alignment = math.gcd(spec.misalignment, ALIGNED)
        return Layout(spec.dtype, (rows, columns), (axes[-1][1] if axes else 1, column_stride), alignment)

    def t(self) -> "Layout":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def tidy(self, pitch_multiple: int = ALIGNED) -> "Layout":
        """The same matrix, with the arbitrary strides of one-element axes made those of a row-major one."""
        rows, columns = self.shape
        pitch = self.strides[0] if rows > 1 else round_up(max(columns, 1), pitch_multiple)
        return replace(self, strides=(pitch, self.strides[1] if columns > 1 else 1))

    def rows_aligned(self, alignment: int) -> bool:
        """Whether rows are contiguous, do not overlap, and each start at a multiple of `alignment` bytes."""
        pitch, step = self.strides
        starts = math.gcd(self.alignment, pitch * self.dtype.itemsize)
        return step == 1 and pitch >= self.shape[1] and starts % alignment == 0

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.shape, self.strides)

    def allocator(self, device: torch.device) -> Callable[[], torch.Tensor]:
        return allocator(self.shape, self.dtype, device, self.strides)


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, strides: tuple[int, ...] | None = None
) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised tensor, to be called while `device` is the current one."""
    if strides is None:
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    if device.type == "cuda":
        # It takes bare tuples only, and a torch.Size is none.
        return functools.partial(empty_on_current_gpu, tuple(shape), tuple(strides), dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
