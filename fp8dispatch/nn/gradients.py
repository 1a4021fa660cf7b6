"""The gradients of FP8 GEMMs. Rounding to FP8 counts as the identity."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8dispatch.arguments import Call
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FP8, WIDE
from fp8dispatch.nn.config import LinearConfig, config_of_call
from fp8dispatch.nn.gather import GatheredWeight
from fp8dispatch.nn.sharing import saved_input
from fp8dispatch.nn.steps import backward_steps, forward_steps, steps_for
from fp8dispatch.ops import define, gemm_through_torch, wants_gradient
from fp8dispatch.private import any_autocast, in_func_transform
from fp8dispatch.quantization import dequantize


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give a linear layer's output, if it is on."""
    if any_autocast() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    config: LinearConfig,
    dtype: torch.dtype,
    save_weight: bool,
) -> Tensor:
    """``x @ weight.T + bias`` in `dtype`, with each of its three GEMMs as `config` says."""
    for_input, for_weight = wants_gradient(x), wants_gradient(weight)
    if bias is not None:
        wants_gradient(bias)  # which refuses a tangent
    shared = saved_input(x, config.grad_weight) if for_weight else None
    options = config, dtype, for_input, for_weight, save_weight, shared
    if x.dim() == 2:
        return apply_function(_Linear, x, weight, bias, options)
    y = apply_function(_Linear, as_rows(x), weight, bias, options)
    return y.view(*x.shape[:-1], y.shape[1])


