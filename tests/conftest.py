import contextlib
import os
import pkgutil
import uuid
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from fp8dispatch import activations, both_layouts, plan, quantization, ranking, recognition, registry
from fp8dispatch.grouped import plan as grouped_plan
from fp8dispatch.nn import steps
from fp8dispatch.settings import BACKEND, CHECK

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

os.environ["CUDA_CACHE_DISABLE"] = "1"  # a program from NVRTC's own cache comes without its report

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("FP8DISPATCH_REQUIRE_GPU") else pytest.skip)("needs a GPU")


@pytest.fixture(autouse=True)
def default_settings(monkeypatch, tmp_path_factory):
    """The developer's own variables and ranking do not steer the tests."""
    monkeypatch.delenv(BACKEND, raising=False)
    monkeypatch.delenv(CHECK, raising=False)
    monkeypatch.setenv(ranking.VARIABLE, str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex))
    ranking.load.cache_clear()


def forget_plans():
    recognition.lookalikes.cache_clear()
    plan.cached_plan.cache_clear()
    grouped_plan.cached_plan.cache_clear()
    quantization._plan.cache_clear()
    activations._plan.cache_clear()
    both_layouts._plan.cache_clear()
    steps.cached_steps.cache_clear()


@pytest.fixture
def plant(monkeypatch):
    """A function that registers a backend under a name for the length of one test."""

    def register(name, backend):
        planted = {name: backend, **registry.backends()}
        monkeypatch.setattr(registry, "backends", lambda: planted)
        forget_plans()

    monkeypatch.setattr(registry, "_warned", set())
    monkeypatch.setattr(registry, "_failed", {})
    yield register
    forget_plans()


@pytest.fixture
def fake_cuda(monkeypatch):
    """CUDA's graphs and events for the benchmarks' clock. Every replay takes a millisecond."""
    now = [0]

    class Graph:
        def capture_begin(self, pool): ...
        def capture_end(self): ...
        def replay(self):
            now[0] += 1

    class Event:
        def __init__(self, enable_timing): ...
        def record(self):
            self.time = now[0]

        def elapsed_time(self, end):
            return end.time - self.time

    replaced = {
        "CUDAGraph": Graph,
        "Event": Event,
        "stream": contextlib.nullcontext,
        "is_available": lambda: True,
    }
    replaced |= {
        "current_stream": lambda: SimpleNamespace(device=torch.device("cpu")),
        "max_memory_allocated": lambda: 3e6,
    }
    for name in "Stream", "synchronize", "graph_pool_handle", "reset_peak_memory_stats", "memory_allocated":
        replaced[name] = int
    for name, value in replaced.items():
        monkeypatch.setattr(torch.cuda, name, value)


@pytest.fixture
def in_this_process(monkeypatch):
    """The jobs of a benchmark's processes run here, one after the other."""

    def run(function, jobs, seconds, out):
        for job in jobs:
            yield from pkgutil.resolve_name(function)(contextlib.nullcontext, *job)

    monkeypatch.setattr("bench.processes.run", run)
