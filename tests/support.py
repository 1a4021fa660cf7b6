"""Seeded GEMM problems, their float64 answers, and the judging of a result.

    problem = Problem(Case(7, 200, 320, "blockwise", bias=BF16))
    problem.check(fp8_gemm(**problem.arguments()))

The oracle shares no code with the library.
"""

import functools
import math
import zlib
from dataclasses import dataclass, fields

import pytest
import torch

from fp8dispatch import UnsupportedError, explain, quantize, registry
from fp8dispatch.arguments import Call, check_call
from fp8dispatch.device import described, probe
from fp8dispatch.explanation import locate
from fp8dispatch.lowering import lower
from fp8dispatch.plan import assemble

CPU, META = torch.device("cpu"), torch.device("meta")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
BACKENDS = list(registry.backends())

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3_FNUZ, E5M2_FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
OCP, FNUZ = (E4M3, E5M2), (E4M3_FNUZ, E5M2_FNUZ)
FORMATS = OCP + FNUZ
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The elements under one scale, of `a` as [M, K] and of `b` as [N, K]. None is the whole axis.
GRIDS = {
    "tensorwise": ((None, None), (None, None)),
    "rowwise": ((1, None), (1, None)),
    "blockwise": ((1, 128), (128, 128)),
    "groupwise": ((1, 128), (1, 128)),
    "tensor_by_row": ((None, None), (1, None)),
    "row_by_tensor": ((1, None), (None, None)),
    "row_by_block": ((1, None), (128, 128)),
    "group_by_tensor": ((1, 128), (None, None)),
    "block_by_group": ((128, 128), (1, 128)),
    "block_by_block": ((128, 128), (128, 128)),
    "bands_of_rows": ((32, None), (64, None)),
    "bands_of_k": ((None, 128), (None, 128)),
    "blocks_of_64": ((1, 64), (64, 64)),
    "blocks_of_32": ((1, 32), (1, 32)),
    "128_by_32": ((1, 128), (32, 32)),
}
SCALINGS = tuple(GRIDS)[:4]
LAYOUTS = ("packed", "padded", "odd_pitch", "offset", "stepped", "transposed")
OUT_SCALE = 4.0
TENSORS = Call._fields[:7]


@dataclass(frozen=True)
class Case:
    """One call. Its data follows from its fields."""

    m: int
    n: int
    k: int
    scaling: str = "rowwise"  # a key of GRIDS
    formats: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    out_dtype: torch.dtype = FP32
    bias: torch.dtype | None = None
    accumulate: bool = False
    fast_accum: bool = False
    values: str = "integers"  # with power-of-two scales, so the answer is exact; or "normal", "same_sign"
    scale_dtype: torch.dtype | type = FP32  # `float` passes one-element scales as Python numbers
    a: str = "packed"  # each of these is one of LAYOUTS; operands are "packed" along K
    b: str = "packed"
    vectors: str = "packed"  # the scales and the bias
    out: str | None = "packed"  # None lets the call allocate it

    def __str__(self):
        given = [(x.name, getattr(self, x.name)) for x in fields(self)[4:]]
        options = [f"{name}={value}" for name, value in given if value != getattr(Case, name)]
        text = "-".join([f"{self.m}x{self.n}x{self.k}", self.scaling, *options])
        return text.replace("torch.", "").replace("float8_", "").replace(" ", "")

    def arguments(self, device=META, make=None, margin=0):
        """The keyword arguments of the call. `make(name, shape, dtype)` gives each tensor's values."""
        make = make or (lambda name, shape, dtype: torch.empty(shape, dtype=dtype, device=META))

        def tensor(name, shape, dtype, layout):
            return place(make(name, shape, dtype), layout, device, margin)

        def scale(name, shape):
            if self.scale_dtype is not float:
                return tensor(name, shape, self.scale_dtype, self.vectors)
            if shape != (1, 1):
                return tensor(name, shape, FP32, self.vectors)
            return 1.0 if device == META else make(name, shape, FP32).item()

        block_a, block_b = GRIDS[self.scaling]
        arguments = {
            "a": tensor("a", (self.m, self.k), self.formats[0], self.a),
            "b": tensor("b", (self.n, self.k), self.formats[1], self.b).t(),
            "scale_a": scale("scale_a", grid_shape((self.m, self.k), block_a)),
            "scale_b": scale("scale_b", grid_shape((self.n, self.k), block_b)[::-1]),
            "out_dtype": self.out_dtype,
            "accumulate": self.accumulate,
            "fast_accum": self.fast_accum,
        }
        if block_a[1] or block_b[1]:
            arguments["scaling"] = "blockwise"  # says that grids which look transposed are meant
        if self.bias is not None:
            arguments["bias"] = tensor("bias", (1, self.n), self.bias, self.vectors)[0]
        if self.out_dtype in FORMATS:
            arguments["out_scale"] = OUT_SCALE
            if self.scale_dtype is not float:
                arguments["out_scale"] = torch.tensor(OUT_SCALE).to(device)
        if self.out is not None:
            arguments["out"] = tensor("out", (self.m, self.n), self.out_dtype, self.out)
        return arguments


