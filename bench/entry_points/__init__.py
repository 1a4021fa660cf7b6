"""Every public entry point beside its bf16 or plain torch counterpart: `python -m bench.entry_points`."""

from typing import NamedTuple


class Size(NamedTuple):
    m: int
    n: int
    k: int
    scaling: str


# The odd N and K suit bf16 kernels, which need multiples of 8, and not FP8 ones, which need multiples of 16.
SIZES = {
    "small": Size(3, 768, 1280, "rowwise"),
    "large": Size(6144, 7680, 5120, "tensorwise"),
    "odd": Size(777, 2936, 1096, "blockwise"),
}
# Each family has one process for each size, and about as much to compile as the others.
FAMILIES = (
    ("Float8Linear, with backward",),
    ("fp8_gemm from FP8", "fp8_gemm from bf16"),
    ("Float8InferenceLinear", "dequantize"),
    ("fp8_grouped_gemm",),
    ("quantize", "quantize_groups"),
)
MODES = {"eager": "graph", "compiled": "compiled graph"}  # each with its name inside a CUDA graph
