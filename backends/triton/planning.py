"""Which tiles suit a request, how to split K, and how long each choice will take."""

import math
from dataclasses import replace
from typing import NamedTuple

from fp8dispatch.backend import GridNeeds
from fp8dispatch.device import KIB, Device
from fp8dispatch.formats import FP8
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Operand
from fp8dispatch_backends.triton.variant import (
    PROMOTION_DEPTH,
    STEP_BYTES,
    Tile,
    promotes,
    step_depth,
    store_vector,
)

HOPPER_TILES = (
    Tile(16, 64, warps=4, stages=5, swap=True),
    Tile(16, 64, warps=4, stages=5, swap=True, pair=True),
    Tile(32, 64, warps=4, stages=4, swap=True, pair=True),
    Tile(64, 64, warps=4, stages=6),
    Tile(64, 64, warps=4, stages=5, pair=True, tma=True),
    Tile(64, 64, warps=4, stages=3, pair=True, tma=True),  # two fit a multiprocessor
    Tile(64, 128, warps=4, stages=4, pair=True, tma=True),
    Tile(64, 128, warps=4, stages=4, tma=True),
    Tile(64, 128, warps=4, stages=3, tma=True),  # three fit
    Tile(128, 128, warps=4, stages=3, twin=True, tma=True),
    Tile(128, 256, warps=8, stages=4, tma=True),
)
PORTABLE_TILES = (
    Tile(16, 64, warps=4, stages=4, swap=True),
    Tile(32, 64, warps=4, stages=4, swap=True),
    Tile(64, 64, warps=4, stages=4),
    Tile(128, 128, warps=8, stages=4),
)
AMD_STAGES = 2  # its loads pass through registers, which hold no more
SPLITS = (2, 3, 4, 6, 8, 12, 16)
FEWEST_STEPS_PER_SPLIT = 4
FULL_ROWS = 64  # of one product on the tensor cores; lower tiles are for requests with fewer rows
SCRATCH_BYTES = 1 * KIB  # of shared memory, for barriers and alignment
INTERPRETER_MEMORY = 256 * KIB
REGISTERS = 65536  # of one multiprocessor
# The multiply-adds from which a transposing copy of the scales pays, if one side or both have one a row.
WORTH_TRANSPOSING = {1: 2**36, 2: 2**33}
FEWEST_REUSES = 512  # rows or columns of the result that share each scale of such a copy
OTHER_REGISTERS = 40  # that a thread needs besides its sums

# Fitted to an H100's times, in microseconds. Elsewhere they only rank this backend's own tiles.
LAUNCH_US = 1.8
TILE_US = 0.87  # filling the pipeline
TMA_STEP_US = 0.016  # the waits of one step, which other programs on the multiprocessor can fill
LOAD_STEP_US = 0.072  # the same without TMA
SCALED_STEP_US = 0.029  # more of them, for the scales
SWAPPED_SCALES_US = 0.0011  # the same for each row of a swapped tile, whose threads each load several
PAIR_FACTOR = 0.74  # on the waits of steps that run in pairs
COLUMN_SCALES_FACTOR = 1.4  # on a step that holds a scale for every column
SPLIT_US = 1.1  # the second kernel
FLOPS_PER_US = 3.3e7  # of one multiprocessor
THROTTLING = 1.3  # how much slower the tensor cores get once a long kernel meets the power limit
THROTTLING_US = 2.8
PROMOTIONS_PER_US = 5.1e5  # fp32 additions of one warp
TMA_BYTES_PER_US = 7.4e5  # from L2 into one multiprocessor
LOAD_BYTES_PER_US = 3.2e5  # the same without TMA
SCALE_LINES_PER_US = 3.3e3  # cache lines from which one multiprocessor gathers scales
STORE_BYTES_PER_US = 1.1e5
PARTIAL_BYTES_PER_US = 3.1e6  # of the whole device, written and read again
MEMORY_LATENCY_US = 0.41
MEMORY_EFFICIENCY = 0.83
CORNER = 3.3  # the norm that stands for the longer of two times which mostly overlap
HOST_US, DESCRIPTORS_HOST_US, SPLIT_HOST_US = 14.0, 4.5, 8.0


