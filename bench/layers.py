"""Times the layers against bf16 and torchao, and measures a training step's memory.

python -m bench.layers --out layers.jsonl

Each case has a process of its own. All compile at once, and each is timed while the others stand still.
"""

import argparse
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn

from bench import processes
from bench.timing import Clock, Work, gpu_clock, typical
from bench.transformer import VOCABULARY, Transformer
from fp8dispatch import GemmConfig, LinearConfig, to_fp8_inference, to_fp8_training
from fp8dispatch.nn.config import RECIPES

STACK = 12  # layers for inference, so that their weights do not stay in L2
TOLERANCE = 0.25  # against bf16. It catches a wrong result; a stack of FP8 layers is off by about 0.13

Converter = Callable[[Any], Any]


class Case(NamedTuple):
    kind: str  # "inference", "training", or "memory" for a transformer of width K and hidden size N
    m: int
    n: int
    k: int
    recipes: tuple[str, ...] = RECIPES


CASES = [
    *(Case("inference", m, 4096, 4096) for m in (1, 16, 128, 4096)),
    *(
        Case("training", *shape, (recipe,))
        for shape in ((2048, 2048, 2048), (4096, 4096, 4096), (16384, 14336, 4096))
        for recipe in RECIPES
    ),
    Case("memory", 8192, 5632, 2048),
    Case("memory", 1024, 5632, 2048),
]


def torchao_inference(model: nn.Module, compiled: bool) -> Any:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    return torch.compile(model, dynamic=False) if compiled else model


def torchao_training(model: nn.Module, recipe: str) -> Any:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    return torch.compile(convert_to_float8_training(model, config=config), dynamic=False)


def converters(case: Case, peer: bool) -> Iterator[tuple[str, Converter]]:
    yield "bf16", lambda model: model
    if case.kind == "inference":
        for scaling in case.recipes:
            yield scaling, functools.partial(to_fp8_inference, scaling=scaling)
        yield "rowwise, fast", functools.partial(to_fp8_inference, fast_accum=True)
        scales = {str(index): 8 / 448 for index in range(STACK)}
        yield "static", functools.partial(to_fp8_inference, scaling="tensorwise", input_scales=scales)
        if peer:
            yield "torchao", functools.partial(torchao_inference, compiled=False)
            yield "torchao, compiled", functools.partial(torchao_inference, compiled=True)
        return
    for recipe in case.recipes:
        plain = LinearConfig.from_recipe(recipe)
        configs = {recipe: plain, f"{recipe}, save_weight": replace(plain, save_weight=True)}
        if case.kind == "training" and recipe != "blockwise":
            fast = GemmConfig(recipe, fast_accum=True)
            configs |= {f"{name}, fast": replace(config, forward=fast) for name, config in configs.items()}
            if peer:
                yield f"torchao {recipe}, compiled", functools.partial(torchao_training, recipe=recipe)
        for name, config in configs.items():
            yield name, functools.partial(to_fp8_training, config=config)


def problem(case: Case, device: str) -> tuple[nn.Module, Callable[[Any], tuple[Tensor, ...]]]:
    """The model in bf16, and the step to run on it or on a converted copy."""
    torch.manual_seed(0)
    with torch.device(device):
        x, grad = (torch.randn(case.m, size, dtype=torch.bfloat16) for size in (case.k, case.n))
        if case.kind == "memory":
            context = min(case.m, 1024)
            tokens = torch.randint(VOCABULARY, (case.m // context, context + 1))
            model: nn.Module = Transformer(case.k, case.n, 4, context).bfloat16()
            return model, lambda net: torch.autograd.grad(net(tokens), list(net.parameters()))[-1:]
        depth = STACK if case.kind == "inference" else 1
        model = nn.Sequential(*(nn.Linear(case.k, case.n, bias=False, dtype=x.dtype) for _ in range(depth)))
    for weight in model.parameters():
        nn.init.normal_(weight, std=case.k**-0.5)
    if case.kind == "inference":
        return model, torch.no_grad()(lambda net: (net(x),))
    x.requires_grad_()
    return model, lambda net: torch.autograd.grad(net(x), (x, *net.parameters()), grad)


def prepare(case: Case, peer: bool, device: str, results: dict[str, dict[str, Any]]) -> dict[str, Work]:
    """Each contender's step, compiled and checked against bf16's. One that fails is noted and left out."""
    model, step = problem(case, device)
    expected, works = step(model), {}
    for name, convert in converters(case, peer):
        try:
            work = functools.partial(step, convert(copy.deepcopy(model)))
            error = max(((x - y).norm() / y.norm()).item() for x, y in zip(work(), expected, strict=True))
            if not error < TOLERANCE:
                raise ValueError(f"it is off by {error:.2f}")
            results[name], works[name] = {"error": error}, work
        except Exception as failure:
            results[name] = {"failure": repr(failure)[:500]}
    return dict(works)


def measure(case: Case, works: dict[str, Work], clock: Clock, results: dict[str, dict[str, Any]]) -> None:
    for name, work in works.items():
        work()
        results[name]["peak_mb"] = clock.peak_bytes(work) / 2**20
    if case.kind == "memory":
        return
    calls = 1 if case.m > 4096 else 4
    layers = calls * (STACK if case.kind == "inference" else 1)

    def repeat(work: Work, wait: bool) -> None:
        for _ in range(calls):
            work()
        if wait:
            clock.wait()

    walls = clock.host_us({name: functools.partial(repeat, work, True) for name, work in works.items()})
    for name, time in typical(walls).items():
        results[name]["eager_us"] = time / layers
    replays = {name: clock.capture(functools.partial(repeat, work, False)) for name, work in works.items()}
    for name, time in typical(clock.device_us(replays)).items():
        results[name]["graph_us"] = time / layers


def run(alone: processes.Turn, case: Case, peer: bool) -> Iterator[processes.Record]:
    results: dict[str, dict[str, Any]] = {}
    with gpu_clock() as clock:
        works = prepare(case, peer, str(torch.cuda.current_stream().device), results)
        with alone():
            try:
                measure(case, works, clock, results)
            except Exception as failure:
                results["timing"] = {"failure": repr(failure)[:500]}
            yield {"case": case._asdict(), "device": torch.cuda.get_device_name(), "results": results}


def table(record: dict[str, Any]) -> str:
    title = "{kind} {m} x {n} x {k}".format(**record["case"])
    return tabulate(
        [{title: name, **values} for name, values in record["results"].items()], "keys", floatfmt=".4g"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kinds", nargs="+", choices=["inference", "training", "memory"])
    parser.add_argument("--m", nargs="+", type=int, help="keep the cases with these M")
    parser.add_argument("--no-torchao", action="store_true")
    parser.add_argument("--seconds", type=float, default=1800, help="after which the run is cut short")
    options = parser.parse_args(arguments)
    cases = [x for x in CASES if x.kind in (options.kinds or [x.kind]) and x.m in (options.m or [x.m])]
    if not cases:
        parser.error("no case passes these filters")
    jobs, done = [(case, not options.no_torchao) for case in cases], []
    for record in processes.run("bench.layers:run", jobs, options.seconds, options.out):
        done.append(record["case"])
        print(table(record), end="\n\n", flush=True)
    if missing := [case for case in cases if case._asdict() not in done]:
        raise SystemExit("\n".join(f"no result for {case}" for case in missing))


if __name__ == "__main__":
    main()
