"""Recognises a repeated call without describing its tensors again.

Reading a tensor's dtype, shape, strides, device and gradient flag from Python costs more than a tenth of a
launch. torch's guards compare all of them, for all of a call's tensors, in one step.
"""

import functools
import operator
from collections.abc import Callable
from math import gcd
from typing import Any

from torch import Tensor, is_grad_enabled

from fp8dispatch.layout import ALIGNED, PLAIN_TENSORS, Signature, signature
from fp8dispatch.plan import PLANS_KEPT, Plan
from fp8dispatch.private import hidden_from_guards, intercepted, raw_environ, tensor_guard, untraced
from fp8dispatch.settings import RAW_BACKEND, RAW_CHECK, environment

LOOKALIKES_KEPT = 8

_address = Tensor.data_ptr

Picker = Callable[[tuple[Any, ...]], tuple[Tensor, ...]]
# What picks a call's tensors from its arguments, their guard, and a plan that serves them at any address.
Seen = tuple[Picker, Callable[..., bool], Plan]

# The calls that have agreed in a key, which must hold all that a plan depends on beside its tensors.
lookalikes: Callable[..., list[Seen]] = functools.lru_cache(maxsize=PLANS_KEPT)(lambda *key: [])


@untraced
def find_plan(
    cached_plan: Callable[..., Plan | None],
    arguments: tuple[Any, ...],
    options: tuple[Any, ...],
    sign: Callable[[Any], Signature] = signature,
) -> Plan | None:
    """``cached_plan(signatures, options, grad_enabled, environment)`` for a GEMM launch's arguments.

    It is None for a call that is `intercepted`, except inside an operator, which gives its own `sign`.
    """
    a, b, scale_a, scale_b, bias, out, out_scale = arguments[:7]
    seen = None
    if type(a) in PLAIN_TENSORS and type(b) in PLAIN_TENSORS and not hidden_from_guards():
        try:
            seen = lookalikes(
                a.nbytes, b.nbytes,  # far cheaper than the shapes
                type(scale_a), type(scale_b), type(bias), type(out), type(out_scale),
                cached_plan, options, sign, is_grad_enabled(),
                raw_environ.get(RAW_BACKEND), raw_environ.get(RAW_CHECK),
            )  # fmt: skip
        except (TypeError, RuntimeError):  # a symbolic size, or a malformed call, which fails again below
            pass
        else:
            for tensors_of, are_alike, known in seen:
                if are_alike(*tensors_of(arguments)):
                    return known
    if sign is signature and intercepted():
        return None
    return _learn(seen, functools.partial(_described, cached_plan, options, sign), arguments)


def _described(cached_plan: Any, options: Any, sign: Any, arguments: tuple[Any, ...]) -> Any:
    grad_enabled = sign is signature and is_grad_enabled()  # an operator runs below autograd
    return cached_plan(tuple(map(sign, arguments)), options, grad_enabled, environment())


def _learn(seen: list[Seen] | None, plan_for: Callable[..., Any], arguments: tuple[Any, ...]) -> Plan | None:
    """Find the plan the long way, and remember the call if its tensors are aligned."""
    plan = plan_for(arguments)
    if plan is None or seen is None:
        return plan
    tensors_of = operator.itemgetter(*(i for i, x in enumerate(arguments) if isinstance(x, Tensor)))
    tensors = tensors_of(arguments)
    # A guard never passes one tensor that is given twice.
    if gcd(ALIGNED, *map(_address, tensors)) == ALIGNED and len(set(map(id, tensors))) == len(tensors):
        known = _at_any_address(plan, tensors_of, plan_for)
        seen[:] = (tensors_of, tensor_guard(tensors), known), *seen[: LOOKALIKES_KEPT - 1]
    return plan


def _at_any_address(aligned: Plan, tensors_of: Picker, plan_for: Callable[..., Plan]) -> Plan:
    if shortcut := getattr(aligned, "shortcut", None):
        return shortcut(lambda *arguments: plan_for(arguments)(*arguments))

    @untraced
    def plan(*arguments: Any) -> Tensor:
        if gcd(ALIGNED, *map(_address, tensors_of(arguments))) == ALIGNED:
            return aligned(*arguments)
        return plan_for(arguments)(*arguments)

    return plan
