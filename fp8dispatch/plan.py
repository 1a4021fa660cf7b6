"""Plans: all that can be decided without the data, done once for each kind of call."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from fp8dispatch import registry, settings
from fp8dispatch.addresses import Plan, shortcut
from fp8dispatch.arguments import Call, Checked, check_call
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device, probe
from fp8dispatch.layout import Signature, Spec, allocator, from_signature, round_up
from fp8dispatch.lowering import Lowered, lower
from fp8dispatch.overlap import overlap_guard
from fp8dispatch.private import current_gpu, untraced
from fp8dispatch.request import Launch
from fp8dispatch.verify import verified

PLANS_KEPT = 16384
CACHE_LINE = 128

Allocator = Callable[[], torch.Tensor]
Result = TypeVar("Result")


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
        by_address = _takes_addresses(route) and route.staging is not None and not route.staging.notes
        if settings.checking():
            apart = quantizer(quantize_a, device) if quantize_a and route.quantizes else None
            launch, by_address = verified(launch, route, lowered.gemm, device, apart), False
        if route.quantizes:
            lowered = replace(lowered, quantize_a=None)
        return assemble(call, checked, lowered, launch, device, by_address)


def _takes_addresses(route: registry.Route) -> bool:
    return registry.backends()[route.backend].takes_addresses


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


def assemble(
    call: Call, checked: Checked, lowered: Lowered, launch: Launch, device: Device, by_address: bool = False
) -> Plan:
    """Put around a GEMM's launch what the call needs before and after it.

    `by_address` says that the launch asks a tensor for nothing but `data_ptr()`. Where nothing is needed but
    the result's memory, the plan's attribute `shortcut` makes a twin that hands unaligned calls to another.
    """
    handle = checked.a.device
    if lowered.quantize_a or lowered.quantize_b:
        launch = _quantizing(launch, lowered, device, by_address)
    if lowered.on_host or lowered.gathered:
        launch = _gathering(launch, lowered)
    gpu = handle.index if handle.type == "cuda" else None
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
    request: QuantizeRequest, device: Device, allocators: Sequence[Allocator] = ()
) -> Callable[..., list[torch.Tensor]]:
    """A function from a tensor, and the preset if there is one, to its fresh FP8 data and scales.

    `allocators` make the results in other shapes than the request's matrices.
    """
    assert device.handle is not None
    parts = request.parts
    allocators = allocators or [x.allocator(device.handle) for part in parts for x in (part.data, part.scale)]

    def scales_only(source: torch.Tensor, preset: Any, *results: torch.Tensor) -> None:
        for part, scale in zip(parts, results[1::2], strict=True):
            part.write_scales(preset if part.preset else 0.0, scale)

    launch = registry.build(request, device)[1] if request.source.nbytes else scales_only

    @untraced
    def quantize(source: torch.Tensor, preset: Any = None) -> list[torch.Tensor]:
        results = [*map(operator.call, allocators)]
        launch(source, preset, *results)
        return results

    return quantize


def on_device(run: Callable[..., Result], device: Device) -> Callable[..., Result]:
    """`run`, with the device made the current one where it is not."""
    if device.handle is None or device.handle.type != "cuda":
        return untraced(run)
    gpu = device.handle.index

    @untraced
    def switching(*arguments: Any) -> Result:
        if current_gpu() == gpu:
            return run(*arguments)
        with current(device):
            return run(*arguments)

    return switching


def _workspace_quantizer(request: QuantizeRequest, device: Device) -> Callable[..., Sequence[Any]]:
    """`quantizer` with one allocation: the data, then the scales, of which only the address is given."""
    assert device.handle is not None
    route, launch = registry.build(request, device)
    if not _takes_addresses(route):
        return quantizer(request, device)
    data, scale = request.data, request.scale
    offset = round_up(data.shape[0] * data.strides[0], CACHE_LINE)
    new_workspace = allocator((offset + 4 * scale.shape[0] * scale.strides[0],), torch.uint8, device.handle)

    def quantize(source: torch.Tensor, preset: Any = None) -> tuple[torch.Tensor, _Address]:
        workspace, scales = new_workspace(), _Address()
        scales.data_ptr = (workspace.data_ptr() + offset).__int__
        launch(source, preset, workspace, scales)
        return workspace, scales

    return quantize


class _Address:
    """Stands in for a view, which would cost as much as an allocation."""

    __slots__ = ("data_ptr",)
    data_ptr: Callable[[], int]


def _quantizing(launch: Launch, lowered: Lowered, device: Device, by_address: bool) -> Launch:
    make = _workspace_quantizer if by_address else quantizer
    quantize_a = lowered.quantize_a and make(lowered.quantize_a, device)
    quantize_b = lowered.quantize_b and make(lowered.quantize_b, device)

    def quantizing(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, out_scale: Any) -> None:
        if quantize_a:
            a, scale_a = quantize_a(a, scale_a)
        if quantize_b:
            b, scale_b = quantize_b(b)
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
