"""Grouped calls that quantize group by group, or that need gradients."""

from typing import Any

import torch
from torch import Tensor

from fp8dispatch.arguments import PAIRED_A, PAIRED_B, Call
from fp8dispatch.formats import FP8, WIDE
from fp8dispatch.grouped.gradients import grad_bias, grad_input, grad_weight
from fp8dispatch.grouped.ops import check_tensors, multiply
from fp8dispatch.grouped.plan import quantized_apart
from fp8dispatch.grouped.quantization import dequantize_rows, quantize_matrices, quantize_rows
from fp8dispatch.nn.config import config_of_call
from fp8dispatch.nn.gradients import apply_function, refuse_gradients, refuse_second_order
from fp8dispatch.ops import wants_gradient


def through_torch(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
    """The arguments are those of the launch, and the options of `Call`."""
    call = check_tensors(tensors, options)
    checked = call.checked
    a, b, scale_a, scale_b, bias, out, out_scale, offsets = tensors
    if out is not None or out_scale is not None:
        refuse_gradients(Call._fields, tensors, "with out= or an FP8 output")
    stored = [x if x is not None and x.dtype in FP8 else None for x in (a, b, bias)]
    refuse_gradients(("a", "b", "bias", "scale_a", "scale_b"), (*stored, scale_a, scale_b))
    blocks = checked.block_a, checked.block_b
    differentiable = any(x is not None and wants_gradient(x) for x in (a, b, bias))
    if not (differentiable or quantized_apart(call)):
        return multiply(tensors, options)
    options = checked.out_dtype, *options[1:-1], PAIRED_A | PAIRED_B  # the shapes have been judged
    if differentiable:
        scale_a, scale_b = (_on_device(scale, a) for scale in (scale_a, scale_b))
        per_group = call.first.scale_a is not call.whole.scale_a
        return apply_function(
            _GroupedGemm, a, b, bias, scale_a, scale_b, offsets, (*blocks, per_group), options
        )
    operands = _quantized(a, b, scale_a, scale_b, offsets, blocks)
    return multiply((*operands, bias, out, out_scale, offsets), options)


def _on_device(scale: Any, like: Tensor) -> Tensor | None:
    if scale is None or (isinstance(scale, Tensor) and scale.device == like.device):
        return scale
    return like.new_ones((), dtype=torch.float32) * (
        scale.reshape(()) if isinstance(scale, Tensor) else scale
    )


def _quantized(
    a: Tensor, b: Tensor, scale_a: Any, scale_b: Any, offsets: Tensor, blocks: Any
) -> tuple[Any, ...]:
    if a.dtype in WIDE:
        a, scale_a = quantize_rows(a, offsets, blocks[0])
    if b.dtype in WIDE:
        data, scale = quantize_matrices(b.mT, blocks[1], None)
        b, scale_b = data.mT, scale.mT
    return a, b, scale_a, scale_b


class _GroupedGemm(torch.autograd.Function):
    """It keeps `a` as it came and `b` in FP8, so a frozen `b` and a trained one pass the same gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Any,
        scale_a: Any,
        scale_b: Any,
        offsets: Tensor,
        blocks: Any,
        options: Any,
    ) -> Tensor:
        operands = _quantized(a, b, scale_a, scale_b, offsets, blocks)
        for_a, for_b = ctx.needs_input_grad[:2]
        weights = (operands[1], operands[3]) if for_a else (None, None)
        ctx.save_for_backward(*((a, scale_a) if for_b else (None, None)), *weights, offsets)
        ctx.dtypes, ctx.b_is_transposed = (a.dtype, b.dtype), b.stride(1) == 1
        ctx.bias = None if bias is None else (bias.dim(), bias.dtype)
        _, ctx.block_b, ctx.per_group = blocks
        _, _, ctx.scaling, _, ctx.backend, _ = options
        return multiply((*operands, bias, None, None, offsets), options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        a, scale_a, b, scale_b, offsets = ctx.saved_tensors
        gemm = config_of_call(ctx.scaling or "rowwise", False, None).grad_input
        assert gemm is not None
        of_a = of_b = of_bias = None
        if ctx.needs_input_grad[0]:
            of_a = grad_input(
                grad, b, scale_b, offsets, ctx.block_b, gemm.a_dtype, ctx.dtypes[0], ctx.backend
            )
        if ctx.needs_input_grad[1]:
            x = a if scale_a is None else dequantize_rows(a, scale_a, offsets, ctx.per_group)
            # It is made in the layout of `b`, which spares autograd a transposing copy.
            of_b = grad_weight(
                grad, x, offsets, gemm.a_dtype, ctx.dtypes[1], ctx.backend, ctx.b_is_transposed
            )
        if ctx.needs_input_grad[2]:
            of_bias = grad_bias(grad, offsets).to(ctx.bias[1])
            of_bias = of_bias if ctx.bias[0] == 2 else of_bias[:, None]
        return of_a, of_b, of_bias, None, None, None, None, None
