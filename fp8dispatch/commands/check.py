"""Test and time every backend on this device, and print a report to paste into an issue."""

import argparse
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from tqdm import tqdm

from fp8dispatch import Quantized, explain, fp8_gemm, quantize, registry
from fp8dispatch.commands import Report, add_device_argument, add_shapes_argument, info
from fp8dispatch.commands.measuring import TOLERANCE, errors, table, time_backends
from fp8dispatch.device import probe
from fp8dispatch.formats import OCP, WIDE, names
from fp8dispatch.grid import SCALINGS, Block
from fp8dispatch.quantization import granularity_of

GRIDS = SCALINGS | {"1x32 by 1x32": ((1, 32), (1, 32))}
SHAPES = ((1, 1024, 2048), (13, 331, 2192), (70, 200, 333), (1100, 1544, 656))
LONG_SUMS = ((8, 128, 16384), (192, 128, 16384))  # on same-sign data they show a short accumulator
TIMED = {"cuda": [(m, 4096, 4096) for m in (1, 16, 128, 1024, 4096)], "cpu": [(256, 512, 512)]}


class Case(NamedTuple):
    shape: tuple[int, int, int]
    scaling: str
    out_dtype: torch.dtype = torch.float32
    e5m2: bool = False  # as the format of `a`
    bias: bool = False
    accumulate: bool = False  # into a strided `out`
    same_sign: bool = False

    def __str__(self) -> str:
        options = [name for name in self._fields[3:] if getattr(self, name)]
        return ", ".join([f"{self.scaling} {self.shape} to {names(self.out_dtype)}", *options])


def cases() -> Iterator[Case]:
    for index, (scaling, shape) in enumerate(product(GRIDS, SHAPES)):
        yield Case(shape, scaling, WIDE[index % 3], index % 7 == 3, index % 5 < 2, index % 9 == 2)
    for scaling, shape in product(("rowwise", "blockwise"), LONG_SUMS):
        yield Case(shape, scaling, same_sign=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    add_shapes_argument(parser)


def run(arguments: argparse.Namespace) -> Report:
    handle, machine = arguments.device, info.run(arguments)
    tallies: dict[str, dict[str, Any]] = {
        name: {"backend": name, "right": 0, "wrong": 0, "not served": 0, "worst fp32 error": None}
        for name in registry.backends()
    }
    faults: list[str] = []
    for case in tqdm(list(cases()), "checking", unit="case"):
        a, b, added = _operands(case, handle, faults)
        for name, tally in tallies.items():
            try:
                judged = _errors(case, a, b, added, name)
            except RuntimeError as failure:
                fault = str(failure)
            else:
                if judged is None:
                    tally["not served"] += 1
                    continue
                error, rounding = judged
                fault = "" if error < rounding + TOLERANCE else f"a relative error of {error:.2e}"
                if case.out_dtype == torch.float32 and not fault:
                    tally["worst fp32 error"] = max(tally["worst fp32 error"] or 0.0, error)
            tally["wrong" if fault else "right"] += 1
            faults += [f"{name}, {case}: {fault}"] * bool(fault)
    timings, timing_faults = time_backends(
        arguments.shape or TIMED[handle.type], ("rowwise", "blockwise"), handle
    )
    faults += timing_faults
    ok = machine.ok and not faults
    text = [
        machine.text,
        f"Against float64, on {handle}:\n" + tabulate(tallies.values(), headers="keys", floatfmt=".1e"),
        "Microseconds:\n" + tabulate(table(timings), headers="keys"),
        "\n".join([*faults, "All is right." if ok else "Something is wrong."]),
    ]
    data = machine.data | {"conformance": list(tallies.values()), "timings": table(timings), "faults": faults}
    return Report(data, "```\n" + "\n\n".join(text) + "\n```", ok)


def _operands(
    case: Case, handle: torch.device, faults: list[str]
) -> tuple[Quantized, Quantized, torch.Tensor]:
    """`a`, `b`, and a bias followed by what `out` holds. The device must quantize as the CPU does."""
    generator, (m, n, k) = torch.Generator().manual_seed(0), case.shape
    e4m3, e5m2 = probe(handle).formats or OCP

    def side(rows: int, block: Block, dtype: torch.dtype) -> Quantized:
        # Rows of unlike sizes have unlike scales, so that a misplaced one shows.
        values = (torch.rand if case.same_sign else torch.randn)(rows, k, generator=generator)
        values *= 1 + torch.rand(rows, 1, generator=generator)
        there, here = (quantize(x, granularity_of(block), dtype=dtype) for x in (values.to(handle), values))
        if not all(torch.equal(x.float().cpu(), y.float()) for x, y in zip(there, here, strict=True)):
            faults.append(
                f"quantize, {granularity_of(block)} {rows, k} to {names(dtype)}: not the CPU's bytes"
            )
        return there

    block_a, block_b = GRIDS[case.scaling]
    a, b = side(m, block_a, e5m2 if case.e5m2 else e4m3), side(n, block_b, e4m3)
    return a, b.t(), (k**0.5 * torch.randn(1 + m, n + 3, generator=generator)).to(handle, case.out_dtype)


def _errors(
    case: Case, a: Quantized, b: Quantized, added: torch.Tensor, backend: str
) -> tuple[float, float] | None:
    """Those of a backend's result, or None if it does not serve the case."""
    n = case.shape[1]
    bias, held = added[0, :n], added[1:, :n]
    options: dict[str, Any] = {
        "bias": bias if case.bias else None,
        "out_dtype": case.out_dtype,
        "backend": backend,
    }
    if case.accumulate:
        options |= {"out": added.clone()[1:, :n], "accumulate": True}
    if explain(a, b, **options).backend is None:
        return None
    return errors(
        fp8_gemm(a, b, **options), a, b, case.bias * bias.double() + case.accumulate * held.double()
    )
