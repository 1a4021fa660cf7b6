"""Trains a small transformer on the source of Python's standard library, in bf16 and in each recipe.

python -m bench.convergence --out curves.jsonl
python -m bench.convergence --read curves.jsonl --plot curves.png
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sysconfig
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

from bench.transformer import Transformer
from fp8dispatch import to_fp8_training
from fp8dispatch.nn.config import RECIPES
from fp8dispatch.settings import BACKEND, CHECK

CONTENDERS = "bf16", *RECIPES
CHECKED_STEPS = 3
HELD_OUT_BATCHES = 16
SMOOTHING = 10  # steps


def text() -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)


def train(recipe: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    """One run, with fp32 parameters under autocast. The seed fixes the start and the order of the text."""
    torch.manual_seed(seed)
    steps, width, device = options.steps, options.width, torch.device(options.device)
    data, length = text(), options.context + 1
    rows = data[: len(data) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows))].to(device).long()
    batches = rows.split(options.batch)[:-1]
    held_out, batches = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]
    model = Transformer(width, 3 * width, options.depth, options.context).to(device)
    if recipe != "bf16":
        to_fp8_training(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    autocast, losses = torch.autocast(device.type, torch.bfloat16), []
    for step in range(steps):
        with mock.patch.dict(
            os.environ, {BACKEND: options.checked, CHECK: "1"} if step < CHECKED_STEPS else {}
        ):
            with autocast:
                loss = model(batches[step % len(batches)])
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad(), autocast:
        final = torch.stack([model(batch) for batch in held_out]).mean().item()
    return {"recipe": recipe, "seed": seed, "held_out": final, "losses": torch.stack(losses).tolist()}


def table(runs: list[dict[str, Any]]) -> str:
    base = {run["seed"]: run["held_out"] for run in runs if run["recipe"] == "bf16"}
    rows = [
        (run["seed"], run["recipe"], run["held_out"], run["held_out"] / base.get(run["seed"], math.nan) - 1)
        for run in runs
    ]
    return tabulate(
        sorted(rows), ["Seed", "Recipe", "Held-out loss", "Against bf16"], "github", ("", "", ".4f", "+.2%")
    )


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # which training does not need

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    curves = {}
    for recipe in (name for name in CONTENDERS if any(run["recipe"] == name for run in runs)):
        mean = [
            statistics.mean(x)
            for x in zip(*(r["losses"] for r in runs if r["recipe"] == recipe), strict=True)
        ]
        curves[recipe] = torch.tensor(mean).unfold(0, SMOOTHING, 1).mean(1)
        steps = range(SMOOTHING, len(mean) + 1)
        loss.plot(steps, curves[recipe], label=recipe, linewidth=1)
        gap.plot(steps, 100 * (curves[recipe] / curves["bf16"] - 1), linewidth=1)
    loss.set(xlabel="step", ylabel="training loss (nats a byte)")
    gap.set(xlabel="step", ylabel="against bf16 (%)")
    loss.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    results = parser.add_mutually_exclusive_group(required=True)
    results.add_argument("--out", type=Path, help="train, and write the runs here")
    results.add_argument("--read", type=Path, help="report earlier runs")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--checked", default="cutlass", help="the backend that the first steps force and check"
    )
    for name, value in {
        "steps": 400,
        "seeds": 2,
        "width": 256,
        "depth": 4,
        "context": 128,
        "batch": 32,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    options = parser.parse_args(arguments)
    if options.out:
        jobs = [(recipe, seed) for seed in range(options.seeds) for recipe in options.recipes]
        with (
            ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool,
            options.out.open("w") as out,
        ):
            for run in as_completed([pool.submit(train, *job, options) for job in jobs]):
                print(json.dumps(run.result()), file=out, flush=True)
    runs = [json.loads(line) for line in (options.out or options.read).read_text().splitlines()]
    print(table(runs))
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
