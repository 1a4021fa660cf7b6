"""What a contender puts forward for a case."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bench.operands import Operands

Role = Literal["auto", "backend", "offer", "peer", "yardstick"]


@dataclass(frozen=True)
class Kernel:
    """A call, with its arguments already in the layouts that it likes."""

    run: Callable[[Any, Any], Any]  # (activations, one of the weights) -> the result
    a: Any
    weights: Sequence[Any]
    checked: Operands | None  # what its result must match; None if it is no GEMM
    requantized: bool = False  # it starts from bf16, so it matches only as well as FP8 rounds
    calls: int | None = None  # in one graph, for a kernel too slow to go through the rotation
    notes: dict[str, Any] = field(default_factory=dict)


# The ways in which a contender can run a case, by variant ("" if there is one way). Each is built, and
# may fail, apart from the others.
Variants = Iterable[tuple[str, Callable[[], Kernel]]]


@dataclass(frozen=True)
class Contender:
    role: Role
    variants: Callable[[Operands], Variants]
    compiles: bool = False  # at run time, into a cache on disk


class Refused(Exception):
    """A contender has no kernel for a case."""
