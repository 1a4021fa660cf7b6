"""The Llama benchmark does the work that it counts."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers")

from bench.llama import __main__ as driver
from bench.llama import worker, workloads

TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(workloads, "SHAPES", TINY)
    monkeypatch.setattr(workloads, "DECODED", 5)
    monkeypatch.setattr(workloads, "PREFILL", 16)
    monkeypatch.setattr(workloads, "captured", lambda work: work)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with torch.no_grad():
        yield lambda contender: workloads.build(contender, 1, "cpu")


def test_weight_memory_counts_the_scales(build):
    elements, rows = 128 * (128 + 64 + 64 + 128) + 3 * 128 * 256, 128 + 64 + 64 + 128 + 256 + 256 + 128
    assert workloads.weight_bytes(build("bf16")) == 2 * elements
    assert workloads.weight_bytes(build("rowwise")) == elements + 4 * rows


@pytest.mark.parametrize("row", ["graph decode", "compiled decode"])
def test_decoding_gives_the_tokens_of_generate(build, row):
    model = build("rowwise")
    work = workloads.ROWS[row](model)
    first = work.run().clone()
    assert work.run() == model.generate(first, max_new_tokens=work.tokens, do_sample=False)[0, -1]


def test_prefill_is_causal(build):
    model = build("rowwise")
    prompt = torch.arange(16)[None]
    wanted = model(prompt).logits
    assert workloads.prefill(model).run()[0].isfinite().all()
    assert torch.equal(model(prompt).logits, wanted)


def test_a_failed_contender_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(driver, "ProcessPoolExecutor", lambda count, context: ThreadPoolExecutor(count))
    monkeypatch.setattr(worker, "build", lambda contender, layers: {"bf16": 4e9, "rowwise": 2e9}[contender])
    for name in ("prepare", "measure"):
        monkeypatch.setattr(worker, name, lambda row: 100.0)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("sys.argv", ["llama", "--compiled-layers", "4", "--out", str(tmp_path / "out")])
    driver.main()
    rows = {x["row"]: x for x in map(json.loads, (tmp_path / "out").read_text().splitlines())}
    assert rows["build"]["contender"] == "torchao"
    assert [rows[name]["layers"] for name in workloads.ROWS] == [32, 32, 4, 4]
    assert "rowwise 2.00 (0.500x)" in capsys.readouterr().out
