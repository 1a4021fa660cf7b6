"""From a checkpoint's headers to a model's FP8 layers. Every tensor is accounted for before any is loaded."""

import logging
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from fp8dispatch.formats import OCP, WIDE
from fp8dispatch.hf import experts
from fp8dispatch.hf.assembly import Assembly, Widening
from fp8dispatch.hf.checkpoint import Matrix, Stored, take_matrix
from fp8dispatch.hf.grouped_linear import Float8GroupedLinear
from fp8dispatch.hf.schemes import Scheme, Settings, quantizes_cache, read_schemes
from fp8dispatch.hf.stacking import ALL, Slot, stack_scales, stack_weights
from fp8dispatch.nn.inference import Float8InferenceLinear
from fp8dispatch.nn.selection import Selection

logger = logging.getLogger("fp8dispatch")

QUANTIZATION_TENSOR = re.compile(r"(scale|zero_point|g_idx|amax)[^.]*$")
EXPERT = re.compile(r"[.](\d+)[.](?!.*[.]\d+[.])")  # the last index in a name
CACHE_SCALE = re.compile(r"[.]((k|v|kv|q|prob)_(scale|zero_point)|[kv]_proj[.]output_scale)$")


@dataclass
class Blueprint:
    """How the model's tensors relate to the checkpoint's, by their keys."""

    keys: dict[str, str] = field(default_factory=dict)  # by their names on disk
    assemblies: dict[str, Assembly] = field(default_factory=dict)
    widened: dict[str, Widening] = field(default_factory=dict)
    kept: dict[str, Tensor] = field(default_factory=dict)  # the model does not hold them, but they are saved


