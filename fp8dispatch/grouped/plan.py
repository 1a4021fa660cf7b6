"""Plans for grouped calls."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fp8dispatch import registry, settings
from fp8dispatch.arguments import Call
from fp8dispatch.device import Device, probe
from fp8dispatch.formats import WIDE
from fp8dispatch.grouped.arguments import GroupedCall, check_grouped
from fp8dispatch.groups import OFFSETS, SCALE_B, B, Stack, with_stacks
from fp8dispatch.layout import Signature, Spec, allocator, from_signature
from fp8dispatch.lowering import Lowered, lower
from fp8dispatch.overlap import overlap_guard
from fp8dispatch.plan import PLANS_KEPT, Plan, current, needs_dispatcher, on_device, quantizer
from fp8dispatch.request import GroupAxis, Launch
from fp8dispatch.verify import verified

INT32_MAX = 2**31 - 1


def lower_grouped(call: GroupedCall, device: Device) -> Lowered:
    """Operands that are quantized apart are described as they will then be."""
    checked = call.checked
    if checked.a.dtype in WIDE:
        checked = checked._replace(block_a=(1, checked.block_a[1]))
    lowered = lower(call.first, checked, device)
    request = replace(lowered.gemm, groups=call.groups)
    if fresh := lowered.quantize_b:
        stack = Stack(call.groups.count)
        request = with_stacks(request, {B: stack.packed(fresh.data), SCALE_B: stack.packed(fresh.scale)})
    return replace(lowered, gemm=request)


@functools.lru_cache(maxsize=PLANS_KEPT)
def cached_plan(
    signatures: tuple[Signature, ...],
    options_and_axis: tuple[Any, GroupAxis],
    grad_enabled: bool,
    environment: object,
) -> Plan | None:
    """Like the dense plan, with `offsets` as one more argument."""
    options, axis = options_and_axis
    *tensors, offsets = map(from_signature, signatures)
    given = Call._make((*tensors, *options))
    if needs_dispatcher(signatures, grad_enabled):
        return None
    call = check_grouped(given, offsets, axis)
    if quantized_apart(call):
        return None
    device = probe(call.checked.a.device)
    lowered = lower_grouped(call, device)
    request = lowered.gemm
    with current(device):
        route, launch = registry.build(request, device, settings.forced_backend(given.backend))
        if settings.checking():
            launch = verified(launch, route, request, device)
        return assemble(call, lowered, launch, device)


def quantized_apart(call: GroupedCall) -> bool:
    """Whether an operand must be quantized group by group, which the dense quantizers cannot do."""
    a, b = call.checked.a, call.checked.b
    return b.dtype in WIDE or (a.dtype in WIDE and call.checked.block_a[0] != 1)


def assemble(call: GroupedCall, lowered: Lowered, launch: Launch, device: Device) -> Plan:
    """Put around the launch what the call needs before it."""
    handle = call.checked.a.device
    quantize_a = lowered.quantize_a and quantizer(lowered.quantize_a, device)
    new_out = allocator(call.out_shape, call.checked.out_dtype, handle)
    guard = (
        overlap_guard(call.whole, call.whole.out, call.offsets) if isinstance(call.whole.out, Spec) else None
    )
    converters: dict[int, Callable[[Any], Any]] = {
        Call._fields.index(name): lambda scale: scale.float().item() for name in lowered.on_host
    }
    if call.offsets.dtype != torch.int32 or (call.offsets.strides != (1,) and call.groups.count > 1):
        converters[OFFSETS] = lambda offsets: offsets.clamp(0, INT32_MAX).int()
    if converters:
        launch = functools.partial(_converting, converters, launch)

    def plan(
        a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any, offsets: Any
    ) -> torch.Tensor:
        if guard is None:
            out = new_out()
        else:
            guard(a, b, scale_a, scale_b, bias, out, out_scale, offsets)
            torch.autograd.graph.increment_version(out)
        if quantize_a:
            a, scale_a = quantize_a(a)
        launch(a, b, scale_a, scale_b, bias, out, out_scale, offsets)
        return out

    return on_device(plan, device)


def _converting(converters: dict[int, Callable[[Any], Any]], launch: Launch, *arguments: Any) -> None:
    launch(*(converters[i](x) if i in converters else x for i, x in enumerate(arguments)))
