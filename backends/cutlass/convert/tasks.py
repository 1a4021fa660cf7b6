"""The tasks of the quantizers' kernel: segments.cuh, strips.cuh and tiles.cuh."""

import math
from typing import NamedTuple

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.grid import WHOLE, Block
from fp8dispatch.layout import Layout, ceil_div, round_up
from fp8dispatch_backends.cutlass.convert.job import (
    BYTES_PER_US_OF_PROCESSOR,
    CHUNK,
    MOST_BLOCKS,
    TILE,
    TILE_THREADS,
    Fields,
    divisor_fields,
    in_whole_chunks,
)

TENSOR, ROW, COLUMN = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1)
WARP, WAVE, MOST_LANES, SEGMENT_THREADS = 32, 64, 1024, 128
SCANNED_BYTES = 1 << 20  # the most that every block may read for itself
MOST_SLOTS, FEWEST_FINDERS = 32, 128  # every tile reads all the slots of its rows or columns
MOST_PEERS = 8  # the largest portable cluster
BARRIERS_US, PEERS_US = 0.3, 0.3
K = {}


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
    traffic: float  # in bytes
    extra_us: float
    fields: Fields
    resident: int  # the blocks of TILE_THREADS for which a processor has registers; 0 if any size goes
    threads: int = TILE_THREADS
    peers: int = 1
    brief: bool = False  # as `Pass.beside_gemm`


def segments(source: Layout, result: Result, device: Device, shared: bool) -> Task | None:
    """For a preset, or scales along rows. A `shared` launch has other tasks too, and blocks of their size."""
    (rows, columns), (height, width), preset = source.shape, result.block, result.request.preset
    if result.transposed or width == 1 or not (preset or height == 1):
        return None
    # With work for every processor, each thread keeps more loads in flight. With less, one is quickest.
    busy = rows * columns >= device.processors * MOST_LANES * CHUNK
    most_chunks, most_lanes = _most_chunks(source), TILE_THREADS if shared else MOST_LANES
    wanted = 1 if not busy else K.get("shared_chunks", 4) if shared else K.get("chunks", 2 if in_whole_chunks(source) and result.aligned else 4)
    wanted = min(wanted, most_chunks)
    if width:
        chunks = min(wanted, 4)
        lanes = width // (CHUNK * chunks)
        if lanes < 2 * CHUNK and not result.aligned:
            return None
    else:
        in_row = ceil_div(min(columns, 4096) if preset else columns, CHUNK)
        chunks = min(wanted, _power_of_two(ceil_div(in_row, WARP)))
        chunks = max(chunks, min(_power_of_two(ceil_div(in_row, min(most_lanes, 512))), most_chunks))
        lanes = max(ceil_div(in_row, chunks), 1 if result.aligned else WARP)
        whole_warps = lanes > WARP and not shared
        lanes = round_up(lanes, WAVE if device.vendor == "amd" else WARP) if whole_warps else _power_of_two(lanes)
    across = ceil_div(columns, lanes * chunks * CHUNK)
    if lanes > most_lanes or rows * across * lanes > MOST_BLOCKS:
        return None
    threads = TILE_THREADS if shared else lanes if lanes > WARP else SEGMENT_THREADS * (1 + busy)
    blocks = ceil_div(rows * across * lanes, threads)
    fields = divisor_fields(across) | {"lanes": lanes}
    arguments = result.code(), chunks, "kOwnGroup"
    return Task("Segments", arguments, blocks, _traffic(source, 1), 0, fields, 0, threads, brief=not busy)


def scanning_segments(source: Layout, result: Result, device: Device) -> Task:
    """For one scale over a small, dense source."""
    rows, columns = source.shape
    lanes = MOST_LANES // 2  # which leaves registers for a GEMM
    across = ceil_div(columns, lanes * CHUNK)
    scan_us = ceil_div(rows * across, device.processors) * source.nbytes / BYTES_PER_US_OF_PROCESSOR
    fields = divisor_fields(across) | {"lanes": lanes}
    arguments = result.code(), 1, "kScan"
    return Task("Segments", arguments, rows * across, _traffic(source, 1), scan_us, fields, 0, lanes, brief=True)


def peer_segments(source: Layout, result: Result) -> Task | None:
    """For one scale over a source that has a row for each peer."""
    peers, in_row = source.shape[0], ceil_div(source.shape[1], CHUNK)
    chunks = min(_power_of_two(ceil_div(in_row, K.get("peer_lanes", 512))), _most_chunks(source))
    lanes = round_up(ceil_div(in_row, chunks), WARP)
    if lanes > MOST_LANES:
        return None
    fields: Fields = {"lanes": lanes}
    arguments = result.code(), chunks, "kPeers"
    return Task("Segments", arguments, peers, _traffic(source, 1), PEERS_US, fields, 0, lanes, peers, True)


