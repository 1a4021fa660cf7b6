"""Which tiles suit a request, how to split K, and how long each choice will take."""

import math
from dataclasses import replace
from typing import NamedTuple

from fp8dispatch.device import KIB, Device
from fp8dispatch.formats import FP8
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.triton.variant import PROMOTION_DEPTH, Tile, promotes, step_depth, store_vector

HOPPER_TILES = (
    Tile(16, 64, warps=4, stages=10, swap=True),
    Tile(16, 64, warps=4, stages=5, swap=True),
    Tile(32, 64, warps=4, stages=6, swap=True),
    Tile(64, 64, warps=4, stages=6),
    Tile(64, 128, warps=4, stages=4, tma=True),
    Tile(128, 128, warps=8, stages=5, tma=True),
    Tile(128, 128, warps=4, stages=3, twin=True, tma=True),
    Tile(256, 128, warps=8, stages=4, twin=True, tma=True),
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
OTHER_REGISTERS = 40  # that a thread needs besides its sums

# Estimates for an H100, in microseconds. Elsewhere they only rank this backend's own tiles.
LAUNCH_US = 2.2
TILE_US = 0.9  # filling the pipeline
STEP_US = 0.11  # the waits of one step, which other programs on the multiprocessor can fill
SPLIT_US = 1.5  # the second kernel
FLOPS_PER_US = 1.22e7  # of one multiprocessor
PROMOTIONS_PER_US = 2.2e5  # fp32 additions of one multiprocessor
LOAD_BYTES_PER_US = 7.0e4  # from L2 into one multiprocessor
STORE_BYTES_PER_US = 4.0e4
MEMORY_LATENCY_US = 0.7
MEMORY_EFFICIENCY = 0.82
HOST_US, DESCRIPTORS_HOST_US, SPLIT_HOST_US = 7.0, 9.0, 7.0


class Schedule(NamedTuple):
    """The launch grid, and the length of K that each of its splits sums."""

    tiles: int
    splits: int
    per_split: int

    def __str__(self) -> str:
        return f"{self.tiles} tiles" + (f", K split {self.splits} ways" if self.splits > 1 else "")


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
    """The longer of the memory's time and the busiest multiprocessor's, with a rounded corner."""
    size, depth, area = request.a.data.dtype.itemsize, step_depth(request), tile.m * tile.n
    products = 2 * area * depth * size / FLOPS_PER_US
    promotion = promotes(request) * area / PROMOTIONS_PER_US / (2 if tile.twin else 1)
    loads = (min(tile.m, request.m) + tile.n) * depth * size / LOAD_BYTES_PER_US
    # A step of a program that is alone cannot overlap its parts; programs that share can.
    alone = max(STEP_US + products + promotion, MEMORY_LATENCY_US / (tile.stages - 1))
    shared = max(products, loads)
    steps = ceil_div(min(schedule.per_split, request.k), depth)
    out_size = 4 if schedule.splits > 1 else request.out.dtype.itemsize * (1 + request.accumulate)
    ends = TILE_US + min(tile.m, request.m) * tile.n * out_size / STORE_BYTES_PER_US

    programs = ceil_div(schedule.tiles * schedule.splits, device.processors)
    waves = ceil_div(programs, _resident(request, device, tile))
    busiest = max(waves * (steps * alone + ends), programs * steps * shared + ends)
    traffic = request.a.data.nbytes + request.b.data.nbytes + request.out.nbytes
    total = LAUNCH_US + math.hypot(busiest**3, (traffic / (MEMORY_EFFICIENCY * device.bandwidth)) ** 3) ** (
        1 / 3
    )
    if schedule.splits > 1:
        total += SPLIT_US + 4 * schedule.splits * request.m * request.n / device.bandwidth
    return total


def host_us(tile: Tile, schedule: Schedule) -> float:
    return HOST_US + DESCRIPTORS_HOST_US * tile.tma + SPLIT_HOST_US * (schedule.splits > 1)


def _stage_bytes(request: GemmRequest, tile: Tile) -> int:
    scale_bytes = 4 if request.k_block else 0
    return (tile.m + tile.n) * (step_depth(request) * request.a.data.dtype.itemsize + scale_bytes)


def _sum_registers(request: GemmRequest, tile: Tile) -> int:
    """What one thread holds of the sums and of a step's partial sums."""
    return (tile.m + promotes(request) * tile.a_rows) * tile.n // (32 * tile.warps)


def _fits_registers(request: GemmRequest, device: Device, tile: Tile) -> bool:
    """Whether the tile compiles without spills."""
    # Encoding FP8 takes registers, and so does an address for each element.
    most_results = 128 // (2 if request.out.dtype in FP8 else 1) // (2 if store_vector(request) == 1 else 1)
    if tile.m * tile.n > most_results * 32 * tile.warps:
        return False
    limit = 192
    if request.b.block[1] and 0 < request.b.block[0] < tile.n:  # each step holds a scale for every column
        limit = 128 if device.arch == "sm90" else 64
    return _sum_registers(request, tile) <= limit


def _resident(request: GemmRequest, device: Device, tile: Tile) -> int:
    """How many programs a multiprocessor runs at once."""
    by_memory = device.shared_memory // (tile.stages * _stage_bytes(request, tile) + SCRATCH_BYTES)
    by_registers = REGISTERS // (32 * tile.warps * (_sum_registers(request, tile) + OTHER_REGISTERS))
    return max(1, min(by_memory, by_registers))
