"""Checks the arguments of `fp8_gemm`. Sizes may be symbolic here, so nothing is hashed."""

import math
from collections.abc import Callable
from numbers import Real
from types import NoneType
from typing import NamedTuple

import torch

from fp8dispatch.formats import FP8, SCALES, WIDE, check_dtype, names
from fp8dispatch.grid import SCALINGS, WHOLE, Block, check_scaling, counts_that_fit, read_axis
from fp8dispatch.layout import Argument, Spec, describe

PAIRED_A, PAIRED_B = 1, 2  # bits that say which operands came as the pair that `quantize` returns


class Call(NamedTuple):
    """The arguments of one call, with each tensor replaced by its description."""

    a: Argument
    b: Argument
    scale_a: Argument
    scale_b: Argument
    bias: Argument
    out: Argument
    out_scale: Argument
    out_dtype: torch.dtype | None
    accumulate: bool
    scaling: str | None
    fast_accum: bool
    backend: str | None
    paired: int

    def tensors(self) -> dict[str, Spec]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Spec)}


class Checked(NamedTuple):
    """What the checks found out."""

    a: Spec
    b: Spec
    block_a: Block  # over [M, K]; for an unquantized operand, the blocks to quantize it in
    block_b: Block  # over [N, K]
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype


def check_arguments(tensors: tuple[object, ...], options: tuple[object, ...]) -> Checked:
    """`check_call` on the arguments themselves, in the order of `Call`."""
    return check_call(Call._make((*map(describe, tensors), *options)))


def raise_if_malformed(check: Callable[..., object], *arguments: object) -> None:
    """Name the fault behind a look-up that has failed, such as an unhashable option or a sparse tensor."""
    try:
        check(*arguments)
    except (TypeError, ValueError) as malformed:
        raise malformed from None


def check_call(call: Call) -> Checked:
    """Raise ValueError or TypeError if the call is malformed."""
    _check_options(call)
    a, b = tensor_argument("a", call.a, FP8 + WIDE), tensor_argument("b", call.b, FP8 + WIDE)
    if len(a.shape) < 1 or len(b.shape) != 2:
        raise ValueError(f"a must be [..., K] and b [K, N], but they are {list(a.shape)} and {list(b.shape)}")
    if a.shape[-1] != b.shape[0]:
        hint = "; a linear layer's weight is passed as w.t()" if a.shape[-1] == b.shape[1] else ""
        raise ValueError(f"a is {list(a.shape)}, so b must be [{a.shape[-1]}, N], not {list(b.shape)}{hint}")
    for name, spec in call.tensors().items():
        on_host = "scale" in name and spec.device.type == "cpu" and math.prod(spec.shape) == 1
        if spec.device != a.device and not on_host:
            raise ValueError(f"{name} is on {spec.device} but a is on {a.device}; move them to one device")
    out_shape = (*a.shape[:-1], b.shape[1])
    if call.bias is not NoneType:
        bias = tensor_argument("bias", call.bias, (*WIDE, torch.float64, *FP8))
        if tuple(bias.shape) not in ((b.shape[1],), (1, b.shape[1])):
            raise ValueError(f"bias must be [N] = [{b.shape[1]}], not {list(bias.shape)}")
    return Checked(a, b, *_read_blocks(call, a, b), out_shape, _check_output(call, a, out_shape))


def tensor_argument(name: str, value: Argument, dtypes: tuple[torch.dtype, ...]) -> Spec:
    """The tensor that `value` must be."""
    if not isinstance(value, Spec):
        raise TypeError(f"{name} must be a tensor, not {value.__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} is {names(value.dtype)}; it must be one of {names(*dtypes)}")
    return value


def scale_shape(name: str, scale: Argument) -> tuple[int, ...]:
    """The shape of a scale, which is () for a number."""
    if isinstance(scale, Spec):
        return tuple(tensor_argument(name, scale, SCALES).shape)
    if not issubclass(scale, Real) or scale is bool:
        raise TypeError(f"{name} must be a tensor or a float, not {scale.__name__}")
    return ()


def is_single(shape: tuple[int, ...]) -> bool:
    return all(isinstance(size, int) and size == 1 for size in shape)


def _check_options(call: Call) -> None:
    for name in ("accumulate", "fast_accum"):
        if not isinstance(getattr(call, name), int):
            raise TypeError(f"{name} must be True or False, not {getattr(call, name)!r}")
    for name in ("scaling", "backend"):
        if not isinstance(getattr(call, name), str | None):
            raise TypeError(f"{name} must be a name or None, not {getattr(call, name)!r}")
    if call.scaling is not None:
        check_scaling(call.scaling)


