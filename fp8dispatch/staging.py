"""Copying, padding and converting, to bring a GEMM request into the form that a kernel needs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fp8dispatch.backend import TORCH_OP_HOST_US, GridNeeds, Needs
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.epilogue import finish
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FNUZ_TWIN, FP8, names
from fp8dispatch.grid import WHOLE, grid_shape, spread
from fp8dispatch.layout import ALIGNED, Layout, round_up
from fp8dispatch.request import GemmRequest, Launch, Operand

A, B, SCALE_A, SCALE_B, BIAS, OUT, OUT_SCALE = range(7)  # the arguments of a GEMM's launch
ONE_SCALE = Layout(torch.float32, (1, 1), (0, 0))
SMALL_KERNEL_US = 2.0

Converter = Callable[[Any], Any]
Builder = Callable[[RepackRequest], Launch]


@dataclass(frozen=True, slots=True)
class Step:
    """Replaces one argument of the launch."""

    argument: int
    note: str
    traffic: int  # bytes read and written
    build: Callable[[torch.device, Builder], Converter]


@dataclass(frozen=True, slots=True)
class Staging:
    """The way from the caller's request to the one that the kernel gets."""

    outer: GemmRequest
    inner: GemmRequest
    steps: tuple[Step, ...] = ()
    buffered: bool = False  # the kernel writes a temporary
    finished_here: bool = False  # ... in fp32, with no bias or accumulation

    @property
    def notes(self) -> list[str]:
        result = "finishes an fp32 result in torch" if self.finished_here else "copies the result into out"
        return [step.note for step in self.steps] + [result] * self.buffered

    def time_us(self, device: Device) -> tuple[float, float]:
        """The device time and the host time that staging adds."""
        passes = 3 if self.finished_here else int(self.buffered)
        traffic = sum(step.traffic for step in self.steps) + 2 * passes * self.inner.out.nbytes
        launches = len(self.steps) + passes
        return traffic / (0.85 * device.bandwidth) + launches * SMALL_KERNEL_US, launches * TORCH_OP_HOST_US

    def wrap(self, launch: Launch, device: torch.device, build_repack: Builder) -> Launch:
        """A launch of the caller's request, from one of the kernel's."""
        if not self.steps and not self.buffered:
            return launch
        converters = [(step.argument, step.build(device, build_repack)) for step in self.steps]
        new_buffer = self.inner.out.allocator(device)

        def staged(*given: Any) -> None:
            arguments = list(given)
            for index, convert in converters:
                arguments[index] = convert(arguments[index])
            if self.finished_here:
                arguments[BIAS] = arguments[OUT_SCALE] = None
            if self.buffered:
                arguments[OUT] = new_buffer()
            launch(*arguments)
            if self.buffered:
                self._deliver(arguments[OUT], *given[BIAS:])

        return staged

    def _deliver(self, buffer: torch.Tensor, bias: Any, out: torch.Tensor, out_scale: Any) -> None:
        request = self.outer
        result, out = buffer[: request.m, : request.n], request.out.view(out)
        if self.finished_here:
            finish(result, request.bias and request.bias.view(bias), out, out_scale, request.accumulate)
        else:
            out.copy_(result)


def stage(request: GemmRequest, needs: Needs) -> Staging:
    """Plan the steps that `needs` asks for, or raise UnsupportedError if no exact ones exist."""
    m, n, k = map(round_up, (request.m, request.n, request.k), needs.multiples)
    steps: list[Step] = []
    grid_a, grid_b = needs.grids or (None, None)
    a = _stage_operand(request.a, A, (m, k), needs, grid_a, steps)
    b = _stage_operand(request.b, B, (n, k), needs, grid_b, steps)

    out, bias, out_scale = request.out, request.bias, request.out_scale
    dense = Layout.packed(out.dtype, m, n)
    buffered = out.shape != dense.shape or (needs.dense_output and out != dense)
    bias_dtype = bias and (bias.dtype if bias.dtype in needs.biases else torch.float32)
    if (
        out.dtype not in needs.outputs
        or (bias is not None and bias_dtype not in needs.biases)
        or (request.accumulate and (buffered or not needs.accumulates))
    ):
        if torch.float32 not in needs.outputs:
            raise UnsupportedError("it cannot form this result in fp32 and round it once")
        inner = GemmRequest(a, b, Layout.packed(torch.float32, m, n), fast_accum=request.fast_accum)
        return Staging(request, inner, tuple(steps), buffered=True, finished_here=True)

    if bias is not None and bias_dtype is not None:
        wanted = Layout.packed(bias_dtype, 1, n)
        usable = (bias.dtype, bias.shape, bias.strides[1]) == (bias_dtype, wanted.shape, 1)
        if not usable or (needs.dense_output and bias.alignment < ALIGNED):
            steps.append(_small_step(BIAS, "copies bias", functools.partial(_padded_row, bias, wanted)))
            bias = wanted
    if out.dtype in FP8:
        out_scale = _stage_scale(out_scale, OUT_SCALE, "out_scale", needs, steps)
    inner = replace(request, a=a, b=b, out=dense if buffered else out, bias=bias, out_scale=out_scale)
    return Staging(request, inner, tuple(steps), buffered)


