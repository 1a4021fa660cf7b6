"""Small versions of a request, and seeded arguments on which every right kernel gives the same values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.formats import FP8
from fp8dispatch.grid import grid_shape
from fp8dispatch.groups import BIAS, OUT, SCALE_A, SCALE_B, A, B, Stack, stack_of
from fp8dispatch.layout import ALIGNED, Layout, ceil_div, span
from fp8dispatch.request import K_GROUP_MULTIPLE, GemmRequest, Operand

Request = GemmRequest | QuantizeRequest | RepackRequest

SMALL_ROWS, SMALL_COLUMNS = 272, 1152  # more than one of any tile, and enough of K to go round a pipeline
MOST_GROUPS = 3
NUMBER_SCALE = 2.0
PATTERN = 65521  # a prime, so that no row or tile repeats another

# Sums of these are exact even in the tensor cores' short accumulator.
INTEGERS, POWERS_OF_TWO = (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0), (0.5, 1.0, 2.0)


def smaller(request: Request) -> Iterator[Request]:
    """Ever larger corners of a request, the last of which has its full size.

    Strides, alignments and remainders stay, since kernels are specialised on them.
    """
    growth, last = 1, None
    while (corner := _corner(request, SMALL_ROWS * growth, SMALL_COLUMNS * growth)) != last:
        yield corner
        growth, last = 4 * growth, corner


def _corner(request: Request, most_rows: int, most_columns: int) -> Request:
    def cut(layout: Layout, most_columns: int = most_columns) -> Layout:
        rows, columns = layout.shape
        shape = min(rows, most_rows + rows % ALIGNED), min(columns, most_columns + columns % 128)
        return replace(layout, shape=shape)

    if isinstance(request, QuantizeRequest):
        return _quantizing(request, cut(request.source))
    if isinstance(request, RepackRequest):
        source = cut(request.source)
        rows, columns = (request.target.shape[x] - request.source.shape[x] + source.shape[x] for x in (0, 1))
        return RepackRequest(source, replace(request.target, shape=(rows, columns)))

    def operand(side: Operand) -> Operand:
        data = cut(side.data)
        return Operand(
            data, side.scale and replace(side.scale, shape=grid_shape(data.shape, side.block)), side.block
        )

    a, b = operand(request.a), operand(request.b)
    m, n, groups = a.data.shape[0], b.data.shape[0], request.groups
    return replace(
        request,
        a=a,
        b=b,
        out=replace(request.out, shape=(m, n)),
        bias=request.bias and replace(request.bias, shape=(1, n)),
        groups=groups and replace(groups, count=min(groups.count, MOST_GROUPS * most_rows // SMALL_ROWS)),
    )


def _quantizing(request: QuantizeRequest, source: Layout) -> QuantizeRequest:
    grid, preset = grid_shape(source.shape, request.block), request.preset
    if preset and preset.grid and preset.grid.shape == request.scale.shape:
        preset = replace(preset, grid=replace(preset.grid, shape=grid))
    return replace(
        request,
        source=source,
        data=replace(request.data, shape=source.shape),
        scale=replace(request.scale, shape=grid),
        preset=preset,
        transposed=request.transposed and _quantizing(request.transposed, source.t()),
    )


class Sample(NamedTuple):
    """The arguments of a launch, and those among them that it writes."""

    arguments: list[Any]
    results: list[torch.Tensor]


def sample(request: Request, device: torch.device) -> Sample:
    """Fresh arguments, with the same values each time. torch's own random state is left alone."""
    generator = torch.Generator("cpu").manual_seed(0)

    def filled(layout: Layout, values: tuple[float, ...] | None, stack: Stack = Stack()) -> torch.Tensor:  # noqa: B008
        """Draws from `values`, or else from a normal distribution."""
        if values is None:
            pattern = torch.randn(PATTERN, generator=generator, dtype=torch.float32, device="cpu")
        else:
            picks = torch.randint(len(values), (PATTERN,), generator=generator, device="cpu")
            pattern = torch.tensor(values, dtype=torch.float32, device="cpu")[picks]
        start = layout.alignment % ALIGNED // layout.dtype.itemsize
        length = start + span((stack.count, *layout.shape), (stack.stride, *layout.strides))
        bits = pattern.to(layout.dtype).view(torch.uint8).to(device).repeat(ceil_div(length, PATTERN))
        return stack.view(layout, bits.view(layout.dtype)[start:])

    def scale(layout: Layout | None, stack: Stack = Stack()) -> Any:  # noqa: B008
        return NUMBER_SCALE if layout is None else filled(layout, POWERS_OF_TWO, stack)

    if isinstance(request, QuantizeRequest):
        results = [filled(x, INTEGERS) for part in request.parts for x in (part.data, part.scale)]
        preset = request.preset and scale(request.preset.grid)
        return Sample([filled(request.source, None), preset, *results], results)
    if isinstance(request, RepackRequest):
        target = filled(request.target, INTEGERS)
        return Sample([filled(request.source, None), target], [target])
    out = filled(request.out, INTEGERS, stack_of(request, OUT))
    arguments = [
        filled(request.a.data, INTEGERS, stack_of(request, A)),
        filled(request.b.data, INTEGERS, stack_of(request, B)),
        scale(request.a.scale, stack_of(request, SCALE_A)),
        scale(request.b.scale, stack_of(request, SCALE_B)),
        request.bias and filled(request.bias, INTEGERS, stack_of(request, BIAS)),
        out,
        scale(request.out_scale) if out.dtype in FP8 else None,
    ]
    return Sample(arguments + _offsets(request, device), [out])


def _offsets(request: GemmRequest, device: torch.device) -> list[torch.Tensor]:
    if request.groups is None:
        return []
    count = request.groups.count
    size, unit = (request.m, 1) if request.groups.axis == "m" else (request.k, K_GROUP_MULTIPLE)
    ends = [size // unit * (group + 1) // count * unit for group in range(count)]
    return [torch.tensor(ends, dtype=torch.int32, device=device)]
