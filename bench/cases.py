"""What is measured: the cases of each suite. Nothing here needs torch."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

Shape = tuple[int, int, int]  # M, N, K
Form = Literal[
    "plain",  # aligned FP8 operands, as `quantize` returns them, and a fresh bf16 result
    "from bf16",  # the activations are quantized inside the timing
    "accumulate",  # added to an fp32 `out`
    "spaced",  # an ordinary torch kernel follows each call, inside the timing
    "row-major b",
    "misaligned",  # both operands start one byte past an aligned address
]

SCALINGS = ("tensorwise", "rowwise", "blockwise")
ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
FEW_ROWS, MANY_ROWS = 16, 2048
REGIMES = {
    "M <= 16": range(1, FEW_ROWS + 1),
    "M = 32 to 128": range(32, 129),
    "M = 256 to 1024": range(256, 1025),
    "M >= 2048": range(MANY_ROWS, 8193),
}

# [N, K]: Llama-3-8B's four layers, three of DeepSeek-V3's, and a small one.
WEIGHTS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((2112, 7168), (24576, 1536), (7168, 2048)),
    (1024, 2048),
)
OTHER_LAYERS = {
    "Qwen2.5-1.5B": ((2048, 1536), (17920, 1536), (1536, 8960)),
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "Qwen3-32B": ((10240, 5120), (5120, 8192), (5120, 25600)),
    "Gemma-2-9B": ((8192, 3584), (3584, 4096), (3584, 14336)),
    "Llama-3-70B": ((10240, 8192), (8192, 8192)),
    "Phi-3-mini": ((9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
    "Mistral-Nemo": ((6144, 5120), (5120, 4096), (5120, 14336)),
    "gpt-oss": ((5120, 2880), (2880, 4096)),
    "Qwen3-4B": ((6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)),
    "Qwen3-14B": ((7168, 5120), (34816, 5120), (5120, 17408)),
    "Gemma-3-27B": ((8192, 5376), (5376, 4096), (5376, 21504)),
    "Llama-2-7B": ((12288, 4096), (22016, 4096), (4096, 11008)),
    "Phi-4": ((7680, 5120), (5120, 17920)),
}
LAYERS_DRAWN = 6


@dataclass(frozen=True)
class Case:
    suite: str
    m: int
    n: int
    k: int
    scaling: str
    fast: bool = False
    form: Form = "plain"
    base: Shape | None = None  # for a cliff: the round, aligned shape that it is held against

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def copied_bytes(self) -> int:
        """The size of the operands that no tensor core can load as they lie."""
        if self.form == "misaligned" or self.k % 16:
            return (self.m + self.n) * self.k
        return self.n * self.k if self.form == "row-major b" else 0

    @property
    def mode(self) -> str:
        return self.scaling + ", fast" * self.fast

    def aligned(self) -> "Case":
        assert self.base is not None
        m, n, k = self.base
        return replace(self, m=m, n=n, k=k, form="plain", base=None)

    def __str__(self) -> str:
        form = "" if self.form == "plain" else f", {self.form}"
        return f"{self.m} x {self.n} x {self.k} {self.mode}{form}"


def sweep(
    suite: str, weights: Iterable[tuple[int, int]], rows: Iterable[int], form: Form = "plain"
) -> Iterator[Case]:
    """Every scaling of every shape, one weight after another. Block scales have no fast accumulation."""
    for (n, k), scaling, m in product(weights, SCALINGS, rows):
        yield Case(suite, m, n, k, scaling, form=form)
        if m >= MANY_ROWS and scaling != "blockwise" and form == "plain":
            yield Case(suite, m, n, k, scaling, fast=True)


def held_out(seed: int) -> Iterator[Case]:
    """Other models' layers, each with an odd M from every regime."""
    draw = random.Random(seed)
    for layer in draw.sample([x for layers in OTHER_LAYERS.values() for x in layers], LAYERS_DRAWN):
        rows = [draw.choice([m for m in regime if m % 2 and m < 5000]) for regime in REGIMES.values()]
        yield from sweep("heldout", [layer], rows)


def weight_gradients() -> Iterator[Case]:
    """The result has a weight's shape, and K counts the tokens."""
    for index, (m, n) in enumerate(WEIGHTS):
        yield Case("wgrad", m, n, 16384 if index % 2 else 8192, "groupwise", form="accumulate")


def cliffs() -> Iterator[Case]:
    side = 4096
    awkward: list[tuple[int, int, Form]] = [
        (side, side, "row-major b"),
        (side, side, "misaligned"),
        (side + 16, side, "plain"),
        (side, side + 16, "plain"),
        (side, side + 1, "plain"),
    ]
    for scaling in SCALINGS:
        for m in (16, 64, 128, 512, 4096):
            yield Case("cliffs", m + 1, side, side, scaling, base=(m, side, side))
        for (n, k, form), m in product(awkward, (16, 2048)):
            yield Case("cliffs", m, n, k, scaling, form=form, base=(m, side, side))


# Each takes the seed of the held-out draw.
SUITES: dict[str, Callable[[int], Iterable[Case]]] = {
    "baseline": lambda _: sweep("baseline", WEIGHTS, ROWS),
    "heldout": held_out,
    "wgrad": lambda _: weight_gradients(),
    "spaced": lambda _: sweep("spaced", WEIGHTS, (1, 16), "spaced"),
    "bf16": lambda _: sweep("bf16", WEIGHTS[:3], (1, 16, 128, 4096), "from bf16"),
    "cliffs": lambda _: cliffs(),
    "host": lambda _: sweep("host", [(512, 512)], [16]),
    "kernels": lambda _: (Case("kernels", 8192, n, k, x) for (n, k), x in product(WEIGHTS[1:3], SCALINGS)),
    "first": lambda _: (Case("first", m, 4096, 4096, x) for m, x in ((16, "rowwise"), (4096, "blockwise"))),
}


def select(
    suites: Iterable[str],
    rows: Iterable[int] = (),
    scalings: Iterable[str] = (),
    weights: Iterable[tuple[int, int]] = (),
    seed: int = 0,
) -> list[Case]:
    """The cases of some suites. An empty filter lets everything through."""
    rows, scalings, weights = set(rows), set(scalings), set(weights)
    return [
        case
        for suite in dict.fromkeys(suites)
        for case in SUITES[suite](seed)
        if (not rows or case.m in rows)
        and (not scalings or case.scaling in scalings)
        and (not weights or (case.n, case.k) in weights)
    ]
