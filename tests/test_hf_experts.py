"""transformers' expert layers through both converters."""

import copy
import io

import pytest
import torch

from fp8dispatch import GemmConfig, LinearConfig, UnsupportedError, to_fp8_inference, to_fp8_training
from tests.checkpoints import BF16, DEVICE, E4M3, FP32, MOE_MODELS, TOKENS, logits, tiny_model, typical_error

RECIPES = ["tensorwise", "rowwise", "blockwise"]
TOLERANCE = 0.09  # of two products in a row, each with both operands in e4m3


def experts_of(model):
    return model.model.layers[1].mlp.experts


def routed(tokens=24, dtype=FP32, seed=0):
    """Inputs in which expert 1 gets no token."""
    torch.manual_seed(seed)
    choices = torch.tensor([0, 2, 3])[torch.rand(tokens, 3).argsort()[:, :2]]
    return [x.to(DEVICE) for x in (torch.randn(tokens, 192, dtype=dtype), choices, torch.rand(tokens, 2))]


def error(got, wanted):
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


def pair(kind="qwen3_moe", dtype=FP32):
    plain = tiny_model(kind, dtype).to(DEVICE)
    plain.set_experts_implementation("eager")
    return plain, copy.deepcopy(plain)


@pytest.mark.parametrize(("kind", "scaling"), list(zip(MOE_MODELS, RECIPES, strict=True)))
def test_inference(kind, scaling):
    plain, model = pair(kind)
    to_fp8_inference(model, scaling)
    experts, inputs = experts_of(model), routed()
    assert {x.dtype for x in experts.parameters()} == {E4M3}
    assert torch.equal(model.model.layers[1].mlp.gate.weight, plain.model.layers[1].mlp.gate.weight)
    with torch.no_grad():
        assert 0.01 < error(experts(*inputs), experts_of(plain)(*inputs)) < TOLERANCE
        assert experts(*routed(0)).shape == (0, 192)
    assert typical_error(logits(model), logits(plain)) < 0.12
    assert model.generate(TOKENS.to(DEVICE), max_new_tokens=2).shape == (2, 14)
    torch.save(model, file := io.BytesIO())
    assert torch.equal(logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), logits(model))


def gradients(experts, dtype=FP32):
    x, choices, weights = routed(dtype=dtype)
    leaves = [
        x.requires_grad_(),
        weights.requires_grad_(),
        *(p for p in experts.parameters() if p.requires_grad),
    ]
    output = experts(x, choices, weights)
    return output, *torch.autograd.grad(output, leaves, torch.randn_like(output))


@pytest.mark.parametrize(("kind", "recipe"), list(zip(MOE_MODELS, RECIPES, strict=True)))
def test_training(kind, recipe):
    plain, model = pair(kind)
    parameters = dict(model.named_parameters())
    to_fp8_training(model, LinearConfig.from_recipe(recipe))
    assert all(x is parameters[name] for name, x in model.named_parameters())
    assert model.state_dict().keys() == plain.state_dict().keys()
    for got, wanted in zip(gradients(experts_of(model)), gradients(experts_of(plain)), strict=True):
        assert 0.01 < error(got, wanted) < 0.13  # e5m2 has one bit fewer


def test_each_gemm_of_training_follows_its_own_config():
    def errors(**gemms):
        plain, model = pair(dtype=BF16)
        to_fp8_training(
            model, LinearConfig(**{"forward": None, "grad_input": None, "grad_weight": None} | gemms)
        )
        output, of_x, _, _, of_down = (
            error(*both)
            for both in zip(*(gradients(experts_of(x), BF16) for x in (model, plain)), strict=True)
        )
        assert max(output, of_x, of_down) < TOLERANCE
        return [x > 0.02 for x in (output, of_x, of_down)]

    assert errors() == [False, False, False]
    assert errors(forward=GemmConfig("blockwise"))[0]
    assert errors(grad_input=GemmConfig("rowwise")) == [False, True, False]
    assert errors(grad_weight=GemmConfig("groupwise")) == [False, False, True]


@pytest.mark.parametrize("config", [LinearConfig(), LinearConfig(grad_input=GemmConfig("tensorwise"))])
def test_a_second_derivative_is_refused(config):
    experts, (x, choices, weights) = experts_of(to_fp8_training(pair()[1], config)), routed()
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(experts(x.requires_grad_(), choices, weights).sum(), x, create_graph=True)


@pytest.mark.parametrize("input_scales", [None, {"model.layers.1.mlp.experts": 0.02}])
def test_gradients_pass_through_frozen_experts(input_scales):
    plain, model = pair()
    experts = experts_of(to_fp8_inference(model, "blockwise", input_scales=input_scales))
    frozen = gradients(experts)
    for got, wanted in zip(frozen, gradients(experts_of(plain))[:3], strict=True):
        assert error(got, wanted) < 0.11
    with torch.no_grad():
        assert torch.equal(experts(*routed()), frozen[0])


def test_skipped_experts_keep_their_own_implementation():
    plain, model = pair()
    to_fp8_inference(model, skip=["model.layers.1"])
    assert model.model.layers[0].mlp.experts.down_proj.weight.dtype == E4M3
    assert torch.equal(experts_of(model)(*routed()), experts_of(plain)(*routed()))


def test_experts_with_biases_and_transposed_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.GptOssConfig(hidden_size=192, intermediate_size=64, num_local_experts=4)
    config._experts_implementation = "eager"
    plain = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config).to(DEVICE)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.05 if parameter.dim() == 3 else 0.5)
    for convert in (to_fp8_inference, to_fp8_training):
        experts = convert(copy.deepcopy(plain))
        for grad in (False, True):
            with torch.set_grad_enabled(grad):
                assert 0.005 < error(experts(*routed()), plain(*routed())) < TOLERANCE


def test_experts_compile_whole():
    """A value read on the host would break the graph."""
    experts = experts_of(to_fp8_inference(pair()[1], "blockwise"))
    with torch.no_grad():
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(*routed()), experts(*routed()))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", RECIPES)
def test_experts_replay_in_a_cuda_graph_with_other_routes(scaling):
    experts = experts_of(to_fp8_inference(pair(dtype=BF16)[1], scaling))
    inputs, others = (routed(dtype=BF16, seed=seed) for seed in (0, 1))
    with torch.no_grad():
        wanted, graph = experts(*others), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = experts(*inputs)
        for held, other in zip(inputs, others, strict=True):
            held.copy_(other)
        graph.replay()
    assert torch.equal(got, wanted)
