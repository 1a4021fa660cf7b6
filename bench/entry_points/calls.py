"""For each entry point, our call and what a program without this library would run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

import fp8dispatch
from bench.entry_points import Size
from bench.operands import GRANULARITIES, normal
from fp8dispatch import Float8InferenceLinear, Float8Linear
from fp8dispatch.grid import SCALINGS, Block

GROUPS = 8


class Rivals(NamedTuple):
    ours: Callable[[], Any]
    plain: Callable[[], Any]
    finish: Callable[[Any], Any] = lambda result: result  # timed too, but outside `torch.compile`


def _tiles(x: Tensor, block: Block) -> Tensor:
    """[..., rows, columns] as [..., blocks, their rows, blocks, their columns]."""
    rows, columns = block[0] or x.shape[-2], block[1] or x.shape[-1]
    padding = 0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows
    return (pad(x, padding) if any(padding) else x).unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))


def _untiled(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(-2).flatten(-3, -2)[..., : like.shape[-2], : like.shape[-1]]


def plain_quantize(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    tiles = _tiles(x, block)
    scale = (tiles.abs().amax((-3, -1), keepdim=True).float() / 448).clamp(min=1e-12)
    return _untiled(tiles / scale, x).to(torch.float8_e4m3fn), scale.squeeze((-3, -1))


def plain_dequantize(data: Tensor, scale: Tensor, block: Block) -> Tensor:
    return _untiled(_tiles(data.float(), block) * scale[:, None, :, None], data).bfloat16()


def _input(size: Size, device: torch.device) -> Tensor:
    return normal(size.m, size.k, 1, device)


def _weight(size: Size, device: torch.device, count: int = 1) -> Tensor:
    return normal(count * size.n, size.k, 0, device)


def _linear(size: Size, device: torch.device) -> nn.Linear:
    return nn.Linear(size.k, size.n, device=device, dtype=torch.bfloat16)


def gemm(size: Size, device: torch.device, from_fp8: bool) -> Rivals:
    x, w = _input(size, device), _weight(size, device)
    a, b = map(fp8dispatch.quantize, (x, w), GRANULARITIES[size.scaling])
    b, wide_b = b.t(), w.t()
    if from_fp8:
        return Rivals(lambda: fp8dispatch.fp8_gemm(a, b), lambda: x @ wide_b)
    return Rivals(lambda: fp8dispatch.fp8_gemm(x, b, scaling=size.scaling), lambda: x @ wide_b)


def quantize(size: Size, device: torch.device) -> Rivals:
    x, parts, block = _input(size, device), GRANULARITIES[size.scaling][0], SCALINGS[size.scaling][0]
    return Rivals(lambda: fp8dispatch.quantize(x, parts), lambda: plain_quantize(x, block))


def dequantize(size: Size, device: torch.device) -> Rivals:
    data, scale = fp8dispatch.quantize(_weight(size, device), GRANULARITIES[size.scaling][1])
    block = SCALINGS[size.scaling][1]
    return Rivals(lambda: fp8dispatch.dequantize(data, scale), lambda: plain_dequantize(data, scale, block))


def quantize_groups(size: Size, device: torch.device) -> Rivals:
    w, block = _weight(size, device, GROUPS).unflatten(0, (GROUPS, -1)), SCALINGS[size.scaling][1]

    def plain() -> tuple[Tensor, Tensor]:
        data, scale = plain_quantize(w, block)
        return data.mT, scale.mT

    return Rivals(lambda: fp8dispatch.quantize_groups(w.mT, size.scaling), plain)


def grouped_gemm(size: Size, device: torch.device) -> Rivals:
    x, w = _input(size, device), _weight(size, device, GROUPS).unflatten(0, (GROUPS, -1)).mT
    ends = [size.m * (group + 1) ** 2 // GROUPS**2 for group in range(GROUPS)]
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    b = fp8dispatch.quantize_groups(w, size.scaling)
    return Rivals(
        lambda: fp8dispatch.fp8_grouped_gemm(x, b, offsets=offsets, scaling=size.scaling),
        lambda: grouped_mm(x, w, offs=offsets),
    )


def inference(size: Size, device: torch.device) -> Rivals:
    x, plain = _input(size, device), _linear(size, device).requires_grad_(False)
    ours = Float8InferenceLinear.from_float(plain, size.scaling)
    return Rivals(lambda: ours(x), lambda: plain(x))


def training(size: Size, device: torch.device) -> Rivals:
    x, plain = _input(size, device).requires_grad_(), _linear(size, device)
    ours, grad = Float8Linear.from_float(plain, size.scaling), normal(size.m, size.n, 0, device)
    inputs = x, plain.weight, plain.bias
    return Rivals(lambda: ours(x), lambda: plain(x), lambda y: torch.autograd.grad(y, inputs, grad))


Entry = Callable[[Size, torch.device], Rivals]

ENTRIES: dict[str, Entry] = {
    "fp8_gemm from FP8": functools.partial(gemm, from_fp8=True),
    "fp8_gemm from bf16": functools.partial(gemm, from_fp8=False),
    "fp8_grouped_gemm": grouped_gemm,
    "quantize": quantize,
    "quantize_groups": quantize_groups,
    "dequantize": dequantize,
    "Float8InferenceLinear": inference,
    "Float8Linear, with backward": training,
}
