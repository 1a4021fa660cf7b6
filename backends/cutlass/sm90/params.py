"""The part of an SM90 kernel's argument, `Params` in config.cuh, that is the same in every launch."""

import math
from typing import NamedTuple

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.layout import Layout, ceil_div
from fp8dispatch.request import GemmRequest, Groups, Operand
from fp8dispatch_backends.cutlass.division import inverses
from fp8dispatch_backends.cutlass.formats import FORMAT_CODES
from fp8dispatch_backends.cutlass.sm90.fusion import span_of
from fp8dispatch_backends.cutlass.sm90.kernel import TILE_K, Kernel
from fp8dispatch_backends.cutlass.sm90.model import scales_by_tma
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule, bands, straddling
from fp8dispatch_backends.cutlass.sm90.tensor_map import Stack, descriptor

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # CuTe's CacheHintSm90
ROWS_READ_ONCE = 1024  # up to here all users of a weight's tile run at once, so L2 need not keep it
# Fetching 256 bytes at a time suits the memory best, but delays a short kernel's first stage.
LONG_STREAM_BYTES = 48 << 20
STRADDLING_FETCH = 128  # on rows that straddle L2's lines, both wider and narrower fetches are slower


class Geometry(NamedTuple):
    """A request as its kernel sees it. config.cuh explains P and Q."""

    p: Operand
    q: Operand
    out: Layout
    clusters_p: int
    clusters_q: int
    p_box_rows: int
    q_box_rows: int

    @staticmethod
    def of(request: GemmRequest, kernel: Kernel, schedule: Schedule) -> "Geometry":
        tile, p, q, out = kernel.tile, request.a, request.b, request.out
        if schedule.swapped:
            p, q, out = q, p, out.t()
        down = schedule.tiles or ceil_div(out.shape[0], tile.p * schedule.cluster_p)
        across = ceil_div(out.shape[1], tile.q * schedule.cluster_q)
        rows = tile.p if kernel.tiled else ceil_div(request.n, down)
        if kernel.variant.group_axis == "m":
            rows = min(rows, request.m)
        boxes = rows // schedule.cluster_q, tile.q // schedule.cluster_p
        return Geometry(p, q, out, down, across, *boxes)


def tensor_maps(
    request: GemmRequest, kernel: Kernel, schedule: Schedule, shape: Geometry, gpu: int
) -> list[bytes]:
    """The tensor maps, in the order of `Params`. Those that the kernel will not use are empty."""
    groups, axis, (p_size, q_size) = request.groups or Groups(1), kernel.variant.group_axis, shape.out.shape
    usual = 256 if request.b.data.nbytes * groups.count >= LONG_STREAM_BYTES else 128
    p_fetch, q_fetch = (STRADDLING_FETCH if straddling(side.data) else usual for side in (shape.p, shape.q))
    # The streaming kernel's last tile is one of the shorter ones.
    p_edge_rows = p_size % shape.p_box_rows if kernel.tiled else p_size // shape.clusters_p
    maps = [descriptor(shape.p.data, rows, TILE_K, gpu, p_fetch) for rows in (shape.p_box_rows, p_edge_rows)]
    weights = Stack(groups.count, groups.b_stride) if axis == "m" else None
    for rows in (shape.q_box_rows, q_size % shape.q_box_rows):
        maps.append(descriptor(shape.q.data, rows, TILE_K, gpu, q_fetch, weights))
    results = Stack(groups.count, groups.out_stride) if axis == "k" else None
    by_tma = kernel.tiled and not kernel.variant.by_lanes
    box = (kernel.box_bytes // 2, 128) if schedule.swapped else (16, kernel.box_bytes)
    maps.append(descriptor(request.out.tidy(), *box, gpu, stack=results) if by_tma else b"")
    if not (kernel.tiled and scales_by_tma(request, schedule) and shape.p.scale):
        return [*maps, b"", b""]
    tile_rows = shape.p_box_rows * schedule.cluster_q
    return maps + [
        descriptor(shape.p.scale, rows, 4 * kernel.batch, gpu) for rows in (tile_rows, p_size % tile_rows)
    ]


def fixed_fields(request: GemmRequest, kernel: Kernel, schedule: Schedule, shape: Geometry) -> dict[str, int]:
    groups, (p_size, q_size) = request.groups or Groups(1), shape.out.shape
    k_blocks = ceil_div(request.k, TILE_K)
    rows_per_weight = request.m // groups.count if kernel.variant.group_axis == "m" else request.m
    read_once = rows_per_weight <= ROWS_READ_ONCE and not straddling(request.b.data)
    weight_hint = EVICT_FIRST if read_once else EVICT_NORMAL
    return {
        "out_p_stride": shape.out.strides[0],
        "out_q_stride": shape.out.strides[1],
        "p_cache_hint": weight_hint if schedule.swapped else EVICT_NORMAL,
        "q_cache_hint": EVICT_NORMAL if schedule.swapped else weight_hint,
        **_grid_fields("p", shape.p, groups.scale_a_stride),
        **_grid_fields("q", shape.q, groups.scale_b_stride),
        "bias_group_stride": groups.bias_stride,
        "out_group_stride": groups.out_stride,
        "groups": groups.count,
        "p_size": p_size,
        "q_size": q_size,
        "k_blocks": k_blocks,
        "p_scales_by_tma": kernel.tiled and scales_by_tma(request, schedule),
        "bias_format": FORMAT_CODES[request.bias.dtype] if request.bias else 0,
        "accumulate": request.accumulate,
        "stages": schedule.stages,
        "p_box_rows": shape.p_box_rows,
        "q_box_rows": shape.q_box_rows,
        "cluster_p": schedule.cluster_p,
        "cluster_q": schedule.cluster_q,
        "clusters_p": shape.clusters_p,
        "clusters_q": shape.clusters_q,
        **_band_fields(request, kernel, schedule, shape),
        "p_receivers": _receivers(schedule.cluster_q, schedule.cluster_p),
        "q_receivers": _receivers(schedule.cluster_p, 1),
        "swapped": schedule.swapped,
        "lingers": schedule.lingers,
        "rows": p_size // shape.clusters_p,
        "taller": p_size % shape.clusters_p,
        "splits": schedule.splits,
        "split_blocks": ceil_div(k_blocks, schedule.splits),
    }


def source_fields(quantize: QuantizeRequest | None) -> dict[str, float]:
    if quantize is None:
        return dict.fromkeys(("q_pitch", "k_size", "q_span", "amax_limit"), 0)
    return {
        "q_pitch": quantize.source.strides[0],
        "k_size": quantize.source.shape[1],
        "q_span": span_of(quantize) or 0,
        "amax_limit": quantize.amax_limit or math.inf,
    }


def _band_fields(request: GemmRequest, kernel: Kernel, schedule: Schedule, shape: Geometry) -> dict[str, int]:
    rows, columns = (shape.clusters_p, shape.clusters_q)[:: -1 if schedule.swapped else 1]
    band = ceil_div(rows, bands(request.m, request.k, kernel.tile.teams))
    return {"band": band} | inverses(per_band=band * columns, band=band, last_band=rows % band or band)


def _receivers(count: int, step: int) -> int:
    return sum(1 << i * step for i in range(count)) if count > 1 else 0


def _grid_fields(name: str, side: Operand, group_stride: int) -> dict[str, int]:
    stride, k_stride = side.scale_strides
    return {
        f"{name}_shift": side.shifts[0],
        f"{name}_stride": 4 * stride,
        f"{name}_k_stride": 4 * k_stride,
        f"{name}_scale_group_stride": 4 * group_stride,
    }
