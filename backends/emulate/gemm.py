"""The GEMM, tile by tile, so that the widened copies stay small whatever the problem's size."""

import functools
from typing import Any

import torch

from fp8dispatch.device import Device
from fp8dispatch.epilogue import finish
from fp8dispatch.grid import WHOLE, scale_in_place
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Operand

TILE = 2048  # along M, N and K; a multiple of every block size


def product_dtype(request: GemmRequest, device: Device) -> torch.dtype:
    """A GPU without FP8 can use its 16-bit tensor cores on unscaled data."""
    return torch.bfloat16 if device.widens and not request.k_block else torch.float32


def gemm(
    request: GemmRequest,
    dtype: torch.dtype,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: Any,
    scale_b: Any,
    bias: Any,
    out: torch.Tensor,
    out_scale: Any,
) -> None:
    left, right = _Side(request.a, a, scale_a), _Side(request.b, b, scale_b)
    out, bias = request.out.view(out), request.bias and request.bias.view(bias)
    if request.k_block and _fp32_matmul_is_shortened(out.device):
        dtype = torch.float64  # FP8 values survive TF32 and bf16, but scaled ones do not
    for rows in _tiles(request.m):
        for columns in _tiles(request.n):
            parts = (
                _multiply(left.widened(rows, depth, dtype), right.widened(columns, depth, dtype).t())
                for depth in _tiles(request.k)
            )
            product = functools.reduce(torch.Tensor.add_, parts)
            left.scale_product(product, rows)
            right.scale_product(product.t(), columns)
            tile_bias = None if bias is None else bias[:, columns]
            finish(product.float(), tile_bias, out[rows, columns], out_scale, request.accumulate)


def _multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Autocast leaves both of these forms of the operator alone."""
    if x.dtype == torch.bfloat16:
        return torch.mm(x, y, out_dtype=torch.float32)
    return torch.mm(x, y, out=x.new_empty(x.shape[0], y.shape[1]))


class _Side:
    """An operand. Scales with blocks along K are applied to it, and the others to the product."""

    def __init__(self, operand: Operand, data: torch.Tensor, scale: Any) -> None:
        self.data, self.block = operand.data.view(data), operand.block
        if operand.scale is None:
            self.scale = torch.full((1, 1), scale, dtype=torch.float32, device=data.device)
        else:
            self.scale = operand.scale.view(scale)

    def widened(self, rows: slice, depth: slice, dtype: torch.dtype) -> torch.Tensor:
        values = self.data[rows, depth].to(dtype)
        if self.block[1] != WHOLE:
            grid = self.scale[_blocks(rows, self.block[0]), _blocks(depth, self.block[1])]
            scale_in_place(values, grid, self.block)
        return values

    def scale_product(self, product: torch.Tensor, rows: slice) -> None:
        if self.block[1] == WHOLE:
            scale_in_place(product, self.scale[_blocks(rows, self.block[0])], self.block)


def _tiles(size: int) -> list[slice]:
    return [slice(start, min(start + TILE, size)) for start in range(0, size, TILE)]


def _blocks(elements: slice, block: int) -> slice:
    return slice(None) if block == WHOLE else slice(elements.start // block, ceil_div(elements.stop, block))


def _fp32_matmul_is_shortened(device: torch.device) -> bool:
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")
