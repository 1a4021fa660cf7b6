"""Turns a request and its kernel into a launch."""

import math
from typing import Any

import torch

from fp8dispatch.device import Device
from fp8dispatch.layout import allocator, ceil_div
from fp8dispatch.request import GemmRequest, Launch, Operand
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.hip.kernel import Kernel
from fp8dispatch_backends.hip.schedule import Schedule

BIASES = (None, torch.bfloat16, torch.float16, torch.float32)  # in the order of the source's `Bias`
QUAD = 4  # the columns that a thread stores at once
LARGEST_FP32 = torch.finfo(torch.float32).max


def build(request: GemmRequest, device: Device, kernel: Kernel, schedule: Schedule) -> Launch:
    from fp8dispatch_backends.hip.runtime import launcher

    assert device.handle is not None
    program, threads, gpu = kernel.program, kernel.tile.threads, device.handle.index
    pack = packer(program, **fixed_fields(request, schedule))
    passes = [launcher(program, "gemm", gpu, (kernel.tile.count(request), schedule.splits), threads)]
    new_partials = None
    if schedule.splits > 1:
        quads = request.m * ceil_div(request.n, QUAD)
        passes.append(launcher(program, "join_splits", gpu, (ceil_div(quads, threads), 1), threads))
        # Allocated for each call, so that torch keeps it safe across streams and captured graphs.
        new_partials = allocator((schedule.splits, quads, QUAD), torch.float32, device.handle)

    def launch(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any) -> None:
        partials = new_partials() if new_partials else None
        params = pack(
            a.data_ptr(),
            b.data_ptr(),
            *_scale_fields(request.a, scale_a),
            *_scale_fields(request.b, scale_b),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            0 if partials is None else partials.data_ptr(),
        )
        for run in passes:
            run(params)

    return launch


def fixed_fields(request: GemmRequest, schedule: Schedule) -> dict[str, int]:
    """The fields of the source's `Params` that are the same in every launch."""
    out = request.out
    fields = {
        "m": request.m,
        "n": request.n,
        "k": request.k,
        **schedule._asdict(),
        "out_row_stride": out.strides[0],
        "out_column_stride": out.strides[1],
        "out_in_quads": out.rows_aligned(QUAD * out.dtype.itemsize),
        "bias_type": BIASES.index(request.bias.dtype if request.bias else None),
        "accumulate": request.accumulate,
    }
    for name, side in (("a", request.a), ("b", request.b)):
        row_stride, k_stride = side.scale_strides
        fields |= {
            f"{name}_pitch": side.data.strides[0],
            f"{name}_scale_shift": side.shifts[0],
            f"{name}_scale_row_stride": row_stride,
            f"{name}_scale_k_stride": k_stride,
        }
    return fields


def _scale_fields(side: Operand, scale: Any) -> tuple[int, float]:
    """A scale as a pointer and a number."""
    if side.scale is not None:
        return scale.data_ptr(), 0.0
    return 0, scale * math.inf if abs(scale) > LARGEST_FP32 else scale  # `struct` refuses to overflow
