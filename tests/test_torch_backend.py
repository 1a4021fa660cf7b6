"""The `torch` backend on a CPU, against a stand-in with the rules and the faults of torch's GPU kernels."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from packaging.version import Version
from torch.nn.functional import ScalingType

from fp8dispatch import explain, fp8_gemm
from fp8dispatch.device import described
from fp8dispatch_backends import torch_mm
from tests.support import (
    BF16,
    CPU,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    FP16,
    FP32,
    GRIDS,
    LAYOUTS,
    SCALINGS,
    Case,
    Problem,
    dequantized,
    routes_of,
)

H100 = replace(described("sm90"), torch_version=Version("2.11"))
GROUPS, BLOCKS = ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value


class Posing(torch_mm.Torch):
    """The backend as it behaves on `gpu`, but on CPU tensors."""

    def __init__(self, gpu):
        self.gpu = replace(gpu, handle=CPU)

    def needs(self, request, device):
        return super().needs(request, self.gpu)

    def gemm(self, request, device):
        return super().gemm(request, self.gpu)


class StandIn:
    """Fails wherever torch on `gpu` would refuse a call or misread it."""

    def __init__(self, gpu):
        self.gpu, self.calls = gpu, []

    def scaled_mm(self, a, b, scale_a, scale_b, bias, scale_result, dtype, fast, *, out):
        assert scale_result is None, "it is ignored"
        if scale_a.numel() == scale_b.numel() == 1:
            assert max(scale_a.dim(), scale_b.dim()) <= 2, "it transposes them"
            grids = [(scale.reshape(1, 1), (None, None)) for scale in (scale_a, scale_b)]
        else:
            assert (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1]))
            assert scale_a.is_contiguous() and scale_b.stride(1) == 1
            if self.gpu.arch != "sm90" or self.gpu.toolkit < Version("12.9"):
                assert dtype == BF16 and b.dtype == self.gpu.e4m3
            grids = [(scale_a, (1, None)), (scale_b.t(), (1, None))]
        self._multiply(a, b, grids, bias, dtype, fast, out)

    def scaled_mm_v2(
        self, a, b, scales_a, recipe_a, swizzle_a, scales_b, recipe_b, swizzle_b, bias, dtype, *, out
    ):
        assert self.gpu.arch == "sm90" and a.dtype == b.dtype == E4M3 and not swizzle_a and not swizzle_b
        assert (*recipe_a, *recipe_b) in ((GROUPS, BLOCKS), (BLOCKS, GROUPS), (GROUPS, GROUPS))
        assert a.shape[0] % 4 == 0
        grids, blocks = [], math.ceil(a.shape[1] / 128)
        for (scale,), (recipe,), rows in ((scales_a, recipe_a, a.shape[0]), (scales_b, recipe_b, b.shape[1])):
            shape = (rows, blocks) if recipe == GROUPS else (math.ceil(blocks / 4) * 4, math.ceil(rows / 128))
            assert (scale.shape, scale.stride()) == (shape, (1, shape[0]))
            grids.append((scale, (1, 128)) if recipe == GROUPS else (scale.t(), (128, 128)))
        self._multiply(a, b, grids, bias, dtype, False, out)

    def _multiply(self, a, b, grids, bias, dtype, fast, out):
        (m, k), n = a.shape, b.shape[1]
        assert b.shape[0] == k and k > 0 and k % 16 == 0 and n % 16 == 0
        assert {a.dtype, b.dtype} <= set(self.gpu.formats) and self.gpu.e4m3 in (a.dtype, b.dtype)
        for pitch, step in (a.stride(), b.t().stride()):
            assert step == 1 and pitch >= k and pitch % 16 == 0
        assert (out.shape, out.stride(), out.dtype) == ((m, n), (n, 1), dtype) and dtype in (BF16, FP16, FP32)
        assert all(scale.dtype == FP32 for scale, _ in grids)
        assert all(x.data_ptr() % 16 == 0 for x in (a, b, out, grids[0][0], grids[1][0]))
        result = dequantized(a, *grids[0]) @ dequantized(b.t(), *grids[1]).t()
        if bias is not None:
            assert bias.dtype == dtype != FP32
            assert (bias.shape, bias.stride(), bias.data_ptr() % 16) == ((n,), (1,), 0)
            result += bias
        out.copy_(result.float())
        self.calls.append({"a": a, "b": b, "grids": grids, "bias": bias, "out": out, "fast": fast})


@pytest.fixture
def pose(plant, monkeypatch):
    """A function that registers the backend as "posing" on a GPU, and gives that GPU's stand-in."""

    def on(gpu):
        stand_in = StandIn(gpu)
        monkeypatch.setattr(torch, "_scaled_mm", stand_in.scaled_mm)
        monkeypatch.setattr(torch, "_scaled_mm_v2", stand_in.scaled_mm_v2)
        plant("posing", Posing(gpu))
        return stand_in

    yield on
    torch_mm._try_out.cache_clear()


