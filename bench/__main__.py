"""Time fp8_gemm against its peers. `python -m bench.report` renders the results again, with no GPU."""

import argparse
import math
import os
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench import cases, contenders, report, results, startup, timing
from bench.entry import Contender
from bench.measure import measure
from bench.operands import ROTATION_BYTES, Operands
from bench.precompile import precompile
from bench.results import Record
from fp8dispatch.device import probe

PACKAGES = ("fp8dispatch", "torch", "triton", "mslk-cuda", "sgl-deep-gemm")


def weight_shape(text: str) -> tuple[int, int]:
    n, k = text.lower().split("x")
    return int(n), int(k)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parser() -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = found.add_argument
    add("--suites", nargs="+", choices=cases.SUITES, default=list(cases.SUITES), help="default: all")
    add("--m", nargs="+", type=positive, default=[], help="keep the cases with these M")
    add("--scalings", nargs="+", choices=[*cases.SCALINGS, "groupwise"], default=[])
    add("--weights", nargs="+", type=weight_shape, default=[], metavar="NxK")
    add("--contenders", nargs="+", default=[], metavar="NAME", help="default: all but the offers")
    add("--skip", nargs="+", default=[], metavar="NAME", help="contenders to leave out")
    add(
        "--offers",
        nargs="+",
        default=[],
        metavar="BACKEND",
        help="time every offer, beside --contenders only",
    )
    add("--offers-within", type=float, default=math.inf, metavar="FACTOR", help="of the best estimate")
    add("--seed", type=int, default=0, help="of the held-out draw")
    add("--rounds", type=positive, default=timing.ROUNDS)
    add(
        "--rotation-mb", type=float, default=ROTATION_BYTES / 1e6, help="of weights that the calls go through"
    )
    add("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="that compile ahead; 0 for none")
    add("--device", type=torch.device, default="cuda:0")
    add("--out", type=Path, default=Path("bench.jsonl"))
    add("--resume", action="store_true", help="keep the cases that --out holds, and run the rest")
    return found


def environment(options: argparse.Namespace) -> dict[str, Any]:
    found = {
        "device": str(probe(options.device)),
        "python": platform.python_version(),
        "CUDA": torch.version.cuda,
    }
    found |= {name: x.version for name in PACKAGES for x in list(metadata.distributions(name=name))[:1]}
    return found | {"rounds": options.rounds, "rotation MB": options.rotation_mb, "seed": options.seed}


def time_cases(timed: list[cases.Case], chosen: dict[str, Contender], options: argparse.Namespace) -> None:
    precompile(timed, chosen, options.device, options.workers)
    start = time.perf_counter()
    with timing.gpu_clock(options.rounds) as clock:
        for case in timed:
            # The host suite times one warm weight, and its calls would only be slowed by a rotation.
            rotation = 1 if case.suite == "host" else max(1, int(options.rotation_mb * 1e6))
            record = Record(case, {})
            try:
                measure(Operands(case, options.device, rotation), chosen, clock, record.results)
            finally:  # a case that loses the GPU context is kept too, so that --resume goes past it
                results.append(options.out, record)
                print(f"{time.perf_counter() - start:5.1f}s {report.progress(record)}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    command = parser()
    options = command.parse_args(arguments)
    names = options.contenders + [f"offers-{name}" for name in options.offers]
    try:
        chosen = contenders.choose(names, options.skip, options.offers_within)
    except ValueError as error:
        command.error(str(error))
    selected = cases.select(options.suites, options.m, options.scalings, options.weights, options.seed)
    if not selected:
        command.error("no case passes these filters")
    target = "sm90"
    if options.device.type == "cuda" and torch.cuda.is_available():
        options.device = torch.device("cuda", options.device.index or 0)
        torch.cuda.set_device(options.device)
        target = probe(options.device).arch
    elif options.suites == ["kernels"]:
        options.device = torch.device("cpu")
    elif not torch.cuda.is_available():
        command.error("timing needs a GPU; without one there is only --suites kernels")

    options.out.parent.mkdir(parents=True, exist_ok=True)
    if options.resume and options.out.exists():
        done = {record.case for record in results.load([options.out])[1]}
        selected = [case for case in selected if case not in done]
        options.out.write_bytes(b"".join(options.out.read_bytes().rpartition(b"\n")[:2]))
    else:
        options.out.write_text("")
    results.append(options.out, environment(options))

    if timed := [case for case in selected if case.suite not in ("kernels", "first")]:
        time_cases(timed, chosen, options)
    for case in (case for case in selected if case.suite == "kernels"):
        results.append(options.out, Record(case, startup.kernel_counts(case, chosen, target)))
    for case, found in startup.first_calls(
        [x for x in selected if x.suite == "first"], chosen, options.device
    ):
        results.append(options.out, Record(case, found))
    records = results.load([options.out])[1]
    print(report.failures(records), report.summary(records), sep="\n\n")


if __name__ == "__main__":
    main()
