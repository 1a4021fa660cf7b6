"""MFMA kernels for gfx942 (MI300), compiled by hiprtc and launched through hip-python."""

import functools
import importlib.metadata
from collections.abc import Callable

from fp8dispatch.backend import Missing, Needs, Offer
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FNUZ
from fp8dispatch.layout import ALIGNED
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass.convert import Converters
from fp8dispatch_backends.cutlass.convert.job import Pass
from fp8dispatch_backends.hip.kernel import ARCH, K_BLOCK, kernels
from fp8dispatch_backends.hip.launch import build
from fp8dispatch_backends.hip.schedule import estimate_us, schedules
from fp8dispatch_backends.sources import Program

LAUNCH_HOST_US = 10.0  # assumed, like every time in this backend


class Hip(Converters):
    preference = 1

    def missing(self, device: Device) -> Missing | None:
        try:
            importlib.metadata.distribution("rocm-bindings-hip")  # a part of hip-python since version 10
        except importlib.metadata.PackageNotFoundError:
            return Missing("hip-python 10 is not installed", 'pip install "hip-python>=10,<11"')
        return None

    def check_converts(self, device: Device) -> None:
        if device.arch != ARCH:
            raise UnsupportedError(f"its kernels are for {ARCH}")

    def launcher(self, program: Program, launched: Pass, device: Device) -> Callable[[bytes], None]:
        from fp8dispatch_backends.hip import runtime  # imports the compiler

        assert device.handle is not None
        return runtime.launcher(
            program, launched.name, device.handle.index, (launched.blocks, 1), launched.threads
        )

    def needs(self, request: GemmRequest, device: Device) -> Needs:
        self.check_converts(device)
        if 0 < request.k_block < K_BLOCK:
            raise UnsupportedError(f"it takes blocks of {K_BLOCK} along K, not of {request.k_block}")
        return Needs(FNUZ, alignment=ALIGNED, multiples=(1, 1, ALIGNED), number_scales=True)

    def gemm(self, request: GemmRequest, device: Device) -> list[Offer]:
        return [
            Offer(
                kernel,
                estimate_us(request, device, kernel, schedule),
                LAUNCH_HOST_US * (1 if schedule.splits == 1 else 2),
                functools.partial(build, request, device, kernel, schedule),
                schedule,
            )
            for kernel in kernels(request)
            for schedule in schedules(request, device, kernel)
        ]
