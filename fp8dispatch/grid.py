"""Scale grids: how many elements of its operand each scale covers."""

import torch

from fp8dispatch.layout import ceil_div

WHOLE = 0  # as a block size: one scale for the whole axis
BLOCK_SIZES = (128, 64, 32)

Block = tuple[int, int]  # the rows and columns under one scale: WHOLE, 1, or one of BLOCK_SIZES

# How each scaling divides `a` as [M, K], and `b` as [N, K].
SCALINGS: dict[str, tuple[Block, Block]] = {
    "tensorwise": ((WHOLE, WHOLE), (WHOLE, WHOLE)),
    "rowwise": ((1, WHOLE), (1, WHOLE)),
    "blockwise": ((1, 128), (128, 128)),
    "groupwise": ((1, 128), (1, 128)),
}


def check_scaling(scaling: object) -> None:
    if not isinstance(scaling, str) or scaling not in SCALINGS:
        raise ValueError(f"unknown scaling {scaling!r}; choose from {', '.join(SCALINGS)}")


def grid_shape(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    """The shape of the grid of `block`s over a matrix."""
    rows, columns = (ceil_div(size, step) if step else 1 for size, step in zip(shape, block, strict=True))
    return rows, columns


def is_same_grid(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes differ only by axes of size 1 that one of them lacks. A transpose differs."""
    if len(shape) == len(wanted):
        return shape == wanted
    return [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def read_axis(count: int, size: int) -> int | None:
    """The block size that puts `count` scales on an axis of `size` elements, or None if there is none."""
    if isinstance(count, int) and count == 1:  # a symbolic count is not asked, to leave no guard on it
        return WHOLE
    if count == size:
        return 1
    if count == 1:
        return WHOLE
    return next((block for block in BLOCK_SIZES if count == ceil_div(size, block)), None)


def counts_that_fit(size: int, per_element: bool) -> str:
    """The sizes that a grid's axis may have, for an error message."""
    counts = {1: "1"}
    if per_element:
        counts.setdefault(int(size), f"{size}")
    for block in BLOCK_SIZES:
        counts.setdefault(int(ceil_div(size, block)), f"{ceil_div(size, block)} (blocks of {block})")
    return " or ".join(counts.values())


def spread(grid: torch.Tensor, block: Block, finer: Block, shape: tuple[int, int]) -> torch.Tensor:
    """The same scales as a grid of `finer` blocks, of the given shape. A WHOLE axis is only expanded."""
    for axis, coarse, fine in zip((-2, -1), block, finer, strict=True):
        if coarse not in (WHOLE, fine):
            grid = grid.repeat_interleave(coarse // fine, axis).narrow(axis, 0, shape[axis])
    return grid.expand(*grid.shape[:-2], *shape)


def scale_in_place(values: torch.Tensor, grid: torch.Tensor, block: Block) -> torch.Tensor:
    """Multiply a matrix by the grid laid over it, with no temporary of the matrix's size."""
    if values.numel() == 0:
        return values
    rows, columns = values.shape
    if block[0] not in (WHOLE, 1):
        grid = spread(grid, block, (1, block[1]), (rows, grid.shape[1]))
    if block[1] in (WHOLE, 1):
        return values.mul_(grid)
    full, edge = columns // block[1], columns // block[1] * block[1]
    values[:, :edge].unflatten(1, (full, block[1])).mul_(grid[:, :full, None])
    if edge < columns:
        values[:, edge:].mul_(grid[:, full:])
    return values