class _Linear(torch.autograd.Function):
    """Each tensor is the operand of two GEMMs, which sum over different axes, and is read once for both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        config, dtype, for_input, for_weight, save_weight, shared = options
        gathered = (weight.fp8, weight.scale) if isinstance(weight, GatheredWeight) else None
        earlier = None if shared is None else shared.get()
        wanted = gathered is None, for_weight and earlier is None, for_input and save_weight
        steps = steps_for(forward_steps, (x, bias, *(gathered or (weight,))), config, dtype, *wanted)
        x8, x8_t, weight8, weight8_t = steps.quantize(x, weight, None)
        if shared is not None and x8_t:
            shared.set(x8_t)
        weight8 = gathered or weight8
        ctx.save_for_backward(
            *(earlier or x8_t or (x if for_weight else None, None)),
            *(weight8_t or (weight if for_input else None, weight8[1] if steps.keeps_scale else None)),
        )
        ctx.call = config, x.dtype, weight.dtype, None if bias is None else bias.dtype, x.shape[1]
        if steps.output is not None:
            return steps.output(x8, weight8, bias)
        return torch.nn.functional.linear(
            x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        config, x_dtype, weight_dtype, bias_dtype, in_features = ctx.call
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        if isinstance(weight, GatheredWeight) and config.grad_input is not None:
            weight_scale, weight = weight.scale.t(), weight.fp8.t()
        steps = steps_for(
            backward_steps,
            (grad, x, x_scale, weight, weight_scale),  # a hook may have given those back in other layouts
            config,
            x_dtype if for_input else None,
            weight_dtype if for_weight else None,
            for_input and weight.dtype in WIDE,
            for_weight and x.dim() == 1,
            (*grad.shape, in_features),
        )
        grad8, grad8_t, _, weight8_t = steps.quantize(grad, weight, weight_scale)
        grad_x = grad_weight = None
        if grad8:
            grad_x = steps.grad_input(grad8, weight8_t or (weight, weight_scale), None)
            del grad8, weight8_t
        elif for_input:
            grad_x = grad @ weight.to(grad.dtype)
        if grad8_t:
            grad_weight = steps.grad_weight(grad8_t, (x, x_scale), None)
        elif for_weight:
            grad_weight = grad.t() @ x.to(grad.dtype)
        return grad_x, grad_weight, _bias_gradient(grad, bias_dtype) if for_bias else None, None


def _bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.sum(0, dtype=torch.promote_types(grad.dtype, dtype)).to(dtype)


def frozen_gemm(
    a: Tensor | None, b: Tensor | None, operands: tuple[Any, ...], options: tuple[Any, ...]
) -> Tensor:
    """A GEMM with an operand that exists only in FP8. Its gradients are computed in high precision.

    Args:
        a, b: The unquantized tensor, if any, that receives the gradient of each side.
        operands: The ``(a, b, scale_a, scale_b, bias)`` that are multiplied.
        options: Those of `Call`.
    """
    refuse_gradients(("a", "b"), [x if x.dtype in FP8 else None for x in operands[:2]])
    refuse_gradients(("scale_a", "scale_b"), operands[2:4])
    stored = (None if x is None else x.detach() for x in operands[:4])
    return apply_function(_Frozen, a, b, operands[4], *stored, options)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        wide_a: Any,
        wide_b: Any,
        bias: Any,
        a: Any,
        b: Any,
        scale_a: Any,
        scale_b: Any,
        options: Any,
    ) -> Tensor:
        ctx.save_for_backward(
            *((None, None) if wide_b is None else (a, scale_a)),
            *((None, None) if wide_a is None else (b, scale_b)),
        )
        ctx.bias = None if bias is None else (bias.dim(), bias.dtype)
        return gemm_through_torch((a, b, scale_a, scale_b, bias, None, None), options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        a, scale_a, b, scale_b = ctx.saved_tensors
        grad_a = grad_b = grad_bias = None
        if ctx.needs_input_grad[0]:
            grid = scale_b.t() if scale_b.dim() == 2 else scale_b.reshape(-1, 1)
            grad_a = grad @ torch.ops.fp8dispatch.real_values(b.t(), grid, grad.dtype)
        if ctx.needs_input_grad[1]:
            grid = scale_a[:, None] if scale_a.dim() == 1 < a.dim() else scale_a
            grid = as_rows(grid) if grid.dim() else grid
            grad_b = torch.ops.fp8dispatch.real_values(as_rows(a), grid, grad.dtype).t() @ as_rows(grad)
        if ctx.needs_input_grad[2]:
            grad_bias = _bias_gradient(as_rows(grad), ctx.bias[1])
            grad_bias = grad_bias[None] if ctx.bias[0] == 2 else grad_bias
        return grad_a, grad_b, grad_bias, None, None, None, None, None


# An operator, since the compiler does not trace the checks of `dequantize` in a backward pass.
define(
    "real_values(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    lambda data, scale, dtype: dequantize(data, scale, dtype).contiguous(),
    lambda data, scale, dtype: data.new_empty(data.shape, dtype=dtype),
)


def differentiable_gemm(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
    """A call of `fp8_gemm` in which a tensor needs a gradient. The arguments are those of `Call`."""
    a, b, scale_a, scale_b, bias, out, out_scale = tensors
    out_dtype, _, scaling, fast_accum, backend, _ = options
    if out is not None or out_scale is not None:
        refuse_gradients(Call._fields, tensors, "with out= or an FP8 output")
    if bias is not None and bias.dtype in FP8:
        refuse_gradients(("bias",), (bias,))
    if a.dtype in WIDE and b.dtype in WIDE:
        config = config_of_call(scaling or "rowwise", bool(fast_accum), backend)
        row = bias if bias is None or bias.dim() == 1 else bias[0]
        return linear(a, b.t(), row, config, out_dtype or a.dtype, save_weight=False)
    wide_a, wide_b = (x if x.dtype in WIDE else None for x in (a, b))
    return frozen_gemm(wide_a, wide_b, (a, b, scale_a, scale_b, bias), options)


def apply_function(function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
    if not any(isinstance(x, Tensor) and wants_gradient(x) for x in arguments[:3]):
        return function.forward(_Unrecorded(), *arguments)
    if in_func_transform():
        raise UnsupportedError(
            "an input needs a gradient under torch.func; use backward() or autograd.grad()"
        )
    return function.apply(*arguments)


class _Unrecorded:
    """The context of a call that needs no gradient."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Nothing will ask for them."""


def refuse_gradients(names: Any, tensors: Any, where: str = "for FP8 data or scales") -> None:
    for name, tensor in zip(names, tensors, strict=False):
        if isinstance(tensor, Tensor) and wants_gradient(tensor):
            raise UnsupportedError(
                f"{name} needs a gradient, but fp8_gemm computes none {where}; "
                f"call it under torch.no_grad() or pass {name}.detach()"
            )


def refuse_second_order() -> None:
    # `once_differentiable` would let a gradient penalty lose its terms in silence.
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise UnsupportedError(
            "the gradients of an FP8 GEMM cannot be differentiated: create_graph must be False"
        )
