"""What is decided at launch."""

from typing import NamedTuple


class Schedule(NamedTuple):
    stages: int
    splits: int = 1
    cluster_p: int = 1
    cluster_q: int = 1
    band: int = 8
    prefetch_blocks: int = 16
    evict_weight: bool = False
    tiles: int = 0
    ramp: int = 0
    promotion: int = 3
    debug: int = 0
    overlapped: bool = True
