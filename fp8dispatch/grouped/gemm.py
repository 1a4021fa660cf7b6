"""`fp8_grouped_gemm`. A warm call is a look-up, an allocation and a launch."""

import torch
from torch import Tensor

from fp8dispatch.gemm import OperandLike, ScaleLike, unpair
from fp8dispatch.grouped.autograd import through_torch
from fp8dispatch.grouped.ops import direct_plan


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
    plan = direct_plan(tensors, options, "m")
    return through_torch(tensors, options) if plan is None else plan(*tensors)
