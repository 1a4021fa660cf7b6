"""`fp8dispatch.hf.load` and `save_pretrained`, on every family of checkpoints."""

import json
import re
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8dispatch
from fp8dispatch.hf import load
from fp8dispatch.settings import BACKEND, CHECK
from tests.checkpoints import (
    BF16,
    DEVICE,
    E4M3,
    FAMILIES,
    FP32,
    MODELS,
    MOE_MODELS,
    PROJECTION,
    TOKENS,
    Checkpoint,
    logits,
    read_tensors,
    spread,
    tiny_model,
    transformers,
    typical_error,
)

TOLERANCE = 0.08  # activations are rounded to e4m3, which costs each product about 3%
Q, EXPERT = "model.layers.0.self_attn.q_proj.", "model.layers.1.mlp.experts."


def checkpoint_of(folder, kind="llama", family="block", **changes):
    return Checkpoint(folder, tiny_model(kind, **changes)).quantize(FAMILIES[family])


def assert_same_weights(model, reference, checkpoint):
    real, held = reference.state_dict(), 0
    for name, module in model.named_modules():
        if hasattr(module, "dequantized_weight"):
            wanted = real.get(f"{name}.weight", real.get(name))
            assert torch.equal(module.dequantized_weight(FP32).cpu(), wanted), name
            held += wanted.numel()
    assert held == sum(x.numel() for x in checkpoint.tensors.values() if x.dtype == E4M3)


def assert_saves_the_same(model, checkpoint, **options):
    folder = checkpoint.folder / "saved"
    model.save_pretrained(folder, **options)
    saved = read_tensors(folder)
    assert saved.keys() == checkpoint.tensors.keys()
    for name, wanted in checkpoint.tensors.items():
        assert saved[name].shape == wanted.shape, name
        if "e_score_correction_bias" not in name:  # which transformers widens
            assert saved[name].dtype == wanted.dtype, name
        assert torch.equal(saved[name].float(), wanted.float()), name
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert settings == checkpoint.config["quantization_config"]
    return folder


def assert_round_trip(checkpoint, shards=1):
    model, reference = load(checkpoint.write(shards)), checkpoint.reference()
    assert_same_weights(model, reference, checkpoint)
    ours = logits(model)
    assert typical_error(ours, logits(reference)) < TOLERANCE
    again = load(assert_saves_the_same(model, checkpoint, max_shard_size="500KB"))
    assert torch.equal(logits(again), ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    """DeepSeek-V3 has dense, routed and shared projections."""
    assert_round_trip(checkpoint_of(tmp_path, "deepseek_v3", family), shards=3)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral"])
def test_what_compressed_tensors_writes(tmp_path, kind, preset):
    assert_round_trip(Checkpoint(tmp_path, tiny_model(kind)).compress(preset))


def test_a_trained_model_keeps_its_answers(tmp_path):
    pytest.importorskip("compressed_tensors")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        source = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safe*"]
        )
    except LocalEntryNotFoundError:
        pytest.skip("the hub cannot be reached")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    checkpoint = Checkpoint(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(source))
    model = load(checkpoint.compress("FP8_BLOCK").write(shards=2), dtype=FP32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    ours, theirs = (
        logits(x, prompt["input_ids"])[0].log_softmax(-1) for x in (model, checkpoint.reference())
    )
    assert torch.kl_div(ours, theirs, log_target=True).sum(-1).mean() < 0.05
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=7, do_sample=False)[0])


@pytest.mark.parametrize("family", ["tensor-static", "fbgemm"])
def test_activations_are_scaled_as_the_checkpoint_says(tmp_path, family):
    checkpoint = checkpoint_of(tmp_path, "qwen3_moe", family)
    model, x = load(checkpoint.write(), dtype=FP32), torch.randn(4, 192) * 3000

    def expected(layer, x):
        scale = checkpoint.tensors.get(layer + "input_scale", torch.tensor(1200 / 448))
        return (
            (x * (1 / scale)).clamp(-448, 448).to(E4M3).float()
            * scale
            @ checkpoint.real[layer + "weight"].t()
        )

    halves = [
        torch.cat([expected(f"{EXPERT}{i}.{half}_proj.", x[i]) for half in ("gate", "up")]) for i in range(4)
    ]
    with torch.no_grad():
        dense = model.get_submodule(Q[:-1])(x)
        routed = model.get_submodule(EXPERT + "gate_up_proj")(x, torch.arange(1, 5, dtype=torch.int32))
    for got, wanted in ((dense, expected(Q, x)), (routed, torch.stack(halves))):
        assert (got - wanted).norm() < 1e-3 * wanted.norm()


