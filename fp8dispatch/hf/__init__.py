"""Models of transformers: FP8 checkpoints and expert layers. transformers is imported at the first use."""

import os
from typing import Any

from torch import Tensor, nn

from fp8dispatch.formats import WIDE, names
from fp8dispatch.nn.convert import Conversion, register_conversion

__all__ = ["load"]


def load(path_or_id: str | os.PathLike[str], **from_pretrained_kwargs: Any) -> Any:
    """A transformers causal LM from an FP8 checkpoint, with its weights as they are stored.

    Args:
        path_or_id: A folder or a hub id.
        from_pretrained_kwargs: Those of `AutoModelForCausalLM.from_pretrained`, such as `device_map`.

    Raises:
        ValueError: The scheme is unknown, or a tensor is missing, unused or misshapen.
    """
    try:
        import transformers  # noqa: F401
    except ModuleNotFoundError as missing:
        raise ImportError("fp8dispatch.hf needs transformers: pip install 'fp8dispatch[hf]'") from missing
    from fp8dispatch.hf.loading import load_pretrained

    return load_pretrained(os.fspath(path_or_id), from_pretrained_kwargs)


def is_experts(module: nn.Module) -> bool:
    """Whether this is an unquantized layer behind transformers' experts interface."""
    marked = all(hasattr(module, name) for name in ("config", "has_gate", "is_transposed"))
    return marked and isinstance(getattr(module, "down_proj", None), Tensor)


def _obstacle(module: Any) -> str | None:
    dtype = module.down_proj.dtype
    return None if dtype in WIDE else f"its weights are {names(dtype)}"


def _for_inference(*arguments: Any) -> nn.Module:
    from fp8dispatch.hf import experts

    return experts.for_inference(*arguments)


def _for_training(*arguments: Any) -> nn.Module:
    from fp8dispatch.hf import experts

    return experts.for_training(*arguments)


register_conversion("inference", Conversion(is_experts, _for_inference, _obstacle))
register_conversion("training", Conversion(is_experts, _for_training, _obstacle))
