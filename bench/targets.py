"""The speed targets, and how a run stands against each."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.cases import REGIMES, Case
from bench.results import Record

TILE = 128
LARGE_WEIGHT = 10_000_000


@dataclass(frozen=True)
class Target:
    name: str
    suites: tuple[str, ...]  # each is judged alone
    figure: Callable[[Record], float | None]
    goal: float
    applies: Callable[[Case], bool] = lambda case: True
    at_most: bool = False
    worst: bool = False  # the worst case is judged, and not the geometric mean


@dataclass(frozen=True)
class Standing:
    target: Target
    suite: str
    scaling: str
    value: float
    counted: int
    cases: int  # to which the target applies; those with nothing to compare against are not counted
    failed: int  # cases in which the automatic choice gave no result, or a wrong one

    @property
    def met(self) -> bool:
        goal = self.target.goal
        return not self.failed and (self.value <= goal if self.target.at_most else self.value >= goal)


def speedup(record: Record) -> float | None:
    return record.ratio("peer", "auto")


def cliff(record: Record) -> float | None:
    """The time over its allowance: the aligned GEMM with one copy, or else with the extra tiles."""
    case, ours, aligned = record.case, record.figure("auto"), record.figure("aligned")
    if not (ours and aligned and case.base):
        return None
    if case.copied_bytes:
        copy = record.figure("copy")
        return copy and ours / (aligned + copy)
    sizes = zip((case.m, case.n, case.k), case.base, strict=True)
    return ours / aligned / math.prod(math.ceil(size / TILE) / math.ceil(base / TILE) for size, base in sizes)


def _regime(name: str, fast: bool = False) -> Callable[[Case], bool]:
    return lambda case: case.m in REGIMES[name] and case.fast == fast


def _ratio(over: str, under: str) -> Callable[[Record], float | None]:
    return lambda record: record.ratio(over, under)


def _figure(key: str) -> Callable[[Record], float | None]:
    return lambda record: record.figure("auto", key)


SHAPES = ("baseline", "heldout")
TARGETS = (
    *(
        Target(f"{name}: speedup over the best peer", SHAPES, speedup, goal, _regime(name))
        for name, goal in zip(REGIMES, (1.2, 1.15, 1.08, 1.03), strict=True)
    ),
    Target("M >= 2048, fast: speedup over the best peer", SHAPES, speedup, 1.03, _regime("M >= 2048", True)),
    Target(
        "M <= 16, weights from 10 MB: time over the read floor",
        SHAPES,
        _ratio("auto", "floor"),
        1.15,
        lambda case: case.m <= 16 and case.n * case.k >= LARGE_WEIGHT,
        at_most=True,
    ),
    Target(
        "M <= 128: speedup over `torch._scaled_mm`",
        SHAPES,
        _ratio("scaled_mm", "auto"),
        1.6,
        lambda case: case.m <= 128 and case.scaling != "tensorwise",
    ),
    Target("Worst speedup over the best peer", (*SHAPES, "wgrad"), speedup, 0.95, worst=True),
    Target("Worst speedup over bf16", (*SHAPES, "wgrad"), _ratio("bf16", "auto"), 1.0, worst=True),
    Target(
        "Automatic choice: worst time over our best backend",
        (*SHAPES, "wgrad"),
        _ratio("auto", "backend"),
        1.05,
        at_most=True,
        worst=True,
    ),
    Target("`triton` alone: speedup over the best peer", SHAPES, _ratio("peer", "triton"), 0.8),
    Target(
        "`cutlass` alone, M = 4096: speedup over the best peer",
        ("baseline",),
        _ratio("peer", "cutlass"),
        0.95,
        lambda case: case.m == 4096 and not case.fast,
    ),
    Target("Weight gradient: speedup over the best peer", ("wgrad",), speedup, 1.05),
    Target("M <= 16, a torch kernel between calls: speedup over the best peer", ("spaced",), speedup, 1.0),
    Target(
        "M + 1, N + 16, K + 16: worst time over the aligned GEMM and its extra tiles",
        ("cliffs",),
        cliff,
        1.0,
        lambda case: not case.copied_bytes,
        at_most=True,
        worst=True,
    ),
    Target(
        "K = 4097, row-major `b`, misaligned: worst time over a copy and the aligned GEMM",
        ("cliffs",),
        cliff,
        1.1,
        lambda case: case.copied_bytes > 0,
        at_most=True,
        worst=True,
    ),
    *(
        Target(
            f"`{name}`: host time over `torch._scaled_mm`",
            ("host",),
            _ratio(name, "scaled_mm"),
            0.6,
            at_most=True,
        )
        for name in ("auto", "cutlass", "triton")
    ),
    Target("First call, cold cache, seconds", ("first",), _figure("cold_s"), 8, at_most=True, worst=True),
    Target("First call, warm cache, seconds", ("first",), _figure("warm_s"), 0.3, at_most=True, worst=True),
    Target(
        "Kernels for one weight, M to 8192", ("kernels",), _figure("kernels"), 12, at_most=True, worst=True
    ),
)


def standings(records: list[Record]) -> Iterator[Standing]:
    """One for each suite, target and scaling that the records bear on."""
    for suite in dict.fromkeys(record.case.suite for record in records):
        for target in (target for target in TARGETS if suite in target.suites):
            group = [x for x in records if x.case.suite == suite and target.applies(x.case)]
            for scaling in dict.fromkeys(x.case.scaling for x in group):
                cases = [x for x in group if x.case.scaling == scaling]
                if values := [value for value in map(target.figure, cases) if value is not None]:
                    worst = max(values) if target.at_most else min(values)
                    value = worst if target.worst else statistics.geometric_mean(values)
                    failed = sum(x.figure("auto", "failure") is not None for x in cases)
                    yield Standing(target, suite, scaling, value, len(values), len(cases), failed)


def noise(records: list[Record]) -> list[float]:
    """By how much two timings of the same kernel differed, in each case."""
    ratios = (record.ratio("scaled_mm", "scaled_mm-again") for record in records)
    return sorted(abs(ratio - 1) for ratio in ratios if ratio)
