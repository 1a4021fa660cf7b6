"""One projection of every expert of a layer, with its weights kept in FP8."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8dispatch.grouped.gemm import fp8_grouped_gemm
from fp8dispatch.groups import group_of_each
from fp8dispatch.nn.config import GemmConfig
from fp8dispatch.nn.inference import INPUT_GRANULARITY, keeping_dtype, misread_weight
from fp8dispatch.ops import wants_gradient
from fp8dispatch.quantization import Quantized, dequantize, quantize


class Float8GroupedLinear(nn.Module):
    """Multiplies each group of rows by its expert's ``(weight * weight_scale).T``.

    Args:
        weight: ``[G, N, K]`` in FP8.
        weight_scale: A grid for each expert, in fp32.
        input_scale: Static scales of ``[G, parts or more, 1]``, in place of dynamic ones.
        parts: Equal runs of N that have a grid and an input scale each, and so a GEMM each.
        amax_limit: Caps the maximum from which a dynamic scale of the input is formed.
        config: It defaults to blockwise where `weight_scale` has blocks along K, else to rowwise.
    """

    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        input_scale: Tensor | None = None,
        *,
        parts: int = 1,
        amax_limit: float | None = None,
        config: GemmConfig | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("input_scale", input_scale)
        self.parts, self.amax_limit = parts, amax_limit
        self.config = config or GemmConfig("blockwise" if weight_scale.shape[2] > 1 else "rowwise")

    def dequantized_weight(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The real weights, ``[G, N, K]``."""
        count, n, k = self.weight.shape
        data = self.weight.view(count * self.parts, n // self.parts, k)
        scales = self.weight_scale.view(count * self.parts, -1, self.weight_scale.shape[2])
        values = torch.empty_like(data, dtype=dtype)
        for index in range(len(data)):
            values[index] = dequantize(data[index], scales[index], dtype)
        return values.view(count, n, k)

    def forward(self, input: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = [self._product(input, offsets, bias, part) for part in range(self.parts)]
        return outputs[0] if self.parts == 1 else torch.cat(outputs, dim=1)

    def _product(self, input: Tensor, offsets: Tensor, bias: Tensor | None, part: int) -> Tensor:
        data, scale, bias = (self._part(x, part) for x in (self.weight, self.weight_scale, bias))
        multiply = functools.partial(
            fp8_grouped_gemm,
            b=Quantized(data.mT, scale.mT),
            offsets=offsets,
            bias=bias,
            out_dtype=input.dtype,
            fast_accum=self.config.fast_accum,
            backend=self.config.backend,
        )
        if self.input_scale is not None:
            expert = group_of_each(offsets, input.shape[0]).clamp(max=offsets.shape[0] - 1)
            output = multiply(quantize(input, "row", scale=self.input_scale[expert, part]))
        elif self.amax_limit is not None:
            output = multiply(
                quantize(input, INPUT_GRANULARITY[self.config.scaling], amax_limit=self.amax_limit)
            )
        else:
            return multiply(input, scaling=self.config.scaling)
        if wants_gradient(input):
            # `quantize` ended the graph. A product of zeros adds nothing, and has the input's gradient.
            output = output + multiply(input - input.detach(), bias=None, scaling=self.config.scaling)
        return output

    def _part(self, tensor: Any, part: int) -> Any:
        return tensor if tensor is None or self.parts == 1 else tensor.chunk(self.parts, dim=1)[part]

    def extra_repr(self) -> str:
        count, n, k = self.weight.shape
        static = ", static=True" * (self.input_scale is not None)
        return f"experts={count}, in_features={k}, out_features={n}, scaling={self.config.scaling}{static}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to()`, `.half()` and their kin move the data and the scales, but not convert them."""
        return super()._apply(lambda tensor: keeping_dtype(fn, tensor), recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if fault := misread_weight(state, prefix, self.weight.dtype):
            return rest[-1].append(fault)  # torch's list of errors
        super()._load_from_state_dict(state, prefix, *rest)
