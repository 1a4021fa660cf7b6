"""Turns a checked call into requests: matrices in place of tensors, and FP8 on both sides."""

import math
from dataclasses import dataclass, replace

import torch

from fp8dispatch.arguments import Call, Checked
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import WIDE
from fp8dispatch.grid import WHOLE, Block
from fp8dispatch.layout import Argument, Layout, Spec
from fp8dispatch.request import GemmRequest, Operand


@dataclass(frozen=True, slots=True)
class Lowered:
    """The work of one call, in the order in which it is done."""

    on_host: tuple[str, ...]  # one-element CPU scales, which are read as numbers
    gathered: tuple[str, ...]  # tensors whose leading axes are no matrix until they are copied
    quantize_a: QuantizeRequest | None
    quantize_b: QuantizeRequest | None
    gemm: GemmRequest


def as_matrix(spec: Spec) -> Layout:
    """The tensor as a matrix, after a contiguous copy if it needs one."""
    return Layout.flatten(spec) or Layout.packed(spec.dtype, math.prod(spec.shape[:-1]), spec.shape[-1])


def lower(call: Call, checked: Checked, device: Device) -> Lowered:
    tensors = call.tensors()
    on_host = tuple(name for name, spec in tensors.items() if spec.device != checked.a.device)
    gathered = tuple(name for name, spec in tensors.items() if Layout.flatten(spec) is None)

    def matrix(value: Argument) -> Layout | None:
        return as_matrix(value) if isinstance(value, Spec) and value.device == checked.a.device else None

    scale_a, scale_b = matrix(call.scale_a), matrix(call.scale_b)
    if scale_a and isinstance(call.scale_a, Spec) and len(call.scale_a.shape) == 1 < len(checked.a.shape):
        scale_a = scale_a.t()  # [M]
    quantize_a, a = _operand(as_matrix(checked.a), scale_a, checked.block_a, device.e4m3)
    quantize_b, b = _operand(as_matrix(checked.b).t(), scale_b and scale_b.t(), checked.block_b, device.e4m3)
    out = matrix(call.out) or Layout.packed(checked.out_dtype, a.data.shape[0], b.data.shape[0])
    bias, out_scale = matrix(call.bias), matrix(call.out_scale)
    gemm = GemmRequest(
        a, b, out.tidy(1), bias and bias.tidy(1), out_scale, bool(call.accumulate), bool(call.fast_accum)
    )
    return Lowered(on_host, gathered, quantize_a, quantize_b, gemm)


def _operand(
    data: Layout, scale: Layout | None, block: Block, dtype: torch.dtype
) -> tuple[QuantizeRequest | None, Operand]:
    data, quantize = data.tidy(), None
    if data.dtype in WIDE:
        quantize = QuantizeRequest.for_gemm(data, block, dtype)
        data, scale = quantize.data, quantize.scale
    if scale is not None:
        rows, blocks = (size != 1 for size in scale.shape)
        block = (block[0] if rows else WHOLE, block[1] if blocks else WHOLE)
        scale = replace(scale, strides=(scale.strides[0] * rows, scale.strides[1] * blocks))
    return quantize, Operand(data, scale, block)
