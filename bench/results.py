"""The results file: JSON Lines, with the environment first and then one line for each case."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.cases import Case

# By contender, or "contender/variant": its role, and its figures or its failure.
Results = dict[str, dict[str, Any]]
FIGURES = ("us", "cold_s", "warm_s")


@dataclass(frozen=True)
class Record:
    case: Case
    results: Results

    def best(self, who: str) -> str | None:
        """The fastest variant of a contender, or of all contenders with a role."""
        timed = (k for k, x in self.results.items() if "us" in x and who in (k.partition("/")[0], x["role"]))
        return min(timed, key=lambda name: self.results[name]["us"], default=None)

    def figure(self, who: str, key: str = "us") -> Any:
        return self.results.get(self.best(who) or who, {}).get(key)

    def ratio(self, over: str, under: str) -> float | None:
        top, bottom = self.figure(over), self.figure(under)
        return top / bottom if top and bottom else None


def append(path: Path, line: Record | dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(asdict(line) if isinstance(line, Record) else {"environment": line}), file=file)


def load(paths: Iterable[Path]) -> tuple[list[dict[str, Any]], list[Record]]:
    """The distinct environments, and the records. A case that ran several times gets the medians."""
    environments: list[dict[str, Any]] = []
    runs: dict[Case, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        # What follows the last newline is nothing, or a line that a killed run left unfinished.
        for line in map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1]):
            if "case" in line:
                base = line["case"]["base"]
                entries = runs[Case(**line["case"] | {"base": base and tuple(base)})]
                for name, result in line["results"].items():
                    entries[name].append(result)
            elif line["environment"] not in environments:
                environments.append(line["environment"])
    return environments, [Record(case, {k: _merged(x) for k, x in run.items()}) for case, run in runs.items()]


def _merged(results: list[dict[str, Any]]) -> dict[str, Any]:
    """A failure in any run stands."""
    if failed := [x for x in results if "failure" in x]:
        return failed[0]
    medians = {key: values for key in FIGURES if (values := [x[key] for x in results if key in x])}
    return results[-1] | {key: statistics.median(values) for key, values in medians.items()}
