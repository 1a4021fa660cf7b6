"""The grouped GEMM as torch operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from fp8dispatch import registry
from fp8dispatch.arguments import Call, raise_if_malformed
from fp8dispatch.grouped.arguments import GroupedCall, check_grouped
from fp8dispatch.grouped.plan import cached_plan
from fp8dispatch.groups import OFFSETS, OUT
from fp8dispatch.layout import describe
from fp8dispatch.ops import INPUTS, OPTIONS, as_tensor, define, run_plan, storage_signature
from fp8dispatch.plan import Plan
from fp8dispatch.private import intercepted
from fp8dispatch.recognition import find_plan
from fp8dispatch.request import GroupAxis
from fp8dispatch.settings import forced_backend

_REST = f"Tensor? out_scale, Tensor offsets, {OPTIONS}, str axis"


def check_tensors(tensors: tuple[Any, ...], options: tuple[Any, ...], axis: GroupAxis = "m") -> GroupedCall:
    """`check_grouped` on a launch's arguments and the options of `Call`."""
    *dense, offsets = map(describe, tensors)
    return check_grouped(Call._make((*dense, *options)), offsets, axis)


def direct_plan(tensors: tuple[Any, ...], options: tuple[Any, ...], axis: GroupAxis) -> Plan | None:
    """The plan, if the call may bypass torch's dispatcher."""
    if is_compiling() or intercepted():
        return None
    try:
        return find_plan(cached_plan, tensors, (options, axis))
    except (TypeError, RuntimeError):
        raise_if_malformed(check_tensors, tensors, options, axis)
        raise


def multiply(tensors: tuple[Any, ...], options: tuple[Any, ...], axis: GroupAxis = "m") -> torch.Tensor:
    """The product of operands that a plan takes as they are, by the shortest way that is open."""
    if (plan := direct_plan(tensors, options, axis)) is not None:
        return plan(*tensors)
    arguments = [as_tensor(x, tensors[0]) for x in tensors]
    if tensors[OUT] is None:
        return torch.ops.fp8dispatch.grouped_gemm(*arguments[:OUT], *arguments[OUT + 1 :], *options, axis)
    torch.ops.fp8dispatch.grouped_gemm_into(*arguments, *options, axis)
    return tensors[OUT]


def _run(tensors: tuple[Any, ...], options: tuple[Any, ...], axis: GroupAxis) -> torch.Tensor:
    return run_plan(find_plan(cached_plan, tensors, (options, axis), storage_signature), tensors)


def _fake(tensors: tuple[Any, ...], options: tuple[Any, ...], axis: GroupAxis) -> torch.Tensor:
    call = check_tensors(tensors, options, axis)
    registry.check_name(forced_backend(call.whole.backend))
    return tensors[0].new_empty(call.out_shape, dtype=call.checked.out_dtype)


def _allocating(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *given: kernel((*given[:OUT], None, *given[OUT:OFFSETS]), given[OFFSETS:-1], given[-1])


def _in_place(kernel: Callable[..., torch.Tensor]) -> Callable[..., None]:
    def without_result(*given: Any) -> None:
        kernel(given[: OFFSETS + 1], given[OFFSETS + 1 : -1], given[-1])

    return without_result


define(f"grouped_gemm({INPUTS}, {_REST}) -> Tensor", _allocating(_run), _allocating(_fake))
define(f"grouped_gemm_into({INPUTS}, Tensor(a!) out, {_REST}) -> ()", _in_place(_run), _in_place(_fake))
