"""The quantizers' tasks that go along rows: segments.cuh and spans.cuh."""

import math

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED, Layout, ceil_div, next_power_of_two
from fp8dispatch_backends.cutlass.convert.job import (
    BYTES_PER_US_OF_PROCESSOR,
    CHUNK,
    MOST_BLOCKS,
    TILE,
    TILE_THREADS,
    divisor_fields,
    in_whole_chunks,
    is_dense,
)
from fp8dispatch_backends.cutlass.convert.task import (
    MOST_LANES,
    PEERS_US,
    WARP,
    Result,
    Task,
    bytes_moved,
    most_peers,
    whole_warps,
)
from fp8dispatch_backends.cutlass.division import inverses

SEGMENT_THREADS = 128
LANES = MOST_LANES // 2  # which leaves registers for a GEMM
FEWEST_LANES = 4  # whose chunks in FP8 fill a sector
SCANNED_ALONE, SCANNED_BYTES = 32 << 10, 1 << 20  # the most that each block, or cluster, reads for itself
SCANNING_BLOCKS = 32  # more would crowd L2
PRESET_COLUMNS = 4096  # under a preset, longer rows are cut into segments
PREFETCHED = 44 << 10  # the bytes, for each processor, by which unaligned rows are fetched ahead
SHIFTING_CHUNKS = 2  # what a thread of an unaligned row costs beside its chunks
SPANNED_COLUMNS = 512  # shorter rows go by spans, if they are not aligned


def segments(source: Layout, result: Result, device: Device, shared: bool) -> Task | None:
    """For a preset, or scales along rows. A `shared` launch has other tasks too, and blocks of their size."""
    (rows, columns), (height, width), preset = source.shape, result.block, result.request.preset
    if result.transposed or width == 1 or not (preset or height == 1) or (shared and not result.aligned):
        return None
    busy = _busy(source, device)  # then each thread keeps more loads in flight; else one is quickest
    lean = result.aligned and (width or in_whole_chunks(source))  # the others have more work to spread
    wanted = 1 if not busy else 2 if lean and not shared else 4
    most_chunks = (16 if in_whole_chunks(source) and result.aligned else 8) // source.dtype.itemsize
    chunks, most_lanes = min(wanted, most_chunks), TILE_THREADS if shared else MOST_LANES
    if width:
        lanes = width // (CHUNK * chunks)
    else:
        in_row = ceil_div(columns, CHUNK * (max(columns // PRESET_COLUMNS, 1) if preset else 1))
        chunks = max(chunks, min(next_power_of_two(ceil_div(in_row, min(most_lanes, LANES))), most_chunks))

        def group(chunks: int) -> int:
            lanes = ceil_div(in_row, chunks)
            return whole_warps(lanes, device) if lanes > WARP and not shared else next_power_of_two(lanes)

        fits = busy and most_chunks >= 4 >= chunks and not (preset or shared)
        chunks = min(chunks, next_power_of_two(ceil_div(in_row, FEWEST_LANES if fits else WARP)))
        if fits:  # since threads past a row's end cost as much as the others
            fitting = [chunks, *(x for x in (5, 3) if group(x) >= FEWEST_LANES and in_row <= x * LANES)]
            chunks = min(fitting, key=lambda x: group(x) * (x + SHIFTING_CHUNKS * (not lean)))
        lanes = group(chunks)
    across = ceil_div(columns, lanes * chunks * CHUNK)
    threads = TILE_THREADS if shared else lanes * max(SEGMENT_THREADS * (1 + busy) // lanes, 1)
    if lanes > most_lanes or rows * across * lanes > MOST_BLOCKS:
        return None
    return _segments(source, result, device, chunks, lanes, across, threads)._replace(brief=not busy)


def scanning_segments(source: Layout, result: Result, device: Device) -> Task:
    """For one scale over a small, dense source."""
    rows, columns = source.shape
    share = next_power_of_two(ceil_div(rows * columns, SCANNING_BLOCKS * CHUNK))  # a block's chunks
    peers = most_peers(device) if source.nbytes > SCANNED_ALONE else 1
    lanes = min(max(share, SEGMENT_THREADS), LANES) if peers > 1 else LANES
    lanes = min(lanes, whole_warps(ceil_div(columns, CHUNK), device))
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
    line = max(next_power_of_two(threads), TILE_THREADS) * chunks * CHUNK if not result.aligned else 0
    count = ceil_div(source.shape[0] * across * lanes, threads)
    ahead = ceil_div(PREFETCHED * device.processors, source.shape[1] * source.dtype.itemsize)
    fields = divisor_fields(across=across, lanes=lanes) | {"rows_ahead": ahead}
    arguments = result.code(), chunks, scanners, line
    return Task("Segments", arguments, count, bytes_moved(source, 1), 0, fields, 0, threads)


def spans(source: Layout, result: Result, device: Device) -> Task | None:
    """For dynamic scales along many rows that are too short for segments."""
    (rows, columns), (height, width) = source.shape, result.block
    if result.transposed or height != 1 or result.request.preset or not _busy(source, device):
        return None
    last = (width and columns % width) or columns  # the elements under a row's last scale
    short = last >= CHUNK and columns < (TILE if in_whole_chunks(source) else SPANNED_COLUMNS)
    if not (short and all(is_dense(x) and x.alignment >= ALIGNED for x in (source, result.request.data))):
        return None
    chunks = 8 // source.dtype.itemsize
    span_rows = chunks * TILE_THREADS // columns * CHUNK  # so every span starts at a whole chunk
    threads = whole_warps(ceil_div(span_rows * columns, chunks * CHUNK), device)
    fields = divisor_fields(across=result.request.scale.shape[1]) | {"span_rows": span_rows}
    fields |= inverses(columns=columns)
    arguments = result.code(), chunks, TILE_THREADS
    return Task("Spans", arguments, ceil_div(rows, span_rows), bytes_moved(source, 1), 0, fields, 0, threads)


def _busy(source: Layout, device: Device) -> bool:
    """Whether there is work for all the threads of every processor."""
    return math.prod(source.shape) >= device.processors * MOST_LANES * CHUNK