def test_modelopt_with_a_file_of_its_own_and_cache_scales(tmp_path):
    checkpoint = checkpoint_of(tmp_path, family="modelopt")
    checkpoint.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    del checkpoint.config["quantization_config"]
    folder, settings = checkpoint.write(), {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (folder / "hf_quant_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"hf_quant_config\.json is not valid JSON"):
        load(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}), "utf-8-sig")
    model = load(folder)
    assert_same_weights(model, checkpoint.reference(), checkpoint)
    checkpoint.config["quantization_config"] = settings | {"quant_method": "modelopt"}
    assert torch.equal(logits(load(assert_saves_the_same(model, checkpoint))), logits(model))


def test_groups_of_layers_with_different_schemes(tmp_path):
    def group(target, **weights):
        return {"targets": [target], "weights": {"type": "float", "num_bits": 8} | weights}

    checkpoint = Checkpoint(tmp_path, tiny_model("qwen3_moe"))
    checkpoint.quantize(FAMILIES["fbgemm"], re.compile(r"attn.*proj|lm_head"))
    checkpoint.quantize(FAMILIES["block"]._replace(scale_name="weight_scale"), re.compile(r"1\.mlp\.experts"))
    groups = {
        "rows": group("Linear", strategy="channel"),
        "blocks": group("re:.*experts.*", strategy="block", block_structure=[128, 128]),
    }
    checkpoint.config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert_round_trip(checkpoint)


@pytest.mark.parametrize("suffixes", [("", "_scale_inv"), ("_scale_inv",)], ids=["all", "scales"])
def test_experts_that_are_fused_on_disk(tmp_path, suffixes):
    checkpoint = checkpoint_of(tmp_path, "qwen3_moe", moe_intermediate_size=128)
    for fused, halves in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
        for suffix in suffixes:
            each = [
                [checkpoint.tensors.pop(f"{EXPERT}{i}.{x}.weight{suffix}") for x in halves] for i in range(4)
            ]
            checkpoint.tensors[EXPERT + fused + suffix] = torch.stack([torch.cat(x) for x in each])
    assert_round_trip(checkpoint)


def test_a_quantized_router_gets_its_real_values(tmp_path):
    checkpoint = Checkpoint(tmp_path, tiny_model("mixtral"))
    checkpoint.quantize(FAMILIES["tensor-static"], re.compile(rf"{PROJECTION.pattern}|\.gate\."))
    model, router = load(checkpoint.write()), "model.layers.0.mlp.gate.weight"
    assert torch.equal(model.get_parameter(router), checkpoint.reference().get_parameter(router).to(BF16))
    assert_saves_the_same(model, checkpoint)
    model.get_parameter(router).data.neg_()
    model.save_pretrained(tmp_path / "tuned")
    assert torch.equal(load(tmp_path / "tuned").get_parameter(router), model.get_parameter(router))


def test_a_lora_adapter_trains_and_loads_again(tmp_path):
    peft = pytest.importorskip("peft")
    folder = checkpoint_of(tmp_path, "qwen3_moe").write()
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(folder, dtype=FP32), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    again = load(folder, dtype=FP32)
    again.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(logits(again), logits(model))


