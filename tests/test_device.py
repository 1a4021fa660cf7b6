"""The probe, against mocked GPUs, and the described targets."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from fp8dispatch import addresses, fp8_gemm, fp8_grouped_gemm, plan, quantization, quantize
from fp8dispatch.backend import Offer
from fp8dispatch.device import described, probe
from fp8dispatch.grouped import plan as grouped_plan
from fp8dispatch.layout import allocator
from fp8dispatch_backends.emulate import Emulate
from tests.support import DEVICE, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP32


def probed(monkeypatch, hip=None, **changes):
    properties = {
        "name": "a GPU",
        "major": 9,
        "minor": 0,
        "multi_processor_count": 132,
        "shared_memory_per_block": 65536 if hip else 49152,
        "memory_clock_rate": 2_619_000,
        "memory_bus_width": 5120,
    }
    properties |= changes if hip else {"shared_memory_per_block_optin": 232448} | changes
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda handle: SimpleNamespace(**properties))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", None if hip else "12.8")
    return probe.__wrapped__(torch.device("cuda", 1))


def test_h100(monkeypatch):
    device, typical = probed(monkeypatch), described("sm90")
    assert (device.vendor, device.arch, device.formats) == ("nvidia", "sm90", (E4M3, E5M2))
    assert (device.processors, device.shared_memory) == (typical.processors, typical.shared_memory)
    assert device.bandwidth == pytest.approx(typical.bandwidth, rel=0.01)
    assert (str(device.toolkit), device.handle.index) == ("12.8", 1)


@pytest.mark.parametrize(
    ("major", "minor", "has_fp8"), [(8, 0, False), (8, 6, False), (8, 9, True), (12, 0, True)]
)
def test_other_nvidia_gpus(monkeypatch, major, minor, has_fp8):
    device = probed(monkeypatch, major=major, minor=minor)
    assert (device.arch, bool(device.formats), device.e4m3) == (f"sm{major}{minor}", has_fp8, E4M3)


@pytest.mark.parametrize(
    ("reported", "arch", "formats"),
    [
        ("gfx90a:sramecc+:xnack-", "gfx90a", ()),
        ("gfx942:sramecc+:xnack-", "gfx942", (E4M3_FNUZ, E5M2_FNUZ)),
        ("gfx950", "gfx950", (E4M3, E5M2)),
    ],
)
def test_amd_gpus_are_not_taken_for_an_h100(monkeypatch, reported, arch, formats):
    device = probed(monkeypatch, hip="6.4.43482-0f2d60242", gcnArchName=reported)
    assert (device.vendor, device.arch, device.capability, device.formats) == ("amd", arch, 0, formats)
    assert (device.shared_memory, str(device.toolkit), device.timed) == (65536, "6.4", False)


def test_a_gpu_that_reports_no_memory_clock(monkeypatch):
    assert probed(monkeypatch, memory_clock_rate=0).bandwidth > 0


def test_spellings_of_a_target():
    assert {described(name).arch for name in ("sm90", " SM_90 ", "sm_90a")} == {"sm90"}
    assert described("gfx90a:xnack-").arch == "gfx90a"
    with pytest.raises(ValueError, match="unknown target 'h100'; choose from"):
        described("h100")


def test_the_gpu_allocator_takes_a_torch_size():
    """Its CPU twin reads its arguments in the same way."""
    make = allocator(torch.Size([2, 3]), FP32, torch.device("cuda", 0))
    function = make.func if DEVICE.type == "cuda" else torch._C._dynamo.guards._empty_strided_cpu
    assert function(*make.args).stride() == (3, 1)


@pytest.mark.parametrize("before", [0, 1])
def test_a_launch_makes_its_gpu_current_and_restores_the_other(monkeypatch, before):
    stack = [before]

    @contextlib.contextmanager
    def switch(handle):
        stack.append(handle.index)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(plan, "current_gpu", lambda: stack[-1])
    assert plan.on_device(lambda: stack[-1], probed(monkeypatch))() == 1
    assert stack == [before]


class Watching(Emulate):
    """Notes the current GPU at each build and launch, and computes nothing."""

    preference, is_reference = 0, False

    def __init__(self, gpus):
        self.gpus, self.seen = gpus, []

    def offer(self, step, finish):
        def build():
            self.seen.append(("build", self.gpus[-1]))
            return finish(lambda *arguments: self.seen.append((step, self.gpus[-1])))

        return [Offer("none", 1.0, 1.0, build)]

    def gemm(self, request, device):
        return self.offer("gemm", lambda at: addresses.from_addresses(at, request))

    def quantize(self, request, device):
        return self.offer("quantize", lambda launch: launch)


@pytest.mark.parametrize("entry", ["gemm", "into out", "unquantized", "quantize", "grouped"])
def test_a_call_builds_and_runs_on_the_gpu_of_its_tensors(entry, plant, monkeypatch):
    """The tensors pass for GPU 1's while GPU 0 is current. The third call is a known one."""
    gpus = [0]

    @contextlib.contextmanager
    def switch(device):
        gpus.append(1)
        yield
        gpus.pop()

    for module in (plan, grouped_plan, quantization):
        monkeypatch.setattr(module, "current", switch)
    for module in (plan, addresses):
        monkeypatch.setattr(module, "current_gpu", lambda: gpus[-1])
    monkeypatch.setattr(plan, "_gpu_to_check", lambda handle: 1)
    plant("watching", backend := Watching(gpus))
    x, offsets = torch.ones(16, 16), torch.tensor([16], dtype=torch.int32)
    a, b = x.to(E4M3), x.to(E4M3).t()
    call, steps = {
        "gemm": (lambda: fp8_gemm(a, b, 1.0, 1.0), ["gemm"]),
        "into out": (lambda: fp8_gemm(a, b, 1.0, 1.0, out=x), ["gemm"]),
        "unquantized": (lambda: fp8_gemm(x, b, None, 1.0), ["quantize", "gemm"]),
        "quantize": (lambda: quantize(x, "row"), ["quantize"]),
        "grouped": (lambda: fp8_grouped_gemm(a, b[None], 1.0, 1.0, offsets), ["gemm"]),
    }[entry]
    for _ in range(3):
        call()
    assert [step for step, _ in backend.seen if step != "build"] == 3 * steps
    assert {gpu for _, gpu in backend.seen} == {1} and gpus == [0]