def run(case):
    problem = Problem(case, CPU)
    arguments = problem.arguments(backend="posing")
    problem.check(fp8_gemm(**arguments))
    return arguments


def test_one_scale_with_many_axes(pose):
    pose(H100)
    problem = Problem(Case(8, 256, 256, "tensorwise"), CPU)
    scales = {name: problem.arguments()[name][None] for name in ("scale_a", "scale_b")}
    problem.check(fp8_gemm(**problem.arguments(backend="posing", **scales)))


SHAPES = [
    (1, 1, 1),
    (1, 128, 128),
    (6, 1, 192),
    (1, 200, 640),
    (130, 272, 77),
    (128, 256, 512),
    (260, 130, 300),
]
BASE = Case(8, 256, 256)
H100_CASES = [
    *(Case(*shape, x) for shape in SHAPES for x in GRIDS if all(k in (None, 128) for _, k in GRIDS[x])),
    *(
        replace(BASE, scaling=scaling, out_dtype=out, bias=bias)
        for scaling, out, bias in itertools.product(
            SCALINGS[:3], (BF16, FP16, FP32, E4M3), (BF16, FP16, FP32)
        )
    ),
    *(
        replace(BASE, m=m, scaling=scaling, out_dtype=BF16, bias=BF16, **{name: layout})
        for m, scaling in itertools.product((1, 8), SCALINGS[:3])
        for name, layout in itertools.product(("a", "b", "vectors", "out"), LAYOUTS[1:])
    ),
    *(replace(BASE, scaling=x, out_dtype=BF16, accumulate=True, fast_accum=True) for x in SCALINGS),
    *(
        replace(BASE, scaling=x, scale_dtype=y)
        for x in ("tensorwise", "group_by_tensor")
        for y in (float, BF16)
    ),
    *(replace(BASE, scaling=x, formats=y) for x in SCALINGS[:2] for y in ((E4M3, E5M2), (E5M2, E4M3))),
    Case(5, 16, 0, bias=BF16, out_dtype=BF16),
]


@pytest.mark.parametrize("case", H100_CASES, ids=str)
def test_calls_that_an_h100_gets_right(pose, case):
    pose(H100)
    run(case)


@pytest.mark.parametrize("target", ["sm89", "sm100", "sm120", "gfx942", "gfx950"])
def test_calls_that_other_gpus_get_right(pose, target):
    pose(replace(described(target), torch_version=Version("2.12")))
    run(Case(7, 40, 77, "tensorwise", (E4M3, E5M2), FP16, bias=FP32, scale_dtype=float))
    run(Case(7, 40, 77, "rowwise", (E5M2, E4M3), BF16, bias=BF16))
    run(Case(1, 32, 64, "tensor_by_row", out_dtype=BF16))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_broadcast_axes_are_copied(pose, scaling):
    pose(H100)
    arguments = Problem(Case(8, 256, 256, scaling, out_dtype=BF16, bias=BF16, out=None), CPU).arguments()
    for name in ("a", "scale_a", "scale_b", "bias"):
        arguments[name] = arguments[name][:1].expand_as(arguments[name])
    assert torch.equal(fp8_gemm(**arguments, backend="posing"), fp8_gemm(**arguments, backend="emulate"))


def test_partial_blocks_compile(pose):
    """The compiler never sees torch's operator, whose fake kernel refuses them in torch 2.11."""
    torch.compiler.reset()  # an earlier test may have made Dynamo give up on fp8_gemm
    stand_in, problem = pose(H100), Problem(Case(6, 200, 192, "blockwise", out=None), CPU)
    compiled = torch.compile(fp8_gemm, fullgraph=True, backend="aot_eager")
    problem.check(compiled(**problem.arguments(backend="posing")))
    assert stand_in.calls


