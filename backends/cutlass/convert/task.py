"""What the quantizers' tasks have in common on the host."""

import math
from typing import NamedTuple

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.grid import WHOLE, Block
from fp8dispatch.layout import Layout, round_up
from fp8dispatch_backends.cutlass.convert.job import (
    CHUNK,
    TILE_THREADS,
    Fields,
)

TENSOR, ROW, COLUMN = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1)
WARP, WAVE, MOST_LANES = 32, 64, 1024
MOST_PEERS = 8  # the largest portable cluster
PEERS_US = 0.3


class Result(NamedTuple):
    """A result as the kernels see it: with the rows and columns of the source as that lies in memory."""

    request: QuantizeRequest
    transposed: bool
    place: int  # among the request's results

    def turned(self, pair: tuple[int, int]) -> tuple[int, int]:
        return (pair[1], pair[0]) if self.transposed else pair

    @property
    def block(self) -> Block:
        return self.turned(self.request.block)

    @property
    def aligned(self) -> bool:
        return self.request.data.tidy().rows_aligned(CHUNK)

    def code(self) -> str:
        """As in scales.cuh."""
        values = self.place, FP8.index(self.request.data.dtype), *self.block, self.transposed, self.aligned
        return f"Output<{','.join(str(value).lower() for value in values)}>"


class Task(NamedTuple):
    """What some blocks of a launch do."""

    kind: str
    arguments: tuple[object, ...]  # of its template
    blocks: int
    traffic: float  # the bytes that a copy would move in its time
    extra_us: float
    fields: Fields
    resident: int  # the blocks of TILE_THREADS for which a processor has registers; 0 if any size goes
    threads: int = TILE_THREADS
    peers: int = 1
    brief: bool = False  # as `Pass.beside_gemm`


def most_peers(device: Device) -> int:
    return MOST_PEERS if device.capability >= 90 else 1


def whole_warps(threads: int, device: Device) -> int:
    return round_up(threads, WAVE if device.vendor == "amd" else WARP)


def bytes_moved(source: Layout, results: int) -> int:
    return source.nbytes + results * math.prod(source.shape)
