"""``FP8DISPATCH_CHECK``: compares each result with the reference backend's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fp8dispatch import registry
from fp8dispatch.device import Device
from fp8dispatch.epilogue import bias_of_rows
from fp8dispatch.errors import MismatchError
from fp8dispatch.formats import FP8
from fp8dispatch.groups import BIAS, OUT, SCALE_A, A, B, stack_of, with_stacks
from fp8dispatch.layout import Layout, ceil_div
from fp8dispatch.request import GemmRequest, Launch, Operand

# The tensor cores' short accumulator keeps the 14 leading bits of its largest term. Each of 128 products
# can so lose 2^-13 of that term, and all of them this share of |a| @ |b|, before they are promoted.
LOSS_PER_128 = 2.0**-6
LOSS_IN_FP32 = 2.0**-13  # where there are no tensor cores
FP32_SLACK = 2.0**-21


def verified(
    launch: Launch,
    route: registry.Route,
    request: GemmRequest,
    device: Device,
    quantize_a: Callable[..., list[torch.Tensor]] | None = None,
) -> Launch:
    """`launch`, followed by a comparison that raises MismatchError. Captured calls are not compared.

    `quantize_a` makes the reference's operand, where the launch makes its own.
    """
    reference = registry.reference_backend()
    if 0 in (request.m, request.n, request.k):
        return launch
    results, products = stack_of(request, OUT), Layout.packed(torch.float32, request.m, request.n)
    sums = with_stacks(replace(request, out=products, out_scale=None), {OUT: results.packed(products)})
    (_, run_sums), (_, run_sizes) = (registry.build(job, device, reference) for job in (sums, _sizes(sums)))
    share = LOSS_PER_128 * (ceil_div(request.k, 128) if request.fast_accum and not request.k_block else 1)
    share = share if device.is_gpu else LOSS_IN_FP32

    def checking(*arguments: Any) -> None:
        bias, out, out_scale, *offsets = arguments[BIAS:]
        if out.is_cuda and torch.cuda.is_current_stream_capturing():
            return launch(*arguments)
        result = results.view(request.out, out)
        expected, bound = (result.new_empty(result.shape, dtype=torch.float32) for _ in range(2))
        if request.accumulate:
            expected.copy_(result)
        operands = list(arguments)
        if quantize_a:
            operands[A], operands[SCALE_A] = quantize_a(arguments[A], arguments[SCALE_A])
        run_sums(*operands[:OUT], expected, None, *offsets)
        run_sizes(*_absolute(request, operands), None, bound, None, *offsets)
        bound *= min(share, 1.0)
        if (added := bias_of_rows(request, bias, *offsets)) is not None:
            bound += FP32_SLACK * added.float().abs()
        launch(*arguments)
        wrong = _mismatches(result, expected, bound, out_scale)
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            raise MismatchError(
                f"backend {route.backend!r} ({route.offer.kernel}) differs from {reference!r} in "
                f"{int(wrong.sum())} of {wrong.numel()} elements of a {request.scaling} GEMM with "
                f"(M, N, K) = {request.m, request.n, request.k} on {device}. "
                f"At {list(place if results.count > 1 else place[1:])} it stored {result[place].item()}, "
                f"where the result is {expected[place].item()}"
            )

    return checking


def _sizes(request: GemmRequest) -> GemmRequest:
    """The product alone, of operands as `_absolute` makes them."""
    a, b = _dense(request.a), _dense(request.b)
    layouts = enumerate((a.data, b.data, a.scale, b.scale))
    stacks = {index: stack_of(request, index).packed(layout) for index, layout in layouts if layout}
    return with_stacks(GemmRequest(a, b, request.out, groups=request.groups), stacks)


def _dense(side: Operand) -> Operand:
    scale = side.scale and Layout.packed(torch.float32, *side.scale.shape)
    return Operand(Layout.packed(side.data.dtype, *side.data.shape), scale, side.block)


def _absolute(request: GemmRequest, arguments: list[Any]) -> Iterator[Any]:
    """The magnitudes of both operands, and then of both scales."""
    for index, layout in enumerate((request.a.data, request.b.data, request.a.scale, request.b.scale)):
        if layout is None:
            yield abs(arguments[index])
            continue
        values = stack_of(request, index).view(layout, arguments[index])
        if index in (A, B):
            yield (values.view(torch.uint8) & 0x7F).contiguous().view(layout.dtype)
        else:
            yield values.float().abs().contiguous()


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
