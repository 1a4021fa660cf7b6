"""The tasks of the quantizers' kernel: segments.cuh, blocks.cuh, strips.cuh and tiles.cuh."""

import math
from typing import NamedTuple

from fp8dispatch.conversion import SECTOR, QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8
from fp8dispatch.grid import WHOLE, Block
from fp8dispatch.layout import Layout, ceil_div, next_power_of_two, round_up
from fp8dispatch_backends.cutlass.convert.job import (
    BYTES_PER_US_OF_PROCESSOR,
    CHUNK,
    MOST_BLOCKS,
    TILE,
    TILE_THREADS,
    Fields,
    divisor_fields,
    in_whole_chunks,
    is_dense,
    source_fields,
)

TENSOR, ROW, COLUMN = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1)
WARP, WAVE, MOST_LANES, SEGMENT_THREADS = 32, 64, 1024, 128
LANES = MOST_LANES // 2  # which leaves registers for a GEMM
SCANNED_ALONE, SCANNED_BYTES = 32 << 10, 1 << 20  # the most that each block, or cluster, reads for itself
SCANNING_BLOCKS = 32  # more would crowd L2
PRESET_COLUMNS = 4096  # under a preset, longer rows are cut into segments
PREFETCHED = 44 << 10  # the bytes, for each processor, by which unaligned rows are fetched ahead
LINE = 128  # of the caches, in bytes
MOST_SLOTS, FEWEST_FINDERS = 32, 128  # every tile reads all the slots of its rows or columns
MOST_PEERS = 8  # the largest portable cluster
BARRIERS_US, PEERS_US = 0.3, 0.3
TWO_CASTS = 1.1  # the time of a tile with two sets of scales, against one with the same bytes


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

    @property
    def through_line(self) -> bool:
        """Whether segments are stored through shared memory. A short row would leave its block idle."""
        return not self.aligned and self.request.data.shape[1] >= WARP * CHUNK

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


