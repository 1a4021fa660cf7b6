"""`quantizing_gemm`: `quantize` with all its options and `fp8_gemm`, at the host cost of one call."""

import functools
from dataclasses import replace
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8dispatch.arguments import PAIRED_B, Call, check_call
from fp8dispatch.device import probe
from fp8dispatch.gemm import fp8_gemm
from fp8dispatch.layout import Signature, from_signature, signature
from fp8dispatch.lowering import lower
from fp8dispatch.plan import PLANS_KEPT, Plan, build_plan, needs_dispatcher
from fp8dispatch.private import intercepted, raw_environ
from fp8dispatch.quantization import Quantized, check_options, quantize, read_preset
from fp8dispatch.settings import RAW_BACKEND, RAW_CHECK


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
    if not (is_compiling() or intercepted()):
        plan = _plan(
            (signature(x), signature(weight), signature(scale), signature(weight_scale), signature(bias)),
            (granularity, amax_limit, out_dtype, fast_accum, backend),
            torch.is_grad_enabled(),
            raw_environ.get(RAW_BACKEND),
            raw_environ.get(RAW_CHECK),
        )
        if plan is not None:
            return plan(x, weight, scale, weight_scale, bias, None, None)
    a, b = quantize(x, granularity, scale=scale, amax_limit=amax_limit), Quantized(weight, weight_scale).t()
    return fp8_gemm(a, b, bias=bias, out_dtype=out_dtype or x.dtype, fast_accum=fast_accum, backend=backend)


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan(
    signatures: tuple[Signature, ...], options: tuple[Any, ...], grad_enabled: bool, *environment: object
) -> Plan | None:
    """The plan, or None for a call that takes the two public steps."""
    if needs_dispatcher(signatures):
        return None
    granularity, amax_limit, out_dtype, fast_accum, backend = options
    x, weight, scale, weight_scale, bias = map(from_signature, signatures)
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
    if grad_enabled and any(spec.requires_grad for name, spec in call.tensors().items() if name != "a"):
        return None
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
