"""Run a GEMM on built-in data, and print the backend chosen, its error and its speed."""

import argparse
import time
from collections.abc import Callable

import torch
from tabulate import tabulate

from fp8dispatch import Quantized, dequantize, explain, fp8_gemm, quantize
from fp8dispatch.commands import Report, add_gemm_arguments, devices, size
from fp8dispatch.grid import SCALINGS, Block
from fp8dispatch.quantization import GRANULARITIES

SHAPES = {"cuda": (2048, 4096, 4096), "cpu": (256, 512, 512)}
TOLERANCE = 1e-3  # beyond the rounding of the output
TIMED_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        nargs=3,
        type=size,
        metavar=("M", "N", "K"),
        help=f"default: {SHAPES['cuda']} on a GPU, {SHAPES['cpu']} on a CPU",
    )
    add_gemm_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    device, backend = devices()[0], arguments.backend
    m, n, k = arguments.shape or SHAPES[device.type]
    a, b = random_operands(m, n, k, arguments.scaling, device)
    error, rounding = errors(fp8_gemm(a, b, backend=backend), a, b)
    time_us = _time_us(lambda: fp8_gemm(a, b, backend=backend), device)
    explanation, tflops = explain(a, b, backend=backend), 2 * m * n * k / time_us / 1e6
    ok = error < rounding + TOLERANCE
    data = {
        "device": str(explanation.device),
        "shape": [m, n, k],
        "scaling": arguments.scaling,
        "backend": explanation.backend,
        "error": error,
        "rounding_error": rounding,
        "time_us": time_us,
        "tflops": tflops,
    }
    rows = [
        ("GEMM", f"(M, N, K) = {m, n, k}, {arguments.scaling}, FP8 to bf16"),
        ("device", explanation.device),
        ("backend", explanation.backend),
        ("error", f"{error:.2e} against float64, where rounding to bf16 alone gives {rounding:.2e}"),
        ("speed", f"{time_us:,.1f} us a call, {tflops:.4g} TFLOP/s"),
    ]
    return Report(data, tabulate(rows, tablefmt="plain") + ("" if ok else "\nThe result is wrong."), ok)


def random_operands(
    m: int, n: int, k: int, scaling: str, device: torch.device
) -> tuple[Quantized, Quantized]:
    """Seeded normal data, quantized as `a` and `b`."""
    generator = torch.Generator(device).manual_seed(0)
    named: dict[Block, str] = {block: name for name, block in GRANULARITIES.items()}
    a, b = (
        quantize(torch.randn(rows, k, generator=generator, device=device), named.get(block, block))
        for rows, block in zip((m, n), SCALINGS[scaling], strict=True)
    )
    return a, b.t()


def errors(result: torch.Tensor, a: Quantized, b: Quantized) -> tuple[float, float]:
    """The relative error of `result`, and that of the exact product rounded to the same dtype."""
    exact = dequantize(*a, torch.float64) @ dequantize(*b, torch.float64)
    error, rounding = (float((x - exact).norm() / exact.norm()) for x in (result, exact.to(result.dtype)))
    return error, rounding


def _time_us(call: Callable[[], object], device: torch.device) -> float:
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