def segments(source: Layout, result: Result, device: Device, shared: bool) -> Task | None:
    """For a preset, or scales along rows. A `shared` launch has other tasks too, and blocks of their size."""
    (rows, columns), (height, width), preset = source.shape, result.block, result.request.preset
    if result.transposed or width == 1 or not (preset or height == 1) or (shared and not result.aligned):
        return None
    # With work for every processor, each thread keeps more loads in flight. With less, one is quickest.
    busy = rows * columns >= device.processors * MOST_LANES * CHUNK
    lean = result.aligned and (width or in_whole_chunks(source))  # the others have more work to spread
    wanted = 1 if not busy else 2 if lean and not shared else 4
    most_chunks = (16 if in_whole_chunks(source) and result.aligned else 8) // source.dtype.itemsize
    chunks, most_lanes = min(wanted, most_chunks), TILE_THREADS if shared else MOST_LANES
    if width:
        lanes = width // (CHUNK * chunks)
    else:
        in_row = ceil_div(columns, CHUNK * (max(columns // PRESET_COLUMNS, 1) if preset else 1))
        chunks = min(chunks, next_power_of_two(ceil_div(in_row, WARP)))
        chunks = max(chunks, min(next_power_of_two(ceil_div(in_row, min(most_lanes, LANES))), most_chunks))
        if result.through_line and chunks == 4 and not preset:  # threads past a row's end cost as much
            fitting = [x for x in (4, 5, 3) if x == 4 or in_row <= x * LANES]
            chunks = min(fitting, key=lambda x: x * _whole_warps(ceil_div(in_row, x), device))
        lanes = ceil_div(in_row, chunks)
        alone = not shared and (lanes > WARP or result.through_line)
        lanes = _whole_warps(lanes, device) if alone else next_power_of_two(lanes)
    across = ceil_div(columns, lanes * chunks * CHUNK)
    threads = TILE_THREADS if shared else lanes if lanes > WARP else SEGMENT_THREADS * (1 + busy)
    if result.through_line:  # so no block may span two rows
        in_row = ceil_div(across * lanes, LANES)
        threads = _whole_warps(ceil_div(across * lanes, in_row), device) if width else lanes
        across = round_up(across, threads // lanes)
    if lanes > most_lanes or rows * across * lanes > MOST_BLOCKS:
        return None
    return _segments(source, result, device, chunks, lanes, across, threads)._replace(brief=not busy)


def scanning_segments(source: Layout, result: Result, device: Device) -> Task:
    """For one scale over a small, dense source."""
    rows, columns = source.shape
    share = next_power_of_two(ceil_div(rows * columns, SCANNING_BLOCKS * CHUNK))  # a block's chunks
    peers = most_peers(device) if source.nbytes > SCANNED_ALONE else 1
    lanes = min(max(share, SEGMENT_THREADS), LANES) if peers > 1 else LANES
    lanes = min(lanes, _whole_warps(ceil_div(columns, CHUNK), device))
    chunks = min(ceil_div(share, lanes), ceil_div(columns, lanes * CHUNK), 8 // source.dtype.itemsize)
    across = ceil_div(columns, lanes * chunks * CHUNK)
    task = _segments(source, result, device, chunks, lanes, across, lanes, peers)
    scan_us = ceil_div(task.blocks, device.processors) * source.nbytes / peers / BYTES_PER_US_OF_PROCESSOR
    return task._replace(extra_us=scan_us + PEERS_US * (peers > 1), peers=peers, brief=True)


def _segments(
    source: Layout,
    result: Result,
    device: Device,
    chunks: int,
    lanes: int,
    across: int,
    threads: int,
    scanners: int = 0,
) -> Task:
    line = max(next_power_of_two(threads), TILE_THREADS) * chunks * CHUNK if result.through_line else 0
    count = ceil_div(source.shape[0] * across * lanes, threads)
    ahead = ceil_div(PREFETCHED * device.processors, source.shape[1] * source.dtype.itemsize)
    fields = divisor_fields(across) | {"lanes": lanes, "rows_ahead": ahead}
    arguments = result.code(), chunks, scanners, line
    return Task("Segments", arguments, count, _traffic(source, 1), 0, fields, 0, threads)


def scale_blocks(source: Layout, result: Result, device: Device) -> Task | None:
    """For a dynamic scale for each block of several rows and columns."""
    (height, width), (down, across) = result.block, result.request.scale.shape
    if min(height, width) <= 1 or result.transposed or result.request.preset or not result.aligned:
        return None
    lanes, rows = width // CHUNK, min(height, source.shape[0])
    chunks = next_power_of_two(ceil_div(rows * lanes, TILE_THREADS))
    chunks = min(chunks, (16 if in_whole_chunks(source) else 8) // source.dtype.itemsize)
    threads, count = round_up(ceil_div(rows, chunks) * lanes, WAVE), down * across
    arguments, fields, brief = (result.code(), chunks), divisor_fields(across), count <= device.processors
    return Task("Blocks", arguments, count, _traffic(source, 1), 0, fields, 0, threads, brief=brief)


def strips(source: Layout, result: Result, device: Device) -> Task | None:
    """For a dynamic scale for each column."""
    if result.block != COLUMN or result.request.preset or not result.aligned:
        return None
    rows, columns = source.shape
    down = next_power_of_two(ceil_div(rows, CHUNK))
    # A strip is a line wide, unless a block holds more, or a cluster less.
    chunk_bytes = CHUNK * source.dtype.itemsize
    lanes = max(TILE_THREADS // down, LINE // chunk_bytes)
    lanes = min(lanes, WARP, most_peers(device) * TILE_THREADS // down)
    if (sectors := lanes * chunk_bytes // SECTOR) == 0:
        return None
    peers = ceil_div(down * lanes, TILE_THREADS)
    count = ceil_div(columns, lanes * CHUNK) * peers
    # Narrow strips cost more, above all if they start within sectors, and so do threads that have no rows.
    straddles = source.strides[0] * source.dtype.itemsize % SECTOR != 0
    waste = (1 + 2 / sectors**4) * (1 + straddles / sectors) * math.sqrt(down / ceil_div(rows, CHUNK))
    traffic = _traffic(source, 1) * waste
    extra_us = BARRIERS_US + PEERS_US * (peers > 1)
    resident = _resident(source, device, in_whole_chunks(source))
    return Task("Strips", (result.code(),), count, traffic, extra_us, {"lanes": lanes}, resident, peers=peers)


def tiles(source: Layout, results: list[Result], device: Device) -> tuple[list[Task], int]:
    """For anything. Gives one task, or two that run one after the other, and the words of their workspace."""
    down, across = (ceil_div(size, TILE) for size in source.shape)
    arguments = tuple(result.code() for result in (results[0], results[-1]))
    fields = divisor_fields(across) | {"down": down}
    casts = len({(result.block, result.request.data.dtype) for result in results})
    traffic = _traffic(source, len(results)) * (TWO_CASTS if casts > 1 else 1)
    resident = _resident(source, device, lean=casts == 1 and 1 not in results[0].block)
    cast = Task("Tiles", arguments, down * across, traffic, BARRIERS_US, fields, resident)
    blocks = [result.block for result in results]
    if results[0].request.preset or not any(WHOLE in block for block in blocks):
        return [cast], 0
    resident = _resident(source, device, in_whole_chunks(source))
    finders_down, finders_across = _finders(down, across, blocks, resident * device.processors)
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
    flat = _in_one_column(source, finders) if set(blocks) == {TENSOR} else {}
    find = Task("Maxima", arguments, finders, source.nbytes, 0, fields | flat, resident)
    return [find, cast._replace(fields=fields)], sum(partials)


def most_peers(device: Device) -> int:
    return MOST_PEERS if device.capability >= 90 else 1


def _finders(down: int, across: int, blocks: list[Block], resident: int) -> tuple[int, int]:
    """The grid of `Maxima`: one wave of blocks, with the smallest shares and then the fewest slots."""

    def evenly(tiles: int, most: int) -> int:
        return ceil_div(tiles, ceil_div(tiles, most))

    def cost(grid: tuple[int, int]) -> tuple[int, int]:
        slots = grid[0] * (COLUMN in blocks) + grid[1] * (ROW in blocks)
        return ceil_div(down, grid[0]) * ceil_div(across, grid[1]), slots or grid[0]

    most_down = max(MOST_SLOTS, FEWEST_FINDERS // across) if COLUMN in blocks else resident
    most_across = max(MOST_SLOTS, FEWEST_FINDERS // down) if ROW in blocks else resident
    widths = {evenly(across, most) for most in range(1, min(across, most_across, resident) + 1)}
    return min(((evenly(down, min(most_down, resident // width)), width) for width in widths), key=cost)


def _in_one_column(source: Layout, finders: int) -> Fields:
    """The fields with which `Maxima` sees a dense, unaligned source as contiguous tiles, if it can."""
    rows, rest = divmod(math.prod(source.shape), TILE)
    if rest or not is_dense(source) or in_whole_chunks(source):
        return {}
    down = ceil_div(rows, TILE)
    if down < finders:  # each must have a tile, to fill its slot
        return {}
    grid = {"down": down, "finders_down": finders, "finders_across": 1}
    return source_fields(Layout.packed(source.dtype, rows, TILE)) | divisor_fields(1) | grid


def _whole_warps(threads: int, device: Device) -> int:
    return round_up(threads, WAVE if device.vendor == "amd" else WARP)


def _resident(source: Layout, device: Device, lean: bool) -> int:
    """`lean` is for a task that needs few registers beside its patch."""
    whole = in_whole_chunks(source)
    if source.dtype.itemsize == 4:
        return 1 + whole
    # Windows fit the registers of three blocks only as the compiler allots them for sm90.
    return 2 + whole + (lean or (not whole and device.capability == 90))


def _traffic(source: Layout, results: int) -> int:
    return source.nbytes + results * math.prod(source.shape)
