"""Processes that compile at the same time, and are timed one at a time.

While one has its turn the others are suspended, so none has to wait for the slowest compiler. This module
does not import torch, so that the processes start at once.
"""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

SETTLE_SECONDS = 0.03  # for the kernels that the suspended processes have queued

Record = dict[str, Any]
Turn = Callable[[], contextlib.AbstractContextManager[None]]


def run(function: str, jobs: Iterable[tuple[Any, ...]], seconds: float, out: Path) -> Iterator[Record]:
    """Run the generator "module:name" as ``name(alone, *job)``, in a process for each job.

    Code inside ``with alone():`` has the GPU to itself. The records that the generators yield are written
    to `out` and passed on as they come. After `seconds` every process is killed.
    """
    end = time.monotonic() + seconds
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    ids: dict[Connection, Any] = {}
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(out.open("w", encoding="utf-8"))
        for job in jobs:
            pipe, other_end = context.Pipe()
            process = context.Process(target=_serve, args=(function, job, other_end))
            process.start()
            other_end.close()
            ids[stack.enter_context(pipe)] = process.pid
            stack.callback(process.kill)
        for record in _take_turns(ids, end):
            print(json.dumps(record), file=file, flush=True)
            yield record


def _take_turns(ids: dict[Connection, int], end: float) -> Iterator[Record]:
    def receive(pipes: Iterable[Connection]) -> tuple[Any, Any]:
        """A pipe and its message. A crash reads as "finished", and so does the end of the time."""
        left = end - time.monotonic()
        pipe: Any = next(iter(wait(pipes, left)), None) if left > 0 else None
        with contextlib.suppress(EOFError, OSError):
            return pipe, pipe.recv() if pipe else "finished"
        return pipe, "finished"

    def signal_others(pipe: Connection, number: int) -> None:
        for other in ids.keys() - {pipe}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(ids[other], number)

    while ids and time.monotonic() < end:
        pipe, message = receive(ids)
        if message == "waiting":
            signal_others(pipe, signal.SIGSTOP)
            time.sleep(SETTLE_SECONDS)
            with contextlib.suppress(OSError):
                pipe.send("go")
            while isinstance(message := receive([pipe])[1], dict):
                yield message
            signal_others(pipe, signal.SIGCONT)
        if message == "finished":
            ids.pop(pipe, None)
        elif isinstance(message, dict):
            yield message


def _serve(function: str, job: tuple[Any, ...], pipe: Connection) -> None:
    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        pipe.send("waiting")
        pipe.recv()
        try:
            yield
        finally:
            pipe.send("timed")

    try:
        for record in pkgutil.resolve_name(function)(alone, *job):
            pipe.send(record)
    except Exception:
        traceback.print_exc()
    pipe.send("finished")
    pipe.poll(None)  # until it is killed: freeing a CUDA context would disturb the timing of others
