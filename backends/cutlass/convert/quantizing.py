"""Plans the quantizers, segments.cuh and tiles.cuh."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FP8
from fp8dispatch.grid import WHOLE, Block
from fp8dispatch.layout import Layout, ceil_div, round_up
from fp8dispatch_backends.cutlass.convert.job import (
    BYTES_PER_US_OF_PROCESSOR,
    CHUNK,
    MOST_BLOCKS,
    TILE,
    TILE_THREADS,
    Job,
    Pass,
    in_whole_chunks,
    lies_transposed,
    pass_us,
    program_for,
    source_fields,
)

TENSOR = (WHOLE, WHOLE)
PREFIXES = ("first", "second")
WHOLE_SHIFT = 62
WARP, WAVE, MOST_LANES, SEGMENT_THREADS = 32, 64, 1024, 128
SCANNED_BYTES = 1 << 20  # the most that every block may read for itself
MOST_SLOTS, FEWEST_FINDERS = 32, 128  # every tile reads all the slots of its rows or columns
TILE_BARRIERS_US = 0.3


class Result(NamedTuple):
    """A result as the kernels see it: with the rows and columns of the source as that lies in memory."""

    request: QuantizeRequest
    transposed: bool

    def turned(self, pair: tuple[int, int]) -> tuple[int, int]:
        return (pair[1], pair[0]) if self.transposed else pair

    @property
    def block(self) -> Block:
        return self.turned(self.request.block)


def quantize_jobs(request: QuantizeRequest, device: Device) -> Iterator[Job]:
    transposed = lies_transposed(request.source)
    source = request.source.t() if transposed else request.source
    results = [Result(part, transposed != bool(index)) for index, part in enumerate(request.parts)]
    if any(WHOLE in x.block and max(x.block) > 1 for x in results):
        raise UnsupportedError("its scales span a whole axis only for one row, one column or the tensor")
    if len(results) == 1 and not transposed:
        source, results = _flattened(source, request)
        if job := _segments(source, results[0], device):
            yield job
    yield _tiles(source, results, device)


def _flattened(source: Layout, request: QuantizeRequest) -> tuple[Layout, list[Result]]:
    """Under one scale the shape of dense data does not matter, so it takes one that fills the tiles."""
    size = math.prod(source.shape)
    if request.block == TENSOR and size % TILE == 0 and _is_dense(source) and _is_dense(request.data):
        width = math.gcd(size, 32 * TILE) if size * source.dtype.itemsize <= SCANNED_BYTES else TILE
        source, data = (
            replace(x, shape=(size // width, width), strides=(width, 1)) for x in (source, request.data)
        )
        request = replace(request, source=source, data=data)
    return source, [Result(request, False)]


def _is_dense(matrix: Layout) -> bool:
    return matrix.strides[1] == 1 and (matrix.shape[0] == 1 or matrix.strides[0] == matrix.shape[1])


def _segments(source: Layout, result: Result, device: Device) -> Job | None:
    (rows, columns), (height, width), preset = source.shape, result.block, result.request.preset
    scans = not preset and result.block == TENSOR
    if width == 1 or not (preset or height == 1 or scans):
        return None
    if scans and not (_is_dense(source) and source.nbytes <= SCANNED_BYTES):
        return None

    # With work for every processor, each thread keeps two loads in flight. With less, one is quickest.
    busy = rows * columns >= device.processors * MOST_LANES * CHUNK
    most_chunks = (16 if in_whole_chunks(source) else 8) // source.dtype.itemsize
    if scans:
        chunks, lanes = 1, MOST_LANES // 2  # which leaves registers for a GEMM
    elif width:
        chunks = 1 + busy
        lanes = width // (CHUNK * chunks)
    else:
        in_row = ceil_div(min(columns, 4096) if preset else columns, CHUNK)
        chunks = min(1 + busy, _power_of_two(ceil_div(in_row, WARP)))
        chunks = max(chunks, min(_power_of_two(ceil_div(in_row, MOST_LANES // 2)), most_chunks))
        lanes = ceil_div(in_row, chunks)
        lanes = (
            round_up(lanes, WAVE if device.vendor == "amd" else WARP)
            if lanes > WARP
            else _power_of_two(lanes)
        )
    across = ceil_div(columns, lanes * chunks * CHUNK)
    threads = lanes if lanes > WARP else SEGMENT_THREADS * (1 + busy)
    blocks = ceil_div(rows * across * lanes, threads)
    if lanes > MOST_LANES or rows * across > MOST_BLOCKS:
        return None

    time_us = pass_us(source.nbytes + rows * columns, blocks, device)
    if scans:
        time_us += ceil_div(blocks, device.processors) * source.nbytes / BYTES_PER_US_OF_PROCESSOR
    # BESIDE_GEMM changes no code, but gives each setting of the pass a function of its own.
    program = program_for(
        "segments",
        source,
        FIRST_FORMAT=FP8.index(result.request.data.dtype),
        CHUNKS=chunks,
        SCANS=scans,
        BESIDE_GEMM=not busy,
    )
    fields = _fields(source, [result]) | {"across": across, "lanes": lanes}
    return Job(program, (Pass("quantize_segments", blocks, threads, not busy),), time_us, fields)


def _tiles(source: Layout, results: list[Result], device: Device) -> Job:
    down, across = (ceil_div(size, TILE) for size in source.shape)
    # The blocks for which a processor has registers.
    resident = 3 if in_whole_chunks(source) and source.dtype.itemsize == 2 else 2
    tiles = down * across
    defines: dict[str, object] = {"RESULTS": len(results), "RESIDENT_BLOCKS": resident}
    for prefix, result in zip(PREFIXES, (results[0], results[-1]), strict=True):
        values = FP8.index(result.request.data.dtype), *result.block, result.transposed
        names = (f"{prefix.upper()}_{name}" for name in ("FORMAT", "HEIGHT", "WIDTH", "TRANSPOSED"))
        defines |= zip(names, values, strict=True)
    passes = [Pass("quantize_tiles", tiles, TILE_THREADS)]
    time_us = TILE_BARRIERS_US + pass_us(
        source.nbytes + len(results) * math.prod(source.shape), tiles, device
    )
    fields, partials = _fields(source, results) | {"down": down, "across": across}, [0]

    blocks = [result.block for result in results]
    if not results[0].request.preset and any(WHOLE in block for block in blocks):
        finders_down, finders_across = _finders(down, across, blocks, resident * device.processors)
        finders = finders_down * finders_across
        words = {
            TENSOR: round_up(finders, 4),
            (1, WHOLE): down * TILE * finders_across,
            (WHOLE, 1): across * TILE * finders_down,
        }
        partials = [words.get(block, 0) for block in blocks]
        fields |= {
            "finders_down": finders_down,
            "finders_across": finders_across,
            "second_partials": partials[0],
        }
        passes.insert(0, Pass("find_maxima", finders, TILE_THREADS))
        time_us += pass_us(source.nbytes, finders, device)
    return Job(program_for("tiles", source, **defines), tuple(passes), time_us, fields, sum(partials))


def _finders(down: int, across: int, blocks: list[Block], resident: int) -> tuple[int, int]:
    """The grid of `find_maxima`: blocks that all run at once, with even shares and few slots a scale."""

    def evenly(tiles: int, most: int) -> int:
        return ceil_div(tiles, ceil_div(tiles, max(most, 1)))

    most_down = max(MOST_SLOTS, FEWEST_FINDERS // across) if (WHOLE, 1) in blocks else resident
    most_across = max(MOST_SLOTS, FEWEST_FINDERS // down) if (1, WHOLE) in blocks else resident
    finders_across = evenly(across, min(most_across, max(math.isqrt(resident), resident // down)))
    return evenly(down, min(most_down, resident // finders_across)), finders_across


def _fields(source: Layout, results: list[Result]) -> dict[str, float]:
    request = results[0].request
    fields = source_fields(source) | {
        "has_preset": bool(request.preset),
        "preset_is_amax": bool(request.preset and request.preset.is_amax),
        "power_of_two": request.power_of_two,
        "amax_limit": request.amax_limit or math.inf,
    }
    fields |= dict.fromkeys(
        ("second_partials", "across", "down", "lanes", "finders_across", "finders_down"), 0
    )
    for prefix, result in zip(PREFIXES, (results[0], results[-1]), strict=True):
        part = result.request
        given = part.preset.grid.strides if part.preset and part.preset.grid else (0, 0)
        fields[f"{prefix}_pitch"] = part.data.strides[0]
        for axis, side, stride, preset_stride in zip(
            ("row", "column"),
            result.block,
            result.turned(part.scale.strides),
            result.turned(given),
            strict=True,
        ):
            fields[f"{prefix}_{axis}_shift"] = side.bit_length() - 1 if side else WHOLE_SHIFT
            fields[f"{prefix}_{axis}_stride"] = stride
            fields[f"{prefix}_preset_{axis}_stride"] = preset_stride
    return fields


def _power_of_two(value: int) -> int:
    """The least one that is no smaller."""
    return 1 << (value - 1).bit_length()
