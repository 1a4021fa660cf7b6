"""Plans the copy kernel, repack.cuh."""

from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import E4M3, FNUZ_TWIN, names
from fp8dispatch.layout import ceil_div
from fp8dispatch_backends.cutlass.convert.job import (
    TILE,
    TILE_THREADS,
    Job,
    Pass,
    lies_transposed,
    pass_us,
    program_for,
    source_fields,
)


def repack_job(request: RepackRequest, device: Device) -> Job:
    source, target = request.source, request.target
    if target.dtype not in (source.dtype, FNUZ_TWIN.get(source.dtype)):
        raise UnsupportedError(f"its copy kernel does not widen to {names(target.dtype)}")
    transposed = lies_transposed(source)
    source, covered = (source.t(), target.t()) if transposed else (source, target)
    down, across = (ceil_div(size, TILE) for size in covered.shape)
    non_finite = 0 if target.dtype == source.dtype else 0x7F if source.dtype == E4M3 else 0x7C
    fields = source_fields(source) | {
        "target_rows": target.shape[0],
        "target_columns": target.shape[1],
        "target_pitch": target.strides[0],
        "across": across,
    }
    return Job(
        program_for("repack", source, TRANSPOSED=transposed, FIRST_NON_FINITE=non_finite, RESIDENT_BLOCKS=4),
        (Pass("repack", down * across, TILE_THREADS),),
        pass_us(source.nbytes + target.nbytes, down * across, device),
        fields,
    )
