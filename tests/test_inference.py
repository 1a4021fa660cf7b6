"""`Float8InferenceLinear` and the converters."""

import copy
import io
import logging
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

from fp8dispatch import (
    Float8InferenceLinear,
    Float8Linear,
    UnsupportedError,
    dequantize,
    fp8_gemm,
    quantize,
    to_fp8_inference,
    to_fp8_training,
)
from tests.support import BF16, DEVICE, E4M3, FP32, assert_equal
from tests.test_training import PARTS, assert_all_equal, seeded, varied  # noqa: F401

N, K = 200, 336


def layer_of(scaling="rowwise", **options):
    return to_fp8_inference(nn.Linear(K, N, device=DEVICE), scaling, **options)


def converted(model):
    return {name for name, x in model.named_modules() if isinstance(x, Float8InferenceLinear | Float8Linear)}


@pytest.mark.parametrize("scaling", PARTS)
@pytest.mark.parametrize("shape", [(0,), (), (2, 75)])
def test_it_is_quantize_and_fp8_gemm(scaling, shape):
    linear, x = nn.Linear(K, N, device=DEVICE).requires_grad_(False), varied(*shape, K)
    x8, w8 = quantize(x, PARTS[scaling][0]), quantize(linear.weight, PARTS[scaling][1], dtype=E4M3)
    layer = to_fp8_inference(linear, scaling)
    assert_equal(layer(x), fp8_gemm(x8, w8.t(), bias=linear.bias, out_dtype=FP32))
    assert_equal(layer(x.requires_grad_()), layer(x.detach()))
    assert list(layer.state_dict()) == ["weight", "bias", "weight_scale"] and type(linear) is nn.Linear


@pytest.mark.parametrize(
    ("options", "how"), [({"input_scale": 0.01}, {"scale": 0.01}), ({"amax_limit": 2},) * 2]
)
@pytest.mark.parametrize("form", [torch.flatten, torch.Tensor.bfloat16, lambda scale: scale[0, 0].item()])
def test_stored_weights_are_used_as_they_are(options, how, form):
    w8, x = quantize(varied(N, K), "row", dtype=E4M3, power_of_two=True), varied(150, K)
    layer = Float8InferenceLinear.from_quantized(w8.data, form(w8.scale), **options)
    x8 = quantize(x, "tensor" if "scale" in how else "row", **how)
    scale = torch.as_tensor(form(w8.scale), device=DEVICE).flatten()
    assert layer.weight.data_ptr() == w8.data.data_ptr()
    for given in (x, x.clone().requires_grad_()):
        assert_equal(layer(given), fp8_gemm(x8, w8.data.t(), None, scale, out_dtype=FP32))


def test_a_gradient_flows_through_a_frozen_layer():
    layer, x, grad = to_fp8_inference(nn.Linear(K, K, device=DEVICE)), varied(2, 3, K), varied(2, 3, K)
    layer.bias.requires_grad_()
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        got = torch.autograd.grad(x.requires_grad_() + run(x), (x, layer.bias), grad)
        torch.testing.assert_close(got, (grad + grad @ layer.dequantized_weight(FP32), grad.sum((0, 1))))
    torch.testing.assert_close(torch.autograd.grad(layer(x.detach()), layer.bias, grad)[0], grad.sum((0, 1)))


def pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reloaded(layer, **options):
    empty = Float8InferenceLinear(K, N, device="meta", scaling="blockwise", static=True)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    (empty if options else empty.to_empty(device=DEVICE)).load_state_dict(state, **options)
    return empty.to(DEVICE)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        pickled,
        reloaded,
        lambda layer: reloaded(layer, assign=True),
        lambda layer: layer.half().float(),
        lambda layer: layer.to("cpu", BF16).to(DEVICE, FP32),
        lambda layer: layer.type(torch.float16).float(),
    ],
)
def test_data_and_scales_stay_whole(change):
    linear, x = nn.Linear(K, N, device=DEVICE), varied(150, K) * 1e-8
    linear.weight.data *= 1e-6  # its scales would vanish in fp16
    linear.bias.data.zero_()
    layer = to_fp8_inference(linear, "blockwise", input_scales={"": 1e-9})
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    layer = change(layer)
    assert_all_equal((layer(x), *layer.state_dict().values()), (expected, *state.values()))
    assert expected.any()


