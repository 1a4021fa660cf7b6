"""Checks a grouped call, by reading it as the dense call of one group and the strides between groups."""

from types import NoneType
from typing import NamedTuple

import torch

from fp8dispatch.arguments import PAIRED_A, Call, Checked, check_call, is_single, scale_shape, tensor_argument
from fp8dispatch.formats import FP8, WIDE
from fp8dispatch.grid import read_axis
from fp8dispatch.layout import Argument, Spec
from fp8dispatch.request import GroupAxis, Groups


class GroupedCall(NamedTuple):
    """What the checks found out."""

    whole: Call  # as given
    first: Call  # with group 0's part of each tensor that has a leading axis of groups
    checked: Checked  # of `first`
    offsets: Spec
    groups: Groups

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.groups.count,) * (self.groups.axis == "k") + self.checked.out_shape


def check_grouped(call: Call, given_offsets: Argument, axis: GroupAxis) -> GroupedCall:
    """Raise ValueError or TypeError if the call is malformed."""
    a, b = tensor_argument("a", call.a, FP8 + WIDE), tensor_argument("b", call.b, FP8 + WIDE)
    if given_offsets is NoneType:
        raise TypeError("offsets must be a tensor; with no scales before it, pass it as offsets=...")
    offsets = tensor_argument("offsets", given_offsets, (torch.int32, torch.int64))
    if len(offsets.shape) != 1:
        raise ValueError(f"offsets must be [G], each group's end row, not {list(offsets.shape)}")
    if offsets.device != a.device:
        raise ValueError(f"offsets is on {offsets.device} but a is on {a.device}; move them to one device")
    count = offsets.shape[0]
    if axis == "k":  # only the weight gradient asks for this, with no `out` and with plain grids
        checked = check_call(call)
        return GroupedCall(
            call, call, checked, offsets, Groups(count, "k", out_stride=a.shape[0] * b.shape[1])
        )

    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(
            f"a must be [M, K] and b [G, K, N], but they are {list(a.shape)} and {list(b.shape)}"
        )
    if a.shape[1] != b.shape[1]:
        hint = "; weights of [G, N, K] are passed as w.mT" if a.shape[1] == b.shape[2] else ""
        raise ValueError(
            f"a is {list(a.shape)}, so b must be [G, {a.shape[1]}, N], not {list(b.shape)}{hint}"
        )
    if b.shape[0] != count:
        hint = "; leave out the leading 0" if count == b.shape[0] + 1 else ""
        raise ValueError(f"b has {b.shape[0]} groups, so offsets must be [{b.shape[0]}], not [{count}]{hint}")
    if count == 0:
        raise ValueError("b has no groups; it must have at least one")
    (first_b, b_stride), (bias, bias_stride) = _first(b), _bias(call.bias, count, b.shape[2])
    scale_b, scale_b_stride = _scale_b(call.scale_b, b)
    scale_a, scale_a_stride = _scale_a(call, a.shape[0], count)
    first = call._replace(b=first_b, scale_a=scale_a, scale_b=scale_b, bias=bias)
    groups = Groups(count, "m", b_stride, scale_a_stride, scale_b_stride, bias_stride)
    return GroupedCall(call, first, check_call(first), offsets, groups)


def _first(spec: Spec) -> tuple[Spec, int]:
    """The first matrix of a stack, and the stride to the next."""
    stride = 0 if is_single(spec.shape[:1]) else spec.strides[0]
    return spec._replace(shape=spec.shape[1:], strides=spec.strides[1:]), stride


def _bias(bias: Argument, count: int, n: int) -> tuple[Argument, int]:
    if not isinstance(bias, Spec):
        return bias, 0
    if tuple(bias.shape) not in ((count, n), (count, 1, n)):
        raise ValueError(f"bias must be [G, N] = {[count, n]}, not {list(bias.shape)}")
    return _first(bias)


def _scale_b(scale: Argument, b: Spec) -> tuple[Argument, int]:
    if not isinstance(scale, Spec) or is_single(scale.shape) or b.dtype in WIDE:
        return scale, 0
    count, _, n = b.shape
    shape = scale_shape("scale_b", scale)
    shared = len(shape) == 3 and is_single(shape[:1])
    if not (shared or shape[0] == count) or len(shape) > 3 or (len(shape) == 2 and shape[1] not in (1, n)):
        raise ValueError(
            f"scale_b is {list(shape)}, which does not fit b of {list(b.shape)}. It must be [G] = [{count}], "
            f"[G, N] = {[count, n]}, or [G, blocks along K, blocks along N], as quantize_groups makes it"
        )
    return _first(scale)


def _scale_a(call: Call, m: int, count: int) -> tuple[Argument, int]:
    """One scale for each group is [G, 1, 1], or [G] or [G, 1] where those cannot be a grid over the rows."""
    scale, scale_b = call.scale_a, call.scale_b
    if not isinstance(scale, Spec) or is_single(scale.shape) or not is_single(scale.shape[1:]):
        return scale, 0
    if scale.shape[0] != count:
        return scale, 0
    rank, block = len(scale.shape), read_axis(count, m)
    if rank > 2 or block is None or (rank == 1 and block != 1):
        return _first(scale)
    b_is_tensorwise = is_single(scale_b.shape[1:]) if isinstance(scale_b, Spec) else scale_b is not NoneType
    if (rank == 1 and b_is_tensorwise) or (block != 1 and not call.paired & PAIRED_A):
        raise ValueError(
            f"scale_a is {list(scale.shape)}, and there are as many groups as "
            f"{'rows' if block == 1 else f'blocks of {block} rows'}. Pass one scale for each row as "
            f"[{m}, 1], or one for each group as [{count}, 1, 1]"
        )
    return scale, 0
