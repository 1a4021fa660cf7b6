"""Requests for the quantizers and the copy kernel, and the comparing of their launches with the reference."""

import itertools
from dataclasses import replace
from unittest import mock

import torch

from fp8dispatch.conversion import Preset, QuantizeRequest, RepackRequest
from fp8dispatch.grid import WHOLE, grid_shape
from fp8dispatch.layout import Layout, from_signature, signature
from fp8dispatch_backends.cutlass.convert import tile_tasks
from fp8dispatch_backends.emulate import convert
from tests.support import BF16, CPU, E4M3, FP32, place

TENSOR, ROW, COLUMN = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1)
UNTOUCHED = 0x55


def layout_of(x):
    return Layout.flatten(from_signature(signature(x))).tidy()


def folding_early():
    """A small matrix then has its partial maxima folded, as a large and narrow one does."""
    return mock.patch.multiple(tile_tasks, MOST_SLOTS=1, FEWEST_FINDERS=1, FOLD_TILES=1)


def sample(rows, columns, dtype=BF16, non_finite=False):
    """Values whose size changes with the row and the column, with zeros of both signs."""
    generator = torch.Generator().manual_seed(rows * columns)
    x, of_rows, of_columns = (
        torch.randn(*shape, generator=generator) for shape in ((rows, columns), (rows, 1), (columns,))
    )
    x *= 2 ** (2 * of_rows + of_columns)
    x[rows // 2] *= rows == 1
    if non_finite:
        x[0, -1], x[rows // 3, columns // 2], x[-1, 0] = -torch.nan, torch.inf, -torch.inf
    return x.to(dtype)


def quantize_request(source, blocks, dtypes=(E4M3, E4M3), padded=True, preset=None, **options):
    """`blocks` are the plain result's and the transposed one's. `preset` is "number", "amax" or "grid"."""
    parts = []
    for matrix, block, dtype in zip((source, source.t()), blocks, dtypes, strict=False):
        if block is not None:
            part = QuantizeRequest.for_gemm(matrix, block, dtype)
            grid = Layout.packed(FP32, *grid_shape(matrix.shape, block))
            given = {
                "number": Preset(None),
                "amax": Preset(replace(grid, strides=(0, 0)), True),
                "grid": Preset(grid),
            }
            data = part.data if padded else Layout.packed(dtype, *matrix.shape)
            parts.append(replace(part, data=data, preset=given.get(preset), **options))
    return replace(parts[0], transposed=parts[1] if parts[1:] else None)


def assert_quantizes(offers_for, device, x, layout, blocks, **options):
    """Run every offer for one request, and give the names of their launches."""
    request, *rest = _quantizing(device, x, layout, blocks, **options)
    return _compare(offers_for(request), *rest)


def assert_quantizes_jointly(offer_for, device, *sides):
    """Each side is a packed matrix, its blocks and its options. Gives the names of the launches."""
    problems = [_quantizing(device, x, "packed", blocks, **options) for x, blocks, options in sides]
    requests, inputs, results, wanted = zip(*problems, strict=True)
    offer = offer_for(requests)
    buffers = [[_buffer(result, device) for result in side] for side in results]
    offer.build()(*(x for given, written in zip(inputs, buffers, strict=True) for x in (*given, *written)))
    for ours, theirs in zip(buffers, wanted, strict=True):
        _assert_same(ours, theirs, offer.schedule)
    return [launched.name for launched in offer.schedule.passes]


def _quantizing(device, x, layout, blocks, **options):
    """A request, its inputs, the layouts of its results, and the reference's results."""
    source = place(x, layout, device)
    request = quantize_request(layout_of(source), blocks, **options)
    preset = 0.013
    if request.preset and request.preset.grid:
        preset = 0.5 + torch.rand(request.scale.shape, generator=torch.Generator().manual_seed(0))
    results = list(itertools.chain.from_iterable((part.data, part.scale) for part in request.parts))
    wanted = [_buffer(result, CPU) for result in results]
    convert.quantize(request, place(x, layout, CPU), preset, *wanted)
    preset = preset.to(device) if isinstance(preset, torch.Tensor) else preset
    return request, (source, preset), results, wanted


def assert_repacks(offers_for, device, shape, layout, padded_shape, dtypes=(E4M3, E4M3), pitch_multiple=16):
    x = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).view(
        dtypes[0]
    )
    source = place(x, layout, device)
    request = RepackRequest(layout_of(source), Layout.packed(dtypes[1], *padded_shape, pitch_multiple))
    wanted = _buffer(request.target, CPU)
    convert.repack(request, place(x, layout, CPU), wanted)
    _compare(offers_for(request), (source,), [request.target], [wanted])


def _buffer(layout, device):
    """Memory for a result and one row more, all of which is compared."""
    size = (layout.shape[0] + 1) * layout.strides[0] * layout.dtype.itemsize
    return torch.full((size,), UNTOUCHED, dtype=torch.uint8, device=device).view(layout.dtype)


def _compare(offers, inputs, results, wanted):
    assert offers
    for offer in offers:
        buffers = [_buffer(result, inputs[0].device) for result in results]
        offer.build()(*inputs, *buffers)
        _assert_same(buffers, wanted, offer.schedule)
    return [launched.name for offer in offers for launched in offer.schedule.passes]


def _assert_same(buffers, wanted, job):
    for ours, theirs in zip(buffers, wanted, strict=True):
        if ours.dtype != FP32:  # a scale's NaN may have any bits
            ours, theirs = ours.view(torch.uint8), theirs.view(torch.uint8)
        torch.testing.assert_close(
            ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{job}: {text}"
        )
