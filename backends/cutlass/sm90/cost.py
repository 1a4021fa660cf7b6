"""How long the SM90 kernels take: a model of a shape's bytes, waves and latencies.

The constants are fitted to the offers' times on an H100 SXM, with weights cold in L2: the tiled kernel's on
some 1,100 shapes, over which the choice is 1.2% slower than the best offer as a geometric mean.
The "groups" loop rests on three weight gradients only. Times are microseconds.
"""

import math
from typing import NamedTuple

from fp8dispatch.layout import ceil_div
from fp8dispatch_backends.cutlass.sm90.kernel import TILE_K, Kernel
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule


class Problem(NamedTuple):
    """What the time depends on, beside the kernel and its schedule."""

    m: int
    n: int
    k: int
    out_bytes: int  # read and written, for each element
    processors: int
    bandwidth: float
    groups: int = 1  # problems of this size, which is then that of an average group


class Loop(NamedTuple):
    """The time of one block of K in the main loop, for one kind of sums."""

    per_product: float  # for each 128 x 128 of the tile
    per_sum: float  # for each 64 sums that a thread promotes
    fixed: float


class Fit(NamedTuple):
    """The rest, for one family of kernels."""

    fixed: float
    scales: float  # the first block scales' trip from memory
    cluster: float  # for each doubling of a cluster
    epilogue: float  # for each 128 x 128 of each tile
    received: float  # for each 32 KB that reach an SM
    from_afar: float  # ... and for its share of those that no other SM has just read
    memory_efficiency: float
    others_exposed: float  # the share of the other bytes that compete with the weight's
    idle_gain: float  # under the power limit, the share of idle SMs' time that the busy ones get back
    sharpness: float  # of the smooth maxima


class Extras(NamedTuple):
    """What only one of the families has."""

    per_scale: float = 0  # in each block of K, for each of the weight's scales and 128 rows
    per_column: float = 0  # ... or for each column, if each has a scale
    reread: float = 0  # ... where several blocks stream the same part of the weight
    third_warpgroup: float = 0  # ... saved, since the tensor cores wait less for promotions
    multicast: float = 0  # ... until the first tile is done, after which the blocks keep step
    swapped: float = 0  # ... for an SM's share of a tall tile of the weight, which arrives less evenly
    swapped_split: float = 0  # ... more so where K is split
    narrow_box: float = 0  # in the epilogue, for each further store that 128 bytes of a row take
    by_lanes: float = 0  # ... without TMA; an estimate
    exchange: float = 0  # of sums, where K is split
    per_sender: float = 0  # ... and for each 128 x 128 that another block sends
    idle_memory: float = 0  # the share of idle SMs' bandwidth that the busy ones cannot use
    counter: float = 0  # zeroing it, for tiles on demand; an estimate
    balance: float = 0  # the share of the time that they save on uneven groups
    unshared: float = 0  # the share that loads without multicast cost a long kernel, under the power limit


LOOPS = {
    "fast": Loop(0.227, 0.0355, 0.0804),
    "promoted": Loop(0.22, 0.0507, 0.0773),
    "blocks": Loop(0.276, 0.0, 0.0906),
    "groups": Loop(0.36, 0.0135, 0.09),
}
STREAM_LOOPS = {"promoted": Loop(0, 0, 0.0591), "blocks": Loop(0.14, 0.0758, 0.0593)}
TILED = Fit(1.62, 0.164, 0.42, 1.09, 0.0675, 0.362, 0.938, 0, 0.239, 11.0)
STREAM = Fit(1.34, 0.213, 0.0166, 3.63, 0.242, 0.761, 1.0, 0.487, 0.471, 9.04)
TILED_EXTRAS = Extras(
    per_scale=0.0028,
    per_column=0.001,
    third_warpgroup=0.0128,
    multicast=0.007,
    swapped=0.0238,
    swapped_split=0.0367,
    narrow_box=0.0403,
    by_lanes=2.5,
    exchange=0.75,
    per_sender=0.337,
    idle_memory=0.357,
    counter=2.5,
    balance=0.02,
    unshared=0.015,
)
STREAM_EXTRAS = Extras(reread=0.0291)


def usable_processors(processors: int, cluster: int) -> int:
    """Clusters do not span the chip's partitions, whose SMs come in pairs. An H100 SXM has 120 for fours."""
    return (
        processors // cluster * cluster
        if cluster <= 2
        else max(processors * 10 // 11 // cluster, 1) * cluster
    )


def time_us(problem: Problem, kernel: Kernel, schedule: Schedule) -> float:
    m, n, k, out_bytes, processors, bandwidth, groups = problem
    tile, sums, splits = kernel.tile, kernel.variant.sums, schedule.splits
    fit, loops, extra = (
        (TILED, LOOPS, TILED_EXTRAS) if kernel.tiled else (STREAM, STREAM_LOOPS, STREAM_EXTRAS)
    )
    loop = loops[sums]
    traffic = groups * (n * k + fit.others_exposed * (m * k + m * n * out_bytes))
    rows, columns = (n, m) if schedule.swapped else (m, n)
    down, across = schedule.tiles or ceil_div(rows, tile.p), ceil_div(columns, tile.q)
    sharing = schedule.cluster_p * schedule.cluster_q
    launched = ceil_div(down, schedule.cluster_p) * ceil_div(across, schedule.cluster_q) * sharing * splits
    waves = ceil_div(launched * groups, usable_processors(processors, sharing * splits))
    load = groups * down * across * splits / waves / processors
    p_size, q_size = rows / down / 256, columns / across / 256  # of an average stage, in 32 KB
    area = tile.p * tile.q / 128**2

    def smooth_max(first: float, second: float) -> float:
        return (first**fit.sharpness + second**fit.sharpness) ** (1 / fit.sharpness)

    multiplying = loop.per_product * area + loop.per_sum * 2 * area / min(kernel.warpgroups, 2) + loop.fixed
    multiplying -= extra.third_warpgroup * (kernel.warpgroups == 3)
    if sums == "blocks":
        multiplying += extra.per_scale * tile.q / kernel.granule * tile.p / 128
    elif sums == "groups":
        multiplying += extra.per_column * tile.q
    from_afar = p_size / across / min(schedule.cluster_q, across)
    from_afar += q_size / down / min(schedule.cluster_p, down)
    per_block = smooth_max(multiplying, fit.received * (p_size + q_size)) * (1 - fit.idle_gain * (1 - load))
    per_block += fit.from_afar * from_afar * load + extra.multicast * (sharing > 1) / waves
    if schedule.swapped:
        per_block += extra.swapped * load / across + extra.swapped_split * (splits > 1)
    per_block += extra.reread * (across > 1)

    storing = extra.by_lanes if kernel.variant.by_lanes else extra.narrow_box * (128 // kernel.box_bytes - 1)
    epilogue = (fit.epilogue * out_bytes / 2 + storing * (not schedule.swapped)) * area
    computing = waves * (ceil_div(k, TILE_K * splits) * per_block + epilogue)
    if schedule.on_demand and kernel.warpgroups > 1:
        computing *= 1 - extra.balance
    computing *= 1 + extra.unshared * (sharing == 1) * (1 - 1 / waves)
    reading = traffic * (1 + extra.idle_memory * (1 - load)) / (fit.memory_efficiency * bandwidth)
    once = fit.fixed + fit.scales * bool(kernel.granule) + fit.cluster * math.log2(sharing * splits)
    once += extra.exchange * (splits > 1) + extra.per_sender * area * (splits - 1)
    return once + extra.counter * schedule.on_demand + smooth_max(computing, reading)
