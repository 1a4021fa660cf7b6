"""Times Llama-3-8B. Each contender and suite compiles in a process of its own, and is timed alone."""

import argparse
import multiprocessing
import statistics
import time
from pathlib import Path

from tabulate import tabulate

from bench import processes
from bench.llama import CONTENDERS, LAYERS, SUITES


def summary(medians: dict[str, dict[str, float]], contenders: list[str]) -> str:
    def cell(values: dict[str, float], name: str) -> str:
        if name not in values:
            return "no result"
        return f"{values[name]:.2f}" + (
            f" ({values[name] / values['bf16']:.3f}x)" if "bf16" in values else ""
        )

    rows = [[row, *(cell(values, x) for x in contenders)] for row, values in medians.items()]
    return tabulate(rows, ["", *contenders])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.llama", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["bf16", "rowwise", "torchao"])
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", type=int, default=3, help="on the GPU at once; one takes up to 18 GB")
    parser.add_argument("--seconds", type=float, default=600, help="after which the run is cut short")
    parser.add_argument("--out", type=Path, default=Path("llama.jsonl"))
    options = parser.parse_args()
    room, start = multiprocessing.get_context("spawn").Semaphore(options.models), time.monotonic()
    jobs = [
        (contender, suite, options.layers, options.rounds, room)
        for suite in options.suites
        for contender in options.contenders
        if (contender, suite) != ("torchao-untuned", "eager")  # it differs from torchao only when compiled
    ]
    medians: dict[str, dict[str, float]] = {}
    for record in processes.run("bench.llama.worker:run", jobs, options.seconds, options.out):
        if "error" in record:
            result = f"failed: {record['error'].strip()[-400:]}"
        else:
            median = statistics.median(record["values"])
            medians.setdefault("{row}, {unit}".format(**record), {})[record["contender"]] = median
            result = f"{median:.2f} {record['unit']}"
        print(
            f"{time.monotonic() - start:3.0f} s  {record['row']}, {record['contender']}: {result}", flush=True
        )
    print(f"\n{options.layers} of {LAYERS} layers\n{summary(medians, options.contenders)}", flush=True)


if __name__ == "__main__":
    main()
