"""Render benchmark results as Markdown and a plot. Several runs of a case are merged by their medians."""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from bench import targets
from bench.results import Record, load

TITLES = {
    "baseline": "Baseline weights",
    "heldout": "Other models' layers, odd M",
    "wgrad": "The weight gradient",
    "spaced": "Few rows, with a torch kernel between the calls",
    "bf16": "From bf16 activations",
    "cliffs": "Awkward shapes and layouts",
    "host": "Host time of a warm eager call",
    "kernels": "Kernels compiled for one weight",
    "first": "The first call",
}
LEGEND = (
    "Shapes are M x N x K, and times are microseconds unless a heading says otherwise. A speedup is the best "
    "peer's time over the automatic choice's. Peak memory is what one call takes from torch's allocator."
)
Row = dict[str, str]


def table(rows: list[Row]) -> str:
    """Columns that are empty throughout are left out."""
    columns = [key for key in dict.fromkeys(k for row in rows for k in row) if any(x.get(key) for x in rows)]
    cells = [[row.get(key, "").replace("|", "\\|") for key in columns] for row in rows]
    return tabulate(cells, columns, tablefmt="github", disable_numparse=True) if rows else ""


def _number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _families(record: Record) -> list[str]:
    return list(dict.fromkeys(name.partition("/")[0] for name in record.results))


def _time(record: Record, family: str) -> str:
    if record.best(family):
        return _number(record.figure(family))
    reasons = (x.get("failure") for name, x in record.results.items() if name.partition("/")[0] == family)
    status = next(filter(None, reasons), "").partition(":")[0]
    return status if status in ("", "refused", "wrong") else "failed"


def progress(record: Record) -> str:
    times = "  ".join(f"{family} {_time(record, family)}" for family in _families(record))
    return f"{record.case}: {times}"


def case_row(record: Record) -> Row:
    row = {"case": str(record.case)}
    if record.case.suite in ("kernels", "first"):
        for name, result in record.results.items():
            row[name] = "failed" if "failure" in result else _number(result.get("kernels"), 0)
            row |= {f"{name}, {x} (s)": _number(result.get(f"{x}_s"), 2) for x in ("cold", "warm")}
        return row
    row |= {
        "speedup": _number(targets.speedup(record), 2),
        "over allowance": _number(targets.cliff(record), 2),
    }
    row |= {"chosen": record.figure("auto", "backend") or "", "best peer": record.best("peer") or ""}
    row |= {family: _time(record, family) for family in _families(record)}
    for who in "auto", "peer":
        peak = record.figure(who, "peak_bytes")
        row[f"{who} peak MB"] = _number(peak and peak / 1e6, 2)
    return row


def summary(records: list[Record]) -> str:
    rows: dict[tuple[str, str], Row] = {}
    for x in targets.standings(records):
        goal = f"{'<=' if x.target.at_most else '>='} {x.target.goal:g}"
        row = rows.setdefault(
            (x.suite, x.target.name), {"suite": x.suite, "what": x.target.name, "target": goal}
        )
        counted = f" ({x.counted} of {x.cases} cases)" if x.counted < x.cases else ""
        row[x.scaling] = f"{x.value:.4g}{'' if x.met else ' **missed**'}{counted}"
    text = table(list(rows.values()))
    if spread := targets.noise(records):
        median, high = (spread[int(share * len(spread))] for share in (0.5, 0.9))
        text += f"\n\nTwo timings of one peer differ by {median:.1%} at the median "
        text += f"and {high:.1%} at the 90th percentile."
    return text


def failures(records: list[Record]) -> str:
    """One line for each contender and kind of failure, with its first case."""
    groups: dict[tuple[str, str], list[tuple[Record, str]]] = defaultdict(list)
    for record in records:
        for name, result in record.results.items():
            if reason := result.get("failure"):
                kind = "".join(filter(str.isalpha, reason))[:90]
                groups[name, kind].append((record, " ".join(reason.split())))
    return table(
        [
            {
                "contender": name,
                "cases": str(len(group)),
                "first": str(group[0][0].case),
                "reason": group[0][1],
            }
            for (name, _), group in groups.items()
        ]
    )


def offers(records: list[Record]) -> str:
    return table(
        [
            {"case": str(record.case), "offer": name}
            | {"estimate": _number(result.get("estimate_us")), "measured": _number(result.get("us"))}
            for record in records
            for name, result in record.results.items()
            if result["role"] == "offer"
        ]
    )


def markdown(environments: list[dict[str, Any]], records: list[Record], picture: str | None = None) -> str:
    machines = "\n".join(
        "- " + ", ".join(f"{k} {x}" for k, x in found.items() if x) for found in environments
    )
    sections = {
        "Against the targets": summary(records),
        "Speedup by M": f"![Speedup by M]({picture})" * bool(picture),
    }
    for suite in dict.fromkeys(record.case.suite for record in records):
        sections[TITLES.get(suite, suite)] = table([case_row(x) for x in records if x.case.suite == suite])
    sections |= {"Offers": offers(records), "Refusals and failures": failures(records)}
    parts = ["# Benchmark results", "Measured by `python -m bench` with:", machines, LEGEND]
    return "\n\n".join(parts + [f"## {title}\n\n{text}" for title, text in sections.items() if text]) + "\n"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that `python -m bench` wrote")
    parser.add_argument("--markdown", type=Path, help="default: print it")
    parser.add_argument("--plot", type=Path, help="a .png or .svg file")
    options = parser.parse_args(arguments)
    picture = None
    try:
        environments, records = load(options.results)
        if options.plot:
            from bench.plot import plot  # imports matplotlib

            plot(records, options.plot)
            picture = Path(
                os.path.relpath(options.plot, options.markdown and options.markdown.parent)
            ).as_posix()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    text = markdown(environments, records, picture)
    if options.markdown:
        options.markdown.write_text(text, encoding="utf-8")
    else:
        print(text)


if __name__ == "__main__":
    main()
