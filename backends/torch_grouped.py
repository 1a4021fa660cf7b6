"""The grouped half of the `torch` backend: `torch._scaled_grouped_mm`, with offsets made safe for it."""

import functools
from typing import Any

import torch

from fp8dispatch.backend import TORCH_OP_HOST_US, GridNeeds, Needs, Offer
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import E4M3
from fp8dispatch.grid import WHOLE
from fp8dispatch.groups import SCALE_B, B, group_ends, stack_of
from fp8dispatch.layout import ALIGNED, Layout
from fp8dispatch.request import GemmRequest, Launch

PER_ROW = GridNeeds((1, WHOLE))
MOST_GROUPS = 1023  # one block of threads prepares them all
LARGEST_INDEX = 2**31 - 1

# On an H100.
FIXED_US = 16.0  # the small kernels around the GEMM
FLOPS_PER_US = 1.12e9
MEMORY_EFFICIENCY = 0.69
HOST_US = 30 + 5 * TORCH_OP_HOST_US


def needs(request: GemmRequest, device: Device) -> Needs:
    assert request.groups is not None
    rules = {
        "runs only on sm90": device.arch == "sm90",
        "has no blocks along K": not request.k_block,
        "takes e4m3fn only": request.a.data.dtype == request.b.data.dtype == E4M3,
        f"takes at most {MOST_GROUPS} groups": request.groups.count <= MOST_GROUPS,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise UnsupportedError(f"torch's grouped kernel {broken[0]}")
    # Along K it cannot serve an empty group.
    return Needs(
        (E4M3,),
        alignment=ALIGNED,
        multiples=(1, 16, 16),
        grids=(PER_ROW, PER_ROW),
        outputs=(torch.bfloat16,),
        biases=(),
        accumulates=False,
        group_axes=("m",),
    )


def offer(request: GemmRequest, device: Device) -> Offer:
    count = stack_of(request, B).count
    if max(request.m * request.a.data.strides[0], request.m * request.n) > LARGEST_INDEX:
        raise UnsupportedError("torch's grouped kernel is not known to be right past 2^31 elements")
    arithmetic = 2 * request.m * request.n * request.k / FLOPS_PER_US
    reading = min(count, request.m) * request.b.data.nbytes / (MEMORY_EFFICIENCY * device.bandwidth)
    copying = 2 * request.out.nbytes / (MEMORY_EFFICIENCY * device.bandwidth)
    device_us = FIXED_US + max(arithmetic, reading) + copying
    return Offer(
        "_scaled_grouped_mm, rowwise", device_us, HOST_US, functools.partial(_build, request, device)
    )


def _build(request: GemmRequest, device: Device) -> Launch:
    assert device.handle is not None
    _try_out(device.handle)
    return functools.partial(_launch, request)


@functools.cache
def _try_out(device: torch.device) -> None:
    """Some builds of torch lack the kernel. Finding that out now lets the automatic choice move on."""
    data, scale = torch.zeros(1, 16, 16, dtype=E4M3, device=device), torch.ones(1, 16, device=device)
    offsets = torch.full((1,), 16, dtype=torch.int32, device=device)
    torch._scaled_grouped_mm(data[0], data.mT, scale[0], scale, offsets, out_dtype=torch.bfloat16)


def _launch(request: GemmRequest, *arguments: Any) -> None:
    a, b, scale_a, scale_b, _, out, _, offsets = arguments
    m, n = request.m, request.n
    ends, weights = group_ends(offsets, m), stack_of(request, B).view(request.b.data, b)
    rows = scale_a.as_strided((m,), (1,))
    columns = stack_of(request, SCALE_B).view(Layout.packed(torch.float32, 1, n), scale_b)[:, 0]
    result = torch._scaled_grouped_mm(
        request.a.data.view(a),
        weights.mT,
        rows,
        columns.expand(len(weights), n).contiguous(),
        ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=request.fast_accum,
    )
    # It has no `out`, and leaves the rows past the last group unwritten.
    written = torch.arange(m, device=out.device)[:, None] < ends[-1]
    torch.where(written, result, result.new_zeros(()), out=request.out.view(out))
