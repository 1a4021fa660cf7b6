"""The layers' benchmarks, at toy sizes."""

import argparse

import pytest

from bench import convergence, layers
from bench.timing import gpu_clock
from fp8dispatch.nn.config import RECIPES
from tests.support import DEVICE


@pytest.mark.parametrize("kind", ["inference", "training", "memory"])
def test_every_contender_agrees_with_bf16(kind):
    results = {}
    works = layers.prepare(layers.Case(kind, 16, 64, 64, ("rowwise",)), False, str(DEVICE), results)
    assert works.keys() == results.keys() > {"bf16", "rowwise"}, results
    assert results["rowwise"]["error"] > results["bf16"]["error"]


def test_the_command_times_the_chosen_cases(fake_cuda, in_this_process, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(layers, "CASES", [layers.Case("training", m, 64, 64, ("rowwise",)) for m in (16, 32)])
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "none")
    arguments = ["--out", str(tmp_path / "out"), "--no-torchao", "--m", "32"]
    layers.main(arguments)
    printed = capsys.readouterr().out
    assert "training 32 x 64 x 64" in printed and "graph_us" in printed
    assert "training 16" not in printed and "failure" not in printed

    monkeypatch.setattr("bench.processes.run", lambda *job: [])  # its process has crashed
    with pytest.raises(SystemExit, match=r"no result for .*m=32"):
        layers.main(arguments)


@pytest.mark.gpu
def test_a_transformer_needs_no_more_memory_than_in_bf16():
    case, results = layers.Case("memory", 4096, 1408, 512), {}
    with gpu_clock() as clock:
        layers.measure(case, layers.prepare(case, False, "cuda", results), clock, results)
    assert all(results[recipe]["peak_mb"] <= results["bf16"]["peak_mb"] for recipe in RECIPES), results


def test_each_recipe_learns_as_bf16_does():
    options = argparse.Namespace(
        steps=12, width=64, depth=1, context=32, batch=4, device=str(DEVICE), checked=""
    )
    base, *runs = (convergence.train(recipe, 0, options) for recipe in ("bf16", *RECIPES))
    assert base["held_out"] < 0.95 * base["losses"][0]
    for run in runs:
        assert (
            run["held_out"] == pytest.approx(base["held_out"], rel=0.01) and run["losses"] != base["losses"]
        )
    assert "blockwise" in convergence.table([base, *runs])
