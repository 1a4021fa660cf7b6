"""Tiny models, and FP8 checkpoints of them in each family's spelling, written without fp8dispatch."""

import json
import re
import shutil
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

transformers = pytest.importorskip("transformers")

E4M3, BF16, FP32, E8M0 = torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float8_e8m0fnu
PROJECTION = re.compile(r"(_proj|_mqa|\.w[123])\.weight$")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))

# Sizes that leave partial blocks. Each half of the experts' gate and up weight ends inside a block.
COMMON = {"vocab_size": 96, "hidden_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON |= {"num_key_value_heads": 4, "intermediate_size": 160, "bos_token_id": 1, "eos_token_id": None}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 160}
MODELS = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4, "intermediate_size": 256},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {
        "q_lora_rank": 64,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
}
MOE_MODELS = [name for name in MODELS if name != "llama"]


def tiny_model(kind, dtype=BF16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | MODELS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


class Family(NamedTuple):
    settings: dict
    block: tuple  # None is the whole axis
    scale_name: str = "weight_scale"
    stored: object = lambda scale: scale
    input_name: str | None = None
    dtype: torch.dtype = FP32


def fp8(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic"} | settings


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "exclude_modules": ["lm_head"]}


BLOCKS, STATIC, INVERSE = (
    fp8(weight_block_size=[128, 128]),
    fp8(activation_scheme="static"),
    "weight_scale_inv",
)
FAMILIES = {
    "block": Family(BLOCKS, (128, 128), INVERSE),
    "block-bf16": Family(BLOCKS, (128, 128), INVERSE, dtype=BF16),
    "block-e8m0": Family(BLOCKS | {"scale_fmt": "ue8m0"}, (128, 128), INVERSE, dtype=E8M0),
    "block-bytes": Family(
        BLOCKS | {"scale_fmt": "ue8m0"}, (128, 128), INVERSE, lambda x: x.view(torch.uint8), dtype=E8M0
    ),
    "block-48x96": Family(fp8(weight_block_size=[48, 96]), (48, 96), INVERSE),
    "tensor": Family(fp8(), (None, None), stored=torch.squeeze),
    "tensor-static": Family(STATIC, (None, None), stored=torch.squeeze, input_name="input_scale"),
    "tensor-inverse": Family(STATIC, (None, None), INVERSE, torch.squeeze, "activation_scale"),
    "fbgemm": Family({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, None)),
    "modelopt": Family(modelopt("FP8"), (None, None), stored=torch.squeeze, input_name="input_scale"),
    "modelopt-row": Family(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, None), stored=torch.flatten),
    "modelopt-block": Family(modelopt("fp8_pb_wo"), (128, 128), stored=lambda x: x[:, None, :, None]),
}


def block_maxima(weight, block):
    size = [step or whole for step, whole in zip(block, weight.shape, strict=True)]
    return nn.functional.max_pool2d(weight.float().abs()[None], size, ceil_mode=True)[0]


def spread(grid, block, shape):
    for axis, step in enumerate(block):
        grid = grid.float().repeat_interleave(step or shape[axis], axis)
    return grid[: shape[0], : shape[1]]


def uneven(maxima):
    """Scales that differ between neighbours, so that one in the wrong place shows."""
    return maxima / 448 * torch.empty_like(maxima).uniform_(0, 3).exp2()


class Checkpoint:
    """`tensors` and `config` can be edited before `write`. `real` holds the dequantized weights."""

    def __init__(self, folder, model):
        self.folder = folder
        model.save_pretrained(folder / "real")
        self.real = read_tensors(folder / "real")
        self.tensors = dict(self.real)
        self.config = json.loads((folder / "real/config.json").read_text())

    def quantize(self, family, pattern=PROJECTION):
        self.config["quantization_config"] = dict(family.settings)
        for name in filter(pattern.search, list(self.real)):
            weight, layer = self.real[name], name.removesuffix("weight")
            scale = uneven(block_maxima(weight, family.block))
            scale = (scale.log2().ceil().exp2() if family.dtype == E8M0 else scale).to(family.dtype)
            each = spread(scale, family.block, weight.shape)
            self.tensors[name] = (weight / each).clamp(-448, 448).to(E4M3)
            self.tensors[layer + family.scale_name] = family.stored(scale)
            self.real[name] = self.tensors[name].float() * each
            if family.input_name:
                self.tensors[layer + family.input_name] = torch.empty(()).uniform_(0.02, 0.05)
        return self

    def compress(self, preset):
        """Let compressed-tensors write the weights, scales and settings, with a Linear for each expert."""
        library = pytest.importorskip("compressed_tensors")
        layers = nn.Module()
        for name in filter(PROJECTION.search, self.real):
            *parents, leaf, _ = name.split(".")
            parent = layers
            for step in parents:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = getattr(parent, step)
            parent.add_module(leaf, nn.Linear(*self.real[name].shape[::-1], bias=False, device="meta"))
            getattr(parent, leaf).weight = nn.Parameter(self.real[name].clone())
        config = library.quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
        library.quantization.apply_quantization_config(layers, config)
        block = {"FP8": (None, None), "FP8_DYNAMIC": (1, None), "FP8_BLOCK": (128, 128)}[preset]
        linears = {name: x for name, x in layers.named_modules() if isinstance(x, nn.Linear)}
        for x in linears.values():
            x.weight_scale.data.copy_(uneven(block_maxima(x.weight.data, block)).view_as(x.weight_scale))
            if hasattr(x, "input_scale"):
                x.input_scale.data.fill_(0.03)
        compressor = library.ModelCompressor.from_pretrained_model(layers)
        compressor.compress_model(layers)
        compressor.update_config(self.folder)
        self.config |= json.loads((self.folder / "config.json").read_text())
        self.tensors |= layers.state_dict()
        for name in linears:
            data, scale = self.tensors[f"{name}.weight"], self.tensors[f"{name}.weight_scale"]
            assert data.dtype == E4M3
            self.real[f"{name}.weight"] = data.float() * spread(torch.atleast_2d(scale), block, data.shape)
        return self

    def write(self, shards=1):
        """The folder of the FP8 checkpoint. Shards part weights from their scales."""
        folder = self.folder / "fp8"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        where = {name: files[index % shards] for index, name in enumerate(sorted(self.tensors))}
        for file in files:
            own = {name: x.contiguous() for name, x in self.tensors.items() if where[name] == file}
            save_file(own, folder / file, {"format": "pt"})
        if shards > 1:
            index = {"metadata": {}, "weight_map": where}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    def reference(self):
        """transformers' own model of the dequantized weights, in fp32."""
        real = {name: x.float() for name, x in self.real.items()}
        save_file(real, self.folder / "real/model.safetensors", {"format": "pt"})
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.folder / "real", dtype=FP32, experts_implementation="eager"
        )


def read_tensors(folder):
    return {name: x.clone() for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


@torch.no_grad()
def logits(model, tokens=TOKENS):
    device = "cpu" if model.device.type == "meta" else model.device
    return model(tokens.to(device)).logits.float().cpu()


def typical_error(got, wanted):
    """The median over tokens, since rounding can send the odd token to another expert."""
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median().item()
