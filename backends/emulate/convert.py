"""Quantizing and repacking. These define the bytes that every other implementation must give."""

from typing import Any

import torch
from torch.nn.functional import pad

from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.formats import FNUZ_TWIN, to_fnuz_twin, to_fp8
from fp8dispatch.grid import WHOLE, Block, scale_in_place
from fp8dispatch.layout import ceil_div, round_up

BAND_ELEMENTS = 1 << 22  # rows are converted in bands of about this size, to bound the fp32 temporaries


def quantize(request: QuantizeRequest, source: torch.Tensor, preset: Any, *results: torch.Tensor) -> None:
    for part, data, scale in zip(request.parts, results[::2], results[1::2], strict=True):
        _quantize(
            part, part.source.view(source.detach()), preset, part.data.view(data), part.scale.view(scale)
        )


def _quantize(
    request: QuantizeRequest, source: torch.Tensor, preset: Any, data: torch.Tensor, scale: torch.Tensor
) -> None:
    height = round_up(ceil_div(BAND_ELEMENTS, source.shape[1]), request.block[0] or 1)
    bands = source.split(height)
    if request.preset:
        request.write_scales(preset, scale)
    else:
        amax = torch.cat([_block_maxima(band, request.block) for band in bands])
        request.write_scales(amax.amax(0, keepdim=True) if request.block[0] == WHOLE else amax, scale)
    inverse = torch.ones_like(scale) / scale
    grids = inverse.split(height // request.block[0]) if request.block[0] else [inverse] * len(bands)
    for band, target, grid in zip(bands, data.split(height), grids, strict=True):
        scaled = scale_in_place(band.to(torch.float32, copy=True), grid, request.block)
        target.copy_(to_fp8(scaled, band, data.dtype))


def _block_maxima(values: torch.Tensor, block: Block) -> torch.Tensor:
    values = values.abs()
    for axis in (1, 0):
        if block[axis] == WHOLE:
            values = values.amax(axis, keepdim=True)
        elif block[axis] > 1:
            missing = -values.shape[axis] % block[axis]
            values = pad(values, (0, missing) if axis else (0, 0, 0, missing))
            values = values.unflatten(axis, (-1, block[axis])).amax(axis + 1)
    return values


def repack(request: RepackRequest, source: torch.Tensor, target: torch.Tensor) -> None:
    source, target = request.source.view(source), request.target.view(target)
    if target.shape != source.shape:
        target.zero_()
    if target.dtype == FNUZ_TWIN.get(source.dtype):
        source = to_fnuz_twin(source)
    target[: source.shape[0], : source.shape[1]] = source
