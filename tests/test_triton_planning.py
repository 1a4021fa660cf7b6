"""What the `triton` backend offers, and what it says when it cannot run."""

import importlib.util
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fp8dispatch.device import described
from fp8dispatch_backends.triton import Triton, interpreting
from tests.support import BF16, E4M3, E4M3_FNUZ, E5M2, GRIDS, SCALINGS, Case, routes_of

pytestmark = pytest.mark.skipif(interpreting(), reason="TRITON_INTERPRET is set")
GPUS = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "gfx90a", "gfx942", "gfx950"]


def best(case, target="sm90"):
    return min(routes_of("triton", case, target), key=lambda route: route.cost)


@pytest.mark.parametrize("target", GPUS)
def test_every_gpu_has_an_offer_for_every_grid_and_shape(target):
    for scaling in GRIDS:
        for shape in [(1, 1, 1), (17, 4096, 333), (33, 5, 9000), (65, 65, 256), (70000 * 128, 300, 256)]:
            assert best(Case(*shape, scaling), target).device_us > 0


@pytest.mark.parametrize("scaling", SCALINGS)
def test_one_weight_needs_few_kernels(scaling):
    rows = [*range(1, 70), *range(70, 8193, 61)]
    cases = [Case(m, 4096, 4096, scaling, out_dtype=BF16) for m in rows]
    kernels = {route.offer.kernel for case in cases for route in routes_of("triton", case, "sm90")}
    assert len(kernels | {kernel.out for kernel in kernels}) <= 12


def test_few_rows_over_a_narrow_weight_split_k_along_its_blocks():
    offer = best(Case(8, 512, 12800, "blockwise")).offer
    splits, length = offer.schedule.splits, offer.schedule.per_split
    assert offer.kernel.tile.swap and splits > 1
    assert length % 128 == 0 and (splits - 1) * length < 12800 <= splits * length


@pytest.mark.parametrize(
    ("target", "formats", "types"),
    [
        ("sm90", (E4M3, E4M3), "fp8e4nv"),
        ("sm90", (E4M3, E4M3_FNUZ), "bf16"),
        ("sm80", (E4M3, E4M3), "bf16"),
        ("gfx942", (E4M3, E4M3_FNUZ), "fp8e4b8"),
        ("gfx950", (E4M3_FNUZ, E4M3), "bf16"),
    ],
)
def test_both_operands_come_in_a_form_that_the_gpu_multiplies(target, formats, types):
    kernel = best(Case(64, 64, 64, formats=formats), target).offer.kernel
    assert kernel.a_type == kernel.b_type == types


@pytest.mark.parametrize(
    ("case", "copied"),
    [
        (Case(4096, 4096, 8192, "groupwise"), ["scale_a", "scale_b"]),
        (Case(8192, 8192, 8192, "blockwise"), ["scale_a"]),
        (Case(8192, 8192, 8192, "rowwise"), []),
        (Case(512, 512, 512, "groupwise"), []),
        (Case(16, 2**17, 2**16, "blockwise"), []),
    ],
    ids=str,
)
def test_scales_of_rows_are_transposed_for_large_products(case, copied):
    # Either layout of a grid may come first, so both are tried.
    stagings = [best(replace(case, vectors=layout)).staging for layout in ("packed", "transposed")]
    assert sorted(note for x in stagings for note in x.notes) == [f"rearranges {x}" for x in copied]
    for staging in stagings:
        assert all(getattr(staging.inner, name[-1]).scale.strides[0] == 1 for name in copied)


def test_a_cpu_and_sizes_past_32_bits_are_declined():
    assert not routes_of("triton", Case(1, 1, 1), "cpu")
    assert not routes_of("triton", Case(2**31, 1, 16), "sm90")
    assert routes_of("triton", Case(2**30, 1, 16), "sm90")


def test_mixed_formats_are_widened_on_rdna4():
    request = best(Case(64, 64, 64, formats=(E5M2, E4M3))).staging.outer
    assert Triton().needs(request, replace(described("gfx950"), arch="gfx1201")).formats == (BF16,)


def test_missing_software_comes_with_its_command(monkeypatch):
    h100 = described("sm90")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", "cc")
    assert Triton().missing(h100) is None
    monkeypatch.delenv("CC")
    assert "gcc" in Triton().missing(h100).command
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "fp8dispatch[triton]" in Triton().missing(h100).command
    assert "ROCm" in Triton().missing(described("gfx942")).command


def test_planning_does_not_import_triton():
    code = """
import sys
from fp8dispatch.device import described
from fp8dispatch_backends.triton import Triton
from tests.support import Case, routes_of
Triton().missing(described("sm90"))
assert routes_of("triton", Case(8, 8, 8), "sm90") and "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
