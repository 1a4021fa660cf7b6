"""What a kernel is compiled for, and what it is told at launch. Nothing here imports Triton."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8dispatch.device import Device
from fp8dispatch.formats import FNUZ, FP8
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ALIGNED, round_up
from fp8dispatch.request import GemmRequest, Operand

PROMOTION_DEPTH = 128  # the most of K that the tensor cores' short accumulator may sum
STEP_BYTES = 128  # of each operand's row in one step of the main loop: a cache line
TYPE_NAMES = {
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2fnuz: "fp8e5b16",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}


@dataclass(frozen=True)
class Tile:
    """The part of the result that one program computes, and how."""

    m: int
    n: int
    warps: int
    stages: int
    swap: bool = False  # `b` is the left operand, since the tensor cores' right one may be narrow
    twin: bool = False  # two halves along M take turns, so only half a tile of partial sums is ever live
    tma: bool = False
    pair: bool = False  # two steps along K run at once, for programs too few to fill each other's waits

    @property
    def a_rows(self) -> int:
        """The rows of `a` in one product."""
        return self.m // 2 if self.twin else self.m

    def __str__(self) -> str:
        flags = "".join(f", {flag}" for flag in ("swap", "twin", "tma", "pair") if getattr(self, flag))
        return f"{self.m}x{self.n}, {self.warps} warps, {self.stages} stages{flags}"


class Constants:
    """A kernel's compile-time argument. Kernels read fields only, as Triton's cache sees no other code."""

    @property
    def cache_key(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class Output(Constants):
    """How results are stored. This alone decides the kernel that adds up split sums."""

    element: str  # "u8" for FP8, which the kernel encodes itself
    vector: int  # elements that can be stored at once; if above 1, rows are contiguous
    strip: int  # the columns of a high tile that are finished together
    overlap: bool  # the launch overlaps the end of the previous kernel
    largest: float = 0.0  # these describe an FP8 format
    smallest_normal: float = 0.0
    mantissa_bits: int = 0
    fnuz: bool = False


@dataclass(frozen=True)
class Variant(Constants):
    """One binary of the GEMM kernel. It holds no size, so a weight needs at most one for each tile."""

    tile: Tile
    depth: int  # of one step along K
    a_type: str
    b_type: str
    a_scales: int  # how many a step loads: 0 if they wait for the epilogue, 1 if the rows share one
    b_scales: int
    promote: bool
    interpreted: bool
    out: Output
    groups: str = ""  # the axis that offsets divide

    def __str__(self) -> str:
        sums = "scaled" if self.a_scales or self.b_scales else "promoted" if self.promote else "fast"
        groups = f", groups along {self.groups.upper()}" if self.groups else ""
        return f"{self.tile}, {sums} steps of {self.depth}{groups}"


class Grid(NamedTuple):
    """Where the scale of a row and a position along K lies."""

    stored: int  # 0 for a Python number
    row_shift: int
    k_shift: int
    row_stride: int
    k_stride: int


class Result(NamedTuple):
    """The output and what goes into it besides the product."""

    m: int
    n: int
    bias_kind: int  # 0 for none, else 1 + an index into BIASES
    accumulate: int
    scale_stored: int
    partial_pitch: int
    row_stride: int
    column_stride: int


class Depth(NamedTuple):
    """The operands' extent along K."""

    k: int
    per_split: int
    a_pitch: int
    b_pitch: int


class Steps(NamedTuple):
    """The number of groups, and how far apart their arguments lie."""

    groups: int
    b: int  # in rows for TMA, else in elements
    scale_a: int
    scale_b: int
    bias: int  # in bytes
    out: int


BIASES = (torch.bfloat16, torch.float16, torch.float32)


def step_depth(request: GemmRequest) -> int:
    return min(STEP_BYTES // request.a.data.dtype.itemsize, request.k_block or PROMOTION_DEPTH)


def store_vector(request: GemmRequest) -> int:
    vector = ALIGNED // request.out.dtype.itemsize
    return vector if request.n % vector == 0 and request.out.rows_aligned(ALIGNED) else 1


def promotes(request: GemmRequest, tile: Tile) -> bool:
    return bool(request.k_block) or not request.fast_accum or tile.pair


def variant(request: GemmRequest, device: Device, tile: Tile, interpreted: bool = False) -> Variant:
    return Variant(
        tile,
        step_depth(request),
        TYPE_NAMES[request.a.data.dtype],
        TYPE_NAMES[request.b.data.dtype],
        _scales_per_step(request.a, tile.a_rows),
        _scales_per_step(request.b, tile.n),
        promote=promotes(request, tile),
        interpreted=interpreted,
        out=_output(request, overlap=device.arch == "sm90" and not interpreted),
        groups=request.groups.axis if request.groups else "",
    )


def grid(side: Operand) -> Grid:
    return Grid(int(side.scale is not None), *side.shifts, *side.scale_strides)


def result(request: GemmRequest) -> Result:
    bias_kind = 1 + BIASES.index(request.bias.dtype) if request.bias else 0
    flags = bias_kind, int(request.accumulate), int(request.out_scale is not None)
    return Result(request.m, request.n, *flags, round_up(request.n, ALIGNED), *request.out.strides)


def _scales_per_step(side: Operand, rows: int) -> int:
    if side.block[1] == WHOLE:
        return 0
    # A lone row counts as rowwise, so that M = 1 shares the binary of its neighbours.
    shared = side.block[0] >= rows or (side.block[0] == WHOLE and side.data.shape[0] > 1)
    return 1 if shared else rows


def _output(request: GemmRequest, overlap: bool) -> Output:
    dtype, vector = request.out.dtype, store_vector(request)
    strip = 16 if vector == 1 else 256 if dtype.itemsize == 2 else 32
    if dtype not in FP8:
        return Output(TYPE_NAMES[dtype], vector, strip, overlap)
    info, mantissa_bits = torch.finfo(dtype), 3 if "e4m3" in str(dtype) else 2
    return Output("u8", vector, strip, overlap, info.max, info.smallest_normal, mantissa_bits, dtype in FNUZ)
