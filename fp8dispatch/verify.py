"""``FP8DISPATCH_CHECK``: compares each result with the reference backend's."""

from dataclasses import replace
from typing import Any

import torch

from fp8dispatch import registry
from fp8dispatch.device import Device
from fp8dispatch.errors import MismatchError
from fp8dispatch.formats import FP8
from fp8dispatch.layout import Layout, ceil_div
from fp8dispatch.request import GemmRequest, Launch, Operand

# The tensor cores' short accumulator keeps the 14 leading bits of its largest term. Each of 128 products
# can so lose 2^-13 of that term, and all of them this share of |a| @ |b|, before they are promoted.
LOSS_PER_128 = 2.0**-6
LOSS_IN_FP32 = 2.0**-13  # where there are no tensor cores
FP32_SLACK = 2.0**-21


def verified(launch: Launch, route: registry.Route, request: GemmRequest, device: Device) -> Launch:
    """`launch`, followed by a comparison that raises MismatchError. Captured calls are not compared."""
    reference = registry.reference_backend()
    if 0 in (request.m, request.n, request.k):
        return launch
    sums = replace(request, out=Layout.packed(torch.float32, request.m, request.n), out_scale=None)
    sizes = GemmRequest(_dense(request.a), _dense(request.b), sums.out)
    (_, run_sums), (_, run_sizes) = (registry.build(job, device, reference) for job in (sums, sizes))
    share = LOSS_PER_128 * (ceil_div(request.k, 128) if request.fast_accum and not request.k_block else 1)
    share = share if device.is_gpu else LOSS_IN_FP32

    def checking(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any) -> None:
        if out.is_cuda and torch.cuda.is_current_stream_capturing():
            return launch(a, b, scale_a, scale_b, bias, out, out_scale)
        result = request.out.view(out)
        expected, bound = (result.new_empty(result.shape, dtype=torch.float32) for _ in range(2))
        if request.accumulate:
            expected.copy_(result)
        run_sums(a, b, scale_a, scale_b, bias, expected, None)
        (a_size, a_scale), (b_size, b_scale) = (
            _absolute(request.a, a, scale_a),
            _absolute(request.b, b, scale_b),
        )
        run_sizes(a_size, b_size, a_scale, b_scale, None, bound, None)
        bound *= min(share, 1.0)
        if request.bias is not None:
            bound += FP32_SLACK * request.bias.view(bias).float().abs()
        launch(a, b, scale_a, scale_b, bias, out, out_scale)
        wrong = _mismatches(result, expected, bound, out_scale)
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise MismatchError(
                f"backend {route.backend!r} ({route.offer.kernel}) differs from {reference!r} in "
                f"{int(wrong.sum())} of {wrong.numel()} elements of a {request.scaling} GEMM with "
                f"(M, N, K) = {request.m, request.n, request.k} on {device}. At [{row}, {column}] it stored "
                f"{result[row, column].item()}, where the result is {expected[row, column].item()}"
            )

    return checking


def _dense(side: Operand) -> Operand:
    scale = side.scale and Layout.packed(torch.float32, *side.scale.shape)
    return Operand(Layout.packed(side.data.dtype, *side.data.shape), scale, side.block)


def _absolute(side: Operand, data: torch.Tensor, scale: Any) -> tuple[torch.Tensor, Any]:
    magnitudes = (side.data.view(data).view(torch.uint8) & 0x7F).contiguous().view(side.data.dtype)
    return magnitudes, abs(scale) if side.scale is None else side.scale.view(scale).float().abs().contiguous()


def _mismatches(
    stored: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor, out_scale: Any
) -> torch.Tensor:
    """Where `stored` is not what some value within `bound` of `expected` would be stored as."""
    info, finite = torch.finfo(stored.dtype), expected.isfinite()
    if stored.dtype in FP8:
        divisor = out_scale.float().item() if isinstance(out_scale, torch.Tensor) else out_scale
        expected, bound = expected / divisor, bound / abs(divisor)
    bound = bound + FP32_SLACK * expected.abs()
    # Rounding is monotonic, so the ends of the interval, rounded, enclose every right answer.
    low, high = expected - bound, expected + bound
    if stored.dtype in FP8:
        low, high = low.clamp(info.min, info.max), high.clamp(info.min, info.max)
    low, high, got = low.to(stored.dtype).float(), high.to(stored.dtype).float(), stored.float()
    return torch.where(finite, (got < low) | (got > high) | got.isnan(), got.isfinite())
