"""A grouped product whose three GEMMs follow a `LinearConfig`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from fp8dispatch.grid import SCALINGS
from fp8dispatch.grouped.gemm import fp8_grouped_gemm
from fp8dispatch.grouped.gradients import grad_weight
from fp8dispatch.grouped.quantization import quantize_groups, quantize_rows
from fp8dispatch.groups import group_of_each
from fp8dispatch.nn.config import RECIPES, GemmConfig, LinearConfig
from fp8dispatch.nn.gradients import refuse_second_order


class GroupedProduct:
    """``rows @ b[g] + bias[g]`` for unquantized `b` of ``[G, K, N]``."""

    def __init__(self, config: LinearConfig) -> None:
        self.config = config
        self.recipe = config.forward if _is_recipe(config) else None

    def __call__(self, rows: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
        if gemm := self.recipe:
            options: dict[str, Any] = {"fast_accum": gemm.fast_accum, "backend": gemm.backend}
            return fp8_grouped_gemm(rows, b, offsets=offsets, bias=bias, scaling=gemm.scaling, **options)
        output = _GemmByGemm.apply(rows, b, offsets, self.config)
        if bias is None:
            return output
        return output + pad(bias.to(output.dtype), (0, 0, 0, 1))[group_of_each(offsets, output.shape[0])]


def _is_recipe(config: LinearConfig) -> bool:
    """Whether the gradients of `fp8_grouped_gemm` are the ones that `config` asks for."""
    gemms = config.forward, config.grad_input, config.grad_weight
    if config.forward is None or config.forward.scaling not in RECIPES:
        return False
    recipe, backend = LinearConfig.from_recipe(config.forward.scaling), config.forward.backend
    wanted = recipe.forward, recipe.grad_input, recipe.grad_weight
    return all(
        x and y and replace(x, fast_accum=False) == replace(y, backend=backend)
        for x, y in zip(gemms, wanted, strict=True)
    )


def _multiply(a: Tensor, b: Tensor, offsets: Tensor, gemm: GemmConfig | None) -> Tensor:
    if gemm is None:
        past = torch.arange(a.shape[0], device=a.device) >= offsets[-1]  # rows that torch leaves unwritten
        return grouped_mm(a, b.to(a.dtype), offs=offsets).masked_fill_(past[:, None], 0)
    return fp8_grouped_gemm(
        quantize_rows(a, offsets, SCALINGS[gemm.scaling][0], gemm.a_dtype),
        quantize_groups(b, gemm.scaling, dtype=gemm.b_dtype),
        offsets=offsets,
        out_dtype=a.dtype,
        fast_accum=gemm.fast_accum,
        backend=gemm.backend,
    )


class _GemmByGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, b: Tensor, offsets: Tensor, config: LinearConfig) -> Tensor:
        ctx.save_for_backward(rows, b, offsets)
        ctx.config = config
        return _multiply(rows, b, offsets, config.forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (rows, b, offsets), grad, gemm = ctx.saved_tensors, grad.contiguous(), ctx.config.grad_weight
        of_rows = _multiply(grad, b.mT, offsets, ctx.config.grad_input) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            of_b = None
        elif gemm is None:
            of_b = grouped_mm(rows.t(), grad, offs=offsets).to(b.dtype)
        else:
            of_b = grad_weight(grad, rows, offsets, gemm.a_dtype, b.dtype, gemm.backend, b.stride(1) == 1)
        return of_rows, of_b, None, None
