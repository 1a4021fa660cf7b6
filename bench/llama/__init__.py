"""Llama-3-8B with random weights: `python -m bench.llama`."""

LAYERS = 32
CONTENDERS = ("bf16", "rowwise", "rowwise-fast", "blockwise", "tensorwise", "torchao", "torchao-untuned")
# The rows of a suite share one model, in one process for each contender.
SUITES = {
    "eager": ("generate", "graph decode"),
    "decode": ("compiled decode",),
    "prefill": ("compiled prefill",),
}
