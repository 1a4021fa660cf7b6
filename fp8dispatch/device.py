"""What a device is: probed from torch, or described for a target that is not present."""

import functools
from dataclasses import dataclass

import torch
from packaging.version import Version

from fp8dispatch.formats import FNUZ, OCP

KIB = 1024
TIMED = ("sm90",)


@dataclass(frozen=True)
class Device:
    """The facts that routing and planning depend on."""

    vendor: str  # "nvidia", "amd", or torch's name for another kind of device, such as "cpu"
    arch: str  # "sm90", "gfx942"; the vendor again for other kinds
    name: str
    processors: int  # streaming multiprocessors or compute units
    shared_memory: int  # the most that one block can have, in bytes
    bandwidth: float  # of device memory, nominal, in bytes per microsecond
    toolkit: Version | None = None  # the CUDA or ROCm release that torch was built with
    handle: torch.device | None = None  # None for a described target
    torch_version: Version = Version(Version(torch.__version__).base_version)  # noqa: RUF009

    @property
    def is_gpu(self) -> bool:
        return self.vendor in ("nvidia", "amd")

    @property
    def capability(self) -> int:
        """89 for sm89, and 0 for anything but an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm")) if self.vendor == "nvidia" else 0

    @property
    def formats(self) -> tuple[torch.dtype, ...]:
        """The FP8 formats that its matrix units multiply, e4m3 first."""
        if self.arch == "gfx942":
            return FNUZ
        return OCP if self.capability >= 89 or self.arch.startswith(("gfx95", "gfx12")) else ()

    @property
    def widens(self) -> bool:
        """Whether its matrix units lack FP8 but have bf16, which holds every FP8 value."""
        return not self.formats and (self.capability >= 80 or self.arch == "gfx90a")

    @property
    def e4m3(self) -> torch.dtype:
        """The format that quantization defaults to."""
        return (self.formats or OCP)[0]

    @property
    def timed(self) -> bool:
        """Whether the backends' time estimates were fitted to measurements on this architecture."""
        return self.arch in TIMED

    def __str__(self) -> str:
        return self.name if self.name == self.arch else f"{self.name} ({self.arch})"


_CUDA, _ROCM = Version("13.0"), Version("7.0")
TARGETS = {
    device.arch: device
    for device in (
        Device("cpu", "cpu", "cpu", 1, 0, 5e4),
        Device("nvidia", "sm75", "T4", 40, 64 * KIB, 0.32e6, _CUDA),
        Device("nvidia", "sm80", "A100", 108, 163 * KIB, 2.04e6, _CUDA),
        Device("nvidia", "sm86", "A10", 72, 99 * KIB, 0.6e6, _CUDA),
        Device("nvidia", "sm89", "L40S", 142, 99 * KIB, 0.86e6, _CUDA),
        Device("nvidia", "sm90", "H100 SXM", 132, 227 * KIB, 3.35e6, _CUDA),
        Device("nvidia", "sm100", "B200", 148, 227 * KIB, 8e6, _CUDA),
        Device("nvidia", "sm120", "RTX 5090", 170, 99 * KIB, 1.79e6, _CUDA),
        Device("nvidia", "sm121", "GB10", 48, 99 * KIB, 0.27e6, _CUDA),
        Device("amd", "gfx90a", "MI210", 104, 64 * KIB, 1.6e6, _ROCM),
        Device("amd", "gfx942", "MI300X", 304, 64 * KIB, 5.3e6, _ROCM),
        Device("amd", "gfx950", "MI355X", 256, 160 * KIB, 8e6, _ROCM),
        Device("amd", "gfx1100", "RX 7900 XTX", 96, 64 * KIB, 0.96e6, _ROCM),
        Device("amd", "gfx1201", "RX 9070 XT", 64, 64 * KIB, 0.64e6, _ROCM),
    )
}


def described(target: str) -> Device:
    """A typical device of the architecture `target`."""
    if not isinstance(target, str):
        raise TypeError(f"target must be a name such as 'sm90', not {type(target).__name__}")
    name = target.strip().lower().partition(":")[0].replace("_", "")
    if name.startswith("sm"):
        name = name.removesuffix("a")  # as compilers spell it
    if name not in TARGETS:
        raise ValueError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]


@functools.cache
def probe(handle: torch.device) -> Device:
    """The device that a tensor lives on."""
    if handle.type != "cuda":
        return Device(handle.type, handle.type, handle.type, 1, 0, TARGETS["cpu"].bandwidth, None, handle)
    gpu = torch.cuda.get_device_properties(handle)
    # The vendor comes first: ROCm calls itself "cuda" too, and gives a gfx90a the capability of an H100.
    if torch.version.hip:
        vendor, arch, toolkit = "amd", gpu.gcnArchName.partition(":")[0], torch.version.hip
        shared_memory = gpu.shared_memory_per_block
    else:
        vendor, arch, toolkit = "nvidia", f"sm{gpu.major}{gpu.minor}", str(torch.version.cuda)
        shared_memory = gpu.shared_memory_per_block_optin
    bandwidth = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8  # kHz, double data rate
    bandwidth = bandwidth or TARGETS["cpu"].bandwidth  # a GPU that shares the host's memory may report none
    release = Version(".".join(toolkit.split(".")[:2]))
    return Device(
        vendor, arch, gpu.name, gpu.multi_processor_count, shared_memory, bandwidth, release, handle
    )
