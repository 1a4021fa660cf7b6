"""Quantizing group by group, so that no scale is shared by two groups."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8dispatch.arguments import tensor_argument
from fp8dispatch.formats import WIDE
from fp8dispatch.grid import SCALINGS, WHOLE, Block, check_scaling
from fp8dispatch.groups import group_of_each
from fp8dispatch.layout import ALIGNED, ceil_div, describe
from fp8dispatch.quantization import Quantized, dequantize, granularity_of, quantize


def quantize_groups(b: Tensor, scaling: str = "rowwise", *, dtype: torch.dtype | None = None) -> Quantized:
    """Quantize each matrix of `b` alone, into the pair that `fp8_grouped_gemm` takes as `b`.

    Args:
        b: ``[G, K, N]`` in bf16, fp16 or fp32. Weights of ``[G, N, K]`` are passed as ``w.mT``.
        scaling: "tensorwise", "rowwise", "blockwise" or "groupwise".
        dtype: An FP8 format. It defaults to the device's own e4m3.

    Returns:
        Data of ``[G, K, N]``, contiguous along K with a pitch that needs no copy, and scales of
        ``[G, blocks along K, blocks along N]``.
    """
    tensor_argument("b", describe(b), WIDE)
    if b.dim() != 3:
        raise ValueError(f"b must be [G, K, N], not {list(b.shape)}")
    check_scaling(scaling)
    data, scale = quantize_matrices(b.detach().mT, SCALINGS[scaling][1], dtype)
    return Quantized(data.mT, scale.mT)


def quantize_matrices(x: Tensor, block: Block, dtype: torch.dtype | None) -> Quantized:
    """Each matrix of [G, rows, columns], in one call of the quantizer on all their rows."""
    count, rows, columns = x.shape
    # Zeros change no maximum. Rows of them keep a block from reaching into the next group, and columns
    # spare every GEMM a copy.
    padding = 0, -columns % ALIGNED, 0, -rows % max(block[0], 1)
    x = pad(x, padding) if any(padding) else x
    if block[0] == WHOLE:
        scale = _scale_of(_row_maxima(x.flatten(1)), dtype)[:, None, None]
        data = quantize(x, "row", dtype=dtype, scale=scale.expand(count, rows, 1)).data
    else:
        data, scale = quantize(x, granularity_of(block), dtype=dtype)
        scale = scale.view(count, ceil_div(rows, block[0]), scale.shape[-1])
    return Quantized(data[:, :rows, :columns] if any(padding) else data, scale)


def quantize_rows(a: Tensor, offsets: Tensor, block: Block, dtype: torch.dtype | None = None) -> Quantized:
    """`a` of [M, K], where a scale for the whole tensor is one for each group of rows."""
    if block[0] != WHOLE:
        return quantize(a, granularity_of(block), dtype=dtype)
    group, maxima = group_of_each(offsets, a.shape[0]), _row_maxima(a.detach())
    maxima = maxima.new_zeros(offsets.shape[0] + 1).scatter_reduce(0, group, maxima, "amax")
    return quantize(a, "row", dtype=dtype, scale=_scale_of(maxima, dtype)[group, None])


def dequantize_rows(a: Tensor, scale: Tensor, offsets: Tensor, per_group: bool) -> Tensor:
    """`a` in fp32, from a grid over it or from one scale for each group."""
    if per_group:
        scale = pad(scale.flatten().float(), (0, 1))[group_of_each(offsets, a.shape[0])]
    return dequantize(a, scale[:, None] if scale.dim() == 1 else scale, torch.float32)


def _row_maxima(x: Tensor) -> Tensor:
    if x.shape[1] == 0:
        return x.new_zeros(x.shape[0], dtype=torch.float32)
    return torch.linalg.vector_norm(x, torch.inf, dim=1).float()


def _scale_of(maxima: Tensor, dtype: torch.dtype | None) -> Tensor:
    return quantize(maxima[:, None], "row", dtype=dtype).scale[:, 0]
