"""The kernels and schedules that are worth an estimate for a request."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED, ceil_div, next_power_of_two, round_up
from fp8dispatch.request import GemmRequest, Groups
from fp8dispatch_backends.cutlass.sm90.cost import Problem, time_us, usable_processors
from fp8dispatch_backends.cutlass.sm90.kernel import SHARED_BYTES, TILE_K, Kernel, Tile, Variant, kernel_for
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule, straddling

# One weight never needs more than twelve binaries, whatever M is: these three, and nine tiled ones.
STREAM_WIDTHS = (16, 32, 64)
MOST_TILED = 9
# The widths for each height.
TILES = {64: (32, 48, 64, 80, 96, 128), 128: range(64, 193, 16), 192: (96, 112, 128), 256: (96, 112, 128)}
# The weight's blocks of scales cut the widths that are no multiple of 32 into many parts.
BLOCK_TILES = {**TILES, 128: (64, 80, 96, 112, 128, 160, 192), 192: (96, 128), 256: (128,)}
# A scale for each column takes registers, and so does dividing by an output's scale.
CROWDED_TILES = {64: (64, 96), 128: (64, 96, 128, 160), 256: (64, 96)}
# Two slabs share each read of a column's scale, so that 256x64 is faster than 128x128.
COLUMN_TILES = {**CROWDED_TILES, 128: (64, 96, 160)}
# These leave no registers for partial sums, and neither does a warpgroup that holds a whole tile.
FAST_TILES = ((128, 208), (128, 224), (192, 160), (192, 192), (256, 160))
WIDTHS_IN_TURN = (128, 144, 160)
GROUPED_TILES = ((64, 96), (64, 128), (128, 96), (128, 128), (128, 192), (256, 96), (256, 128))
# The values of M that a weight's tiles are chosen for. Powers of two are common, and count seven times.
TYPICAL_ROWS = (
    *(round(2 ** (i / 7)) for i in range(35, 92)),
    *(2**i for i in range(5, 14) for _ in range(6)),
)

SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # for each block
MANY_ROWS, LONG_K = 1536, 5120
SMALL_WEIGHT, MEDIUM_WEIGHT, LARGE_WEIGHT = 8e6, 20e6, 50e6  # bytes


def candidates(request: GemmRequest, device: Device) -> Iterator[tuple[Kernel, Schedule, float]]:
    """Each with its estimated time."""
    variant = Variant.of(request)
    out_bytes = request.out.dtype.itemsize * (1 + request.accumulate)
    problem = Problem(request.m, request.n, request.k, out_bytes, device.processors, device.bandwidth)
    # The pitch of `a` is left out: it differs where the call quantizes, which must not change any bit.
    problem = problem._replace(straddling=straddling(request.b.data))
    if request.groups is not None:
        yield from _grouped(problem, variant, request.groups)
        return
    choices = list(_streamed(problem, variant))
    if 2 * request.m > STREAM_WIDTHS[-2]:
        # Similar weights share a set, so that a size that varies from call to call costs few searches.
        n, k = round_up(request.n, 64), next_power_of_two(request.k)
        weight = problem._replace(m=0, n=n, k=k, straddling=0)
        choices += [
            (x, y) for x in kernels_of_weight(weight, variant, MOST_TILED) for y in _tiled(problem, x)
        ]
    for kernel, schedule in choices:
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
    widths = CROWDED_TILES if crowded else BLOCK_TILES if variant.sums == "blocks" else TILES
    if variant.sums == "groups" and not variant.group_axis:
        widths = COLUMN_TILES
    shapes = [(p, q) for p in widths for q in widths[p] if not variant.group_axis or (p, q) in GROUPED_TILES]
    tiles = [Tile("tiled", *shape) for shape in shapes]
    if variant.sums == "fast" and not variant.group_axis:
        tiles += [Tile("tiled", *shape) for shape in FAST_TILES]
        tiles += [Tile("tiled", 128, q, teams=2) for q in WIDTHS_IN_TURN]
    return [kernel_for(tile, variant) for tile in tiles]


@functools.lru_cache(maxsize=4096)
def kernels_of_weight(weight: Problem, variant: Variant, most: int) -> list[Kernel]:
    """The tiled kernels that serve a weight best over all M. The one that is missed least goes, in turn."""
    kernels = list(tiled_kernels(variant))
    if len(kernels) <= most:
        return kernels

    @functools.cache
    def ranking(m: int) -> list[tuple[float, int]]:
        """The streaming kernels, which always stay, come in as one more index."""
        problem = weight._replace(m=m)
        choices = [[(x, y) for y in _tiled(problem, x, every_pair=False)] for x in kernels]
        choices.append(list(_streamed(problem, variant)))
        times = (min((time_us(problem, *x) for x in each), default=math.inf) for each in choices)
        return sorted((time, index) for index, time in enumerate(times))

    kept = list(range(len(kernels)))
    while len(kept) > most:
        losses = dict.fromkeys((*kept, len(kernels)), 0.0)
        for m in TYPICAL_ROWS:
            (best, index), (second, _) = itertools.islice((x for x in ranking(m) if x[1] in losses), 2)
            losses[index] += 1 - best / second
        kept.remove(min(kept, key=losses.__getitem__))
    return [kernels[index] for index in kept]


def _tiled(problem: Problem, kernel: Kernel, every_pair: bool = True) -> Iterator[Schedule]:
    tile, stages = kernel.tile, kernel.memory.stages
    is_small = problem.m * problem.n < 64 * 64 * problem.processors  # else small tiles fill the GPU unsplit
    for swapped in (False, True) if kernel.may_swap else (False,):
        order = -1 if swapped else 1
        height, width = (tile.p, tile.q)[::order]  # along M and N
        if 2 * problem.m <= height and height > 64:
            continue
        down, across = ceil_div(problem.m, height), ceil_div(problem.n, width)
        # A pair that lacks its second tile idles an SM, and many pairs of low tiles hold each other up.
        pairs_rows = down in (2, 4) if kernel.warpgroups == 1 else down % 2 == 0 or down > 8
        # With many rows the weight is in L2 for most of its readers, and sharing the activation saves more.
        pairs_rows &= problem.m <= MANY_ROWS or height < width
        pairs = [(1, 2), *[(2, 1)] * pairs_rows, *[(1, 4)] * (down == 1 and height % 32 == 0)]
        for cluster in (1, 1), *(pairs if every_pair else [(2, 1) if pairs_rows else (1, 2)]):
            if across >= cluster[1]:
                cluster_p, cluster_q = cluster[::order]
                yield Schedule(stages, cluster_p=cluster_p, cluster_q=cluster_q, swapped=swapped)
        # Blocks that start on an empty GPU lie in order, so that those which read one tile are neighbours.
        if (
            down > 2
            and problem.k >= LONG_K
            and tile.p * tile.q < 128**2
            and down * across <= problem.processors
        ):
            yield Schedule(stages, swapped=swapped, lingers=True)
        for splits in (2, 3, 4) if kernel.may_split and is_small else ():
            room = (SHARED_BYTES - kernel.shared_bytes(0, splits)) // kernel.stage_bytes
            # The partitions may hold one cluster of three less than their SMs suggest.
            at_once = usable_processors(problem.processors, splits) // splits - (splits == 3)
            if room >= 4 and down * across <= at_once and _no_empty_split(problem, splits):
                yield Schedule(min(stages, room), splits=splits, swapped=swapped)


def _no_empty_split(problem: Problem, splits: int) -> bool:
    blocks = ceil_div(problem.k, TILE_K)
    return ceil_div(blocks, splits) * (splits - 1) < blocks


def _likely_divisions(problem: Problem, groups: Groups) -> Iterator[list[Problem]]:
    """Even groups, and uneven ones where that matters. Each is a list of runs of groups of one size."""
    if groups.axis == "k":
        yield [problem._replace(k=ceil_div(problem.k, groups.count), groups=groups.count)]
        return
    used = min(groups.count, problem.m)
    yield [problem._replace(m=ceil_div(problem.m, used), groups=used)]
    busy = ceil_div(used, 8)  # as by Zipf's law, these have half of the rows, which matters past a tile
    if used > 1 and problem.m > 2 * 64 * busy:
        yield [problem._replace(m=ceil_div(problem.m, 2 * x), groups=x) for x in (busy, used - busy)]


def _grouped(problem: Problem, variant: Variant, groups: Groups) -> Iterator[tuple[Kernel, Schedule, float]]:
    """The sizes of the groups are on the device, so a time is the mean over likely ones."""
    cases = list(_likely_divisions(problem, groups))
    for kernel in tiled_kernels(variant):
        # Tall tiles of uneven groups always pair, since a pair loads only the half of a tile that has rows.
        pairs: tuple[int, ...] = (2,) if groups.axis == "m" and kernel.warpgroups > 1 else (1, 2)
        if groups.axis == "m" and kernel.warpgroups == 1 and problem.m < 32 * groups.count:
            pairs = (1,)  # there is next to nothing to share
        for cluster_q in pairs if problem.m >= kernel.tile.p and problem.n > kernel.tile.q else (1,):
            for on_demand in (False, True) if groups.axis == "m" else (False,):
                schedule = Schedule(kernel.memory.stages, cluster_q=cluster_q, on_demand=on_demand)
                times = (sum(time_us(part, kernel, schedule) for part in case) for case in cases)
                yield kernel, schedule, statistics.fmean(times)


def _streamed(problem: Problem, variant: Variant) -> Iterator[tuple[Kernel, Schedule]]:
    m, n = problem.m, problem.n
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
            # With more rows than its width, splitting K is all that it has over the tiled kernel.
            if _no_empty_split(problem, splits) and (down == 1 if splits == 1 else per_sm == 1):
                tiles = min(per_sm * clusters // down, ceil_div(n, 8))
                # An SM's tiles end soonest side by side, but over a long stream they drift apart.
                in_turn = per_sm > kernel.most_resident or n * problem.k >= LARGE_WEIGHT
                turns, resident = (per_sm, 1) if in_turn else (1, per_sm)
                stages = stream_stages(n * problem.k, kernel, resident, splits)
                yield kernel, Schedule(stages, tiles, splits, turns=turns, swapped=True)


def stream_stages(weight_bytes: int, kernel: Kernel, per_sm: int, splits: int) -> int:
    """Leaving half of each SM free lets the next kernel start early, which saves it half a microsecond.

    But its blocks may then land two to an SM, which costs in proportion to the weight. So a block of a
    large weight takes all the shared memory that is its share, in stages that it hardly needs.
    """
    leaves_room = per_sm == 1 and weight_bytes < (MEDIUM_WEIGHT if splits > 1 else SMALL_WEIGHT)
    return _stages_in_share(kernel, 2 if leaves_room else per_sm, splits)


def behind_a_converter(request: GemmRequest, kernel: Kernel, schedule: Schedule, device: Device) -> Schedule:
    """A converter's blocks lie unevenly, so streaming blocks that left room would land two to an SM."""
    if kernel.tiled:
        return schedule
    blocks = ceil_div(schedule.tiles, schedule.turns) * ceil_div(request.m, kernel.tile.q) * schedule.splits
    return schedule._replace(
        stages=_stages_in_share(kernel, ceil_div(blocks, device.processors), schedule.splits)
    )


def _stages_in_share(kernel: Kernel, per_sm: int, splits: int) -> int:
    share = SM_SHARED_BYTES // per_sm - RESERVED_SHARED_BYTES
    return min(kernel.memory.stages, (share - kernel.shared_bytes(0, splits)) // kernel.stage_bytes)
