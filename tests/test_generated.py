"""Calls that hypothesis draws. The well-formed must match float64 exactly, and the rest get our own errors.

FP8DISPATCH_TEST_CASES sets how many well-formed calls are drawn in all, and FP8DISPATCH_TEST_SEED which.
"""

import math
import os
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import fp8dispatch
from fp8dispatch import UnsupportedError, fp8_gemm, registry
from tests.support import (
    BACKENDS,
    BF16,
    CPU,
    DEVICE,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    FORMATS,
    FP16,
    FP32,
    GRIDS,
    META,
    TENSORS,
    Case,
    Problem,
    assert_equal,
    rounded,
)

CASES = int(os.environ.get("FP8DISPATCH_TEST_CASES", 600))
SEED = int(os.environ.get("FP8DISPATCH_TEST_SEED", 0))
MARGIN = 256  # bytes between two tensors


class Family(NamedTuple):
    """What decides a call's kernels. A test draws within one family, and so compiles only a few."""

    rows: tuple[int, int]
    scalings: tuple[str, ...]
    formats: tuple[torch.dtype, torch.dtype] | None = (E4M3, E4M3)  # None: any, and any output
    out_dtype: torch.dtype = BF16
    fast_accum: bool = False

    def __str__(self):
        return "{}-to-{}-rows-{}".format(*self.rows, self.scalings[0] if self.formats else "anything")


AFTER_THE_SUM = ("rowwise", "tensorwise", "tensor_by_row", "row_by_tensor", "bands_of_rows")
BLOCKS = ("blockwise", "group_by_tensor")
GROUPS = ("groupwise", "block_by_group")
FAMILIES = [
    Family((1, 8), AFTER_THE_SUM),
    Family((1, 8), BLOCKS, out_dtype=FP32),
    Family((9, 16), AFTER_THE_SUM, (E5M2, E4M3), E4M3),
    Family((9, 16), ("blocks_of_64", "blocks_of_32"), out_dtype=FP32),
    Family((17, 32), GROUPS, (E4M3, E5M2), FP32),
    Family((17, 32), AFTER_THE_SUM, (E4M3_FNUZ, E4M3), FP32),
    Family((33, 64), BLOCKS, out_dtype=FP32),
    Family((33, 64), AFTER_THE_SUM, (E5M2, E5M2), FP16),
    Family((65, 128), AFTER_THE_SUM, out_dtype=FP32, fast_accum=True),
    Family((65, 128), ("row_by_block", "block_by_block", "bands_of_k"), out_dtype=E5M2),
    Family((129, 270), AFTER_THE_SUM),
    Family((129, 270), BLOCKS),
    Family((129, 270), GROUPS, (E5M2, E4M3), FP32),
    Family((0, 40), tuple(GRIDS), None),
    Family((41, 270), tuple(GRIDS), None),
]


class Placement(NamedTuple):
    """How a matrix lies in memory."""

    transposed: bool
    step: int
    multiple: int  # of elements, to which the pitch is rounded up
    padding: int
    offset: int

    def strides(self, shape):
        length = shape[0 if self.transposed else 1] * self.step
        pitch = math.ceil(max(length, 1) / self.multiple) * self.multiple + self.padding
        return (self.step, pitch) if self.transposed else (pitch, self.step)


def placements(transposed=False):
    """Half are as kernels want them, since the rest mostly reach a kernel through a copy."""
    aligned = st.sampled_from([Placement(transposed, 1, 16, x, y) for x in (0, 16) for y in (0, 48)])
    small = st.integers(0, 17)
    return aligned | st.builds(
        Placement, st.booleans(), st.sampled_from([1, 1, 2, 3]), st.just(1), small, small
    )


PLACEMENTS = st.fixed_dictionaries({name: placements(transposed=name == "b") for name in TENSORS[:6]})


def sizes(least, most):
    """Any size, and often one at or beside the edge of a tile or a block."""
    edges = [
        x + y for x in (16, 32, 64, 128, 256, 512, 1024) for y in (0, -1, 1, 16) if least <= x + y <= most
    ]
    return st.integers(least, most) | st.sampled_from(edges or [least])


def cases(family):
    fixed, formats = family.formats is not None, st.sampled_from(FORMATS)
    # Up to 128, blocks along K are the whole axis, which other families cover.
    shortest = 0 if not fixed else 1 if family.scalings == AFTER_THE_SUM else 129
    return st.builds(
        Case,
        m=sizes(*family.rows),
        n=sizes(int(fixed), 280),
        k=sizes(shortest, 1100 if family.rows[1] <= 32 else 530),
        scaling=st.sampled_from(family.scalings),
        formats=st.just(family.formats) if fixed else st.tuples(formats, formats),
        out_dtype=st.just(family.out_dtype) if fixed else st.sampled_from([BF16, FP16, FP32]) | formats,
        bias=st.sampled_from([None, BF16, FP16, FP32]),
        accumulate=st.booleans(),
        fast_accum=st.just(family.fast_accum) if fixed else st.booleans(),
        scale_dtype=st.sampled_from([FP32, float, FP32, BF16, FP16, torch.float8_e8m0fnu]),
        out=st.sampled_from(["packed", "packed", None]),
    ).map(well_formed)


def well_formed(case):
    possible = case.out is not None and case.out_dtype not in FORMATS
    return replace(case, accumulate=case.accumulate and possible)


