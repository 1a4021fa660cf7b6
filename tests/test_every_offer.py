"""Conformance of every kernel and schedule that a backend offers here, not only those that get chosen.

A test is one tile in one kind of main loop, so it compiles about one kernel. Operand formats and
output dtypes are spread over the tiles; options that are set at launch are combined pairwise on each.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from fp8dispatch import registry
from fp8dispatch.device import described, probe
from fp8dispatch_backends.cutlass.sm90 import model
from fp8dispatch_backends.cutlass.sm90.kernel import Variant
from tests.support import (
    BACKENDS,
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    Case,
    Problem,
    routes_of,
    run_every_route,
)
from tests.test_overlap import on_hopper

SHAPES = [(1, 520, 2200), (13, 331, 2192), (27, 424, 1424), (50, 424, 1100), (203, 421, 1424)]

# (scaling, another that the same main loop may serve, fast_accum)
MAIN_LOOPS = [
    ("rowwise", "tensorwise", False),
    ("rowwise", "tensorwise", True),
    ("blockwise", "blockwise", False),
    ("groupwise", "groupwise", False),
]
TYPES = [
    ((E4M3, E4M3), BF16),
    ((E5M2, E4M3), FP32),
    ((E4M3, E4M3), FP16),
    ((E4M3, E5M2), BF16),
    ((E4M3, E4M3), E4M3),
    ((E5M2, E5M2), FP32),
]
# (bias, accumulate, an out that is not aligned, the other scaling or transposed scales): all pairs occur.
OPTIONS = [(0, 0, 0, 0), (0, 1, 1, 1), (1, 0, 1, 1), (1, 1, 0, 1), (1, 1, 1, 0)]
TYPE_NAME = re.compile(r"(torch\.)?((float8_)?e\dm\d(fn)?(uz)?|b?float\d+|[bf][fp]\d\d)")


def all_tiles():
    """SM90 offers each weight only some of its tiles."""
    return mock.patch.object(model, "MOST_TILED", math.inf)


@functools.cache
def tile_of(kernel):
    return " ".join(TYPE_NAME.sub("", str(kernel)).split())


def cases(main_loop, types, device):
    # More tiles of 128 x 256 than the device has processors, so that a persistent kernel loops.
    side = 128 * math.ceil(math.sqrt(2.1 * device.processors))
    shapes = [*SHAPES, (side + 52, side + 8, 400)]
    (*scalings, fast_accum), (formats, out_dtype) = main_loop, types
    for shape, (bias, accumulate, unaligned, other) in itertools.product(shapes, OPTIONS):
        yield replace(
            Case(*shape, scalings[other], formats, out_dtype, fast_accum=fast_accum, a="padded", b="padded"),
            bias=BF16 if bias else None,
            accumulate=bool(accumulate) and out_dtype != E4M3,
            vectors="transposed" if other else "packed",
            out="odd_pitch" if unaligned else "padded",
        )


def tiles(backend, main_loop):
    """For each tile, and each choice of types that has it, the cases for which it is offered."""
    found = defaultdict(lambda: defaultdict(list))
    for types in TYPES:
        for case in cases(main_loop, types, probe(DEVICE)):
            for tile in {tile_of(route.offer.kernel) for route in routes_of(backend, case)}:
                found[tile][types].append(case)
    return sorted(found.items())


def every_tile():
    turn = itertools.count()
    for backend, main_loop in itertools.product(BACKENDS, MAIN_LOOPS):
        if registry.backends()[backend].missing(probe(DEVICE)) is None:
            for tile, by_types in tiles(backend, main_loop):
                chosen = list(by_types.values())[next(turn) % len(by_types)]
                name = f"{backend}-{main_loop[0]}{'-fast' * main_loop[2]}-{tile}"
                yield pytest.param(backend, tile, chosen, id=name)


with all_tiles():
    TILES = list(every_tile())


def run_tile(backend, case, tile, wanted=lambda schedule: True):
    with all_tiles():
        return run_every_route(
            backend, Problem(case), lambda x: tile_of(x.offer.kernel) == tile and wanted(x.offer.schedule)
        )


@pytest.mark.every_offer
@pytest.mark.parametrize(("backend", "tile", "offered_for"), TILES)
def test_every_schedule_of_a_tile(backend, tile, offered_for):
    for case in offered_for:
        assert run_tile(backend, case, tile)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("backend", "tile", "offered_for"), [x for x in TILES if x.values[0] == "cutlass"])
def test_a_tile_keeps_to_its_memory(backend, tile, offered_for):
    """The longest K and the most tiles, so that every buffer in shared memory is used again."""
    for case in {max(offered_for, key=size) for size in (lambda x: x.k, lambda x: x.m * x.n)}:
        assert run_tile(backend, case, tile)


SWAPPING = [
    x for sums in ("promoted", "fast") for x in model.tiled_kernels(Variant(E4M3, E4M3, BF16, False, sums))
]


@pytest.mark.gpu
@pytest.mark.sanitizer
@on_hopper
@pytest.mark.parametrize(("index", "kernel"), list(enumerate(SWAPPING)), ids=str)
def test_a_tile_with_swapped_operands(index, kernel):
    """Only a 16-bit `out` that TMA can address allows it, which few of the pairs above have."""
    plain = Case(203, 424, 1424, out_dtype=BF16, fast_accum=kernel.variant.sums == "fast", out="padded")
    for shape, bias in ({}, index % 2 == 0), ({"m": 2229, "n": 2184, "k": 400}, index % 2 == 1):
        scaling = "tensorwise" if index % 4 < 2 and shape else "rowwise"
        case = replace(plain, **shape, scaling=scaling, bias=FP32 if bias else None)
        assert run_tile("cutlass", case, tile_of(kernel), lambda schedule: schedule.swapped)


@pytest.mark.gpu
@pytest.mark.sanitizer
@on_hopper
@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("m", "n"), [(9, 34100), (20, 26000), (40, 17500)])
def test_a_block_streams_several_tiles_in_turn(m, n, scaling):
    problem = Problem(Case(m, n, 656, scaling, bias=BF16))
    assert run_every_route("cutlass", problem, lambda route: route.offer.schedule.turns > 1)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("scaling", "fast_accum"), [("rowwise", True), ("blockwise", False)])
def test_tiles_are_taken_in_several_bands(scaling, fast_accum):
    """The last band is lower than the others, and warpgroups that take turns get several tiles each."""
    case = Case(4700, 2000, 8192, scaling, out_dtype=BF16, fast_accum=fast_accum)
    assert run_every_route("cutlass", Problem(case), lambda route: route.offer.kernel.tiled)


@pytest.mark.gpu
@on_hopper
def test_a_kernel_that_lingers():
    problem = Problem(Case(203, 424, 5200, "blockwise", out_dtype=BF16))
    assert run_every_route("cutlass", problem, lambda route: route.offer.schedule.lingers)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_the_shapes_reach_every_tile(backend, target):
    def offered(cases):
        return {tile_of(route.offer.kernel) for case in cases for route in routes_of(backend, case, target)}

    for main_loop in MAIN_LOOPS:
        shapes = itertools.product(
            (1, 5, 16, 24, 40, 64, 100, 128, 200, 512, 4096), (576, 28672), (512, 14336)
        )
        wanted = (Case(*x, main_loop[0], out_dtype=BF16, fast_accum=main_loop[2]) for x in shapes)
        with all_tiles():
            assert offered(wanted) - offered(cases(main_loop, TYPES[0], described(target))) == set()
