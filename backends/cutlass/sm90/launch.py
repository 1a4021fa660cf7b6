"""The run-time side of the SM90 kernels: from a request and a schedule to a launch."""

from typing import Any

from torch import Tensor

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Launch
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.cutlass import driver
from fp8dispatch_backends.cutlass.sm90.kernel import ARCH, Kernel
from fp8dispatch_backends.cutlass.sm90.params import Geometry, fixed_fields, source_fields, tensor_maps
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule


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
    pack = packer(kernel.program, **fixed_fields(request, kernel, schedule, shape), **source_fields(quantize))
    p_map, p_edge, q_map, q_edge, out_map, scale_map, scale_edge = tensor_maps(
        request, kernel, schedule, shape, gpu
    )

    swapped = not kernel.tiled
    p_is_tensor, q_is_tensor = shape.p.scale is not None, shape.q.scale is not None
    q_is_number = not q_is_tensor
    if quantize:
        q_is_tensor, q_is_number = quantize.preset_is_tensor, quantize.preset_is_number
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
