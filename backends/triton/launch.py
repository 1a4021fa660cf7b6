"""Binds a request to its kernels, so that a warm launch only passes addresses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from triton.compiler import CompiledKernel

from fp8dispatch.device import Device
from fp8dispatch.layout import Layout, allocator, ceil_div
from fp8dispatch.private import current_stream, unchecked_descriptor
from fp8dispatch.request import GemmRequest, Launch
from fp8dispatch_backends.triton.compiler import compile_kernel
from fp8dispatch_backends.triton.epilogue import SUM_WIDTH, sum_splits
from fp8dispatch_backends.triton.grouped_kernel import grouped_gemm
from fp8dispatch_backends.triton.grouped_planning import all_rows_of_b, steps
from fp8dispatch_backends.triton.kernel import scaled_gemm
from fp8dispatch_backends.triton.planning import Schedule
from fp8dispatch_backends.triton.variant import Depth, Output, Variant, grid, result

# (constants, device, grid) -> a function of the kernel's arguments, among which None is a null pointer
Loader = Callable[[Variant | Output, Device, tuple[int, int]], Callable[..., None]]

_Descriptor = unchecked_descriptor()  # a plan's needs and its key already cover the checks


@functools.cache
def loaded_kernel(constants: Variant | Output, device: Device) -> CompiledKernel:
    """A kernel looks loaded as soon as its loading starts, so it is shared only once that has succeeded."""
    kernel = compile_kernel(constants, device)
    _ = kernel.run  # reading it loads the binary
    return kernel


def load_compiled(constants: Variant | Output, device: Device, size: tuple[int, int]) -> Callable[..., None]:
    """Compile and load now, and later launch without the JIT's binding and specialising of arguments."""
    assert device.handle is not None
    kernel, gpu = loaded_kernel(constants, device), device.handle.index
    run = functools.partial(kernel.run, *size, 1)
    function, metadata = kernel.function, kernel.packed_metadata

    def launch(*arguments: Any) -> None:
        run(current_stream(gpu), function, metadata, None, None, None, *arguments)  # with no hooks

    return launch


def load_interpreted(
    constants: Variant | Output, device: Device, size: tuple[int, int]
) -> Callable[..., None]:
    """Run in Triton's interpreter, which takes a pointer's type from its tensor."""
    kernel = sum_splits
    if isinstance(constants, Variant):
        kernel = grouped_gemm if constants.groups else scaled_gemm
    unread = torch.empty(1)

    def typed(value: Any) -> Any:
        return tuple(map(typed, value)) if type(value) is tuple else unread if value is None else value

    return lambda *arguments: kernel[size](*typed(arguments))


def bind(request: GemmRequest, device: Device, variant: Variant, schedule: Schedule, load: Loader) -> Launch:
    """The launch of `request`, whose kernels `load` provides."""
    gemm = load(variant, device, (schedule.tiles, schedule.splits))
    grid_a, grid_b, ending = grid(request.a), grid(request.b), result(request)
    depth = Depth(request.k, schedule.per_split, request.a.data.strides[0], request.b.data.strides[0])
    tma, splits = variant.tile.tma, schedule.splits
    describe_a = _describer(request.a.data, variant.tile.a_rows, variant.depth)
    describe_b = _describer(all_rows_of_b(request), variant.tile.n, variant.depth)
    last = (steps(request, variant.tile), variant) if request.groups else (variant,)
    if splits > 1:
        assert device.handle is not None
        add_up = load(variant.out, device, (request.m * ceil_div(request.n, SUM_WIDTH.value), 1))
        # A fresh workspace for each call belongs to its stream or its graph.
        new_partials = allocator((splits, request.m, ending.partial_pitch), torch.float32, device.handle)

    def launch(
        a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any, *offsets: Any
    ) -> None:
        if tma:
            a, b = describe_a(a), describe_b(b)
        scale_a = (scale_a, 1.0, grid_a) if grid_a.stored else (None, float(scale_a), grid_a)
        scale_b = (scale_b, 1.0, grid_b) if grid_b.stored else (None, float(scale_b), grid_b)
        if out_scale is None or ending.scale_stored:
            targets = bias, out, out_scale, 1.0
        else:
            targets = bias, out, None, float(out_scale)
        partials = new_partials() if splits > 1 else None
        gemm(a, b, scale_a, scale_b, partials, targets, ending, depth, *offsets, *last)
        if splits > 1:
            add_up(partials, splits, targets, ending, variant.out)

    return launch


def _describer(data: Layout, rows: int, depth: int) -> Callable[[torch.Tensor], Any]:
    shape, strides, box = list(data.shape), list(data.strides), [rows, depth]
    return lambda tensor: _Descriptor(tensor, shape, strides, box)
