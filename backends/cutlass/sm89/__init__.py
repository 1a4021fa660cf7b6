"""The kernels for Ada, on cp.async and mma.sync."""

import functools
from collections.abc import Iterator

from fp8dispatch.backend import Needs, Offer
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import OCP, WIDE
from fp8dispatch.layout import ALIGNED
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.sm89.cost import time_us
from fp8dispatch_backends.cutlass.sm89.kernel import TILES, Kernel
from fp8dispatch_backends.cutlass.sm89.launch import build

HOST_US = 9.0
LARGEST = 2**31 - 2**16  # coordinates are 32-bit, and run past the edge; offsets are 64-bit
MOST_STREAMED_ROWS = 64


def needs(request: GemmRequest) -> Needs:
    # In the main loop both sides' scales are read from memory.
    return Needs(
        OCP,
        alignment=ALIGNED,
        multiples=(1, 1, ALIGNED),
        number_scales=not request.k_block,
        outputs=WIDE + OCP,
    )


def offers(request: GemmRequest, device: Device) -> Iterator[Offer]:
    if max(request.m, request.n, request.k) > LARGEST:
        raise UnsupportedError(f"M, N and K can be at most {LARGEST}")
    for tile in TILES:
        if tile.family == "tiled" or request.m <= MOST_STREAMED_ROWS:
            kernel = Kernel(tile, request.a.data.dtype, request.b.data.dtype, request.k_block)
            choice = request, kernel, device
            yield Offer(kernel, time_us(*choice), HOST_US, functools.partial(build, *choice))
