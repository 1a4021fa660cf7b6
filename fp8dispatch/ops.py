"""`fp8_gemm` as torch operators, for compilers, tracers, dispatch modes and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from fp8dispatch import registry
from fp8dispatch.arguments import Call, check_arguments
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.layout import PLAIN_TENSORS, Signature, signature
from fp8dispatch.plan import Plan, cached_plan
from fp8dispatch.private import in_forward_mode
from fp8dispatch.recognition import find_plan
from fp8dispatch.settings import forced_backend

LIBRARY = torch.library.Library("fp8dispatch", "FRAGMENT")
INPUTS = "Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias"
OPTIONS = "ScalarType? out_dtype, bool accumulate, str? scaling, bool fast_accum, str? backend, int paired"


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Register an operator for every device."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8dispatch::{name}", fake, lib=LIBRARY)


def storage_signature(value: object) -> Signature:
    """Inside an operator a subclass has had its say, and is plain storage."""
    if isinstance(value, torch.Tensor) and type(value) not in PLAIN_TENSORS:
        value = value.as_subclass(torch.Tensor)
    return signature(value)


def run_plan(plan: Plan | None, tensors: tuple[Any, ...]) -> torch.Tensor:
    """Inside an operator, where autograd must record nothing. A compiled graph has turned it off already."""
    assert plan is not None
    if not torch.is_grad_enabled():
        return plan(*tensors)
    with torch.no_grad():
        return plan(*tensors)


def gemm_through_torch(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    """Call the operator. The arguments are those of `Call`, in its order."""
    a, b, scale_a, scale_b, bias, out, out_scale = tensors
    if not torch.compiler.is_dynamo_compiling():  # which checks by running the fake kernel
        check_arguments(tensors, options)
    scale_a, scale_b, out_scale = (as_tensor(scale, a) for scale in (scale_a, scale_b, out_scale))
    if any(isinstance(x, torch.Tensor) and wants_gradient(x) for x in tensors):
        from fp8dispatch.nn.gradients import differentiable_gemm  # which is built on this operator

        return differentiable_gemm((a, b, scale_a, scale_b, bias, out, out_scale), options)
    if out is None:
        return torch.ops.fp8dispatch.gemm(a, b, scale_a, scale_b, bias, out_scale, *options)
    torch.ops.fp8dispatch.gemm_into(a, b, scale_a, scale_b, bias, out, out_scale, *options)
    return out


def wants_gradient(tensor: torch.Tensor) -> bool:
    """Whether autograd would record an operation on the tensor. Forward mode is refused here."""
    if in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError("an input needs a gradient in forward mode; FP8 GEMMs have reverse mode only")
    return tensor.requires_grad and torch.is_grad_enabled()


def as_tensor(scale: Any, like: torch.Tensor) -> Any:
    """An operator takes a number as a tensor."""
    if scale is None or isinstance(scale, torch.Tensor):
        return scale
    return torch.full((), scale, dtype=torch.float32, device=like.device)


def _run(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    return run_plan(find_plan(cached_plan, tensors, options, storage_signature), tensors)


def _fake(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    checked = check_arguments(tensors, options)
    registry.check_name(forced_backend(Call._make((*tensors, *options)).backend))
    return tensors[0].new_empty(checked.out_shape, dtype=checked.out_dtype)


def _allocating(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda a, b, scale_a, scale_b, bias, out_scale, *options: kernel(
        (a, b, scale_a, scale_b, bias, None, out_scale), options
    )


def _in_place(kernel: Callable[..., torch.Tensor]) -> Callable[..., None]:
    def without_result(*arguments: Any) -> None:
        kernel(arguments[:7], arguments[7:])

    return without_result


define(f"gemm({INPUTS}, Tensor? out_scale, {OPTIONS}) -> Tensor", _allocating(_run), _allocating(_fake))
define(
    f"gemm_into({INPUTS}, Tensor(a!) out, Tensor? out_scale, {OPTIONS}) -> ()",
    _in_place(_run),
    _in_place(_fake),
)
