"""torch's own scaled GEMMs (cuBLASLt, hipBLASLt, CUTLASS), given only the inputs that they get right."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch.nn.functional import ScalingType

from fp8dispatch.backend import Backend, GridNeeds, Needs, Offer
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FNUZ_TWIN, WIDE
from fp8dispatch.grid import WHOLE, grid_shape
from fp8dispatch.layout import ALIGNED, Layout, ceil_div, round_up
from fp8dispatch.request import GemmRequest, Launch, Operand
from fp8dispatch_backends import torch_grouped

PER_TENSOR = GridNeeds((WHOLE, WHOLE))
PER_ROW = GridNeeds((1, WHOLE))
PER_GROUP = GridNeeds((1, 128), k_contiguous=False)
PER_BLOCK = GridNeeds((128, 128), k_multiple=4)  # cuBLASLt assumes this pitch, whatever the tensor's is
RECIPES = {PER_GROUP.block: ScalingType.BlockWise1x128, PER_BLOCK.block: ScalingType.BlockWise128x128}
LARGEST_SIZE = 65535 * 32  # beyond it the libraries' launch grids can overflow
LARGEST_PITCH = 2**31 - 1


class Speed(NamedTuple):
    """One recipe on an H100."""

    fixed_us: float
    memory_efficiency: float  # the share of the nominal bandwidth at which operands are read
    teraflops: float
    output_exposed: float  # the share of the output's traffic that nothing hides
    wave_share: float  # how far the time goes by whole waves of tiles; less where there are many tile shapes
    host_us: float
    # The estimate is 6 to 12% off as a standard deviation. This factor keeps it from winning by luck.
    doubt: float = 1.15


# Least-squares fits to 420 shapes, or 231 with fast accumulation.
TENSORWISE = Speed(2.78, 0.84, 1473, 0.89, 0.21, 20, doubt=1.05)
FAST_TENSORWISE = Speed(2.59, 0.84, 1637, 0.82, 0.27, 20, doubt=1.0)
ROWWISE = Speed(3.29, 0.72, 1408, 0.94, 0.76, 20)
FAST_ROWWISE = Speed(3.27, 0.87, 1635, 0.82, 0.84, 20, doubt=1.0)
BLOCKWISE = Speed(2.2, 0.80, 1412, 1.19, 0.81, 23)
GROUPWISE = BLOCKWISE._replace(teraflops=950)  # an assumption: the rate of the best such kernels
TILE = 128
H100_PROCESSORS = 132


class Torch(Backend):
    preference = 0

    def needs(self, request: GemmRequest, device: Device) -> Needs:
        if not device.formats:
            raise UnsupportedError("it needs a GPU with FP8 tensor cores")
        if max(request.m, request.n, request.k) > LARGEST_SIZE:
            raise UnsupportedError(f"M, N and K can be at most {LARGEST_SIZE}")
        a_e5m2, b_e5m2 = (
            device.formats[1] in (side.data.dtype, FNUZ_TWIN.get(side.data.dtype))
            for side in (request.a, request.b)
        )
        if a_e5m2 and b_e5m2:
            raise UnsupportedError("torch does not multiply e5m2 by e5m2")
        if request.groups:
            return torch_grouped.needs(request, device)
        outputs: tuple[torch.dtype, ...] = WIDE
        if request.k_block:
            grids = _block_grids(request, device, a_e5m2 or b_e5m2)
        elif request.a.block == request.b.block == PER_TENSOR.block:
            grids = PER_TENSOR, PER_TENSOR
        else:
            grids = PER_ROW, PER_ROW
            if device.arch == "sm89" and device.torch_version < Version("2.12"):
                raise UnsupportedError(
                    "before torch 2.12 its rowwise kernel ignores the current stream on sm89"
                )
            if not _cublas_has_vector_scales(device):
                if b_e5m2:
                    raise UnsupportedError("torch's rowwise kernel needs b in e4m3 here")
                outputs = (torch.bfloat16,)  # torch 2.11 can put bf16 bits into an fp16 result
        return Needs(
            device.formats,
            alignment=ALIGNED,
            multiples=(4 if request.k_block else 1, 16, 16),
            grids=grids,
            outputs=outputs,
            biases=(request.out.dtype,) if request.out.dtype in (torch.bfloat16, torch.float16) else (),
            accumulates=False,
            dense_output=True,
        )

    def gemm(self, request: GemmRequest, device: Device) -> list[Offer]:
        pitches = {side.data.strides[0] for side in (request.a, request.b) if side.data.shape[0] > 1}
        if max(pitches) > LARGEST_PITCH:
            raise UnsupportedError(f"rows can be at most {LARGEST_PITCH} elements apart")
        if request.groups:
            return [torch_grouped.offer(request, device)]
        rowwise = request.a.block == PER_ROW.block
        if rowwise and device.arch == "sm89" and pitches != {request.k}:
            raise UnsupportedError("torch's rowwise kernel takes packed operands only on sm89")
        promoted, fast = (ROWWISE, FAST_ROWWISE) if rowwise else (TENSORWISE, FAST_TENSORWISE)
        speed = fast if request.fast_accum else promoted
        if request.k_block:
            speed = GROUPWISE if request.b.block[0] == 1 else BLOCKWISE
        kernel = f"{'scaled_mm' if request.k_block else '_scaled_mm'}, {request.scaling}"
        build = functools.partial(_build, request, device)
        return [Offer(kernel, speed.doubt * device_us(request, device, speed), speed.host_us, build)]


def device_us(request: GemmRequest, device: Device, speed: Speed) -> float:
    """A smooth maximum of the times to read the operands and to multiply them."""
    tiles = round_up(ceil_div(request.m, TILE) * ceil_div(request.n, TILE), device.processors)
    area = (1 - speed.wave_share) * request.m * request.n + speed.wave_share * tiles * TILE**2
    flops_per_us = 1e6 * speed.teraflops * device.processors / H100_PROCESSORS
    limits = (
        (request.a.data.nbytes + request.b.data.nbytes) / (speed.memory_efficiency * device.bandwidth),
        2 * area * request.k / flops_per_us,
    )
    writing = speed.output_exposed * request.out.nbytes / device.bandwidth
    return speed.fixed_us + writing + sum(limit**4 for limit in limits) ** 0.25


def _cublas_has_vector_scales(device: Device) -> bool:
    return device.arch == "sm90" and device.toolkit is not None and device.toolkit >= Version("12.9")


def _block_grids(request: GemmRequest, device: Device, any_e5m2: bool) -> tuple[GridNeeds, GridNeeds]:
    """The recipe that holds the request's scales exactly. At most one side can be in 128x128 blocks."""
    if not _cublas_has_vector_scales(device):
        raise UnsupportedError("torch has blocks along K only on sm90, from CUDA 12.9 on")
    if request.k_block != 128:
        raise UnsupportedError(f"torch has fp32 scales for blocks of 128 along K, not of {request.k_block}")
    if any_e5m2:
        raise UnsupportedError("torch's blockwise kernels take e4m3 only")
    if request.b.block[0] in (WHOLE, 128):
        return PER_GROUP, PER_BLOCK
    return PER_BLOCK if request.a.block[0] == 128 else PER_GROUP, PER_GROUP


