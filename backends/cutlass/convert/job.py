"""What the conversion kernels have in common on the host: how they see a source, and what is launched."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED, Layout
from fp8dispatch_backends.cutlass.division import inverses
from fp8dispatch_backends.cutlass.formats import ROOT
from fp8dispatch_backends.sources import Program

CHUNK, TILE, TILE_THREADS = 8, 128, 256  # as in chunks.cuh and patches.cuh
LONGEST_WINDOW = 32  # in elements; see shifted.cuh
MOST_BLOCKS = 2**31 - 1024
LAUNCH_US = 1.5  # a kernel that moves next to nothing
BYTES_PER_US_OF_PROCESSOR = 9e4

Fields = dict[str, float]


class Pass(NamedTuple):
    """One launch."""

    program: Program
    name: str
    blocks: int
    threads: int
    # Its argument is one `Params` for each: the request that it serves, and the fields that no call changes.
    parts: tuple[tuple[int, Fields], ...]
    cluster: int = 1
    beside_gemm: bool = False  # the next GEMM should become resident before this ends


class Programs(tuple[Program, ...]):
    """What a job compiles. Users see it by this text, as in the list that `warmup` gives."""

    def __str__(self) -> str:
        return ", then ".join(str(dict(x.defines).get("NAME", x.main)) for x in self)


@dataclass(frozen=True, slots=True)
class Job:
    """The launches that serve one request, or several."""

    passes: tuple[Pass, ...]
    device_us: float
    partials: tuple[int, ...] = ()  # the words of workspace, for each request

    def __str__(self) -> str:
        return ", then ".join(f"{x.name} in {x.blocks} blocks of {x.threads}" for x in self.passes)


def lies_transposed(source: Layout) -> bool:
    """Whether the kernels should read a matrix as its transpose, whose rows are the denser ones."""
    (rows, columns), (pitch, step) = source.shape, source.strides
    return rows > 1 and columns > 1 and 0 < pitch < step


def is_dense(matrix: Layout) -> bool:
    return matrix.strides[1] == 1 and (matrix.shape[0] == 1 or matrix.strides[0] == matrix.shape[1])


def in_whole_chunks(source: Layout) -> bool:
    return source.shape[1] % CHUNK == 0 and source.rows_aligned(min(CHUNK * source.dtype.itemsize, ALIGNED))


def source_defines(source: Layout) -> dict[str, object]:
    return {
        "SOURCE_BYTES": source.dtype.itemsize,
        "SOURCE_IS_FP16": source.dtype == torch.float16,
        "WHOLE_CHUNKS": in_whole_chunks(source),
    }


def program_for(main: str, source: Layout, **defines: object) -> Program:
    return Program(ROOT, f"convert/{main}.cuh", tuple((source_defines(source) | defines).items()))


def source_fields(source: Layout) -> Fields:
    (rows, columns), (pitch, step) = source.shape, source.strides
    dense = pitch == columns >= LONGEST_WINDOW
    return {"rows": rows, "columns": columns, "source_pitch": pitch, "source_step": step, "dense": dense}


def divisor_fields(**divisors: int) -> Fields:
    return {**divisors, **inverses(**divisors)}


def pass_us(traffic: float, blocks: int, device: Device) -> float:
    """The time of a launch that moves `traffic` bytes."""
    return LAUNCH_US + traffic / min(0.9 * device.bandwidth, blocks * BYTES_PER_US_OF_PROCESSOR)
