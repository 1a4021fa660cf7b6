"""The run-time side of the SM90 kernels: from a request and a schedule to a launch."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.layout import Layout, ceil_div
from fp8dispatch.request import GemmRequest, Groups, Launch, Operand
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.cutlass import driver
from fp8dispatch_backends.cutlass.formats import FORMAT_CODES
from fp8dispatch_backends.cutlass.sm90.fusion import span_of
from fp8dispatch_backends.cutlass.sm90.kernel import ARCH, TILE_K, Kernel
from fp8dispatch_backends.cutlass.sm90.model import scales_by_tma
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule
from fp8dispatch_backends.cutlass.sm90.tensor_map import Stack, descriptor

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # CuTe's CacheHintSm90
ROWS_READ_ONCE = 1024  # up to here all users of a weight's tile run at once, so L2 need not keep it
BAND_BYTES, BAND_ROWS = 16 << 20, 2048  # the activations that L2 keeps while a band is crossed, at least
# Fetching 256 bytes at a time suits the memory best, but delays a short kernel's first stage.
LONG_STREAM_BYTES = 48 << 20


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
        tile = kernel.tile
        if not kernel.tiled:
            down, rows = ceil_div(request.m, tile.q), ceil_div(request.n, schedule.tiles)
            return Geometry(request.b, request.a, request.out.t(), schedule.tiles, down, rows, tile.q)
        down = ceil_div(request.m, tile.p * schedule.cluster_p)
        across = ceil_div(request.n, tile.q * schedule.cluster_q)
        rows = min(tile.p, request.m) if kernel.variant.group_axis == "m" else tile.p
        boxes = rows // schedule.cluster_q, tile.q // schedule.cluster_p
        return Geometry(request.a, request.b, request.out, down, across, *boxes)


def build(
    request: GemmRequest,
    kernel: Kernel,
    schedule: Schedule,
    device: Device,
    quantize: QuantizeRequest | None = None,
) -> Launch:
    """With `quantize`, the launch takes its source and preset in place of `a` and its scale."""
    assert device.handle is not None
    gpu, shape = device.handle.index, Geometry.of(request, kernel, schedule)
    function = driver.load(kernel.program, ARCH, kernel.tile.family, gpu)
    block = kernel.threads, kernel.shared_bytes(schedule.stages, schedule.splits)
    cluster = schedule.cluster_p * schedule.cluster_q * schedule.splits
    grid = ceil_div(shape.clusters_p, schedule.turns) * cluster, shape.clusters_q, 1
    if kernel.tiled:
        clusters = device.processors // cluster
        if cluster > 1:
            clusters = min(clusters, driver.resident_clusters(function, gpu, *block, cluster))
        if request.groups is None:
            clusters = min(clusters, shape.clusters_p * shape.clusters_q)
        grid = clusters * cluster, 1, 1
    run = driver.launcher(function, gpu, grid, *block, cluster, overlapped=True)
    pack = packer(
        kernel.program, **_fixed_fields(request, kernel, schedule, shape), **_source_fields(quantize)
    )
    p_map, p_edge, q_map, q_edge, out_map, scale_map, scale_edge = _maps(
        request, kernel, schedule, shape, gpu
    )

    swapped = not kernel.tiled
    p_is_tensor, q_is_tensor = shape.p.scale is not None, shape.q.scale is not None
    q_is_number = not q_is_tensor
    if quantize:
        q_is_tensor = bool(quantize.preset and quantize.preset.grid)
        q_is_number = bool(quantize.preset) and not q_is_tensor
    out_is_tensor = request.out_scale is not None
    out_is_number = request.out.dtype in FP8 and not out_is_tensor

    def launch(
        p: Tensor,
        q: Tensor,
        p_scale: Any,
        q_scale: Any,
        bias: Any,
        out: Tensor,
        out_scale: Any,
        offsets: Any = None,
    ) -> None:
        if swapped:
            p, q, p_scale, q_scale = q, p, q_scale, p_scale
        p_at, q_at, out_at = p.data_ptr(), q.data_ptr(), out.data_ptr()
        scale_at = p_scale.data_ptr() if p_is_tensor else 0
        argument = pack(
            scale_at,
            q_scale.data_ptr() if q_is_tensor else 0,
            out_scale.data_ptr() if out_is_tensor else 0,
            0 if bias is None else bias.data_ptr(),
            0.0 if p_is_tensor else p_scale,
            q_scale if q_is_number else 0.0,
            out_scale if out_is_number else 1.0,
            out_at,
            0 if offsets is None else offsets.data_ptr(),
            p_at, p_map, p_at, p_edge,
            q_at, q_map, q_at, q_edge,
            out_at, out_map,
            scale_at, scale_map, scale_at, scale_edge,
        )  # fmt: skip
        run(argument)

    return launch


def _maps(request: GemmRequest, kernel: Kernel, schedule: Schedule, shape: Geometry, gpu: int) -> list[bytes]:
    """The tensor maps, in the order of `Params`. Those that the kernel will not use are empty."""
    groups, axis, (p_size, q_size) = request.groups or Groups(1), kernel.variant.group_axis, shape.out.shape
    wide = request.b.data.nbytes * groups.count >= LONG_STREAM_BYTES
    # The streaming kernel's last tile is one of the shorter ones.
    p_edge_rows = p_size % shape.p_box_rows if kernel.tiled else p_size // shape.clusters_p
    maps = [descriptor(shape.p.data, rows, TILE_K, gpu, wide) for rows in (shape.p_box_rows, p_edge_rows)]
    weights = Stack(groups.count, groups.b_stride) if axis == "m" else None
    for rows in (shape.q_box_rows, q_size % shape.q_box_rows):
        maps.append(descriptor(shape.q.data, rows, TILE_K, gpu, wide, weights))
    results = Stack(groups.count, groups.out_stride) if axis == "k" else None
    by_tma = kernel.tiled and not kernel.variant.by_lanes
    maps.append(descriptor(shape.out.tidy(), 16, kernel.box_bytes, gpu, stack=results) if by_tma else b"")
    if not (kernel.tiled and scales_by_tma(request) and shape.p.scale):
        return [*maps, b"", b""]
    tile_rows = shape.p_box_rows * schedule.cluster_q
    return maps + [
        descriptor(shape.p.scale, rows, 4 * kernel.batch, gpu) for rows in (tile_rows, p_size % tile_rows)
    ]


def _fixed_fields(
    request: GemmRequest, kernel: Kernel, schedule: Schedule, shape: Geometry
) -> dict[str, int]:
    groups, (p_size, q_size) = request.groups or Groups(1), shape.out.shape
    k_blocks = ceil_div(request.k, TILE_K)
    rows_per_weight = request.m // groups.count if kernel.variant.group_axis == "m" else request.m
    weight_hint = EVICT_FIRST if rows_per_weight <= ROWS_READ_ONCE else EVICT_NORMAL
    bands = ceil_div(request.m, max(BAND_ROWS, BAND_BYTES // request.k))
    return {
        "out_p_stride": shape.out.strides[0],
        "out_q_stride": shape.out.strides[1],
        "p_cache_hint": EVICT_NORMAL if kernel.tiled else weight_hint,
        "q_cache_hint": weight_hint if kernel.tiled else EVICT_NORMAL,
        **_grid_fields("p", shape.p, groups.scale_a_stride),
        **_grid_fields("q", shape.q, groups.scale_b_stride),
        "bias_group_stride": groups.bias_stride,
        "out_group_stride": groups.out_stride,
        "groups": groups.count,
        "p_size": p_size,
        "q_size": q_size,
        "k_blocks": k_blocks,
        "p_scales_by_tma": kernel.tiled and scales_by_tma(request),
        "bias_format": FORMAT_CODES[request.bias.dtype] if request.bias else 0,
        "accumulate": request.accumulate,
        "stages": schedule.stages,
        "p_box_rows": shape.p_box_rows,
        "q_box_rows": shape.q_box_rows,
        "cluster_p": schedule.cluster_p,
        "cluster_q": schedule.cluster_q,
        "clusters_p": shape.clusters_p,
        "clusters_q": shape.clusters_q,
        "band": ceil_div(shape.clusters_p, bands),
        "rows": p_size // shape.clusters_p,
        "taller": p_size % shape.clusters_p,
        "splits": schedule.splits,
        "split_blocks": ceil_div(k_blocks, schedule.splits),
    }


def _source_fields(quantize: QuantizeRequest | None) -> dict[str, float]:
    if quantize is None:
        return dict.fromkeys(("q_pitch", "k_size", "q_span", "amax_limit"), 0)
    return {
        "q_pitch": quantize.source.strides[0],
        "k_size": quantize.source.shape[1],
        "q_span": span_of(quantize) or 0,
        "amax_limit": quantize.amax_limit or math.inf,
    }


def _grid_fields(name: str, side: Operand, group_stride: int) -> dict[str, int]:
    stride, k_stride = side.scale.strides if side.scale else (0, 0)
    return {
        f"{name}_shift": max(side.block[0].bit_length() - 1, 0),
        f"{name}_stride": 4 * stride,
        f"{name}_k_stride": 4 * k_stride,
        f"{name}_scale_group_stride": 4 * group_stride,
    }
