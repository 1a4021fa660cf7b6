"""Where the stored matrices of one layer and their scales go in the tensors that the layer holds."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fp8dispatch.grid import BLOCK_SIZES, WHOLE, Block, grid_shape
from fp8dispatch.hf.assembly import Assembly, Placement
from fp8dispatch.hf.checkpoint import Matrix, Stored
from fp8dispatch.layout import ceil_div

Slot = tuple[int | None, int]  # the expert (None for all of them, or for a dense layer), and gate 0 or up 1
ALL: Slot = None, 0


class Scales(NamedTuple):
    """The assemblies of a layer's scales, by their names in the layer."""

    tensors: dict[str, Assembly]
    parts: int  # the GEMMs among which its rows are divided


def stack_weights(weights: dict[Slot, Stored], shape: tuple[int, ...]) -> Assembly:
    """Lay out a weight of ``[N, K]`` or ``[G, N, K]`` whose every slot is filled."""
    first, rows = next(iter(weights.values())), shape[-2] // _halves(weights)
    for (expert, _), weight in weights.items():
        wanted = (*(shape[:-2] if expert is None else ()), rows, shape[-1])
        if weight.shape != wanted:
            raise ValueError(f"{weight.name} is {list(weight.shape)}, not {list(wanted)}")
        if weight.code != first.code:
            raise ValueError(f"{weight.name} is {weight.code}, but {first.name} is {first.code}")
    placements = [Placement.of(x, _index(slot, rows), x.shape) for slot, x in weights.items()]
    return Assembly(shape, placements[0].stored_dtype, placements)


def stack_scales(matrices: dict[Slot, Matrix], shape: tuple[int, ...]) -> Scales:
    """Lay out the scales of such a weight."""
    first, halves = next(iter(matrices.values())), _halves(matrices)
    rows, columns = shape[-2] // halves, shape[-1]
    for matrix in matrices.values():
        if (matrix.scheme.block, matrix.scheme.static) != (first.scheme.block, first.scheme.static):
            raise ValueError(f"{matrix.weight.name} and {first.weight.name} must be quantized alike")

    block = _served(first.scheme.block, halves)
    straddles = block[0] != WHOLE and rows % block[0] != 0
    parts = halves if straddles or _input_scales_differ(matrices) else 1
    grid, stored_grid = grid_shape((rows, columns), block), grid_shape((rows, columns), first.scheme.block)
    row_repeats, column_repeats = (
        ceil_div(coarse or size, fine or size)
        for coarse, fine, size in zip(first.scheme.block, block, (rows, columns), strict=True)
    )

    scales, inputs, dense = [], [], len(shape) == 2
    for slot, matrix in matrices.items():
        lead = matrix.weight.shape[:-2]
        scales.append(
            Placement.of(
                matrix.scale, _index(slot, grid[0]), (*lead, *stored_grid), (row_repeats, column_repeats)
            )
        )
        if matrix.input_scale is not None:
            inputs.append(Placement.of(matrix.input_scale, (...,) if dense else _index(slot, 1), lead))
    tensors = {"weight_scale": Assembly((*shape[:-2], halves * grid[0], grid[1]), torch.float32, scales)}
    if inputs:
        tensors["input_scale"] = Assembly(() if dense else (shape[0], halves, 1), torch.float32, inputs, True)
    return Scales(tensors, parts)


def _halves(slots: Iterable[Slot]) -> int:
    return 1 + max(half for _, half in slots)


def _index(slot: Slot, height: int) -> tuple[Any, ...]:
    expert, half = slot
    return ... if expert is None else expert, slice(half * height, (half + 1) * height), slice(None)


def _served(block: Block, halves: int) -> Block:
    """The coarsest blocks that the GEMM takes and that `block` is made of, so that repeating is exact."""
    rows, columns = (size and next(x for x in (*BLOCK_SIZES, 1) if size % x == 0) for size in block)
    return (1 if rows == WHOLE and halves > 1 else rows), columns


def _input_scales_differ(matrices: dict[Slot, Matrix]) -> bool:
    """Whether some expert's gate and up projections quantize their common input differently."""
    values = {
        slot: matrix.input_scale.read().float().item()
        for slot, matrix in matrices.items()
        if matrix.input_scale is not None and math.prod(matrix.input_scale.shape) == 1
    }
    return any(value != values[expert, 0] for (expert, half), value in values.items() if half)
