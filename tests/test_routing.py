"""What each backend must accept on each target, and where calls go. Declining is no way to pass."""

import itertools
from dataclasses import replace

import pytest

from fp8dispatch import explain
from fp8dispatch.device import TARGETS
from tests.support import BACKENDS, BF16, E4M3, FNUZ, GRIDS, OCP, SCALINGS, Case, routes_of
from tests.test_conformance import CASES


def k_block(case):
    """The finest block along K. One that holds all of K is none."""
    return min((block[1] for block in GRIDS[case.scaling] if block[1] and block[1] < case.k), default=None)


def everything(case):
    return True


def nothing(case):
    return False


def for_cutlass_on_ada(case):
    return set(case.formats) <= set(OCP)


def for_cutlass(case):
    return for_cutlass_on_ada(case) and k_block(case) in (None, 128)


def for_hip(case):
    return k_block(case) in (None, 128)


def for_torch_on_hopper(case):
    if k_block(case):
        return k_block(case) == 128 and case.formats == (E4M3, E4M3)
    return set(case.formats) <= set(OCP) and E4M3 in case.formats


NO_KERNEL = ("cpu", "sm75", "gfx1100")
NO_FP8 = (*NO_KERNEL, "sm80", "sm86", "gfx90a")

# (backend, target): the cases that it accepts. It declines all others.
ACCEPTS = {
    **{("emulate", target): everything for target in TARGETS},
    **{("cutlass", target): for_cutlass if target == "sm90" else nothing for target in TARGETS},
    ("cutlass", "sm89"): for_cutlass_on_ada,
    **{("hip", target): for_hip if target == "gfx942" else nothing for target in TARGETS},
    **{("triton", target): nothing if target in NO_KERNEL else everything for target in TARGETS},
    **{("torch", target): nothing for target in NO_FP8},
    ("torch", "sm90"): for_torch_on_hopper,
}


@pytest.mark.parametrize(("backend", "target"), ACCEPTS)
def test_what_a_backend_accepts(backend, target):
    cases = [case for case in CASES if case.m * case.n * case.k]
    assert [str(x) for x in cases if bool(routes_of(backend, x, target)) != ACCEPTS[backend, target](x)] == []


def explained(case, target="sm90", **options):
    return explain(**case.arguments(), target=target, **options)


WEIGHTS = [(6144, 4096), (28672, 4096), (4096, 14336), (2112, 7168), (1024, 2048), (576, 576)]


@pytest.mark.parametrize("scaling", SCALINGS)
def test_ordinary_calls_on_hopper_run_fast_kernels_without_copies(scaling):
    for m, (n, k) in itertools.product((1, 6, 777, 4096), [*WEIGHTS, (16, 256), (192, 320)]):
        case = Case(m, n, k, scaling, out_dtype=BF16, bias=BF16)
        assert explained(case).backend != "emulate", case
        assert explained(case, backend="cutlass").route.staging.notes == [], case


@pytest.mark.parametrize("target", NO_KERNEL)
def test_devices_without_a_kernel_fall_back_to_the_reference(target):
    assert explained(Case(512, 512, 512), target).backend == "emulate"


@pytest.mark.parametrize("target", ["sm89", "sm100", "sm120", "gfx942", "gfx950"])
def test_untimed_gpus_take_the_vendors_library_where_it_is_right(target):
    assert explained(Case(512, 512, 512, "tensorwise", out_dtype=BF16), target).backend == "torch"
    assert explained(Case(512, 512, 512, "blockwise", out_dtype=BF16), target).backend not in (
        "torch",
        "emulate",
    )


@pytest.mark.parametrize("scaling", ["blockwise", "groupwise", "blocks_of_64", "blocks_of_32"])
def test_block_scales_on_ada_run_our_kernels_without_copies(scaling):
    for m, (n, k) in itertools.product((1, 777), WEIGHTS):
        route = explained(Case(m, n, k, scaling, out_dtype=BF16, bias=BF16), "sm89").route
        assert (route.backend, route.staging.notes) == ("cutlass", [])


@pytest.mark.parametrize("target", ["sm100", "sm120", "sm121", "gfx950", "gfx1201", "sm80", "sm86", "gfx90a"])
def test_other_gpus_get_neither_another_architectures_kernel_nor_fnuz_operands(target):
    for case in (x for x in CASES if x.m * x.n * x.k):
        served = {name: routes for name in BACKENDS if (routes := routes_of(name, case, target))}
        assert {"triton", "emulate"} <= set(served) <= {"torch", "triton", "emulate"}, case
        for route in served["triton"] + served.get("torch", []):
            dtypes = {route.staging.inner.a.data.dtype, route.staging.inner.b.data.dtype}
            assert dtypes <= ({BF16} if target in NO_FP8 else {*OCP, BF16}), case


def test_what_cutlass_declines_still_runs_on_tensor_cores():
    for case in (
        Case(512, 512, 512, "blocks_of_32"),
        Case(512, 512, 512, "blocks_of_64"),
        Case(512, 512, 512, formats=FNUZ),
    ):
        assert explained(case).backend == "triton", case


@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2112, 7168)])
def test_every_batch_size_needs_few_kernels(scaling, n, k):
    # Each count of tiles is met at its two ends, or above 512 rows near them.
    ends = [*range(0, 512, 8), *range(512, 8193, 64)]
    sizes = {m for end in ends for m in (end, end + 1) if 1 <= m <= 8192}
    routes = [explained(Case(m, n, k, scaling, out_dtype=BF16)).route for m in sorted(sizes)]
    kernels = {str(route.offer.kernel) for route in routes if route.backend != "torch"}
    assert len({route.offer.kernel for route in routes}) <= 12, kernels


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((2200, 3072, 4096), lambda schedule: schedule.swapped),  # 23 tiles of 96 rows are all but full
        ((184, 1024, 15360), lambda schedule: schedule.splits > 1),
        ((512, 1536, 12800), lambda schedule: schedule.lingers),
    ],
)
def test_awkward_shapes_get_the_schedules_made_for_them(shape, wanted):
    assert wanted(explained(Case(*shape, "rowwise", out_dtype=BF16)).route.offer.schedule)


def test_short_fast_sums_hide_their_epilogue():
    case = Case(4096, 24576, 1536, "rowwise", out_dtype=BF16, fast_accum=True)
    assert "in turn" in str(explained(case).route.offer.kernel)


@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
@pytest.mark.parametrize("m", [16, 128, 4096])
def test_no_cliff_in_the_estimates(scaling, m):
    base = Case(m, 4096, 4096, scaling, out_dtype=BF16)
    neighbours = [
        replace(base, m=m + 1),
        replace(base, n=4097),
        replace(base, k=4097, a="padded", b="padded"),
        *(replace(base, formats=pair) for pair in itertools.product(OCP, repeat=2)),
    ]
    time_us = explained(base).route.device_us
    assert [str(x) for x in neighbours if explained(x).route.device_us > 1.6 * time_us] == []
