"""Seeded operands, their exact product, and clocks, for the commands that run GEMMs."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import torch
from tqdm import tqdm

from fp8dispatch import Quantized, dequantize, explain, fp8_gemm, quantize, registry
from fp8dispatch.device import probe
from fp8dispatch.grid import SCALINGS
from fp8dispatch.layout import ceil_div
from fp8dispatch.plan import current
from fp8dispatch.quantization import granularity_of
from fp8dispatch.ranking import Timing

Shape = tuple[int, int, int]

TOLERANCE = 1e-3  # beyond the rounding of the output
TIMED_SECONDS = 0.1
REPLAYS = 5
COLD_BYTES, MOST_COPIES = 256 << 20, 128  # the copies of a weight that take turns, so that no cache holds it
CHECKED_ROWS = 64  # of a timed result, since float64 is slow on most GPUs


def random_operands(
    m: int, n: int, k: int, scaling: str, device: torch.device
) -> tuple[Quantized, Quantized]:
    """Seeded normal data, quantized as `a` and `b`."""
    generator = torch.Generator(device).manual_seed(0)
    a, b = (
        quantize(torch.randn(rows, k, generator=generator, device=device), granularity_of(block))
        for rows, block in zip((m, n), SCALINGS[scaling], strict=True)
    )
    return a, b.t()


def errors(
    result: torch.Tensor, a: Quantized, b: Quantized, added: torch.Tensor | float = 0.0
) -> tuple[float, float]:
    """The relative error of `result`, and that of the exact product rounded to the same dtype."""
    exact = dequantize(*a, torch.float64) @ dequantize(*b, torch.float64) + added
    error, rounding = (float((x - exact).norm() / exact.norm()) for x in (result, exact.to(result.dtype)))
    return error, rounding


def wall_us(call: Callable[[], object], device: torch.device) -> float:
    """The wall time of an eager call, from the first run of calls that is long enough to time."""
    calls, synchronize = 1, torch.get_device_module(device).synchronize
    while True:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        if (seconds := time.perf_counter() - start) > TIMED_SECONDS:
            return seconds / calls * 1e6
        calls *= 2


def device_us(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The mean time of calls whose kernels are built, without the host's share: they run as one graph."""
    if device.type != "cuda":
        return wall_us(calls[0], device)
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        for call in calls:
            call()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize(device)
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)


def time_backends(
    shapes: Iterable[Shape], scalings: Iterable[str], handle: torch.device
) -> tuple[list[Timing], list[str]]:
    """Time every backend that serves each GEMM and gets it right. The others' faults come second."""
    device, timings, faults = probe(handle), [], []
    with current(device):
        for scaling, (m, n, k) in tqdm(list(product(scalings, shapes)), "timing", unit="GEMM"):
            a, b = random_operands(m, n, k, scaling, handle)
            copies = min(ceil_div(COLD_BYTES, n * k), MOST_COPIES) if device.is_gpu else 1
            weights = [Quantized(b.data.clone(), b.scale) for _ in range(copies)]
            last_rows = Quantized(a.data[-CHECKED_ROWS:], a.scale[-CHECKED_ROWS:])
            request = explain(a, b, backend="auto").lowered.gemm
            for verdict in registry.rank(request, device):
                if verdict.route is None or verdict.missing is not None:
                    continue
                name = verdict.backend
                calls = [functools.partial(fp8_gemm, a, weight, backend=name) for weight in weights]
                try:
                    error, rounding = errors(calls[0]()[-CHECKED_ROWS:], last_rows, b)
                    if not error < rounding + TOLERANCE:
                        raise RuntimeError(f"a relative error of {error:.2e}")
                    measured_us = device_us(
                        calls[:2] if registry.backends()[name].is_reference else calls, handle
                    )
                except RuntimeError as fault:
                    faults.append(f"{name}, {scaling} {m, n, k}: {fault}")
                else:
                    untuned = min(registry.routes(name, request, device), key=lambda route: route.cost)
                    timings.append(Timing(name, scaling, m, n, k, measured_us, untuned.device_us))
    return timings, faults


def table(timings: Iterable[Timing]) -> list[dict[str, object]]:
    """One row for each GEMM, with each backend's microseconds."""
    rows: dict[object, dict[str, object]] = {}
    for x in timings:
        row = rows.setdefault(
            (x.scaling, x.m, x.n, x.k), {"scaling": x.scaling, "M": x.m, "N": x.n, "K": x.k}
        )
        row[x.backend] = round(x.measured_us, 1)
    return list(rows.values())
