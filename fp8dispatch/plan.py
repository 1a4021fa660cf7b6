"""Plans: all that can be decided without the data, done once for each kind of call."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fp8dispatch import registry, settings
from fp8dispatch.addresses import Plan, from_addresses, in_workspace, shortcut
from fp8dispatch.arguments import Call, Checked, check_call
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device, probe
from fp8dispatch.layout import Signature, Spec, allocator, from_signature
from fp8dispatch.lowering import Lowered, lower
from fp8dispatch.overlap import overlap_guard
from fp8dispatch.private import current_gpu, untraced
from fp8dispatch.request import GemmRequest, Launch
from fp8dispatch.verify import verified

PLANS_KEPT = 16384

Allocator = Callable[[], torch.Tensor]


@functools.lru_cache(maxsize=PLANS_KEPT)
def cached_plan(
    signatures: tuple[Signature, ...], options: tuple[Any, ...], grad_enabled: bool, *environment: object
) -> Plan | None:
    """The plan for a call, or None for one that must go through torch's dispatcher.

    `environment` holds the raw values of the variables in `settings`, only to be part of the key.
    """
    call = Call._make((*map(from_signature, signatures), *options))
    if needs_dispatcher(signatures, grad_enabled):
        return None
    checked = check_call(call)
    device = probe(checked.a.device)
    return build_plan(call, checked, lower(call, checked, device), device)


def build_plan(call: Call, checked: Checked, lowered: Lowered, device: Device) -> Plan:
    """Choose and build the kernels of a lowered call."""
    with current(device):
        forced, quantize_a = settings.forced_backend(call.backend), lowered.quantize_a
        route, launch = registry.build(lowered.gemm, device, forced, quantize_a)
        if settings.checking():
            apart = quantizer(quantize_a, device) if quantize_a and route.quantizes else None
            launch = verified(launch, route, lowered.gemm, device, apart)
        if route.quantizes:
            lowered = replace(lowered, quantize_a=None)
        return assemble(call, checked, lowered, launch, device)


def needs_dispatcher(signatures: tuple[Signature, ...], grad_enabled: bool = False) -> bool:
    """Whether any argument is a tensor subclass or a meta tensor, or must get a gradient."""
    return any(
        x.device.type == "meta" or (grad_enabled and x.requires_grad)
        if isinstance(x, Spec)
        else issubclass(x, torch.Tensor)
        for x in map(from_signature, signatures)
    )


def current(device: Device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU the current one."""
    on_gpu = device.handle is not None and device.handle.type == "cuda"
    return torch.cuda.device(device.handle) if on_gpu else contextlib.nullcontext()


def _gpu_to_check(handle: torch.device | None) -> int | None:
    """The GPU's index, if another could be the current one."""
    return handle.index if handle and handle.type == "cuda" and torch.cuda.device_count() != 1 else None


def assemble(call: Call, checked: Checked, lowered: Lowered, launch: Launch, device: Device) -> Plan:
    """Put around a GEMM's launch what the call needs before and after it.

    Where the launch takes addresses, the plan's attribute `shortcut` makes a twin of the plan that hands
    unaligned calls to another.
    """
    handle = checked.a.device
    if lowered.quantize_a:
        launch = _quantizing_a(launch, lowered.gemm, lowered.quantize_a, device)
    if lowered.quantize_b:
        launch = _quantizing_b(launch, quantizer(lowered.quantize_b, device))
    if lowered.on_host or lowered.gathered:
        launch = _gathering(launch, lowered)
    gpu = _gpu_to_check(handle)
    new_out = allocator(checked.out_shape, checked.out_dtype, handle)
    guard = overlap_guard(call, call.out) if isinstance(call.out, Spec) else None

    @untraced
    def plan(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any) -> torch.Tensor:
        if gpu is not None and current_gpu() != gpu:
            with current(device):
                return plan(a, b, scale_a, scale_b, bias, out, out_scale)
        if guard is None:
            out = new_out()
        else:
            guard(a, b, scale_a, scale_b, bias, out, out_scale)
            torch.autograd.graph.increment_version(out)
        launch(a, b, scale_a, scale_b, bias, out, out_scale)
        return out

    if guard is not None or not hasattr(launch, "by_address"):
        return plan
    shorten = functools.partial(shortcut, launch.by_address, new_out, gpu, plan)
    short = shorten(plan)
    vars(short)["shortcut"] = shorten
    return short


def quantizer(
    request: QuantizeRequest,
    device: Device,
    allocators: Sequence[Allocator] = (),
) -> Callable[..., list[torch.Tensor]]:
    """A function from a tensor, and the preset if there is one, to its fresh FP8 data and scales.

    `allocators` make the results in other shapes than the request's matrices.
    """
    assert device.handle is not None
    allocators = allocators or request.allocators(device.handle)

    def scales_only(source: torch.Tensor, preset: Any, *results: torch.Tensor) -> None:
        for part, scale in zip(request.parts, results[1::2], strict=True):
            part.write_scales(preset if part.preset else 0.0, scale)

    launch = registry.build(request, device)[1] if request.source.nbytes else scales_only

    @untraced
    def quantize(source: torch.Tensor, preset: Any = None) -> list[torch.Tensor]:
        results = [*map(operator.call, allocators)]
        launch(source, preset, *results)
        return results

    return quantize


def on_device[Result](run: Callable[..., Result], device: Device) -> Callable[..., Result]:
    """`run`, with the device made the current one where it is not."""
    if (gpu := _gpu_to_check(device.handle)) is None:
        return untraced(run)

    @untraced
    def switching(*arguments: Any) -> Result:
        if current_gpu() == gpu:
            return run(*arguments)
        with current(device):
            return run(*arguments)

    return switching


def _quantizing_a(launch: Launch, gemm: GemmRequest, request: QuantizeRequest, device: Device) -> Launch:
    assert device.handle is not None
    if hasattr(launch, "by_address"):
        route, run = registry.build(request, device)
        if registry.backends()[route.backend].takes_addresses:
            return from_addresses(
                in_workspace(run, request, launch.by_address.at, device.handle), gemm, request
            )
    quantize = quantizer(request, device)

    def quantizing(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any) -> None:
        a, scale_a = quantize(a, scale_a)
        launch(a, b, scale_a, scale_b, bias, out, out_scale)

    return quantizing


def _quantizing_b(launch: Launch, quantize: Callable[..., list[torch.Tensor]]) -> Launch:
    def quantizing(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any) -> None:
        b, scale_b = quantize(b)
        launch(a, b, scale_a, scale_b, bias, out, out_scale)

    return quantizing


def _gathering(launch: Launch, lowered: Lowered) -> Launch:
    on_host, gathered = (
        [Call._fields.index(x) for x in names] for names in (lowered.on_host, lowered.gathered)
    )
    out = Call._fields.index("out")

    def gathering(*given: Any) -> None:
        arguments = list(given)
        for index in on_host:
            arguments[index] = given[index].float().item()
        for index in gathered:
            arguments[index] = given[index].contiguous()
        launch(*arguments)
        if out in gathered:
            given[out].copy_(arguments[out])

    return gathering
