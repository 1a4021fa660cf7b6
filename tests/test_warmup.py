"""`warmup` builds what later calls use."""

import pytest
import torch
from torch import nn

from fp8dispatch import (
    UnsupportedError,
    fp8_gemm,
    quantize,
    registry,
    to_fp8_inference,
    to_fp8_training,
    warming,
    warmup,
)
from fp8dispatch.device import described
from fp8dispatch.formats import E4M3
from fp8dispatch_backends import cache
from fp8dispatch_backends.cutlass import Cutlass, compiler
from fp8dispatch_backends.cutlass.sm89.kernel import ARCH, TILES, Kernel
from tests.support import BF16, DEVICE, Case, routes_of
from tests.test_cli import run  # noqa: F401
from tests.test_registry import Planted
from tests.test_trial import Ours


def model():
    return nn.Sequential(nn.Linear(256, 384), nn.Linear(384, 144, bias=False)).to(DEVICE, BF16)


@pytest.fixture
def built(plant, monkeypatch):
    """The requests that have been built since it was last cleared."""
    plant("planted", Planted())
    requests, build = set(), registry.build
    monkeypatch.setattr(
        registry, "build", lambda request, *rest: requests.add(request) or build(request, *rest)
    )
    return requests


def planned(monkeypatch, *arguments, **options):
    monkeypatch.setattr(warming, "build_all", lambda work, *rest: {x.request for x in work})
    return warmup(*arguments, **options)


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("training", [False, True])
def test_it_plans_the_very_requests_of_a_models_layers(built, monkeypatch, scaling, training):
    layers = to_fp8_training(model(), scaling) if training else to_fp8_inference(model(), scaling)
    built.clear()
    result = layers(torch.ones(43, 256, dtype=BF16, device=DEVICE, requires_grad=training))
    if training:
        result.backward(torch.ones_like(result))
    assert built and built <= planned(monkeypatch, layers, [43])


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "blockwise"])
def test_a_training_step_loads_no_kernel_of_ours_after_it(monkeypatch, scaling):
    from fp8dispatch_backends.cutlass import driver

    loaded, load = set(), driver.load
    monkeypatch.setattr(driver, "load", lambda program, *rest: loaded.add(program) or load(program, *rest))
    layers = to_fp8_training(model(), scaling)
    warmup(layers, [47], progress=False)
    ahead = set(loaded)
    loaded.clear()
    result = layers(torch.ones(47, 256, dtype=BF16, device=DEVICE, requires_grad=True))
    result.backward(torch.ones_like(result))
    assert loaded and loaded <= ahead


def test_shapes_and_an_unconverted_model_plan_a_plain_call(built, monkeypatch):
    weight = quantize(torch.ones(144, 384, device=DEVICE), (128, 128))
    built.clear()
    fp8_gemm(torch.ones(45, 384, dtype=BF16, device=DEVICE), weight.t())
    assert built == planned(monkeypatch, [(144, 384)], [45], scaling="blockwise")
    assert built < planned(monkeypatch, model(), range(40, 50), scaling=["rowwise", "blockwise"])


def test_it_returns_each_kernel_once(plant, run):  # noqa: F811
    plant("ours", Ours(boundary=100))
    for rows, kernels in [(100, ["tall=False"]), (101, ["tall=False", "tall=True"])]:
        warmed = warmup([(64, 64), (32, 128)], rows, a_dtype=E4M3, backend="ours", progress=False)
        assert warmed == [("ours", kernel) for kernel in kernels]
    report = run("warmup", "64x64", "--rows=9", "--a-dtype=e4m3fn", "--backend=ours", "--json")
    assert report["kernels"] == [{"backend": "ours", "kernel": "tall=False"}]


@pytest.mark.parametrize("target", ["sm89", "sm90"])
def test_the_sampled_rows_reach_the_kernels_of_all_rows(target):
    def kernels(sizes):
        offered = (routes_of("cutlass", Case(m, 6144, 4096, out_dtype=BF16), target) for m in sizes)
        return {min(routes, key=lambda route: route.cost).offer.kernel for routes in offered}

    assert kernels([*range(1, 600), *range(600, 8193, 37)]) <= kernels(warming.row_counts(8192))


def test_another_process_fills_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(compiler, "compile_program", None)
    kernel = Kernel(TILES[0], E4M3, E4M3, 0)
    Cutlass().compile_ahead(kernel, described("sm89"))
    assert compiler.binary(kernel.program, ARCH).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("weights", "options", "error", "words"),
    [
        ((64, 64), {}, TypeError, "shapes such as"),
        ([(64, 0)], {}, ValueError, "K must be at least 1"),
        (nn.ReLU(), {}, ValueError, "no linear layer"),
        ([(64, 64)], {"rows": 0}, ValueError, "rows must be at least 1"),
        ([(64, 64)], {"rows": 1.5}, TypeError, "rows must be an integer"),
        ([(64, 64)], {"scaling": "row"}, ValueError, "unknown scaling"),
        ([(64, 64)], {"scaling": None}, ValueError, "unknown scaling"),
        ([(64, 64)], {"a_dtype": torch.int8}, TypeError, "a_dtype"),
        ([(64, 64)], {"backend": "cublas"}, ValueError, "unknown backend"),
        ([(64, 64)], {"backend": "hip", "device": "cpu"}, UnsupportedError, "gfx942"),
    ],
)
def test_bad_input(weights, options, error, words):
    with pytest.raises(error, match=words):
        warmup(weights, **options)
