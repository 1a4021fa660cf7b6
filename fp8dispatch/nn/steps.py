"""The steps of a linear layer's forward and backward pass, with their options bound.

Compilers, dispatch modes and tensor subclasses get torch's operators. Other calls get the plans behind those
operators, all from one look-up: the tensors that a pass starts from settle the layouts of all that it makes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8dispatch.arguments import PAIRED_A, PAIRED_B
from fp8dispatch.both_layouts import Casts, operands_plan, quantize_both
from fp8dispatch.gemm import fp8_gemm
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import Signature, signature
from fp8dispatch.nn.config import GemmConfig, LinearConfig, casts, shares_weight
from fp8dispatch.nn.tokens import quantize_tokens, weight_gradient
from fp8dispatch.plan import PLANS_KEPT, cached_plan, needs_dispatcher
from fp8dispatch.private import intercepted
from fp8dispatch.quantization import Quantized
from fp8dispatch.settings import environment

Pair = Sequence[Tensor]  # FP8 data and its scales
# (activations or their gradient, the weight, its known scale) -> the plain and transposed pair of each
Quantizer = Callable[[Tensor, Tensor, Tensor | None], Sequence[Pair | None]]
# (a [M, K], b [N, K], bias) -> a @ b.T + bias
Product = Callable[[Pair, Pair, Tensor | None], Tensor]


class Forward(NamedTuple):
    quantize: Quantizer
    output: Product | None
    keeps_scale: bool  # with that of a whole weight at hand, backward need not search for the maximum again


class Backward(NamedTuple):
    quantize: Quantizer
    grad_input: Product | None
    grad_weight: Product | None


def forward_steps(
    planned: bool, config: LinearConfig, dtype: torch.dtype, wide_weight: bool, x_t: bool, weight_t: bool
) -> Forward:
    """`x_t` and `weight_t` ask for the transposed operands of backward too."""
    of_x, of_weight = casts(config.forward)
    quantize = _quantizer(
        planned,
        (of_x, casts(config.grad_weight)[1] if x_t else None),
        (of_weight, casts(config.grad_input)[1] if weight_t else None) if wide_weight else (None, None),
    )
    whole = of_weight is not None and of_weight.block == (WHOLE, WHOLE)
    return Forward(quantize, _product(planned, config.forward, dtype), whole and shares_weight(config))


def backward_steps(
    planned: bool,
    config: LinearConfig,
    x_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    wide_weight: bool,
    flat_x: bool,
    shape: tuple[int, int, int],
) -> Backward:
    """A gradient that is not wanted has no dtype. `shape` is the (M, N, K) of forward.

    `flat_x` says that compiled code saved the input. After a graph break its backward pass can be eager.
    """
    to_input = None if x_dtype is None else config.grad_input
    to_weight = None if weight_dtype is None else config.grad_weight
    of_grad, of_weight = casts(to_input)
    quantize = _quantizer(planned, (of_grad, casts(to_weight)[0]), (None, of_weight if wide_weight else None))
    if (planned and not flat_x) or to_weight is None or weight_dtype is None:
        grad_weight = _product(planned, to_weight, weight_dtype)
    else:
        grad_weight = lambda a, b, _: weight_gradient(a, b, shape, to_weight, weight_dtype)  # noqa: E731
    return Backward(quantize, _product(planned, to_input, x_dtype), grad_weight)


def steps_for(make: Callable[..., Any], tensors: tuple[Tensor | None, ...], *options: Any) -> Any:
    """What `forward_steps` or `backward_steps` makes for a pass that starts from these tensors."""
    if is_compiling() or intercepted():
        return make(False, *options)
    return cached_steps(make, tuple(map(signature, tensors)), options, environment())


@functools.lru_cache(maxsize=PLANS_KEPT)
def cached_steps(
    make: Callable[..., Any], signatures: tuple[Signature, ...], options: tuple[Any, ...], environment: object
) -> Any:
    return make(not needs_dispatcher(signatures), *options)


def _quantizer(planned: bool, of_tokens: Casts, of_weight: Casts) -> Quantizer:
    if not planned:
        return lambda x, weight, scale: (
            *quantize_tokens(x, *of_tokens),
            *quantize_both(weight, *of_weight, scale=scale),
        )
    plan = None

    def quantize(x: Tensor, weight: Tensor, scale: Tensor | None) -> Sequence[Pair | None]:
        nonlocal plan
        if plan is None:
            plan = operands_plan(signature(x), of_tokens, signature(weight), signature(scale), of_weight)
        return plan(x, weight, scale)

    return quantize


def _product(planned: bool, gemm: GemmConfig | None, dtype: torch.dtype | None) -> Product | None:
    if gemm is None:
        return None
    fast_accum, backend = gemm.fast_accum, gemm.backend
    if not planned:
        return lambda a, b, bias: fp8_gemm(
            Quantized(a[0], a[1]),
            Quantized(b[0], b[1]).t(),
            bias=bias,
            out_dtype=dtype,
            fast_accum=fast_accum,
            backend=backend,
        )
    plan: Any = None

    def multiply(a: Pair, b: Pair, bias: Tensor | None) -> Tensor:
        nonlocal plan
        if plan is None:
            signatures = tuple(map(signature, (a[0], b[0].t(), a[1], b[1].t(), bias, None, None)))
            options = dtype, False, None, fast_accum, backend, PAIRED_A | PAIRED_B
            plan = cached_plan(signatures, options, False, environment())
        return plan(a[0], b[0], a[1], b[1], bias, None, None)  # which reads `b` by its address

    return multiply
