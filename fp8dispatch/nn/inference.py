"""A linear layer whose weight is kept in FP8."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8dispatch.activations import quantizing_gemm
from fp8dispatch.arguments import PAIRED_A, PAIRED_B, check_arguments, is_single, scale_shape, tensor_argument
from fp8dispatch.formats import E4M3, OCP, names
from fp8dispatch.grid import SCALINGS, WHOLE, counts_that_fit, grid_shape, read_axis
from fp8dispatch.layout import PLAIN_TENSORS, describe
from fp8dispatch.nn.config import GemmConfig
from fp8dispatch.nn.gradients import autocast_dtype, frozen_gemm
from fp8dispatch.nn.stored import StoredWeight
from fp8dispatch.ops import wants_gradient
from fp8dispatch.quantization import Quantized, dequantize, granularity_of, quantize

SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
INPUT_GRANULARITY = {name: granularity_of(block) for name, (block, _) in SCALINGS.items()}


class Float8InferenceLinear(nn.Linear):
    """``x @ (weight * weight_scale).T + bias``, with `x` quantized on the way in.

    The weight is frozen, but gradients flow to `x` and the bias. The constructor makes a layer of zeros
    for `load_state_dict` to fill; `from_quantized` and `to_fp8_inference` make one from weights.

    Args:
        dtype: That of the bias. The output has the input's dtype, or autocast's.
        scaling: "tensorwise", "rowwise", "blockwise" or "groupwise".
        static: Quantize the input with the one stored `input_scale`.
        amax_limit: Caps the maximum from which a dynamic scale of the input is formed.
        fast_accum, backend: As in `fp8_gemm`.
    """

    weight_scale: Tensor
    input_scale: Tensor | None
    compute_dtype: torch.dtype  # PEFT gives adapters this dtype; without it, the FP8 weight's

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: str = "rowwise",
        static: bool = False,
        amax_limit: float | None = None,
        fast_accum: bool = False,
        backend: str | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.compute_dtype = dtype or torch.get_default_dtype()
        self.config = GemmConfig(scaling, fast_accum=fast_accum, backend=backend)
        if amax_limit is not None:
            sample = torch.empty(0, device="cpu")
            quantize(sample, "tensor", scale=1.0 if static else None, amax_limit=amax_limit)  # checks it
        self.amax_limit = None if amax_limit in (None, torch.inf) else float(amax_limit)
        shape = out_features, in_features
        frozen = functools.partial(nn.Parameter, requires_grad=False)
        ones = functools.partial(torch.ones, dtype=torch.float32, device=device)
        self._parameters["weight"] = frozen(torch.zeros(shape, dtype=E4M3, device=device))
        self.register_parameter(
            "bias", frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        )
        self.register_buffer("weight_scale", ones(grid_shape(shape, SCALINGS[scaling][1])))
        self.register_buffer("input_scale", ones(()) if static else None)

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor,
        scale: Tensor | float,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | float | None = None,
        amax_limit: float | None = None,
        scaling: str | None = None,
        fast_accum: bool = False,
        backend: str | None = None,
    ) -> Self:
        """A layer around FP8 weights, which are neither copied nor requantized.

        Args:
            weight: ``[N, K]`` in e4m3fn or e5m2.
            scale: Multiplies it: one value, ``[N]``, ``[N, 1]`` or a grid of blocks over ``[N, K]``.
            bias: ``[N]``.
            input_scale: One static scale for the input, in place of dynamic ones.
            scaling: How the input is quantized. It defaults to "blockwise" (1x128) where `scale`
                has blocks along K, else to "rowwise".
        """
        tensor_argument("weight", describe(weight), OCP)
        if weight.dim() != 2:
            raise ValueError(f"weight must be [N, K], not {list(weight.shape)}")
        n, k = weight.shape
        weight = weight.as_subclass(Tensor).detach().contiguous()
        scale = _fp32_scale("scale", scale, weight.device)
        if scale.dim() > 2 and not is_single(scale.shape):
            raise ValueError(f"scale must be a grid of at most two axes, not {list(scale.shape)}")
        scale = scale if scale.dim() == 2 else scale.reshape(-1, 1)
        if read_axis(scale.shape[0], n) is None or read_axis(scale.shape[1], k) in (None, 1):
            raise ValueError(
                f"scale is {list(scale.shape)}, which is no grid over a weight of {[n, k]}. Along N it may "
                f"have {counts_that_fit(n, True)}, and along K {counts_that_fit(k, False)}"
            )
        call = weight.new_empty(0, k, dtype=torch.float32), weight.t(), None, scale.t(), bias, None, None
        checked = check_arguments(call, (None, False, scaling, False, None, PAIRED_B))
        scaling = scaling or ("rowwise" if checked.block_b[1] == WHOLE else "blockwise")

        options: dict[str, Any] = {"amax_limit": amax_limit, "fast_accum": fast_accum, "backend": backend}
        layer = cls(k, n, False, "meta", scaling=scaling, static=input_scale is not None, **options)
        layer._parameters["weight"] = nn.Parameter(weight, requires_grad=False)
        layer.weight_scale = scale
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)
        if input_scale is not None:
            layer.input_scale = static_scale("input_scale", input_scale, weight.device)
        return layer

    @classmethod
    def from_float(cls, linear: nn.Linear, scaling: str = "rowwise", **options: Any) -> Self:
        """Quantize a layer's weight to e4m3fn. The options are those of `from_quantized`."""
        block = SCALINGS[GemmConfig(scaling).scaling][1]
        data, scale = quantize(linear.weight, granularity_of(block), dtype=E4M3)
        bias = None if linear.bias is None else linear.bias.detach()
        layer = cls.from_quantized(data, scale, bias, scaling=scaling, **options)
        layer.compute_dtype = linear.weight.dtype
        return layer

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The FP8 data, which refuses to be read or written as if it were the real weight."""
        data: Any = self._parameters["weight"]
        # A meta tensor has no values to guard, and transformers tells offloaded weights apart by identity.
        return data.as_subclass(StoredWeight) if type(data) in PLAIN_TENSORS and not data.is_meta else data

    def quantized_weight(self) -> Quantized:
        """The ``[N, K]`` data and its scales."""
        data: Any = self._parameters["weight"]
        return Quantized(data.as_subclass(Tensor) if type(data) is StoredWeight else data, self.weight_scale)

    def dequantized_weight(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The real weight."""
        return dequantize(*self.quantized_weight(), dtype)

    def forward(self, input: Tensor) -> Tensor:
        # Each attribute that `nn.Module.__getattr__` finds would cost a microsecond.
        parameters: dict[str, Any] = self._parameters
        buffers: dict[str, Any] = self._buffers
        weight, bias = parameters["weight"], parameters["bias"]
        scale, static = buffers["weight_scale"], buffers["input_scale"]
        if type(weight) is StoredWeight:  # a loader has made `self.weight` the parameter
            weight = weight.as_subclass(Tensor)
        if weight.dtype not in OCP:
            raise TypeError(
                f"the FP8 weight was replaced by one of {names(weight.dtype)}. "
                "Under FSDP2, leave param_dtype unset or list it in ignored_params"
            )
        config, dtype = self.config, autocast_dtype(input)
        parts = INPUT_GRANULARITY[config.scaling] if static is None else "tensor"
        fast_accum, backend, limit = config.fast_accum, config.backend, self.amax_limit
        if not wants_gradient(input):
            return quantizing_gemm(
                input, weight, scale, bias, parts, static, limit, dtype, fast_accum, backend
            )
        a = quantize(input, parts, scale=static, amax_limit=limit)
        options = dtype or input.dtype, False, None, fast_accum, backend, PAIRED_A | PAIRED_B
        return frozen_gemm(input, None, (a.data, weight.t(), a.scale, scale.t(), bias), options)

    def reset_parameters(self) -> None:
        """A frozen layer has no random start."""

    def extra_repr(self) -> str:
        static = ", static=True" * (self.input_scale is not None)
        return f"{super().extra_repr()}, scaling={self.config.scaling}{static}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to()`, `.half()` and their kin move the data and the scales, but not convert them."""
        exact = self._parameters["weight"], self.weight_scale, self.input_scale

        def convert(tensor: Tensor) -> Tensor:
            return keeping_dtype(fn, tensor) if any(tensor is x for x in exact) else fn(tensor)

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = state.get(prefix + "weight")
        if fault := misread_weight(state, prefix, self.quantized_weight().data.dtype):
            return rest[-1].append(fault)  # torch's list of errors
        if isinstance(weight, StoredWeight):
            state[prefix + "weight"] = weight.as_subclass(Tensor)
        for name, own in self._buffers.items():
            given = state.get(prefix + name)
            if own is not None and isinstance(given, Tensor):
                flat = (given.dim() < 2 or own.numel() == 1) and given.numel() == own.numel()
                state[prefix + name] = (given.reshape(own.shape) if flat else given).float()
        super()._load_from_state_dict(state, prefix, *rest)


