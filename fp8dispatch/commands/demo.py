"""Run a GEMM on built-in data, and print the backend chosen, its error and its speed."""

import argparse

from tabulate import tabulate

from fp8dispatch import explain, fp8_gemm
from fp8dispatch.commands import Report, add_gemm_arguments, add_shape_argument, devices
from fp8dispatch.commands.measuring import TOLERANCE, errors, random_operands, wall_us

SHAPES = {"cuda": (2048, 4096, 4096), "cpu": (256, 512, 512)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser, help=f"default: {SHAPES['cuda']} on a GPU, {SHAPES['cpu']} on a CPU")
    add_gemm_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    device, backend = devices()[0], arguments.backend
    m, n, k = arguments.shape or SHAPES[device.type]
    a, b = random_operands(m, n, k, arguments.scaling, device)
    error, rounding = errors(fp8_gemm(a, b, backend=backend), a, b)
    time_us = wall_us(lambda: fp8_gemm(a, b, backend=backend), device)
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
