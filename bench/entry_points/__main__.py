"""Times every public entry point, eager, compiled and in a graph, beside bf16 or plain torch."""

import argparse
import itertools
from collections.abc import Iterable
from pathlib import Path

from tabulate import tabulate

from bench import processes
from bench.entry_points import FAMILIES, MODES, SIZES


def report(records: Iterable[processes.Record]) -> str:
    """A row for each entry point and input, the worst gap first, and then what failed or is missing."""
    found = {(x["entry"], x["input"], x["mode"]): x for x in records}
    rows, notes = [], []
    for entry, label in itertools.product(itertools.chain(*FAMILIES), SIZES):
        times: dict[str, dict[str, float]] = {}
        for mode in MODES:
            record = found.get((entry, label, mode), {"us": {}, "failures": {mode: "no result"}})
            times |= {name: us for name, us in record["us"].items() if len(us) == 2}
            notes += [f"{entry}, {label}, {step}: {why}" for step, why in record["failures"].items()]
        if times:
            worst = max(us["ours"] / us["plain"] for us in times.values())
            cells = {name: "{ours:.1f} / {plain:.1f}".format(**us) for name, us in times.items()}
            rows.append((worst, {"entry": entry, "input": label, "worst": worst, **cells}))
    table = tabulate([row for _, row in sorted(rows, key=lambda x: -x[0])], "keys", floatfmt=".2f")
    return "\n".join(["Microseconds of ours / of the counterpart", table, *notes])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.entry_points", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("entry_points.jsonl"))
    scalings = [size.scaling for size in SIZES.values()]
    parser.add_argument("--scaling", choices=scalings, help="for all inputs, in place of one for each")
    parser.add_argument("--seconds", type=float, default=42, help="after which the run is cut short")
    options = parser.parse_args()
    sizes = {x: size._replace(scaling=options.scaling or size.scaling) for x, size in SIZES.items()}
    print(*(f"{label}: {size}" for label, size in sizes.items()), sep="\n", flush=True)
    jobs = [(family, label, size) for family in FAMILIES for label, size in sizes.items()]
    records = processes.run("bench.entry_points.measure:run", jobs, options.seconds, options.out)
    print(report(records), flush=True)


if __name__ == "__main__":
    main()
