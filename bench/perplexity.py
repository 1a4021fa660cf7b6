"""A language model's perplexity in each FP8 scaling, and its KL divergence from the original.

python -m bench.perplexity HuggingFaceTB/SmolLM2-135M-Instruct book.txt
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8dispatch import to_fp8_inference
from fp8dispatch.nn.config import RECIPES


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    if len(tokens) < options.windows * options.context:
        parser.error(f"the text has only {len(tokens)} tokens")
    windows = [part[: options.context].to(options.device) for part in tokens.tensor_split(options.windows)]
    original: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    models = {"original": original.to(options.device)}
    models |= {scaling: to_fp8_inference(copy.deepcopy(original), scaling) for scaling in RECIPES}

    sums = {name: torch.zeros(2, dtype=torch.float64) for name in models}
    for window in tqdm(windows, disable=None):
        for name, model in models.items():
            predicted = model(window[None]).logits[0, :-1].float().log_softmax(-1)
            if name == "original":
                reference = predicted
            loss = torch.nn.functional.nll_loss(predicted, window[1:])
            divergence = torch.nn.functional.kl_div(
                predicted, reference, reduction="batchmean", log_target=True
            )
            sums[name] += torch.stack([loss, divergence]).cpu() / len(windows)
    base = sums["original"][0]
    rows = [
        (name, loss.exp(), (loss - base).expm1(), divergence) for name, (loss, divergence) in sums.items()
    ]
    print(
        tabulate(rows, ["Scaling", "Perplexity", "Change", "Mean KL"], "github", ("", ".2f", "+.1%", ".4f"))
    )


if __name__ == "__main__":
    main()
