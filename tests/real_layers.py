"""Save the bf16 weights and captured inputs of a few linear layers of a real model."""

import argparse

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# K = 576 has a partial last block, and the input of this down_proj has the model's massive outliers.
LAYERS = (
    "0.self_attn.q_proj",
    "5.self_attn.k_proj",
    "11.mlp.down_proj",
    "20.mlp.gate_proj",
    "29.self_attn.o_proj",
)
PROMPT = (
    "A ferry leaves the harbour at 7:40 and crosses 31 km of open water at 18 km/h. It waits 25 minutes, "
    "then returns against the tide at two thirds of that speed. When is it back? Show each step, "
    "write a Python function that does the same sum, and say in French why the way home takes longer."
)


def capture():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    tensors = {}
    for name in LAYERS:

        def record(layer, inputs, name=name):
            tensors[f"{name}.weight"], tensors[f"{name}.input"] = layer.weight.detach(), inputs[0][0].clone()

        model.get_submodule(f"model.layers.{name}").register_forward_pre_hook(record)
    with torch.no_grad():
        model(**tokens)
    return tensors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the safetensors file to write")
    save_file(capture(), parser.parse_args().path)
