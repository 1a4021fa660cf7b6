"""`quantize` and `dequantize`."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fp8dispatch.arguments import is_single, scale_shape, tensor_argument
from fp8dispatch.conversion import SMALLEST_SCALE, Preset, QuantizeRequest
from fp8dispatch.device import probe
from fp8dispatch.formats import FP8, WIDE, check_dtype
from fp8dispatch.grid import (
    BLOCK_SIZES,
    WHOLE,
    Block,
    counts_that_fit,
    grid_shape,
    is_same_grid,
    read_axis,
    scale_in_place,
    spread,
)
from fp8dispatch.layout import (
    Argument,
    Layout,
    Signature,
    Spec,
    allocator,
    describe,
    from_signature,
    signature,
)
from fp8dispatch.lowering import as_matrix
from fp8dispatch.ops import define, storage_signature
from fp8dispatch.plan import PLANS_KEPT, current, needs_dispatcher, on_device, quantizer
from fp8dispatch.private import intercepted, untraced

GRANULARITIES: dict[str, Block] = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), "column": (WHOLE, 1)}
_NAMES = {block: name for name, block in GRANULARITIES.items()}
LARGEST_SCALE = torch.finfo(torch.float32).max


class Quantized(NamedTuple):
    """FP8 data and the fp32 grid of scales that multiplies it. It is an operand of `fp8_gemm`."""

    data: Tensor
    scale: Tensor

    def t(self) -> "Quantized":
        """Transpose both. In a stack that has a grid for each matrix, transpose each matrix."""
        data, scale = self
        if data.dim() < 3:
            return Quantized(data.t(), scale.t())
        if scale.dim() != data.dim():
            raise ValueError(
                f"these scales span the matrices of {list(data.shape)}, so the pair cannot be transposed. "
                "quantize_groups gives each matrix its own"
            )
        return Quantized(data.mT, scale.mT)


torch.serialization.add_safe_globals([Quantized])  # so that `torch.load` reads a saved pair
_pair = functools.partial(tuple.__new__, Quantized)  # `Quantized._make`, without a Python frame


def quantize(
    x: Tensor,
    granularity: str | tuple[int, int],
    *,
    dtype: torch.dtype | None = None,
    scale: Tensor | float | None = None,
    amax_limit: float | None = None,
    power_of_two: bool = False,
) -> Quantized:
    """Round `x` to FP8, with one scale for each part that `granularity` names.

    Like a cast to an integer type, this ends the autograd graph: the result needs no gradient.

    Args:
        x: A bf16, fp16 or fp32 tensor. Its leading axes count as rows.
        granularity: "tensor", "row", "column", or a block such as (1, 128), (128, 1) or (128, 128).
        dtype: An FP8 format. It defaults to the device's own e4m3.
        scale: A static scale, one value or the whole grid, in place of ``amax / largest finite value``.
        amax_limit: Caps the maximum from which a scale is formed. Larger values saturate.
        power_of_two: Round each scale up to a power of two before the data is divided.
    """
    if not is_dynamo_compiling() and (
        pair := _direct(x, scale, granularity, dtype, amax_limit, power_of_two)
    ):
        return pair

    block, amax_limit = check_options(describe(x), granularity, dtype, describe(scale), amax_limit)
    if isinstance(scale, Tensor):
        scale = scale.detach().reshape(() if is_single(scale.shape) else _scale_shape(tuple(x.shape), block))
    elif scale is not None:
        scale = torch.full((), _positive("scale", scale), dtype=torch.float32, device=x.device)
    transposed = _is_transposed(x.stride())
    if transposed:
        x, block, scale = x.t(), (block[1], block[0]), None if scale is None else scale.t()
    options = dtype, amax_limit, bool(power_of_two)
    result = Quantized(*torch.ops.fp8dispatch.quantize(x.detach(), scale, block[0], block[1], *options))
    return result.t() if transposed else result


@untraced
def _direct(
    x: Tensor, scale: Any, granularity: object, dtype: Any, amax_limit: Any, power_of_two: bool
) -> Quantized | None:
    """The result, if the call may bypass torch's dispatcher."""
    if intercepted():
        return None
    try:
        static = NoneType if scale is None else signature(scale)
        plan = _plan(signature(x), static, granularity, dtype, amax_limit, power_of_two, True)
    except (TypeError, RuntimeError):  # an unhashable option or a sparse tensor, which the checks name
        return None
    return None if plan is None else _pair(plan(x, scale))


