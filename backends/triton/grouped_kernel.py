"""The grouped GEMM: each program finds its group in the offsets, and computes a tile of the dense kernel."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fp8dispatch_backends.triton.epilogue import finish, multiple_of
from fp8dispatch_backends.triton.kernel import compute_tile, tile_origin
from fp8dispatch_backends.triton.variant import Result

CHUNK = tl.constexpr(256)  # offsets that are read at once
ZERO_COLUMNS = tl.constexpr(32)


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def uniform(value: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A number that all threads agree on, in a form from which the assembler can tell that they do.

    Otherwise it keeps the main loop's counters and descriptors in each thread's registers, and spills.
    """
    if V.tile.tma and not V.interpreted:
        value = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], tl.int32, True, 1
        )
    return value


@triton.jit
def bounds(
    offsets: tl.tensor, group: tl.tensor, count: tl.tensor, size: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Where a group starts and ends. The group after the last one ends at `size`."""
    start = 0
    for first in range(0, group, CHUNK):
        earlier = first + tl.arange(0, CHUNK)
        start = tl.maximum(start, tl.max(tl.load(offsets + earlier, earlier < group, 0)))
    end = tl.maximum(start, tl.load(offsets + group, group < count, size))
    return uniform(tl.minimum(start, size), V), uniform(tl.minimum(end, size), V)


@triton.jit
def find_group(
    offsets: tl.tensor, count: tl.tensor, m: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """The group of a row of tiles, counted through all groups, and how many such rows come before it.

    The rows past the last offset are group `count`, and a slot that no group fills gets a higher number.
    """
    group, before, start, total = 0, 0, 0, 0
    for first in range(0, count + 1, CHUNK):
        index = first + tl.arange(0, CHUNK)
        previous = tl.load(offsets + index - 1, (index > 0) & (index <= count), 0)
        own = tl.minimum(tl.load(offsets + index, index < count, m), m)
        starts = tl.minimum(tl.maximum(tl.associative_scan(previous, 0, larger), start), m)
        slots = tl.where(index <= count, tl.cdiv(tl.maximum(own, starts) - starts, ROWS), 0)
        passed = total + tl.cumsum(slots) <= slot
        group += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, slots, 0))
        start, total = tl.max(starts), total + tl.sum(slots)
    return group, before


@triton.jit
def write_zeros(
    top: tl.tensor, left: tl.tensor, targets: tl.tuple, result: tl.tuple, V: tl.constexpr
) -> None:
    """A tile past the last group. It reads no scale, since those of unused rows may hold anything."""
    OUT: tl.constexpr = V.out
    ROWS: tl.constexpr = V.tile.m
    zeros = tl.zeros((ROWS, ZERO_COLUMNS), tl.float32)
    for column in range(0, V.tile.n, ZERO_COLUMNS):
        columns = multiple_of(left + column, ZERO_COLUMNS) + tl.arange(0, ZERO_COLUMNS)
        finish(zeros, top + tl.arange(0, ROWS), columns, targets, result, OUT)


@triton.jit
def grouped_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tuple,
    scale_b: tl.tuple,
    partials: tl.tensor,
    targets: tl.tuple,
    result: tl.tuple,
    depth: tl.tuple,
    offsets: tl.tensor,
    steps: tl.tuple,
    V: tl.constexpr,
) -> None:
    """The arguments of `scaled_gemm` are those of group 0, and `steps` leads to the others."""
    across = tl.cdiv(result.n, V.tile.n)
    if V.out.overlap:
        gdc_wait()  # the previous kernel may still be writing any of the inputs
    if V.groups == "m":
        group, before = find_group(offsets, steps.groups, result.m, tl.program_id(0) // across, V.tile.m)
        group, before = uniform(group, V), uniform(before, V)
        if group > steps.groups:
            return
        first, end = bounds(offsets, group, steps.groups, result.m, V)
        top, left = tile_origin(tl.program_id(0) - before * across, end - first, result.n, V)
        top, start, stop = first + top, 0, depth.k
        if group == steps.groups:
            if result.accumulate == 0:
                write_zeros(top, left, targets, result, V)
            return
    else:
        per_group = tl.cdiv(result.m, V.tile.m) * across
        group, end = tl.program_id(0) // per_group, result.m
        top, left = tile_origin(tl.program_id(0) % per_group, result.m, result.n, V)
        start, stop = bounds(offsets, group, steps.groups, depth.k, V)

    wide = group.to(tl.int64)
    if V.tile.tma:
        own_b, b_top = b, (wide * steps.b).to(tl.int32)
    else:
        own_b, b_top = b + wide * multiple_of(steps.b, 8 if V.b_type == "bf16" else 16), 0
    bias = targets[0].to(tl.pointer_type(tl.int8)) + wide * steps.bias
    out = targets[1] + wide * multiple_of(steps.out, V.out.vector)
    # A tile ends with its group, so it stores none of the next group's rows, though it may multiply them.
    own_result = Result(
        end,
        result.n,
        result.bias_kind,
        result.accumulate,
        result.scale_stored,
        result.partial_pitch,
        result.row_stride,
        result.column_stride,
    )
    compute_tile(
        a,
        own_b,
        (scale_a[0] + wide * steps.scale_a, scale_a[1], scale_a[2]),
        (scale_b[0] + wide * steps.scale_b, scale_b[1], scale_b[2]),
        partials,
        (bias, out, targets[2], targets[3]),
        own_result,
        depth,
        (top, left, start, stop, b_top),
        V,
    )
