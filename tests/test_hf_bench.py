"""The Llama benchmark does the work that it counts."""

import functools

import pytest
import torch

pytest.importorskip("transformers")

from bench.llama import __main__ as driver
from bench.llama import workloads
from tests.support import CPU

TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(workloads, "SHAPES", TINY)
    monkeypatch.setattr(workloads, "DECODED", 5)
    monkeypatch.setattr(workloads, "PREFILL", 16)
    monkeypatch.setattr(workloads, "captured", lambda work: work)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr(workloads, "VOCABULARY", 3200)
    torch.compiler.reset()
    with torch.no_grad():
        yield lambda contender: workloads.build(contender, 2, CPU)


def test_weight_memory_counts_the_scales(build):
    elements, rows = 128 * (128 + 64 + 64 + 128) + 3 * 128 * 256, 128 + 64 + 64 + 128 + 256 + 256 + 128
    assert workloads.weight_bytes(build("bf16")) == 2 * 2 * elements
    assert workloads.weight_bytes(build("rowwise")) == 2 * (elements + 4 * rows)


@pytest.mark.parametrize("row", ["graph decode", "compiled decode"])
def test_decoding_gives_the_tokens_of_generate(build, row):
    model = build("rowwise")
    work = workloads.ROWS[row](model)
    first = work.run().clone()
    assert work.run() == model.generate(first, max_new_tokens=work.tokens, do_sample=False)[0, -1]


def test_prefill_gives_the_logits_of_the_model(build, monkeypatch):
    model, prompt = build("rowwise"), torch.arange(16)[None]
    monkeypatch.setattr(workloads, "_tokens", lambda model, count: prompt)
    assert torch.equal(workloads.prefill(model).run()[0], model(prompt, logits_to_keep=1).logits)


@pytest.mark.parametrize("row", ["compiled decode", "compiled prefill"])
def test_a_deeper_model_compiles_nothing_more(build, row):
    workloads.ROWS[row](build("rowwise")).run()
    with torch.compiler.set_stance("fail_on_recompile"):
        workloads.ROWS[row](workloads.build("rowwise", 3, CPU)).run()


def test_a_failed_row_stops_no_other(build, fake_cuda, in_this_process, monkeypatch, capsys):
    monkeypatch.setitem(workloads.ROWS, "generate", lambda model: 1 / 0)
    options = "--layers 1 --rounds 1 --suites eager --contenders bf16 rowwise"
    monkeypatch.setattr("sys.argv", ["llama", *options.split()])
    driver.main()
    printed = capsys.readouterr().out
    assert printed.count("ZeroDivisionError") == 2
    memory, decode = printed.splitlines()[-2:]
    assert memory.endswith("(0.514x)") and decode.startswith("graph decode") and decode.count("x)") == 2
