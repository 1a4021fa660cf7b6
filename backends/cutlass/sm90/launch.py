"""The run-time side of the SM90 kernels: from a request and a schedule to a launch."""

from typing import Any

import torch

from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Launch, Operand
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.cutlass import driver
from fp8dispatch_backends.cutlass.formats import FORMAT_CODES
from fp8dispatch_backends.cutlass.sm90.kernel import ARCH, SCALE_BATCH, TILE_K, Kernel
from fp8dispatch_backends.cutlass.sm90.model import scales_by_tma, writes_by_tma
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule
from fp8dispatch_backends.cutlass.sm90.tensor_map import descriptor

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # CuTe's CacheHintSm90
ROWS_READ_ONCE = 1024  # up to here all users of a weight's tile run at once, so L2 need not keep it
BAND_BYTES, BAND_ROWS = 16 << 20, 2048  # the activations that L2 keeps while a band is crossed, at least
# Fetching 256 bytes at a time suits the memory best, but delays a short kernel's first stage.
LONG_STREAM_BYTES = 48 << 20


def build(request: GemmRequest, kernel: Kernel, schedule: Schedule, device: Device) -> Launch:
    assert device.handle is not None
    gpu, tile, swapped = device.handle.index, kernel.tile, not kernel.tiled
    p, q, out = (request.b, request.a, request.out.t()) if swapped else (request.a, request.b, request.out)
    function = driver.load(kernel.program, ARCH, tile.family, gpu)
    shared_bytes = kernel.shared_bytes(schedule.stages, schedule.splits)
    cluster = schedule.cluster_p * schedule.cluster_q * schedule.splits
    clusters_p = schedule.tiles or ceil_div(out.shape[0], tile.p * schedule.cluster_p)
    clusters_q = ceil_div(out.shape[1], tile.q * schedule.cluster_q)
    if swapped:
        rows, grid = ceil_div(request.n, clusters_p), (clusters_p * cluster, clusters_q, 1)
    else:
        clusters = min(clusters_p * clusters_q, device.processors // cluster)
        if cluster > 1:
            clusters = min(
                clusters, driver.resident_clusters(function, gpu, kernel.threads, shared_bytes, cluster)
            )
        rows, grid = tile.p, (clusters * cluster, 1, 1)
    run = driver.launcher(function, gpu, grid, kernel.threads, shared_bytes, cluster, overlapped=True)

    out_by_tma, p_scales_by_tma = (
        kernel.tiled and writes_by_tma(request),
        kernel.tiled and scales_by_tma(request),
    )
    wide = request.b.data.nbytes >= LONG_STREAM_BYTES
    p_box_rows, q_box_rows = rows // schedule.cluster_q, tile.q // schedule.cluster_p
    # The streaming kernel's last tile is one of the shorter ones.
    p_edge_rows = request.n // clusters_p if swapped else request.m % p_box_rows
    p_map, p_edge_map = (descriptor(p.data, x, TILE_K, gpu, wide) for x in (p_box_rows, p_edge_rows))
    q_map, q_edge_map = (
        descriptor(q.data, x, TILE_K, gpu, wide) for x in (q_box_rows, out.shape[1] % q_box_rows)
    )
    out_map = descriptor(out.tidy(), 16, kernel.box_bytes, gpu) if out_by_tma else b""
    p_scale_map, p_scale_edge_map = (
        descriptor(p.scale, x, 4 * SCALE_BATCH, gpu) if p_scales_by_tma and p.scale else b""
        for x in (rows, request.m % rows)
    )
    k_blocks = ceil_div(request.k, TILE_K)
    weight_hint = EVICT_FIRST if request.m <= ROWS_READ_ONCE else EVICT_NORMAL
    bands = ceil_div(request.m, max(BAND_ROWS, BAND_BYTES // request.k))
    pack = packer(
        kernel.program,
        out_p_stride=out.strides[0],
        out_q_stride=out.strides[1],
        p_cache_hint=weight_hint if swapped else EVICT_NORMAL,
        q_cache_hint=EVICT_NORMAL if swapped else weight_hint,
        p_size=out.shape[0],
        q_size=out.shape[1],
        k_blocks=k_blocks,
        **_grid_fields("p", p),
        **_grid_fields("q", q),
        p_scales_by_tma=p_scales_by_tma,
        bias_format=FORMAT_CODES[request.bias.dtype] if request.bias else 0,
        accumulate=request.accumulate,
        stages=schedule.stages,
        p_box_rows=p_box_rows,
        q_box_rows=q_box_rows,
        cluster_p=schedule.cluster_p,
        cluster_q=schedule.cluster_q,
        clusters_p=clusters_p,
        clusters_q=clusters_q,
        band=ceil_div(clusters_p, bands),
        out_by_tma=out_by_tma,
        rows=out.shape[0] // clusters_p,
        taller=out.shape[0] % clusters_p,
        splits=schedule.splits,
        split_blocks=ceil_div(k_blocks, schedule.splits),
    )
    p_is_tensor, q_is_tensor, out_is_tensor = (x is not None for x in (p.scale, q.scale, request.out_scale))
    out_is_number = out.dtype in FP8 and not out_is_tensor

    def launch(
        p: torch.Tensor,
        q: torch.Tensor,
        p_scale: Any,
        q_scale: Any,
        bias: Any,
        out: torch.Tensor,
        out_scale: Any,
    ) -> None:
        if swapped:
            p, q, p_scale, q_scale = q, p, q_scale, p_scale
        target, p_scales = out.data_ptr(), p_scale.data_ptr() if p_is_tensor else 0
        p_data, q_data = p.data_ptr(), q.data_ptr()
        run(
            pack(
                p_scales,
                q_scale.data_ptr() if q_is_tensor else 0,
                out_scale.data_ptr() if out_is_tensor else 0,
                0 if bias is None else bias.data_ptr(),
                0.0 if p_is_tensor else p_scale,
                0.0 if q_is_tensor else q_scale,
                out_scale if out_is_number else 1.0,
                target,
                p_data,
                p_map,
                p_data,
                p_edge_map,
                q_data,
                q_map,
                q_data,
                q_edge_map,
                target,
                out_map,
                p_scales,
                p_scale_map,
                p_scales,
                p_scale_edge_map,
            )
        )

    return launch


def _grid_fields(name: str, side: Operand) -> dict[str, int]:
    stride, k_stride = side.scale.strides if side.scale else (0, 0)
    shift = max(side.block[0].bit_length() - 1, 0)
    return {f"{name}_shift": shift, f"{name}_stride": 4 * stride, f"{name}_k_stride": 4 * k_stride}