def blocks(source: Layout, result: Result, device: Device) -> Task | None:
    """For a dynamic scale for each block of several rows and columns."""
    (height, width), (down, across) = result.block, result.request.scale.shape
    lanes, rows = width // CHUNK, min(height, source.shape[0])
    if min(height, width) <= 1 or result.transposed or result.request.preset or (lanes < 2 * CHUNK and not result.aligned):
        return None
    chunks = _power_of_two(ceil_div(rows * lanes, K.get("block_threads", 512)))
    threads = round_up(ceil_div(rows, chunks) * lanes, WAVE)
    brief = down * across <= device.processors
    return Task("Blocks", (result.code(), chunks), down * across, _traffic(source, 1), 0, divisor_fields(across), 0, threads, brief=brief)


def strips(source: Layout, result: Result, device: Device) -> Task | None:
    """For a dynamic scale for each column."""
    if K.get("nostrips") or result.block != COLUMN or result.request.preset or not result.aligned:
        return None
    down, across = (_power_of_two(ceil_div(size, CHUNK)) for size in source.shape)
    # Wide strips are read best, and those that one block holds need no peers.
    lanes = min(max(TILE_THREADS // down, K.get("lanes", 4)), WARP)
    lanes = min(lanes, most_peers(device) * TILE_THREADS // down)
    if lanes * CHUNK * source.dtype.itemsize < 32:
        return None
    peers = ceil_div(down * lanes, TILE_THREADS)
    blocks = ceil_div(source.shape[1], lanes * CHUNK) * peers
    extra_us = BARRIERS_US + PEERS_US * (peers > 1)
    return Task(
        "Strips", (result.code(),), blocks, _traffic(source, 1), extra_us, {"lanes": lanes}, _resident(source), peers=peers
    )


def tiles(source: Layout, results: list[Result], device: Device) -> tuple[list[Task], int]:
    """For anything. Gives one task, or two that run one after the other, and the words of their workspace."""
    down, across = (ceil_div(size, TILE) for size in source.shape)
    arguments = tuple(result.code() for result in (results[0], results[-1]))
    fields = divisor_fields(across) | {"down": down}
    traffic, resident = _traffic(source, len(results)), _resident(source)
    cast = Task("Tiles", arguments, down * across, traffic, BARRIERS_US, fields, resident)
    blocks = [result.block for result in results]
    if results[0].request.preset or not any(WHOLE in block for block in blocks):
        return [cast], 0
    finders_down, finders_across = _finders(down, across, blocks, K.get("finders", resident) * device.processors)
    finders = finders_down * finders_across
    words = {
        TENSOR: round_up(finders, 4),
        ROW: down * TILE * finders_across,
        COLUMN: across * TILE * finders_down,
    }
    partials = [words.get(block, 0) for block in blocks]
    fields = fields | {
        "finders_down": finders_down,
        "finders_across": finders_across,
        "second_partials": partials[0],
    }
    if K.get("coop"):
        return [cast._replace(fields=fields)], sum(partials)
    find = Task("Maxima", arguments, finders, source.nbytes, 0, fields, resident)
    return [find, cast._replace(fields=fields)], sum(partials)


def most_peers(device: Device) -> int:
    return MOST_PEERS if device.capability >= 90 else 1


def _finders(down: int, across: int, blocks: list[Block], resident: int) -> tuple[int, int]:
    """The grid of `Maxima`: blocks that all run at once, with even shares and few slots a scale."""

    def evenly(tiles: int, most: int) -> int:
        return ceil_div(tiles, ceil_div(tiles, max(most, 1)))

    most_down = max(MOST_SLOTS, FEWEST_FINDERS // across) if COLUMN in blocks else resident
    most_across = max(MOST_SLOTS, FEWEST_FINDERS // down) if ROW in blocks else resident
    finders_across = evenly(across, min(most_across, max(math.isqrt(resident), resident // down)))
    return evenly(down, min(most_down, resident // finders_across)), finders_across


def _most_chunks(source: Layout) -> int:
    return (16 if in_whole_chunks(source) else 8) // source.dtype.itemsize


def _resident(source: Layout) -> int:
    if "resident" in K:
        return K["resident"]
    return 1 + in_whole_chunks(source) + (source.dtype.itemsize == 2)


def _traffic(source: Layout, results: int) -> int:
    return source.nbytes + results * math.prod(source.shape)


def _power_of_two(value: int) -> int:
    """The least one that is no smaller."""
    return 1 << (value - 1).bit_length()
