"""Asks every backend about a request, ranks the answers, and builds the best."""

import functools
import math
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import Any

import torch

from fp8dispatch import ranking, trial
from fp8dispatch.backend import TORCH_OP_HOST_US, Backend, Missing, Offer
from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.epilogue import finish_request
from fp8dispatch.errors import MismatchError, UnsupportedError
from fp8dispatch.groups import BIAS, OUT, SCALE_A, A, stack_of
from fp8dispatch.request import GemmRequest, Launch
from fp8dispatch.samples import Request
from fp8dispatch.staging import Staging, stage

# A graph replay pays no host time, and an eager loop pays what the device does not hide. One plan serves
# both, so that they give the same bits; this is the weight of the eager case.
EXPOSED_HOST_WEIGHT = 0.25

_warned: set[tuple[str, Device]] = set()
# By backend, kernel and device. Every new shape would otherwise wait for the same build to fail again.
_failed: dict[tuple[str, Hashable, Device], Missing] = {}


@functools.cache
def backends() -> dict[str, Backend]:
    """The installed backends by name, in order of preference."""
    found = {point.name.lower(): point.load()() for point in entry_points(group="fp8dispatch.backends")}
    if not found:
        raise UnsupportedError("no backend is registered: install fp8dispatch with pip, or with pip -e")
    return dict(sorted(found.items(), key=lambda item: (item[1].preference, item[0])))


def check_name(name: str | None) -> None:
    if name is not None and name not in backends():
        raise ValueError(f"unknown backend {name!r}; choose from auto, {', '.join(sorted(backends()))}")


def reference_backend() -> str:
    return next(name for name, backend in backends().items() if backend.is_reference)


@dataclass(frozen=True, slots=True)
class Route:
    """One offer of one backend, with the staging that leads to it."""

    backend: str
    offer: Offer
    staging: Staging | None
    device_us: float
    host_us: float
    quantizes: bool = False  # `a`, as `Offer.quantizing` describes

    @property
    def cost(self) -> float:
        return self.device_us + EXPOSED_HOST_WEIGHT * max(self.host_us - self.device_us, 0)

    def adapted(self, quantize: QuantizeRequest | None) -> "Route":
        """The route that also does the work of `a`'s quantizer, or that suits the kernels before it."""
        steps = self.staging.steps if self.staging else ()
        takes_a_as_given = not any(step.argument in (A, SCALE_A) for step in steps)
        if quantize and takes_a_as_given and (offer := self.offer.quantizing(quantize)):
            return replace(self, offer=offer, quantizes=True)
        if (quantize or steps) and (offer := self.offer.following()):
            return replace(self, offer=offer)
        return self

    def build(self, device: Device) -> Launch:
        assert device.handle is not None
        launch = self.offer.build()
        if self.staging is None:
            return launch
        return self.staging.wrap(launch, device.handle, lambda repack: build(repack, device)[1])


@dataclass(frozen=True, slots=True)
class Verdict:
    """What one backend said: its fastest route, or why it has none."""

    backend: str
    route: Route | None = None
    refusal: str = ""
    missing: Missing | None = None
    tuned: bool = False  # the route's time rests on what `fp8dispatch tune` measured


def routes(name: str, request: Request, device: Device) -> list[Route]:
    """Every way in which a backend can serve a request. Raises UnsupportedError if it has none."""
    backend = backends()[name]
    staging = None
    offers: Iterable[Offer]
    if isinstance(request, QuantizeRequest):
        offers = backend.quantize(request, device)
    elif isinstance(request, RepackRequest):
        offers = backend.repack(request, device)
    elif 0 in (request.m, request.n, request.k):
        backend.needs(request, device)
        offers = [
            Offer("no products to sum", 0, TORCH_OP_HOST_US, lambda: functools.partial(_bias_only, request))
        ]
    else:
        staging = stage(request, backend.needs(request, device))
        offers = backend.gemm(staging.inner, device)
    device_us, host_us = staging.time_us(device) if staging else (0.0, 0.0)
    found = [
        Route(name, offer, staging, offer.device_us + device_us, offer.host_us + host_us) for offer in offers
    ]
    if not found:
        raise UnsupportedError("none of its kernels fits")
    return found