class Schedule(NamedTuple):
    """The launch grid, and the length of K that each of its splits sums."""

    tiles: int
    splits: int
    per_split: int

    def __str__(self) -> str:
        return f"({self.tiles} tiles{f', K split {self.splits} ways' * (self.splits > 1)})"


def grids(request: GemmRequest) -> tuple[GridNeeds, GridNeeds] | None:
    """For a large product, scales that are contiguous across rows, so that a step reads whole cache lines."""
    sides = request.a, request.b
    by_row = [side.block[0] == 1 for side in sides]
    if not (any(by_row) and all(side.block[1] for side in sides)):
        return None
    if (
        min(request.m, request.n) < FEWEST_REUSES
        or request.m * request.n * request.k < WORTH_TRANSPOSING[sum(by_row)]
    ):
        return None
    a, b = (
        GridNeeds(side.block, k_contiguous=not rows and side.scale is not None and side.scale.strides[1] == 1)
        for side, rows in zip(sides, by_row, strict=True)
    )
    return a, b


def tiles(request: GemmRequest, device: Device) -> list[Tile]:
    """The tiles that the device can hold and that are neither far too large nor far too small."""
    table = HOPPER_TILES if device.arch == "sm90" else PORTABLE_TILES
    shared_memory = device.shared_memory if device.is_gpu else INTERPRETER_MEMORY
    lowest = min(request.m, FULL_ROWS)
    found = []
    for tile in table:
        wasteful = (tile.m > 16 and tile.m >= 2 * request.m) or (tile.n > 64 and tile.n >= 2 * request.n)
        if tile.m < lowest or wasteful or not _fits_registers(request, device, tile):
            continue
        buffers = (shared_memory - SCRATCH_BYTES) // _stage_bytes(request, tile)
        # Tensor cores that read from registers need no buffer for the stage that they are working on.
        room = buffers if device.capability // 10 in (9, 10, 11) else buffers + 1
        stages = min(AMD_STAGES if device.vendor == "amd" else tile.stages, room)
        if stages >= 2:
            found.append(replace(tile, stages=stages))
    return found


def schedules(request: GemmRequest, device: Device, tile: Tile) -> list[Schedule]:
    """K in one piece, and the best split of it if the tiles alone leave the device short of work."""
    count = ceil_div(request.m, tile.m) * ceil_div(request.n, tile.n)
    steps = ceil_div(request.k, PROMOTION_DEPTH)
    lengths = [ceil_div(steps, ways) for ways in SPLITS if steps >= ways * FEWEST_STEPS_PER_SPLIT]
    whole, *split = (Schedule(count, ceil_div(steps, x), x * PROMOTION_DEPTH) for x in (steps, *lengths))
    if tile.twin or not split or count >= 2 * device.processors:
        return [whole]
    return [whole, min(split, key=lambda schedule: device_us(request, device, tile, schedule))]


def device_us(request: GemmRequest, device: Device, tile: Tile, schedule: Schedule) -> float:
    """The longer of the memory's time and the busiest multiprocessor's."""
    programs = ceil_div(schedule.tiles * schedule.splits, device.processors)
    resident = _resident(request, device, tile)
    waves, rest = divmod(programs, resident)
    busiest = waves * _wave_us(request, tile, schedule, resident)
    busiest += _wave_us(request, tile, schedule, rest) if rest else 0
    busiest *= 1 + THROTTLING * busiest / (busiest + THROTTLING_US)
    traffic = request.a.data.nbytes + request.b.data.nbytes + request.out.nbytes
    total = LAUNCH_US + _overlapped(busiest, traffic / (MEMORY_EFFICIENCY * device.bandwidth))
    if schedule.splits > 1:
        total += SPLIT_US + 4 * schedule.splits * request.m * request.n / PARTIAL_BYTES_PER_US
    return total


