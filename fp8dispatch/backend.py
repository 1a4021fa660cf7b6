"""What a backend is. It registers its class under the entry-point group ``fp8dispatch.backends``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch

from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import WIDE
from fp8dispatch.grid import Block
from fp8dispatch.request import GemmRequest, GroupAxis, Launch

TORCH_OP_HOST_US = 7.0  # the host time of one small eager operator


@dataclass(frozen=True, slots=True)
class Missing:
    """Software that a backend needs and this machine lacks."""

    reason: str
    command: str  # the one that mends it

    def __str__(self) -> str:
        return f"{self.reason} (to mend it: {self.command})"


@dataclass(frozen=True, slots=True)
class GridNeeds:
    """The exact form in which a kernel wants a scale: a dense, aligned fp32 grid."""

    block: Block  # as fine as the request's, or finer
    k_contiguous: bool = True  # else the rows of the operand are contiguous
    k_multiple: int = 1  # the number of blocks along K is padded to a multiple of this


@dataclass(frozen=True, slots=True)
class Needs:
    """What a GEMM kernel takes as it is. `staging` copies, pads and converts the rest.

    Whatever is stated, a kernel gets its scale tensors in fp32 and a contiguous bias.
    """

    formats: tuple[torch.dtype, ...]  # others are re-encoded as fnuz, or widened to bf16, if that is listed
    alignment: int = 0  # if not 0, operands are contiguous along K with rows aligned to these bytes
    multiples: tuple[int, int, int] = (1, 1, 1)  # of M, N and K
    grids: tuple[GridNeeds, GridNeeds] | None = None  # None: any strides, and the request's own blocks
    number_scales: bool = False  # takes Python numbers as scales
    outputs: tuple[torch.dtype, ...] = WIDE  # others are rounded from an fp32 result
    biases: tuple[torch.dtype, ...] = WIDE  # others are widened, or added to an fp32 result
    accumulates: bool = True
    dense_output: bool = False  # writes only a contiguous, aligned matrix, and wants an aligned bias
    # The axes along which it serves groups. From group to group `b` then steps by a positive multiple of
    # `alignment`, and a dense output is contiguous. Along "m", `a` has one scale a row or one for all rows.
    group_axes: tuple[GroupAxis, ...] = ()


@dataclass(frozen=True, slots=True)
class Offer:
    """One way in which a backend can serve a request."""

    kernel: Hashable  # what must be compiled; offers that share a binary have equal kernels
    device_us: float
    host_us: float
    build: Callable[[], Launch]  # compiles and loads it, with the request's device as the current one
    schedule: object = ""  # what is decided at launch; `explain` prints it after the kernel
    # Gives a GEMM with the same bits that also quantizes `a`, where one is faster than the two launches.
    # That takes the quantizer's source and preset in place of `a` and its scale.
    quantizing: Callable[[QuantizeRequest], "Offer | None"] = lambda quantize: None
    # Gives a GEMM with the same bits, where another launch suits one right behind a quantizer or a copy.
    following: Callable[[], "Offer | None"] = lambda: None


class Backend(ABC):
    """Makes offers. Only `Offer.build` may import a compiler or touch the device.

    A method that cannot serve its request raises UnsupportedError with the reason. Requests are
    never empty, and their device may be a described one.
    """

    # On a GPU that was never timed the lowest goes first: 0 is the vendor's library, 1 a kernel written
    # for the architecture, 2 a portable one, and 3 the reference.
    preference: int
    is_reference = False
    takes_addresses = False  # its launches ask a tensor for nothing but `data_ptr()`

    def missing(self, device: Device) -> Missing | None:
        """What this machine lacks for the backend to run on `device`."""
        return None

    @abstractmethod
    def needs(self, request: GemmRequest, device: Device) -> Needs:
        """The form that the request must be brought into. It refuses a device that it never serves."""

    @abstractmethod
    def gemm(self, request: GemmRequest, device: Device) -> Iterable[Offer]:
        """Every way to serve a request that meets its needs. The registry takes the fastest."""

    def quantize(self, request: QuantizeRequest, device: Device) -> Iterable[Offer]:
        raise UnsupportedError("it has no quantizer")

    def repack(self, request: RepackRequest, device: Device) -> Iterable[Offer]:
        raise UnsupportedError("it has no copy kernel")
