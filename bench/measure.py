"""Measures one case: builds each contender's kernels, checks them, and times them in turns."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.cases import Case
from bench.contenders import entered
from bench.entry import Contender, Kernel, Refused
from bench.operands import Operands, copies
from bench.results import Results
from bench.timing import Clock, Work, calls_in_graph, typical
from fp8dispatch import Quantized, UnsupportedError

# Relative errors. Rounding to bf16 costs up to 2.3e-3, and rounding two operands to e4m3 3.8e-2.
TOLERANCE, FAST_TOLERANCE, REQUANTIZED_TOLERANCE = 5e-3, 1e-2, 5e-2
HOST_CALLS = 200  # in one batch: too few to fill the launch queue


class Wrong(Exception):
    """A result does not match float64."""


def estimate_us(case: Case) -> float:
    """Roughly what a good kernel takes on an H100. It only sizes the graphs."""
    return 4 + max(case.n * case.k / 2.6e6, case.flops / 1.3e9)


def builders(name: str, contender: Contender, operands: Operands) -> dict[str, Callable[[], Kernel]]:
    """A contender's variants by full name. One that fails before it has any fails when it is built."""
    try:
        return {f"{name}/{x}" if x else name: build for x, build in contender.variants(operands)}
    except Exception as error:
        return {name: functools.partial(_raise, error)}


def _raise(error: Exception) -> Kernel:
    raise error


def check(kernel: Kernel) -> dict[str, float]:
    """Run a kernel once. Raises Wrong if it is inexact, or does not promote where the case does."""
    operands = kernel.checked
    if operands is None:
        kernel.run(kernel.a, kernel.weights[-1])
        return {}
    operands.reset()
    error, same_sign = operands.errors(kernel.run(kernel.a, kernel.weights[-1]))
    fast = operands.case.fast
    if not error < (REQUANTIZED_TOLERANCE if kernel.requantized else FAST_TOLERANCE if fast else TOLERANCE):
        raise Wrong(f"its error is {error:.1e}")
    if not (fast or same_sign < TOLERANCE * (2 if kernel.requantized else 1)):
        raise Wrong(f"it does not promote its sums: its error on same-sign data is {same_sign:.1e}")
    return {"error": error, "same_sign_error": same_sign}


def _replay(kernel: Kernel, operands: Operands, clock: Clock) -> tuple[Work, int]:
    calls = kernel.calls or calls_in_graph(len(kernel.weights), estimate_us(operands.case))
    between = torch.zeros_like(operands.wide).neg_() if operands.case.form == "spaced" else None

    def work() -> None:
        for index in range(calls):
            kernel.run(kernel.a, kernel.weights[index % len(kernel.weights)])
            if between is not None:
                between.neg_()

    replay = clock.capture(work)
    return lambda: (replay(), between), calls  # the graph writes `between`, so it must outlive it


def _fresh(a: Any, count: int) -> Iterator[Any]:
    """Copies of an activation, each at an address of its own."""
    if isinstance(a, torch.Tensor):
        return iter(copies(a, count))
    pairs = ((data, a[1].clone()) for data in copies(a[0], count))
    return iter([Quantized(*pair) if isinstance(a, Quantized) else pair for pair in pairs])


def _batch(kernel: Kernel, operands: Operands, clock: Clock) -> tuple[Work, int]:
    calls = kernel.calls or HOST_CALLS
    activations, run, weight = _fresh(kernel.a, calls * clock.rounds), kernel.run, kernel.weights[0]

    def work() -> None:
        for _ in range(calls):
            run(next(activations), weight)

    return work, calls


def failure(error: Exception) -> dict[str, str]:
    status = "refused" if isinstance(error, Refused | UnsupportedError) else type(error).__name__
    return {
        "failure": f"{'wrong' if isinstance(error, Wrong) else status}: {' '.join(str(error).split())[:400]}"
    }


def measure(operands: Operands, contenders: dict[str, Contender], clock: Clock, results: Results) -> None:
    """Fill `results` with a time or a failure for each variant. Only a lost GPU context raises."""
    on_host = operands.case.suite == "host"
    prepare, timer = (_batch, clock.host_us) if on_host else (_replay, clock.device_us)
    kernels, works, calls = [], {}, {}
    for family, contender in entered(operands.case, contenders).items():
        for name, build in builders(family, contender, operands).items():
            result = results[name] = {"role": contender.role}
            try:
                kernel = build()
                kernels.append(kernel)  # a graph holds only addresses
                result |= kernel.notes
                result |= check(kernel)
                result["peak_bytes"] = clock.peak_bytes(
                    functools.partial(kernel.run, kernel.a, kernel.weights[0])
                )
                works[name], calls[name] = prepare(kernel, operands, clock)
            except Exception as error:  # peers raise types of their own
                result |= failure(error)
                clock.wait()
    rounds = {name: [round(time / calls[name], 3) for time in times] for name, times in timer(works).items()}
    for name, time in typical(rounds).items():
        results[name] |= {"us": time, "rounds_us": rounds[name], "calls": calls[name]}
