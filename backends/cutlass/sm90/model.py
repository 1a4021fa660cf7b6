"""The kernels and schedules that are worth an estimate for a request."""

import functools
import statistics
from collections.abc import Iterator

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED, ceil_div
from fp8dispatch.request import GemmRequest, Groups
from fp8dispatch_backends.cutlass.sm90.cost import Problem, time_us, usable_processors
from fp8dispatch_backends.cutlass.sm90.kernel import TILE_K, Kernel, Tile, Variant, kernel_for
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule

# One weight never needs more than these twelve binaries, whatever M is.
STREAM_WIDTHS = (16, 32, 64)
COMMON_TILES = ((64, 64), (64, 96), (128, 64), (128, 96), (128, 128), (128, 160))
TILES = (*COMMON_TILES, (64, 128), (128, 192), (256, 128))
# A scale for each column takes registers, and so does dividing by an output's scale.
CROWDED_TILES = (*COMMON_TILES, (256, 96))
GROUPED_WIDTHS = (96, 128)

SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # for each block
MANY_ROWS = 1536
SMALL_WEIGHT, MEDIUM_WEIGHT, LARGE_WEIGHT = 8e6, 20e6, 50e6  # bytes


def candidates(request: GemmRequest, device: Device) -> Iterator[tuple[Kernel, Schedule, float]]:
    """Each with its estimated time."""
    variant = Variant.of(request)
    out_bytes = request.out.dtype.itemsize * (1 + request.accumulate)
    problem = Problem(request.m, request.n, request.k, out_bytes, device.processors, device.bandwidth)
    if request.groups is not None:
        yield from _grouped(problem, variant, request.groups)
        return
    for kernel, schedule in (*_streamed(problem, variant), *_tiled(problem, variant)):
        yield kernel, schedule, time_us(problem, kernel, schedule)


def scales_by_tma(request: GemmRequest, schedule: Schedule) -> bool:
    """TMA starts at multiples of 16 bytes, which a group along K, or a block's part of K, need not."""
    scale, along_k = request.a.scale, request.groups is not None and request.groups.axis == "k"
    uneven = schedule.splits > 1 and ceil_div(request.k, TILE_K * schedule.splits) % 4 != 0
    aligned = scale is not None and scale.rows_aligned(ALIGNED)
    return request.a.block == (1, TILE_K) and aligned and not (along_k or uneven)


@functools.cache
def tiled_kernels(variant: Variant) -> list[Kernel]:
    crowded = variant.sums == "groups" or (variant.sums != "fast" and variant.out_dtype.itemsize == 1)
    return [kernel_for(Tile("tiled", *shape), variant) for shape in (CROWDED_TILES if crowded else TILES)]


def _tiled(problem: Problem, variant: Variant) -> Iterator[tuple[Kernel, Schedule]]:
    for kernel in tiled_kernels(variant):
        if 2 * problem.m <= (kernel.tile.p if kernel.warpgroups > 1 else STREAM_WIDTHS[-2]):
            continue
        down, across = ceil_div(problem.m, kernel.tile.p), ceil_div(problem.n, kernel.tile.q)
        # A pair that lacks its second tile idles an SM, and many pairs of low tiles hold each other up.
        pairs_rows = down in (2, 4) if kernel.warpgroups == 1 else down % 2 == 0 or down > 8
        # With many rows the weight is in L2 for most of its readers, and sharing the activation saves more.
        pairs_rows &= problem.m <= MANY_ROWS or kernel.tile.p < kernel.tile.q
        for cluster_p, cluster_q in ((1, 1), (1, 2), *[(2, 1)] * pairs_rows, *[(1, 4)] * (down == 1)):
            if across >= cluster_q:
                yield kernel, Schedule(kernel.memory.stages, cluster_p=cluster_p, cluster_q=cluster_q)


def _grouped(problem: Problem, variant: Variant, groups: Groups) -> Iterator[tuple[Kernel, Schedule, float]]:
    """The sizes of the groups are on the device, so a time is the mean of an even case and an uneven one."""
    for kernel in tiled_kernels(variant):
        if kernel.tile.q not in GROUPED_WIDTHS:
            continue
        if groups.axis == "k":
            cases = [problem._replace(k=ceil_div(problem.k, groups.count), groups=groups.count)]
        else:
            used = min(groups.count, problem.m)
            rows = ceil_div(problem.m, used)
            cases = [problem._replace(m=ceil_div(rows * halves, 2), groups=used) for halves in (2, 2, 1, 3)]
        for cluster_q in (1, 2) if problem.m >= kernel.tile.p and problem.n > kernel.tile.q else (1,):
            schedule = Schedule(kernel.memory.stages, cluster_q=cluster_q)
            yield kernel, schedule, statistics.fmean(time_us(case, kernel, schedule) for case in cases)


def _streamed(problem: Problem, variant: Variant) -> Iterator[tuple[Kernel, Schedule]]:
    m, n, blocks = problem.m, problem.n, ceil_div(problem.k, TILE_K)
    # Memory sets the pace here, so promotion is free. The weight's scales are read for each of its rows.
    variant = variant._replace(
        sums="promoted" if variant.sums in ("fast", "promoted") else "blocks", by_lanes=True
    )
    fitting = next((width for width in STREAM_WIDTHS if m <= width), STREAM_WIDTHS[-1])
    for width in (fitting, *[STREAM_WIDTHS[-2]] * (STREAM_WIDTHS[-2] < m <= 128)):
        kernel = kernel_for(Tile("stream", 64, width), variant)
        down, fewest = ceil_div(m, width), ceil_div(n, kernel.tile.p)
        for splits in (1, 2, 4, 8):
            clusters = usable_processors(problem.processors, splits) // splits
            per_sm = ceil_div(fewest * down, clusters)
            no_empty_split = ceil_div(blocks, splits) * (splits - 1) < blocks
            # With more rows than its width, splitting K is all that it has over the tiled kernel.
            if no_empty_split and (down == 1 if splits == 1 else per_sm == 1):
                tiles = min(per_sm * clusters // down, ceil_div(n, 8))
                # An SM's tiles end soonest side by side, but over a long stream they drift apart.
                in_turn = per_sm > kernel.most_resident or n * problem.k >= LARGE_WEIGHT
                turns, resident = (per_sm, 1) if in_turn else (1, per_sm)
                stages = stream_stages(n * problem.k, kernel, resident, splits)
                yield kernel, Schedule(stages, tiles, splits, turns=turns)


def stream_stages(weight_bytes: int, kernel: Kernel, per_sm: int, splits: int) -> int:
    """Leaving half of each SM free lets the next kernel start early, which saves it half a microsecond.

    But its blocks may then land two to an SM, which costs in proportion to the weight. So a block of a
    large weight takes all the shared memory that is its share, in stages that it hardly needs.
    """
    leaves_room = per_sm == 1 and weight_bytes < (MEDIUM_WEIGHT if splits > 1 else SMALL_WEIGHT)
    share = SM_SHARED_BYTES // (2 if leaves_room else per_sm) - RESERVED_SHARED_BYTES
    return min(kernel.memory.stages, (share - kernel.shared_bytes(0, splits)) // kernel.stage_bytes)
