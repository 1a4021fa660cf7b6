"""Scaled FP8 matrix multiplication on the fastest backend that is right for the device."""

from fp8dispatch import hf
from fp8dispatch.errors import MismatchError, UnsupportedError
from fp8dispatch.explanation import Explanation, explain
from fp8dispatch.gemm import fp8_gemm
from fp8dispatch.grouped.gemm import fp8_grouped_gemm
from fp8dispatch.grouped.quantization import quantize_groups
from fp8dispatch.nn.config import GemmConfig, LinearConfig
from fp8dispatch.nn.convert import to_fp8_inference, to_fp8_training
from fp8dispatch.nn.inference import Float8InferenceLinear
from fp8dispatch.nn.training import Float8Linear
from fp8dispatch.quantization import Quantized, dequantize, quantize
from fp8dispatch.warming import warmup

__all__ = [
    "Explanation",
    "Float8InferenceLinear",
    "Float8Linear",
    "GemmConfig",
    "LinearConfig",
    "MismatchError",
    "Quantized",
    "UnsupportedError",
    "dequantize",
    "explain",
    "fp8_gemm",
    "fp8_grouped_gemm",
    "hf",
    "quantize",
    "quantize_groups",
    "to_fp8_inference",
    "to_fp8_training",
    "warmup",
]
