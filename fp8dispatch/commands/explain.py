"""Say which backend and kernel would serve a GEMM, and why, without running it."""

import argparse

import torch

from fp8dispatch.commands import DTYPES, Report, add_gemm_arguments, devices, size
from fp8dispatch.device import TARGETS, described, probe
from fp8dispatch.explanation import explain
from fp8dispatch.formats import FP8
from fp8dispatch.grid import SCALINGS, Block, grid_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for axis, meaning in (("M", "rows of a"), ("N", "columns of b"), ("K", "the axis that is summed")):
        parser.add_argument(axis, type=size, help=meaning)
    add_gemm_arguments(parser)
    parser.add_argument("--target", help=f"in place of this machine's device: {', '.join(TARGETS)}")
    for side in "ab":
        parser.add_argument(f"--{side}-dtype", choices=DTYPES, help="default: the device's own e4m3")
    parser.add_argument("--out-dtype", choices=DTYPES, default="bf16", help="default: %(default)s")
    parser.add_argument("--bias", action="store_true", help="add a bf16 bias")
    parser.add_argument("--accumulate", action="store_true", help="add to an existing output")
    parser.add_argument("--fast-accum", action="store_true", help="permit the short accumulator")


def run(arguments: argparse.Namespace) -> Report:
    target = devices()[0] if arguments.target is None else arguments.target
    e4m3 = (probe(target) if isinstance(target, torch.device) else described(target)).e4m3
    m, n, k, out_dtype = arguments.M, arguments.N, arguments.K, DTYPES[arguments.out_dtype]
    block_a, block_b = SCALINGS[arguments.scaling]
    a, scale_a = _operand((m, k), DTYPES.get(arguments.a_dtype, e4m3), block_a)
    b, scale_b = _operand((n, k), DTYPES.get(arguments.b_dtype, e4m3), block_b)
    explanation = explain(
        a,
        b.t(),
        scale_a,
        None if scale_b is None else scale_b.t(),
        bias=_meta((n,), torch.bfloat16) if arguments.bias else None,
        out=_meta((m, n), out_dtype),
        out_scale=_meta((), torch.float32) if out_dtype in FP8 else None,
        accumulate=arguments.accumulate,
        scaling=arguments.scaling,
        fast_accum=arguments.fast_accum,
        backend=arguments.backend,
        target=target,
    )
    data = {
        "device": str(explanation.device),
        "backend": explanation.backend,
        "preparation": explanation.preparation,
        "backends": explanation.rows(),
    }
    return Report(data, str(explanation), explanation.backend is not None)


def _operand(
    shape: tuple[int, int], dtype: torch.dtype, block: Block
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return _meta(shape, dtype), _meta(grid_shape(shape, block), torch.float32) if dtype in FP8 else None


def _meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
