"""When the hip backend is chosen, and with which kernel. This needs no toolchain."""

import importlib.metadata
import itertools

import pytest
import torch

from fp8dispatch import explain
from fp8dispatch.device import described
from fp8dispatch_backends.hip import Hip
from tests.support import BF16, E4M3_FNUZ, FNUZ, FP16, META, SCALINGS, Case
from tests.test_routing import WEIGHTS

NATIVE = (E4M3_FNUZ, E4M3_FNUZ)


def explained(case, **options):
    return explain(**case.arguments(), target="gfx942", **options)


@pytest.mark.parametrize(
    ("scaling", "out_dtype", "backend"),
    [
        ("tensorwise", BF16, "torch"),
        ("rowwise", BF16, "torch"),
        ("blockwise", BF16, "hip"),
        ("groupwise", FP16, "hip"),
        ("blocks_of_32", BF16, "triton"),
    ],
)
def test_it_serves_what_the_vendors_library_lacks(scaling, out_dtype, backend):
    assert explained(Case(512, 512, 512, scaling, NATIVE, out_dtype)).backend == backend


@pytest.mark.parametrize("scaling", SCALINGS)
def test_ordinary_calls_need_no_copy(scaling):
    for m, (n, k), formats in itertools.product((1, 777), WEIGHTS, (NATIVE, FNUZ)):
        case = Case(
            m, n, k, scaling, formats, FP16, BF16, accumulate=True, vectors="transposed", out="odd_pitch"
        )
        assert explained(case, backend="hip").route.staging.notes == [], case


def test_few_rows_split_k_and_many_get_a_large_tile():
    few, many = (explained(Case(m, 2112, 7168, "blockwise", NATIVE)).route.offer for m in (1, 8192))
    assert (few.kernel.tile.m, many.schedule.splits) == (16, 1)
    assert few.schedule.splits > 1
    assert many.kernel.tile.m >= 128


@pytest.mark.parametrize(("pitch", "highest"), [(2**22, 256), (2**26, 16), (2**27, None)])
def test_a_tile_stays_within_32_bit_offsets(pitch, highest):
    a = torch.empty_strided((300, 128), (pitch, 1), dtype=E4M3_FNUZ, device=META)
    b = torch.empty(2**16, 128, dtype=E4M3_FNUZ, device=META).t()
    route = explain(a, b, 1.0, 1.0, target="gfx942", backend="hip").route
    assert route is None if highest is None else route.offer.kernel.tile.m <= highest


def test_missing_bindings_come_with_the_command(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", absent)
    assert Hip().missing(described("gfx942")).command.startswith('pip install "hip-python')
