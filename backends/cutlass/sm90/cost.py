"""How long the SM90 kernels take: a model of a shape's bytes, waves and latencies.

The constants are fitted to the offers' times on an H100 SXM, with weights cold in L2, in some 900 cases.
On cases that a fit had not seen, its choice was 1.6% slower than the best offer as a geometric mean.
The "groups" loop rests on 13 weight gradients only. Times are microseconds.
"""

import math
from typing import NamedTuple

from fp8dispatch.layout import ceil_div
from fp8dispatch_backends.cutlass.sm90.kernel import TILE_K, Kernel
from fp8dispatch_backends.cutlass.sm90.schedule import Schedule, bands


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
    from_afar: float  # ... and for its share of those that no other SM reads at the time
    memory_efficiency: float
    others_exposed: float  # the share of the other bytes that compete with the weight's
    idle_gain: float  # under the power limit, the share of idle SMs' time that the busy ones get back
    sharpness: float  # of the smooth maxima


class Extras(NamedTuple):
    """What only one of the families has."""

    per_scale: float = 0  # in each block of K, for each of the weight's scales and 128 rows
    reread: float = 0  # ... where several blocks stream the same part of the weight
    third_warpgroup: float = 0  # ... saved, since the tensor cores wait less for promotions
    multicast: float = 0  # ... until the first tile is done, after which the blocks keep step
    swapped_split: float = 0  # ... where K is split, since a tall tile of the weight arrives less evenly
    congestion: float = 0  # ... for the square of the 32 KB that L2 serves an SM, over the time to multiply
    straddling: float = 0  # the share that L2 serves more, where rows do not start on its lines
    in_order: float = 0  # ... and less, where blocks lie in order because the kernel before them lingered
    narrow_box: float = 0  # in the epilogue, for each further store that 128 bytes of a row take
    by_lanes: float = 0  # ... without TMA; an estimate
    rounds: float = 0  # the share that it takes longer if a tile cannot be staged whole
    lingering: float = 0  # the next kernel's later start
    head_start: float = 0  # saved where the next kernel finds enough idle SMs
    exchange: float = 0  # of sums, where K is split
    per_sender: float = 0  # ... and for each 128 x 128 that another block sends
    idle_memory: float = 0  # the share of idle SMs' bandwidth that the busy ones cannot use
    counter: float = 0  # zeroing it, for tiles on demand; an estimate
    balance: float = 0  # the share of the time that they save on uneven groups
    unshared: float = 0  # the share that loads without multicast cost a long kernel, under the power limit


LOOPS = {
    "fast": Loop(0.285, 0, 0.0221),
    "promoted": Loop(0.254, 0.0135, 0.0436),
    "blocks": Loop(0.288, 0, 0.0505),
    "groups": Loop(0.31, 0, 0.137),
}
STREAM_LOOPS = {"promoted": Loop(0, 0, 0.0575), "blocks": Loop(0.176, 0.0972, 0.0185)}
TILED = Fit(1.99, 0.102, 0.075, 0.841, 0.0675, 0.32, 1, 0, 0.242, 7.41)
STREAM = Fit(1.41, 0.0795, 0.0193, 4.38, 0.226, 0.802, 1, 0.385, 0.503, 14)
TILED_EXTRAS = Extras(
    per_scale=0.000838,
    third_warpgroup=0.00956,
    multicast=0.0205,
    swapped_split=0.0423,
    congestion=0.049,
    straddling=0.535,
    in_order=0.656,
    narrow_box=0.0839,
    by_lanes=2.5,
    rounds=0.126,
    lingering=0.482,
    head_start=0.523,
    exchange=1.29,
    per_sender=0.266,
    idle_memory=0.489,
    counter=2.5,
    balance=0.02,
    unshared=0.015,
)
STREAM_EXTRAS = Extras(reread=0.0535)
PARTITIONS = 8  # of the chip's SMs


def usable_processors(processors: int, cluster: int) -> int:
    """Clusters do not span the chip's partitions, whose SMs come in pairs. An H100 SXM has 120 for fours."""
    return (
        processors // cluster * cluster
        if cluster <= 2
        else max(processors * 10 // 11 // cluster, 1) * cluster
    )


def _shares(readers: float, sharing: int) -> tuple[float, float]:
    """Of a tile that `readers` SMs load at once: the share for each that comes from afar, and that L2 serves.

    Requests from one partition are merged, and the readers are taken to lie at random.
    """
    requests = max(readers / sharing, 1)
    partitions = PARTITIONS * (1 - (1 - 1 / PARTITIONS) ** requests)
    return 1 / readers / sharing, partitions / requests / sharing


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

    # The tiles in flight fill a band, and as many lines across it as it takes.
    in_flight, band_count = min(down * across, load * processors / splits), bands(m, k, tile.teams)
    in_band = min((across if schedule.swapped else down) / band_count, in_flight)
    p_readers, q_readers = (in_band, in_flight / in_band)[:: 1 if schedule.swapped else -1]
    p_afar, p_served = _shares(p_readers, min(schedule.cluster_q, across))
    q_afar, q_served = _shares(q_readers, min(schedule.cluster_p, down))
    served = (p_size * p_served + q_size * q_served) * load
    served *= (1 + extra.straddling * (k % TILE_K > 0)) * (1 - extra.in_order * schedule.lingers)
    per_block = smooth_max(multiplying, fit.received * (p_size + q_size)) * (1 - fit.idle_gain * (1 - load))
    per_block += fit.from_afar * (p_size * p_afar + q_size * q_afar) * load
    per_block += extra.congestion * served**2 / multiplying + extra.multicast * (sharing > 1) / waves
    per_block += extra.swapped_split * (schedule.swapped and splits > 1) + extra.reread * (across > 1)

    storing = extra.by_lanes if kernel.variant.by_lanes else extra.narrow_box * (128 // kernel.box_bytes - 1)
    staging = fit.epilogue * out_bytes / 2 * (1 + extra.rounds * (not kernel.stages_whole_tile))
    epilogue = (staging + storing * (not schedule.swapped)) * area
    exposed = waves if tile.teams == 1 else 1  # epilogues that no other warpgroup's work hides
    computing = waves * ceil_div(k, TILE_K * splits) * per_block + exposed * epilogue
    if schedule.on_demand and kernel.warpgroups > 1:
        computing *= 1 - extra.balance
    computing *= 1 + extra.unshared * (sharing == 1) * (1 - 1 / waves)
    reading = traffic * (1 + extra.idle_memory * (1 - load)) / (fit.memory_efficiency * bandwidth)
    once = fit.fixed + fit.scales * bool(kernel.granule) + fit.cluster * math.log2(sharing * splits)
    once += extra.exchange * (splits > 1) + extra.per_sender * area * (splits - 1)
    idle = min(max(processors / (groups * down * across * splits) - 1, 0), 1)  # for each busy SM
    once += extra.lingering * schedule.lingers - extra.head_start * idle
    return once + extra.counter * schedule.on_demand + smooth_max(computing, reading)
