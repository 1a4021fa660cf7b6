"""What the process of one contender and suite does."""

import contextlib
import gc
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from bench.llama import SUITES, workloads
from bench.processes import Record, Turn

REHEARSED_LAYERS = 2  # the second one reads a compiled layer's result


def run(
    alone: Turn,
    contender: str,
    suite: str,
    layers: int,
    rounds: int,
    room: contextlib.AbstractContextManager[Any],
) -> Iterator[Record]:
    """Compile on a small model, and hold `room` only while the whole one is on the GPU."""
    device, rows = torch.cuda.current_stream().device, list(SUITES[suite])

    def record(row: str, **fields: object) -> Record:
        return {"row": row, "contender": contender, "layers": layers, **fields}

    def each_row(model: Any, timed: bool) -> Iterator[Record]:
        if timed and suite == "eager":
            yield record("weight memory", unit="GB", values=[workloads.weight_bytes(model) / 1e9])
        for row in tuple(rows):
            try:
                work = workloads.ROWS[row](model)
                with alone() if timed else contextlib.nullcontext():
                    work.tokens_a_second()  # warms up, and outlasts what the others have queued
                    if timed:
                        yield record(
                            row, unit="tokens/s", values=[work.tokens_a_second() for _ in range(rounds)]
                        )
            except Exception:
                rows.remove(row)
                yield record(row, error=traceback.format_exc())

    with torch.no_grad():
        yield from each_row(workloads.build(contender, REHEARSED_LAYERS, device), timed=False)
        _free()
        with room:
            try:
                yield from each_row(workloads.build(contender, layers, device), timed=True)
            finally:
                _free()


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
