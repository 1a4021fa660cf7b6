"""On an architecture that never ran our kernels, each must first match the reference on a small problem."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from fp8dispatch.device import Device
from fp8dispatch.errors import MismatchError, UnsupportedError
from fp8dispatch.request import Launch
from fp8dispatch.samples import Request, sample, smaller
from fp8dispatch.versions import stamp
from fp8dispatch_backends.cache import cached

if TYPE_CHECKING:
    from fp8dispatch.registry import Route

Router = Callable[[Request], "list[Route]"]

_passed: set[tuple[str, Hashable, Device]] = set()


class Postponed(Exception):
    """A kernel has no verdict yet, and a graph is being captured, where none can be reached."""


def require(route: "Route", request: Request, device: Device, ours: Router, reference: Router) -> None:
    """Raise MismatchError if the route's kernel gives wrong numbers. The verdict is kept on disk."""
    kernel = route.offer.kernel
    if (route.backend, kernel, device) in _passed:
        return

    def judge() -> bytes:
        if capturing(device):
            raise Postponed
        for small in smaller(request):
            try:
                same_kernel = [x for x in ours(small) if x.offer.kernel == kernel]
            except UnsupportedError:
                continue
            if same_kernel:
                return _fault(same_kernel, reference(small)[0], small, device).encode()
        return _fault([route], reference(request)[0], request, device).encode()

    if fault := cached(("verdict", route.backend, repr(kernel), repr(stamp(device))), judge):
        raise MismatchError(f"its kernel ({kernel}) gives wrong numbers here: {fault.decode()}")
    _passed.add((route.backend, kernel, device))


def _fault(routes: "list[Route]", reference: "Route", request: Request, device: Device) -> str:
    """How the first wrong one among a kernel's schedules differs from the reference, or nothing."""

    def results(route: "Route") -> list[torch.Tensor]:
        assert device.handle is not None
        arguments, written = sample(request, device.handle)
        route.build(device)(*arguments)
        return [x.float() for x in written]

    expected = results(reference)
    for route in routes:
        for got, right in zip(results(route), expected, strict=True):
            if wrong := int((got != right).sum()):
                return f"{wrong} of {got.numel()} elements differ from {reference.backend!r}"
    return ""


def capturing(device: Device) -> bool:
    on_gpu = device.handle is not None and device.handle.type == "cuda"
    return on_gpu and torch.cuda.is_current_stream_capturing()


def postponed(reference: Launch, build: Callable[[], Launch], device: Device) -> Launch:
    """A launch that captures the reference, until the first eager call lets `build` hold the trial."""
    warnings.warn(
        f"fp8dispatch is capturing its slow reference, since a kernel that is new on {device} cannot be "
        "checked inside a graph (to mend it: make the call, or call fp8dispatch.warmup, before capturing)",
        stacklevel=2,
    )
    built = functools.cache(build)

    def launch(*arguments: Any) -> None:
        waiting = not built.cache_info().currsize and capturing(device)
        (reference if waiting else built())(*arguments)

    return launch