def _stage_operand(
    side: Operand, index: int, shape: tuple[int, int], needs: Needs, grid: GridNeeds | None, steps: list[Step]
) -> Operand:
    name, data = "ab"[index], side.data
    choices = (data.dtype, FNUZ_TWIN.get(data.dtype), torch.bfloat16)
    dtype = next((choice for choice in choices if choice is not None and choice in needs.formats), None)
    if dtype is None:
        raise UnsupportedError(f"{names(data.dtype)} has no exact re-encoding as {names(*needs.formats)}")
    reasons = {
        f"as {names(dtype)}": dtype != data.dtype,
        f"padded to {shape[0]} x {shape[1]}": shape != data.shape,
        "into aligned rows along K": needs.alignment and not data.rows_aligned(needs.alignment),
    }
    if any(reasons.values()):
        # Rows that start on a cache line are read faster than those that merely meet the need.
        data = Layout.packed(dtype, *shape, pitch_multiple=128 if shape[1] % ALIGNED else 1)
        note = f"copies {name} " + ", ".join(reason for reason, holds in reasons.items() if holds)
        repack = functools.partial(_repacker, RepackRequest(side.data, data))
        steps.append(Step(index, note, side.data.nbytes + data.nbytes, repack))

    argument, name = SCALE_A + index, f"scale_{name}"
    scale = _stage_scale(
        side.scale, argument, name, replace(needs, number_scales=False) if grid else needs, steps
    )
    if dtype == FNUZ_TWIN.get(side.data.dtype):
        doubled = scale and _dense_grid(scale.shape, side.block)
        steps.append(_small_step(argument, f"doubles {name}", functools.partial(_doubled, scale)))
        scale = doubled
    if grid is None and shape != side.data.shape:
        grid = GridNeeds(side.block) if grid_shape(shape, side.block) != (scale or ONE_SCALE).shape else None
    if grid is None or scale is None:
        return Operand(data, scale, side.block)

    rows, blocks = grid_shape(shape, grid.block)
    wanted = _dense_grid((rows, round_up(blocks, grid.k_multiple)), grid.block, grid.k_contiguous)
    same_steps = all(
        size == 1 or x == y for size, x, y in zip(scale.shape, scale.strides, wanted.strides, strict=True)
    )
    if scale.shape != wanted.shape or not same_steps or scale.alignment < ALIGNED:
        regrid = functools.partial(_regridded, replace(side, scale=scale), grid, wanted)
        steps.append(_small_step(argument, f"rearranges {name}", regrid))
    return Operand(data, wanted, grid.block)


def _stage_scale(
    scale: Layout | None, argument: int, name: str, needs: Needs, steps: list[Step]
) -> Layout | None:
    """Bring a scale to fp32, in a tensor unless the kernel takes numbers."""
    if scale is None:
        if needs.number_scales:
            return None
        steps.append(Step(argument, f"puts {name} on the device", 0, _number_to_tensor))
        return ONE_SCALE
    if scale.dtype == torch.float32:
        return scale
    steps.append(_small_step(argument, f"widens {name}", functools.partial(_widened, scale)))
    rows, blocks = scale.shape
    return Layout(torch.float32, scale.shape, (blocks * (rows > 1), int(blocks > 1)))


def _dense_grid(shape: tuple[int, int], block: tuple[int, int], k_contiguous: bool = True) -> Layout:
    rows, blocks = (shape[1], 1) if k_contiguous else (1, shape[0])
    return Layout(torch.float32, shape, (rows * (block[0] != WHOLE), blocks * (block[1] != WHOLE)))


def _small_step(argument: int, note: str, convert: Converter) -> Step:
    return Step(argument, note, 0, lambda device, build_repack: convert)


def _repacker(request: RepackRequest, device: torch.device, build_repack: Builder) -> Converter:
    new_target, launch = request.target.allocator(device), build_repack(request)

    def repack(source: torch.Tensor) -> torch.Tensor:
        target = new_target()
        launch(source, target)
        return target

    return repack


def _number_to_tensor(device: torch.device, build_repack: Builder) -> Converter:
    return functools.partial(torch.full, (1, 1), dtype=torch.float32, device=device)


def _widened(layout: Layout, scale: torch.Tensor) -> torch.Tensor:
    return layout.view(scale).to(torch.float32, memory_format=torch.contiguous_format)


def _doubled(layout: Layout | None, scale: Any) -> Any:
    return 2 * scale if layout is None else (2 * layout.view(scale)).contiguous()


def _regridded(side: Operand, grid: GridNeeds, wanted: Layout, scale: torch.Tensor) -> torch.Tensor:
    assert side.scale is not None
    rows, blocks = grid_shape(side.data.shape, grid.block)
    size = wanted.shape[0] * wanted.shape[1]
    result = wanted.view(scale.new_empty(size) if wanted.shape == (rows, blocks) else scale.new_ones(size))
    result[:rows, :blocks] = spread(side.scale.view(scale), side.block, grid.block, (rows, blocks))
    return result


def _padded_row(layout: Layout, wanted: Layout, bias: torch.Tensor) -> torch.Tensor:
    row = bias.new_zeros(wanted.shape, dtype=wanted.dtype)
    row[:, : layout.shape[1]] = layout.view(bias)
    return row
