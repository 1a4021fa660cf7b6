"""Times the grouped GEMM and its weight gradient against the peers: ``python -m bench.grouped``."""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench import grouped_peers
from bench.grouped_cases import CASES, Builders, Case, Operands, Run
from bench.precompile import in_workers
from bench.timing import Clock, gpu_clock, typical
from fp8dispatch import UnsupportedError, registry
from fp8dispatch.arguments import PAIRED_A, PAIRED_B, Call
from fp8dispatch.device import probe
from fp8dispatch.explanation import locate
from fp8dispatch.grouped.arguments import check_grouped
from fp8dispatch.grouped.gradients import grad_weight
from fp8dispatch.grouped.ops import multiply
from fp8dispatch.grouped.plan import assemble, lower_grouped

CALLS = 3  # in one graph; every case's weights are larger than L2
TOLERANCE = 4e-3  # bf16's rounding, and promoted sums
REQUANTIZED_TOLERANCE = 0.05


def ours(x: Operands, offers: list[str]) -> Builders:
    """The automatic choice, each backend, and every offer of those in `offers`."""
    tensors = x.a.data, x.b.data, x.a.scale, x.b.scale, None, None, None, x.offsets
    for name in "auto", *registry.backends().keys() - {registry.reference_backend()}:
        options = torch.bfloat16, False, None, False, name, PAIRED_A | PAIRED_B
        yield name, functools.partial(_ready, functools.partial(multiply, tensors, options, x.case.axis))
    if x.case.axis == "k":
        whole = functools.partial(
            grad_weight, x.grad, x.wide, x.token_offsets, None, torch.bfloat16, None, True
        )
        yield "auto from bf16", lambda: Run(whole, lambda result: result.mT)
    device = probe(x.offsets.device)
    call = check_grouped(Call._make((*map(locate, tensors[:-1]), *options)), locate(x.offsets), x.case.axis)
    lowered = lower_grouped(call, device)

    def build(route: registry.Route) -> Run:
        return Run(functools.partial(assemble(call, lowered, route.build(device), device), *tensors))

    for name in offers:
        with contextlib.suppress(UnsupportedError):
            for route in registry.routes(name, lowered.gemm, device):
                label = f"{name}: {route.offer.kernel} {route.offer.schedule}, estimate {route.device_us:.0f}"
                yield label, functools.partial(build, route)


def _ready(call: Callable[[], Tensor]) -> Run:
    return Run(call)


def measure(case: Case, offers: list[str], clock: Clock) -> dict[str, Any]:
    x, replays, failures = Operands(case), {}, {}
    for name, build in itertools.chain(ours(x, offers), grouped_peers.builders(x)):
        try:
            run = build()
            error = x.error(run.result(run.call()))
            if not error < (REQUANTIZED_TOLERANCE if "bf16" in name else TOLERANCE):
                raise ValueError(f"it is off by {error:.2e}")
            replays[name] = clock.capture(lambda call=run.call: [call() is None for _ in range(CALLS)])  # type: ignore[misc]
            x.kept.append(run)
        except Exception as failure:  # peers raise types of their own
            failures[name] = f"{type(failure).__name__}: {failure}"[:200]
    times = {name: time / CALLS for name, time in typical(clock.device_us(replays)).items()}
    return {"case": str(case), "flops": case.flops, "us": times, "failures": failures}


def compile_ahead(offers: list[str], case: Case) -> None:
    """What fails here fails again in the timing, where it is recorded."""
    with contextlib.suppress(Exception):
        x = Operands(case)
        for _, build in itertools.chain(ours(x, offers), grouped_peers.builders(x)):
            with contextlib.suppress(Exception):
                build().call()
        torch.cuda.synchronize()


def summary(record: dict[str, Any]) -> tuple[str, float | None]:
    """A line of text, and how many times as fast as the best peer the automatic choice is."""
    times = record["us"]
    peers = [time for name, time in times.items() if name.startswith(grouped_peers.NAMES)]
    speedup = min(peers) / times["auto"] if peers and "auto" in times else None
    shown = (
        f"{name} {us:.0f} us ({record['flops'] / us / 1e6:.0f} TFLOP/s)"
        for name, us in times.items()
        if ":" not in name
    )
    return f"{record['case']}: {', '.join(shown)}" + (f"; {speedup:.2f}x" if speedup else ""), speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a JSON line for each case")
    parser.add_argument("--only", default="", help="cases whose name holds this")
    parser.add_argument("--offers", nargs="*", default=[], help="backends whose every offer is timed")
    parser.add_argument("--workers", type=int, default=8, help="processes that compile ahead")
    arguments = parser.parse_args()
    cases, speedups = [case for case in CASES if arguments.only in str(case)], []
    in_workers(functools.partial(compile_ahead, arguments.offers), cases, arguments.workers)
    with gpu_clock() as clock, arguments.out.open("w") as out:
        for case in cases:
            record = measure(case, arguments.offers, clock)
            print(json.dumps(record), file=out, flush=True)
            line, speedup = summary(record)
            print(line, flush=True)
            speedups += [speedup] if speedup and case.axis == "m" else []
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"against the best peer: {mean:.3f}x as a geometric mean, and {min(speedups):.3f}x at worst")


if __name__ == "__main__":
    main()
