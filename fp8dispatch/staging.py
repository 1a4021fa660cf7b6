"""Copying, padding and converting, to bring a GEMM request into the form that a kernel needs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fp8dispatch.backend import TORCH_OP_HOST_US, GridNeeds, Needs
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.epilogue import finish_request
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FNUZ_TWIN, FP8, names, to_fnuz_twin
from fp8dispatch.grid import WHOLE, grid_shape, spread
from fp8dispatch.groups import (
    BIAS,
    OFFSETS,
    OUT,
    OUT_SCALE,
    SCALE_A,
    A,
    B,
    Stack,
    group_of_each,
    stack_of,
    with_stacks,
)
from fp8dispatch.layout import ALIGNED, Layout, round_up
from fp8dispatch.request import GemmRequest, Launch, Operand

ONE_SCALE = Layout(torch.float32, (1, 1), (0, 0))
SMALL_KERNEL_US = 2.0
WORTH_A_LAUNCH = 2**21  # bytes; the copy kernels take one matrix, so smaller groups are left to torch

Converter = Callable[..., Any]
Rewrite = Callable[[Any, Any], Any]
Builder = Callable[[RepackRequest], Launch]


@dataclass(frozen=True, slots=True)
class Step:
    """Replaces one argument of the launch."""

    argument: int
    note: str
    traffic: int  # bytes read and written
    build: Callable[[torch.device, Builder], Converter]
    reads_offsets: bool = False  # the converter gets them after its argument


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
        result = self.inner.out.nbytes * stack_of(self.inner, OUT).count
        traffic = sum(step.traffic for step in self.steps) + 2 * passes * result
        launches = len(self.steps) + passes
        return traffic / (0.85 * device.bandwidth) + launches * SMALL_KERNEL_US, launches * TORCH_OP_HOST_US

    def wrap(self, launch: Launch, device: torch.device, build_repack: Builder) -> Launch:
        """A launch of the caller's request, from one of the kernel's."""
        if not self.steps and not self.buffered:
            return launch
        converters = [(step, step.build(device, build_repack)) for step in self.steps]
        new_buffer = stack_of(self.inner, OUT).allocator(self.inner.out, device)

        def staged(*given: Any) -> None:
            arguments = list(given)
            for step, convert in converters:
                offsets = given[OFFSETS:] if step.reads_offsets else ()
                arguments[step.argument] = convert(arguments[step.argument], *offsets)
            if self.finished_here:
                arguments[BIAS] = arguments[OUT_SCALE] = None
            if self.buffered:
                arguments[OUT] = new_buffer()
            launch(*arguments)
            if self.buffered:
                self._deliver(arguments[OUT], *given[BIAS:])

        return staged

    def _deliver(self, buffer: torch.Tensor, bias: Any, out: torch.Tensor, *rest: Any) -> None:
        request = self.outer
        result = buffer[:, : request.m, : request.n]
        if self.finished_here:
            finish_request(request, result, bias, out, *rest)
        else:
            stack_of(request, OUT).view(request.out, out).copy_(result)


def stage(request: GemmRequest, needs: Needs) -> Staging:
    """Plan the steps that `needs` asks for, or raise UnsupportedError if no exact ones exist."""
    if request.groups and request.groups.axis not in needs.group_axes:
        raise UnsupportedError(f"it has no kernel for groups along {request.groups.axis.upper()}")
    return _Stager(request, needs).staging()


class _Stager:
    """Collects the steps, and notes where the groups of each argument lie after them."""

    def __init__(self, request: GemmRequest, needs: Needs) -> None:
        self.request, self.needs = request, needs
        self.steps: list[Step] = []
        self.stacks = {argument: stack_of(request, argument) for argument in range(OUT_SCALE + 1)}

    def staging(self) -> Staging:
        request, needs = self.request, self.needs
        m, n, k = map(round_up, (request.m, request.n, request.k), needs.multiples)
        grid_a, grid_b = needs.grids or (None, None)
        a, b = self._operand(request.a, A, (m, k), grid_a), self._operand(request.b, B, (n, k), grid_b)

        out, bias, out_scale = request.out, request.bias, request.out_scale
        dense = Layout.packed(out.dtype, m, n)
        is_dense = out == dense and self.stacks[OUT] == self.stacks[OUT].packed(dense)
        buffered = out.shape != dense.shape or (needs.dense_output and not is_dense)
        bias_dtype = bias and (bias.dtype if bias.dtype in needs.biases else torch.float32)
        finished_here = (
            out.dtype not in needs.outputs
            or (bias is not None and bias_dtype not in needs.biases)
            or (request.accumulate and (buffered or not needs.accumulates))
        )
        if finished_here:
            if torch.float32 not in needs.outputs:
                raise UnsupportedError("it cannot form this result in fp32 and round it once")
            sums = Layout.packed(torch.float32, m, n)
            inner = GemmRequest(a, b, sums, fast_accum=request.fast_accum, groups=request.groups)
            buffered, self.stacks[BIAS] = True, Stack()
        else:
            if bias is not None and bias_dtype is not None:
                bias = self._bias(bias, Layout.packed(bias_dtype, 1, n))
            if out.dtype in FP8:
                out_scale = self._scale(out_scale, OUT_SCALE, "out_scale", needs.number_scales)
            inner = replace(request, a=a, b=b, out=dense if buffered else out, bias=bias, out_scale=out_scale)
        if buffered:
            self.stacks[OUT] = self.stacks[OUT].packed(inner.out)
        return Staging(request, with_stacks(inner, self.stacks), tuple(self.steps), buffered, finished_here)

    def _operand(self, side: Operand, index: int, shape: tuple[int, int], grid: GridNeeds | None) -> Operand:
        data = self._data(side.data, index, shape)
        argument, name = SCALE_A + index, f"scale_{'ab'[index]}"
        scale = self._scale(side.scale, argument, name, self.needs.number_scales and not grid)
        if data.dtype == FNUZ_TWIN.get(side.data.dtype):
            doubled = scale and _dense_grid(scale.shape, side.block)
            self._rewrite(argument, f"doubles {name}", _doubled, scale, doubled)
            scale = doubled
        groups = self.request.groups
        if index == A and groups and groups.axis == "m" and (grid or side).block[0] > 1:
            # A group starts at any row, so its tiles would cut across blocks of rows.
            grid = replace(grid or GridNeeds(side.block), block=(1, (grid or side).block[1]))
        if index == A and groups and groups.axis == "m" and grid and grid.block[0] != WHOLE:
            scale, side = self._scale_of_rows(scale, side)
        padded = shape != side.data.shape and grid_shape(shape, side.block) != (scale or ONE_SCALE).shape
        grid = grid or (GridNeeds(side.block) if padded else None)
        if grid is None or scale is None:
            return Operand(data, scale, side.block)

        rows, blocks = grid_shape(shape, grid.block)
        wanted = _dense_grid((rows, round_up(blocks, grid.k_multiple)), grid.block, grid.k_contiguous)
        same_steps = all(
            size == 1 or x == y for size, x, y in zip(scale.shape, scale.strides, wanted.strides, strict=True)
        )
        if scale.shape != wanted.shape or not same_steps or scale.alignment < ALIGNED:
            regrid = functools.partial(_regridded, side, grid)
            self._rewrite(argument, f"rearranges {name}", regrid, scale, wanted)
        return Operand(data, wanted, grid.block)

    def _data(self, data: Layout, index: int, shape: tuple[int, int]) -> Layout:
        needs, stack = self.needs, self.stacks[index]
        choices = (data.dtype, FNUZ_TWIN.get(data.dtype), torch.bfloat16)
        dtype = next((choice for choice in choices if choice is not None and choice in needs.formats), None)
        if dtype is None:
            raise UnsupportedError(f"{names(data.dtype)} has no exact re-encoding as {names(*needs.formats)}")
        reasons = {
            f"as {names(dtype)}": dtype != data.dtype,
            f"padded to {shape[0]} x {shape[1]}": shape != data.shape,
            "into aligned rows along K": needs.alignment and not stack.rows_aligned(data, needs.alignment),
        }
        if not any(reasons.values()):
            return data
        # Rows that start on a cache line are read faster than those that merely meet the need.
        target = Layout.packed(dtype, *shape, pitch_multiple=128 if shape[1] % ALIGNED else 1)
        note = f"copies {'ab'[index]} " + ", ".join(reason for reason, holds in reasons.items() if holds)
        traffic = stack.count * (data.nbytes + target.nbytes)
        self.steps.append(Step(index, note, traffic, functools.partial(_repacker, stack, data, target)))
        self.stacks[index] = stack.packed(target)
        return target

    def _scale(self, scale: Layout | None, argument: int, name: str, takes_number: bool) -> Layout | None:
        """Bring a scale to fp32, in a tensor unless the kernel takes a number."""
        if scale is None:
            if takes_number:
                return None
            self.steps.append(Step(argument, f"puts {name} on the device", 0, _number_to_tensor))
            return ONE_SCALE
        if scale.dtype == torch.float32:
            return scale
        rows, blocks = scale.shape
        widened = Layout(torch.float32, scale.shape, (blocks * (rows > 1), int(blocks > 1)))
        self._rewrite(argument, f"widens {name}", _widened, scale, widened)
        return widened

    def _scale_of_rows(self, scale: Layout | None, side: Operand) -> tuple[Layout | None, Operand]:
        """Give each row its group's scale, for a kernel that takes `scale_a` by the row."""
        stack, m = self.stacks[SCALE_A], self.request.m
        if stack.count == 1:
            return scale, side

        def convert(value: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            scales = stack.view(ONE_SCALE, value)[:, 0]
            return scales[group_of_each(offsets, m).clamp_(max=stack.count - 1)]

        note = "spreads scale_a over the rows"
        self.steps.append(Step(SCALE_A, note, 0, lambda device, build_repack: convert, reads_offsets=True))
        self.stacks[SCALE_A] = Stack()
        return _dense_grid((m, 1), (1, WHOLE)), replace(side, block=(1, WHOLE))

    def _bias(self, bias: Layout, wanted: Layout) -> Layout:
        usable = (bias.dtype, bias.shape, bias.strides[1]) == (wanted.dtype, wanted.shape, 1)
        if usable and not (self.needs.dense_output and bias.alignment < ALIGNED):
            return bias
        self._rewrite(BIAS, "copies bias", _padded_rows, bias, wanted)
        return wanted

    def _rewrite(
        self, argument: int, note: str, rewrite: Rewrite, given: Layout | None, wanted: Layout | None
    ) -> None:
        """Add a step for a small argument. `rewrite` gets its matrices, and the layout to give to each."""
        stack = self.stacks[argument]

        def convert(value: Any) -> Any:
            return rewrite(value if given is None else stack.view(given, value), wanted)

        self.steps.append(Step(argument, note, 0, lambda device, build_repack: convert))
        if wanted is not None:
            self.stacks[argument] = stack.packed(wanted)


def _dense_grid(shape: tuple[int, int], block: tuple[int, int], k_contiguous: bool = True) -> Layout:
    rows, blocks = (shape[1], 1) if k_contiguous else (1, shape[0])
    return Layout(torch.float32, shape, (rows * (block[0] != WHOLE), blocks * (block[1] != WHOLE)))


def _repacker(
    stack: Stack, source: Layout, target: Layout, device: torch.device, build_repack: Builder
) -> Converter:
    new_target = stack.packed(target).allocator(target, device)
    tall_source, tall_target = stack.tall(source), stack.packed(target).tall(target)
    assert tall_target is not None
    if tall_source is not None and (stack.count == 1 or source.shape[0] == target.shape[0]):
        launch = build_repack(RepackRequest(tall_source, tall_target))
    elif source.nbytes >= WORTH_A_LAUNCH:
        each = replace(source, alignment=math.gcd(source.alignment, stack.stride))
        launch = functools.partial(_repack_each, build_repack(RepackRequest(each, target)), stack, source)
    else:
        launch = functools.partial(_repack_in_torch, stack, source)

    def repack(data: torch.Tensor) -> torch.Tensor:
        result = new_target()
        launch(data, result)
        return result

    return repack


def _repack_each(
    launch: Launch, stack: Stack, layout: Layout, data: torch.Tensor, target: torch.Tensor
) -> None:
    for matrices in zip(stack.view(layout, data), target, strict=True):
        launch(*matrices)


def _repack_in_torch(stack: Stack, layout: Layout, data: torch.Tensor, target: torch.Tensor) -> None:
    source = stack.view(layout, data)
    if target.shape != source.shape:
        target.zero_()
    twin = target.dtype == FNUZ_TWIN.get(source.dtype)
    target[:, : layout.shape[0], : layout.shape[1]] = to_fnuz_twin(source) if twin else source


def _number_to_tensor(device: torch.device, build_repack: Builder) -> Converter:
    return functools.partial(torch.full, (1, 1), dtype=torch.float32, device=device)


def _widened(scales: torch.Tensor, wanted: Layout) -> torch.Tensor:
    return scales.to(torch.float32, memory_format=torch.contiguous_format)


def _doubled(scales: Any, wanted: Layout | None) -> Any:
    return 2 * scales if wanted is None else (2 * scales).contiguous()


def _regridded(side: Operand, grid: GridNeeds, scales: torch.Tensor, wanted: Layout) -> torch.Tensor:
    rows, blocks = grid_shape(side.data.shape, grid.block)
    stack = Stack(len(scales)).packed(wanted)
    new = scales.new_empty if wanted.shape == (rows, blocks) else scales.new_ones
    result = stack.view(wanted, new(len(scales), *wanted.shape))
    result[:, :rows, :blocks] = spread(scales, side.block, grid.block, (rows, blocks))
    return result


def _padded_rows(biases: torch.Tensor, wanted: Layout) -> torch.Tensor:
    rows = biases.new_zeros((len(biases), *wanted.shape), dtype=wanted.dtype)
    rows[..., : biases.shape[-1]] = biases
    return rows