def rank(
    request: Request, device: Device, only: str | None = None, quantize: QuantizeRequest | None = None
) -> list[Verdict]:
    """The verdicts of all backends, or of `only` that one, the best first and refusals last.

    `quantize` is what makes a GEMM's `a`. A route may take it over, but it never changes the order, so a
    result has the same bits whether `a` comes quantized or not.
    """
    check_name(only)
    verdicts = []
    for name in backends() if only is None else [only]:
        try:
            route = min(routes(name, request, device), key=lambda route: route.cost)
        except UnsupportedError as refusal:
            verdicts.append(Verdict(name, refusal=str(refusal)))
        else:
            if device.timed:  # elsewhere a kernel needs a trial, and those are held in FP8
                route = route.adapted(quantize)
            missing = None if device.handle is None else backends()[name].missing(device)
            if only is None:  # a forced backend is always tried afresh
                missing = missing or _failed.get((name, route.offer.kernel, device))
            if factor := isinstance(request, GemmRequest) and ranking.correction(name, request, device):
                route = replace(route, device_us=route.device_us * factor)
            verdicts.append(Verdict(name, route, missing=missing, tuned=bool(factor)))

    # The sort is stable, so where times are not to be trusted the order of preference stands.
    def order(verdict: Verdict) -> tuple[bool, float]:
        trusted = verdict.route if device.timed or verdict.tuned else None
        return verdict.route is None, trusted.cost if trusted else math.inf

    return sorted(verdicts, key=order)


def build(
    request: Request, device: Device, forced: str | None = None, quantize: QuantizeRequest | None = None
) -> tuple[Route, Launch]:
    """Build the best route. Only the automatic choice goes on past a backend that does not work."""
    problems = []
    for verdict in rank(request, device, forced, quantize):
        problem, cause = verdict.refusal or str(verdict.missing), None
        if verdict.route is not None and verdict.missing is None:
            try:
                if forced is None:
                    _try_out(verdict.route, request, device)
                return verdict.route, verdict.route.build(device)
            except trial.Postponed:
                route, launch = build(request, device, reference_backend())
                return route, trial.postponed(launch, lambda: build(request, device)[1], device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers raise types of their own
                failure = Missing(f"it failed to build: {error}", "see what `fp8dispatch info` says")
                if isinstance(error, MismatchError):
                    failure = Missing(str(error), "report it, with what `fp8dispatch check` prints")
                _failed[verdict.backend, verdict.route.offer.kernel, device] = failure
                problem, cause = str(failure), error
        problems.append(f"backend {verdict.backend!r} cannot serve this call on {device}: {problem}")
        if forced is not None:
            raise UnsupportedError(problems[0]) from cause
        if verdict.route is not None and (verdict.backend, device) not in _warned:
            _warned.add((verdict.backend, device))
            warnings.warn(f"fp8dispatch is using a slower backend, since {problems[-1]}", stacklevel=2)
    raise UnsupportedError("\n".join(problems))


def _try_out(route: Route, request: Request, device: Device) -> None:
    """Hold a trial of a kernel that is neither the vendor's nor the reference, where none has ever run."""
    backend = backends()[route.backend]
    empty = isinstance(request, GemmRequest) and route.staging is None
    if device.is_gpu and not (device.timed or empty or backend.preference == 0 or backend.is_reference):
        ours, reference = (
            functools.partial(routes, name, device=device) for name in (route.backend, reference_backend())
        )
        trial.require(route, request, device, ours, reference)


def _bias_only(request: GemmRequest, *arguments: Any) -> None:
    zeros = arguments[OUT].new_zeros(stack_of(request, OUT).count, *request.out.shape, dtype=torch.float32)
    finish_request(request, zeros, *arguments[BIAS:])
