"""Launches that take addresses, and the argument that they set in place."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp8dispatch import addresses, fp8_gemm, registry
from fp8dispatch.backend import Backend, Needs, Offer
from fp8dispatch_backends.arguments import Argument, filled, packer, places
from fp8dispatch_backends.sources import Program
from tests.support import BF16, DEVICE, E4M3, OCP


class Recording(Backend):
    """Notes each launch's request and arguments, and computes nothing."""

    preference = 4

    def __init__(self):
        self.launches = []

    def needs(self, request, device):
        return Needs(OCP, number_scales=True, outputs=(BF16, E4M3))

    def gemm(self, request, device):
        def at(*arguments):
            self.launches.append((request, arguments))

        yield Offer("none", 1.0, 1.0, lambda: addresses.from_addresses(at, request))


@pytest.fixture
def launches(plant):
    plant("recording", backend := Recording())
    return backend.launches


def ones(*shape, dtype=torch.float32, offset=0):
    return torch.ones(offset + torch.Size(shape).numel(), device=DEVICE).to(dtype)[offset:].view(shape)


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("numbers", [(), (0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_each_call_gives_its_own_addresses_and_numbers(launches, numbers, into):
    for call in range(3):
        a, b, bias = ones(8, 32, dtype=E4M3), ones(16, 32, dtype=E4M3).t(), ones(16) if call else None
        scale_a, scale_b, out_scale = (1.0 + i + call if i in numbers else ones() for i in range(3))
        options = {"out": ones(8, 16, dtype=E4M3)} if into else {"out_dtype": E4M3}
        out = fp8_gemm(a, b, scale_a, scale_b, bias=bias, out_scale=out_scale, backend="recording", **options)
        given = a, b, scale_a, scale_b, bias, out, out_scale, None
        assert launches.pop()[1] == tuple(x.data_ptr() if torch.is_tensor(x) else x for x in given)


@pytest.mark.parametrize("moved", range(6))
def test_a_known_call_at_an_odd_address_gets_the_plan_for_it(launches, moved):
    for odd in None, None, moved, None:
        shapes = (8, 32), (32, 16), (8, 1), (1, 16), (16,), ()
        *operands, bias, out_scale = (
            ones(*shape, dtype=E4M3 if i < 2 else torch.float32, offset=i == odd)
            for i, shape in enumerate(shapes)
        )
        fp8_gemm(*operands, bias=bias, out_scale=out_scale, out_dtype=E4M3, backend="recording")
        x = launches.pop()[0]
        layouts = x.a.data, x.b.data, x.a.scale, x.b.scale, x.bias, x.out_scale
        assert [layout.alignment < 16 for layout in layouts] == [i == odd for i in range(6)]


def test_the_shortcut_leaves_another_gpu_to_the_whole_plan(monkeypatch):
    launch = addresses.ByAddress(pytest.fail, (False, False, False))
    short = addresses.shortcut(launch, pytest.fail, 1, lambda *arguments: "switched", pytest.fail)
    monkeypatch.setattr(addresses, "current_gpu", lambda: 0)
    assert short(ones(4), ones(4), 1.0, 1.0, None, None, None) == "switched"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "main.cuh").write_text("struct Params { int n; float x; void* data; TensorMap map; };")
    return Program(tmp_path, "main.cuh")


def as_launched(views, size):
    return ctypes.string_at(ctypes.cast(views[2], ctypes.POINTER(ctypes.c_void_p))[0], size)


def test_setting_fields_in_place_gives_the_packed_bytes(program):
    rest = bytes(range(120))
    wanted = struct.pack("<ifQ48xQ120s", 7, 0.5, 1 << 40, 1 << 41, rest)
    pointers, floats, _ = views = Argument(filled(program, n=7, map=rest)).views
    x, data, address = places(program, "x", "data", "map")
    floats[x], pointers[data], pointers[address] = 0.5, 1 << 40, 1 << 41
    assert as_launched(views, len(wanted)) == packer(program, n=7)(0.5, 1 << 40, 1 << 41, rest) == wanted


def test_each_thread_has_its_own_argument(program):
    initial = filled(program, n=7)
    argument = Argument(initial)
    argument.views[0][places(program, "data")[0]] = 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: as_launched(argument.views, len(initial))).result() == initial
    assert as_launched(argument.views, len(initial)) != initial


def test_a_quantized_activation_and_its_scales_share_one_allocation(launches, monkeypatch):
    backend, seen = registry.backends()["recording"], []
    offer = Offer(
        "none",
        0.0,
        0.0,
        lambda: lambda *given: seen.append([x if x is None else x.data_ptr() for x in given]),
    )
    monkeypatch.setattr(backend, "quantize", lambda request, device: [offer])
    monkeypatch.setattr(backend, "takes_addresses", True)
    for _ in range(2):
        x = ones(9, 32, dtype=BF16)
        fp8_gemm(x, ones(32, 16, dtype=E4M3), scale_b=1.0, backend="recording")
        data, _, scales = launches.pop()[1][:3]
        assert seen.pop() == [x.data_ptr(), None, data, scales] and scales - data == 384
