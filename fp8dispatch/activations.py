"""`quantizing_gemm`: `quantize` with all its options and `fp8_gemm`, at the host cost of one call."""

import functools
from dataclasses import replace
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fp8dispatch.arguments import PAIRED_B, Call, check_call
from fp8dispatch.device import probe
from fp8dispatch.gemm import fp8_gemm
from fp8dispatch.layout import Signature, from_signature
from fp8dispatch.lowering import lower
from fp8dispatch.ops import define, run_plan, storage_signature, wants_gradient
from fp8dispatch.plan import PLANS_KEPT, Plan, build_plan, needs_dispatcher
from fp8dispatch.quantization import Quantized, check_options, quantize, read_preset
from fp8dispatch.recognition import find_plan


def quantizing_gemm(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    granularity: str | tuple[int, int],
    scale: Tensor | None = None,
    amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> Tensor:
    """``fp8_gemm(quantize(x, granularity, ...), Quantized(weight, weight_scale).t(), ...)``, bit for bit.

    It makes no views, so the weight is passed as it is stored. The result has no gradient for `x`.

    Args:
        x: ``[..., K]`` in bf16, fp16 or fp32.
        weight: ``[N, K]`` in FP8.
        weight_scale: Its grid: one element, ``[N, 1]`` or ``[ceil(N/128), ceil(K/128)]``, for instance.
        bias: ``[N]`` or None.
        granularity: "tensor", "row" or a block such as (1, 128).
        scale: A static scale for `x`, of one element.
        amax_limit: Caps the maximum from which a dynamic scale is formed.
        out_dtype: Defaults to `x`'s dtype.
        fast_accum: As in `fp8_gemm`.
        backend: As in `fp8_gemm`.
    """
    options = amax_limit, out_dtype, fast_accum, backend
    if not is_dynamo_compiling():
        arguments = x, weight, scale, weight_scale, bias, None, None
        if (plan := find_plan(_plan, arguments, (granularity, options))) is not None:
            return plan(x, weight, scale, weight_scale, bias, None, None)
    if not is_compiling() or any(wants_gradient(y) for y in (weight, weight_scale, bias) if y is not None):
        return _in_two_steps(x, weight, weight_scale, bias, granularity, scale, *options)
    name, block = (granularity, None) if isinstance(granularity, str) else (None, granularity)
    tensors = (y if y is None else y.detach() for y in (x, weight, weight_scale, bias, scale))
    return torch.ops.fp8dispatch.quantizing_gemm(*tensors, name, block, *options)


def _in_two_steps(*arguments: Any) -> Tensor:
    x, weight, weight_scale, bias, granularity, scale, amax_limit, out_dtype, fast_accum, backend = arguments
    a, b = quantize(x, granularity, scale=scale, amax_limit=amax_limit), Quantized(weight, weight_scale).t()
    return fp8_gemm(a, b, bias=bias, out_dtype=out_dtype or x.dtype, fast_accum=fast_accum, backend=backend)


def _run(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Any,
    scale: Any,
    name: Any,
    block: Any,
    *options: Any,
) -> Tensor:
    arguments, granularity = (x, weight, scale, weight_scale, bias, None, None), name or tuple(block)
    if (plan := find_plan(_plan, arguments, (granularity, options), storage_signature)) is None:
        return _in_two_steps(x, weight, weight_scale, bias, granularity, scale, *options)
    return run_plan(plan, arguments)


def _fake(*arguments: Any) -> Tensor:
    scale, name, block = arguments[4:7]
    return _in_two_steps(*arguments[:4], name or tuple(block), scale, *arguments[7:])


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan(
    signatures: tuple[Signature, ...], options: tuple[Any, ...], grad_enabled: bool, environment: object
) -> Plan | None:
    """The plan, or None for a call that takes the two public steps."""
    # Of the arguments of a launch, x and its scale get no gradient.
    if needs_dispatcher(signatures) or needs_dispatcher((signatures[1], *signatures[3:]), grad_enabled):
        return None
    granularity, (amax_limit, out_dtype, fast_accum, backend) = options
    x, weight, scale, weight_scale, bias = map(from_signature, signatures[:5])
    b, scale_b = _transposed(weight), _transposed(weight_scale)
    call = Call(
        x,
        b,
        NoneType,
        scale_b,
        bias,
        NoneType,
        NoneType,
        out_dtype,
        False,
        None,
        fast_accum,
        backend,
        PAIRED_B,
    )
    block, amax_limit = check_options(x, granularity, None, scale, amax_limit)
    checked = check_call(call)._replace(block_a=block)
    device = probe(checked.a.device)
    lowered = lower(call, checked, device)
    assert lowered.quantize_a is not None
    preset, convert = read_preset(scale, lowered.quantize_a.scale, checked.a.device)
    if convert or block[1] == 1:
        return None
    quantize_a = replace(lowered.quantize_a, preset=preset, amax_limit=amax_limit)
    return build_plan(call, checked, replace(lowered, quantize_a=quantize_a), device)


def _transposed(value: Any) -> Any:
    if isinstance(value, type):
        return value
    return value._replace(shape=tuple(value.shape)[::-1], strides=value.strides[::-1])


define(
    "quantizing_gemm(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? scale, str? name, "
    "int[]? block, float? amax_limit, ScalarType? out_dtype, bool fast_accum, str? backend) -> Tensor",
    _run,
    _fake,
)