class Builder:
    """Replaces the layers of a model on the meta device."""

    def __init__(self, model: Any, settings: Settings, converters: list[WeightConverter]) -> None:
        self.model, self.settings, self.converters = model, settings, converters
        self.schemes = read_schemes(settings)
        self.expected: dict[str, Tensor] = model.state_dict()
        self.selection = Selection(model, (), training=False)
        self.selection.heads.clear()  # a head that is stored in FP8 stays so
        self.blueprint = Blueprint()

    def build(self, stored: dict[str, Stored]) -> Blueprint:
        self.blueprint.keys = {x.name: key for key, x in stored.items()}
        # Such as DeepSeek-V3's layer for multi-token prediction, which transformers does not build.
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        tensors = {
            key: x
            for key, x in stored.items()
            if key in self.expected or not any(re.search(pattern, key) for pattern in ignored)
        }
        layers: dict[str, dict[Slot, Stored]] = defaultdict(dict)
        for key in [key for key, x in tensors.items() if x.dtype in OCP and "zero_point" not in key]:
            target, slot = self._locate(tensors[key])
            layers[target][slot] = tensors.pop(key)
        scaled = {target: self._take_scales(target, weights, tensors) for target, weights in layers.items()}
        for tensor in sorted(tensors.values(), key=lambda x: "scale" in x.key):  # causes before effects
            self._account_for(tensor, layers)
        if not layers:
            raise ValueError("the checkpoint holds no FP8 weight; to_fp8_inference quantizes a loaded model")
        for target, weights in layers.items():
            self._install(target, weights, scaled[target])
        for path, module in self.model.named_modules():
            for name in experts.projections(module) if hasattr(module, "fp8_projector") else ():
                if f"{path}.{name}" not in layers:
                    raise ValueError(f"{path}.{name} is missing or not FP8, unlike the rest of its experts")
        return self.blueprint

    def _converted(self, key: str) -> tuple[str, Any, str | None]:
        """The name in the model, with the model's own converter that leads there and its pattern."""
        if key not in self.expected:
            for converter in self.converters:
                target, pattern = converter.rename_source_key(key)
                if pattern is not None:
                    return target, converter, pattern
        return key, None, None

    def _locate(self, weight: Stored) -> tuple[str, Slot]:
        target, converter, pattern = self._converted(weight.key)
        if target not in self.expected:
            raise ValueError(f"{weight.name} is FP8, but {type(self.model).__name__} has no such weight")
        if converter is None:
            return target, ALL
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            raise ValueError(f"{weight.name} is FP8, and its scales cannot follow {converter.operations}")
        expert = int(EXPERT.split(weight.key)[1])
        return target, (expert, converter.source_patterns.index(pattern))

    def _take_scales(
        self, target: str, weights: dict[Slot, Stored], tensors: dict[str, Stored]
    ) -> dict[Slot, Matrix]:
        if ALL not in weights and f"{target}_scale_inv" in tensors:
            # transformers 5.27 saves the experts' weights one by one, but their scales fused.
            shape = tuple(self.expected[target].shape)
            weights = {ALL: replace(next(iter(weights.values())), name=target, key=target, shape=shape)}
        return {slot: take_matrix(weight, tensors, self.schemes) for slot, weight in weights.items()}

    def _account_for(self, tensor: Stored, layers: Container[str]) -> None:
        """Check a tensor that is neither an FP8 weight nor one of their scales."""
        target, converter, _ = self._converted(tensor.key)
        if target in layers:
            raise ValueError(f"{tensor.name} is {tensor.code}, but the other experts of its layer are FP8")
        if target in self.expected:
            wanted = self.expected[target]
            if wanted.dtype in WIDE and not tensor.code.startswith(("F16", "BF16", "F32", "F64")):
                raise ValueError(f"{tensor.name} is {tensor.code}; fp8dispatch loads e4m3fn, e5m2 or floats")
            if converter is None and tensor.shape != wanted.shape:
                raise ValueError(f"{tensor.name} is {list(tensor.shape)}, not {list(wanted.shape)}")
        elif QUANTIZATION_TENSOR.search(tensor.key):
            if not self._changes_nothing(tensor):
                raise ValueError(
                    f"{tensor.name} is unused: it is no scale that the checkpoint's settings call for, "
                    "or its layer has no FP8 weight"
                )
            self.blueprint.kept[tensor.key] = tensor.read()

    def _changes_nothing(self, tensor: Stored) -> bool:
        if CACHE_SCALE.search(tensor.key):
            return quantizes_cache(self.settings)  # the cache stays in the model's dtype
        neutral = {"zero_point": 0, "input_scale_ub": self.schemes[0].amax_limit}
        value = next((value for suffix, value in neutral.items() if tensor.key.endswith(suffix)), None)
        return value is not None and bool((tensor.read().float() == value).all())

    def _install(self, target: str, weights: dict[Slot, Stored], matrices: dict[Slot, Matrix]) -> None:
        path, _, attribute = target.rpartition(".")
        module, first = self.model.get_submodule(path), next(iter(matrices.values()))
        shape = tuple(self.expected[target].shape)
        if ALL not in weights:
            self._check_complete(weights, shape[0])
        scales = stack_scales(matrices, shape)
        assemblies = {"weight": stack_weights(weights, shape), **scales.tensors}
        empty: dict[str, Any] = {
            name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in assemblies.items()
        }
        if len(shape) == 3:
            if getattr(module, "is_transposed", True):  # or it is not behind the experts interface
                raise ValueError(f"{first.weight.name} is FP8, which {type(module).__name__} cannot hold")
            path = target
            layer: Any = Float8GroupedLinear(**empty, parts=scales.parts, amax_limit=first.scheme.amax_limit)
            experts.install(module, attribute, layer)
        elif reason := self._reason_to_widen(path, target):
            logger.warning("%s is dequantized, since %s", first.weight.name, reason)
            return self._widen(target, first, scales.tensors["weight_scale"])
        else:
            layer = _linear(module, empty, first.scheme)
            self.model.set_submodule(path, layer)
        vars(layer)["_is_hf_initialized"] = True  # or transformers would draw random values for it
        self.blueprint.assemblies |= {f"{path}.{name}": x for name, x in assemblies.items()}

    def _check_complete(self, weights: dict[Slot, Stored], count: int) -> None:
        sample = next(iter(weights.values()))
        patterns = self._converted(sample.key)[1].source_patterns
        for expert, half in set(product(range(count), range(len(patterns)))) ^ set(weights):
            if (expert, half) in weights:
                name = weights[expert, half].name
                raise ValueError(f"{name} is unused: the layer has {count} experts")
            layer = EXPERT.split(sample.name)[0]
            raise ValueError(f"the checkpoint lacks {layer}.{expert}{patterns[half].partition('*')[2]}")

    def _reason_to_widen(self, path: str, target: str) -> str | None:
        tied = self.model.all_tied_weights_keys
        if target in tied or target in tied.values():
            return "its weight is tied"
        module = self.model.get_submodule(path)
        if type(module).forward is not nn.Linear.forward:
            return f"it belongs to a {type(module).__name__}"
        return self.selection.reason_to_leave(path)

    def _widen(self, target: str, matrix: Matrix, scales: Assembly) -> None:
        stored = {x.key: x.read() for x in (matrix.weight, matrix.scale, matrix.input_scale) if x is not None}
        dtype = self.expected[target].dtype
        self.blueprint.widened[target] = Widening(stored[target], scales.gather(stored), stored, dtype)


def _linear(linear: nn.Linear, tensors: dict[str, Tensor], scheme: Scheme) -> nn.Module:
    layer = Float8InferenceLinear.from_quantized(
        tensors["weight"],
        tensors["weight_scale"],
        linear.bias,
        input_scale=tensors.get("input_scale"),
        amax_limit=scheme.amax_limit,
    )
    layer.compute_dtype = linear.weight.dtype
    return layer
