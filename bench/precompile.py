"""Fills the compilers' disk caches from many processes, so that timing waits for none of them."""

import contextlib
import functools
import multiprocessing
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from bench.cases import Case
from bench.contenders import entered
from bench.entry import Contender
from bench.measure import builders
from bench.operands import Operands

WORKER_BYTES = 2**30  # of cached GPU memory that one of many workers may keep

Job = tuple[Case, dict[str, Contender]]


def jobs(cases: list[Case], contenders: dict[str, Contender]) -> list[Job]:
    """Shuffled, since neighbouring cases share kernels and would compile them side by side."""
    found = []
    for case in cases:
        if compiling := {name: x for name, x in entered(case, contenders).items() if x.compiles}:
            found.append((case, compiling))
    random.Random(0).shuffle(found)
    return found


def run_once(device: torch.device, job: Job) -> None:
    """Call each kernel of a job. What fails here fails again in the timing, where it is recorded."""
    case, contenders = job
    with contextlib.suppress(Exception):
        operands = Operands(case, device, rotation=1)
        variants = [build for name, x in contenders.items() for build in builders(name, x, operands).values()]
        random.Random(str(case)).shuffle(variants)
        for build in variants:
            with contextlib.suppress(Exception):
                kernel = build()
                kernel.run(kernel.a, kernel.weights[0])
    if device.type == "cuda" and torch.cuda.memory_reserved() > WORKER_BYTES:
        torch.cuda.empty_cache()


def precompile(
    cases: list[Case], contenders: dict[str, Contender], device: torch.device, workers: int
) -> None:
    in_workers(functools.partial(run_once, device), jobs(cases, contenders), workers)


def in_workers(compile_one: Callable[[Any], object], work: Sequence[object], workers: int) -> None:
    if not (workers and work):
        return
    # A fork server imports torch once for all workers, and has no CUDA state for them to inherit.
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload([__name__])
        context = multiprocessing.get_context("forkserver")
    else:
        context = multiprocessing.get_context("spawn")  # type: ignore[assignment]
    with ProcessPoolExecutor(min(workers, len(work)), context, torch.set_num_threads, (1,)) as pool:
        try:
            list(tqdm(pool.map(compile_one, work), "compiling", len(work), mininterval=5))
        except RuntimeError as error:  # a broken pool is one
            print(f"a compiling process failed, so the rest is compiled when it is timed: {error}")
