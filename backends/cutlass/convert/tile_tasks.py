"""The quantizers' tasks that take many rows at once: blocks.cuh, strips.cuh and tiles.cuh."""

import math

from fp8dispatch.conversion import SECTOR
from fp8dispatch.device import Device
from fp8dispatch.grid import WHOLE, Block
from fp8dispatch.layout import Layout, ceil_div, next_power_of_two, round_up
from fp8dispatch_backends.cutlass.convert.job import (
    CHUNK,
    TILE,
    TILE_THREADS,
    Fields,
    divisor_fields,
    in_whole_chunks,
    is_dense,
    source_fields,
)
from fp8dispatch_backends.cutlass.convert.task import (
    COLUMN,
    PEERS_US,
    ROW,
    TENSOR,
    WARP,
    WAVE,
    Result,
    Task,
    bytes_moved,
    most_peers,
)

LINE = 128  # of the caches, in bytes
MOST_SLOTS, FEWEST_FINDERS = 32, 128  # every tile reads all the slots of its rows or columns
FOLD_TILES = 4  # the tiles that each finder must be spared, to pay for a launch that folds more slots
BARRIERS_US = 0.3
TWO_CASTS = 1.1  # the time of a tile with two sets of scales, against one with the same bytes


def scale_blocks(source: Layout, result: Result, device: Device) -> Task | None:
    """For a dynamic scale for each block of several rows and columns."""
    (height, width), (down, across) = result.block, result.request.scale.shape
    if min(height, width) <= 1 or result.transposed or result.request.preset or not result.aligned:
        return None
    lanes, rows = width // CHUNK, min(height, source.shape[0])
    chunks = next_power_of_two(ceil_div(rows * lanes, TILE_THREADS))
    chunks = min(chunks, (16 if in_whole_chunks(source) else 8) // source.dtype.itemsize)
    threads, count = round_up(ceil_div(rows, chunks) * lanes, WAVE), down * across
    arguments, fields, brief = (
        (result.code(), chunks),
        divisor_fields(across=across),
        count <= device.processors,
    )
    return Task("Blocks", arguments, count, bytes_moved(source, 1), 0, fields, 0, threads, brief=brief)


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
    traffic = bytes_moved(source, 1) * waste
    extra_us = BARRIERS_US + PEERS_US * (peers > 1)
    resident = _resident(source, device, in_whole_chunks(source))
    return Task("Strips", (result.code(),), count, traffic, extra_us, {"lanes": lanes}, resident, peers=peers)


def tiles(source: Layout, results: list[Result], device: Device) -> tuple[list[Task], int]:
    """For anything. Gives tasks that run one after the other, and the words of their workspace."""
    down, across = (ceil_div(size, TILE) for size in source.shape)
    arguments = tuple(result.code() for result in (results[0], results[-1]))
    fields = divisor_fields(across=across) | {"down": down}
    casts = len({(result.block, result.request.data.dtype) for result in results})
    traffic = bytes_moved(source, len(results)) * (TWO_CASTS if casts > 1 else 1)
    resident = _resident(source, device, lean=casts == 1 and 1 not in results[0].block)
    cast = Task("Tiles", arguments, down * across, traffic, BARRIERS_US, fields, resident)
    blocks = [result.block for result in results]
    if results[0].request.preset or not any(WHOLE in block for block in blocks):
        return [cast], 0
    resident = _resident(source, device, in_whole_chunks(source))
    finders_down, finders_across, folds = _finders(down, across, blocks, resident * device.processors)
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
        "most_slots": min(finders_down, finders_across) if folds else finders,
        "second_partials": partials[0],
    }
    flat = _in_one_column(source, finders) if set(blocks) == {TENSOR} else {}
    find = Task("Maxima", arguments, finders, source.nbytes, 0, fields | flat, resident)
    fold = Task("Fold", arguments, across if finders_down > finders_across else down, 0, 0, fields, resident)
    return [find, *[fold] * folds, cast._replace(fields=fields)], sum(partials)


def _finders(down: int, across: int, blocks: list[Block], resident: int) -> tuple[int, int, bool]:
    """The grid of `Maxima`, and whether `Fold` follows: one wave, with small shares and then few slots."""

    def evenly(tiles: int, most: int) -> int:
        return ceil_div(tiles, ceil_div(tiles, most))

    def share(grid: tuple[int, int]) -> int:
        return ceil_div(down, grid[0]) * ceil_div(across, grid[1])

    def cost(grid: tuple[int, int]) -> tuple[int, int]:
        return share(grid), grid[0] * (COLUMN in blocks) + grid[1] * (ROW in blocks) or grid[0]

    def best(most_down: int, most_across: int) -> tuple[int, int]:
        widths = {evenly(across, most) for most in range(1, min(across, most_across, resident) + 1)}
        return min(((evenly(down, min(most_down, resident // width)), width) for width in widths), key=cost)

    full = best(resident, resident)
    limited = best(
        max(MOST_SLOTS, FEWEST_FINDERS // across) if COLUMN in blocks else resident,
        max(MOST_SLOTS, FEWEST_FINDERS // down) if ROW in blocks else resident,
    )
    folds = share(limited) - share(full) >= FOLD_TILES
    return *(full if folds else limited), folds


def _in_one_column(source: Layout, finders: int) -> Fields:
    """The fields with which `Maxima` sees a dense, unaligned source as contiguous tiles, if it can."""
    rows, rest = divmod(math.prod(source.shape), TILE)
    if rest or not is_dense(source) or in_whole_chunks(source):
        return {}
    down = ceil_div(rows, TILE)
    if down < finders:  # each must have a tile, to fill its slot
        return {}
    grid = {"down": down, "finders_down": finders, "finders_across": 1}
    return source_fields(Layout.packed(source.dtype, rows, TILE)) | divisor_fields(across=1) | grid


def _resident(source: Layout, device: Device, lean: bool) -> int:
    """`lean` is for a task that needs few registers beside its patch."""
    whole = in_whole_chunks(source)
    if source.dtype.itemsize == 4:
        return 1 + whole
    # Windows fit the registers of three blocks only as the compiler allots them for sm90.
    return 2 + whole + (lean or (not whole and device.capability == 90))
