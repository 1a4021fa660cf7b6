"""The last step of a GEMM in plain torch, for results that no kernel finished."""

from typing import Any

import torch
from torch.nn.functional import pad

from fp8dispatch.formats import FP8, to_fp8
from fp8dispatch.groups import BIAS, OUT, group_of_each, stack_of
from fp8dispatch.request import GemmRequest


def finish(
    product: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    out_scale: torch.Tensor | float | None,
    accumulate: bool,
) -> None:
    """Add `bias` and perhaps `out` to an fp32 `product`, which is overwritten, and round once into `out`."""
    if bias is not None:
        product += bias.float()
    if accumulate:
        product += out
    if out.dtype in FP8:
        # Dividing by a Python number would multiply by its rounded reciprocal.
        if isinstance(out_scale, torch.Tensor):
            divisor = out_scale.float().reshape(())
        else:
            divisor = product.new_full((), out_scale)  # type: ignore[arg-type]
        product = to_fp8(product / divisor, product, out.dtype)
    out.copy_(product)


def finish_request(
    request: GemmRequest,
    product: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    out_scale: torch.Tensor | float | None,
    offsets: torch.Tensor | None = None,
) -> None:
    """`finish` the whole of a request, given its launch's arguments and a product of [matrices, M, N]."""
    result = stack_of(request, OUT).view(request.out, out)
    finish(product, bias_of_rows(request, bias, offsets), result, out_scale, request.accumulate)


def bias_of_rows(request: GemmRequest, bias: Any, offsets: torch.Tensor | None = None) -> torch.Tensor | None:
    """The bias in a shape that can be added to the result. Rows past the last group have none."""
    if request.bias is None:
        return None
    rows = stack_of(request, BIAS).view(request.bias, bias)[:, 0]
    if offsets is None:
        return rows
    return pad(rows.float().expand(len(offsets), -1), (0, 0, 0, 1))[group_of_each(offsets, request.m)]