def host_us(tile: Tile, schedule: Schedule) -> float:
    return HOST_US + DESCRIPTORS_HOST_US * tile.tma + SPLIT_HOST_US * (schedule.splits > 1)


def _wave_us(request: GemmRequest, tile: Tile, schedule: Schedule, programs: int) -> float:
    """The time of programs that share a multiprocessor. Each waits in turn, and the others fill in."""
    size, depth, area = request.a.data.dtype.itemsize, step_depth(request), tile.m * tile.n
    rows = min(tile.m, request.m)
    products = 2 * area * depth * size / FLOPS_PER_US
    loads = (rows + tile.n) * depth * size / (TMA_BYTES_PER_US if tile.tma else LOAD_BYTES_PER_US)
    scales = (_scale_lines(request.a, rows) + _scale_lines(request.b, tile.n)) / SCALE_LINES_PER_US
    waits = TMA_STEP_US if tile.tma else LOAD_STEP_US
    waits += bool(request.k_block) * (SWAPPED_SCALES_US * tile.m if tile.swap else SCALED_STEP_US)
    promotion = promotes(request, tile) * area / tile.warps / PROMOTIONS_PER_US
    alone = (waits + scales) * (PAIR_FACTOR if tile.pair else 1) + products + promotion
    latency = MEMORY_LATENCY_US / ((tile.stages - 1) * (1 + tile.pair))
    step = _overlapped(alone, latency, programs * (products + loads + scales))
    step *= COLUMN_SCALES_FACTOR if _scales_columns(request, tile) and not tile.swap else 1
    out_size = 4 if schedule.splits > 1 else request.out.dtype.itemsize * (1 + request.accumulate)
    stores = programs * rows * tile.n * out_size / STORE_BYTES_PER_US
    return TILE_US + ceil_div(min(schedule.per_split, request.k), depth) * step + stores


def _overlapped(*times: float) -> float:
    return math.pow(sum(time**CORNER for time in times), 1 / CORNER)


def _scales_columns(request: GemmRequest, tile: Tile) -> bool:
    """Whether each step holds a scale for every column."""
    return bool(request.b.block[1]) and 0 < request.b.block[0] < tile.n


def _scale_lines(side: Operand, rows: int) -> float:
    """How many cache lines hold the scales that one step needs for `rows` rows."""
    if side.scale is None or side.block[1] == WHOLE:
        return 0
    return rows / (side.block[0] or rows) * min(side.scale.strides[0] * 4 / STEP_BYTES, 1)


def _stage_bytes(request: GemmRequest, tile: Tile) -> int:
    scale_bytes = 4 if request.k_block else 0
    return (
        (1 + tile.pair)
        * (tile.m + tile.n)
        * (step_depth(request) * request.a.data.dtype.itemsize + scale_bytes)
    )


def _sum_registers(request: GemmRequest, tile: Tile) -> int:
    """What one thread holds of the sums and of a step's partial sums."""
    return (tile.m + (promotes(request, tile) + tile.pair) * tile.a_rows) * tile.n // (32 * tile.warps)


def _fits_registers(request: GemmRequest, device: Device, tile: Tile) -> bool:
    """Whether the tile compiles without spills."""
    # Encoding FP8 takes registers, and so does an address for each element.
    most_results = 128 // (2 if request.out.dtype in FP8 else 1) // (2 if store_vector(request) == 1 else 1)
    if tile.m * tile.n > most_results * 32 * tile.warps:
        return False
    limit = 192
    if _scales_columns(request, tile):
        if tile.twin:
            return not request.groups  # it has no register left for a group's bounds
        limit = 128 if device.arch == "sm90" else 64
    return _sum_registers(request, tile) <= limit


def _resident(request: GemmRequest, device: Device, tile: Tile) -> int:
    """How many programs a multiprocessor runs at once."""
    by_memory = device.shared_memory // (tile.stages * _stage_bytes(request, tile) + SCRATCH_BYTES)
    by_registers = REGISTERS // (32 * tile.warps * (_sum_registers(request, tile) + OTHER_REGISTERS))
    return max(1, min(by_memory, by_registers))
