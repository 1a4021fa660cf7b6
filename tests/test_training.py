"""`Float8Linear` and the gradients of `fp8_gemm`."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fp8dispatch import (
    Float8Linear,
    GemmConfig,
    LinearConfig,
    UnsupportedError,
    dequantize,
    fp8_gemm,
    quantize,
    to_fp8_training,
)
from fp8dispatch.nn.config import RECIPES
from tests.support import BF16, DEVICE, E5M2, FP32, assert_close, assert_equal

PARTS = {
    "tensorwise": ("tensor", "tensor"),
    "rowwise": ("row", "row"),
    "blockwise": ((1, 128), (128, 128)),
    "groupwise": ((1, 128), (1, 128)),
}
CONFIGS = {name: LinearConfig.from_recipe(name) for name in RECIPES} | {
    "mixed": LinearConfig(GemmConfig("tensorwise", b_dtype=E5M2), GemmConfig("tensorwise"), None),
    "backward only": LinearConfig(None, None, GemmConfig("rowwise", E5M2)),
    "saved": replace(LinearConfig.from_recipe("rowwise"), save_weight=True),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def varied(*shape, dtype=FP32):
    """Rows and columns of unlike sizes, so that a scale along the wrong axis shows."""
    sizes = torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()
    return (torch.randn(shape) * sizes).to(DEVICE, dtype)


def step(layer, x, grad, run=None):
    x = x.detach().requires_grad_()
    y = (layer if run is None else run)(x)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)


def assert_all_equal(got, expected):
    for index, pair in enumerate(zip(got, expected, strict=True)):
        assert_equal(*pair, f"result {index}")


def assert_product(got, a, b, gemm, bias=0):
    """`got` is ``a @ b.T`` on operands that were rounded as `gemm` says."""
    if gemm is not None:
        sides = zip((a, b), PARTS[gemm.scaling], (gemm.a_dtype, gemm.b_dtype), strict=True)
        a, b = (dequantize(*quantize(x, part, dtype=dtype), torch.float64) for x, part, dtype in sides)
    assert_close(got, a.double() @ b.double().t() + bias, a.double(), b.double())


@pytest.mark.parametrize(
    ("name", "m", "n", "k"),
    [(name, 150, 200, 336) for name in CONFIGS]
    + [(name, m, 16, 16) for name in RECIPES for m in (1, 5743)]
    + [("blockwise", 33, 129, 131)],
)
def test_each_gemm_follows_its_configuration(name, m, n, k):
    config = CONFIGS[name]
    layer, x, grad = Float8Linear(k, n, device=DEVICE, config=config), varied(m, k), varied(m, n)
    weight = layer.weight.data.copy_(varied(n, k))
    y, grad_x, grad_weight, grad_bias = step(layer, x, grad)
    assert_product(y, x, weight, config.forward, layer.bias)
    assert_product(grad_x, grad, weight.t(), config.grad_input)
    assert_product(grad_weight, grad.t(), x.t(), config.grad_weight)
    torch.testing.assert_close(grad_bias, grad.sum(0))


def test_the_recipes_are_as_published():
    tensorwise, rowwise, blockwise = map(LinearConfig.from_recipe, RECIPES)
    gradient = GemmConfig("tensorwise", E5M2)
    assert tensorwise == LinearConfig(GemmConfig("tensorwise"), gradient, gradient)
    assert rowwise == LinearConfig()
    assert blockwise == LinearConfig(
        GemmConfig("blockwise"), GemmConfig("blockwise"), GemmConfig("groupwise")
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(0,), (2, 0), (), (2, 3)])
def test_any_leading_axes_and_a_broadcast_gradient(recipe, shape):
    layer = Float8Linear(32, 16, device=DEVICE, config=recipe)
    x = torch.randn(*shape, 32, device=DEVICE, requires_grad=True)
    y = layer(x).mul_(1)
    y.sum().backward()
    flat = step(layer, x.view(-1, 32), torch.ones_like(y).view(-1, 16))
    assert y.shape == (*shape, 16) and layer.weight.grad.any() == bool(x.numel())
    assert_all_equal((y.view(-1, 16), x.grad.view(-1, 32), layer.weight.grad, layer.bias.grad), flat)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_only_fp8_activations_are_saved(recipe, compiled):
    layer, x = (
        Float8Linear(256, 512, False, DEVICE, BF16, recipe),
        varied(512, 256, dtype=BF16).requires_grad_(),
    )
    run, saved = torch.compile(layer, backend="aot_eager_decomp_partition") if compiled else layer, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run(x)
    held = sum(x.nbytes for x in saved if x.data_ptr() != layer.weight.data_ptr())
    assert x.numel() <= held < 1.1 * x.numel()


def test_a_frozen_weight_saves_no_activation():
    layer, x, grad = Float8Linear(336, 200, device=DEVICE), varied(150, 336), varied(150, 200)
    expected = step(layer, x, grad)[1]
    y = layer.requires_grad_(False)(x.requires_grad_())
    assert [tensor.shape for tensor in y.grad_fn.saved_tensors if tensor is not None] == [(200, 336)]
    assert_equal(torch.autograd.grad(y, x, grad)[0], expected)


def test_autocast_gives_bf16_outputs_and_fp32_gradients():
    layer, x, grad = Float8Linear(336, 200, device=DEVICE), varied(150, 336), varied(150, 200, dtype=BF16)
    y, *grads = step(layer, x, grad, torch.autocast(DEVICE.type, BF16)(layer))
    assert y.dtype == BF16
    assert_product(y, x, layer.weight, GemmConfig(), layer.bias)
    assert_all_equal(grads[:2], step(layer, x, grad.float())[1:3])


@pytest.mark.parametrize("recipe", RECIPES)
def test_nothing_is_stale_after_a_step_or_under_checkpointing(recipe):
    layer, x, grad = Float8Linear(336, 200, device=DEVICE, config=recipe), varied(150, 336), varied(150, 200)

    def keep_gemms(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "gemm" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    selective = functools.partial(create_selective_checkpoint_contexts, keep_gemms)
    for _ in range(2):
        fresh = Float8Linear(336, 200, device=DEVICE, config=recipe)
        fresh.load_state_dict(layer.state_dict())
        expected = step(fresh, x, grad)
        for options in ({}, {"context_fn": selective}):
            run = functools.partial(checkpoint, layer, use_reentrant=False, **options)
            assert_all_equal(step(layer, x, grad, run), expected)
        layer.zero_grad()
        checkpoint(layer, x.clone().requires_grad_(), use_reentrant=True).backward(grad)
        assert_equal(layer.weight.grad, expected[2])
        layer.weight.data -= layer.weight.grad  # which no version counter sees


@pytest.mark.parametrize("recipe", RECIPES)
def test_compiled_with_dynamic_shapes_it_gives_the_same_numbers(recipe):
    layer = Float8Linear(336, 200, False, DEVICE, BF16, recipe)
    counter = CompileCounterWithBackend("inductor" if recipe == "blockwise" else "aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (75, 80, 333, 5, 1, 0):
        x, grad = varied(2, m, 336, dtype=BF16), varied(2, m, 200, dtype=BF16)
        assert_all_equal(step(layer, x, grad, compiled), step(layer, x, grad))
        assert m < 2 or counter.frame_count == 1


def test_compiled_under_autocast_and_without_gradients():
    layer, x, grad = Float8Linear(336, 200, False, DEVICE), varied(150, 336), varied(150, 200, dtype=BF16)
    compiled, autocast = (
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        torch.autocast(DEVICE.type, BF16),
    )
    assert_all_equal(step(layer, x, grad, autocast(compiled)), step(layer, x, grad, autocast(layer)))
    with torch.inference_mode():
        assert_equal(compiled(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_captured_step_follows_its_inputs_and_weights(recipe):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        layer, x, grad = (
            Float8Linear(336, 200, device=DEVICE, config=recipe),
            varied(150, 336),
            varied(150, 200),
        )
        step(layer, x, grad)
        with torch.cuda.graph(graph, stream=stream):
            captured = step(layer, x, grad)
        for _ in range(2):
            for tensor in (x, grad, layer.weight.data):
                tensor.copy_(varied(*tensor.shape))
            graph.replay()
            assert_all_equal(captured, step(layer, x, grad))


def test_a_model_on_the_meta_device_runs_and_is_filled_later():
    model = to_fp8_training(nn.Sequential(nn.Linear(32, 16, device="meta")))
    assert step(model, torch.empty(3, 32, device="meta"), torch.empty(3, 16, device="meta"))[2].shape == (
        16,
        32,
    )
    source, x = Float8Linear(32, 16, device=DEVICE), varied(3, 32)
    model.to_empty(device=DEVICE)[0].load_state_dict(source.state_dict())
    assert_equal(model(x), source(x))


def test_fp8_all_gather_changes_nothing_in_one_process():
    plain, x, grad = Float8Linear(32, 16, device=DEVICE, config="tensorwise"), varied(3, 32), varied(3, 16)
    layer = copy.deepcopy(to_fp8_training(plain, replace(plain.config, fp8_all_gather=True))).double().float()
    assert_all_equal(step(layer, x, grad), step(plain, x, grad))


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_gemm_has_the_gradients_of_the_layer(recipe):
    layer, x, grad = (
        Float8Linear(336, 200, device=DEVICE, config=recipe),
        varied(2, 75, 336),
        varied(2, 75, 200),
    )

    def call(x):
        return fp8_gemm(x, layer.weight.t(), bias=layer.bias, scaling=recipe)

    expected = step(layer, x, grad)
    for run in (call, torch.compile(call, backend="aot_eager", fullgraph=True)):
        assert_all_equal(step(layer, x, grad, run), expected)
    assert_equal(torch.no_grad()(call)(x), expected[0])


@pytest.mark.parametrize("part", ["tensor", "row", (1, 128)])
@pytest.mark.parametrize("frozen", ["a", "b"])
def test_a_gradient_flows_past_an_fp8_operand(frozen, part):
    size = 160  # square, so that a vector of scales could be read along the wrong axis
    stored, free, grad = quantize(varied(size, size), part), varied(size, size), varied(size, size)
    bias, real = varied(1, size).requires_grad_(), dequantize(*stored, FP32)
    scale = stored.scale.squeeze()

    def call(free):
        if frozen == "a":
            return fp8_gemm(stored.data, free, scale, bias=bias, out_dtype=FP32)
        return fp8_gemm(free, stored.data.t(), None, scale.t(), bias=bias)

    for run in (call, torch.compile(call, backend="aot_eager", fullgraph=True)):
        y = run(free.requires_grad_())
        assert_equal(y, torch.no_grad()(call)(free))
        expected = real.t() @ grad if frozen == "a" else grad @ real
        torch.testing.assert_close(torch.autograd.grad(y, (free, bias), grad), (expected, grad.sum(0, True)))


def test_what_cannot_be_computed_is_refused():
    x, w8 = varied(3, 32).requires_grad_(), quantize(varied(16, 32), "row")
    with pytest.raises(UnsupportedError, match="scale_b needs a gradient"):
        fp8_gemm(x, w8.data.t(), None, w8.scale.t().clone().requires_grad_())
    with pytest.raises(UnsupportedError, match="b needs a gradient"):
        fp8_gemm(x, w8.data.t().clone().requires_grad_(), None, w8.scale.t())
    with pytest.raises(UnsupportedError, match="a needs a gradient"):
        fp8_gemm(x, w8.t(), out_dtype=E5M2, out_scale=1.0)
    for y in (fp8_gemm(x, w8.t()), Float8Linear(32, 16, device=DEVICE)(x)):
        with pytest.raises(UnsupportedError, match="create_graph"):
            torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: GemmConfig("rows"), ValueError, "unknown scaling"),
        (lambda: GemmConfig(a_dtype=BF16), TypeError, "a_dtype"),
        (lambda: GemmConfig(backend="cutless"), ValueError, "unknown backend"),
        (lambda: LinearConfig("rowwise"), TypeError, "forward must be a GemmConfig"),
        (lambda: LinearConfig(fp8_all_gather=True), ValueError, "tensorwise or both blockwise"),
        (lambda: LinearConfig.from_recipe("groupwise"), ValueError, "unknown recipe"),
        (lambda: Float8Linear(4, 4, config=GemmConfig()), TypeError, "LinearConfig"),
        (lambda: Float8Linear(4, 4)(torch.ones(2, 5)), ValueError, r"\[\.\.\., 4\]"),
        (lambda: Float8Linear(4, 4)(torch.ones(2, 4).long()), TypeError, "input is int64"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