def _read_blocks(call: Call, a: Spec, b: Spec) -> tuple[Block, Block]:
    m, (k, n) = math.prod(a.shape[:-1]), b.shape
    shape_a, shape_b = _given_scale("a", a, call.scale_a), _given_scale("b", b, call.scale_b)
    grid_a = None if shape_a is None else _grid_of_a(shape_a, a.shape)
    grid_b = None if shape_b is None else _grid_of_b(shape_b, n)
    block_a = grid_a and _read_grid("a", grid_a, m, k)
    block_b = grid_b and _read_grid("b", grid_b, n, k)

    k_a, k_b = (block[1] if block else WHOLE for block in (block_a, block_b))
    if k_a != k_b and call.scaling not in ("blockwise", "groupwise"):
        # A rowwise scale that lies the wrong way round can have the length of a row of blocks along K.
        for name, grid, rows, bit in (("a", grid_a, m, PAIRED_A), ("b", grid_b, n, PAIRED_B)):
            if grid and not call.paired & bit and not is_single(grid) and grid == (1, rows):
                raise ValueError(
                    f"scale_{name} is {_as_given(name, grid)}, which looks like a rowwise scale that lacks "
                    f"its .t(). Pass it as {_as_given(name, grid[::-1])}, or pass scaling='blockwise' if it "
                    "does hold blocks along K"
                )
        if k_a and shape_a == tuple(a.shape[:-1]) and len(a.shape) > 2 and not call.paired & PAIRED_A:
            raise ValueError(
                f"scale_a is {list(a.shape[:-1])}, which looks like a rowwise scale without keepdim. "
                f"Pass it as {[*a.shape[:-1], 1]}, or pass scaling='blockwise' if it does hold blocks along K"
            )
    wanted_a, wanted_b = SCALINGS[call.scaling or ("blockwise" if k_a or k_b else "rowwise")]
    return block_a or wanted_a, block_b or wanted_b


def _given_scale(name: str, data: Spec, scale: Argument) -> tuple[int, ...] | None:
    if data.dtype in WIDE:
        if scale is not NoneType:
            raise ValueError(
                f"{name} is {names(data.dtype)} and is quantized on the way in, so it takes no scale_{name}; "
                f"for a static scale pass quantize({name}, 'tensor', scale=...)"
            )
        return None
    if scale is NoneType:
        raise ValueError(f"{name} is {names(data.dtype)} and needs scale_{name}; pass 1.0 if it is unscaled")
    return scale_shape(f"scale_{name}", scale)


def _grid_of_a(shape: tuple[int, ...], data_shape: tuple[int, ...]) -> tuple[int, int]:
    """The scale's shape as [rows, blocks along K]."""
    leading = tuple(data_shape[:-1])
    if is_single(shape):
        return 1, 1
    if len(shape) == 2:
        return shape[0], shape[1]
    if shape[:-1] == leading or (len(shape) > 2 and is_single(shape[:-1])):
        return math.prod(shape[:-1]), shape[-1]
    if shape == (math.prod(leading),):
        return shape[0], 1
    raise ValueError(
        f"scale_a is {list(shape)}, which does not fit a of {list(data_shape)}; one scale for each row "
        f"is {[*leading, 1]} or {[math.prod(leading)]}"
    )


def _grid_of_b(shape: tuple[int, ...], n: int) -> tuple[int, int]:
    """The scale's shape as [columns, blocks along K]."""
    if is_single(shape):
        return 1, 1
    if len(shape) == 2:
        return shape[1], shape[0]
    if shape == (n,):
        return n, 1
    raise ValueError(f"scale_b is {list(shape)}; it must be a grid of two axes, one element, or [N] = [{n}]")


def _read_grid(name: str, grid: tuple[int, int], rows: int, k: int) -> Block:
    along_rows, along_k = read_axis(grid[0], rows), read_axis(grid[1], k)
    if along_k == 1 and k == 0:
        along_k = WHOLE
    if along_rows is not None and along_k is not None and along_k != 1:
        return along_rows, along_k
    hint = " One scale for each element of K is not supported." if along_k == 1 else ""
    if read_axis(grid[1], rows) is not None and read_axis(grid[0], k) not in (None, 1):
        hint += " Its transpose would fit: is a .t() missing?"
    raise ValueError(
        f"scale_{name} is {_as_given(name, grid)}, which is no grid over {name} of "
        f"{_as_given(name, (rows, k))}. Along {'M' if name == 'a' else 'N'} it may have "
        f"{counts_that_fit(rows, per_element=True)}, and along K "
        f"{counts_that_fit(k, per_element=False)}.{hint}"
    )


def _as_given(name: str, shape: tuple[int, int]) -> list[int]:
    return list(shape if name == "a" else shape[::-1])


def _check_output(call: Call, a: Spec, shape: tuple[int, ...]) -> torch.dtype:
    dtype = call.out_dtype
    check_dtype("out_dtype", dtype, WIDE + FP8, optional=True)
    if call.out is not NoneType:
        out = tensor_argument("out", call.out, WIDE + FP8)
        if tuple(out.shape) != shape:
            raise ValueError(f"out must be {list(shape)}, not {list(out.shape)}")
        if dtype not in (None, out.dtype):
            raise ValueError(f"out is {names(out.dtype)} but out_dtype is {dtype}; leave out_dtype out")
        dtype = out.dtype
    elif call.accumulate:
        raise ValueError("accumulate=True adds to out, but no out was given")
    dtype = dtype or (a.dtype if a.dtype in WIDE else torch.bfloat16)
    if dtype not in FP8:
        if call.out_scale is not NoneType:
            raise ValueError(f"out_scale is for an FP8 output, but the output is {names(dtype)}")
    elif call.accumulate:
        raise ValueError(f"accumulate=True needs an out of {names(*WIDE)}, not {names(dtype)}")
    elif call.out_scale is NoneType:
        raise ValueError(f"an output of {names(dtype)} needs out_scale: it stores result / out_scale")
    elif not is_single(given := scale_shape("out_scale", call.out_scale)):
        raise ValueError(f"out_scale must be a float or have one element, not {list(given)}")
    return dtype
