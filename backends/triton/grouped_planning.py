"""Plans a grouped request as the dense one that its groups are likely to resemble.

The sizes of the groups are not known on the host, so they are taken to scatter about their mean.
"""

import math
from dataclasses import replace

from fp8dispatch.device import Device
from fp8dispatch.groups import B, stack_of
from fp8dispatch.layout import Layout, ceil_div
from fp8dispatch.request import GemmRequest, Operand
from fp8dispatch_backends.triton import planning
from fp8dispatch_backends.triton.planning import Schedule
from fp8dispatch_backends.triton.variant import Steps, Tile

LARGEST_INDEX = 2**31 - 2**16  # of a program, and of a row under TMA
PARTLY_FILLED = 0.4  # tiles that a group of uncertain size takes beyond its share


def tiles(request: GemmRequest, device: Device) -> list[Tile]:
    stack, pitch = stack_of(request, B), request.b.data.strides[0]
    one_matrix = stack.stride % pitch == 0 and all_rows_of_b(request).shape[0] <= LARGEST_INDEX
    found = planning.tiles(replace(request, a=_with_rows(request.a, _high_group(request))), device)
    return [x for x in found if (one_matrix or not x.tma) and _programs(request, x) <= LARGEST_INDEX]


def schedules(request: GemmRequest, device: Device, tile: Tile) -> list[Schedule]:
    return [Schedule(_programs(request, tile), 1, request.k)]


def device_us(request: GemmRequest, device: Device, tile: Tile, schedule: Schedule) -> float:
    assert request.groups is not None
    count = request.groups.count
    if request.groups.axis == "k":
        return planning.device_us(
            request, device, tile, schedule._replace(per_split=ceil_div(request.k, count))
        )
    used = min(count, request.m)
    high = math.ceil(used * max(1, request.m / used / tile.m + PARTLY_FILLED))
    likely = schedule._replace(tiles=high * ceil_div(request.n, tile.n))
    return planning.device_us(
        replace(request, b=_with_rows(request.b, used * request.n)), device, tile, likely
    )


def all_rows_of_b(request: GemmRequest) -> Layout:
    """The one matrix in which TMA finds the rows of every group."""
    stack, data = stack_of(request, B), request.b.data
    return _with_rows(request.b, (stack.count - 1) * stack.stride // data.strides[0] + request.n).data


def steps(request: GemmRequest, tile: Tile) -> Steps:
    assert request.groups is not None
    groups = request.groups
    b = groups.b_stride // (request.b.data.strides[0] if tile.tma else 1)
    bias = groups.bias_stride * request.bias.dtype.itemsize if request.bias else 0
    return Steps(groups.count, b, groups.scale_a_stride, groups.scale_b_stride, bias, groups.out_stride)


def _high_group(request: GemmRequest) -> int:
    """The rows of a result that is higher than most: by one standard deviation, under random routing."""
    assert request.groups is not None
    if request.groups.axis == "k":
        return request.m
    mean = request.m / request.groups.count
    return min(math.ceil(mean + math.sqrt(mean)), request.m)


def _programs(request: GemmRequest, tile: Tile) -> int:
    """Enough for any offsets. The rows past the last group count as one more group."""
    assert request.groups is not None
    count, across = request.groups.count, ceil_div(request.n, tile.n)
    if request.groups.axis == "k":
        return count * ceil_div(request.m, tile.m) * across
    return min(request.m, (request.m + (count + 1) * (tile.m - 1)) // tile.m) * across


def _with_rows(side: Operand, rows: int) -> Operand:
    return replace(side, data=replace(side.data, shape=(rows, side.data.shape[1])))