def test_tensors_in_torchs_own_form_are_passed_as_they_are(pose):
    stand_in = pose(H100)
    given = run(replace(BASE, out_dtype=BF16, bias=BF16, fast_accum=True))
    call = stand_in.calls[-1]
    assert all(call[name] is given[name] for name in ("a", "b", "bias", "out"))
    assert call["grids"][0][0] is given["scale_a"] and call["fast"]


def test_the_real_operators_take_these_arguments():
    """torch parses each call and picks an overload, which the stand-in cannot show."""
    for scaling in SCALINGS:
        request = routes_of("torch", Case(256, 256, 512, scaling, out_dtype=BF16, bias=BF16), "sm90")[
            0
        ].staging.inner
        seen = []

        class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), keywords=None, seen=seen):
                seen.append(str(function))
                return keywords["out"] if "scaled_mm" in seen[-1] else function(*arguments, **keywords or {})

        with Recorder():
            torch_mm._try_out.__wrapped__(request, CPU)
        assert seen[-1] == ("aten._scaled_mm_v2.out" if request.k_block else "aten._scaled_mm.out")


def test_a_build_of_torch_without_the_kernel_is_passed_over(pose, monkeypatch):
    def absent(*arguments, out):
        raise RuntimeError("no such kernel in this build")

    pose(H100)
    monkeypatch.setattr(torch, "_scaled_mm", absent)
    problem = Problem(BASE, CPU)
    with pytest.warns(UserWarning, match="no such kernel in this build"):
        problem.check(fp8_gemm(**problem.arguments()))


@pytest.mark.parametrize(
    ("gpu", "case", "reason"),
    [
        (described("cpu"), BASE, "GPU with FP8"),
        (described("sm80"), BASE, "GPU with FP8"),
        (described("gfx90a"), BASE, "GPU with FP8"),
        (H100, replace(BASE, formats=(E5M2, E5M2)), "e5m2 by e5m2"),
        (H100, replace(BASE, formats=(E4M3_FNUZ, E4M3)), "no exact re-encoding"),
        (H100, replace(BASE, scaling="blockwise", formats=(E5M2, E4M3)), "e4m3 only"),
        (H100, replace(BASE, scaling="128_by_32"), "not of 32"),
        (H100, replace(BASE, m=2**21), "at most"),
        (replace(H100, toolkit=Version("12.8")), replace(BASE, scaling="blockwise"), "CUDA 12.9"),
        (replace(H100, toolkit=Version("12.8")), replace(BASE, out_dtype=FP16), "round it once"),
        (replace(described("sm89"), torch_version=Version("2.11")), BASE, "current stream"),
        (
            replace(described("sm89"), torch_version=Version("2.12")),
            replace(BASE, out_dtype=BF16, a="padded"),
            "packed",
        ),
        (described("sm100"), replace(BASE, scaling="blockwise"), "only on sm90"),
        (described("gfx942"), replace(BASE, scaling="groupwise"), "only on sm90"),
        (described("gfx942"), replace(BASE, out_dtype=BF16, formats=(E4M3, E5M2)), "b in e4m3"),
        (described("gfx942"), replace(BASE, out_dtype=BF16, bias=FP32), "round it once"),
    ],
)
def test_what_torch_cannot_do_is_declined(pose, gpu, case, reason):
    pose(gpu)
    explanation = explain(**case.arguments(), backend="posing", target="cpu")
    assert explanation.backend is None
    assert reason in next(row["verdict"] for row in explanation.rows() if row["backend"] == "posing")


@pytest.mark.parametrize("scaling", SCALINGS[:2])
def test_the_estimate_steps_only_where_a_wave_of_tiles_ends(scaling):
    """512 rows make 128 tiles, and the H100 has 132 processors."""
    rows = range(1, 600, 8)
    times = [routes_of("torch", Case(m, 4096, 4096, scaling), "sm90")[0].offer.device_us for m in rows]
    growth = {
        m: later / earlier for m, (earlier, later) in zip(rows[1:], itertools.pairwise(times), strict=True)
    }
    assert min(growth.values()) > 1
    assert [m for m, factor in growth.items() if factor >= 1.03] == [513]
    assert growth[513] < {"tensorwise": 1.16, "rowwise": 1.51}[scaling]
