"""Compile ahead the kernels that GEMMs with the given weights will use, for every M up to a limit."""

import argparse
import re

from tabulate import tabulate

from fp8dispatch.commands import DTYPES, Report, add_backend_argument, add_device_argument, size
from fp8dispatch.device import probe
from fp8dispatch.formats import FP8, WIDE
from fp8dispatch.grid import SCALINGS
from fp8dispatch.warming import MOST_ROWS, warmup


def weight(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX,](\d+)", text)):
        raise argparse.ArgumentTypeError(f"a weight is N by K, such as 6144x4096, not {text}")
    return size(match[1]), size(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fp8, wide = ([name for name, dtype in DTYPES.items() if dtype in kind] for kind in (FP8, WIDE))
    parser.add_argument("weights", nargs="+", type=weight, metavar="NxK", help="the shape of each weight")
    parser.add_argument("--rows", type=size, default=MOST_ROWS, help="the largest M; default: %(default)s")
    parser.add_argument(
        "--scaling", nargs="+", choices=SCALINGS, default="rowwise", help="default: %(default)s"
    )
    parser.add_argument("--a-dtype", choices=DTYPES, default="bf16", help="default: %(default)s")
    parser.add_argument("--b-dtype", choices=fp8, help="default: the device's own e4m3")
    parser.add_argument("--out-dtype", choices=wide, help="default: that of an unquantized a, else bf16")
    parser.add_argument("--bias", action="store_true", help="the calls add a bias")
    parser.add_argument("--fast-accum", action="store_true", help="the calls permit the short accumulator")
    add_backend_argument(parser)
    parser.add_argument(
        "--workers", type=size, help="kernels to compile at once; default: the cores, up to 16"
    )
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> Report:
    warmed = warmup(
        arguments.weights,
        arguments.rows,
        scaling=arguments.scaling,
        a_dtype=DTYPES[arguments.a_dtype],
        b_dtype=DTYPES.get(arguments.b_dtype),
        out_dtype=DTYPES.get(arguments.out_dtype),
        bias=arguments.bias,
        fast_accum=arguments.fast_accum,
        backend=arguments.backend,
        device=arguments.device,
        workers=arguments.workers,
    )
    device, rows = probe(arguments.device), [kernel._asdict() for kernel in warmed]
    text = f"{tabulate(rows, headers='keys')}\n{len(rows)} kernels are ready on {device}."
    return Report({"device": str(device), "kernels": rows}, text)
