"""`fp8_gemm`. A warm call is a look-up, an allocation and a launch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fp8dispatch.arguments import PAIRED_A, PAIRED_B, check_arguments, raise_if_malformed
from fp8dispatch.ops import gemm_through_torch
from fp8dispatch.plan import cached_plan
from fp8dispatch.quantization import Quantized
from fp8dispatch.recognition import find_plan

OperandLike = Tensor | Quantized | tuple[Tensor, Tensor | float]
ScaleLike = Tensor | float | None
BOTH_PAIRED = PAIRED_A + PAIRED_B


def fp8_gemm(
    a: OperandLike,
    b: OperandLike,
    scale_a: ScaleLike = None,
    scale_b: ScaleLike = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: ScaleLike = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    scaling: str | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Compute ``(a * scale_a) @ (b * scale_b) + bias`` on the fastest backend that is right for it.

    Args:
        a: ``[..., K]``: FP8 data, the pair that `quantize` returns, or a bf16, fp16 or fp32 tensor,
            which is quantized on the way in.
        b: ``[K, N]``, likewise. A linear layer's weight is passed as ``w.t()``.
        scale_a: For FP8 data, a float or a grid laid over `a`, such as ``[..., 1]`` for one scale
            a row or ``[..., ceil(K/128)]`` for blocks along K.
        scale_b: Likewise, such as ``[1, N]`` or ``[ceil(K/128), ceil(N/128)]``.
        bias: ``[N]``, in any float dtype.
        out_dtype: Defaults to `out`'s dtype, else to an unquantized `a`'s, else to bf16.
        out_scale: For an FP8 output, which stores ``result / out_scale``, saturated.
        out: Where to write the result. It may be strided.
        accumulate: Add the result to `out`.
        scaling: How an unquantized operand is quantized: "tensorwise", "rowwise", "blockwise" or
            "groupwise". It defaults to blockwise where the other scale has blocks along K, else rowwise.
        fast_accum: Permit the tensor cores' short accumulator, which loses accuracy as K grows.
        backend: A backend's name, or "auto". It overrides ``FP8DISPATCH_BACKEND``.

    Raises:
        ValueError, TypeError: The call is malformed.
        UnsupportedError: The forced backend cannot serve it.
    """
    paired = 0
    if type(b) is Quantized and scale_b is None:  # the usual forms, without a call
        scale_b, b, paired = b.scale, b.data, PAIRED_B
        if type(a) is Quantized and scale_a is None:
            scale_a, a, paired = a.scale, a.data, BOTH_PAIRED
    if paired != BOTH_PAIRED and (isinstance(a, tuple) or isinstance(b, tuple)):
        a, b, scale_a, scale_b, also_paired = unpair(a, b, scale_a, scale_b)
        paired += also_paired
    arguments = a, b, scale_a, scale_b, bias, out, out_scale
    options = out_dtype, accumulate, scaling, fast_accum, backend, paired
    if is_dynamo_compiling():
        return gemm_through_torch(arguments, options)
    try:
        plan = find_plan(cached_plan, arguments, options)
    except (TypeError, RuntimeError):
        raise_if_malformed(check_arguments, arguments, options)
        raise
    if plan is None:
        return gemm_through_torch(arguments, options)
    return plan(a, b, scale_a, scale_b, bias, out, out_scale)


def unpair(a: Any, b: Any, scale_a: Any, scale_b: Any) -> tuple[Any, Any, Any, Any, int]:
    """Take apart operands that came as (data, scale), and note those that `quantize` made."""
    paired = PAIRED_A * isinstance(a, Quantized) + PAIRED_B * isinstance(b, Quantized)
    if isinstance(a, tuple):
        if len(a) != 2 or scale_a is not None:
            raise ValueError("a pair passed as a must be (data, scale), and takes no further scale_a")
        a, scale_a = a
    if isinstance(b, tuple):
        if len(b) != 2 or scale_b is not None:
            raise ValueError("a pair passed as b must be (data, scale), and takes no further scale_b")
        b, scale_b = b
    return a, b, scale_a, scale_b, paired
