"""How long the SM90 kernels take: a model of a shape's bytes, waves and latencies.

The constants are fitted to the offers' times on an H100 SXM, with weights cold in L2: the tiled kernel's on
420 shapes, over which the choice is 1.1% slower than the best offer as a geometric mean. The "groups" loop
rests on two weight gradients only. Times are microseconds.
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


LOOPS = {
    "fast": Loop(0.25, 0.028, 0.0833),
    "promoted": Loop(0.231, 0.0576, 0.0854),
    "blocks": Loop(0.291, 0.00974, 0.0981),
    "groups": Loop(0.41, 0.0135, 0.19),
}
STREAM_LOOPS = {"promoted": Loop(0, 0, 0.0591), "blocks": Loop(0.152, 0.0758, 0.0593)}
TILED = Fit(1.73, 0.245, 0.11, 0.944, 0.0674, 0.173, 0.894, 0, 0.327, 4.95)
STREAM = Fit(1.54, 0.457, 0.0116, 2.26, 0.242, 0.761, 1.0, 0.487, 0.471, 9.04)
BY_LANES_US = 2.5  # for each 128 x 128; an estimate


def usable_processors(processors: int, cluster: int) -> int:
    """Clusters do not span the chip's partitions, whose SMs come in pairs. An H100 SXM has 120 for fours."""
    return (
        processors // cluster * cluster
        if cluster <= 2
        else max(processors * 10 // 11 // cluster, 1) * cluster
    )


def time_us(problem: Problem, kernel: Kernel, schedule: Schedule) -> float:
    m, n, k, out_bytes, processors, bandwidth, groups = problem
    tile, sums, blocks = kernel.tile, kernel.variant.sums, ceil_div(ceil_div(k, TILE_K), schedule.splits)
    cluster = schedule.splits * schedule.cluster_p * schedule.cluster_q
    traffic = groups * (n * k + (TILED if kernel.tiled else STREAM).others_exposed * (m * k + m * n * out_bytes))
    if schedule.swapped:
        m, n = n, m
    if kernel.tiled:
        fit, loop = TILED, LOOPS[sums]
        down, across = ceil_div(m, tile.p), ceil_div(n, tile.q)
        launched = ceil_div(down, schedule.cluster_p) * ceil_div(across, schedule.cluster_q) * cluster
        a_shared_by, b_shared_by = min(schedule.cluster_q, across), min(schedule.cluster_p, down)
    else:
        fit, loop = STREAM, STREAM_LOOPS[sums]
        down, across = ceil_div(m, tile.q), schedule.tiles
        launched, a_shared_by, b_shared_by = down * across * cluster, 1, 1
    waves = ceil_div(launched * groups, usable_processors(processors, cluster))
    busy = groups * down * across * schedule.splits / waves
    a_size, b_size = m / down / 256, n / across / 256  # of an average stage, in 32 KB
    area = tile.p * tile.q / 128**2

    def smooth_max(*limits: float) -> float:
        return sum(limit**fit.sharpness for limit in limits) ** (1 / fit.sharpness)

    multiplying = loop.per_product * area + loop.per_sum * 2 * area / min(kernel.warpgroups, 2) + loop.fixed
    load = busy / processors
    waiting = fit.from_afar * (a_size / across / a_shared_by + b_size / down / b_shared_by)
    per_block = (
        smooth_max(multiplying, fit.received * (a_size + b_size)) * (1 - fit.idle_gain * (1 - load))
        + waiting * load
    )
    epilogue = (
        fit.epilogue * out_bytes / 2 + BY_LANES_US * (kernel.variant.by_lanes and kernel.tiled)
    ) * area
    body = smooth_max(waves * (blocks * per_block + epilogue), traffic / (fit.memory_efficiency * bandwidth))
    start = fit.fixed + fit.scales * bool(kernel.granule)
    return start + fit.cluster * math.log2(cluster) + body
