"""Recognises a repeated call without describing its tensors again.

Reading a tensor's dtype, shape, strides, device and gradient flag from Python costs more than a tenth of a
launch. torch's guards compare all of them, for all of a call's tensors, in one step.
"""

import functools
import operator
from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

from torch import Tensor

from fp8dispatch.layout import ALIGNED, PLAIN_TENSORS, Signature, signature
from fp8dispatch.plan import PLANS_KEPT, Plan
from fp8dispatch.private import tensor_guard

LOOKALIKES_KEPT = 8

_address = Tensor.data_ptr


class Seen(NamedTuple):
    """A call whose tensors were all aligned."""

    tensors_of: Callable[[tuple[Any, ...]], tuple[Tensor, ...]]
    are_alike: Callable[..., bool]
    plan: Plan


@functools.lru_cache(maxsize=PLANS_KEPT)
def lookalikes(*key: object) -> list[Seen]:
    """The calls that have agreed in `key`, which must hold all that a plan depends on beside its tensors."""
    return []


def find_plan(
    cached_plan: Callable[..., Plan | None],
    arguments: tuple[Any, ...],
    options: tuple[Any, ...],
    state: tuple[Any, ...],
    sign: Callable[[Any], Signature] = signature,
) -> Plan | None:
    """``cached_plan(signatures, options, *state)``, for arguments that start with the two operands."""
    a, b, seen = arguments[0], arguments[1], None
    if type(a) in PLAIN_TENSORS and type(b) in PLAIN_TENSORS:
        seen = lookalikes(a.shape, b.shape, options, state, sign, *map(type, arguments))
        for tensors_of, are_alike, known in seen:
            tensors = tensors_of(arguments)
            if are_alike(*tensors) and gcd(ALIGNED, *map(_address, tensors)) == ALIGNED:
                return known
    plan = cached_plan(tuple(map(sign, arguments)), options, *state)
    if plan and seen is not None:
        _remember(seen, arguments, plan)
    return plan


def _remember(seen: list[Seen], arguments: tuple[Any, ...], plan: Plan) -> None:
    tensors_of = operator.itemgetter(*(i for i, x in enumerate(arguments) if isinstance(x, Tensor)))
    tensors = tensors_of(arguments)
    # A guard never passes one tensor that is given twice.
    if gcd(ALIGNED, *map(_address, tensors)) == ALIGNED and len(set(map(id, tensors))) == len(tensors):
        seen[:] = Seen(tensors_of, tensor_guard(tensors), plan), *seen[: LOOKALIKES_KEPT - 1]
