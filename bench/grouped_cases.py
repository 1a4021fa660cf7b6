"""The grouped cases, their operands, and the check of a result."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dispatch import dequantize, quantize, quantize_groups
from fp8dispatch.grouped.gradients import in_padded_blocks
from fp8dispatch.request import GroupAxis

CHECKED_ROWS = 8  # at each end of a group


class Case(NamedTuple):
    groups: int
    rows: int  # of a group, on average
    n: int
    k: int
    scaling: str  # "groupwise" is the weight gradient
    skewed: bool = False

    @property
    def axis(self) -> GroupAxis:
        return "k" if self.scaling == "groupwise" else "m"

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.rows * self.n * self.k

    @property
    def sizes(self) -> list[int]:
        """Skewed rows choose their groups by Zipf's law."""
        if not self.skewed:
            return [self.rows] * self.groups
        seeded = random.Random(0)
        weights = seeded.sample([1 / (rank + 1) for rank in range(self.groups)], self.groups)
        chosen = seeded.choices(range(self.groups), weights, k=self.groups * self.rows)
        return [chosen.count(group) for group in range(self.groups)]

    def __str__(self) -> str:
        kind = "wgrad" if self.axis == "k" else self.scaling
        return f"{kind} {self.groups} x {self.rows}{' skewed' * self.skewed}, {self.n} x {self.k}"


SHAPES = [(8, 1024, 4096, 7168), (32, 128, 4096, 7168), (128, 4, 1536, 2048), (32, 16, 7168, 2048)]
CASES = [
    Case(*x, scaling, skewed)
    for skewed in (False, True)
    for x in SHAPES
    for scaling in ("rowwise", "blockwise")
]
CASES += [Case(8, 4096, 4096, 7168, "groupwise"), Case(8, 4096, 7168, 2048, "groupwise", skewed=True)]


class Run(NamedTuple):
    call: Callable[[], Tensor]
    result: Callable[[Tensor], Tensor] = torch.Tensor.detach  # brings what it returns to our layout


Builders = Iterator[tuple[str, Callable[[], Run]]]


class Operands:
    """`a`, `b` and `offsets` as the GEMM takes them, and the bf16 tensors of a weight gradient."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, self.sizes = case, case.sizes
        self.kept: list[Run] = []  # a graph does not keep its tensors alive
        self.ends = list(itertools.accumulate(self.sizes))
        self.token_offsets = self.offsets = torch.tensor(self.ends, dtype=torch.int32, device=device)
        self.wide = torch.randn(self.ends[-1], case.k, dtype=torch.bfloat16, device=device)
        if case.axis == "k":
            self.grad = torch.randn(self.ends[-1], case.n, dtype=torch.bfloat16, device=device)
            (self.a, b), self.offsets = in_padded_blocks(self.offsets, (self.grad, None), (self.wide, None))
            self.b = b.t()
        else:
            self.a = quantize(self.wide, "row" if case.scaling == "rowwise" else (1, 128))
            weights = torch.randn(case.groups, case.n, case.k, dtype=torch.bfloat16, device=device)
            self.b = quantize_groups(weights.mT, case.scaling)
        self._expected = dict(self._answers())

    def _answers(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Some rows of the first, the largest and the last group, in float64."""
        bounds = [0, *self.offsets.tolist()]
        used = [group for group, size in enumerate(self.sizes) if size]
        for group in used[0], self.sizes.index(max(self.sizes)), used[-1]:
            start, end = bounds[group : group + 2]
            if self.case.axis == "k":
                span, blocks = slice(start, end), slice(start // 128, end // 128)
                a = dequantize(
                    self.a.data[:CHECKED_ROWS, span], self.a.scale[:CHECKED_ROWS, blocks], torch.float64
                )
                first = group * self.case.n
                b = dequantize(self.b.data[span], self.b.scale[blocks], torch.float64)
                yield tuple(range(first, first + CHECKED_ROWS)), a @ b
            else:
                rows = [*range(start, end)[:CHECKED_ROWS], *range(start, end)[-CHECKED_ROWS:]]
                a = dequantize(self.a.data[start:end], self.a.scale[start:end], torch.float64)
                b = dequantize(self.b.data[group], self.b.scale[group], torch.float64)
                yield tuple(rows), a[[row - start for row in rows]] @ b

    def error(self, result: Tensor) -> float:
        rows = result.flatten(0, -2)
        errors = [
            (rows[list(where)] - exact).norm() / exact.norm() for where, exact in self._expected.items()
        ]
        return float(torch.stack(errors).max())
