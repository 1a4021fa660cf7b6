"""The grouped GEMM, without reading the offsets on the host.

The divided axis is cut into slots of one length, each within one group. There are at most twice as many
slots as groups, and each is a dense GEMM on operands that are gathered by indices on the device.
"""

from typing import Any

import torch
from torch import Tensor

from fp8dispatch.epilogue import finish_request
from fp8dispatch.grid import WHOLE
from fp8dispatch.groups import SCALE_A, A, B, padded_order, stack_of
from fp8dispatch.layout import Layout, ceil_div, round_up
from fp8dispatch.request import K_GROUP_MULTIPLE, GemmRequest, Operand
from fp8dispatch_backends.emulate import gemm as dense

ROWS, DEPTH = 0, 1


def gemm(request: GemmRequest, dtype: torch.dtype, *arguments: Any) -> None:
    assert request.groups is not None
    *_, bias, out, out_scale, offsets = arguments
    count, along_m = request.groups.count, request.groups.axis == "m"
    size = request.m if along_m else request.k
    length = round_up(ceil_div(size, count), 1 if along_m else K_GROUP_MULTIPLE)
    order, ends = padded_order(offsets, size, length)
    slots = order.long().view(-1, length)
    starts = torch.arange(0, len(order), length, dtype=ends.dtype, device=ends.device)
    groups = torch.searchsorted(ends, starts, right=True)[:, None]

    # One more row or matrix than the result has takes what padding and unused slots give.
    shape = (request.m + 1, request.n) if along_m else (count + 1, request.m, request.n)
    product = out.new_zeros(shape, dtype=torch.float32)
    part = product.new_empty(length if along_m else request.m, request.n)
    for slot, group, source in zip(slots, groups, groups.clamp(max=count - 1), strict=True):
        a, a_data, a_scale = _gather(request, A, arguments, source, ROWS if along_m else DEPTH, slot)
        b, b_data, b_scale = _gather(request, B, arguments, source, None if along_m else DEPTH, slot)
        one = GemmRequest(a, b, _layout(part))
        dense.gemm(one, dtype, a_data, b_data, a_scale, b_scale, None, part, None)
        if along_m:
            product.index_copy_(0, slot, part)
        else:
            product.index_add_(0, group, part[None])
    finish_request(request, product[None, :-1] if along_m else product[:-1], bias, out, out_scale, offsets)


def _gather(
    request: GemmRequest,
    index: int,
    arguments: tuple[Any, ...],
    group: Tensor,
    axis: int | None,
    slot: Tensor,
) -> tuple[Operand, Tensor, Any]:
    """One side of a slot's GEMM: its description, its data and its scale."""
    side = (request.a, request.b)[index]

    def of_group(argument: int, layout: Layout, dtype: torch.dtype) -> Tensor:
        matrices = stack_of(request, argument).view(layout, arguments[argument]).view(dtype)
        return matrices[0] if len(matrices) == 1 else matrices[group][0]

    data, scale = of_group(index, side.data, torch.uint8), arguments[SCALE_A + index]
    if side.scale is not None:
        scale = of_group(SCALE_A + index, side.scale, torch.float32)
    if axis is not None:
        block, padding = side.block[axis], (slot == data.shape[axis]).unsqueeze(1 - axis)
        places = slot.clamp(max=data.shape[axis] - 1)
        data = data.index_select(axis, places).masked_fill_(padding, 0)
        if block != WHOLE:
            scale = scale.index_select(axis, places[::block] // block)
            scale.masked_fill_(padding[:, ::block], 1)
    data = data.view(side.data.dtype)
    return Operand(_layout(data), side.scale and _layout(scale), side.block), data, scale


def _layout(matrix: Tensor) -> Layout:
    return Layout(matrix.dtype, (matrix.shape[0], matrix.shape[1]), (matrix.stride(0), matrix.stride(1)))
