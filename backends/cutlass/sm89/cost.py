"""Which SM89 tile is likely to be the fastest.

No such GPU was timed. The estimate follows from nominal rates and assumed latencies, in microseconds.
"""

import math

from fp8dispatch.device import Device
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.sm89.kernel import TILE_K, Kernel

SM_FLOPS_PER_US = 5.1e6  # 2048 a cycle at 2.5 GHz
SM_BYTES_PER_US = 4e4  # from L2 into one SM
MEMORY_LATENCY_US = 0.6
KERNEL_US = 2.5


def time_us(request: GemmRequest, kernel: Kernel, device: Device) -> float:
    """Times that overlap are joined by `hypot`, so that the shorter one still breaks a tie."""
    tile, blocks = kernel.tile, ceil_div(request.k, TILE_K)
    busiest = ceil_div(tile.count(request), device.processors)  # the tiles of one SM
    multiplying = 2 * tile.m * tile.n * TILE_K / SM_FLOPS_PER_US
    receiving = (min(tile.m, request.m) + tile.n) * TILE_K / SM_BYTES_PER_US
    in_flight = kernel.stages - 1 if kernel.tiled else tile.warps * tile.depth
    looping = busiest * blocks * math.hypot(multiplying, receiving, MEMORY_LATENCY_US / in_flight)
    traffic = request.a.data.nbytes + request.b.data.nbytes + request.out.nbytes
    return KERNEL_US + math.hypot(looping, traffic / device.bandwidth)
