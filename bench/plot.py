"""The plot for the docs: every case's speedup over its best peer, against M."""

import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from bench.cases import ROWS, SCALINGS
from bench.results import Record
from bench.targets import speedup

SERIES = {
    ("baseline", False): ("baseline weights", "o", "tab:blue"),
    ("baseline", True): ("baseline weights, fast", "^", "tab:green"),
    ("heldout", False): ("other layers", "x", "tab:orange"),
    ("heldout", True): ("other layers, fast", "+", "tab:red"),
}


def plot(records: list[Record], path: Path) -> None:
    points: dict[tuple[str, str, bool], list[tuple[int, float]]] = defaultdict(list)
    for record in records:
        case = record.case
        if (case.suite, case.fast) in SERIES and (value := speedup(record)):
            points[case.scaling, case.suite, case.fast].append((case.m, value))
    if not points:
        raise ValueError("nothing to plot: no baseline or heldout case timed both auto and a peer")

    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = dict(zip(SCALINGS, figure.subplots(1, len(SCALINGS), sharey=True), strict=True))
    for scaling, panel in panels.items():
        panel.set_xscale("log", base=2)
        panel.set_xticks((1, *ROWS[1::2]), list(map(str, (1, *ROWS[1::2]))))
        panel.set(title=scaling, xlabel="M")
        panel.axhline(1, color="black", linewidth=0.8)
        panel.grid(alpha=0.3)
    panels[SCALINGS[0]].set_ylabel("speedup over the best peer")
    legend = {}
    for (scaling, suite, fast), series in points.items():
        label, marker, color = SERIES[suite, fast]
        rows, values = zip(*series, strict=True)
        legend[label] = panels[scaling].scatter(rows, values, 18, marker=marker, color=color, alpha=0.6)
        if suite == "baseline":
            steps = sorted(set(rows))
            means = [statistics.geometric_mean(y for m, y in series if m == step) for step in steps]
            legend.setdefault("geometric mean", panels[scaling].plot(steps, means, color=color)[0])
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=120)