def test_a_warm_layer_follows_every_change():
    layer, other, x = layer_of(), layer_of(), varied(150, K)
    first = copy.deepcopy(layer)
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert_equal(layer(x), other(x))
    layer.weight.copy_(first.weight)
    layer.weight_scale, layer.bias.data = 2 * first.weight_scale, 2 * first.bias
    assert_equal(layer(x), 2 * first(x))


def test_a_state_dict_that_would_be_misread_is_refused():
    layer, state = layer_of(), layer_of().state_dict()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="weight is float32"):
        layer.load_state_dict(nn.Linear(K, N).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="without weight_scale"):
        layer.load_state_dict({"weight": state["weight"]}, strict=False)
    assert_all_equal(layer.state_dict().values(), before.values())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda weight, real: weight.float(),
        lambda weight, real: weight.data.t()[:4].to(real),
        lambda weight, real: weight.detach().clone().cpu().bfloat16(),
        lambda weight, real: weight.chunk(2)[0].float(),
        lambda weight, real: weight.data.copy_(real),
        lambda weight, real: real.copy_(weight),
        lambda weight, real: weight.data.__iadd__(real.to(weight.dtype)),
        lambda weight, real: setattr(weight, "data", real.to(weight.dtype)),
        lambda weight, real: setattr(weight, "requires_grad", True),
    ],
)
def test_the_data_cannot_pass_for_the_real_weight(misuse):
    layer, x = layer_of(), varied(150, K)
    expected = layer(x)
    with pytest.raises(UnsupportedError, match="dequantized_weight"):
        misuse(layer.weight, varied(N, K))
    assert_equal(layer(x), expected)


def test_the_data_can_be_inspected_and_used_with_its_scales():
    layer, x = layer_of(), varied(150, K)
    weight, state = layer.weight, layer.state_dict()
    weight.requires_grad = False
    assert (weight.dtype, weight.shape, weight.nbytes) == (E4M3, (N, K), N * K)
    assert torch.equal(weight.view(torch.uint8), state["weight"].view(torch.uint8))
    assert_equal(fp8_gemm(x, weight.t(), None, layer.weight_scale.t(), bias=layer.bias), layer(x))
    assert_equal(layer.dequantized_weight(), dequantize(state["weight"], state["weight_scale"]))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_loader_can_move_the_weight_through_a_new_parameter(requires_grad):
    layer, x = layer_of(), varied(150, K)
    expected = layer(x)
    layer.weight = nn.Parameter(layer.weight.cpu().to(DEVICE), requires_grad)
    assert_equal(layer.requires_grad_(False)(x), expected)


@pytest.mark.parametrize("options", [{"scaling": "blockwise"}, {"input_scales": {"": 0.05}}])
def test_compiled_exported_and_under_autocast(options):
    layer = layer_of(**options)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for m in (150, 7, 1):
        x = varied(m, K)
        assert_equal(compiled(x), layer(x))
    assert_equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    with torch.autocast(DEVICE.type, BF16), torch.inference_mode():
        assert layer(x).dtype == BF16
        assert_equal(compiled(x), layer(x))


@pytest.mark.gpu
def test_a_captured_layer_follows_its_input_and_state():
    layer, other, x, graph = layer_of(), layer_of(), varied(4, K), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.load_state_dict(other.state_dict())
    x.copy_(varied(4, K))
    graph.replay()
    assert_equal(y, other(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("plain", "head", "tied", "read", "placed", "lora_A", "skipped"):
            self.add_module(name, nn.Linear(16, 16))
        self.again, self.embedding = self.plain, nn.Embedding(16, 16)
        self.embedding.weight = self.tied.weight
        self.attention = nn.MultiheadAttention(16, 2)
        self.moe = nn.ModuleDict({"gate": nn.Linear(16, 2), "experts": nn.Sequential(nn.Linear(16, 16))})
        self.mlp = nn.ModuleDict({"gate": nn.Linear(16, 16)})
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))

    def get_output_embeddings(self):
        return self.head

    def project(self, x):
        return x @ self.read.weight.t()

    def forward(self, x):
        return self.project(x.to(self.placed.weight.device))


