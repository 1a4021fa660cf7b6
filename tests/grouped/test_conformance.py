"""Every backend gives the same right answers to grouped calls, with every kernel that it offers."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from fp8dispatch import fp8_grouped_gemm, registry
from fp8dispatch.device import probe
from tests.grouped.support import (
    GroupedCase,
    GroupedProblem,
    along_k,
    divisions,
    ends_of,
    routes_of,
    run_every_route,
    spans,
)
from tests.support import (
    BACKENDS,
    BF16,
    DEVICE,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    FP16,
    FP32,
    GRIDS,
    LAYOUTS,
    assert_equal,
    rounded,
    skip_if_declined,
)
from tests.test_every_offer import tile_of
from tests.test_overlap import on_hopper

BASE = GroupedCase(70, 200, 336, out_dtype=BF16, offsets=(9, 9, 10, 47, 66))
USABLE = [name for name in BACKENDS if registry.backends()[name].missing(probe(DEVICE)) is None]


def scattered(count, rows):
    return tuple(sorted(random.Random(count).choices(range(rows + 1), k=count)))


CASES = [
    *(replace(BASE, scaling=scaling) for scaling in GRIDS),
    replace(BASE, scaling="tensorwise", scale_a_per_group=True),
    replace(BASE, scaling="tensor_by_row", scale_a_per_group=True, scale_dtype=BF16, gap=1),
    replace(BASE, scaling="tensorwise", scale_dtype=float),
    *(replace(BASE, scaling="blockwise", a=x, b=x, vectors=x, out=x, bias=BF16) for x in LAYOUTS),
    *(replace(BASE, b=x, vectors=x, out=x) for x in LAYOUTS[1:]),
    *(replace(BASE, scaling=x, gap=3, bias=FP32) for x in ("rowwise", "blockwise")),
    *(replace(BASE, out_dtype=x, bias=x, accumulate=True) for x in (BF16, FP32)),
    replace(BASE, out_dtype=FP16, bias=torch.float64, out=None),
    replace(BASE, out_dtype=E4M3, bias=BF16),
    replace(BASE, scale_dtype=torch.float8_e8m0fnu),
    *(replace(BASE, formats=x, gap=1) for x in ((E5M2, E4M3), (E4M3_FNUZ, E4M3))),
    replace(BASE, fast_accum=True),
    *(replace(BASE, n=n, k=k, scaling=x) for n, k in ((1, 1), (131, 257)) for x in ("rowwise", "blockwise")),
    *(replace(BASE, m=m, n=n, k=k, bias=BF16) for m, n, k in ((0, 8, 16), (70, 0, 16), (70, 8, 0))),
    *(replace(BASE, k=4096, scaling=x, values="same_sign", out_dtype=FP32) for x in ("rowwise", "blockwise")),
    *(replace(BASE, m=1, offsets=offsets) for offsets in ((1,), (0, 0, 1, 1))),
    *(replace(BASE, m=600, n=48, k=32, offsets=scattered(x, 590)) for x in (1, 32, 33, 255, 256, 257, 1100)),
    replace(BASE, m=600, n=48, k=32, offsets=(500, *range(299), 550)),  # an early offset hides later ones
    replace(BASE, m=9, n=1040, k=2064, b="transposed", offsets=(4, 9)),  # each group is worth a copy kernel
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_case(backend, case):
    skip_if_declined(
        backend, **case.arguments(DEVICE, lambda name, shape, dtype: torch.empty(shape, dtype=dtype))
    )
    problem = GroupedProblem(case)
    problem.check(fp8_grouped_gemm(**problem.arguments(backend=backend)))


@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_stays_in_its_group(backend, scaling):
    case = replace(BASE, scaling=scaling)
    problem = GroupedProblem(case)
    arguments, expected = problem.arguments(backend=backend), rounded(problem.expected, BF16)
    skip_if_declined(**arguments)
    groups = spans(case.offsets, case.m)
    for rows in groups[2], slice(case.offsets[-1], None):
        arguments["a"][rows] = arguments["scale_a"][rows] = torch.nan
    for group in 1, 3:  # the first is empty
        arguments["b"][group] = arguments["scale_b"][group] = torch.nan
    expected[groups[2]] = expected[groups[3]] = torch.nan
    assert_equal(fp8_grouped_gemm(**arguments), expected)


def by_tile(backend, cases):
    found = defaultdict(list)
    for case in cases:
        for tile in {tile_of(route.offer.kernel) for route in routes_of(backend, case)}:
            found[tile].append(case)
    return sorted(found.items())


def every_tile(loops):
    for backend, (name, cases) in itertools.product(USABLE, loops.items()):
        for tile, offered_for in by_tile(backend, cases):
            yield pytest.param(backend, tile, offered_for, id=f"{backend}-{name}-{tile}")


def along_m(scaling):
    """Groups from a few rows to several tiles, and more tiles than a GPU has processors."""
    plain = replace(BASE, n=264, k=400, scaling=scaling, b="padded", out="padded")
    cases = [case for m in (12, 100, 230, 1300) for case in divisions(replace(plain, m=m))]
    cases = [replace(case, bias=BF16) if index % 3 == 1 else case for index, case in enumerate(cases)]
    many = [replace(plain, m=m, n=520, k=272, offsets=scattered(70, m - 20)) for m in (300, 6000)]
    return [*cases, *(replace(case, accumulate=True) for case in cases[2::5]), *many]


def weight_gradients(scaling):
    kinds = [ends_of(128, 0, 640, 256), ends_of(0, 384, 0, 0), (512, 128, -128, 2**30)]
    shapes = [(24, 72), (200, 264), (1160, 648)]
    return [along_k(*x, 1024, scaling, out_dtype=BF16, offsets=offsets) for x in shapes for offsets in kinds]


LOOPS = {name: along_m(name) for name in ("rowwise", "blockwise")}
LOOPS |= {f"k-{name}": weight_gradients(name) for name in ("rowwise", "groupwise")}


@pytest.mark.every_offer
@pytest.mark.parametrize(("backend", "tile", "cases"), list(every_tile(LOOPS)))
def test_every_schedule_of_a_tile(backend, tile, cases):
    for case in cases:
        assert run_every_route(backend, GroupedProblem(case), lambda x: tile_of(x.offer.kernel) == tile)


@pytest.mark.gpu
@pytest.mark.sanitizer
@on_hopper
@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
def test_clusters_take_many_short_tiles_on_demand(scaling):
    """Each takes more tiles than it holds tickets, and its loads run as many tiles ahead as it has stages."""
    problem = GroupedProblem(
        replace(BASE, m=9000, n=1544, k=128, scaling=scaling, offsets=scattered(200, 8990))
    )
    wanted = lambda x: x.offer.schedule.on_demand and x.offer.kernel.tile.q == 128  # noqa: E731
    assert run_every_route("cutlass", problem, wanted)


RAGGED = {x: divisions(replace(BASE, m=333, n=136, k=144, scaling=x)) for x in ("rowwise", "blockwise")}
RAGGED["few"] = divisions(replace(BASE, m=21, n=136, k=144, scaling="blockwise", bias=BF16))
RAGGED["k"] = weight_gradients("groupwise")[3:6]


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("backend", USABLE)
def test_no_offsets_reach_out_of_bounds(backend, name):
    if not (routes := routes_of(backend, RAGGED[name][0])):
        pytest.skip(f"{backend} declines")
    best = min(routes, key=lambda route: route.cost).offer.kernel
    for case in RAGGED[name]:
        assert run_every_route(backend, GroupedProblem(case, frugal=True), lambda x: x.offer.kernel == best)
