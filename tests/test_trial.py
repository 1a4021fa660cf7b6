"""The first-build comparison with the reference, on architectures that never ran our kernels."""

import warnings
from dataclasses import replace

import pytest
import torch

from fp8dispatch import explain, registry, trial
from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.device import described, probe
from fp8dispatch.layout import Layout
from fp8dispatch.request import Groups
from fp8dispatch.samples import sample, smaller
from fp8dispatch_backends import cache
from tests.support import BF16, CPU, DEVICE, E4M3, E5M2, SCALINGS, Case
from tests.test_registry import Planted

NEW_GPU = replace(described("sm75"), arch="sm70", handle=CPU)  # on which only a planted backend has kernels
LARGE = Case(3000, 1000, 5000, "blockwise", out_dtype=BF16, bias=BF16)


class Ours(Planted):
    """Has one kernel up to `boundary` rows, and another beyond. It notes the rows of each launch."""

    preference = 1

    def __init__(self, boundary=0, **faults):
        super().__init__(**faults)
        self.boundary, self.rows = boundary, []

    def gemm(self, request, device):
        (offer,) = super().gemm(request, device)

        def launch(*arguments):
            self.rows.append(request.m)
            offer.build()(*arguments)

        return [replace(offer, kernel=f"tall={request.m > self.boundary}", build=lambda: launch)]


def off_by_one(out):
    out[..., -1, -1] += 64


def request_of(case):
    return explain(**case.arguments(), target="cpu").lowered.gemm


