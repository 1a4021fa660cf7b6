"""On SM90 our kernels start before the previous one has ended. They must still act as if they had waited."""

import importlib.util
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8dispatch.device import probe
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.sources import Program
from tests.support import BF16, DEVICE, E4M3, TENSORS, Case, Problem, bytes_of, routes_of

on_hopper = pytest.mark.skipif(probe(DEVICE).arch != "sm90", reason="needs an SM90 GPU")

LATE_COPY = Program(Path(__file__).parent, "late_copy.cuh")
FEW, MANY = (Case(m, 272, 1024, bias=BF16, accumulate=True) for m in (8, 200))
# By name: the backend, a case, and which of the kernels offered for it belong to the family.
FAMILIES = {
    "stream": ("cutlass", FEW, lambda kernel: kernel.tile.family == "stream"),
    "tiled": ("cutlass", MANY, lambda kernel: kernel.tile.family == "tiled"),
    "triton": ("triton", FEW, lambda kernel: not kernel.tile.tma),
    "triton-tma": ("triton", MANY, lambda kernel: kernel.tile.tma),
}
# Between them they read scales in each way that the kernels have, and write `out` in each.
VARIATIONS = {
    "rowwise": [{}, {"accumulate": False}],
    "blockwise": [{"scaling": "blockwise"}, {"scaling": "blockwise", "vectors": "transposed"}],
    "groupwise": [{"scaling": "groupwise"}],
    "unaligned": [{"out": "odd_pitch"}],
    "fp8": [{"out_dtype": E4M3, "accumulate": False}],
}


def routes(family, case, target=None):
    """Each schedule of the family's best kernel, those that leave K whole first."""
    backend, _, belongs = FAMILIES[family]
    offered = [route for route in routes_of(backend, case, target) if belongs(route.offer.kernel)]
    best = min(offered, key=lambda route: route.cost).offer.kernel
    return sorted((x for x in offered if x.offer.kernel == best), key=lambda x: x.offer.schedule.splits)


def run_behind_a_late_copy(source, target, call, graphed):
    from fp8dispatch_backends.cutlass import driver

    function = driver.load(LATE_COPY, "sm_90a", "late_copy", DEVICE.index)
    copy = driver.launcher(function, DEVICE.index, (1, 1, 1), 1024)
    argument = packer(LATE_COPY, bytes=len(source))(source.data_ptr(), target.data_ptr())
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would spend longer on cleaning up
            graph.capture_begin()
            copy(argument)
            call()
            graph.capture_end()
        graph.replay()
    else:
        torch.cuda._sleep(4_000_000)  # so that both are queued before the first starts
        copy(argument)
        call()
    torch.cuda.synchronize()


def hazards(problem):
    return {name for name in TENSORS if name in problem.arguments()} | {"old out"}


def violations(problem, route, graphed):
    """The arguments that a kernel used before they were written, and "old out" if it wrote `out` early."""
    launch, found = route.build(probe(DEVICE)), set()

    def call():
        launch(*map(arguments.get, TENSORS))

    arguments = problem.arguments()
    call()
    problem.check(arguments["out"])
    for name in hazards(problem) - {"old out"}:
        buffer = bytes_of(problem.arguments()[name])
        true = buffer.clone()
        buffer.fill_(0xFF)  # NaN in every dtype here
        run_behind_a_late_copy(true, buffer, call, graphed)
        try:
            problem.check(arguments["out"])
        except AssertionError:
            found.add(name)

    buffer = bytes_of(problem.arguments()["out"])
    old, seen = buffer.clone(), torch.zeros_like(buffer)
    run_behind_a_late_copy(buffer, seen, call, graphed)
    problem.check(arguments["out"])
    return found if torch.equal(seen, old) else found | {"old out"}


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_kernel_waits_for_its_predecessor(family, variation):
    for changes in VARIATIONS[variation]:
        problem = Problem(replace(FAMILIES[family][1], **changes))
        for route in routes(family, problem.case):
            for graphed in (False, True):
                assert not violations(problem, route, graphed), (problem.case, route.offer.schedule, graphed)


def remove_the_wait_of_cutlass(folder, monkeypatch):
    from fp8dispatch_backends.cutlass import driver
    from fp8dispatch_backends.cutlass.formats import ROOT

    header = shutil.copytree(ROOT, folder / "sources") / "overlap.cuh"
    header.write_text(header.read_text().replace("griddepcontrol.wait;", ""))
    load = driver.load

    def load_faulty(program, *rest):
        return load(replace(program, root=header.parent) if program.root == ROOT else program, *rest)

    monkeypatch.setattr(driver, "load", load_faulty)


def remove_the_wait_of_triton(folder, monkeypatch):
    from fp8dispatch_backends.triton import compiler, kernel, launch

    (folder / "faulty.py").write_text(Path(kernel.__file__).read_text().replace("gdc_wait()", "pass"))
    spec = importlib.util.spec_from_file_location("faulty", folder / "faulty.py")
    spec.loader.exec_module(faulty := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(compiler, "scaled_gemm", faulty.scaled_gemm)
    monkeypatch.setattr(launch, "loaded_kernel", launch.loaded_kernel.__wrapped__)  # past its cache


FAULTS = {"cutlass": remove_the_wait_of_cutlass, "triton": remove_the_wait_of_triton}


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("family", FAMILIES)
def test_a_kernel_without_its_wait_is_caught(family, tmp_path, monkeypatch):
    backend, case, _ = FAMILIES[family]
    FAULTS[backend](tmp_path, monkeypatch)
    problem, route = Problem(case), routes(family, case)[0]
    for graphed in (False, True):
        # The GPU may overlap the two kernels, and need not.
        found = set().union(*(violations(problem, route, graphed) for _ in range(3)))
        assert found == hazards(problem), graphed


@pytest.mark.parametrize("family", FAMILIES)
def test_no_copy_stands_between_the_two_kernels(family):
    """It would do the waiting for the kernel under test."""
    for changes in (x for variation in VARIATIONS.values() for x in variation):
        for route in routes(family, replace(FAMILIES[family][1], **changes), "sm90"):
            assert not route.staging.notes
