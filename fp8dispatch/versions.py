"""The versions that a kernel's speed and results depend on."""

import functools
from importlib.metadata import distributions

import torch

from fp8dispatch.device import Device

# Packages whose names hold any of these words bear on which kernels can be built.
PACKAGE_WORDS = ("fp8dispatch", "triton", "cutlass", "nvrtc", "cccl", "cuda-bindings", "hip-python")


@functools.cache
def libraries() -> dict[str, str]:
    found: dict[str, str] = {}
    for package in distributions():
        if any(word in (package.name or "") for word in PACKAGE_WORDS):
            found.setdefault(package.name, package.version)  # the first on the path is the one imported
    return {"torch": str(torch.__version__), **dict(sorted(found.items()))}


def stamp(device: Device) -> dict[str, str]:
    """What a stored measurement holds for."""
    return {"device": str(device), "processors": str(device.processors), **libraries()}
