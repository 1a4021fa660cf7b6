"""Compiles, checks and times entry points at one size."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bench.entry_points import MODES, Size
from bench.entry_points.calls import ENTRIES, Entry, Rivals
from bench.processes import Record, Turn
from bench.timing import Clock, Work, gpu_clock, typical

TOLERANCE = 0.15  # against the eager counterpart. It catches a wrong result; FP8 is off by about 0.04
CALLS = 20  # in a batch or a graph, unless they are large


def run(alone: Turn, names: Sequence[str], label: str, size: Size) -> Iterator[Record]:
    """Eager calls come first, so that a run which is cut short still has them."""
    with gpu_clock() as clock:
        for mode in MODES:
            for name in names:
                trial = Trial(ENTRIES[name], size, mode, torch.cuda.current_stream().device)
                trial.capture(clock)
                with alone():
                    trial.time(clock)
                    case = {"entry": name, "input": label, "mode": mode, **size._asdict()}
                    yield case | {"us": trial.times, "failures": trial.failures}


class Trial:
    """One mode's microseconds for "ours" and "plain", and the failures, which never end the run."""

    def __init__(self, entry: Entry, size: Size, mode: str, device: torch.device) -> None:
        self.mode, self.calls = mode, 3 if size.m > 4096 else CALLS
        self.works: dict[str, Work] = {}
        self.replays: dict[str, Work] = {}
        self.times: dict[str, dict[str, float]] = {}
        self.failures: dict[str, str] = {}
        with self._noting(f"{mode}, inputs"):
            self._prepare(entry(size, device))

    @contextlib.contextmanager
    def _noting(self, step: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.failures[step] = repr(failure)[:500]

    def _prepare(self, rivals: Rivals) -> None:
        expected = rivals.finish(rivals.plain())
        for side, call in ("ours", rivals.ours), ("plain", rivals.plain):
            with self._noting(f"{self.mode}, {side}"):
                run = torch.compile(call, fullgraph=True, dynamic=False) if self.mode == "compiled" else call
                if not (error := _error(rivals.finish(run()), expected)) < TOLERANCE:
                    raise ValueError(f"it is off by {error:.2f}")
                self.works[side] = functools.partial(self._repeat, rivals, run)

    def _repeat(self, rivals: Rivals, run: Work) -> None:
        for _ in range(self.calls):
            rivals.finish(run())

    def capture(self, clock: Clock) -> None:
        for side, work in self.works.items():
            with self._noting(f"{MODES[self.mode]}, {side}"):
                self.replays[side] = clock.capture(work)

    def time(self, clock: Clock) -> None:
        def to_the_end(work: Work) -> None:
            work()
            clock.wait()

        with self._noting(self.mode):
            batches = {side: functools.partial(to_the_end, work) for side, work in self.works.items()}
            self._keep(self.mode, clock.host_us(batches))
        with self._noting(MODES[self.mode]):
            self._keep(MODES[self.mode], clock.device_us(self.replays))

    def _keep(self, mode: str, rounds: dict[str, list[float]]) -> None:
        self.times[mode] = {side: time / self.calls for side, time in typical(rounds).items()}


def _error(result: Any, expected: Any) -> float:
    if isinstance(expected, tuple):
        return torch.tensor([_error(x, y) for x, y in zip(result, expected, strict=True)]).max().item()
    expected = expected.float()
    return ((result.float() - expected).norm() / expected.norm()).item()
