"""Sending a weight between FSDP2's ranks in FP8, through its all-gather extension."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8dispatch.both_layouts import quantize_both
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import ceil_div
from fp8dispatch.nn.config import casts
from fp8dispatch.private import map_tensors, wrapper_subclass
from fp8dispatch.quantization import dequantize

aten = torch.ops.aten
ALIASES = {aten.detach, aten.alias, aten.view, aten.as_strided}
# What moving a module, FSDP2 and `distribute_tensor` do to a parameter on the way to a shard.
RESHAPING = ALIASES | {
    *(aten._to_copy, aten._pin_memory, aten.clone, aten.copy_, aten.empty_like, aten.new_zeros),
    *(aten.slice, aten.split, aten.split_with_sizes, aten.constant_pad_nd),
}


class ShardedWeight(Tensor):
    """A weight in high precision. It behaves as `wide`, but FSDP2 asks it what to send."""

    wide: Tensor

    def __new__(cls, wide: Tensor) -> Self:
        self = wrapper_subclass(cls, wide, wide.dtype)
        self.wide = wide
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.wide!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["wide"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "ShardedWeight":
        return ShardedWeight(inner["wide"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors(cls, lambda x: x.wide, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return map_tensors(Tensor, cls, result) if func.overloadpacket in RESHAPING else result

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        """The shard as every rank sends it, and what `fsdp_post_all_gather` needs to read it."""
        shard, cast = self.wide.to(mp_policy.param_dtype or self.dtype), casts(module.config.forward)[1]
        assert cast is not None
        by_rows = shard.shape[1] == outer_size[1]
        if by_rows and (missing := ceil_div(outer_size[0], mesh.size()) - shard.shape[0]):
            shard = nn.functional.pad(shard, (0, 0, 0, missing))
        amax = None
        if cast.block == (WHOLE, WHOLE):
            amax = torch.linalg.vector_norm(shard, torch.inf).float()
            torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, mesh.get_group())
        elif not by_rows or outer_size[0] % (cast.block[0] * mesh.size()):
            return (shard,), None  # a block would lie on two ranks
        quantized, _ = quantize_both(shard, cast, None, amax=amax)
        assert quantized is not None
        bits, scale = quantized.data.view(torch.uint8).contiguous(), quantized.scale.contiguous()
        if amax is None and mesh.size() > 1:  # with one rank FSDP2 passes on only the first tensor
            return (bits, scale), (quantized.data.dtype, outer_size, None)
        return (bits,), (quantized.data.dtype, outer_size, scale)

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], metadata: Any, param_dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """Wrap FSDP2's own buffers, so that resharding frees the weight. `out` is an earlier result."""
        if metadata is None:
            return (outputs[0], ()) if out is None else None
        dtype, size, scale = metadata
        if scale is not None and scale.is_cuda:
            scale.record_stream(torch.cuda.current_stream())  # it was made on the stream that gathers
        if out is None:
            data = outputs[0].view(dtype).view(-1, size[1])[: size[0]]
            return GatheredWeight(data, outputs[1] if scale is None else scale.clone(), param_dtype), ()
        if scale is not None:
            # Through `.data`, since a compiled backward checks the version of what forward saved.
            local_part(out).scale.data.copy_(scale)
        return None


class GatheredWeight(Tensor):
    """A whole weight as FP8 data and scales. Any operator that reads it gets the real values."""

    fp8: Tensor
    scale: Tensor

    def __new__(cls, fp8: Tensor, scale: Tensor, dtype: torch.dtype) -> Self:
        self = wrapper_subclass(cls, fp8, dtype)
        self.fp8, self.scale = fp8, scale
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, dtype={self.dtype}, stored as {self.fp8.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["fp8", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "GatheredWeight":
        return GatheredWeight(inner["fp8"], inner["scale"], dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, cls) and func.overloadpacket in ALIASES:
            fp8 = func(first.fp8, *args[1:], **kwargs or {})
            if (fp8.shape, fp8.stride()) == (first.shape, first.stride()):
                return cls(fp8, first.scale, first.dtype)
        if isinstance(first, cls) and func.overloadpacket.__name__.endswith("_"):
            raise UnsupportedError(
                "a weight gathered in FP8 cannot be changed; change it while it is sharded"
            )
        args, kwargs = map_tensors(cls, lambda x: dequantize(x.fp8, x.scale, x.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor, or any other tensor itself."""
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor


def without_wrapper(tensor: Any) -> Tensor:
    """A weight as the plain tensor or DTensor that a state dict holds."""
    local = local_part(tensor)
    if not isinstance(local, ShardedWeight):
        return tensor
    if local is tensor:
        return local.wide
    mesh, placements = tensor.device_mesh, tensor.placements
    return type(tensor).from_local(local.wide, mesh, placements, shape=tensor.shape, stride=tensor.stride())
