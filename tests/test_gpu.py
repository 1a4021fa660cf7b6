"""Graphs, streams, threads, devices and very large tensors, with every backend."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fp8dispatch import explain, fp8_gemm, quantize
from fp8dispatch.device import probe
from fp8dispatch.settings import BACKEND, CHECK
from tests.support import BACKENDS, BF16, DEVICE, E4M3, Case, Problem, assert_equal, skip_if_declined

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", BACKENDS)

SPLIT = Case(8, 256, 12800, "blockwise")  # few tiles and a long K invite a split, and its workspace
STAGED = Case(70, 200, 336, "tensorwise", bias=BF16, a="offset", scale_dtype=float, out="stepped")
PLAIN = Case(70, 200, 336)
each_case = pytest.mark.parametrize("case", [PLAIN, SPLIT, STAGED], ids=str)


def served(backend, case, device=DEVICE):
    problem = Problem(case, device)
    skip_if_declined(backend, **problem.arguments())
    return problem


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_our_kernels_are_available_on_hopper():
    """Else their conformance tests would all be skipped, and the suite would pass."""
    if probe(DEVICE).arch != "sm90":
        pytest.skip("needs an SM90 GPU")
    arguments = Problem(PLAIN).arguments()
    for name in ("cutlass", "triton", "torch"):
        assert (explanation := explain(**arguments, backend=name)).backend == name, explanation


@each_backend
@each_case
def test_graph_replay_outlives_other_calls(backend, case):
    problem = served(backend, case)
    arguments = problem.arguments(backend=backend)
    fp8_gemm(**arguments)
    graph, result = captured(lambda: fp8_gemm(**arguments))
    larger = served(backend, Case(16, 1024, 12800, "blockwise"))
    larger.check(fp8_gemm(**larger.arguments(backend=backend)))
    bystanders = [torch.full((2**size,), 7, dtype=torch.uint8, device=DEVICE) for size in range(9, 24)]
    for _ in range(2):
        problem.arguments()  # poisons `out` again
        graph.replay()
        problem.check(result)
    assert all((bystander == 7).all() for bystander in bystanders)


def test_graph_reads_new_inputs_and_keeps_its_backend(monkeypatch):
    monkeypatch.setenv(CHECK, "1")  # which must stand aside during capture
    x, w = (torch.randn(rows, 336, dtype=BF16, device=DEVICE) for rows in (70, 200))
    w8, new_x = quantize(w, "row"), torch.randn_like(x)
    expected = fp8_gemm(new_x, w8.t())
    graph, result = captured(lambda: fp8_gemm(x, w8.t()))
    monkeypatch.setenv(BACKEND, "emulate")
    x.copy_(new_x)
    graph.replay()
    assert_equal(result, expected)


COLD_CAPTURE = """
import sys, torch
from fp8dispatch import fp8_gemm
from tests.support import Case, Problem

for case in (Case(70, 200, 336), Case(8, 256, 12800, "blockwise")):
    problem, graph = Problem(case), torch.cuda.CUDAGraph()  # its oracle starts cuBLAS, which no capture can
    arguments = problem.arguments(backend=sys.argv[1])
    with torch.cuda.graph(graph):
        result = fp8_gemm(**arguments)
    graph.replay()
    problem.check(result)
    problem.check(fp8_gemm(**problem.arguments(backend=sys.argv[1])))
