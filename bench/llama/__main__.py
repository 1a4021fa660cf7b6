"""Contenders compile at the same time, each in its own process, and are then timed in turns."""

import argparse
import json
import multiprocessing
import os
import statistics
import traceback
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path

from bench.llama import CONTENDERS, LAYERS, SUITES, worker


class Suite:
    """Starts to build and compile as soon as it is made."""

    def __init__(self, name: str, layers: int, options: argparse.Namespace) -> None:
        self.name, self.layers, self.options = name, layers, options
        context = multiprocessing.get_context("spawn")
        self.processes = {x: ProcessPoolExecutor(1, context) for x in options.contenders}
        self.built = {x: process.submit(worker.build, x, layers) for x, process in self.processes.items()}
        self.prepared = {
            row: {x: process.submit(worker.prepare, row) for x, process in self.processes.items()}
            for row in SUITES[name]
        }

    def run(self) -> None:
        from bench.timing import turns

        sizes = self.results("build", self.built)
        if self.name == "eager":
            self.record("weight memory", "GB", {x: [size / 1e9] for x, size in sizes.items()})
        wait([future for futures in self.prepared.values() for future in futures.values()])
        for row, futures in self.prepared.items():
            rates: dict[str, list[float]] = {x: [] for x in self.results(row, futures)}
            for order in turns(list(rates), self.options.rounds):
                for x in order:
                    rates[x] += self.results(row, {x: self.processes[x].submit(worker.measure, row)}).values()
            self.record(row, "tokens/s", rates)
        for process in self.processes.values():
            process.shutdown(wait=not self.options.overlap)

    def results(self, row: str, futures: dict[str, Future[float]]) -> dict[str, float]:
        """Those of the contenders that did not fail."""
        for x, future in futures.items():
            if error := future.exception():
                print(f"{row}: {x} failed: {str(error)[:200]}", flush=True)
                self.write(row=row, contender=x, error="".join(traceback.format_exception(error)))
        return {x: future.result() for x, future in futures.items() if not future.exception()}

    def record(self, row: str, unit: str, values: dict[str, list[float]]) -> None:
        medians = {x: statistics.median(own) for x, own in values.items() if own}
        cells = [
            f"{x} {value:.2f}" + (f" ({value / medians['bf16']:.3f}x)" if "bf16" in medians else "")
            for x, value in medians.items()
        ]
        print(f"{row}, {self.layers} of {LAYERS} layers, {unit}: {', '.join(cells)}", flush=True)
        self.write(row=row, unit=unit, values=values)

    def write(self, **fields: object) -> None:
        with self.options.out.open("a", encoding="utf-8") as file:
            print(json.dumps({"layers": self.layers} | fields), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.llama", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["bf16", "rowwise", "torchao"])
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--compiled-layers", type=int, help="for the compiled suites, in place of --layers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--overlap", action="store_true", help="compile later suites while one is timed")
    parser.add_argument("--out", type=Path, default=Path("llama.jsonl"))
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    compiled = options.compiled_layers or options.layers
    suites = (Suite(x, options.layers if x == "eager" else compiled, options) for x in options.suites)
    for suite in list(suites) if options.overlap else suites:
        suite.run()


if __name__ == "__main__":
    main()
