"""Seeded grouped problems with their float64 answers, on top of the dense ones."""

import itertools
from dataclasses import dataclass, replace

import torch

from fp8dispatch import UnsupportedError, registry
from fp8dispatch.arguments import Call
from fp8dispatch.device import described, probe
from fp8dispatch.explanation import locate
from fp8dispatch.grouped.arguments import check_grouped
from fp8dispatch.grouped.plan import assemble, lower_grouped
from tests.support import (
    DEVICE,
    FP32,
    GRIDS,
    META,
    TENSORS,
    Case,
    Problem,
    assert_equal,
    dequantized,
    fetch,
    grid_shape,
    place,
    rounded,
)


def ends_of(*sizes):
    return tuple(itertools.accumulate(sizes))


def spans(offsets, size):
    """The slice of each group, by the documented rule."""
    ends = [min(end, size) for end in itertools.accumulate([0, *offsets], max)]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


@dataclass(frozen=True)
class GroupedCase(Case):
    offsets: tuple[int, ...] = (0,)
    axis: str = "m"
    gap: int = 0  # unused rows after each group's matrix
    scale_a_per_group: bool = False

    def __str__(self):
        plain = Case(**{name: getattr(self, name) for name in Case.__dataclass_fields__})
        shown = ",".join(map(str, self.offsets)) if len(self.offsets) < 9 else f"{len(self.offsets)}_groups"
        return (
            f"{plain}-{self.axis}:{shown}" + "-gap" * bool(self.gap) + "-per_group" * self.scale_a_per_group
        )

    def arguments(self, device=META, make=None, margin=0):
        make = make or (lambda name, shape, dtype: torch.empty(shape, dtype=dtype, device=META))
        count = len(self.offsets)
        arguments = super().arguments(device, make, margin)
        arguments["offsets"] = torch.tensor(self.offsets, dtype=torch.int32).to(device)
        if self.axis == "k":
            return arguments

        def stack(name, rows, columns, dtype, layout):
            values = make(f"{name}s", (count * (rows + self.gap), columns), dtype)
            return place(values, layout, device, margin).unflatten(0, (count, rows + self.gap))[:, :rows]

        scale_dtype = FP32 if self.scale_dtype is float else self.scale_dtype
        grid = grid_shape((self.n, self.k), GRIDS[self.scaling][1])
        arguments["b"] = stack("b", self.n, self.k, self.formats[1], self.b).mT
        arguments["scale_b"] = stack("scale_b", *grid, scale_dtype, self.vectors).mT
        if self.scale_a_per_group:
            arguments["scale_a"] = stack("scale_a", 1, 1, scale_dtype, self.vectors)
        if self.bias is not None:
            arguments["bias"] = stack("bias", 1, self.n, self.bias, self.vectors)[:, 0]
        return arguments


class GroupedProblem(Problem):
    def __init__(self, case, device=DEVICE, frugal=False):
        super().__init__(case, device, frugal)
        given = {name: fetch(x, self._judge).double() for name, x in self._tensors()}
        if case.axis == "k":
            parts = [self.a[:, span] @ self.b[:, span].t() for span in spans(case.offsets, case.k)]
            self.expected = torch.stack(parts)
            return
        self.expected = given["out"].clone() if case.accumulate else torch.zeros_like(self.expected)
        for group, rows in enumerate(spans(case.offsets, case.m)):
            a = given["a"][rows] * given["scale_a"][group] if case.scale_a_per_group else self.a[rows]
            b = dequantized(given["b"][group].t(), given["scale_b"][group].t(), GRIDS[case.scaling][1])
            self.expected[rows] += a @ b.t() + (given["bias"][group] if case.bias else 0)

    def check(self, result, note=""):
        if self.case.axis == "m":
            return super().check(result, note)
        got = fetch(result, self._judge)
        return assert_equal(got, rounded(self.expected, self.case.out_dtype), f"{self.case} {note}")


def along_k(m, n, k, scaling="groupwise", **more):
    return GroupedCase(m, n, k, scaling, axis="k", out=None, **more)


def _lowered(arguments, axis, device):
    tensors = (locate(arguments.get(name)) for name in TENSORS)
    call = Call._make((*tensors, *map(arguments.get, Call._fields[len(TENSORS) : -1]), 0))
    grouped = check_grouped(call, locate(arguments["offsets"]), axis)
    return grouped, lower_grouped(grouped, device)


def routes_of(backend, case, target=None):
    """Every route that a backend has for a case, here or on a described target; none if it declines."""
    device = described(target) if target else probe(DEVICE)
    try:
        return registry.routes(backend, _lowered(case.arguments(), case.axis, device)[1].gemm, device)
    except UnsupportedError:
        return []


def run_every_route(backend, problem, wanted=lambda route: True):
    """Run and check each of a backend's routes that is `wanted`, and count them."""
    device = probe(problem.arguments()["a"].device)
    call, lowered = _lowered(problem.arguments(), problem.case.axis, device)
    routes = list(filter(wanted, registry.routes(backend, lowered.gemm, device)))
    for route in routes:
        plan = assemble(call, lowered, route.build(device), device)
        result = plan(*map(problem.arguments().get, (*TENSORS, "offsets")))
        problem.check(result, f"{route.offer.kernel} {route.offer.schedule}")
    return len(routes)


def divisions(case):
    """The case under offsets of every kind, all for five groups."""
    m = case.m
    kinds = [
        tuple(m * (group + 1) // 5 for group in range(5)),
        (1, 1, m - 2, m - 1, m),  # skewed, with an empty group and groups of one row
        (0, m // 7, m // 7, m // 3, m // 3),  # most rows are past the last group
        (0, 0, 0, 0, 0),
        (-5, m // 2, 3, 2**31 - 1, -(2**31)),
    ]
    return [replace(case, offsets=offsets) for offsets in kinds]
