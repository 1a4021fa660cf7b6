"""`fp8_gemm` among torch's compiler, modes, subclasses and autograd."""

import contextlib
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fp8dispatch import UnsupportedError, dequantize, fp8_gemm, fp8_grouped_gemm, quantize
from fp8dispatch.layout import Layout
from tests.support import BF16, DEVICE, E4M3, FP16, FP32, Case, Problem, assert_equal

ROWS = Case(70, 200, 336, out=None)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(DEVICE, BF16)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(str(operator))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "case",
    [
        ROWS,
        Case(70, 200, 336, "blockwise", bias=BF16, accumulate=True, out="padded"),
        Case(70, 200, 336, "tensorwise", out_dtype=E4M3, scale_dtype=float, out=None),
    ],
    ids=str,
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(case, dynamic):
    problem = Problem(case)
    compiled = torch.compile(fp8_gemm, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    problem.check(compiled(**problem.arguments()))


@pytest.mark.parametrize(("activations", "weights"), [("row", "row"), ((1, 128), (128, 128))], ids=str)
def test_one_graph_serves_every_batch(activations, weights):
    w8, counter = quantize(normal(200, 336), weights), CompileCounterWithBackend("aot_eager")

    def layers(x):
        return fp8_gemm(x, w8.t()), fp8_gemm(quantize(x, activations), w8.t())

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(5, 14), (2, 3), (4, 32), (7, 20)]:
        x = normal(*shape, 336)
        assert all(map(torch.equal, compiled(x), layers(x)))
    assert counter.frame_count == 1


def test_inductor_gives_the_eager_bits():
    def layer(x, w, out):
        x8 = quantize(x, (1, 128))
        fp8_gemm(x8, quantize(w, (128, 128)).t(), out=out, accumulate=True)
        return x8.data.view(torch.uint8), x8.scale, fp8_gemm(x, w.t())

    x, w, outs = normal(70, 336), normal(200, 336), [normal(70, 200) for _ in range(2)]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(x, w, outs[0]), layer(x, w, outs[1])))
    assert torch.equal(*outs)


def negated(x):
    """The same values, as `conj().imag` gives them: the memory holds their negatives."""
    return torch.complex(x, -x).conj().imag


@pytest.mark.parametrize("lazy", ["x", "w", "bias", "grad"])
@pytest.mark.parametrize("entry", ["gemm", "grouped", "quantized"])
def test_a_lazily_negated_tensor_keeps_its_sign(entry, lazy, monkeypatch):
    view = Layout.view  # the reference is to read a tensor's memory alone, as a kernel does
    monkeypatch.setattr(Layout, "view", lambda self, x: view(self, x._neg_view() if x.is_neg() else x))
    offsets = torch.tensor([8], dtype=torch.int32, device=DEVICE)
    given = {"x": normal(8, 64), "w": normal(64, 32), "bias": normal(32), "grad": normal(8, 32)}
    given = {name: x.float() for name, x in given.items()}
    multiply = {
        "gemm": lambda x, w, bias: fp8_gemm(x, w, bias=bias),
        "grouped": lambda x, w, bias: fp8_grouped_gemm(x, w[None], offsets=offsets, bias=bias[None]),
        "quantized": lambda x, w, bias: fp8_gemm(quantize(x, "row"), w, bias=bias),
    }[entry]

    def results(x, w, bias, grad):
        plain = multiply(x, w, bias)
        y = multiply(x := x.detach().requires_grad_(), w := w.detach().requires_grad_(), bias)
        return plain, y, *torch.autograd.grad(y, (w,) if entry == "quantized" else (x, w), grad)

    assert all(map(torch.equal, results(**given), results(**given | {lazy: negated(given[lazy])})))


