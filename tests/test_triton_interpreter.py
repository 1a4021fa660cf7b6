"""The Triton kernels in Triton's interpreter, against float64.

Triton reads TRITON_INTERPRET when it is imported, so each check runs in a process of its own.
"""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8dispatch import explain, fp8_gemm, registry
from fp8dispatch.device import described
from fp8dispatch.formats import OCP, to_fp8
from fp8dispatch_backends.triton import Triton, planning
from tests.support import (
    BF16,
    CPU,
    E4M3,
    E5M2_FNUZ,
    FORMATS,
    FP16,
    FP32,
    GRIDS,
    LAYOUTS,
    SCALINGS,
    Case,
    Problem,
    run_every_route,
)


class Hopper(Triton):
    """An H100's tiles on FP8 operands, whose small integers the interpreter reads correctly."""

    def needs(self, request, device):
        return replace(super().needs(request, device), formats=OCP)

    def gemm(self, request, device):
        return super().gemm(request, replace(described("sm90"), handle=CPU))


def every_hopper_tile():
    registry.backends()["hopper"], seen = Hopper(), set()

    def note(route):
        seen.add((route.offer.kernel.tile, route.offer.schedule.splits > 1))
        return True

    cases = [
        *(Case(*shape, x, bias=FP16) for x in SCALINGS[1:] for shape in ((5, 70, 1040), (260, 136, 144))),
        *(Case(m, 130, 1040, "blockwise", accumulate=True, out="padded") for m in (20, 70)),
        Case(130, 260, 1040, "tensorwise", fast_accum=True, scale_dtype=float, a="padded"),
        Case(260, 130, 144, "block_by_group", bias=BF16),
        Case(130, 130, 80, "blocks_of_32"),
        Case(2100, 70, 16, "bands_of_rows"),  # more than one band of tiles
    ]
    for case in cases:
        run_every_route("hopper", Problem(case, CPU), note)
    planning.FEWEST_REUSES, planning.WORTH_TRANSPOSING = 1, {1: 1, 2: 1}
    for scaling in ("blockwise", "groupwise"):
        assert run_every_route("hopper", Problem(Case(70, 136, 400, scaling), CPU))
    assert seen == {(x, split) for x in planning.HOPPER_TILES for split in (False, not x.twin)}


def every_option():
    base = Case(40, 72, 144)
    cases = [
        *(replace(base, scaling=scaling, n=136) for scaling in GRIDS),
        *(replace(base, a=x, b=x, vectors=x, out=x, scaling="groupwise", bias=FP32) for x in LAYOUTS),
        *(replace(base, out_dtype=x, bias=BF16, accumulate=True) for x in (BF16, FP16, FP32)),
        *(Case(3, 520, 1025, "blockwise", out_dtype=x, bias=FP32) for x in (FP16, E4M3)),
        replace(base, scaling="tensorwise", scale_dtype=float, out_dtype=E5M2_FNUZ, formats=FORMATS[1:3]),
        replace(base, values="same_sign", scaling="blockwise"),
        Case(1, 1, 1),
    ]
    for case in cases:
        assert run_every_route("triton", Problem(case, CPU))
    arguments = Problem(base, CPU).arguments()
    assert explain(**arguments).backend == "emulate", "the interpreter must run only when it is forced"

    # The bias carries chosen values to the output: each FP8 value, each tie, and their neighbours.
    for dtype in FORMATS:
        exact = torch.arange(256, dtype=torch.uint8).view(dtype).float()
        ordered = exact[exact.isfinite()].sort().values
        values = torch.cat(
            [exact, (ordered[1:] + ordered[:-1]) / 2, 1.1 * ordered, torch.tensor([1e-40, 3e38])]
        )
        values = torch.cat([values, *(values.nextafter(torch.tensor(x)) for x in (-torch.inf, torch.inf))])
        a, b = torch.zeros(1, 16).to(E4M3), torch.zeros(len(values), 16).to(E4M3).t()
        for divisor in (1.0, 0.3):
            got = fp8_gemm(a, b, 1.0, 1.0, bias=values, out_dtype=dtype, out_scale=divisor, backend="triton")
            sums = values + 0.0
            expected = to_fp8(sums / torch.tensor(divisor), sums, dtype)
            assert torch.equal(got[0].view(torch.uint8), expected.view(torch.uint8)), (dtype, divisor)


@pytest.mark.parametrize("check", [every_hopper_tile, every_option])
def test_in_the_interpreter(check):
    run_interpreted(check)


def mend_broadcasts():
    """The interpreter gives a comparison its operands' type, and refuses the broadcast of that as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat
    InterpreterBuilder.create_splat = lambda self, kind, x: splat(
        self, kind, TensorHandle(x.data, int1) if x.data.dtype == bool else x
    )


def run_interpreted(check):
    pytest.importorskip("triton")
    code = f"import {__name__} as own, {check.__module__} as checks; own.mend_broadcasts(); "
    code += f"checks.{check.__name__}()"
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
