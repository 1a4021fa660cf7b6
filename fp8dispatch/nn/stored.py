"""What `Float8InferenceLinear.weight` gives: FP8 data that cannot be mistaken for the real weight."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import FP8
from fp8dispatch.private import plain_torch_functions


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
        if name in ("__set__", "__setitem__", "copy_", "fill_", "item", "tolist"):
            _refuse()
        with plain_torch_functions():
            result = func(*args, **kwargs)
        if name.startswith("new_") or name.endswith("_like") or "fp8dispatch" in str(func):
            return result  # it takes no values from the data, or takes the scales too
        if name in ("to", "type_as") and not isinstance(args[0], cls):
            return result
        if isinstance(result, list | tuple) and any(isinstance(part, Tensor) for part in result):
            return type(result)([_guarded(part) for part in result])
        return _guarded(result)


def _guarded(result: Any) -> Any:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return result
    if result.dtype not in FP8:
        _refuse()
    return result.as_subclass(StoredWeight)


def _refuse() -> None:
    raise UnsupportedError(
        "this weight is FP8 data, which means nothing without weight_scale. Read the real values with "
        "layer.dequantized_weight() and the raw ones from layer.state_dict(). Merge adapters before "
        "converting, or leave the layer out with skip="
    )
