"""A linear layer that trains in FP8."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8dispatch.arguments import tensor_argument
from fp8dispatch.formats import WIDE
from fp8dispatch.layout import describe
from fp8dispatch.nn.config import LinearConfig, as_linear_config
from fp8dispatch.nn.gather import ShardedWeight, without_wrapper
from fp8dispatch.nn.gradients import autocast_dtype, linear
from fp8dispatch.private import under_fsdp

DEFAULT = LinearConfig()


class Float8Linear(nn.Linear):
    """`nn.Linear` with ordinary parameters, whose three GEMMs run in FP8 as `config` says.

    It keeps no values from one call to the next: every scale comes from the tensor at hand.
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
        self._hold(self.weight)

    @classmethod
    def from_float(cls, layer: nn.Linear, config: LinearConfig | str = DEFAULT) -> Self:
        """A layer around the same parameters."""
        new = cls(layer.in_features, layer.out_features, False, "meta", config=config)
        new._hold(layer.weight)
        new.bias = layer.bias
        return new

    def _hold(self, weight: Any) -> None:
        if self.config.fp8_all_gather != isinstance(weight, ShardedWeight):
            values = ShardedWeight(weight.detach()) if self.config.fp8_all_gather else weight.wide
            weight = nn.Parameter(values, weight.requires_grad)
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        weight, config = self.weight, self.config
        if input.dtype not in WIDE or weight.dtype not in WIDE:
            tensor_argument("input", describe(input), WIDE)
            tensor_argument("weight", describe(weight), WIDE)
        if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(f"input must be [..., {weight.shape[1]}], not {list(input.shape)}")
        dtype = autocast_dtype(input) or input.dtype
        save_weight = config.save_weight and not under_fsdp(self)
        if not hasattr(weight, "device_mesh"):
            return linear(input, weight, self.bias, config, dtype, save_weight)
        from fp8dispatch.nn.parallel import parallel_linear  # importing DTensor takes a second

        return parallel_linear(
            input, weight, self.bias, lambda x, w, b: linear(x, w, b, config, dtype, save_weight)
        )

    def extra_repr(self) -> str:
        gemms = {name: getattr(self.config, name) for name in ("forward", "grad_input", "grad_weight")}
        return ", ".join([super().extra_repr(), *(f"{name}={x and x.scaling}" for name, x in gemms.items())])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.config.fp8_all_gather and not keep_vars:
            destination[prefix + "weight"] = without_wrapper(destination[prefix + "weight"])
