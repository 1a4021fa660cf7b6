"""The grouped Triton kernel in the interpreter, and compiled for GPUs that are not here."""

import re
from dataclasses import replace

import pytest

from fp8dispatch import registry
from fp8dispatch_backends.triton import planning
from tests.grouped.support import GroupedCase, GroupedProblem, along_k, divisions, routes_of, run_every_route
from tests.support import BF16, CPU, E4M3, FP16, FP32
from tests.test_triton_compile import INSTRUCTIONS, compiled, pytestmark  # noqa: F401
from tests.test_triton_interpreter import Hopper, run_interpreted

LARGE = GroupedCase(8192, 4096, 4096, "blockwise", out_dtype=BF16, offsets=(0,) * 8)
FEW_ROWS = replace(LARGE, m=8, scaling="rowwise")
GRADIENT = along_k(4096, 4096, 8192, out_dtype=BF16, offsets=(0,) * 8)


def every_tile_and_option():
    registry.backends()["hopper"], seen = Hopper(), set()

    def note(route):
        seen.add(route.offer.kernel.tile)
        return True

    small = GroupedCase(30, 72, 144, bias=FP16, offsets=(3, 3, 25))
    cases = [
        *divisions(small),
        replace(small, m=60, scaling="blockwise", accumulate=True, gap=1),
        replace(small, m=300, n=136, scaling="blockwise", offsets=(140, 141, 290)),
        replace(small, m=280, n=136, fast_accum=True, bias=FP32, offsets=(1, 150)),
        replace(small, scaling="tensorwise", scale_a_per_group=True, out_dtype=E4M3),
        replace(
            small, scaling="block_by_group", m=140, b="transposed", vectors="transposed", offsets=(5, 139)
        ),
        replace(small, m=12, n=8, k=16, offsets=(*[0] * 100, 4, *[2] * 200, 7, *[7] * 210, 11)),
        along_k(70, 72, 512, offsets=(128, 128, 384)),
        along_k(8, 72, 384, "rowwise", offsets=(256, -128, 1024)),
    ]
    for case in cases:
        assert run_every_route("hopper", GroupedProblem(case, CPU), note)
    assert seen == set(planning.HOPPER_TILES)
    assert run_every_route("triton", GroupedProblem(replace(small, k=131, gap=1), CPU))


def test_in_the_interpreter():
    run_interpreted(every_tile_and_option)


def variants(target, case):
    return [route.offer.kernel for route in routes_of("triton", case, target)]


@pytest.mark.parametrize(
    ("target", "case"),
    [
        *(("sm90", case) for case in (LARGE, replace(LARGE, scaling="rowwise"), FEW_ROWS, GRADIENT)),
        *((target, LARGE) for target in ("sm80", "sm89", "sm100", "gfx942")),
        ("sm120", FEW_ROWS),
        ("gfx950", GRADIENT),
    ],
    ids=str,
)
def test_it_compiles_to_tensor_core_code_without_spills(target, case, tmp_path):
    assembly, _ = compiled(variants(target, case)[-1], target, tmp_path)
    assert re.search(INSTRUCTIONS[target], assembly)
    if target == "sm90":  # the previous kernel may be the one that writes the offsets
        assert re.search(r"griddepcontrol\.wait|ld\.global|cp\.async", assembly)[0] == "griddepcontrol.wait"
