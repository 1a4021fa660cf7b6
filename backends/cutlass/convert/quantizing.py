"""Plans the quantizers: which tasks serve a request, and which of them share a launch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import Layout, round_up
from fp8dispatch_backends.cutlass.convert import row_tasks, tile_tasks
from fp8dispatch_backends.cutlass.convert.job import (
    TILE,
    TILE_THREADS,
    Fields,
    Job,
    Pass,
    divisor_fields,
    is_dense,
    lies_transposed,
    pass_us,
    program_for,
    source_defines,
    source_fields,
)
from fp8dispatch_backends.cutlass.convert.task import MOST_LANES, TENSOR, Result, Task, most_peers

# Beyond these a launch less gains little, and two reads of one source fall apart in L2.
JOINT_BYTES = 32 << 20
PREFIXES = ("first", "second")
# Those of `Params` that only some tasks read.
TASK_FIELDS = (
    "second_partials",
    "columns_inverse",
    "down",
    "most_slots",
    "rows_ahead",
    "span_rows",
    "finders_across",
    "finders_down",
)


class Way(NamedTuple):
    """One way to serve a request."""

    source: Layout  # as its tasks see it
    results: list[Result]
    launches: list[list[Task]]
    partials: int = 0


def quantize_jobs(request: QuantizeRequest, device: Device) -> list[Job]:
    return [_job([way], device) for way in _ways(request, device, shared=False)]


def joint_job(requests: Sequence[QuantizeRequest], device: Device) -> Job | None:
    """The launches that serve several requests together, if their sources are read alike."""
    if sum(request.source.nbytes for request in requests) > JOINT_BYTES:
        return None
    jobs = [
        _job(ways, device)
        for ways in itertools.product(*(_ways(request, device, shared=True) for request in requests))
        if all(source_defines(way.source) == source_defines(ways[0].source) for way in ways)
    ]
    return min(jobs, key=lambda job: job.device_us, default=None)


def _ways(request: QuantizeRequest, device: Device, shared: bool) -> Iterator[Way]:
    """`shared` asks for those whose launches can take other tasks too."""
    transposed = lies_transposed(request.source)
    source = request.source.t() if transposed else request.source
    results = [Result(part, transposed != bool(index), index) for index, part in enumerate(request.parts)]
    if any(WHOLE in x.block and max(x.block) > 1 for x in results):
        raise UnsupportedError("its scales span a whole axis only for one row, one column or the tensor")
    if len(results) == 1 and not transposed and request.block == TENSOR:
        size = math.prod(source.shape)
        small = source.nbytes <= row_tasks.SCANNED_BYTES
        if small and is_dense(source) and not (shared or request.preset):
            flat, (result,) = _flattened(source, request, size)
            yield Way(flat, [result], [[row_tasks.scanning_segments(flat, result, device)]])
        source, results = _flattened(source, request, math.gcd(size, 32 * TILE) if small else TILE)

    # Each result by a task of its own, which reads the source once.
    shared = shared or len(results) > 1
    own = [
        tile_tasks.strips(source, x, device) or row_tasks.segments(source, x, device, shared) for x in results
    ]
    for alone in () if shared else (row_tasks.spans, tile_tasks.scale_blocks):
        if task := alone(source, results[0], device):
            own = [task]
    if all(own):
        yield Way(source, results, [[task for task in own if task]])
    steps, partials = tile_tasks.tiles(source, results, device)
    yield Way(source, results, [[task] for task in steps], partials)


def _flattened(source: Layout, request: QuantizeRequest, width: int) -> tuple[Layout, list[Result]]:
    """Under one scale the shape of dense data does not matter, so it takes one that suits the task."""
    size = math.prod(source.shape)
    if size % TILE == 0 and is_dense(source) and is_dense(request.data):
        shape = size // width, width
        source, data = (replace(x, shape=shape, strides=(width, 1)) for x in (source, request.data))
        request = replace(request, source=source, data=data)
    return source, [Result(request, False, 0)]


def _job(ways: Sequence[Way], device: Device) -> Job:
    steps = [  # a way of one launch joins the others' last
        [(index, task) for index, launch in enumerate(launches) for task in launch]
        for launches in itertools.zip_longest(*(way.launches[::-1] for way in ways), fillvalue=())
    ][::-1]
    # A last launch that follows a fold, or is resident all at once, loads its tiles while the one before it
    # runs. Were it let in earlier still, its blocks would crowd onto the processors that are free first.
    last = [task for _, task in steps[-1]]
    waves = sum(task.blocks for task in last) / device.processors
    loads_ahead = len(steps) > 2 or (len(steps) > 1 and 1 < waves <= _resident(last))
    passes, time_us = [], 0.0
    for step, work in enumerate(steps, -len(steps)):
        order = {"defers_next": loads_ahead and step == -2, "source_is_ready": loads_ahead and step == -1}
        passes.append(_pass(ways, work, order, device))
        time_us += pass_us(sum(task.traffic for _, task in work), passes[-1].blocks, device)
        time_us += max(task.extra_us for _, task in work)
    return Job(tuple(passes), time_us, tuple(way.partials for way in ways))


def _pass(ways: Sequence[Way], work: list[tuple[int, Task]], order: dict[str, bool], device: Device) -> Pass:
    """One launch of some tasks, each with the index of its way."""
    chosen = [task for _, task in work]
    cluster, resident = max(task.peers for task in chosen), _resident(chosen)
    sizes = [round_up(task.blocks, cluster) for task in chosen]  # no cluster has blocks of two tasks
    parts = tuple(
        (index, _fields(ways[index]) | task.fields | order | {"peers": task.peers, "blocks": size})
        for (index, task), size in zip(work, sizes, strict=True)
    )
    name = "quantize_" + "_".join(task.kind.lower() for task in chosen)
    brief = all(task.brief for task in chosen)
    program = program_for(
        "quantize",
        ways[0].source,
        NAME=name,
        TASKS=",".join(f"{task.kind}<{','.join(map(str, task.arguments))}>" for task in chosen),
        THREADS=TILE_THREADS if resident else MOST_LANES,
        RESIDENT_BLOCKS=resident or 1,
        MOST_PEERS=most_peers(device),
        BESIDE_GEMM=brief,  # which changes no code, but gives each setting a function of its own
    )
    return Pass(program, name, sum(sizes), chosen[0].threads, parts, cluster, brief)


def _resident(chosen: Sequence[Task]) -> int:
    return min((task.resident for task in chosen if task.resident), default=0)


def _fields(way: Way) -> Fields:
    request = way.results[0].request
    fields = source_fields(way.source) | {
        "has_preset": bool(request.preset),
        "preset_is_amax": bool(request.preset and request.preset.is_amax),
        "power_of_two": request.power_of_two,
        "amax_limit": request.amax_limit or math.inf,
    }
    fields |= dict.fromkeys(TASK_FIELDS, 0) | divisor_fields(across=1, lanes=1)
    for prefix, result in zip(PREFIXES, (way.results[0], way.results[-1]), strict=True):
        part = result.request
        given = part.preset.grid.strides if part.preset and part.preset.grid else (0, 0)
        fields[f"{prefix}_pitch"] = part.data.strides[0]
        strides = result.turned(part.scale.strides), result.turned(given)
        for axis, stride, preset_stride in zip(("row", "column"), *strides, strict=True):
            fields[f"{prefix}_{axis}_stride"] = stride
            fields[f"{prefix}_preset_{axis}_stride"] = preset_stride
    return fields
