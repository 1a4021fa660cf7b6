"""The run-time side of the SM90 kernels: from a request and a schedule to a launch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8dispatch.addresses import from_addresses, tensor_scales
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Launch
from fp8dispatch_backends.arguments import Argument, filled, places
from fp8dispatch_backends.cutlass.sm90.kernel import ARCH, Kernel
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule

TENSOR_MAPS = "p_map", "p_edge_map", "q_map", "q_edge_map", "out_map", "p_scale_map", "p_scale_edge_map"


def build(
    request: GemmRequest,
    kernel: Kernel,
    schedule: Schedule,
    device: Device,
    quantize: QuantizeRequest | None = None,
) -> Launch:
    """With `quantize`, the launch takes its source and preset in place of `a` and its scale."""
    # Both import the compiler.
    from fp8dispatch_backends.cutlass import driver
    from fp8dispatch_backends.cutlass.sm90.params import Geometry, fixed_fields, source_fields, tensor_maps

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
        if request.groups is None:  # a cluster that splits K takes one tile only
            tiles = shape.clusters_p * shape.clusters_q
            clusters = tiles if schedule.splits > 1 else min(clusters, tiles)
        grid = clusters * cluster, 1, 1
    run = driver.launcher(function, gpu, grid, *block, cluster, overlapped=True)
    maps = dict(zip(TENSOR_MAPS, tensor_maps(request, kernel, schedule, shape, gpu), strict=True))
    fixed = fixed_fields(request, kernel, schedule, shape) | source_fields(quantize)
    argument = Argument(filled(kernel.program, **fixed, **maps))
    if schedule.on_demand:
        run = _with_counter(kernel, run, argument, device.handle)

    at = _launch(kernel, run, argument, schedule.swapped, tensor_scales(request, quantize))
    return from_addresses(at, request, quantize)


def _with_counter(
    kernel: Kernel, run: Callable[[Any], None], argument: Argument, device: torch.device
) -> Callable[[Any], None]:
    """Each launch counts its tiles in memory of its own, since several streams may run it at once."""
    (counter_at,) = places(kernel.program, "counter")

    def counting(whole: Any) -> None:
        counter = torch.zeros(1, dtype=torch.int32, device=device)
        argument.views[0][counter_at] = counter.data_ptr()
        run(whole)

    return counting


def _launch(
    kernel: Kernel,
    run: Callable[[Any], None],
    argument: Argument,
    swapped: bool,
    are_tensors: tuple[bool, bool, bool],
) -> Launch:
    """A launch by address. What a request does not have stays null in the argument."""
    p_is_tensor, q_is_tensor, out_is_tensor = are_tensors
    if swapped:
        p_is_tensor, q_is_tensor = q_is_tensor, p_is_tensor
    where = functools.partial(places, kernel.program)
    p_map, p_edge_map, q_map, q_edge_map, out_map, p_scale_map, p_scale_edge_map = where(*TENSOR_MAPS)
    p_scale_at, q_scale_at, out_scale_at = where("p_scale", "q_scale", "out_scale")
    p_number, q_number, out_number = where("p_number", "q_number", "out_number")
    bias_at, out_at, offsets_at = where("bias", "out", "offsets")

    def launch(
        p: int, q: int, p_scale: Any, q_scale: Any, bias: Any, out: int, out_scale: Any, offsets: Any
    ) -> None:
        if swapped:
            p, q, p_scale, q_scale = q, p, q_scale, p_scale
        pointers, floats, whole = argument.views
        pointers[p_map] = pointers[p_edge_map] = p
        pointers[q_map] = pointers[q_edge_map] = q
        pointers[out_at] = pointers[out_map] = out
        if p_is_tensor:
            pointers[p_scale_at] = pointers[p_scale_map] = pointers[p_scale_edge_map] = p_scale
        else:
            floats[p_number] = p_scale
        if q_is_tensor:
            pointers[q_scale_at] = q_scale
        elif q_scale is not None:  # else the kernel finds it
            floats[q_number] = q_scale
        if out_is_tensor:
            pointers[out_scale_at] = out_scale
        elif out_scale is not None:
            floats[out_number] = out_scale
        if bias is not None:
            pointers[bias_at] = bias
        if offsets is not None:
            pointers[offsets_at] = offsets
        run(whole)

    return launch
