"""transformers' expert layers on the grouped GEMM, through its experts interface."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fp8dispatch.formats import E4M3
from fp8dispatch.grouped.quantization import quantize_groups
from fp8dispatch.hf.grouped_linear import Float8GroupedLinear
from fp8dispatch.hf.training import GroupedProduct
from fp8dispatch.nn.config import GemmConfig, LinearConfig
from fp8dispatch.nn.gradients import autocast_dtype

IMPLEMENTATION = "fp8dispatch"


class Projector:
    """Applies one of a layer's projections. `config` is for those whose weights are not FP8."""

    def __init__(self, config: LinearConfig) -> None:
        self.product = GroupedProduct(config)

    def __call__(self, experts: Any, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        if isinstance(weight, nn.Module):
            return weight(rows, offsets, bias)
        return self.product(rows, weight if experts.is_transposed else weight.mT, offsets, bias)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sort the tokens' choices by expert, multiply, and sum each token's results. The host reads nothing."""
    tokens, choices = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    # A choice of an expert that another rank holds sorts last, past the offsets, and gives zeros.
    every = torch.arange(experts.num_experts, dtype=chosen.dtype, device=chosen.device)
    offsets = torch.searchsorted(chosen, every, right=True, out_int32=True)
    rows = hidden_states[order // choices].to(autocast_dtype(hidden_states) or hidden_states.dtype)

    first, last = projections(experts)
    rows = experts.fp8_projector(experts, first, rows, offsets)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = experts.fp8_projector(experts, last, rows, offsets)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, chosen.clamp(max=experts.num_experts - 1))

    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, choices, rows.shape[1])
    return (by_token * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, forward)


def projections(experts: Any) -> tuple[str, str]:
    """The names of the layer's weights, in the order of their use."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def install(experts: Any, name: str, layer: Float8GroupedLinear) -> None:
    """Put an FP8 layer in the place of one of the weights."""
    delattr(experts, name)
    experts.add_module(name, layer)
    experts._is_hf_initialized = True  # or transformers would draw random values for it
    _adopt(experts, Projector(LinearConfig()))


def for_inference(experts: Any, config: GemmConfig, input_scale: Tensor | None) -> nn.Module:
    """Quantize the layer's weights. A static scale is that of its input, and so of the first projection."""
    for name in projections(experts):
        weight = getattr(experts, name)
        b = quantize_groups(weight if experts.is_transposed else weight.mT, config.scaling, dtype=E4M3)
        static = None if input_scale is None else input_scale.to(weight.device).repeat(len(weight), 1, 1)
        data, scale = (x.mT.contiguous() for x in b)
        install(experts, name, Float8GroupedLinear(data, scale, static, config=config))
        input_scale = None
    return experts


def for_training(experts: Any, config: LinearConfig) -> nn.Module:
    """Keep the parameters, and quantize them at each call."""
    _adopt(experts, Projector(config))
    return experts


def _adopt(experts: Any, projector: Projector) -> None:
    # The model's config names one implementation for all layers, and `generate` changes it.
    experts.config = copy.deepcopy(experts.config)
    experts.config._experts_implementation = IMPLEMENTATION
    experts.fp8_projector = projector
