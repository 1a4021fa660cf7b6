"""The commands of the command line, and what they share.

A command is a module listed in `cli.COMMANDS`. Its docstring is its help, and it has
``add_arguments(parser)`` and ``run(arguments) -> Report``.
"""

import argparse
from typing import Any, NamedTuple

import torch

from fp8dispatch.formats import FP8, WIDE, names
from fp8dispatch.grid import SCALINGS

DTYPES = dict(zip(("bf16", "fp16", "fp32"), WIDE, strict=True)) | {
    names(dtype).removeprefix("float8_"): dtype for dtype in FP8
}


class Report(NamedTuple):
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    text: str
    ok: bool = True


def devices() -> list[torch.device]:
    """This machine's GPUs, or else its CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)] or [torch.device("cpu")]


def size(text: str) -> int:
    """An argparse type for the length of an axis."""
    if not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"a size must be at least 1 and under 2^31, not {text}")
    return int(text)


def add_gemm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scaling", choices=SCALINGS, default="rowwise", help="default: %(default)s")
    add_backend_argument(parser)


def add_backend_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="force a backend; default: FP8DISPATCH_BACKEND, else auto")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    choices = {str(handle): handle for handle in devices()}

    def device(text: str) -> torch.device:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"this machine has {', '.join(choices)}, not {text}")
        return choices[text]

    parser.add_argument("--device", type=device, default=next(iter(choices)), help="default: %(default)s")


def add_shape_argument(parser: argparse.ArgumentParser, **options: Any) -> None:
    parser.add_argument("--shape", nargs=3, type=size, metavar=("M", "N", "K"), **options)


def add_shapes_argument(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(
        parser, action="append", help="a GEMM to time in place of the built-in ones; may be repeated"
    )
