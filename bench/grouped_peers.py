"""Other libraries' grouped GEMMs. Each gets its padding and its layouts outside the timing."""

import functools

import torch
from torch import Tensor

from bench.entry import Refused
from bench.grouped_cases import Builders, Operands, Run
from bench.peers import column_major, library
from fp8dispatch.groups import group_of_each, padded_order
from fp8dispatch.layout import round_up

NAMES = ("scaled_grouped_mm", "mslk", "deepgemm")


def builders(x: Operands) -> Builders:
    if x.case.scaling == "rowwise":
        yield "scaled_grouped_mm", functools.partial(_torch, x)
        yield "mslk", functools.partial(_mslk_rowwise, x)
    elif x.case.scaling == "blockwise":
        yield "mslk", functools.partial(_mslk_blockwise, x)
        yield "deepgemm masked", functools.partial(_deepgemm_masked, x)
        yield "deepgemm contiguous", functools.partial(_deepgemm_contiguous, x)
    else:
        yield "deepgemm", functools.partial(_deepgemm_gradient, x)


def _torch(x: Operands) -> Run:
    scales = x.a.scale[:, 0], x.b.scale[:, 0]
    return Run(
        lambda: torch._scaled_grouped_mm(x.a.data, x.b.data, *scales, x.offsets, out_dtype=torch.bfloat16)
    )


def _mslk_rowwise(x: Operands) -> Run:
    library("mslk")
    arguments = x.a.data, x.b.data.mT, x.a.scale[:, 0], x.b.scale[:, 0], x.offsets.new_tensor(x.sizes).long()
    return Run(lambda: torch.ops.mslk.f8f8bf16_rowwise_grouped_stacked(*arguments))


def _mslk_blockwise(x: Operands) -> Run:
    library("mslk")
    if any(size % 4 for size in x.sizes):
        raise Refused("its dense twin faults unless the rows are a multiple of 4")
    scale_a = torch.cat([part.t().flatten() for part in x.a.scale.split(x.sizes)]).view(x.a.scale.shape)
    arguments = x.a.data, x.b.data.mT, scale_a, x.b.scale.contiguous(), x.offsets.new_tensor(x.sizes).long()
    return Run(lambda: torch.ops.mslk.f8f8bf16_groupwise_grouped(*arguments))


def _deepgemm_masked(x: Operands) -> Run:
    """Every group has the room of the largest."""
    deep_gemm, case, room = library("deep_gemm"), x.case, round_up(max(x.sizes), 128)
    sizes = x.offsets.new_tensor(x.sizes)
    used = torch.arange(room, device=sizes.device) < sizes[:, None]
    data = x.a.data.new_zeros(case.groups, room, case.k)
    scale = x.a.scale.new_ones(case.groups, x.a.scale.shape[1], room).mT
    data.view(torch.uint8)[used], scale[used] = x.a.data.view(torch.uint8), x.a.scale
    out, b = x.wide.new_empty(case.groups, room, case.n), (x.b.data.mT, x.b.scale.mT)

    def call() -> Tensor:
        deep_gemm.set_pdl(True)
        deep_gemm.fp8_m_grouped_gemm_nt_masked((data, scale), b, out, sizes, case.rows)
        return out

    return Run(call, lambda result: result[used])


def _deepgemm_contiguous(x: Operands) -> Run:
    """Every group is padded to whole tiles."""
    deep_gemm, m = library("deep_gemm"), x.ends[-1]
    order, ends = padded_order(x.offsets, m, 128)
    order = order[: int(ends[-1])]
    used, rows = order < m, order.clamp(max=m - 1)
    groups = torch.where(used, group_of_each(ends, len(order)), -1).int()
    a = x.a.data.view(torch.uint8)[rows].view(x.a.data.dtype), column_major(x.a.scale[rows])
    out, b = x.wide.new_empty(len(order), x.case.n), (x.b.data.mT, x.b.scale.mT)

    def call() -> Tensor:
        deep_gemm.set_pdl(True)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, groups)
        return out

    return Run(call, lambda result: result[used])


def _deepgemm_gradient(x: Operands) -> Run:
    """It takes each group's matrix by itself and the sizes on the host, and adds to an fp32 result."""
    deep_gemm, sizes = library("deep_gemm"), [round_up(size, 128) for size in x.sizes]
    total = sum(sizes)

    def side(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        parts = [part.flatten() for part in data.view(torch.uint8)[:, :total].split(sizes, 1)]
        return torch.cat(parts).view(data.dtype), column_major(scale[:, : total // 128])

    a, b, on_device = side(*x.a), side(*x.b.t()), x.offsets.new_tensor(sizes)
    out = x.a.scale.new_zeros(x.case.groups, x.case.n, x.case.k)

    def call() -> Tensor:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, out, sizes, on_device, out)
        return out

    return Run(call)
