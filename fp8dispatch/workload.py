"""The requests that a linear layer makes for a given number of rows, worked out without running it."""

from collections.abc import Iterator
from dataclasses import replace
from types import NoneType
from typing import NamedTuple

import torch

from fp8dispatch.arguments import PAIRED_A, PAIRED_B, Call, check_call
from fp8dispatch.both_layouts import Cast
from fp8dispatch.conversion import Preset, QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.grid import SCALINGS, WHOLE, grid_shape
from fp8dispatch.layout import Layout, Spec
from fp8dispatch.lowering import lower
from fp8dispatch.nn.config import GemmConfig, LinearConfig, casts, shares_weight
from fp8dispatch.samples import Request
from fp8dispatch.settings import forced_backend

STATIC = Preset(Layout(torch.float32, (1, 1), (0, 0), alignment=4))

Side = tuple[Layout, Layout]  # FP8 data with K as its second axis, and its scales


class Work(NamedTuple):
    """One request."""

    request: Request
    forced: str | None = None  # its backend
    quantize: QuantizeRequest | None = None  # of a GEMM's `a`, which the GEMM may take over
    beside: QuantizeRequest | None = None  # a quantizer that may share this one's launches


class Frozen(NamedTuple):
    """An FP8 weight, and how it is called."""

    weight: Layout
    scale: Layout
    config: GemmConfig
    a_dtype: torch.dtype
    out_dtype: torch.dtype
    bias: torch.dtype | None
    static: bool = False
    amax_limit: float | None = None

    def work(self, m: int, device: Device) -> Iterator[Work]:
        block = (WHOLE, WHOLE) if self.static else SCALINGS[self.config.scaling][0]
        x = Layout.packed(self.a_dtype, m, self.weight.shape[1])
        a = x, Layout.packed(torch.float32, *grid_shape(x.shape, block))
        request = None
        if self.a_dtype not in FP8:
            request = QuantizeRequest.for_gemm(x.tidy(), block, device.e4m3)
            preset = STATIC if self.static else None
            request = replace(request, preset=preset, amax_limit=self.amax_limit)
            yield Work(request)
            a = request.data, request.scale
        gemm = _gemm(a, (self.weight, self.scale), self.config, self.out_dtype, self.bias, device)
        yield gemm._replace(quantize=request)


class Trained(NamedTuple):
    """A `Float8Linear`, in forward and backward."""

    weight: Layout
    config: LinearConfig
    a_dtype: torch.dtype
    out_dtype: torch.dtype
    bias: torch.dtype | None

    def work(self, m: int, device: Device) -> Iterator[Work]:
        config, weight = self.config, self.weight
        n, k = weight.shape
        x, grad = Layout.packed(self.a_dtype, m, k), Layout.packed(self.out_dtype, m, n)

        def cast(source: Layout, how: Cast | None) -> QuantizeRequest | None:
            return how and QuantizeRequest.for_gemm(source, how.block, how.dtype or device.e4m3)

        def product(
            a: Layout, b: Layout, gemm: GemmConfig | None
        ) -> tuple[QuantizeRequest | None, QuantizeRequest | None]:
            return cast(a, casts(gemm)[0]), cast(b, casts(gemm)[1])

        x, grad = x.tidy(), grad.tidy()
        x8, w8 = product(x, weight, config.forward)
        grad8, w8_t = product(grad, weight.t(), config.grad_input)
        grad8_t, x8_t = product(grad.t(), x.t(), config.grad_weight)
        if w8_t and w8_t.block == (WHOLE, WHOLE) and shares_weight(config) and not config.save_weight:
            w8_t = replace(w8_t, preset=STATIC)  # backward reuses the scale of forward
        in_forward, in_backward = (w8_t, None) if config.save_weight else (None, w8_t)
        for tokens, of_weight in ((x8, x8_t), (w8, in_forward)), ((grad8, grad8_t), (None, in_backward)):
            first, second = (replace(a, transposed=b) if a else b for a, b in (tokens, of_weight))
            if first:
                yield Work(first, beside=second)
            if second:
                yield Work(second)
        for a, b, gemm, dtype, bias in (
            (x8, w8, config.forward, self.out_dtype, self.bias),
            (grad8, w8_t, config.grad_input, self.a_dtype, None),
            (grad8_t, x8_t, config.grad_weight, weight.dtype, None),
        ):
            if a and b and gemm:
                yield _gemm((a.data, a.scale), (b.data, b.scale), gemm, dtype, bias, device)


def _gemm(
    a: Side, b: Side, config: GemmConfig, out_dtype: torch.dtype, bias: torch.dtype | None, device: Device
) -> Work:
    def spec(layout: Layout) -> Spec:
        return Spec(layout.dtype, layout.shape, layout.strides, torch.device("meta"), 0, False)

    row = NoneType if bias is None else spec(Layout.packed(bias, 1, b[0].shape[0]))
    tensors = spec(a[0]), spec(b[0].t()), spec(a[1]), spec(b[1].t()), row, NoneType, NoneType
    call = Call(*tensors, out_dtype, False, None, config.fast_accum, config.backend, PAIRED_A | PAIRED_B)
    return Work(lower(call, check_call(call), device).gemm, forced_backend(config.backend))
