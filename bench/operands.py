"""A case's tensors, and the float64 check of a result."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.cases import Case
from fp8dispatch import Quantized, dequantize, quantize
from fp8dispatch.grid import SCALINGS
from fp8dispatch.layout import round_up, span
from fp8dispatch.quantization import granularity_of

ROTATION_BYTES = 160_000_000  # three times an H100's L2
ROWS_CHECKED = 32
# The first row of `a` and this many rows of the weight are positive. Zero-mean data hides a short
# accumulator, and this corner of the result shows one, whatever flag the kernel was given.
SAME_SIGN_COLUMNS = 16

GRANULARITIES = {name: tuple(map(granularity_of, blocks)) for name, blocks in SCALINGS.items()}


def normal(rows: int, columns: int, positive_rows: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(positive_rows)
    values = torch.randn(rows, columns, dtype=torch.bfloat16, device=device, generator=generator)
    values[:positive_rows].abs_()
    return values


def copies(tensor: Tensor, count: int) -> list[Tensor]:
    """Copies with the same strides, made by one kernel, each aligned like a fresh allocation."""
    length = span(tensor.shape, tensor.stride())
    block = tensor.new_empty(count, round_up(length, 512))
    block[:, :length] = tensor.as_strided((length,), (1,))
    return [row.as_strided(tensor.shape, tensor.stride()) for row in block]


def paired_copies(pair: Quantized, count: int) -> list[Quantized]:
    return list(map(Quantized, copies(pair.data, count), copies(pair.scale, count)))


def misaligned(data: Tensor) -> Tensor:
    return data.new_empty(data.numel() + 1)[1:].view(data.shape).copy_(data)


@dataclass(frozen=True)
class Weight:
    """One [N, K] weight, in enough copies that each has left L2 before it is read again."""

    wide: list[Tensor]
    fp8: list[Quantized]
    exact: Tensor  # float64


@functools.lru_cache(maxsize=2)
def _wide_weight(n: int, k: int, device: torch.device, rotation: int) -> list[Tensor]:
    values = normal(n, k, SAME_SIGN_COLUMNS, device)
    return copies(values, math.ceil(rotation / values.nbytes))


@functools.lru_cache(maxsize=2)  # a cliff and its base
def weight(n: int, k: int, scaling: str, device: torch.device, rotation: int) -> Weight:
    wide = _wide_weight(n, k, device, rotation)
    pair = quantize(wide[0], GRANULARITIES[scaling][1])
    return Weight(wide, paired_copies(pair, math.ceil(rotation / (n * k))), dequantize(*pair, torch.float64))


class Operands:
    """The tensors that all contenders of one case share."""

    def __init__(self, case: Case, device: torch.device, rotation: int = ROTATION_BYTES) -> None:
        self.case, self.device, self.rotation = case, device, rotation
        self.weight = weight(case.n, case.k, case.scaling, device, rotation)
        self.wide = normal(case.m, case.k, 1, device)
        self.a = quantize(self.wide, GRANULARITIES[case.scaling][0])
        self.weights = self.weight.fp8
        if case.form == "row-major b":
            self.weights = [Quantized(w.data.t().contiguous().t(), w.scale) for w in self.weights]
        if case.form == "misaligned":
            self.a, *self.weights = (Quantized(misaligned(x.data), x.scale) for x in (self.a, *self.weights))
        self.out = torch.zeros(case.m, case.n, device=device) if case.form == "accumulate" else None
        self._start = 0.0 if self.out is None else math.sqrt(case.k)  # as large as a typical product

    def reset(self) -> None:
        """Call before the call whose result is checked."""
        if self.out is not None:
            self.out.fill_(self._start)

    @functools.cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        m = self.case.m
        rows = torch.linspace(0, m - 1, min(m, ROWS_CHECKED)).round().long().to(self.device)
        return rows, dequantize(*self.a, torch.float64)[rows] @ self.weight.exact.t()

    def errors(self, result: Tensor) -> tuple[float, float]:
        """The relative errors on a sample of rows: of the zero-mean sums, and of the same-sign ones."""
        rows, exact = self._sample
        if result.shape != (self.case.m, self.case.n):
            raise ValueError(f"the result is {list(result.shape)}")
        squares = torch.stack([result[rows].double() - self._start - exact, exact]).square()
        corner = squares[:, 0, :SAME_SIGN_COLUMNS].sum(1)
        sums = torch.stack([squares.sum((1, 2)) - corner, corner])
        zero_mean, same_sign = (sums[:, 0] / sums[:, 1]).sqrt().tolist()
        return zero_mean, same_sign
