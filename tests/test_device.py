"""The probe, against mocked GPUs, and the described targets."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from fp8dispatch import plan
from fp8dispatch.device import described, probe
from fp8dispatch.layout import allocator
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