def test_dequantize_compiles():
    pair = quantize(normal(200, 336), (128, 128))
    compiled = torch.compile(dequantize, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_equal(compiled(*pair), dequantize(*pair))


def test_operators_pass_opcheck():
    x, w, operators = normal(70, 336), normal(200, 336).t(), torch.ops.fp8dispatch
    options = "blockwise", False, None, 0
    torch.library.opcheck(operators.gemm, (x, w, None, None, w[0], None, FP32, False, *options))
    torch.library.opcheck(
        operators.gemm_into, (x, w, None, None, None, normal(70, 200), None, None, True, *options)
    )
    # The other checks compare tensors in ways that torch lacks for FP8.
    checks = "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(operators.quantize, (x, None, 1, 128, None, None, False), test_utils=checks)


@pytest.mark.parametrize("fake", [False, True], ids=["meta", "fake"])
def test_tensors_without_data(fake):
    with FakeTensorMode() if fake else contextlib.nullcontext():
        x, w = (
            torch.empty(shape, dtype=FP16, device=DEVICE if fake else "meta")
            for shape in [(2, 3, 336), (200, 336)]
        )
        w8 = quantize(w, (128, 128))
        result = fp8_gemm(x, w8.t())
        assert (result.shape, result.dtype, result.device) == ((2, 3, 200), FP16, x.device)
        assert (w8.scale.shape, dequantize(*w8).shape) == ((2, 3), (200, 336))
        assert fp8_gemm(x, w8.t(), out=result) is result
        with pytest.raises(ValueError, match=r"w.t\(\)"):
            fp8_gemm(x, w8)
        with pytest.raises(ValueError, match="unknown backend"):
            fp8_gemm(x, w8.t(), backend="cublas")


@contextlib.contextmanager
def matmul_precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


CONTEXTS = {
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE.type, BF16),
    "tf32": lambda: matmul_precision("high"),
    "bf16 matmul": lambda: matmul_precision("medium"),
    "default device": lambda: torch.device("meta"),
    "dispatch mode": Recorder,
}


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
@pytest.mark.parametrize("backend", ["auto", "emulate"])
def test_global_settings_do_not_change_the_result(context, scaling, backend):
    arguments = Problem(Case(70, 200, 336, scaling, values="normal", out=None)).arguments(backend=backend)
    with context():
        result = fp8_gemm(**arguments)
    expected = fp8_gemm(**arguments)
    assert result.dtype == FP32
    assert (result - expected).norm() < 1e-5 * expected.norm()


def test_inference_tensors():
    with torch.inference_mode():
        problem = Problem(Case(70, 200, 336, accumulate=True))
        problem.check(fp8_gemm(**problem.arguments()))


def test_a_dispatch_mode_sees_one_operator():
    problem = Problem(ROWS)
    fp8_gemm(**problem.arguments())
    with Recorder() as recorder:
        result = fp8_gemm(**problem.arguments())
    assert recorder.seen == ["fp8dispatch.gemm.default"]
    problem.check(result)


def test_subclasses_have_their_say():
    class Tagged(torch.Tensor):
        pass

    x, w8 = normal(70, 336), quantize(normal(200, 336), "row")
    tagged, both = fp8_gemm(x.as_subclass(Tagged), w8.t()), fp8_gemm(TwoTensor(x, -x), w8.t())
    assert type(tagged) is Tagged
    for result in (tagged, both.a, -both.b):
        assert_equal(result, fp8_gemm(x, w8.t()))


@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_a_gradient_through_out_is_refused(name):
    arguments = {"a": normal(70, 336), "b": normal(200, 336).t(), "bias": normal(200), "out": normal(70, 200)}
    expected = fp8_gemm(**arguments).clone()
    arguments[name].requires_grad_()
    with torch.no_grad():
        assert_equal(fp8_gemm(**arguments), expected)
    with pytest.raises(UnsupportedError, match=f"{name} needs a gradient"):
        fp8_gemm(**arguments)


def test_a_gradient_that_is_not_computed_is_refused_in_every_mode():
    x, w8 = normal(70, 336), quantize(normal(200, 336), "row")

    def loss(x):
        return fp8_gemm(x, w8.t()).sum()

    def forward_mode(x):
        with forward_ad.dual_level():
            return loss(forward_ad.make_dual(x, x))

    def compiled(x):
        scale = w8.scale.clone().requires_grad_()
        return torch.compile(lambda: fp8_gemm(x, w8.data.t(), None, scale.t()), backend="aot_eager")()

    for differentiate in (torch.func.grad(loss), forward_mode, compiled):
        with pytest.raises(UnsupportedError, match="needs a gradient"):
            differentiate(x)


@pytest.mark.parametrize("context", [contextlib.nullcontext, Recorder])
def test_writing_out_invalidates_what_autograd_saved(context):
    arguments = Problem(Case(70, 200, 336)).arguments()
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * arguments["out"]).sum()
    with context():
        fp8_gemm(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_pair_can_be_saved_and_loaded():
    pair, file = quantize(normal(8, 256), (1, 128)), io.BytesIO()
    torch.save(pair, file)
    file.seek(0)
    assert_equal(dequantize(*torch.load(file).t()), dequantize(*pair).t())