"""


@each_backend
def test_first_call_of_a_process_inside_capture(backend):
    served(backend, PLAIN), served(backend, SPLIT)
    subprocess.run([sys.executable, "-c", COLD_CAPTURE, backend], check=True, cwd=Path(__file__).parents[1])


@each_backend
@each_case
def test_ordered_after_its_inputs_on_a_side_stream(backend, case):
    problem = served(backend, case)
    fp8_gemm(**problem.arguments(backend=backend))
    arguments, stream = problem.arguments(backend=backend), torch.cuda.Stream()
    data = arguments["a"].view(torch.uint8)
    late = data.clone()
    data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        data.copy_(late)
        result = fp8_gemm(**arguments)
    torch.cuda.synchronize()
    problem.check(result)


@each_backend
def test_two_streams_at_once(backend):
    problems = [served(backend, Case(8, 256, 12800, "blockwise", out=None)) for _ in range(2)]
    calls = [problem.arguments(backend=backend) for problem in problems]
    calls[1]["scale_a"] = -calls[1]["scale_a"]  # one plan, two answers
    fp8_gemm(**calls[0])
    streams, results = [torch.cuda.Stream() for _ in calls], ([], [])
    torch.cuda.synchronize()
    for stream, arguments, found in zip(streams, calls, results, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues fill before either starts
            found.extend(fp8_gemm(**arguments) for _ in range(8))
    torch.cuda.synchronize()
    for first, second in zip(*results, strict=True):
        problems[0].check(first)
        problems[1].check(-second)


@each_backend
def test_fresh_threads(backend):
    """A new thread has no current CUDA context. The first round is cold, and the second is warm."""
    problems = [served(backend, Case(71, 200, 336)) for _ in range(4)]
    calls = [problem.arguments(backend=backend) for problem in problems]
    for _ in range(2):
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda arguments: fp8_gemm(**arguments), calls))
        for problem, result in zip(problems, results, strict=True):
            problem.check(result)
            problem.arguments()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_backend
@each_case
def test_runs_on_the_device_of_its_tensors(backend, case):
    for index in (0, 1):
        problem = served(backend, case, torch.device("cuda", index))
        with torch.cuda.device(1 - index):
            result = fp8_gemm(**problem.arguments(backend=backend))
            assert torch.cuda.current_device() == 1 - index
        problem.check(result)


@each_backend
def test_a_warm_call_does_not_wait_for_the_device(backend):
    x, on_host = torch.randn(70, 336, dtype=BF16, device=DEVICE), torch.tensor(2.0)
    calls = [served(backend, case).arguments(backend=backend) for case in (PLAIN, SPLIT, STAGED)]
    calls += [calls[0] | {"a": x, "scale_a": None}, calls[2] | {"scale_a": on_host}]

    def run_all():
        for arguments in calls:
            fp8_gemm(**arguments)
        quantize(x, "tensor", scale=on_host)

    run_all()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    captured(run_all)  # a capture also fails on a wait that goes to the driver, past torch


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.fixture
def released():
    yield
    torch.cuda.empty_cache()  # other test processes share the card


@pytest.mark.parametrize(
    "shape",
    [(32769, 65536, 16), (524416, 16, 4096), (16, 524416, 4096), (65536 * 256 + 1, 16, 16)],
    ids=["out past 2^31", "a past 2^31", "b past 2^31", "over 65535 row blocks"],
)
def test_very_large_gemm(released, shape):
    """The backends take turns inside one test, so that only one holds such tensors at a time."""
    need_memory(16)
    m, n, k = shape
    a, b = (torch.full((rows, k), 0x38, dtype=torch.uint8, device=DEVICE) for rows in (m, n))  # ones
    a[-1] = b[-1] = 0x40  # twos, which an offset that wraps round would miss
    scale_a, scale_b = (2.0 ** (torch.arange(rows, device=DEVICE) % 3) for rows in (m, n))
    rows, columns = k * scale_a, scale_b.clone()
    rows[-1] *= 2
    columns[-1] *= 2
    out = torch.empty(m, n, dtype=BF16, device=DEVICE)
    arguments = {"a": a.view(E4M3), "b": b.view(E4M3).t(), "scale_a": scale_a, "scale_b": scale_b, "out": out}
    wrong = set()
    for backend in BACKENDS:
        if explain(**arguments, backend=backend).backend:
            out.fill_(torch.nan)
            fp8_gemm(**arguments, backend=backend)
            for band, factors in zip(out.split(2**26 // n), rows.split(2**26 // n), strict=True):
                if not torch.equal(band, torch.outer(factors, columns).to(BF16)):
                    wrong.add(backend)
    assert not wrong


def test_very_large_quantize(released):
    need_memory(10)
    x = torch.zeros(524416, 4096, dtype=BF16, device=DEVICE)
    x[-256:].normal_()
    for granularity in ("row", (128, 128), "tensor"):
        (data, scale), expected = (
            quantize(x, granularity),
            quantize(x[-256:].cpu(), granularity, dtype=probe(DEVICE).e4m3),
        )
        assert torch.equal(data[-256:].view(torch.uint8).cpu(), expected.data.view(torch.uint8))
        assert torch.equal(scale[-len(expected.scale) :].cpu(), expected.scale)
        del data


@pytest.mark.parametrize("granularity", ["row", "column", "tensor", (1, 128), (128, 1), (128, 128)], ids=str)
def test_quantize_over_65535_row_blocks(released, granularity):
    need_memory(3)
    x = torch.zeros(65537 * 128, 16, dtype=BF16, device=DEVICE)
    x[-128:].normal_()
    data, scale = quantize(x, granularity)
    expected = quantize(x[-128:].cpu(), granularity, dtype=data.dtype)
    assert torch.equal(data[-128:].view(torch.uint8).cpu(), expected.data.view(torch.uint8))
    assert torch.equal(scale[-len(expected.scale) :].cpu(), expected.scale)
