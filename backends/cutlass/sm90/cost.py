"""How long the SM90 kernels take: a model of a shape's bytes, waves and latencies.

The constants are fitted to the offers' times on an H100 SXM, with weights cold in L2, in 1176 cases.
The "groups" loop rests on few weight gradients. Times are microseconds.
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
    straddling: float = 0  # the weight's, as in schedule.py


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

    reread: float = 0  # in each block of K, where several blocks stream the same part of the weight
    second_set: float = 0  # ... saved for each 128 x 128 whose scales are applied behind the next wgmmas
    swapped: float = 0  # ... for each 128 x 128, where the operands are swapped
    multicast: float = 0  # ... until the first tile is done, after which the blocks keep step
    swapped_split: float = 0  # ... where K is split, since a tall tile of the weight arrives less evenly
    congestion: float = 0  # ... for the square of the 32 KB that L2 serves an SM, over the time to multiply
    crowding: float = 0  # ... and likewise for those from afar
    straddling: float = 0  # the share that L2 serves more, where all rows straddle its lines
    in_order: float = 0  # ... and less, where blocks lie in order because the kernel before them lingered
    per_tile: float = 0  # in the epilogue
    staggering: float = 0  # ... saved for each 128 x 128, where three warpgroups store at different times
    narrow_box: float = 0  # ... for each further store that 128 bytes of a row take
    by_lanes: float = 0  # ... without TMA; an estimate
    rounds: float = 0  # the share that it takes longer if a tile cannot be staged whole
    lingering: float = 0  # the next kernel's later start
    head_start: float = 0  # saved where the next kernel finds enough idle SMs
    exchange: float = 0  # of sums, where K is split
    per_sender: float = 0  # ... and for each 128 x 128 that another block sends
    idle_memory: float = 0  # the share of idle SMs' bandwidth that the busy ones cannot use
    counter: float = 0  # zeroing it, for tiles on demand; an estimate
    balance: float = 0  # the share of the time that they save on uneven groups


LOOPS = {
    "fast": Loop(0.26, 0.0284, 0.00865),
    "promoted": Loop(0.237, 0.0367, 0.0321),
    "blocks": Loop(0.285, 0, 0.0503),
    "groups": Loop(0.39, 0, 0.102),
}
STREAM_LOOPS = {"promoted": Loop(0, 0, 0.0533), "blocks": Loop(0.207, 0.116, 0.00929)}
TILED = Fit(1.67, 0.163, 0.0354, 0.532, 0.0675, 0.178, 1, 0, 0.117, 10)
STREAM = Fit(1.57, 0.0354, 0.02, 2.92, 0.215, 0.841, 1, 0.305, 0.595, 14)
TILED_EXTRAS = Extras(
    second_set=0.0136,
    swapped=0.0123,
    multicast=0.028,
    swapped_split=0.0256,
    congestion=0.051,
    crowding=0.172,
    straddling=1,
    in_order=0.579,
    per_tile=0.495,
    staggering=0.218,
    narrow_box=0.1,
    by_lanes=2.5,
    rounds=0.543,
    lingering=0.656,
    head_start=0.615,
    exchange=1.3,
    per_sender=0.341,
    idle_memory=0.617,
    counter=2.5,
    balance=0.02,
)
STREAM_EXTRAS = Extras(reread=0.056)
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
    m, n, k, out_bytes, processors, bandwidth, groups, straddling = problem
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
    if sums == "blocks":
        multiplying -= extra.second_set * area * (kernel.partials == 2)

    # The tiles in flight fill a band, and as many lines across it as it takes.
    in_flight, band_count = min(down * across, load * processors / splits), bands(m, k, tile.teams)
    in_band = min((across if schedule.swapped else down) / band_count, in_flight)
    p_readers, q_readers = (in_band, in_flight / in_band)[:: 1 if schedule.swapped else -1]
    p_afar, p_served = _shares(p_readers, min(schedule.cluster_q, across))
    q_afar, q_served = _shares(q_readers, min(schedule.cluster_p, down))
    afar, served = (p_size * p_afar + q_size * q_afar) * load, (p_size * p_served + q_size * q_served) * load
    served *= (1 + extra.straddling * straddling) * (1 - extra.in_order * schedule.lingers)
    per_block = smooth_max(multiplying, fit.received * (p_size + q_size)) * (1 - fit.idle_gain * (1 - load))
    per_block += fit.from_afar * afar
    per_block += (extra.congestion * served**2 + extra.crowding * afar**2) / multiplying
    per_block += extra.multicast * (sharing > 1) / waves + extra.reread * (across > 1)
    per_block += (extra.swapped * area + extra.swapped_split * (splits > 1)) * schedule.swapped

    storing = extra.by_lanes if kernel.variant.by_lanes else extra.narrow_box * (128 // kernel.box_bytes - 1)
    staging = fit.epilogue * out_bytes / 2 * (1 + extra.rounds * (not kernel.stages_whole_tile))
    staging -= extra.staggering * (kernel.warpgroups == 3)
    epilogue = extra.per_tile + (staging + storing * (not schedule.swapped)) * area
    exposed = waves if tile.teams == 1 else 1  # epilogues that no other warpgroup's work hides
    computing = waves * ceil_div(k, TILE_K * splits) * per_block + exposed * epilogue
    if schedule.on_demand and kernel.warpgroups > 1:
        computing *= 1 - extra.balance
    reading = traffic * (1 + extra.idle_memory * (1 - load)) / (fit.memory_efficiency * bandwidth)
    once = fit.fixed + fit.scales * bool(kernel.granule) + fit.cluster * math.log2(sharing * splits)
    once += extra.exchange * (splits > 1) + extra.per_sender * area * (splits - 1)
    idle = min(max(processors / (groups * down * across * splits) - 1, 0), 1)  # for each busy SM
    once += extra.lingering * schedule.lingers - extra.head_start * idle
    return once + extra.counter * schedule.on_demand + smooth_max(computing, reading)
