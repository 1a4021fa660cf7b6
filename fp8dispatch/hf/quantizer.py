"""The quantizer through which `from_pretrained` and `save_pretrained` reach a checkpoint's blueprint."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, rename_source_key
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8dispatch.formats import WIDE
from fp8dispatch.hf.blueprint import Blueprint, Builder
from fp8dispatch.hf.checkpoint import open_headers

METHOD = "fp8dispatch"  # transformers allows one quantizer to a name, and has its own for "fp8"


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """A checkpoint's own settings, under our name while it loads."""

    def __init__(self, quant_method: Any, settings: dict[str, Any], key_mapping: Any = None) -> None:
        self.quant_method, self.settings, self.key_mapping = quant_method, settings, key_mapping


class Gather(ConversionOps):
    """Makes one of the model's tensors from the stored ones."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        # A dense weight needs no step, so that offloading to disk can leave it in the checkpoint.
        self.targets = {
            source: target
            for target, assembly in blueprint.assemblies.items()
            if not assembly.is_stored_as(target)
            for source in assembly.sources
        } | {target: target for target in blueprint.widened}

    def __deepcopy__(self, memo: object) -> "Gather":
        return self  # transformers copies a converter for every stored tensor

    def convert(self, input_dict: dict[str, Tensor], full_layer_name: str) -> dict[str, Tensor]:  # type: ignore[override]
        if full_layer_name in self.blueprint.widened:
            device = input_dict[full_layer_name].device
            return {full_layer_name: self.blueprint.widened[full_layer_name].values().to(device)}
        return {full_layer_name: self.blueprint.assemblies[full_layer_name].gather(input_dict)}


class ExactConverter(WeightConverter):
    """Matches whole names, since a pattern such as "up_proj.weight" also matches the weight's scale."""

    def __init__(self, gather: Gather) -> None:
        super().__init__(METHOD, METHOD, [gather])
        self.gather = gather
        self.sources: list[str] = []

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self.gather.targets.get(source_key)
        return (source_key, None) if target is None else (target, METHOD)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        super().add_tensor(target_key, source_key, source_pattern, future)
        self.sources.append(self.gather.blueprint.keys[source_key])

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        tensors = dict(zip(self.sources, self.materialize_tensors()[METHOD], strict=True))
        return self.gather.convert(tensors, layer_name)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Loads and saves FP8 checkpoints. It never quantizes."""

    requires_calibration = True
    is_trainable = True  # gradients pass through the frozen layers, to adapters
    is_compileable = True
    quantization_config: Config

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in WIDE:
            raise ValueError(f"dtype is {dtype}; that of the activations must be bf16, fp16 or fp32")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        transforms = get_model_conversion_mapping(model, self.quantization_config.key_mapping)
        converters = [x for x in transforms if isinstance(x, WeightConverter)]
        renamings: Any = [x for x in transforms if not isinstance(x, WeightConverter)]
        builder = Builder(model, self.quantization_config.settings, converters)
        with open_headers(
            kwargs["checkpoint_files"], lambda x: rename_source_key(x, renamings, [])[0]
        ) as stored:
            self.blueprint = builder.build(stored)
        self.dtypes = {name: x.dtype for name, x in model.named_parameters()}
        read = [*self.blueprint.kept, *(key for x in self.blueprint.widened.values() for key in x.stored)]
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(f"^{re.escape(key)}$" for key in read),
        }

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        return [ExactConverter(Gather(self.blueprint)), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for config in (model.config, model.config.get_text_config(decoder=True)):
            if getattr(config, "quantization_config", None) is not None:
                config.quantization_config = self.quantization_config.settings
        plan = model._get_dtype_plan(model.dtype)
        for name, parameter in model.named_parameters():
            wanted = self.dtypes.get(name, parameter.dtype)
            if parameter.dtype in WIDE and not any(re.search(pattern, name) for pattern in plan):
                # transformers 5.17 leaves a tensor that it renames in the checkpoint's dtype.
                parameter.data = parameter.data.to(wanted)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """The checkpoint's own tensors. transformers then undoes the model's renamings."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        state = model.state_dict()

        def take(name: str) -> Tensor:
            tensor = state.pop(name)
            return load_offloaded_parameter(model, name) if tensor.is_meta else tensor

        for target, assembly in self.blueprint.assemblies.items():
            if not assembly.is_stored_as(target):
                state.update(assembly.scatter(take(target)))
        for target, widening in self.blueprint.widened.items():
            state.update(widening.scatter(target, take(target)))
        return state | self.blueprint.kept, {}