class Arena:
    """A call's tensors in one buffer of NaN bytes, so that one copy takes them to the device and back."""

    def __init__(self, arguments, placed):
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        self._geometry, end = {}, MARGIN
        for name, tensor in tensors.items():
            placement, shape = placed.get(name, placed["bias"]), (1, 1, *tensor.shape)[-2:]
            strides, offset = placement.strides(shape), end // tensor.itemsize + placement.offset
            self._geometry[name] = tensor.dtype, tensor.shape, strides[2 - tensor.dim() :], offset
            span = max(size * stride for size, stride in zip(shape, strides, strict=True))
            end = ((offset + span) * tensor.itemsize // MARGIN + 2) * MARGIN
        self.bytes = torch.full((end,), 0xFF, dtype=torch.uint8)
        for name, view in self.views(self.bytes).items():
            view.copy_(tensors[name])

    def views(self, buffer):
        return {
            name: buffer.view(dtype).as_strided(
                shape, strides, buffer.storage_offset() // dtype.itemsize + offset
            )
            for name, (dtype, shape, strides, offset) in self._geometry.items()
        }

    def assert_only_out_changed(self, buffer, note):
        if "out" in self._geometry:
            self.views(buffer)["out"].copy_(self.views(self.bytes)["out"])
        assert torch.equal(buffer, self.bytes), f"{note} wrote outside its result"


def compare(backends, case, placed, leading):
    problem = Problem(case, CPU, frugal=True)
    arguments = problem.arguments()
    arena = Arena(arguments, placed)
    copies, results = arena.bytes.repeat(len(backends), 1).to(DEVICE), {}
    rows = (leading, case.m // leading) if case.m % leading == 0 else (case.m,)
    for backend, buffer in zip(backends, copies, strict=True):
        tensors = arena.views(buffer)
        tensors |= {name: tensors[name].unflatten(0, rows) for name in ("a", "out") if name in tensors}
        try:
            results[backend] = fp8_gemm(**arguments | tensors, backend=backend)
        except UnsupportedError as refusal:
            if refusal.__cause__ is not None:  # it offered a kernel, and could not build it
                raise
        else:
            assert results[backend].shape == (*rows, case.n), backend
    assert registry.reference_backend() in results

    expected = rounded(problem.expected, case.out_dtype)
    for backend, buffer in zip(backends, copies.cpu(), strict=True):
        if backend in results:
            got = arena.views(buffer)["out"] if case.out else results[backend].cpu().flatten(0, -2)
            assert_equal(got, expected, backend)
        arena.assert_only_out_changed(buffer, backend)


def compiles(backend):
    return registry.backends()[backend].preference > 0 and backend != registry.reference_backend()


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_every_backend_matches_float64(family):
    backends = [name for name in BACKENDS if family.formats or not compiles(name)]

    @seed(SEED * len(FAMILIES) + FAMILIES.index(family))
    @settings(
        max_examples=math.ceil(CASES / len(FAMILIES)),
        # Shrinking on a GPU would compile for minutes, or go on in a context that a fault has lost.
        phases=tuple(Phase) if DEVICE == CPU else [Phase.generate],
    )
    @given(cases(family), PLACEMENTS, st.sampled_from([7919, 1, 2, 3]))
    def run(case, placed, leading):
        compare(backends, case, placed, leading)

    run()


@st.composite
def damage(draw, arguments):
    """A change to one argument that no reading of the call can make right."""
    name = draw(st.sampled_from([name for name, x in arguments.items() if isinstance(x, torch.Tensor)]))
    tensor = arguments[name]
    shapes = []
    for axis in range(tensor.dim()):
        if (name, axis) not in (("a", 0), ("b", 1)):  # another M or N may suit the other arguments too
            shapes.append((*tensor.shape[:axis], draw(st.integers(2000, 2100)), *tensor.shape[axis + 1 :]))
    if name != "a":
        shapes.append((draw(st.integers(2000, 2100)), 2, *[1] * tensor.dim()))
    dtype = draw(st.sampled_from([torch.uint8, torch.int8, torch.int32, torch.bool, torch.complex64]))
    junk = draw(st.sampled_from(["1.0", [1.0], {}, b"", 1j, (), (1.0, 2.0, 3.0), object(), torch.Tensor]))
    changes = [
        *({name: tensor.new_empty(shape)} for shape in shapes),
        {name: tensor.new_empty(tensor.shape, dtype=dtype)},
        {name: tensor.to(META)},
        {name: junk},
        {draw(st.sampled_from(["out_dtype", "accumulate", "scaling", "fast_accum", "backend"])): junk},
        {draw(st.sampled_from(["a", "b", "scale_a", "scale_b"])): None},
    ]
    if "out" in arguments and len(arguments["out"]) > 1:
        changes.append({"out": arguments["out"][:1].expand_as(arguments["out"])})
    return changes[draw(st.integers(0, len(changes) - 1))]


@seed(SEED)
@settings(max_examples=300)
@given(cases(Family((1, 40), tuple(GRIDS), None)).filter(lambda x: x.n), PLACEMENTS, st.data())
def test_a_malformed_call_gets_our_error_and_writes_nothing(case, placed, data):
    arguments = case.arguments(CPU, lambda name, shape, dtype: torch.ones(shape).to(dtype))
    arena = Arena(arguments, placed)
    buffer = arena.bytes.to(DEVICE, copy=True)
    arguments |= arena.views(buffer) | {"backend": data.draw(st.sampled_from([None, *BACKENDS]))}
    change = data.draw(damage(arguments))
    with pytest.raises((TypeError, ValueError, UnsupportedError)) as caught:
        fp8_gemm(**arguments | change)
    # An `out` that overlaps itself may meet a backend that has already declined.
    assert caught.type is not UnsupportedError or list(change) == ["out"]
    origin = traceback.extract_tb(caught.tb)[-1]
    assert Path(origin.filename).is_relative_to(Path(fp8dispatch.__file__).parent), caught.value
    assert origin.line.startswith("raise "), caught.value
    assert torch.equal(buffer.cpu(), arena.bytes)
