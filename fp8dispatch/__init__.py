"""Scaled FP8 matrix multiplication on the fastest backend that is right for the device."""

from fp8dispatch.errors import MismatchError, UnsupportedError
from fp8dispatch.explanation import Explanation, explain
from fp8dispatch.gemm import fp8_gemm
from fp8dispatch.grouped.gemm import fp8_grouped_gemm
from fp8dispatch.grouped.quantization import quantize_groups
from fp8dispatch.quantization import Quantized, dequantize, quantize

__all__ = [
    "Explanation",
    "MismatchError",
    "Quantized",
    "UnsupportedError",
    "dequantize",
    "explain",
    "fp8_gemm",
    "fp8_grouped_gemm",
    "quantize",
    "quantize_groups",
]
