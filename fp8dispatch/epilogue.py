"""The last step of a GEMM in plain torch, for results that no kernel finished."""

import torch

from fp8dispatch.formats import FP8, to_fp8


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
