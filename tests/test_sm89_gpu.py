"""The SM89 kernels on Ada, or from their PTX on a newer NVIDIA GPU.

A newer GPU checks their indexing and their barriers, but not Ada's accumulator.
"""

import itertools
from dataclasses import replace

import pytest

from fp8dispatch.device import described, probe
from fp8dispatch_backends.cutlass import Cutlass
from fp8dispatch_backends.cutlass.sm89.kernel import TILES
from tests import test_conformance
from tests.support import BF16, DEVICE, E4M3, E5M2, FP16, FP32, Case, Problem, run_every_route
from tests.test_every_offer import OPTIONS

pytestmark = pytest.mark.gpu

# The whole conformance suite, with the `backend` below.
globals().update({name: test for name, test in vars(test_conformance).items() if name.startswith("test_")})


def as_ada(device):
    return replace(described("sm89"), handle=device.handle)


class OnAda(Cutlass):
    """Serves GEMMs as if the GPU were an SM89."""

    preference = 4

    def needs(self, request, device):
        return super().needs(request, as_ada(device))

    def gemm(self, request, device):
        return super().gemm(request, as_ada(device))


@pytest.fixture
def backend(plant):
    if probe(DEVICE).capability < 89:
        pytest.skip("needs an NVIDIA GPU with FP8")
    plant("sm89", OnAda())
    return "sm89"


# Each is one main loop: (a scaling, another that it serves, the operands' formats).
LOOPS = [
    ("rowwise", "tensorwise", (E4M3, E4M3)),
    ("blockwise", "groupwise", (E4M3, E4M3)),
]
FINE_LOOPS = [
    ("blocks_of_64", "blocks_of_64", (E4M3, E5M2)),
    ("blocks_of_32", "128_by_32", (E5M2, E4M3)),
]
SHAPES = [(1, 70, 2200), (13, 331, 4368), (50, 136, 1100), (203, 421, 1424), (1100, 136, 144)]
KERNELS = [
    *itertools.product(TILES, LOOPS),
    *zip((TILES[0], TILES[1], TILES[2], TILES[4]), FINE_LOOPS + FINE_LOOPS[::-1], strict=True),
]


def run_tile(backend, tile, cases, frugal=False):
    def wanted(route):
        return route.offer.kernel.tile == tile

    assert sum(run_every_route(backend, Problem(case, frugal=frugal), wanted) for case in cases)


def name(value):
    return f"{value.family}{value.m}x{value.n}" if value in TILES else value[0]


@pytest.mark.every_offer
@pytest.mark.parametrize(("tile", "loop"), KERNELS, ids=name)
def test_every_tile(backend, tile, loop):
    outputs, cases = itertools.cycle((BF16, FP32, FP16, E4M3, FP32, E5M2, BF16)), []
    for shape, (bias, accumulate, unaligned, other) in itertools.product(SHAPES, OPTIONS):
        case = Case(*shape, loop[other], loop[2], next(outputs), BF16 if bias else None, a="padded")
        case = replace(case, accumulate=bool(accumulate) and case.out_dtype.itemsize > 1)
        layouts = {
            "vectors": "transposed" if other else "packed",
            "out": "odd_pitch" if unaligned else "padded",
        }
        cases.append(replace(case, **layouts))
    run_tile(backend, tile, cases)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("tile", "loop"), KERNELS, ids=name)
def test_every_tile_stays_inside_its_tensors(backend, tile, loop):
    cases = [Case(35, n, 656, loop[0], loop[2], BF16, BF16, accumulate=True) for n in (131, 136)]
    run_tile(backend, tile, cases, frugal=True)
