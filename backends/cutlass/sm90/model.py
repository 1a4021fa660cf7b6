"""Which kernels and schedules can serve a request, and how long each will take."""

from collections.abc import Iterator

import torch

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED, ceil_div
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.sm90.kernel import SUM_REGISTERS, TILE_K, Kernel, Tile, Variant, kernel_for
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule

STREAM_WIDTHS = (8, 16, 32, 64)
TILES = [Tile("tiled", *x) for x in ((64,64),(64,128),(128,64),(128,128),(256,128),(128,48),(128,96),(128,160),(128,192),(256,64),(256,96),(256,112))]
SM_SHARED_BYTES = 228 * 1024


def writes_by_tma(request: GemmRequest) -> bool:
    out = request.out.tidy()
    adds_in_16_bits = request.accumulate and out.dtype != torch.float32
    return out.rows_aligned(ALIGNED) and request.n * out.dtype.itemsize % ALIGNED == 0 and not adds_in_16_bits


def scales_by_tma(request: GemmRequest) -> bool:
    return request.a.block == (1, TILE_K) and request.a.scale is not None and request.a.scale.rows_aligned(ALIGNED)


def candidates(request: GemmRequest, device: Device) -> Iterator[tuple[Kernel, Schedule, float]]:
    m, n, blocks, variant = request.m, request.n, ceil_div(request.k, 128), Variant.of(request)
    for q in {next((q for q in STREAM_WIDTHS if m <= q), 64), *((32,) if 32 < m <= 128 else ())}:
        kernel, across = kernel_for(Tile("stream", 64, q), variant), ceil_div(m, q)
        for splits in (1, 2, 4, 8):
            slots = (132 if splits <= 2 else 120) // splits
            need = ceil_div(ceil_div(n, 64) * across, slots)
            if ceil_div(blocks, splits) * (splits - 1) >= blocks or (need > (4 if splits == 1 else 2) and (m > 64 or splits > 1)):
                continue
            tiles = min(max(need * slots // across, ceil_div(n, 64)), ceil_div(n, 8))
            for resident in {min(need, kernel.most_resident), min(2 * need, kernel.most_resident)}:
                stages = min(12, (SM_SHARED_BYTES // resident - 1024 - kernel.shared_bytes(0, splits)) // kernel.stage_bytes)
                if stages >= 3:
                    yield kernel, Schedule(stages, tiles, splits), 1
    for tile in TILES:
        kernel = kernel_for(tile, variant)
        if kernel.sum_registers > SUM_REGISTERS + 24 * (kernel.groups == 1) or (tile.p > 64 and 2 * m <= tile.p) or m <= 16:
            continue
        for cp, cq in ((1, 1), (2, 1), (1, 2), (1, 4)):
            if (cp > 1 and m <= tile.p) or (cq == 4 and m > tile.p):
                continue
            yield kernel, Schedule(kernel.memory.stages, 0, 1, cp, cq), 1
