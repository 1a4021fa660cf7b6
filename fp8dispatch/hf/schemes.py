"""What the settings of each family of checkpoints say about its scales."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fp8dispatch.grid import BLOCK_SIZES, WHOLE, Block

Settings = Mapping[str, Any]

PER_TENSOR, PER_ROW = (WHOLE, WHOLE), (1, WHOLE)
MODELOPT_BLOCKS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW, "FP8_PB_WO": (128, 128)}


@dataclass(frozen=True)
class Scheme:
    """How a set of layers is scaled.

    The settings' lists of layers in high precision are not needed: each stored weight's dtype tells.
    """

    block: Block  # of the weight, as [N, K]
    static: bool = False  # each layer stores one scale for its input
    amax_limit: float | None = None
    exponent_bytes: bool = False  # scales stored as uint8 are e8m0
    targets: tuple[str, ...] = ("Linear",)  # names, "re:" patterns or classes

    def closeness(self, names: tuple[str, ...]) -> int:
        """How exactly the targets name a layer: 3 by name, 2 by pattern, 1 by class, 0 not at all."""

        def rank(target: str) -> int:
            if target.startswith("re:"):
                return 2 * any(re.match(target[3:], name) for name in names)
            return 3 if target in names else int(target[:1].isupper())

        return max(map(rank, self.targets), default=0)


def read_schemes(settings: Settings) -> list[Scheme]:
    """The schemes of a `quantization_config`."""
    method = settings.get("quant_method")
    if not isinstance(method, str) or method not in FAMILIES:
        raise _unknown("quant_method", method, *FAMILIES)
    return FAMILIES[method](settings)


def quantizes_cache(settings: Settings) -> bool:
    """Whether the checkpoint was also calibrated for an FP8 key-value cache."""
    return any(settings.get(name) for name in ("kv_cache_scheme", "kv_cache_quant_algo"))


def _fp8(settings: Settings) -> list[Scheme]:
    activations = str(settings.get("activation_scheme", "dynamic")).lower()
    if activations not in ("dynamic", "static"):
        raise _unknown("activation_scheme", activations, "dynamic", "static")
    size = settings.get("weight_block_size")
    block = PER_TENSOR if size is None else _block("weight_block_size", size)
    return [Scheme(block, activations == "static", exponent_bytes=settings.get("scale_fmt") == "ue8m0")]


def _fbgemm(settings: Settings) -> list[Scheme]:
    bound = settings.get("activation_scale_ub", 1200.0)  # the default of its exporter
    if bound is not None and not (isinstance(bound, int | float) and bound > 0):
        raise ValueError(f"activation_scale_ub is {bound!r}; it must be a positive number")
    return [Scheme(PER_ROW, amax_limit=bound)]


def _modelopt(settings: Settings) -> list[Scheme]:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in MODELOPT_BLOCKS:
        raise _unknown("quant_algo", settings.get("quant_algo"), *MODELOPT_BLOCKS)
    inputs = [group.get("input_activations") or {} for group in settings.get("config_groups", {}).values()]
    dynamic = algorithm != "FP8" or any(x.get("dynamic") for x in inputs)
    return [Scheme(MODELOPT_BLOCKS[algorithm], static=not dynamic)]


def _compressed_tensors(settings: Settings) -> list[Scheme]:
    if settings.get("transform_config"):
        raise ValueError("transform_config asks for rotated weights, which fp8dispatch does not load")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unknown("sparsity_config.format", sparsity, "dense")
    if not settings.get("config_groups"):
        raise ValueError("config_groups is missing or empty, so no weight is quantized")
    return [_group(f"config_groups.{name}", group) for name, group in settings["config_groups"].items()]


def _group(where: str, group: Settings) -> Scheme:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    for side, given in (("weights", weights), ("input_activations", inputs or weights)):
        for name, wanted in (("type", "float"), ("num_bits", 8)):
            if given.get(name) != wanted:
                raise _unknown(f"{where}.{side}.{name}", given.get(name), wanted)
        if not given.get("symmetric", True):
            raise _unknown(f"{where}.{side}.symmetric", False, True)
    match weights.get("strategy"):
        case "tensor":
            block = PER_TENSOR
        case "channel":
            block = PER_ROW
        case "block":
            block = _block(f"{where}.weights.block_structure", weights.get("block_structure"))
        case "group":
            block = _block(f"{where}.weights.group_size", [1, weights.get("group_size")])
        case other:
            raise _unknown(f"{where}.weights.strategy", other, "tensor", "channel", "block", "group")
    static = inputs is not None and not inputs.get("dynamic")
    exponent_bytes = "uint8" in str(weights.get("scale_dtype"))
    return Scheme(block, static, None, exponent_bytes, tuple(group.get("targets") or Scheme.targets))


def _block(where: str, size: Any) -> Block:
    match [int(x) for x in size.split("x") if x.isdigit()] if isinstance(size, str) else size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % min(BLOCK_SIZES) == 0:
            return rows, columns
    raise ValueError(f"{where} is {size!r}; a block must be [rows, a multiple of {min(BLOCK_SIZES)} columns]")


def _unknown(where: str, value: object, *known: object) -> ValueError:
    return ValueError(f"{where} is {value!r}; fp8dispatch loads {' or '.join(map(repr, known))}")


FAMILIES: dict[str, Callable[[Settings], list[Scheme]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}
