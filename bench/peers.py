"""Other libraries' FP8 GEMMs. Each is imported on first use, and gets its scales as it likes them."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.entry import Contender, Kernel, Refused, Variants
from bench.operands import Operands
from fp8dispatch.layout import round_up

Pair = tuple[Tensor, Any]
Relayout = Callable[[Tensor], Any]


@functools.cache
def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a native library fails to load with errors of its own
        return f"{name} cannot be imported: {type(error).__name__}: {error}"


def library(name: str) -> Any:
    module = _imported(name)
    if isinstance(module, str):
        raise Refused(module)
    return module


def column_major(scale: Tensor, pitch_multiple: int = 1) -> Tensor:
    rows, columns = scale.shape
    if scale.stride() == (1, round_up(rows, pitch_multiple)):
        return scale
    return scale.new_zeros(columns, round_up(rows, pitch_multiple)).t()[:rows].copy_(scale)


def _quantizer(scaling: str) -> Callable[[Tensor], Pair]:
    """Every peer quantizes with MSLK's Triton kernels, since neither torch nor DeepGEMM has a fused one."""
    kernels = library("mslk.quantize.triton.fp8_quantize")

    def blocks(x: Tensor) -> Pair:
        data, scale = kernels.triton_quantize_fp8_group(x, 128, k_major=False)
        return data, scale.t()

    if scaling == "blockwise":
        return blocks
    return kernels.triton_quantize_fp8_row if scaling == "rowwise" else kernels.triton_quantize_fp8_tensor


def _kernel(
    operands: Operands, gemm: Callable[[Pair, Pair], Tensor], scale_a: Relayout, scale_w: Relayout
) -> Kernel:
    """A peer's kernel from its GEMM and its two scale layouts."""
    weights = [(w.data, scale_w(w.scale)) for w in operands.weights]
    if operands.case.form != "from bf16":
        return Kernel(gemm, (operands.a.data, scale_a(operands.a.scale)), weights, operands)
    quantize = _quantizer(operands.case.scaling)

    def run(x: Tensor, w: Pair) -> Tensor:
        data, scale = quantize(x)
        return gemm((data, scale_a(scale)), w)

    return Kernel(run, operands.wide, weights, operands, requantized=True)


def _torch_kernel(operands: Operands) -> Kernel:
    case, out, fast = operands.case, operands.out, operands.case.fast
    blocks = operands.a.scale.shape[-1]
    one_row, square = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128

    def scaled(a: Pair, w: Pair) -> Tensor:
        return torch._scaled_mm(a[0], w[0], a[1], w[1], out_dtype=torch.bfloat16, use_fast_accum=fast)

    def padded(a: Pair, w: Pair) -> Tensor:
        return functional.scaled_mm(a[0], w[0], a[1], one_row, w[1], square)

    def accumulated(a: Pair, w: Pair) -> Tensor:
        assert out is not None
        return out.add_(
            functional.scaled_mm(a[0], w[0], a[1], one_row, w[1], one_row, output_dtype=out.dtype)
        )

    if case.scaling == "groupwise":
        kernel = _kernel(operands, accumulated, column_major, column_major)
    elif case.scaling == "blockwise":
        # `_scaled_mm` is silently wrong unless the blocks along K come in fours.
        kernel = _kernel(
            operands,
            padded if blocks % 4 else scaled,
            column_major,
            lambda scale: functional.pad(scale, (0, -blocks % 4)).t(),
        )
    else:
        shape_a, shape_w = ((-1, 1), (1, -1)) if case.scaling == "rowwise" else ((), ())
        kernel = _kernel(operands, scaled, lambda x: x.view(shape_a), lambda x: x.view(shape_w))
    return replace(kernel, weights=[(data.t(), scale) for data, scale in kernel.weights])


def _torch(operands: Operands) -> Variants:
    yield "", lambda: _torch_kernel(operands)


def _mslk(operands: Operands) -> Variants:
    case, fast = operands.case, operands.case.fast
    if case.scaling == "groupwise":
        return
    library("mslk")
    ops = torch.ops.mslk

    def variant(gemm: Callable[..., Tensor], scale_a: Relayout, scale_w: Relayout) -> Callable[[], Kernel]:
        return lambda: _kernel(operands, lambda a, w: gemm(a[0], w[0], a[1], w[1]), scale_a, scale_w)

    if case.scaling == "rowwise":
        rowwise = functools.partial(ops.f8f8bf16_rowwise, use_fast_accum=fast)
        yield "", variant(rowwise, torch.flatten, torch.flatten)
    elif case.scaling == "blockwise":
        if case.m > 16 and case.m % 4:
            raise Refused("above 16 rows its kernel faults unless M is a multiple of 4")
        yield "", variant(ops.f8f8bf16_groupwise, _transposed, _transposed)
    elif case.form == "from bf16":
        yield "", variant(lambda a, w, x, y: ops.f8f8bf16(a, w, x * y, fast), torch.flatten, torch.flatten)
    else:
        # Both take the product of the scales. `f8f8bf16_tensorwise` ignores its flag in MSLK 1.1, so the
        # same-sign check puts it out of the promoted cases.
        product = (operands.a.scale * operands.weights[0].scale).flatten()
        number = product.item()
        yield "f8f8bf16", variant(lambda a, w, *_: ops.f8f8bf16(a, w, product, fast), _unused, _unused)
        yield (
            "tensorwise",
            variant(lambda a, w, *_: ops.f8f8bf16_tensorwise(a, w, number, fast), _unused, _unused),
        )


def _transposed(scale: Tensor) -> Tensor:
    return scale.t().contiguous()


def _unused(scale: Tensor) -> None:
    return None


def _deepgemm(operands: Operands) -> Variants:
    case, out = operands.case, operands.out
    if case.scaling not in ("blockwise", "groupwise"):
        return
    deep_gemm = library("deep_gemm")
    recipe = (1, 1, 128) if case.scaling == "groupwise" else None
    for_tma = functools.partial(column_major, pitch_multiple=4)

    def gemm(overlapped: bool, a: Pair, w: Pair) -> Tensor:
        result = a[0].new_empty(case.m, case.n, dtype=torch.bfloat16) if out is None else out
        deep_gemm.set_pdl(overlapped)
        deep_gemm.fp8_gemm_nt(a, w, result, c=out, recipe=recipe, compiled_dims="nk")
        return result

    # Scales made inside the timing are left to its own transposing kernel.
    scale_a = torch.Tensor.detach if case.form == "from bf16" else for_tma
    scale_w = for_tma if recipe else torch.Tensor.contiguous
    for name, overlapped in ("pdl", True), ("serial", False):
        yield (
            name,
            functools.partial(_kernel, operands, functools.partial(gemm, overlapped), scale_a, scale_w),
        )


PEERS = {
    "scaled_mm": Contender("peer", _torch),
    "scaled_mm-again": Contender("yardstick", _torch),  # the same kernel, to show the noise
    "mslk": Contender("peer", _mslk),
    "deepgemm": Contender("peer", _deepgemm, compiles=True),
}
