"""The read floor: a kernel that reads a weight once and does nothing else."""

import torch
import triton
import triton.language as tl

NEVER = 0x7FFFFFFF  # the largest int32 is four e4m3 NaNs, which no weight here holds

# (int32 words for each step of a program, warps, programs on each processor or 0 for one step each)
CONFIGS = ((1024, 4, 0), (4096, 8, 0), (8192, 8, 0), (2048, 4, 16), (8192, 16, 4))


@triton.jit
def _read(words, sink, count, BLOCK: tl.constexpr, NEVER: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    largest = tl.zeros([BLOCK], tl.int32)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        largest = tl.maximum(
            largest, tl.load(words + offsets, offsets < count, other=0, cache_modifier=".cg")
        )
    # A store that depends on every word keeps the compiler from dropping the loads.
    found = tl.max(largest)
    tl.store(sink, found, found == NEVER)


def read(config: tuple[int, int, int], processors: int, sink: torch.Tensor, words: torch.Tensor) -> None:
    block, warps, resident = config
    steps = triton.cdiv(words.numel(), block)
    programs = min(steps, resident * processors) if resident else steps
    _read[(programs,)](words, sink, words.numel(), block, NEVER, num_warps=warps)
