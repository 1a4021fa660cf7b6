"""The number formats as the kernels name them."""

from pathlib import Path

import torch

from fp8dispatch.formats import E4M3, E5M2

ROOT = Path(__file__).parent  # of the kernel sources

# The values of `Format` in formats.cuh.
FORMAT_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, E4M3: 3, E5M2: 4}
FORMAT_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    E4M3: "e4m3",
    E5M2: "e5m2",
}