def dequantize(data: Tensor, scale: Tensor | float, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """``data * scale`` in fp32, rounded once to `dtype`. The scale is a grid laid over the data."""
    tensor_argument("data", describe(data), FP8)
    check_dtype("dtype", dtype, (*WIDE, torch.float64))
    shape = scale_shape("scale", describe(scale))
    values = data.to(torch.promote_types(dtype, torch.float32))
    if not isinstance(scale, Tensor):
        return (values * scale).to(dtype)
    if is_single(shape):
        return (values * scale.to(values.dtype).reshape(())).to(dtype)
    if scale.device != data.device:
        raise ValueError(f"scale is on {scale.device} but data is on {data.device}; move them to one device")
    if data.dim() == 0:
        raise ValueError(f"data has no axis, so scale must have one element, not {list(shape)}")
    if data.dim() == len(shape) == 3 and shape[0] == data.shape[0]:  # a grid for each matrix
        block = read_axis(shape[1], data.shape[1])
        if block is not None:
            scale = spread(scale.to(values.dtype), (block, 1), (1, 1), (data.shape[1], shape[2]))
            shape = tuple(scale.shape)
    rows, columns = math.prod(data.shape[:-1]), data.shape[-1]
    grid = _grid_over(shape, tuple(data.shape))
    block_rows, block_columns = read_axis(grid[0], rows), read_axis(grid[1], columns)
    if block_rows is None or block_columns is None:
        raise ValueError(
            f"scale is {list(shape)}, which is no grid over data of {list(data.shape)}. Along the rows it "
            f"may have {counts_that_fit(rows, True)}, and along the columns {counts_that_fit(columns, True)}"
        )
    scales = scale.to(values.dtype).reshape(grid)
    values = scale_in_place(values.reshape(rows, columns), scales, (block_rows, block_columns))
    return values.reshape(data.shape).to(dtype)


def _grid_over(shape: tuple[int, ...], data_shape: tuple[int, ...]) -> tuple[int, int]:
    """A scale's shape as [rows, columns]."""
    if len(shape) == 2 or shape[:-1] == data_shape[:-1] or (len(shape) > 2 and is_single(shape[:-1])):
        return math.prod(shape[:-1]), shape[-1]
    per_row, per_column = shape == (math.prod(data_shape[:-1]),), shape == data_shape[-1:]
    if per_row == per_column:
        raise ValueError(
            f"scale is {list(shape)}, which does not say how it lies over data of {list(data_shape)}; "
            f"one scale for each row is {[*data_shape[:-1], 1]}, and for each column {[1, data_shape[-1]]}"
        )
    return (shape[0], 1) if per_row else (1, shape[0])


def granularity_of(block: Block) -> str | Block:
    """A block as `quantize` spells it."""
    return _NAMES.get(block, block)


def _read_granularity(granularity: object) -> Block:
    if isinstance(granularity, str):
        if granularity in GRANULARITIES:
            return GRANULARITIES[granularity]
    elif isinstance(granularity, tuple | list) and len(granularity) == 2:
        rows, columns = granularity
        if rows in (1, *BLOCK_SIZES) and columns in (1, *BLOCK_SIZES) and rows * columns > 1:
            return int(rows), int(columns)
    raise ValueError(
        f"unknown granularity {granularity!r}; choose 'tensor', 'row', 'column', or a block such as (1, 128) "
        "or (128, 128), whose sides are 1, 32, 64 or 128"
    )


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    if not SMALLEST_SCALE <= float(value) <= LARGEST_SCALE:
        raise ValueError(f"{name} must be positive, and normal in fp32, not {value}")
    return float(value)


def _scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    rows, columns = grid_shape((math.prod(shape[:-1]), shape[-1]), block)
    return (*shape[:-1], columns) if block[0] == 1 else (rows, columns)


def _is_transposed(strides: tuple[int, ...]) -> bool:
    """A transposed matrix stays transposed, so that `quantize(w.t(), ...)` is a `b` that needs no copy."""
    return len(strides) == 2 and strides[0] == 1 and strides[1] != 1


def check_options(
    x: Argument, granularity: object, dtype: object, scale: Argument, amax_limit: Any
) -> tuple[Block, float | None]:
    """Check the arguments of `quantize`, and give its block and its `amax_limit`."""
    x = tensor_argument("x", x, WIDE)
    if len(x.shape) == 0:
        raise ValueError("x must have at least one axis")
    block = _read_granularity(granularity)
    check_dtype("dtype", dtype, FP8, optional=True)
    if amax_limit is not None and scale is not NoneType:
        raise ValueError("amax_limit caps a dynamic scale, so it cannot go with a static one")
    if isinstance(scale, Spec):
        _check_static(scale, x, block)
    unlimited = amax_limit is None or amax_limit == math.inf
    return block, None if unlimited else _positive("amax_limit", amax_limit)


def _check_static(scale: Spec, x: Spec, block: Block) -> None:
    shape, wanted = scale_shape("scale", scale), _scale_shape(tuple(x.shape), block)
    if scale.device != x.device and not (is_single(shape) and scale.device.type == "cpu"):
        raise ValueError(f"scale is on {scale.device} but x is on {x.device}; move them to one device")
    if not is_single(shape) and not is_same_grid(shape, wanted):
        raise ValueError(f"scale must have one element or be the grid {list(wanted)}, not {list(shape)}")


@functools.lru_cache(maxsize=PLANS_KEPT, typed=True)
def _plan(
    source: Signature,
    static: Signature,
    granularity: object,
    dtype: torch.dtype | None,
    amax_limit: float | None,
    power_of_two: bool,
    keeps_transposed: bool,
) -> Callable[[Tensor, Any], list[Tensor]] | None:
    """The plan for a call, or None for one that must go through torch's dispatcher."""
    if needs_dispatcher((source, static)):
        return None
    spec, given = from_signature(source), from_signature(static)
    block, amax_limit = check_options(spec, granularity, dtype, given, amax_limit)
    assert isinstance(spec, Spec)
    device, matrix = probe(spec.device), as_matrix(spec)
    dtype, grid = dtype or device.e4m3, Layout.packed(torch.float32, *grid_shape(matrix.shape, block))
    preset, convert = read_preset(given, grid, spec.device)
    shapes = (spec.shape, dtype), (_scale_shape(spec.shape, block), torch.float32)
    transposed = keeps_transposed and _is_transposed(spec.strides)
    if transposed:
        matrix, block, grid = matrix.t(), (block[1], block[0]), Layout.packed(grid.dtype, *grid.t().shape)
        preset = preset and replace(preset, grid=preset.grid and preset.grid.t())
    data = Layout.packed(dtype, *matrix.shape)
    request = QuantizeRequest(matrix.tidy(), data, grid, block, preset, amax_limit, bool(power_of_two))
    if transposed:
        allocators = [result.t().allocator(spec.device) for result in (data, grid)]
    else:
        allocators = [allocator(*result, spec.device) for result in shapes]
    with current(device):
        run = quantizer(request, device, allocators)
    gathered = Layout.flatten(spec) is None

    def converting(x: Tensor, scale: Any) -> list[Tensor]:
        return run(x.contiguous() if gathered else x, convert(scale) if convert else scale)

    return on_device(converting if gathered or convert else run, device)


def read_preset(
    given: Argument, grid: Layout, device: torch.device, is_amax: bool = False
) -> tuple[Preset | None, Callable[[Tensor], Any] | None]:
    """How a quantizer reads a checked static scale, and the conversion that the scale needs first, if any."""
    if given is NoneType:
        return None, None
    if not isinstance(given, Spec):
        return Preset(None, is_amax), functools.partial(_positive, "scale")
    if given.device != device:  # one value on the host; a copy would synchronise
        return Preset(None, is_amax), lambda value: value.float().item()
    single = is_single(tuple(given.shape))
    preset = Preset(replace(grid, strides=(0, 0) if single else (grid.shape[1], 1), alignment=4), is_amax)
    if single and given.dtype == torch.float32:
        return preset, None
    return preset, lambda values: values.float().contiguous()


def _run(x: Tensor, static: Tensor | None, rows: int, columns: int, *options: Any) -> tuple[Tensor, Tensor]:
    granularity = granularity_of((rows, columns))
    plan = _plan(storage_signature(x), storage_signature(static), granularity, *options, False)
    assert plan is not None
    data, scale = plan(x, static)
    return data, scale


def _fake(
    x: Tensor, static: Tensor | None, rows: int, columns: int, dtype: torch.dtype | None, *options: Any
) -> tuple[Tensor, Tensor]:
    data = x.new_empty(x.shape, dtype=dtype or probe(x.device).e4m3)
    return data, x.new_empty(_scale_shape(tuple(x.shape), (rows, columns)), dtype=torch.float32)


define(
    "quantize(Tensor x, Tensor? static, int block_rows, int block_columns, ScalarType? dtype, "
    "float? amax_limit, bool power_of_two) -> (Tensor, Tensor)",
    _run,
    _fake,
)
