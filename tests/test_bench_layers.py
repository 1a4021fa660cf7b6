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
