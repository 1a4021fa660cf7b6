"""A linear layer that trains in FP8."""

from typing import Self

import torch
from torch import Tensor, nn

from fp8dispatch.arguments import tensor_argument
from fp8dispatch.formats import WIDE
from fp8dispatch.layout import describe
from fp8dispatch.nn.config import LinearConfig, as_linear_config
from fp8dispatch.nn.gradients import autocast_dtype, linear

DEFAULT = LinearConfig()


class Float8Linear(nn.Linear):
    """`nn.Linear` with ordinary parameters, whose three GEMMs run in FP8 as `config` says.

    Nothing is kept from one call to the next: every scale comes from the tensor at hand.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        config: LinearConfig | str = DEFAULT,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.config = as_linear_config(config)

    @classmethod
    def from_float(cls, layer: nn.Linear, config: LinearConfig | str = DEFAULT) -> Self:
        """A layer around the same parameters."""
        new = cls(layer.in_features, layer.out_features, False, "meta", config=config)
        new.weight, new.bias = layer.weight, layer.bias
        return new

    def forward(self, input: Tensor) -> Tensor:
        weight, config = self.weight, self.config
        if input.dtype not in WIDE or weight.dtype not in WIDE:
            tensor_argument("input", describe(input), WIDE)
            tensor_argument("weight", describe(weight), WIDE)
        if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(f"input must be [..., {weight.shape[1]}], not {list(input.shape)}")
        dtype = autocast_dtype(input) or input.dtype
        return linear(input, weight, self.bias, config, dtype, config.save_weight)

    def extra_repr(self) -> str:
        gemms = {name: getattr(self.config, name) for name in ("forward", "grad_input", "grad_weight")}
        return ", ".join([super().extra_repr(), *(f"{name}={x and x.scaling}" for name, x in gemms.items())])
