"""How K is split, and which tile is likely to be the fastest.

No gfx942 was timed. The estimate follows from nominal rates and assumed latencies, and only orders
this backend's own offers.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fp8dispatch.device import Device
from fp8dispatch.layout import ceil_div, round_up
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.hip.kernel import Kernel

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
UNIT_FLOPS_PER_US = 8.6e6  # of one compute unit: 4096 a cycle at 2.1 GHz
UNIT_BYTES_PER_US = 1.3e5  # into one compute unit: 64 a cycle
MEMORY_LATENCY_US = 1.0  # under load
KERNEL_US = 2.5


class Schedule(NamedTuple):
    splits: int
    k_per_split: int

    def __str__(self) -> str:
        return f"(K split {self.splits} ways)" if self.splits > 1 else ""


def schedules(request: GemmRequest, device: Device, kernel: Kernel) -> Iterator[Schedule]:
    """K is split while that fills idle compute units, and only between whole turns of the main loop."""
    turn = kernel.stages * kernel.tile.k
    room = max(device.processors * kernel.tile.resident // kernel.tile.count(request), 1)
    lengths = {round_up(ceil_div(request.k, splits), turn) for splits in SPLITS if splits <= room}
    return (Schedule(ceil_div(request.k, length), length) for length in sorted(lengths, reverse=True))


def estimate_us(request: GemmRequest, device: Device, kernel: Kernel, schedule: Schedule) -> float:
    """Times that overlap are joined by `hypot`, so that the shorter one still breaks a tie."""
    tile = kernel.tile
    busiest = ceil_div(tile.count(request) * schedule.splits, device.processors)  # workgroups on one unit
    step_us = tile.k * (2 * tile.m * tile.n / UNIT_FLOPS_PER_US + (tile.m + tile.n) / UNIT_BYTES_PER_US)
    waiting_us = ceil_div(busiest, tile.resident) * MEMORY_LATENCY_US / kernel.stages
    loop_us = schedule.k_per_split / tile.k * math.hypot(busiest * step_us, waiting_us)
    reading_us = (request.a.data.nbytes + request.b.data.nbytes) / device.bandwidth
    partial_bytes = 4 * schedule.splits * request.m * request.n
    joining_us = KERNEL_US + 2 * partial_bytes / device.bandwidth if schedule.splits > 1 else 0
    return KERNEL_US + math.hypot(loop_us, reading_us) + joining_us
