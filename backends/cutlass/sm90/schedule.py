"""What is decided at launch."""

from typing import NamedTuple


class Schedule(NamedTuple):
    stages: int
    splits: int = 1
    cluster_p: int = 1
    cluster_q: int = 1
    band: int = 8
    prefetch_blocks: int = 4
    evict_weight: bool = False
    late_trigger: bool = False
    tiles: int = 0
    pace: int = 400
    ahead: int = 0
    debug: int = 0
    paced: int = 0
    overlapped: bool = True