def test_a_converted_model_takes_adapters_in_its_own_dtype(tmp_path):
    peft = pytest.importorskip("peft")
    model = fp8dispatch.to_fp8_inference(tiny_model("llama").to(DEVICE))
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    assert {x.dtype for x in model.parameters() if x.requires_grad} == {BF16}
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_a_converted_model_writes_no_checkpoint_that_would_load_without_scales(tmp_path):
    model = fp8dispatch.to_fp8_inference(tiny_model("llama"))
    with pytest.raises(fp8dispatch.UnsupportedError, match="without their scales"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_meta_device(tmp_path):
    model = load(checkpoint_of(tmp_path, "mixtral").write(), device_map="meta")
    assert all(x.is_meta for x in model.state_dict().values())


def test_layers_that_transformers_does_not_build_are_passed_over(tmp_path):
    checkpoint = checkpoint_of(tmp_path, "deepseek_v3")
    extra = {name.replace("layers.1.", "layers.61."): x.clone() for name, x in checkpoint.tensors.items()}
    plain = logits(load(checkpoint.write()))
    checkpoint.tensors |= extra
    assert torch.equal(logits(load(checkpoint.write())), plain)


@pytest.mark.parametrize("dtype", [FP32, torch.float16])
def test_another_dtype_leaves_data_and_scales_alone(tmp_path, dtype):
    checkpoint = checkpoint_of(tmp_path, "mixtral")
    folder, reference = checkpoint.write(), checkpoint.reference()
    for model in (load(folder, dtype=dtype), load(folder).to(dtype)):
        assert {x.dtype for x in model.parameters()} == {dtype, E4M3}
        assert_same_weights(model, reference, checkpoint)
        assert typical_error(logits(model), logits(reference)) < TOLERANCE


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_device_map_with_offloading(tmp_path, monkeypatch, place):
    accelerate = pytest.importorskip("accelerate")
    checkpoint = checkpoint_of(tmp_path, "mixtral", "tensor-static")
    folder = checkpoint.write(shards=2)
    home = 0 if DEVICE == "cuda" else "cpu"
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], home
    )
    if place == home:  # a map with one device is not dispatched, so offload as it is done beside a GPU
        places["model.norm"] = "cpu:0"
        monkeypatch.setattr(
            "transformers.integrations.accelerate.dispatch_model",
            lambda model, **_: accelerate.cpu_offload(model.model.layers[1], "cpu"),
        )
    model = load(folder, device_map=places | {"model.layers.1": place}, offload_folder=tmp_path / "offload")
    model.hf_device_map = getattr(model, "hf_device_map", places)
    assert all(x.is_meta for x in model.model.layers[1].parameters())
    offloaded = model.model.layers[1].self_attn.q_proj
    assert offloaded.weight is offloaded.weight
    assert torch.equal(logits(model), logits(load(folder, device_map={"": home})))
    assert_saves_the_same(model, checkpoint)


