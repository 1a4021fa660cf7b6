"""Plans the copy kernel, repack.cuh."""

from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import E4M3, FNUZ_TWIN, names
from fp8dispatch.layout import ceil_div
from fp8dispatch_backends.cutlass.convert.job import (
    CHUNK,
    MOST_BLOCKS,
    TILE,
    TILE_THREADS,
    Job,
    Pass,
    divisor_fields,
    in_whole_chunks,
    lies_transposed,
    pass_us,
    program_for,
    source_fields,
)

PIECE = 2 * CHUNK  # as in repack.cuh


def repack_job(request: RepackRequest, device: Device) -> Job:
    source, target = request.source, request.target
    if target.dtype not in (source.dtype, FNUZ_TWIN.get(source.dtype)):
        raise UnsupportedError(f"its copy kernel does not widen to {names(target.dtype)}")
    transposed = lies_transposed(source)
    source, covered = (source.t(), target.t()) if transposed else (source, target)
    non_finite = 0 if target.dtype == source.dtype else 0x7F if source.dtype == E4M3 else 0x7C
    across, pieces = ceil_div(target.shape[1], PIECE), 0
    count = target.shape[0] * across
    by_rows = not transposed and source.strides[1] == 1 and target.rows_aligned(PIECE)
    if by_rows and max(count, *target.shape) <= MOST_BLOCKS:
        pieces = 2 if count >= 8 * TILE_THREADS * device.processors else 1
        name, blocks = "repack_rows", ceil_div(count, pieces * TILE_THREADS)
    else:
        down, across = (ceil_div(size, TILE) for size in covered.shape)
        name, blocks = "repack_tiles", down * across
    fields = source_fields(source) | {
        "target_rows": target.shape[0],
        "target_columns": target.shape[1],
        "target_pitch": target.strides[0],
    }
    fields |= divisor_fields(across=across)
    program = program_for(
        "repack",
        source,
        TRANSPOSED=transposed,
        ALIGNED_TARGET=target.rows_aligned(CHUNK),
        PIECES=pieces,
        FIRST_NON_FINITE=non_finite,
        RESIDENT_BLOCKS=4 if pieces or in_whole_chunks(source) else 3 if device.capability < 100 else 2,
    )
    needs_l1 = not (pieces or in_whole_chunks(source))  # for the overlapping windows of a tile
    launched = Pass(program, name, blocks, TILE_THREADS, ((0, fields),), beside_gemm=not needs_l1)
    return Job((launched,), pass_us(source.nbytes + target.nbytes, blocks, device))
