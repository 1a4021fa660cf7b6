"""A checkpoint's tensors as its headers describe them, and the scales that belong to each FP8 weight."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from fp8dispatch.formats import E4M3, E5M2, SCALES, names
from fp8dispatch.grid import WHOLE, Block, grid_shape, is_same_grid
from fp8dispatch.hf.schemes import Scheme

DTYPES = {
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "U8": torch.uint8,
}
WEIGHT_SCALES = ("scale", "scale_inv")
INPUT_SCALES = ("input_scale", "activation_scale")


@dataclass(frozen=True)
class Stored:
    """One tensor on disk."""

    name: str
    key: str  # its name after the model's own renamings
    shape: tuple[int, ...]
    code: str  # safetensors' name for its dtype
    file: Any

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPES.get(self.code)

    def read(self) -> Tensor:
        """Its values, while the file is open."""
        return self.file.get_tensor(self.name).clone()


@dataclass(frozen=True)
class Matrix:
    """An FP8 weight, ``[N, K]`` or a stack of such, with its scales."""

    weight: Stored
    scale: Stored
    input_scale: Stored | None
    scheme: Scheme


@contextlib.contextmanager
def open_headers(files: list[str], rename: Callable[[str], str]) -> Iterator[dict[str, Stored]]:
    """Every tensor by its key. No values are read."""
    tensors: dict[str, Stored] = {}
    with contextlib.ExitStack() as stack:
        for path in files:
            if not str(path).endswith(".safetensors"):
                raise ValueError(f"{path} is not a safetensors file, and no other weights are read")
            file = stack.enter_context(safe_open(path, framework="pt"))
            for name in file.keys():  # noqa: SIM118 (it cannot be iterated)
                header, key = file.get_slice(name), rename(name)
                tensors[key] = Stored(name, key, tuple(header.get_shape()), header.get_dtype(), file)
        yield tensors


def take_matrix(weight: Stored, tensors: dict[str, Stored], schemes: list[Scheme]) -> Matrix:
    """Remove a weight's scales from `tensors`, and check them against its scheme."""
    layer = tuple(name.removesuffix(".weight") for name in (weight.name, weight.key))
    scheme = max(schemes, key=lambda scheme: scheme.closeness(layer))
    if len(schemes) > 1 and not scheme.closeness(layer):
        raise ValueError(f"{weight.name} is FP8, but is a target of none of the config_groups")
    if len(weight.shape) < 2:
        raise ValueError(f"{weight.name} is FP8 but is not a matrix: its shape is {list(weight.shape)}")
    *stack, rows, columns = weight.shape

    scale = _take(tensors, weight, [f"_{name}" for name in WEIGHT_SCALES])
    if scale.dtype not in SCALES and not (scale.dtype == torch.uint8 and scheme.exponent_bytes):
        raise ValueError(f"{scale.name} is {scale.code}; a scale must be one of {names(*SCALES)}")
    _check_shape(scale, (*stack, *grid_shape((rows, columns), scheme.block)), _describe(weight, scheme.block))
    if not scheme.static:
        return Matrix(weight, scale, None, scheme)
    input_scale = _take(tensors, weight, [f"_{name}" for name in INPUT_SCALES], beside=True)
    if input_scale.dtype not in SCALES:
        raise ValueError(f"{input_scale.name} is {input_scale.code}; a scale must be one of {names(*SCALES)}")
    _check_shape(input_scale, tuple(stack), "one static scale for each matrix")
    return Matrix(weight, scale, input_scale, scheme)


def _take(tensors: dict[str, Stored], weight: Stored, suffixes: list[str], beside: bool = False) -> Stored:
    """An input's scale lies `beside` a ".weight". Other scales extend the weight's name."""

    def spelled(name: str, suffix: str) -> str:
        sibling = beside and name.endswith(".weight")
        return name.removesuffix("weight") + suffix[1:] if sibling else name + suffix

    for suffix in suffixes:
        if (key := spelled(weight.key, suffix)) in tensors:
            return tensors.pop(key)
    wanted = " or ".join(spelled(weight.name, suffix) for suffix in suffixes)
    raise ValueError(f"{weight.name} is FP8, but the checkpoint lacks its scale: {wanted}")


def _check_shape(scale: Stored, wanted: tuple[int, ...], reason: str) -> None:
    """Exporters differ in their axes of size 1, but a grid must not be transposed."""
    if not is_same_grid(scale.shape, wanted):
        needed = "one value" if math.prod(wanted) == 1 else list(wanted)
        raise ValueError(f"{scale.name} is {list(scale.shape)}, but {reason} needs {needed}")


def _describe(weight: Stored, block: Block) -> str:
    unit = f"block of {block[0]}x{block[1]}" if block[1] != WHOLE else "row" if block[0] else "tensor"
    return f"a weight of {list(weight.shape)} with one scale a {unit}"
