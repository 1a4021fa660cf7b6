"""GEMM launches that need only their tensors' addresses, and the short plan that such a launch allows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.layout import ALIGNED, allocator, round_up
from fp8dispatch.private import current_gpu, untraced
from fp8dispatch.request import GemmRequest, Launch

CACHE_LINE = 128

# (a, b, scale_a, scale_b, bias, out, out_scale) -> the result
Plan = Callable[..., Tensor]


class ByAddress(NamedTuple):
    """A launch that takes all eight arguments, with each tensor's address in its place."""

    at: Launch
    tensor_scales: tuple[bool, bool, bool]


def tensor_scales(request: GemmRequest, quantize: QuantizeRequest | None = None) -> tuple[bool, bool, bool]:
    """Whether a launch gets `scale_a`, `scale_b` and `out_scale` as tensors, and not as numbers or None."""
    a_is_tensor = quantize.preset_is_tensor if quantize else request.a.scale is not None
    return a_is_tensor, request.b.scale is not None, request.out_scale is not None


def from_addresses(at: Launch, request: GemmRequest, quantize: QuantizeRequest | None = None) -> Launch:
    """The request's ordinary launch, which keeps `at` in its attribute `by_address`.

    With `quantize` it takes that request's source and preset in place of `a` and its scale.
    """
    a_is_tensor, b_is_tensor, out_is_tensor = are_tensors = tensor_scales(request, quantize)

    def launch(
        a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any, offsets: Any = None
    ) -> None:
        at(
            a.data_ptr(),
            b.data_ptr(),
            scale_a.data_ptr() if a_is_tensor else scale_a,
            scale_b.data_ptr() if b_is_tensor else scale_b,
            None if bias is None else bias.data_ptr(),
            out.data_ptr(),
            out_scale.data_ptr() if out_is_tensor else out_scale,
            None if offsets is None else offsets.data_ptr(),
        )

    vars(launch)["by_address"] = ByAddress(at, are_tensors)
    return launch


class _Address(int):
    """Stands in for a tensor. A view would cost as much as an allocation."""

    __slots__ = ()
    data_ptr = int.__int__


def in_workspace(quantize: Launch, request: QuantizeRequest, at: Launch, device: torch.device) -> Launch:
    """A launch by address that first quantizes `a`, with one allocation for the data and its scales.

    `quantize` must ask its tensors for nothing but `data_ptr()`.
    """
    data, scale, preset_is_tensor = request.data, request.scale, request.preset_is_tensor
    offset = round_up(data.shape[0] * data.strides[0], CACHE_LINE)
    new_workspace = allocator((offset + 4 * scale.shape[0] * scale.strides[0],), torch.uint8, device)

    def launch(
        a: int, b: int, preset: Any, scale_b: Any, bias: Any, out: int, out_scale: Any, _: None
    ) -> None:
        workspace = new_workspace()
        start = workspace.data_ptr()
        quantize(
            _Address(a), _Address(preset) if preset_is_tensor else preset, workspace, _Address(start + offset)
        )
        at(start, b, start + offset, scale_b, bias, out, out_scale, None)

    return launch


def shortcut(
    launch: ByAddress, new_out: Callable[[], Tensor], gpu: int | None, plan: Plan, unaligned: Plan
) -> Plan:
    """The same as a `plan` that only allocates its result and launches, with each address read once.

    A call with a tensor that is not aligned goes to `unaligned`.
    """
    at, (a_is_tensor, b_is_tensor, out_is_tensor) = launch

    @untraced
    def short(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: None, out_scale: Any) -> Tensor:
        a_at, b_at = a.data_ptr(), b.data_ptr()
        bits, scale_a_at, scale_b_at, bias_at, out_scale_at = a_at | b_at, scale_a, scale_b, None, out_scale
        if a_is_tensor:
            bits |= (scale_a_at := scale_a.data_ptr())
        if b_is_tensor:
            bits |= (scale_b_at := scale_b.data_ptr())
        if bias is not None:
            bits |= (bias_at := bias.data_ptr())
        if out_is_tensor:
            bits |= (out_scale_at := out_scale.data_ptr())
        if bits % ALIGNED:
            return unaligned(a, b, scale_a, scale_b, bias, out, out_scale)
        if gpu is not None and current_gpu() != gpu:
            return plan(a, b, scale_a, scale_b, bias, out, out_scale)
        result = new_out()
        at(a_at, b_at, scale_a_at, scale_b_at, bias_at, result.data_ptr(), out_scale_at, None)
        return result

    return short
