"""Our own NVIDIA kernels, on CUTLASS and CuTe headers, compiled by NVRTC on first use."""

import functools
from collections.abc import Hashable, Iterable
from importlib.metadata import PackageNotFoundError, version

from fp8dispatch.backend import Missing, Needs, Offer
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.cutlass import sm89, sm90
from fp8dispatch_backends.cutlass.apart import compile_apart
from fp8dispatch_backends.cutlass.convert import Converters

ARCHITECTURES = {"sm89": sm89, "sm90": sm90}
PACKAGES = ("nvidia-cutlass", "nvidia-cuda-cccl", "cuda-bindings", "cuda-pathfinder")


class Cutlass(Converters):
    preference = 1

    def missing(self, device: Device) -> Missing | None:
        return _missing_package()

    def needs(self, request: GemmRequest, device: Device) -> Needs:
        if device.arch not in ARCHITECTURES:
            raise UnsupportedError(f"it runs on {' and '.join(ARCHITECTURES)}")
        return ARCHITECTURES[device.arch].needs(request)

    def gemm(self, request: GemmRequest, device: Device) -> Iterable[Offer]:
        return ARCHITECTURES[device.arch].offers(request, device)

    def compile_ahead(self, kernel: Hashable, device: Device) -> None:
        """For `warmup`. The conversion kernels have no headers to parse, and are left to their builds."""
        module = ARCHITECTURES[device.arch].kernel if device.arch in ARCHITECTURES else None
        if module is not None and isinstance(kernel, module.Kernel):
            compile_apart(kernel.program, module.ARCH)


@functools.cache
def _missing_package() -> Missing | None:
    for package in PACKAGES:
        try:
            version(package)
        except PackageNotFoundError:
            return Missing(f"{package} is not installed", f"pip install {package}")
    return None
