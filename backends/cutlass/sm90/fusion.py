"""When the streaming kernel quantizes its activation itself, which spares a launch and a trip to memory."""

import enum

import torch

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.convert.job import in_whole_chunks
from fp8dispatch_backends.cutlass.sm90.kernel import TILE_K, Kernel, kernel_for
from fp8dispatch_backends.cutlass.sm90.model import stream_stages
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule

MOST_ROWS = 4  # as in quantizer.cuh
SCANNED_BYTES = 32 << 10  # every block reads the whole source for its maxima before it can start


class Span(enum.IntEnum):
    """What lies under one scale, as in quantizer.cuh."""

    GIVEN = 0
    TENSOR = 1
    ROW = 2
    BLOCK = 3


def span_of(quantize: QuantizeRequest) -> Span | None:
    """None for scales that the kernel does not form."""
    (down, across), preset = quantize.scale.shape, quantize.preset
    if quantize.power_of_two or quantize.transposed:
        return None
    if preset:
        single = not preset.is_amax and not (preset.grid and any(preset.grid.strides))
        return Span.GIVEN if single else None
    if down < quantize.source.shape[0]:
        return Span.TENSOR if down == across == 1 else None
    return Span.ROW if across == 1 else Span.BLOCK if quantize.block[1] == TILE_K else None


def fused(
    request: GemmRequest, kernel: Kernel, schedule: Schedule, quantize: QuantizeRequest, device: Device
) -> tuple[Kernel, Schedule] | None:
    """The quantizing twin of a choice, if it has one that pays. It sums in the same order."""
    source, span = quantize.source, span_of(quantize)
    if kernel.tiled or request.m > MOST_ROWS or source.dtype == torch.float32 or not in_whole_chunks(source):
        return None
    if span is None or (span in (Span.TENSOR, Span.ROW) and source.nbytes > SCANNED_BYTES):
        return None
    twin = kernel_for(kernel.tile, kernel.variant._replace(source=source.dtype))
    stages = stream_stages(request.n * request.k, twin, 1, schedule.splits)
    return twin, schedule._replace(stages=stages, turns=ceil_div(schedule.tiles, device.processors))
