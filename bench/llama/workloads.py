"""One contender's model, and the work of each row."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig, StaticLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from bench.llama import LAYERS
from fp8dispatch import to_fp8_inference

SHAPES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
VOCABULARY = 128256
PROMPT, GENERATED, DECODED, CACHE, PREFILL = 8, 12, 32, 256, 4096  # in tokens


class Workload(NamedTuple):
    tokens: int
    run: Callable[[], object]

    @torch.no_grad()
    def tokens_a_second(self) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.run()
        torch.cuda.synchronize()
        return self.tokens / (time.perf_counter() - start)


def build(contender: str, layers: int, device: torch.device) -> Any:
    """With fewer layers the vocabulary shrinks alike, so that the bf16 head keeps its share of the time."""
    sizes: dict[str, Any] = SHAPES | {"num_hidden_layers": 0, "vocab_size": VOCABULARY * layers // LAYERS}
    torch.manual_seed(0)
    with device:
        config = LlamaConfig(**sizes, max_position_embeddings=8192, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.num_hidden_layers = layers
    for index in range(layers):  # one by one, so that an FP8 model is never whole in bf16
        with device:
            layer = LlamaDecoderLayer(model.config, index).bfloat16()
        _convert(layer, contender)
        model.model.layers.append(layer)
    return model.eval().requires_grad_(False)


def _convert(layer: nn.Module, contender: str) -> None:
    name, _, variant = contender.partition("-")
    if name == "torchao":
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        tuned = variant != "untuned"
        quantize_(
            layer, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=tuned)
        )
    elif name != "bf16":
        to_fp8_inference(layer, name, fast_accum=variant == "fast")


def weight_bytes(model: Any) -> int:
    """Of the decoder's linear layers, with their scales."""

    def size(tensor: Any) -> int:
        if hasattr(tensor, "__tensor_flatten__"):
            return sum(size(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        return tensor.nbytes

    linears = (x for x in model.model.layers.modules() if isinstance(x, nn.Linear))
    return sum(size(tensor) for x in linears for tensor in x.state_dict().values())


def generate(model: Any) -> Workload:
    prompt = _tokens(model, PROMPT)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": GENERATED, "do_sample": False}
    return Workload(GENERATED, lambda: model.generate(prompt, **options))


def _layer(layer: nn.Module, hidden: Tensor, rotation: Any, mask: Tensor | None, cache: Any) -> Tensor:
    return layer(hidden, attention_mask=mask, position_embeddings=rotation, past_key_values=cache)


def last_logits(
    model: Any, tokens: Tensor, positions: Tensor, mask: Tensor | None, caches: Sequence[Any], compiled: bool
) -> Tensor:
    """The model's forward pass, such that one compiled graph serves every layer.

    Each layer gets its own part of the cache, since the graph would otherwise depend on the layer's index.
    """
    run = torch.compile(_layer, fullgraph=True, dynamic=False) if compiled else _layer
    hidden = model.model.embed_tokens(tokens)
    rotation = model.model.rotary_emb(hidden, positions)
    for layer, cache in zip(model.model.layers, caches, strict=True):
        hidden = run(layer, hidden, rotation, mask, cache)
    return model.lm_head(model.model.norm(hidden[:, -1:]))


def decode(model: Any, compiled: bool) -> Workload:
    """Greedy steps at batch 1 over a static cache, each one replay of a CUDA graph."""
    caches, token = [StaticLayer(CACHE) for _ in model.model.layers], _tokens(model, 1)
    position, slots = torch.zeros_like(token), torch.arange(CACHE, device=model.device)
    config = model.config
    no_keys = token.new_empty(1, config.num_key_value_heads, 0, config.head_dim, dtype=model.dtype)
    for cache in caches:
        cache.lazy_initialization(no_keys, no_keys)

    def step() -> None:
        mask = (slots <= position)[None, None]
        token.copy_(last_logits(model, token, position, mask, caches, compiled).argmax(-1))
        position.add_(1)

    replay = captured(step)

    def run() -> Tensor:
        for cache in caches:
            cache.cumulative_length.zero_()
        position.zero_()
        for _ in range(DECODED):
            replay()
        return token

    return Workload(DECODED, run)


def prefill(model: Any) -> Workload:
    """Without a mask, attention is causal."""
    prompt, positions = _tokens(model, PREFILL), torch.arange(PREFILL, device=model.device)[None]
    caches = [None] * len(model.model.layers)
    replay = captured(lambda: last_logits(model, prompt, positions, None, caches, compiled=True))
    return Workload(2 * PREFILL, lambda: (replay(), replay()))


def captured(work: Callable[[], object]) -> Callable[[], object]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()

    def replay(keeps_its_tensors: object = work) -> None:
        graph.replay()

    return replay


def _tokens(model: Any, count: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, count), device=model.device)


ROWS: dict[str, Callable[[Any], Workload]] = {
    "generate": generate,
    "graph decode": lambda model: decode(model, compiled=False),
    "compiled decode": lambda model: decode(model, compiled=True),
    "compiled prefill": prefill,
}
