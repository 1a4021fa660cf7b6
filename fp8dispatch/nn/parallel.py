"""Column- and row-parallel layers: each rank multiplies its own parts, with scales of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def parallel_linear(x: Any, weight: Any, bias: Any, local_linear: Callable[..., Tensor]) -> Tensor:
    """``x @ weight.T + bias`` on DTensors, from a function that does it on plain tensors."""
    if not isinstance(x, DTensor):
        raise TypeError("the weight is a DTensor, so the input must be one too; see parallelize_module")
    mesh, last = weight.device_mesh, x.dim() - 1
    rules = [_rule(*pair, last) for pair in zip(x.placements, weight.placements, strict=True)]
    of_x, of_grad_x, of_grad_weight, of_y = (list(column) for column in zip(*rules, strict=True))
    # Where ranks hold partial sums, each would add the whole bias.
    fused = bias is not None and not any(placement.is_partial() for placement in of_y)
    y = local_linear(
        x.redistribute(mesh, of_x).to_local(grad_placements=of_grad_x),
        weight.to_local(grad_placements=of_grad_weight),
        bias.redistribute(mesh, weight.placements).to_local(grad_placements=of_grad_weight)
        if fused
        else None,
    )
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    strides = torch.empty(shape, device="meta").stride()
    y = DTensor.from_local(y, mesh, of_y, run_check=False, shape=shape, stride=strides)
    return y if fused or bias is None else y + bias.to(y.dtype)


def _rule(x: Placement, weight: Placement, last: int) -> tuple[Placement, Placement, Placement, Placement]:
    """Along one axis of the mesh: the placements of the input, its gradient, the weight's, and the output."""
    if weight.is_shard(0):
        return Replicate(), Partial(), weight, Shard(last)
    if weight.is_shard(1):
        return Shard(last), Shard(last), weight, Partial()
    if not weight.is_replicate():
        raise ValueError(f"a weight must be Shard(0), Shard(1) or Replicate(), not {weight}")
    if x.is_shard() and not x.is_shard(last):
        return x, x, Partial(), x
    return weight, weight, weight, weight
