"""One contender's model, and the work of each row."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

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

# Under a name that has no mask function, attention is causal without a mask in memory, also when compiled.
AttentionInterface.register("causal", sdpa_attention_forward)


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


def build(contender: str, layers: int, device: str = "cuda") -> Any:
    """With fewer layers the vocabulary shrinks alike, so that the bf16 head keeps its share of the time."""
    sizes: dict[str, Any] = SHAPES | {
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY * layers // LAYERS,
    }
    torch.manual_seed(0)
    with torch.device(device):
        config = LlamaConfig(**sizes, max_position_embeddings=8192, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    if contender == "torchao":
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        quantize_(model.model.layers, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    elif contender != "bf16":
        to_fp8_inference(model, contender)
    return model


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


def decode(model: Any, compiled: bool) -> Workload:
    """Greedy steps at batch 1 over a static cache, each one replay of a CUDA graph."""
    cache, token = StaticCache(model.config, max_cache_len=CACHE), _tokens(model, 1)
    position, slots = torch.zeros_like(token), torch.arange(CACHE, device=model.device)

    def step() -> None:
        mask = (slots <= position)[None, None]
        logits = model(token, attention_mask=mask, position_ids=position, past_key_values=cache).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    step()  # allocates the cache
    replay = captured(torch.compile(step, fullgraph=True) if compiled else step)

    def run() -> Tensor:
        for layer in cache.layers:
            layer.cumulative_length.zero_()  # type: ignore[union-attr]
        position.zero_()
        for _ in range(DECODED):
            replay()
        return token

    return Workload(DECODED, run)


def prefill(model: Any) -> Workload:
    model.set_attn_implementation("causal")
    prompt = _tokens(model, PREFILL)
    forward = torch.compile(lambda: model(prompt, use_cache=False, logits_to_keep=1).logits, fullgraph=True)
    return Workload(2 * PREFILL, lambda: (forward(), forward()))


def captured(work: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def _tokens(model: Any, count: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, count), device=model.device)


ROWS: dict[str, Callable[[Any], Workload]] = {
    "generate": generate,
    "graph decode": lambda model: decode(model, compiled=False),
    "compiled decode": lambda model: decode(model, compiled=True),
    "compiled prefill": prefill,
}
