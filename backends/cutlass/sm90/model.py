"""Chooses tiles and schedules, and estimates their times."""

from collections.abc import Iterator

from fp8dispatch.device import Device
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.sm90.kernel import Kernel, Tile
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule


def candidates(request: GemmRequest, device: Device) -> Iterator[tuple[Kernel, Schedule, float]]:
    m, n, blocks = request.m, request.n, ceil_div(request.k, 128)
    fast = request.fast_accum and not request.k_block
    memory_us = (m + n) * request.k / 3e6
    if m <= 256:
        q = next((q for q in (8, 16, 32, 64) if m <= q), 64)
        kernel = Kernel.serving(request, Tile("stream", 64, q, 1, 2))
        for splits in (1, 2, 3, 8):
            if ceil_div(blocks, splits) * (splits - 1) < blocks:
                ctas = ceil_div(n, 64) * splits * ceil_div(m, q)
                yield (
                    kernel,
                    Schedule(6, splits),
                    2 + memory_us * max(1, 128 / ctas) * (1 + m / 128) + splits / 20,
                )
    for p, q, groups in ((64, 64, 1), (128, 128, 2), (128, 208, 2), (256, 128, 2)):
        kernel = Kernel.serving(request, Tile("tiled", p, q, groups, 0 if fast else 1 + (p * q <= 128 * 128)))
        for cp, cq in ((1, 1), (2, 1), (1, 2)):
            waves = ceil_div(ceil_div(m, p * cp) * ceil_div(n, q * cq) * cp * cq, device.processors)
            cycles = p * q / 32 + (p / cq + q / cp) / 2
            yield (
                kernel,
                Schedule(kernel.memory[0], 1, cp, cq),
                3 + max(memory_us, waves * blocks * cycles / 1750),
            )
