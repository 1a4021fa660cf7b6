"""Portable kernels in Triton, for every GPU with FP8 or bf16 tensor cores."""

import functools
import importlib.util
import os
import shutil

import torch

from fp8dispatch.backend import Backend, Missing, Needs, Offer
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FNUZ_TWIN, FP8, WIDE
from fp8dispatch.layout import ALIGNED
from fp8dispatch.request import GemmRequest, Launch
from fp8dispatch_backends.triton import grouped_planning, planning
from fp8dispatch_backends.triton.variant import Variant, variant

LARGEST_SIZE = 2**31 - 2**16  # indices are 32-bit, and run past the edge by a tile; offsets are 64-bit
INTERPRETER_SLOWDOWN = 1e6


def interpreting() -> bool:
    """Whether Triton has been told to run kernels in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class Triton(Backend):
    def __init__(self) -> None:
        # Triton reads the variable once too, when the kernels are defined.
        self.interpreted = interpreting()
        self.preference = 4 if self.interpreted else 2  # the interpreter runs only when it is forced

    def missing(self, device: Device) -> Missing | None:
        if importlib.util.find_spec("triton") is None:
            if device.vendor == "amd":  # PyPI's Triton would replace the one that belongs to ROCm's torch
                return Missing("Triton is not installed", "reinstall torch's ROCm build, which brings it")
            return Missing("Triton is not installed", 'pip install "fp8dispatch[triton]"')
        if not self.interpreted and not (
            os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        ):
            return Missing("Triton needs a C compiler", "apt install gcc, or set CC")
        return None

    def needs(self, request: GemmRequest, device: Device) -> Needs:
        if not (self.interpreted or device.formats or device.widens):
            raise UnsupportedError("it needs a GPU with FP8 or bf16 tensor cores")
        if max(request.m, request.n, request.k) > LARGEST_SIZE:
            raise UnsupportedError(f"M, N and K can be at most {LARGEST_SIZE}")
        dtypes = request.a.data.dtype, request.b.data.dtype
        native = all(x in device.formats or FNUZ_TWIN.get(x) in device.formats for x in dtypes)
        if device.vendor == "amd" and len({FNUZ_TWIN.get(x, x) for x in dtypes}) > 1:
            native = False  # Triton 3.6 cannot mix formats on gfx12, and swaps them on gfx942
        # The interpreter misreads some FP8 values and truncates to bf16, so it is spared both.
        return Needs(
            device.formats if native and not self.interpreted else (torch.bfloat16,),
            alignment=ALIGNED,
            multiples=(1, 1, ALIGNED),
            grids=planning.grids(request),
            number_scales=True,
            outputs=(torch.float16, torch.float32, *FP8) if self.interpreted else WIDE + FP8,
            group_axes=("m", "k"),
        )

    def gemm(self, request: GemmRequest, device: Device) -> list[Offer]:
        offers, planner = [], grouped_planning if request.groups else planning
        for tile in planner.tiles(request, device):
            kernel = variant(request, device, tile, self.interpreted)
            for schedule in planner.schedules(request, device, tile):
                device_us = planner.device_us(request, device, tile, schedule)
                device_us *= INTERPRETER_SLOWDOWN if self.interpreted else 1
                build = functools.partial(_build, request, device, kernel, schedule)
                offers.append(Offer(kernel, device_us, planning.host_us(tile, schedule), build, schedule))
        return offers


def _build(request: GemmRequest, device: Device, kernel: Variant, schedule: planning.Schedule) -> Launch:
    from fp8dispatch_backends.triton.launch import bind, load_compiled, load_interpreted

    return bind(request, device, kernel, schedule, load_interpreted if kernel.interpreted else load_compiled)