class Problem:
    """A case with its data and its answer.

    With `frugal`, only copies run on the GPU, and no margin follows a tensor: a memory checker then
    sees the kernel under test alone, and its first step out of bounds.
    """

    def __init__(self, case, device=DEVICE, frugal=False):
        self.case, self._judge, self._values = case, CPU if frugal else device, {}
        self._generator = torch.Generator().manual_seed(zlib.crc32(str(case).encode()))
        self._arguments = case.arguments(device, self._make, margin=0 if frugal else 256)
        self._pristine = {name: bytes_of(x).to(self._judge, copy=True) for name, x in self._tensors()}
        given = {name: x.to(self._judge).double() for name, x in self._values.items()}
        block_a, block_b = GRIDS[case.scaling]
        self.a = dequantized(given["a"], given["scale_a"], block_a)
        self.b = dequantized(given["b"], given["scale_b"].t(), block_b)
        self.expected = self.a @ self.b.t() + given.get("bias", 0)
        if case.accumulate:
            self.expected += given["out"]

    def arguments(self, **more):
        """The keyword arguments of the call, with `out` and its surroundings as they first were."""
        if self.case.out is not None:
            bytes_of(self._arguments["out"]).copy_(self._pristine["out"])
        return self._arguments | more

    def check(self, result, note=""):
        """Assert that `result` is right, and that nothing else was written."""
        case, note = self.case, f"{self.case} {note}"
        assert (result.shape, result.dtype) == ((case.m, case.n), case.out_dtype), note
        assert result.device == self._arguments["a"].device, note
        assert case.out is None or result is self._arguments["out"], note
        got = fetch(result, self._judge)
        for name, tensor in self._tensors():
            now = bytes_of(tensor).to(self._judge, copy=True)
            if name == "out":
                viewed(now, tensor).copy_(viewed(self._pristine[name], tensor))
            assert torch.equal(now, self._pristine[name]), f"{note}: memory at or around {name} was written"
        if case.values == "integers":
            assert_equal(got, rounded(self.expected, case.out_dtype), note)
        else:
            assert_close(got, self.expected, self.a, self.b, case.fast_accum, note)

    def _tensors(self):
        return [(name, x) for name, x in self._arguments.items() if isinstance(x, torch.Tensor)]

    def _make(self, name, shape, dtype):
        exact, seeded = self.case.values == "integers", {"generator": self._generator}
        if name == "out" and not self.case.accumulate:
            return torch.full(shape, torch.nan).to(dtype)
        if name.startswith("scale"):
            exponents = torch.randint(-2, 3, shape, **seeded) if exact else torch.rand(shape, **seeded) - 5
            values = 2.0**exponents
        elif exact:
            values = torch.randint(-3, 4, shape, **seeded).float()
        else:
            values = 8 * (torch.randn if self.case.values == "normal" else torch.rand)(shape, **seeded)
        self._values[name] = values.to(dtype)
        return self._values[name]


def grid_shape(shape, block):
    return tuple(
        1 if step is None else math.ceil(size / step) for size, step in zip(shape, block, strict=True)
    )


def dequantized(data, scale, block):
    """A matrix times its grid in float64, by looking up each element's scale."""
    rows, columns = (
        torch.arange(size, device=data.device) // (step or size + 1)
        for size, step in zip(data.shape, block, strict=True)
    )
    return data.double() * scale.double()[rows][:, columns]


def quantized(x, w, scaling):
    """The float64 values that `x` and the weight `w` have once they are quantized for a scaling."""
    named = {(None, None): "tensor", (1, None): "row"}
    sides = zip((x, w), GRIDS[scaling], strict=True)
    return [dequantized(*quantize(side, named.get(block, block)), block) for side, block in sides]


def rounded(exact, dtype):
    """What an output of `dtype` stores for a result that fp32 holds exactly."""
    if dtype in FORMATS:
        exact = (exact / OUT_SCALE).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return exact.float().to(dtype)


