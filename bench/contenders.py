"""Who is timed: our backends as the registry lists them, the yardsticks, and the peers."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench.cases import FEW_ROWS, Case
from bench.entry import Contender, Kernel, Refused, Variants
from bench.operands import Operands, copies
from bench.peers import PEERS
from fp8dispatch import Explanation, Quantized, explain, fp8_gemm, registry
from fp8dispatch.device import probe


def _arguments(operands: Operands) -> tuple[Any, dict[str, Any]]:
    case = operands.case
    options: dict[str, Any] = {"fast_accum": True} if case.fast else {}
    if case.form == "from bf16":
        return operands.wide, options | {"scaling": case.scaling}
    if case.form == "accumulate":
        options |= {"out": operands.out, "accumulate": True}
    return operands.a, options


def _explained(operands: Operands, backend: str) -> Explanation:
    a, options = _arguments(operands)
    return explain(a, operands.weights[0].t(), backend=backend, **options)


def _notes(route: registry.Route) -> dict[str, Any]:
    return {
        "backend": route.backend,
        "kernel": str(route.offer.kernel),
        "schedule": str(route.offer.schedule),
        "estimate_us": route.device_us,
        "host_estimate_us": route.host_us,
    }


def our_kernel(backend: str, operands: Operands) -> Kernel:
    """Plain `fp8_gemm` on what `quantize` returns."""
    a, options = _arguments(operands)
    route = _explained(operands, backend).route
    slow = route is not None and registry.backends()[route.backend].is_reference

    def plain(a: Any, b: Any) -> Tensor:
        """A function, as each peer has. A partial's dictionary of keywords would count as host time."""
        return fp8_gemm(a, b, backend=backend)

    return Kernel(
        functools.partial(fp8_gemm, backend=backend, **options) if options else plain,
        a,
        [w.t() for w in operands.weights],
        operands,
        calls=1 if slow else None,
        notes=_notes(route) if route else {},
    )


def _ours(backend: str, operands: Operands) -> Variants:
    yield "", lambda: our_kernel(backend, operands)


def _offers(backend: str, within: float, operands: Operands) -> Variants:
    """Every offer of a backend whose estimate is `within` a factor of its best."""
    case, out = operands.case, operands.out
    if case.form == "from bf16":
        raise Refused("offers are timed from FP8 operands")
    explanation = _explained(operands, backend)
    routes = registry.routes(backend, explanation.lowered.gemm, explanation.device)
    routes.sort(key=lambda route: route.cost)
    weights = [w.t() for w in operands.weights]

    def build(route: registry.Route) -> Kernel:
        launch = route.build(explanation.device)

        def run(a: Quantized, b: Quantized) -> Tensor:
            result = a.data.new_empty(case.m, case.n, dtype=torch.bfloat16) if out is None else out
            launch(a.data, b.data, a.scale, b.scale, None, result, None)
            return result

        return Kernel(run, operands.a, weights, operands, notes=_notes(route))

    for route in routes:
        if route.cost <= within * routes[0].cost:
            yield f"{route.offer.kernel} {route.offer.schedule}".strip(), functools.partial(build, route)


def _bf16(operands: Operands) -> Variants:
    out = operands.out

    def run(x: Tensor, w: Tensor) -> Tensor:
        if out is None:
            return torch.nn.functional.linear(x, w)
        return torch.addmm(out, x, w.t(), out_dtype=out.dtype, out=out)

    yield "", lambda: Kernel(run, operands.wide, operands.weight.wide, operands, requantized=True)


def _floor(operands: Operands) -> Variants:
    if operands.case.m > FEW_ROWS:
        return
    from bench import floor  # imports Triton

    words = [w.data.view(-1).view(torch.int32) for w in operands.weights]
    sink = words[0].new_zeros(1)
    for config in floor.CONFIGS:
        read = functools.partial(floor.read, config, probe(sink.device).processors)
        yield "-".join(map(str, config)), functools.partial(Kernel, read, sink, words, None)


def _aligned(operands: Operands) -> Variants:
    if operands.case.base is not None:
        yield from _ours("auto", Operands(operands.case.aligned(), operands.device, operands.rotation))


def _copy(operands: Operands) -> Variants:
    """One elementwise pass over as many bytes as the case forces a GEMM to copy."""
    if size := operands.case.copied_bytes:
        words = torch.empty(size // 4, dtype=torch.int32, device=operands.device).random_()
        sources = copies(words, math.ceil(operands.rotation / size))
        yield "", lambda: Kernel(lambda _, source: source.bitwise_not(), None, sources, None)


def available(offers_within: float = math.inf) -> dict[str, Contender]:
    found = {"auto": Contender("auto", functools.partial(_ours, "auto"), compiles=True)}
    for name, backend in registry.backends().items():
        compiles = backend.preference > 0 and not backend.is_reference
        found[name] = Contender("backend", functools.partial(_ours, name), compiles)
        found[f"offers-{name}"] = Contender(
            "offer", functools.partial(_offers, name, offers_within), compiles
        )
    return found | {
        "bf16": Contender("yardstick", _bf16),
        "floor": Contender("yardstick", _floor, compiles=True),
        "aligned": Contender("yardstick", _aligned, compiles=True),
        "copy": Contender("yardstick", _copy),
        **PEERS,
    }


def choose(
    names: Iterable[str] = (), skipped: Iterable[str] = (), offers_within: float = math.inf
) -> dict[str, Contender]:
    """The named contenders, or with no names all but the offers."""
    known, names, skipped = available(offers_within), list(names), set(skipped)
    if unknown := {*names, *skipped} - known.keys():
        raise ValueError(f"unknown contender {min(unknown)!r}; choose from {', '.join(known)}")
    names = names or [name for name, contender in known.items() if contender.role != "offer"]
    return {name: known[name] for name in names if name not in skipped}


def entered(case: Case, contenders: dict[str, Contender]) -> dict[str, Contender]:
    """Those of the contenders that have a part in a case."""
    if case.base is not None:
        return {k: x for k, x in contenders.items() if x.role == "offer" or k in ("auto", "aligned", "copy")}
    if case.suite == "host":
        others = ("bf16", "scaled_mm", "scaled_mm-again")
        return {k: x for k, x in contenders.items() if x.role in ("auto", "backend") or k in others}
    if case.form == "from bf16" and "mslk" in contenders:
        return contenders | {"mslk": replace(contenders["mslk"], compiles=True)}  # its quantizers
    return contenders