@pytest.mark.parametrize("convert", [to_fp8_inference, to_fp8_training])
@pytest.mark.parametrize("skip", [["skip*"], "skipped", lambda name, module: name == "skipped"])
def test_which_layers_are_converted(convert, skip, caplog):
    model = Model().eval()
    with caplog.at_level(logging.INFO, "fp8dispatch"):
        assert convert(model, skip=skip) is model
    assert converted(model) == {"plain", "placed", "moe.experts.0", "mlp.gate"}
    assert model.again is model.plain and not model.plain.training
    for line in ("converting plain", "leaving tied, since its weight is tied", "MultiheadAttention reads"):
        assert line in caplog.text


def test_training_keeps_the_parameters_and_hooks():
    model, calls = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), []
    parameters = dict(model.named_parameters())
    handle = model.linear1.register_forward_hook(lambda *_: calls.append(1))
    to_fp8_training(model)
    assert converted(model) == {"linear1", "linear2"} and list(model.state_dict()) == list(parameters)
    assert all(x is parameters[name] for name, x in model.named_parameters())
    for _ in range(2):
        model(torch.randn(2, 3, 16))
        handle.remove()
    assert calls == [1]


def test_a_trained_model_converts_for_inference_once_and_frees_its_weights():
    model = to_fp8_training(nn.Sequential(nn.Linear(16, 16)))
    weight = weakref.ref(model[0].weight)
    layer = to_fp8_inference(model)[0]
    assert weight() is None and type(layer) is Float8InferenceLinear
    assert to_fp8_training(to_fp8_inference(model))[0] is layer


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scaling": "row"}, ValueError, "unknown scaling"),
        ({"backend": "none"}, ValueError, "unknown backend"),
        ({"skip": 1}, TypeError, "glob patterns"),
        ({"skip": [1]}, TypeError, "glob patterns"),
        ({"input_scales": {"head": 1.0}}, ValueError, "not among the layers"),
        ({"input_scales": {"placed": 0.0}}, ValueError, "positive"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, error, message):
    model = Model()
    with pytest.raises(error, match=message):
        to_fp8_inference(model, **options)
    assert not converted(model)


@pytest.mark.parametrize(
    ("dtype", "scale", "options", "message"),
    [
        (BF16, (N, 1), {}, "weight is bfloat16"),
        (E4M3, (3, 2), {}, r"\[3, 2\], which is no grid"),
        (E4M3, (K,), {}, "no grid"),
        (E4M3, (N,), {"bias": torch.ones(K)}, "bias must be"),
        (E4M3, (N,), {"input_scale": 1.0, "amax_limit": 1.0}, "static"),
    ],
)
def test_bad_stored_weights_are_named(dtype, scale, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Float8InferenceLinear.from_quantized(torch.zeros(N, K, dtype=dtype), torch.ones(scale), **options)


@pytest.mark.parametrize("convert", [to_fp8_inference, to_fp8_training])
def test_parents_that_read_raw_weights_keep_their_values(convert):
    """Without gradients, torch's encoder layer hands its children's weights to one fused kernel."""
    model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device=DEVICE).eval()
    x = torch.randn(2, 5, 64, device=DEVICE)
    with torch.no_grad():
        expected, attended = model(x), model.self_attn(x, x, x)[0]
        convert(model)
        assert_equal(model.self_attn(x, x, x)[0], attended)
        assert (model(x) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_lora_merge_is_refused_and_changes_nothing(safe_merge):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(nn.Sequential(layer_of()), config), varied(4, K)
    expected = model(x)
    with pytest.raises(UnsupportedError, match="Merge adapters before"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_equal(model(x), expected)