def chosen(case=LARGE, device=NEW_GPU, forced=None):
    return registry.build(request_of(case), device, forced)[0].backend


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Starts with no verdicts, and gives a function that forgets all but those on disk."""

    def forget():
        monkeypatch.setattr(trial, "_passed", set())
        monkeypatch.setattr(registry, "_failed", {})
        monkeypatch.setattr(registry, "_warned", set())

    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    forget()
    return forget


def test_a_right_kernel_is_tried_once_on_a_small_problem(plant, new_process):
    plant("ours", ours := Ours())
    state = torch.get_rng_state()
    assert chosen() == chosen(replace(LARGE, m=2000)) == "ours"
    new_process()
    assert chosen() == "ours"
    assert ours.rows == [280]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_wrong_kernel_is_dropped_with_a_warning_in_every_process(plant, new_process):
    plant("ours", ours := Ours(spoil=off_by_one))
    for _ in range(2):
        with pytest.warns(UserWarning, match="wrong numbers here: 1 of .*fp8dispatch check"):
            assert chosen() == "emulate"
        new_process()
    assert len(ours.rows) == 1
    assert chosen(forced="ours") == "ours"


def test_a_verdict_holds_only_for_its_device(plant, new_process):
    plant("ours", ours := Ours())
    assert chosen() == chosen(device=replace(NEW_GPU, name="another")) == "ours"
    assert len(ours.rows) == 2


def test_the_problem_grows_until_it_runs_the_same_kernel(plant, new_process):
    plant("ours", ours := Ours(boundary=500))
    assert chosen(replace(LARGE, n=16, k=256)) == "ours"
    assert ours.rows == [1096]


def test_no_trial_where_the_kernels_have_run_nor_of_the_vendors(plant, new_process):
    plant("ours", ours := Ours())
    assert chosen(device=replace(described("sm90"), handle=CPU)) == "ours"
    ours.preference = 0
    assert chosen() == "ours"
    assert ours.rows == []


def test_a_capture_takes_the_reference_until_an_eager_call_holds_the_trial(plant, new_process, monkeypatch):
    plant("ours", ours := Ours())
    request = request_of(Case(300, 24, 32))
    arguments = sample(request, CPU).arguments
    monkeypatch.setattr(trial, "capturing", lambda device: True)
    with pytest.warns(UserWarning, match="cannot be checked inside a graph"):
        _, launch = registry.build(request, NEW_GPU)
    for capturing, rows in [(True, []), (False, [284, 300]), (True, [284, 300, 300])]:
        monkeypatch.setattr(trial, "capturing", lambda device, capturing=capturing: capturing)
        launch(*arguments)
        assert ours.rows == rows


def conversions(e4m3):
    source = Layout.packed(BF16, 700, 2500)
    for block in [(0, 0), (1, 0), (1, 128), (128, 128)]:
        yield QuantizeRequest.for_gemm(source, block, e4m3)
    plain, transposed = (QuantizeRequest.for_gemm(x, (1, 128), e4m3) for x in (source, source.t()))
    yield replace(plain, transposed=transposed)
    yield RepackRequest(Layout(E5M2, (700, 2500), (1, 700), 1), Layout.packed(E5M2, 704, 2512))


@pytest.mark.parametrize("conversion", list(conversions(E4M3)))
@pytest.mark.parametrize("wrong", [False, True])
def test_conversions_are_tried_too(plant, new_process, conversion, wrong):
    class Converter(Ours):
        def quantize(self, request, device):
            job = self.reference.repack if isinstance(request, RepackRequest) else self.reference.quantize
            (offer,) = job(request, device)

            def launch(*arguments):
                offer.build()(*arguments)
                arguments[-1][..., -1:] = 5 if wrong else arguments[-1][..., -1:].clone()

            return [replace(offer, build=lambda: launch)]

        repack = quantize

    plant("ours", Converter())
    with warnings.catch_warnings(action="ignore"):
        assert registry.build(conversion, NEW_GPU)[0].backend == ("emulate" if wrong else "ours")


@pytest.mark.parametrize(("backend", "target"), [("cutlass", "sm89"), ("hip", "gfx942"), ("triton", "sm120")])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_smallest_problem_has_the_real_backends_kernels(backend, target, scaling):
    for m in (1, 40, 8192):
        request = request_of(Case(m, 28672, 4096, scaling, out_dtype=BF16))
        large, small = (
            {route.offer.kernel for route in registry.routes(backend, x, described(target))}
            for x in (request, next(smaller(request)))
        )
        assert large <= small


@pytest.mark.gpu
def test_real_kernels_pass_and_a_first_call_can_be_captured(new_process):
    if probe(DEVICE).capability < 89:
        pytest.skip("needs an NVIDIA GPU with FP8")
    ada, request = replace(described("sm89"), handle=DEVICE), request_of(Case(300, 200, 640, "blockwise"))
    arguments, (out,) = sample(request, DEVICE)
    registry.build(request, ada, "emulate")[1](*arguments)
    expected, graph = out.clone(), torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="inside a graph"), torch.cuda.graph(graph):
        _, launch = registry.build(request, ada)
        launch(*arguments)
    for run in (graph.replay, lambda: launch(*arguments)):
        out.zero_()
        run()
        assert torch.equal(out, expected)
    assert registry.build(request, ada)[0].backend == "cutlass"


@pytest.mark.gpu
def test_real_conversions_pass(new_process, monkeypatch):
    device = probe(DEVICE)
    best = [registry.rank(x, device)[0].backend for x in conversions(device.e4m3)]
    monkeypatch.setattr("fp8dispatch.device.TIMED", ())
    assert [registry.build(x, device)[0].backend for x in conversions(device.e4m3)] == best


@pytest.mark.parametrize("wrong", [False, True])
def test_grouped_kernels_are_tried_on_a_few_groups(plant, new_process, wrong):
    dense = request_of(Case(500, 24, 256, bias=BF16))
    request = replace(dense, groups=Groups(64, b_stride=24 * 256, scale_b_stride=24, bias_stride=24))
    plant("ours", ours := Ours(spoil=off_by_one if wrong else None))
    with warnings.catch_warnings(action="ignore"):
        assert registry.build(request, NEW_GPU)[0].backend == ("emulate" if wrong else "ours")
    assert ours.rows == [276]