def _build(request: GemmRequest, device: Device) -> Launch:
    assert device.handle is not None
    _try_out(_smallest_like(request), device.handle)
    return _bind(request)


def _smallest_like(request: GemmRequest) -> GemmRequest:
    size = 256

    def shrunk(side: Operand) -> Operand:
        rows, blocks = grid_shape((size, size), side.block)
        scale = Layout(torch.float32, (rows, blocks), (1, rows))
        if side.block == PER_BLOCK.block:
            scale = Layout.packed(torch.float32, rows, round_up(blocks, PER_BLOCK.k_multiple))
        return Operand(Layout.packed(side.data.dtype, size, size), scale, side.block)

    out = Layout.packed(request.out.dtype, size, size)
    bias = request.bias and Layout.packed(request.bias.dtype, 1, size)
    return replace(request, a=shrunk(request.a), b=shrunk(request.b), out=out, bias=bias)


@functools.cache
def _try_out(request: GemmRequest, device: torch.device) -> None:
    """Some builds of torch lack a kernel. Finding that out now lets the automatic choice move on."""
    layouts = request.a.data, request.b.data, request.a.scale, request.b.scale, request.bias, request.out
    _bind(request)(
        *(x and x.view(torch.zeros(x.nbytes, dtype=x.dtype, device=device)) for x in layouts), None
    )


def _bind(request: GemmRequest) -> Launch:
    as_a, as_b, as_out = (
        _viewer(x.shape, x.strides) for x in (request.a.data, request.b.data.t(), request.out)
    )
    as_bias = _viewer((request.n,), (1,))
    dtype, fast = request.out.dtype, request.fast_accum

    if request.k_block:
        # `_scaled_mm` would guess the recipe from the scales' shapes, and refuse the padded grid. This is
        # the operator behind `F.scaled_mm`, which has no `out`.
        as_scale_a, as_scale_b = _grid_viewer(request.a), _grid_viewer(request.b)
        recipe_a, recipe_b = ([RECIPES[side.block].value] for side in (request.a, request.b))

        def blockwise(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, _: None) -> None:
            scales = [as_scale_a(scale_a)], recipe_a, (), [as_scale_b(scale_b)], recipe_b, ()
            bias = None if bias is None else as_bias(bias)
            torch._scaled_mm_v2(as_a(a), as_b(b), *scales, bias, dtype, out=as_out(out))

        return blockwise

    # N is at least 16, so a rowwise scale_b is never mistaken for a tensorwise one.
    rowwise = request.a.block == PER_ROW.block
    as_column, as_row = _viewer((request.m, 1), (1, 1)), _viewer((1, request.n), (request.n, 1), (1, 1))

    def launch(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any, _: None) -> None:
        if rowwise:
            scale_a, scale_b = as_column(scale_a), as_row(scale_b)
        elif scale_a.dim() > 2 or scale_b.dim() > 2:  # torch transposes even a single scale
            scale_a, scale_b = scale_a.as_strided((), ()), scale_b.as_strided((), ())
        bias = None if bias is None else as_bias(bias)
        torch._scaled_mm(as_a(a), as_b(b), scale_a, scale_b, bias, None, dtype, fast, out=as_out(out))

    return launch


def _grid_viewer(side: Operand) -> Callable[[torch.Tensor], torch.Tensor]:
    """torch takes groups as [rows, K / 128] and blocks as [K / 128, rows / 128], both column-major."""
    assert side.scale is not None
    shape = side.scale.t().shape if side.block == PER_BLOCK.block else side.scale.shape
    return _viewer(shape, (1, shape[0]))


def _viewer(shape: tuple[int, ...], *strides: tuple[int, ...]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that gives a tensor this shape and one of these strides. Asking is cheaper than viewing."""
    return lambda x: x if x.shape == shape and x.stride() in strides else x.as_strided(shape, strides[0])