def place(values, layout, device, margin=0):
    """A copy of a matrix on `device`, laid out as named, in a buffer that holds NaN everywhere else."""
    rows, columns = values.shape
    pitch = columns // 16 * 16 + 32
    strides, offset = {
        "packed": ((columns, 1), 0),
        "padded": ((pitch, 1), 0),
        "odd_pitch": ((pitch + 1, 1), 0),
        "offset": ((pitch, 1), 1),
        "stepped": ((2 * pitch, 2), 0),
        "transposed": ((1, rows), 0),
    }[layout]
    span = (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1 if values.numel() else 0
    geometry = values.shape, strides, margin + offset
    if device == META:
        return values.new_empty(offset + span + 2 * margin).as_strided(*geometry)
    buffer = torch.tensor([torch.nan]).to(values.dtype).repeat(offset + span + 2 * margin)
    buffer.as_strided(*geometry).copy_(values)
    return buffer.to(device).as_strided(*geometry)


def bytes_of(tensor):
    """The whole buffer under a tensor."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def viewed(buffer, like):
    """`like` as it lies in a copy of its buffer."""
    empty = torch.empty(0, dtype=like.dtype, device=buffer.device)
    return empty.set_(buffer.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def fetch(tensor, device):
    """A tensor on `device`, by a plain copy of its buffer."""
    return viewed(bytes_of(tensor).to(device), tensor)


def assert_equal(got, expected, note=""):
    """The same values, with NaN equal to NaN."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), note
    got, expected = got.double(), expected.to(got.device).double()
    wrong = (got != expected) & ~(got.isnan() & expected.isnan())
    if wrong.any():
        where = wrong.nonzero()
        first, box = tuple(where[0].tolist()), f"{where.amin(0).tolist()} to {where.amax(0).tolist()}"
        raise AssertionError(
            f"{note}: {len(where)} of {wrong.numel()} elements are wrong, from {box}; "
            f"at {first} it is {got[first].item()}, not {expected[first].item()}"
        )


def assert_close(got, expected, a, b, fast_accum=False, note=""):
    """Judge `got` as a whole, by row and by column, against float64 `a @ b.T` plus what was added to it."""
    tolerance = 1e-3 * (math.ceil(a.shape[1] / 32) if fast_accum else 1)
    rounding = torch.finfo(got.dtype).eps / 2
    error = (got.double() - expected).square()
    # A short row can cancel to nothing, so each element counts for at least the size of its terms.
    size = torch.maximum(expected.square(), a.square() @ b.square().t())
    for name, axes, limit in (
        ("whole", (0, 1), tolerance),
        ("row", 1, 2 * tolerance),
        ("column", 0, 2 * tolerance),
    ):
        relative = (error.sum(axes) / size.sum(axes).clamp(min=1e-300)).sqrt().flatten()
        worst = int(relative.nan_to_num(torch.inf).argmax())
        assert relative[worst] < limit + rounding, f"{note}: {name} {worst} is off by {relative[worst]:.2e}"


def skip_if_declined(backend, **arguments):
    """Skip the test if the backend itself says that it cannot serve the call here."""
    explanation = explain(**arguments | {"backend": backend})
    if explanation.backend is None:
        pytest.skip(
            next(f"{backend} {row['verdict']}" for row in explanation.rows() if row["backend"] == backend)
        )


def routes_of(backend, case, target=None):
    """Every route that a backend has for a case, here or on a described target; none if it declines."""
    try:
        return registry.routes(backend, _request(case), described(target) if target else probe(DEVICE))
    except UnsupportedError:
        return []


@functools.cache
def _request(case):
    """Its operands are FP8, so it is the same on every device."""
    return _lowered(case.arguments(), described("cpu"))[-1].gemm


def _lowered(arguments, device):
    tensors = (locate(arguments.get(name)) for name in TENSORS)
    call = Call._make((*tensors, *map(arguments.get, Call._fields[len(TENSORS) : -1]), 0))
    checked = check_call(call)
    return call, checked, lower(call, checked, device)


def run_every_route(backend, problem, wanted=lambda route: True):
    """Run and check each of a backend's routes that is `wanted`, and count them."""
    device = probe(problem.arguments()["a"].device)
    call, checked, lowered = _lowered(problem.arguments(), device)
    routes = list(filter(wanted, registry.routes(backend, lowered.gemm, device)))
    for route in routes:
        plan = assemble(call, checked, lowered, route.build(device), device)
        problem.check(
            plan(*map(problem.arguments().get, TENSORS)), f"{route.offer.kernel} {route.offer.schedule}"
        )
    return len(routes)