def misread_weight(state: dict[str, Any], prefix: str, dtype: torch.dtype) -> str | None:
    """Why a state dict is refused: `copy_` would cast its weight in silence, or it has no scales."""
    weight = state.get(prefix + "weight")
    if isinstance(weight, Tensor) and weight.dtype != dtype:
        return (
            f"{prefix}weight is {names(weight.dtype)}, but the layer holds {names(dtype)}. "
            "Load unquantized weights before to_fp8_inference"
        )
    if weight is not None and prefix + "weight_scale" not in state:
        return f"{prefix}weight comes without {prefix}weight_scale"
    return None


def keeping_dtype(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply one of `nn.Module`'s conversions for its effect on the device alone."""
    bits = tensor.view(SAME_SIZE_INTEGERS[tensor.dtype.itemsize])
    moved = fn(bits)
    return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)


def static_scale(name: str, value: Tensor | float, device: torch.device | str) -> Tensor:
    """One positive fp32 value on the device."""
    scale = _fp32_scale(name, value, device)
    if scale.numel() != 1:
        raise ValueError(f"{name} must be one value, not {list(scale.shape)}")
    if not scale.is_meta and not torch.finfo(torch.float32).smallest_normal <= scale.item() < torch.inf:
        raise ValueError(f"{name} must be positive and finite, not {scale.item()}")
    return scale.reshape(()).clone()


def _fp32_scale(name: str, value: Tensor | float, device: torch.device | str) -> Tensor:
    scale_shape(name, describe(value))
    return torch.as_tensor(value, dtype=torch.float32, device=device).detach().contiguous()
