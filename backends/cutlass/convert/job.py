"""What the conversion kernels have in common on the host: how they see a source, and what is launched."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED, Layout
from fp8dispatch_backends.cutlass.formats import ROOT
from fp8dispatch_backends.sources import Program

CHUNK, TILE, TILE_THREADS = 8, 128, 256  # as in chunks.cuh and patches.cuh
MOST_BLOCKS = 2**31 - 1024
LAUNCH_US = 1.5  # a kernel that moves next to nothing
BYTES_PER_US_OF_PROCESSOR = 9e4


class Pass(NamedTuple):
    """One launch."""

    name: str
    blocks: int
    threads: int
    beside_gemm: bool = False  # so brief that the next GEMM should be resident and prefetching meanwhile


@dataclass(frozen=True, slots=True)
class Job:
    """The launches that serve a request. All get the same argument."""

    program: Program
    passes: tuple[Pass, ...]
    device_us: float
    fields: dict[str, float] = field(repr=False)  # those of `Params` that are the same in every call
    partials: int = 0  # the words of workspace

    def __str__(self) -> str:
        return ", then ".join(f"{x.name} in {x.blocks} blocks of {x.threads}" for x in self.passes)


def lies_transposed(source: Layout) -> bool:
    """Whether the kernels should read a matrix as its transpose, whose rows are the denser ones."""
    (rows, columns), (pitch, step) = source.shape, source.strides
    return rows > 1 and columns > 1 and 0 < pitch < step


def in_whole_chunks(source: Layout) -> bool:
    return source.shape[1] % CHUNK == 0 and source.rows_aligned(min(CHUNK * source.dtype.itemsize, ALIGNED))


def program_for(main: str, source: Layout, **defines: object) -> Program:
    of_source = {
        "SOURCE_BYTES": source.dtype.itemsize,
        "SOURCE_IS_FP16": source.dtype == torch.float16,
        "WHOLE_CHUNKS": in_whole_chunks(source),
    }
    return Program(ROOT, f"convert/{main}.cuh", tuple((of_source | defines).items()))


def source_fields(source: Layout) -> dict[str, float]:
    return dict(
        zip(("rows", "columns", "source_pitch", "source_step"), source.shape + source.strides, strict=True)
    )


def pass_us(traffic: float, blocks: int, device: Device) -> float:
    """The time of a launch that moves `traffic` bytes."""
    return LAUNCH_US + traffic / min(0.9 * device.bandwidth, blocks * BYTES_PER_US_OF_PROCESSOR)
