"""How each of a linear layer's three GEMMs is computed."""

from dataclasses import dataclass, field

import torch

from fp8dispatch import registry
from fp8dispatch.both_layouts import Cast
from fp8dispatch.formats import E5M2, FP8, check_dtype
from fp8dispatch.grid import SCALINGS, check_scaling
from fp8dispatch.settings import forced_backend

RECIPES = ("tensorwise", "rowwise", "blockwise")


@dataclass(frozen=True)
class GemmConfig:
    """One GEMM ``a @ b``.

    Attributes:
        scaling: "tensorwise", "rowwise", "blockwise" or "groupwise".
        a_dtype: The FP8 format of `a`, or None for the device's own e4m3.
        b_dtype: Likewise.
        fast_accum: Permit the tensor cores' short accumulator.
        backend: As in `fp8_gemm`.
    """

    scaling: str = "rowwise"
    a_dtype: torch.dtype | None = None
    b_dtype: torch.dtype | None = None
    fast_accum: bool = False
    backend: str | None = None

    def __post_init__(self) -> None:
        check_scaling(self.scaling)
        check_dtype("a_dtype", self.a_dtype, FP8, optional=True)
        check_dtype("b_dtype", self.b_dtype, FP8, optional=True)
        if not isinstance(self.fast_accum, bool):
            raise TypeError(f"fast_accum must be True or False, not {self.fast_accum!r}")
        if not isinstance(self.backend, str | None):
            raise TypeError(f"backend must be a name or None, not {self.backend!r}")
        if self.backend and not torch.compiler.is_compiling():
            registry.check_name(forced_backend(self.backend))


@dataclass(frozen=True)
class LinearConfig:
    """The three GEMMs of ``y = x @ w.T``. None keeps one in high precision.

    Attributes:
        forward: ``x @ w.T``.
        grad_input: ``grad_y @ w``.
        grad_weight: ``grad_y.T @ x``.
        fp8_all_gather: Under FSDP2, send the weight between ranks in FP8.
        save_weight: Keep the transposed FP8 weight from forward to backward. That spares one pass over
            the weight, and costs a byte for each of its elements. A sharded weight is never kept.
    """

    forward: GemmConfig | None = field(default_factory=GemmConfig)
    grad_input: GemmConfig | None = field(default_factory=GemmConfig)
    grad_weight: GemmConfig | None = field(default_factory=GemmConfig)
    fp8_all_gather: bool = False
    save_weight: bool = False

    def __post_init__(self) -> None:
        for name in ("forward", "grad_input", "grad_weight"):
            if not isinstance(getattr(self, name), GemmConfig | None):
                raise TypeError(f"{name} must be a GemmConfig or None, not {getattr(self, name)!r}")
        if self.fp8_all_gather and not shares_weight(self):
            raise ValueError(
                "fp8_all_gather needs one FP8 weight that serves both forward and grad_input: "
                "make both tensorwise or both blockwise, with one b_dtype"
            )

    @staticmethod
    def from_recipe(name: str) -> "LinearConfig":
        """The recipe "tensorwise" (gradients in e5m2), "rowwise", or DeepSeek-V3's "blockwise"."""
        if not isinstance(name, str) or name not in RECIPES:
            raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
        return config_of_call(name, False, None)


def as_linear_config(config: LinearConfig | str) -> LinearConfig:
    if not isinstance(config, LinearConfig | str):
        raise TypeError(f"config must be a LinearConfig or the name of a recipe, not {config!r}")
    return LinearConfig.from_recipe(config) if isinstance(config, str) else config


def casts(gemm: GemmConfig | None) -> tuple[Cast, Cast] | tuple[None, None]:
    """The casts of a GEMM's `a` as [M, K], and of its `b` as [N, K]."""
    if gemm is None:
        return None, None
    block_a, block_b = SCALINGS[gemm.scaling]
    return Cast(block_a, gemm.a_dtype), Cast(block_b, gemm.b_dtype)


def shares_weight(config: LinearConfig) -> bool:
    """Whether the FP8 weight of `grad_input` is the transpose of that of `forward`, scales included."""
    cast = casts(config.forward)[1]
    return cast is not None and cast == casts(config.grad_input)[1] and cast.block[0] == cast.block[1]


def config_of_call(scaling: str, fast_accum: bool, backend: str | None) -> LinearConfig:
    """The GEMMs of a differentiable call: the recipe that `scaling` names, with `fast_accum` in forward."""
    gradient = E5M2 if scaling == "tensorwise" else None
    return LinearConfig(
        GemmConfig(scaling, fast_accum=fast_accum, backend=backend),
        GemmConfig(scaling, gradient, backend=backend),
        GemmConfig("groupwise" if scaling == "blockwise" else scaling, gradient, backend=backend),
    )
