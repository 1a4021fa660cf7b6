"""The private names of torch, Triton and Python that the library uses.

Each has no public counterpart, or one that would cost a warm call a microsecond or more.
The few that must stand in other files are listed in `ELSEWHERE`.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

# Methods that a subclass overrides, attributes read on a warm path, and operators that have no other name.
ELSEWHERE = {
    "torch": ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"),
    "torch.Tensor": ("_version",),
    "torch.nn.Module": ("_parameters", "_buffers", "_apply", "_load_from_state_dict"),
    "torch.ops.aten": ("_to_copy", "_pin_memory"),
}

_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracer = torch._C._is_tracing
_func_transform = torch._C._functorch.peek_interpreter_stack

# Index of the current GPU, and the raw handle of a GPU's current stream. CPU builds have neither.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# (shape, strides, dtype) -> a tensor on the current GPU, without a trip through the dispatcher.
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = (
    torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
)

# The process's variables in the platform's encoding: `os.environ.get` raises and catches on a miss.
raw_environ: dict[object, object] = os.environ._data  # type: ignore[attr-defined]
raw_environ_key: Callable[[str], object] = os.environ.encodekey


# A context in which a subclass's `__torch_function__` is not called.
plain_torch_functions = torch._C.DisableTorchFunctionSubclass

# Whether autocast is on for any kind of device.
any_autocast = torch._C._is_any_autocast_enabled


# (type, function, nest) -> the nest, with the function applied to each leaf of that type.
map_tensors: Callable[..., Any] = torch.utils._pytree.tree_map_only


def wrapper_subclass(cls: type, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """A tensor with no storage of its own, whose operators its class carries out."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=like.device
    )


def unchecked_descriptor() -> Callable[..., Any]:
    """Triton's `TensorDescriptor`, without the checks that it makes each time that one is constructed."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return type("Descriptor", (TensorDescriptor,), {"__post_init__": lambda self: None})


def under_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP2 shards the module's parameters."""
    return getattr(module, "_is_fsdp_managed_module", False)


def in_forward_mode() -> bool:
    """Whether a tensor can have a tangent."""
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    """Whether `torch.func` is at work."""
    return torch._C._are_functorch_transforms_active()


def tensor_guard(like: tuple[torch.Tensor, ...]) -> Callable[..., bool]:
    """A test of whether tensors have the types, dtypes, devices, shapes, strides and flags of these."""
    sizes: Any = [list(x.shape) for x in like]
    strides: Any = [list(x.stride()) for x in like]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*like, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def hidden_from_guards() -> bool:
    """Whether something of `intercepted` is at work that a `tensor_guard` made without it may overlook.

    Tracers and transforms it does notice, by the thread's dispatch keys.
    """
    return _dispatch_modes() > 0 or forward_ad._current_level >= 0


def untraced[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep Dynamo out of a function and of all that it calls, at no cost to a call.

    Once Dynamo has given up on a frame, it runs that eagerly and tries to compile each function called there.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    if code := getattr(function, "__code__", None):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return function


@untraced
def intercepted() -> bool:
    """Whether a dispatch mode, a tracer or a transform must see each operator that runs."""
    return bool(_dispatch_modes() or _func_transform() or _jit_tracer() or forward_ad._current_level >= 0)
