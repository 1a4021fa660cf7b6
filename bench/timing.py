"""The clocks. They know nothing of GEMMs: anything that can be called can be timed."""

import contextlib
import gc
import itertools
import math
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

ROUNDS = 7
SCRUB_BYTES = 128 << 20  # read between replays, to empty L2
REPLAY_US = 1000.0  # long enough to hide the few microseconds between two graphs

Work = Callable[[], object]


def turns(names: Sequence[str], rounds: int) -> Iterator[list[str]]:
    """The order of each round. Under a power limit a kernel inherits its clock from the one before it,
    so both the place and the predecessor change."""
    for index in range(rounds):
        shift = index * math.ceil(len(names) / rounds) % max(len(names), 1)
        order = [*names[shift:], *names[:shift]]
        yield order[::-1] if index % 2 else order


def typical(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Each contender's median, once every round is scaled to the level of the median round.

    Some tens of milliseconds into a case the power limit lowers the clock by a sixth, in one step.
    Plain medians then fall on either side of that step, even for two timings of one kernel.
    """
    if not times:
        return {}
    medians = [statistics.median(each) for each in times.values()]
    levels = [
        statistics.geometric_mean(map(operator.truediv, one_round, medians))
        for one_round in zip(*times.values(), strict=True)
    ]
    level = statistics.median(levels)
    return {x: level * statistics.median(map(operator.truediv, each, levels)) for x, each in times.items()}


def calls_in_graph(copies: int, estimate_us: float) -> int:
    """Whole passes over the copies of a weight, as many as fill a replay."""
    return copies * max(1, round(REPLAY_US / (copies * estimate_us)))


class Clock:
    """Times work on the current CUDA stream, which must not be the default one: see `gpu_clock`."""

    def __init__(self, rounds: int = ROUNDS) -> None:
        self.rounds = rounds
        self._kept: list[torch.cuda.CUDAGraph] = []
        self._scrub = torch.zeros(SCRUB_BYTES // 4, device=torch.cuda.current_stream().device)
        self._open_pool()

    def _open_pool(self) -> None:
        """Graphs share one memory pool, which lives as long as its first graph, to spare the driver."""
        self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        self._kept.append(graph)
        self._record(graph, lambda: torch.zeros(1, device=torch.cuda.current_stream().device))

    def _record(self, graph: torch.cuda.CUDAGraph, work: Work) -> None:
        # `torch.cuda.graph` would empty the allocator's cache each time, which costs more than the timing.
        graph.capture_begin(pool=self._pool)
        gc.disable()  # collecting an older graph would break this capture
        try:
            work()
        finally:
            gc.enable()
            graph.capture_end()

    def capture(self, work: Work) -> Work:
        """A replay of work that has already run once."""
        graph = torch.cuda.CUDAGraph()
        try:
            self._record(graph, work)
        except Exception:
            # The allocator may go on recording a broken capture, so that graph stays and its pool is left.
            self._kept.append(graph)
            self._open_pool()
            raise
        return graph.replay

    def device_us(self, replays: Mapping[str, Work]) -> dict[str, list[float]]:
        """The time of each replay in each round. All are queued at once, so the GPU never waits."""
        for replay in replays.values():
            replay()
        order = list(itertools.chain.from_iterable(turns(list(replays), self.rounds)))
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
        for name, (start, end) in zip(order, events, strict=True):
            # A kernel that reads its weight evict-first would otherwise hit what its predecessor left in L2.
            self._scrub.max()
            start.record()
            replays[name]()
            end.record()
        self.wait()
        times: dict[str, list[float]] = {name: [] for name in replays}
        for name, (start, end) in zip(order, events, strict=True):
            times[name].append(1e3 * start.elapsed_time(end))
        return times

    def host_us(self, batches: Mapping[str, Work]) -> dict[str, list[float]]:
        """The time that each batch of eager calls takes to return, in each round."""
        times: dict[str, list[float]] = {name: [] for name in batches}
        for name in itertools.chain.from_iterable(turns(list(batches), self.rounds)):
            self.wait()
            start = time.perf_counter()
            batches[name]()
            times[name].append(1e6 * (time.perf_counter() - start))
        return times

    def peak_bytes(self, work: Callable[[], Any]) -> int:
        """The most that a call holds from torch's allocator at once, its result included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def wait(self) -> None:
        torch.cuda.synchronize()


@contextlib.contextmanager
def gpu_clock(rounds: int = ROUNDS) -> Iterator[Clock]:
    """A clock, with a stream that can be captured as the current one."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield Clock(rounds)
