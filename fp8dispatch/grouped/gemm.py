"""`fp8_grouped_gemm`. A warm call is a look-up, an allocation and a launch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8dispatch.arguments import PAIRED_A, PAIRED_B
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import WIDE
from fp8dispatch.gemm import OperandLike, ScaleLike, unpair
from fp8dispatch.grouped.ops import call_operator, check_tensors
from fp8dispatch.grouped.plan import cached_plan
from fp8dispatch.grouped.quantization import quantize_matrices, quantize_rows
from fp8dispatch.layout import signature
from fp8dispatch.private import intercepted, raw_environ
from fp8dispatch.settings import RAW_BACKEND, RAW_CHECK


def fp8_grouped_gemm(
    a: OperandLike,
    b: OperandLike,
    scale_a: ScaleLike = None,
    scale_b: ScaleLike = None,
    offsets: Tensor | None = None,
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
    """Multiply each group of rows of `a` by its own matrix of `b`, as the experts of a layer do.

    The offsets are never read on the host, so they may change between replays of a CUDA graph. Rows past
    the last offset are zero. The arguments that are not listed here are those of `fp8_gemm`.

    Args:
        a: ``[M, K]``, with the rows of each group together: FP8 data, the pair that `quantize` returns,
            or a bf16, fp16 or fp32 tensor, which is quantized on the way in and gets a gradient.
        b: ``[G, K, N]``, likewise, or the pair that `quantize_groups` returns. Weights of ``[G, N, K]``
            are passed as ``w.mT``.
        scale_a: A grid over all of `a`, as in `fp8_gemm`, or ``[G, 1, 1]`` for one scale a group.
        scale_b: ``[G]``, ``[G, N]``, or a grid for each group, such as ``[G, ceil(K/128), ceil(N/128)]``.
        offsets: int32 ``[G]`` on the device: the row at which each group ends. One that is below an
            earlier one gives an empty group, and one past M counts as M.
        bias: ``[G, N]``.
    """
    paired = 0
    if isinstance(a, tuple) or isinstance(b, tuple):
        a, b, scale_a, scale_b, paired = unpair(a, b, scale_a, scale_b)
    tensors = a, b, scale_a, scale_b, bias, out, out_scale, offsets
    options = out_dtype, accumulate, scaling, fast_accum, backend, paired
    if not (is_compiling() or intercepted()):
        try:
            plan = cached_plan(
                tuple(map(signature, tensors)),
                options,
                "m",
                torch.is_grad_enabled(),
                raw_environ.get(RAW_BACKEND),
                raw_environ.get(RAW_CHECK),
            )
        except (TypeError, RuntimeError):
            check_tensors(tensors, options)  # names an unhashable option or a sparse tensor
            raise
        if plan is not None:
            return plan(*tensors)
    return _through_torch(tensors, options)


def _through_torch(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
    checked = check_tensors(tensors, options).checked
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        raise UnsupportedError("fp8_grouped_gemm computes no gradient; call it under torch.no_grad()")
    a, b, scale_a, scale_b, *rest = tensors
    paired = options[-1]
    if a.dtype in WIDE:
        (a, scale_a), paired = quantize_rows(a, rest[-1], checked.block_a), paired | PAIRED_A
    if b.dtype in WIDE:
        data, scale = quantize_matrices(b.mT, checked.block_b, None)
        b, scale_b, paired = data.mT, scale.mT, paired | PAIRED_B
    return call_operator((a, b, scale_a, scale_b, *rest), (checked.out_dtype, *options[1:-1], paired))