def test_no_wide_copy_of_a_quantized_weight_is_made(tmp_path, monkeypatch):
    folder, sizes = checkpoint_of(tmp_path, "qwen3_moe", "tensor").write(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not result.is_meta and result.dtype.itemsize > 1:
                sizes.append(result.numel())
            return result

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    with Watch():
        model = load(folder)
    assert max(sizes) == model.lm_head.weight.numel() < 160 * 192


@pytest.mark.parametrize("kind", MODELS)
def test_generate(tmp_path, kind):
    model = load(checkpoint_of(tmp_path, kind).write(), attn_implementation="eager", use_cache=True)
    tokens = model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    assert tokens.shape == (2, 15)
    assert torch.equal(tokens[:, 12], logits(model)[:, -1].argmax(-1))


def drop(*names):
    return lambda checkpoint: [checkpoint.tensors.pop(name) for name in names]


def put(name, tensor):
    return lambda checkpoint: checkpoint.tensors.update({name: tensor})


def setting(**changes):
    return lambda checkpoint: checkpoint.config["quantization_config"].update(changes)


UP, INT4 = EXPERT + "2.up_proj.", {"g": {"weights": {"type": "int", "num_bits": 4}}}
FAULTS = {
    f"lacks its scale: {Q}weight_scale": drop(Q + "weight_scale"),
    f"lacks its scale: {UP}weight_scale": drop(UP + "weight_scale"),
    f"lacks its scale: {UP}input_scale": drop(UP + "input_scale"),
    f"lacks {UP}weight": drop(UP + "weight", UP + "weight_scale", UP + "input_scale"),
    "lacks model.norm.weight": drop("model.norm.weight"),
    f"{Q}weight_scale_inv is unused": put(Q + "weight_scale_inv", torch.ones(())),
    "lm_head.weight_scale is unused": put("lm_head.weight_scale", torch.ones(())),
    f"{EXPERT}7.up_proj.weight_scale is unused": put(EXPERT + "7.up_proj.weight_scale", torch.ones(())),
    f"{Q}k_scale is unused": put(Q + "k_scale", torch.ones(())),
    f"{Q}weight_zero_point is unused": put(Q + "weight_zero_point", torch.ones(1)),
    "input_scale is unused": setting(activation_scheme="dynamic"),
    f"{Q}weight_scale is [192, 1]": put(Q + "weight_scale", torch.ones(192, 1)),
    f"{UP}input_scale is [2]": put(UP + "input_scale", torch.ones(2)),
    f"{Q}weight_scale is U8": put(Q + "weight_scale", torch.ones((), dtype=torch.uint8)),
    f"{UP}weight_scale holds a scale that is not finite": put(UP + "weight_scale", torch.tensor(torch.nan)),
    f"{Q}input_scale holds a scale that is not finite and positive": put(Q + "input_scale", torch.zeros(())),
    f"{UP}weight is [8, 192]": put(UP + "weight", torch.zeros(8, 192, dtype=E4M3)),
    f"{UP}weight is BF16": put(UP + "weight", torch.zeros(160, 192, dtype=BF16)),
    "lm_head.weight is I8": put("lm_head.weight", torch.zeros(96, 192, dtype=torch.int8)),
    "needs [2, 2]": setting(weight_block_size=[128, 128]),
    "weight_block_size is [128]": setting(weight_block_size=[128]),
    "quant_method is 'awq'": setting(quant_method="awq"),
    "activation_scheme is 'none'": setting(activation_scheme="none"),
    "quant_algo is 'NVFP4'": setting(quant_method="modelopt", quant_algo="NVFP4"),
    "config_groups.g.weights.type is 'int'": setting(quant_method="compressed-tensors", config_groups=INT4),
    "is no FP8 checkpoint": lambda checkpoint: checkpoint.config.pop("quantization_config"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tmp_path, message):
    checkpoint = checkpoint_of(tmp_path, "qwen3_moe", "tensor-static")
    FAULTS[message](checkpoint)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(checkpoint.write())


def test_a_transposed_grid_is_refused(tmp_path):
    checkpoint, name = (
        checkpoint_of(tmp_path, intermediate_size=384),
        "model.layers.0.mlp.up_proj.weight_scale_inv",
    )
    checkpoint.tensors[name] = checkpoint.tensors[name].t()
    with pytest.raises(ValueError, match=re.escape(f"{name} is [2, 3]")):
        load(checkpoint.write())


def test_pickled_weights_are_never_read(tmp_path):
    checkpoint = checkpoint_of(tmp_path)
    folder = checkpoint.write()
    (folder / "model.safetensors").unlink()
    torch.save(checkpoint.tensors, folder / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        load(folder)
    with pytest.raises(ValueError, match="only safetensors"):
        load(folder, use_safetensors=False)


def test_transformers_is_imported_only_on_use():
    script = "import sys, fp8dispatch; fp8dispatch.hf.load; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", MOE_MODELS[0]])
@pytest.mark.parametrize("family", ["tensor-static", "fbgemm", "block"])
def test_generate_on_cutlass_with_every_product_checked(tmp_path, monkeypatch, kind, family):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs SM90")
    monkeypatch.setenv(BACKEND, "cutlass")
    monkeypatch.setenv(CHECK, "1")
    checkpoint = checkpoint_of(tmp_path, kind, family)
    model = fp8dispatch.hf.load(checkpoint.write(), device_map="cuda")
    assert typical_error(logits(model), logits(checkpoint.reference())) < TOLERANCE
    assert model.generate(TOKENS.cuda(), max_new_tokens=3, do_sample=False).shape == (2, 15)


def their_scale(tensors, name):
    if f"{name}_scale_inv" in tensors:
        return tensors[f"{name}_scale_inv"]
    layer, expert, projection, _ = name.rsplit(".", 3)
    if projection in ("down_proj", "w2"):
        return tensors[f"{layer}.down_proj_scale_inv"][int(expert)]
    return tensors[f"{layer}.gate_up_proj_scale_inv"][int(expert)].chunk(2)[projection in ("up_proj", "w3")]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral"])
def test_what_transformers_own_quantizer_writes(tmp_path, kind):
    pytest.importorskip("accelerate")
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 128,
        "attention_bias": False,
    }
    checkpoint = Checkpoint(tmp_path, tiny_model(kind, **sizes))
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "real", quantization_config=transformers.FineGrainedFP8Config(), device_map=DEVICE
    ).save_pretrained(tmp_path / "theirs")
    checkpoint.tensors = read_tensors(tmp_path / "theirs")
    for name, data in checkpoint.tensors.items():
        if data.dtype == E4M3:
            scale = their_scale(checkpoint.tensors, name).view(data.shape[0] // 128, -1)
            checkpoint.real[name] = data.float() * spread(scale, (128, 128), data.shape)
    model, reference = load(tmp_path / "theirs", device_map=DEVICE), checkpoint.reference()
    assert_same_weights(model, reference, checkpoint)
    assert typical_error(logits(model), logits(reference)) < TOLERANCE
