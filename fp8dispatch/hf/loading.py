"""`load`: find a checkpoint's settings, and hand it to `from_pretrained` with our quantizer."""

import copy
import json
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import cached_file

from fp8dispatch.formats import OCP
from fp8dispatch.hf.grouped_linear import Float8GroupedLinear
from fp8dispatch.hf.quantizer import METHOD
from fp8dispatch.hf.schemes import read_schemes
from fp8dispatch.nn.inference import Float8InferenceLinear

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
CODE_OPTIONS = ("trust_remote_code", "code_revision")
REFUSED = {
    "quantization_config": "the checkpoint's own settings are used",
    "gguf_file": "only safetensors are read",
    "state_dict": "only safetensors are read",
    "tp_plan": "FP8 layers are not split across ranks; device_map spreads whole layers",
    "distributed_config": "FP8 layers are not split across ranks; device_map spreads whole layers",
}
FP8_LAYERS = Float8InferenceLinear, Float8GroupedLinear
MODELOPT_FILE = "hf_quant_config.json"


def load_pretrained(path: str, options: dict[str, Any]) -> Any:
    for name, reason in REFUSED.items():
        if options.pop(name, None) is not None:
            raise ValueError(f"load takes no {name}: {reason}")
    if options.pop("use_safetensors", True) is False:
        raise ValueError("load takes no use_safetensors=False: only safetensors are read")
    hub = _take(options, *HUB_OPTIONS)
    ours = _take(options, *CODE_OPTIONS)
    ours.setdefault("trust_remote_code", False)
    dtypes = _take(options, "dtype", "torch_dtype")
    wants_info = options.pop("output_loading_info", False)

    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        config = copy.deepcopy(given)
    else:  # options that name a field of the config override it
        config, options = AutoConfig.from_pretrained(
            given or path, return_unused_kwargs=True, **hub, **ours, **options
        )
    holders = [x for x in (config, config.get_text_config(decoder=True)) if _has_settings(x)]
    settings = _settings(holders[0].quantization_config if holders else None, path, hub)
    read_schemes(settings)  # an unknown scheme is refused before the weights are downloaded
    for holder in (config, *holders):
        holder.quantization_config = {
            "quant_method": METHOD,
            "settings": settings,
            "key_mapping": options.get("key_mapping"),
        }

    options.setdefault("use_kernels", False)  # they are code from the hub
    options |= hub | ours | dtypes | {"config": config, "use_safetensors": True, "output_loading_info": True}
    with register_module_parameter_registration_hook(_freeze_fp8):
        loaded: Any = AutoModelForCausalLM.from_pretrained(path, **options)
    if missing := sorted(loaded[1]["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {', '.join(missing[:8])}{' and more' * (len(missing) > 8)}")
    return loaded if wants_info else loaded[0]


def _freeze_fp8(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """transformers asks for gradients of all that it loads, and offloads it before the quantizer runs."""
    if parameter is not None and parameter.dtype in OCP and isinstance(module, FP8_LAYERS):
        parameter.requires_grad_(False)


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _has_settings(config: PreTrainedConfig) -> bool:
    return getattr(config, "quantization_config", None) is not None


def _settings(in_config: Any, path: str, hub: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config`, with ModelOpt's older spellings brought to its present one."""
    if in_config is not None:
        settings = in_config if isinstance(in_config, dict) else in_config.to_dict()
    elif file := cached_file(path, MODELOPT_FILE, _raise_exceptions_for_missing_entries=False, **hub):
        try:
            settings = json.loads(Path(file).read_bytes())
        except ValueError as fault:
            raise ValueError(f"{file} is not valid JSON: {fault}") from None
    else:
        raise ValueError(
            f"{path} is no FP8 checkpoint: its config.json has no quantization_config, and there is no "
            f"{MODELOPT_FILE}. Load it with transformers and call fp8dispatch.to_fp8_inference"
        )
    settings = {name: x for name, x in settings.items() if name != "quantization"} | settings.get(
        "quantization", {}
    )
    return {"quant_method": "modelopt"} | settings if "quant_algo" in settings else settings
