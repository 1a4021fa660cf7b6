"""Many threads, processes and calls on one GPU, and caches and memory that fail."""

import functools
import gc
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fp8dispatch import explain, fp8_gemm, gemm, plan, recognition, registry
from fp8dispatch_backends import cache
from tests.support import BACKENDS, DEVICE, E4M3, E5M2, FP16, FP32, Case, Problem, skip_if_declined

pytestmark = [pytest.mark.gpu, pytest.mark.stress]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

NATIVE, PORTABLE = 1, 2  # the preferences of the backends that compile
SMALL = Case(8, 200, 336)
PATIENCE = 300  # seconds after which a process counts as hung


def serving(*preferences):
    """The backends of these kinds that run here."""
    arguments = Problem(SMALL).arguments()
    names = [name for name, backend in registry.backends().items() if backend.preference in preferences]
    return [x for x in names if explain(**arguments, backend=x).backend] or pytest.skip(
        "nothing compiles here"
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_eight_threads_on_eight_streams(backend):
    """No other test needs these kernels, so the threads also race to compile and load them."""
    cases = [Case(9 + i, 136, 4224, "blockwise", (E4M3, E5M2), FP16, out=None) for i in range(4)]
    problems = [Problem(case) for case in cases * 2]
    skip_if_declined(backend, **problems[0].arguments())
    start = threading.Barrier(len(problems))

    def work(problem, sign):
        with torch.cuda.stream(torch.cuda.Stream()):
            arguments = problem.arguments(backend=backend)
            arguments["scale_a"] = sign * arguments["scale_a"]  # two threads share a plan, but not an answer
            start.wait(PATIENCE)
            return sign * torch.stack([fp8_gemm(**arguments) for _ in range(25)])

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(problems)) as pool:
        stacks = list(pool.map(work, problems, [1] * 4 + [-1] * 4))
    torch.cuda.synchronize()
    for problem, results in zip(problems, stacks, strict=True):
        problem.check(results[0])
        assert (results == results[0]).all()


CALLER = """
import os, resource, signal, sys
from fp8dispatch import fp8_gemm
from tests.support import Case, Problem

problem = Problem(Case(8, 200, 336), frugal=True)
fate, caches, *backends = sys.argv[1:]

def interfere(event, arguments):
    if event in ("os.mkdir", "tempfile.mkstemp", "os.rename") and str(arguments[0]).startswith(caches):
        if fate == "read-only":  # a mode of 0o500 would not stop root
            raise PermissionError(arguments[0])
        if fate == "killed" and event == "os.rename":  # with a file written, and not yet in its place
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(interfere)
if fate == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(flush=True)
sys.stdin.read()
for backend in backends:
    problem.check(fp8_gemm(**problem.arguments(backend=backend)))
"""


@pytest.fixture
def callers(tmp_path, monkeypatch):
    """A function that runs processes together on caches that start empty, and gives their exit codes."""
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "ours"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # NVRTC's own
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    started = []

    def run(*backends_of_each, fate="spared"):
        command = [sys.executable, "-B", "-c", CALLER, fate, str(tmp_path)]
        processes = [subprocess.Popen(command + backends, **options) for backends in backends_of_each]
        started.extend(processes)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()  # the starting signal
        return [process.wait(PATIENCE) for process in processes]

    yield run
    for process in started:
        process.kill()
        process.stdout.close()


@on_linux
def test_eight_processes_cold_on_one_cache(callers):
    assert callers(*[serving(NATIVE, PORTABLE)] * 8) == [0] * 8


@on_linux
def test_a_process_killed_while_compiling_harms_no_other(callers):
    backends = serving(NATIVE, PORTABLE)
    assert callers(*([x] for x in backends), fate="killed") == [-signal.SIGKILL] * len(backends)
    assert callers(*([x] for x in backends)) == [0] * len(backends)


@on_linux
@pytest.mark.parametrize("fate", ["full", "read-only"])
def test_a_cache_that_cannot_be_written(callers, fate):
    """Triton cannot work without its cache, so only the automatic choice and our own compilers must."""
    assert callers([*serving(NATIVE), "auto"], fate=fate) == [0]
    assert not cache.entries()


@on_linux
def test_a_corrupt_cache_is_mended(callers):
    assert callers(serving(NATIVE)) == [0]
    assert cache.folder().stat().st_mode & 0o077 == 0
    damaged = {path: path.read_bytes()[:500] + bytes(path.stat().st_size - 500) for path in cache.entries()}
    for path, entry in damaged.items():
        path.write_bytes(entry)
    assert callers(serving(NATIVE)) == [0]
    assert damaged and all(path.read_bytes() != entry for path, entry in damaged.items())


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_out_of_memory_and_then_the_same_call(backend):
    a, scales = torch.ones(8192, 16, device=DEVICE).to(E4M3), torch.ones(8192, device=DEVICE)
    arguments = {"a": a, "b": a.t(), "scale_a": scales, "scale_b": scales, "out_dtype": FP32}
    skip_if_declined(backend, **arguments)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)  # other processes may be using the card
    try:
        with pytest.raises(torch.OutOfMemoryError):
            fp8_gemm(**arguments, backend=backend)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (fp8_gemm(**arguments, backend=backend) == 16).all()


def footprint():
    """Python's objects, the process's resident bytes, and the bytes that torch holds on the GPU."""
    torch.cuda.synchronize()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return sys.getallocatedblocks(), resident, torch.cuda.memory_allocated()


@on_linux
def test_a_million_calls_leave_memory_flat(monkeypatch):
    """Each activation has an address of its own, and a new shape comes every 500 calls."""
    # With few plans kept they are soon evicted, and whatever else grows with the shapes stands out.
    assert plan.cached_plan.cache_info().maxsize is not None
    monkeypatch.setattr(
        recognition, "lookalikes", functools.lru_cache(64)(recognition.lookalikes.__wrapped__)
    )
    monkeypatch.setattr(gemm, "cached_plan", functools.lru_cache(64)(plan.cached_plan.__wrapped__))
    backends, draw = serving(NATIVE, PORTABLE), random.Random(0)
    ones = torch.full((17_000_000,), 0x38, dtype=torch.uint8, device=DEVICE).view(E4M3)
    wrong = torch.zeros((), dtype=torch.bool, device=DEVICE)

    def run(first, last):
        for turn in range(first, last):
            m, n, k = draw.randint(9, 16), 8 * draw.randint(16, 128), 16 * draw.randint(1, 16)
            b, backend = ones.as_strided((k, n), (1, k), 16 * turn), backends[turn % len(backends)]
            for call in range(500 * turn, 500 * (turn + 1)):
                result = fp8_gemm(ones.as_strided((m, k), (k, 1), 16 * call), b, 0.5, 4.0, backend=backend)
            wrong.logical_or_((result != 2 * k).any())

    run(0, 400)
    before = footprint()
    run(400, 2000)
    objects, resident, on_gpu = (after - x for after, x in zip(footprint(), before, strict=True))
    assert not wrong
    assert objects < 1600, "less than one for each shape"
    assert resident < 16 * 800_000, "less than the smallest allocation for each call"
    assert on_gpu <= 0
