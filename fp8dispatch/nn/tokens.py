"""The weight gradient's operands, whose last axis is the tokens.

That axis is padded and divided into blocks. The compiler would guard on whether the padding is empty and
the blocks are one, and so recompile for many counts of tokens. It is shown their flat storage instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8dispatch.both_layouts import Cast, quantize_both
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import probe
from fp8dispatch.gemm import fp8_gemm
from fp8dispatch.layout import Layout, span
from fp8dispatch.nn.config import GemmConfig, casts
from fp8dispatch.ops import define
from fp8dispatch.quantization import Quantized


def quantize_tokens(x: Tensor, plain: Cast | None, transposed: Cast | None) -> tuple[Any, Any]:
    """`quantize_both` of ``[tokens, features]``. The second result is only for `weight_gradient`."""
    if transposed is None or not is_compiling():
        return quantize_both(x, plain, transposed)
    parts = torch.ops.fp8dispatch.quantize_tokens(x.detach(), *(plain or (None, None)), *transposed)
    return plain and Quantized(parts[0], parts[1]), Quantized(parts[-2], parts[-1])


def weight_gradient(
    grad_t: Sequence[Tensor],
    x_t: Sequence[Tensor],
    shape: tuple[int, int, int],
    gemm: GemmConfig,
    dtype: torch.dtype,
) -> Tensor:
    """``grad.T @ x`` for a layer whose forward GEMM has the `shape` (M, N, K)."""
    a, b = casts(gemm)
    assert a is not None and b is not None
    run = torch.ops.fp8dispatch.weight_gradient if is_compiling() else _multiply
    return run(*grad_t, *x_t, shape, a.block, b.block, dtype, gemm.fast_accum, gemm.backend)


def _layouts(rows: int, columns: int, block: Sequence[int], dtype: torch.dtype) -> tuple[Layout, Layout]:
    request = QuantizeRequest.for_gemm(Layout(dtype, (rows, columns), (0, 0)), (block[0], block[1]), dtype)
    return request.data, request.scale


def _quantize(x: Tensor, block: Any, dtype: Any, block_t: Any, dtype_t: Any) -> list[Tensor]:
    plain, transposed = quantize_both(x, block and Cast(tuple(block), dtype), Cast(tuple(block_t), dtype_t))
    flat = (part.as_strided((span(part.shape, part.stride()),), (1,)) for part in transposed or ())
    return [*(plain or ()), *flat]


def _fake_quantize(x: Tensor, block: Any, dtype: Any, block_t: Any, dtype_t: Any) -> list[Tensor]:
    plain = (
        torch.ops.fp8dispatch.quantize_both(x, None, block, dtype, None, None, False, False) if block else []
    )
    parts = _layouts(x.shape[1], x.shape[0], block_t, dtype_t or probe(x.device).e4m3)
    return [*plain, *(x.new_empty(span(part.shape, part.strides), dtype=part.dtype) for part in parts)]


def _matrix(data: Tensor, scale: Tensor, rows: int, tokens: int, block: Sequence[int]) -> Quantized:
    if data.dim() == 2:
        return Quantized(data, scale)
    data_layout, scale_layout = _layouts(rows, tokens, block, data.dtype)
    return Quantized(data_layout.view(data), scale_layout.view(scale))


def _multiply(grad: Tensor, grad_scale: Tensor, x: Tensor, x_scale: Tensor, *options: Any) -> Tensor:
    (m, n, k), grad_block, x_block, dtype, fast_accum, backend = options
    a, b = _matrix(grad, grad_scale, n, m, grad_block), _matrix(x, x_scale, k, m, x_block)
    return fp8_gemm(a, b.t(), out_dtype=dtype, fast_accum=fast_accum, backend=backend)


define(
    "quantize_tokens(Tensor x, int[]? block, ScalarType? dtype, int[] block_t, ScalarType? dtype_t) "
    "-> Tensor[]",
    _quantize,
    _fake_quantize,
)
define(
    "weight_gradient(Tensor grad, Tensor grad_scale, Tensor x, Tensor x_scale, SymInt[] shape, "
    "int[] grad_block, int[] x_block, ScalarType dtype, bool fast_accum, str? backend) -> Tensor",
    _multiply,
    lambda grad, _, x, __, shape, *options: grad.new_empty(shape[1:], dtype=options[2]),
)
