"""The kernels for Hopper, on TMA and wgmma."""

import functools
from collections.abc import Iterator

from fp8dispatch.backend import Needs, Offer
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import OCP, WIDE
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ALIGNED
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.sm90.fusion import fused
from fp8dispatch_backends.cutlass.sm90.kernel import MOST_GROUPS, TILE_K, Kernel
from fp8dispatch_backends.cutlass.sm90.launch import build
from fp8dispatch_backends.cutlass.sm90.model import behind_a_converter, candidates
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule

HOST_US = 10.0
LARGEST = 2**31 - 1024  # coordinates and scale strides are 32-bit, and a tile may reach past the edge


def needs(request: GemmRequest) -> Needs:
    # In the main loop both sides' scales are read from memory.
    return Needs(OCP, ALIGNED, number_scales=not request.k_block, outputs=WIDE + OCP, group_axes=("m", "k"))


def offers(request: GemmRequest, device: Device) -> Iterator[Offer]:
    if request.k_block not in (WHOLE, TILE_K):
        raise UnsupportedError(f"its scale blocks along K are {TILE_K} long, not {request.k_block}")
    strides = [4 * stride for side in (request.a, request.b) for stride in side.scale_strides]
    if max(request.m, request.n, request.k, *strides) > LARGEST:
        raise UnsupportedError(f"M, N, K and the scales' strides in bytes must be at most {LARGEST}")
    if request.groups and request.groups.count > MOST_GROUPS:
        raise UnsupportedError(f"it takes at most {MOST_GROUPS} groups")
    for kernel, schedule, time_us in candidates(request, device):
        yield _offer(request, kernel, schedule, device, time_us)


def _offer(
    request: GemmRequest,
    kernel: Kernel,
    schedule: Schedule,
    device: Device,
    time_us: float,
    quantize: QuantizeRequest | None = None,
) -> Offer:
    def quantizing(quantize: QuantizeRequest) -> Offer | None:
        twin = fused(request, kernel, schedule, quantize, device)
        return None if twin is None else _offer(request, twin[0], twin[1], device, time_us, quantize)

    def following() -> Offer:
        return _offer(request, kernel, behind_a_converter(request, kernel, schedule, device), device, time_us)

    launch = functools.partial(build, request, kernel, schedule, device, quantize)
    return Offer(kernel, time_us, HOST_US, launch, schedule, quantizing, following)
