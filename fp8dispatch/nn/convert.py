"""`to_fp8_inference` and `to_fp8_training`."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

from torch import Tensor, nn

from fp8dispatch.errors import UnsupportedError
from fp8dispatch.formats import WIDE, names
from fp8dispatch.layout import PLAIN_TENSORS
from fp8dispatch.nn.config import GemmConfig, LinearConfig, as_linear_config
from fp8dispatch.nn.gather import ShardedWeight
from fp8dispatch.nn.inference import Float8InferenceLinear, static_scale
from fp8dispatch.nn.selection import Selection, Skip
from fp8dispatch.nn.training import DEFAULT, Float8Linear

logger = logging.getLogger("fp8dispatch")

Purpose = Literal["inference", "training"]


class Conversion(NamedTuple):
    """How the converters treat one kind of module.

    `convert` returns the replacement, which may be the module itself. For inference it is called with
    ``(module, GemmConfig, input_scale or None)``, and for training with ``(module, LinearConfig)``.
    """

    accepts: Callable[[nn.Module], bool]
    convert: Callable[..., nn.Module]
    obstacle: Callable[[Any], str | None] = lambda module: None  # why an accepted module must stay


def _linear_obstacle(linear: nn.Linear) -> str | None:
    if type(linear).forward not in (nn.Linear.forward, Float8Linear.forward) or "forward" in vars(linear):
        return "it has a forward of its own"
    held = dict((*linear.named_parameters(), *linear.named_buffers()))
    if held.keys() - {"bias"} != {"weight"}:
        return "it holds other tensors than a weight and a bias"
    weight = held["weight"]
    if type(weight) not in PLAIN_TENSORS and not isinstance(weight, ShardedWeight):
        return f"its weight is a {type(weight).__name__}; convert a model before sharding it"
    return None if weight.dtype in WIDE else f"its weight is {names(weight.dtype)}"


def _is_unquantized_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not isinstance(module, Float8InferenceLinear)


def _inference_linear(linear: nn.Linear, config: GemmConfig, input_scale: Tensor | None) -> nn.Module:
    return Float8InferenceLinear.from_float(
        linear, config.scaling, input_scale=input_scale, fast_accum=config.fast_accum, backend=config.backend
    )


CONVERSIONS: dict[Purpose, list[Conversion]] = {
    "inference": [Conversion(_is_unquantized_linear, _inference_linear, _linear_obstacle)],
    "training": [Conversion(_is_unquantized_linear, Float8Linear.from_float, _linear_obstacle)],
}


def register_conversion(purpose: Purpose, conversion: Conversion) -> None:
    """Teach a converter another kind of module. The last one registered is asked first."""
    CONVERSIONS[purpose].insert(0, conversion)


def to_fp8_inference(
    model: nn.Module,
    scaling: str = "rowwise",
    *,
    skip: Skip = (),
    input_scales: Mapping[str, Tensor | float] | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> nn.Module:
    """Replace the model's linear layers, in place, by ones that hold their weights in e4m3fn.

    The output head, tied weights, MoE routers, LoRA adapters and layers whose weight a parent reads
    stay as they are. The logger "fp8dispatch" says at level INFO what became of each layer.

    Args:
        model: Any module. For a bare `nn.Linear` a new layer is returned.
        scaling: "tensorwise", "rowwise", "blockwise" or "groupwise".
        skip: Further layers to leave: glob patterns over qualified names, or a function of (name, module).
        input_scales: Static activation scales by qualified name. Other layers form theirs at each call.
        fast_accum, backend: As in `fp8_gemm`.
    """
    config = GemmConfig(scaling, fast_accum=fast_accum, backend=backend)
    if not isinstance(input_scales, Mapping | None):
        raise TypeError(
            f"input_scales must map layers' names to scales, not be {type(input_scales).__name__}"
        )
    scales = {
        name: static_scale(f"input_scales[{name!r}]", x, "cpu") for name, x in (input_scales or {}).items()
    }
    chosen = _choose(model, "inference", skip)
    if unused := scales.keys() - {name for aliases, _ in chosen for name in aliases}:
        raise ValueError(f"input_scales names {sorted(unused)}, which are not among the layers to convert")
    for aliases, convert in chosen:
        scale = next((scales[name] for name in aliases if name in scales), None)
        model = _replace(model, aliases, convert, config, scale)
    for module in model.modules() if chosen else ():
        if hasattr(type(module), "base_model_prefix"):  # a model of transformers, but no wrapper of PEFT
            vars(module)["save_pretrained"] = _refuse_to_save
    return model


def _refuse_to_save(*args: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        "from_pretrained would read this model's FP8 weights without their scales. Save its state_dict(), "
        "and load that into a model converted in the same way"
    )


def to_fp8_training(model: nn.Module, config: LinearConfig | str = DEFAULT, skip: Skip = ()) -> nn.Module:
    """Replace the model's linear layers, in place, by `Float8Linear`s around the same parameters.

    Args:
        model: Any module. For a bare `nn.Linear` a new layer is returned.
        config: A configuration, or the name of a recipe.
        skip: As in `to_fp8_inference`, which also names the layers that always stay.
    """
    config = as_linear_config(config)
    for aliases, convert in _choose(model, "training", skip):
        model = _replace(model, aliases, convert, config)
    return model


def _choose(
    model: nn.Module, purpose: Purpose, skip: Skip
) -> list[tuple[list[str], Callable[..., nn.Module]]]:
    """Every name of each module to convert. No module is held, so that each is freed once it is replaced."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    selection = Selection(model, skip, training=purpose == "training")
    aliases: dict[int, list[str]] = {}
    for name, module in selection.modules.items():
        aliases.setdefault(id(module), []).append(name)
    chosen: list[tuple[list[str], Callable[..., nn.Module]]] = []
    left: Counter[str] = Counter()
    taken: tuple[str, ...] = ()
    for own in aliases.values():
        module = selection.modules[own[0]]
        conversion = next((x for x in CONVERSIONS[purpose] if x.accepts(module)), None)
        if conversion is None or own[0].startswith(taken):
            continue
        reason = conversion.obstacle(module) or next(filter(None, map(selection.reason_to_leave, own)), None)
        if reason is None:
            chosen.append((own, conversion.convert))
            taken += (own[0] and f"{own[0]}.",)
            logger.info("converting %s to FP8", own[0] or "the layer")
        else:
            left[reason] += 1
            logger.info("leaving %s, since %s", own[0] or "the layer", reason)
    level = logging.INFO if chosen else logging.WARNING
    logger.log(level, "%d layers converted for FP8 %s; left: %s", len(chosen), purpose, dict(left) or "none")
    return chosen


def _replace(
    model: nn.Module, aliases: list[str], convert: Callable[..., nn.Module], *options: Any
) -> nn.Module:
    old = model.get_submodule(aliases[0])
    new = convert(old, *options)
    # The same dictionaries of hooks, so that the handles which remove them keep working.
    for name, value in vars(old).items():
        if "hook" in name or name == "training" or not hasattr(new, name):
            vars(new)[name] = value
    if old is model:
        return new
    for name in aliases:
        model.set_submodule(name, new)
    return model
