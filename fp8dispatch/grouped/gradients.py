"""The gradients of a grouped GEMM. Whatever the rows past the last group hold, they add nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8dispatch.arguments import PAIRED_A, PAIRED_B, is_single
from fp8dispatch.both_layouts import Cast, quantize_both
from fp8dispatch.grid import WHOLE, Block, scale_in_place
from fp8dispatch.grouped.ops import multiply
from fp8dispatch.groups import group_ends, group_of_each, padded_order
from fp8dispatch.ops import define
from fp8dispatch.quantization import Quantized
from fp8dispatch.request import K_GROUP_MULTIPLE, GroupAxis


def grad_input(
    grad: Tensor,
    b: Tensor,
    scale: Tensor,
    offsets: Tensor,
    block: Block,
    fp8: torch.dtype | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    """``grad @ b[g].T`` from the FP8 `b` of the forward pass, whose scales lie in `block`s over [N, K]."""
    count = b.shape[0]
    if is_single(scale.shape) or scale.dim() == 1:
        scale = scale.reshape(-1, 1, 1)
    b, grid = b.mT, (scale[..., None] if scale.dim() == 2 else scale.mT).expand(count, -1, -1)
    if block == (1, WHOLE):
        # The sum now runs along these scales, so they go into the gradient.
        group = group_of_each(offsets, grad.shape[0]).clamp(max=count - 1)
        grad, grid = grad * grid[..., 0].float()[group], grid.new_ones((), dtype=torch.float32)
    elif block[0] == 1:  # scales that vary along both axes cannot be moved out of the sum
        rows = b.to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)
        values = scale_in_place(rows, grid.flatten(0, 1).float(), block).view(b.shape)
        again = _quantized(values.mT.flatten(0, 1), (1, WHOLE), None)
        b, grid = (x.unflatten(0, (count, b.shape[2])).mT for x in again)
    grad8 = _quantized(grad, (1, 128 if block[0] > 1 else WHOLE), fp8)
    return _product(grad8, Quantized(b, grid), offsets, dtype, backend, "m")


def grad_weight(
    grad: Tensor,
    a: Tensor,
    offsets: Tensor,
    fp8: torch.dtype | None,
    dtype: torch.dtype,
    backend: str | None,
    transposed: bool,
) -> Tensor:
    """``a[rows of g].T @ grad[rows of g]`` as [G, K, N], stored as [G, N, K] if `transposed`.

    Each group is padded to whole blocks of 128 rows with their own scales, so no scale spans two groups.
    """
    if transposed:
        return torch.ops.fp8dispatch.grouped_outer_sums(grad, a, offsets, fp8, None, dtype, backend).mT
    return torch.ops.fp8dispatch.grouped_outer_sums(a, grad, offsets, None, fp8, dtype, backend)


def _outer_sums(
    x: Tensor, y: Tensor, offsets: Tensor, x_fp8: Any, y_fp8: Any, dtype: torch.dtype, backend: str | None
) -> Tensor:
    (left, right), ends = in_padded_blocks(offsets, (x, x_fp8), (y, y_fp8))
    return _product(left, right.t(), ends, dtype, backend, "k")


def _fake_outer_sums(x: Tensor, y: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    return x.new_empty(offsets.shape[0], x.shape[1], y.shape[1], dtype=options[2])


# One operator, so that a compiled graph holds no guard on the padded sizes.
define(
    "grouped_outer_sums(Tensor x, Tensor y, Tensor offsets, ScalarType? x_fp8, ScalarType? y_fp8, "
    "ScalarType dtype, str? backend) -> Tensor",
    _outer_sums,
    _fake_outer_sums,
)


def in_padded_blocks(offsets: Tensor, *sides: tuple[Tensor, torch.dtype | None]) -> tuple[list[Any], Tensor]:
    """Each matrix transposed and in its FP8 format, with groups of whole blocks; and the new offsets."""
    m, block = sides[0][0].shape[0], K_GROUP_MULTIPLE
    order, ends = padded_order(offsets, m, block)
    length = order.shape[0]
    # Only a group's last block holds padding. To zero just those rows takes a list of fixed size, whose
    # other entries name a spare row.
    last_rows = (ends[:, None] - torch.arange(1, block, device=ends.device)).clamp(min=0).flatten()
    order = pad(order, (0, 1))
    padding, sources = torch.where(order[last_rows] == m, last_rows, length), order.clamp(max=m - 1)
    gathered = (x.index_select(0, sources).index_fill_(0, padding, 0)[:length] if m else x for x, _ in sides)
    casts = (Cast((1, block), fp8) for _, fp8 in sides)
    return [quantize_both(x, None, cast)[1] for x, cast in zip(gathered, casts, strict=True)], ends


def grad_bias(grad: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each group's rows in fp32, in a fixed order."""
    bounds = pad(group_ends(offsets, grad.shape[0]), (1, 0))
    return torch.segment_reduce(grad.float(), "sum", offsets=bounds, unsafe=True)


def _quantized(x: Tensor, block: Block, fp8: torch.dtype | None) -> Quantized:
    """`quantize` asks for strides, which torch.compile does not tell in a backward pass."""
    result, _ = quantize_both(x, Cast(block, fp8), None)
    assert result is not None
    return result


def _product(
    a: Quantized, b: Quantized, offsets: Tensor, dtype: torch.dtype, backend: str | None, axis: GroupAxis
) -> Tensor:
    tensors = a.data, b.data, a.scale, b.scale, None, None, None, offsets
    return multiply(tensors, (dtype, False, None, False, backend, PAIRED_A | PAIRED_B), axis)
