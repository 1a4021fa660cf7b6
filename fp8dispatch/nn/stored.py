"""What `Float8InferenceLinear.weight` gives: FP8 data that cannot be mistaken for the real weight."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FP8
from fp8dispatch.private import plain_torch_functions

HARMLESS_IN_PLACE = "zero_", "share_memory_", "requires_grad_"  # `nn.Parameter(weight)` calls the last


class StoredWeight(nn.Parameter):
    """An alias of a layer's FP8 data. It can be inspected, viewed and moved, but not used as numbers.

    Without its scales the data is off by orders of magnitude, which ``weight.float()`` or
    ``weight.copy_(merged)`` would not reveal.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _needs_real_values(name, (*args, *kwargs.values())):
            _refuse()
        with plain_torch_functions():
            result = func(*args, **kwargs)
        if name.startswith("new_") or name.endswith("_like") or _takes_scales(func):
            return result  # it takes no values from the data, or takes the scales too
        if name in ("to", "type_as") and not isinstance(args[0], cls):
            return result
        if isinstance(result, list | tuple) and any(isinstance(part, Tensor) for part in result):
            return type(result)([_guarded(part) for part in result])
        return _guarded(result)


def _needs_real_values(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a call is refused before it runs. Others are judged by their result."""
    if name in ("copy_", "__setitem__"):
        return getattr(args[2 if name == "__setitem__" else 1], "dtype", None) != args[0].dtype
    if name == "__set__":  # on an alias, only what changes nothing is not lost
        return not (args[1] is False or args[1] is None)
    writes = name.endswith("_") and not name.endswith("__") and name not in HARMLESS_IN_PLACE
    return writes or name in ("__iadd__", "__isub__", "item", "tolist")


def _takes_scales(func: Callable[..., Any]) -> bool:
    name = f"{getattr(func, '__module__', '')}.{getattr(func, '__name__', '')}"
    return "fp8dispatch" in name or "scaled_mm" in name


def _guarded(result: Any) -> Any:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return result
    if result.dtype not in FP8:
        _refuse()
    return result if type(result) is StoredWeight else result.as_subclass(StoredWeight)


def _refuse() -> None:
    raise UnsupportedError(
        "this weight is FP8 data, which means nothing without weight_scale. Read the real values with "
        "layer.dequantized_weight() and the raw ones from layer.state_dict(). Merge adapters before "
        "converting, or leave the layer out with skip="
    )
