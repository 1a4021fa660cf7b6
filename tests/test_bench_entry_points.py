"""The benchmark of the entry points, at toy sizes and with a clock that needs no GPU."""

import functools
import itertools

import pytest
import torch

from bench.entry_points import FAMILIES, SIZES, Size, calls, measure
from bench.entry_points import __main__ as command
from bench.timing import gpu_clock
from tests.support import CPU


@pytest.fixture(autouse=True)
def quick(fake_cuda, monkeypatch):
    monkeypatch.setattr(measure, "gpu_clock", functools.partial(gpu_clock, 1))
    monkeypatch.setattr("bench.timing.SCRUB_BYTES", 4)
    monkeypatch.setattr(measure, "CALLS", 1)
    monkeypatch.setattr(torch, "compile", lambda call, **options: call)


@pytest.mark.parametrize("scaling", [size.scaling for size in SIZES.values()])
@pytest.mark.parametrize("name", calls.ENTRIES)
def test_each_counterpart_computes_what_we_do(name, scaling):
    assert measure.Trial(calls.ENTRIES[name], Size(5, 136, 264, scaling), "eager", CPU).failures == {}


def test_a_wrong_result_is_noted_and_not_timed():
    rivals = calls.Rivals(lambda: (torch.ones(2), torch.zeros(2)), lambda: (torch.ones(2), torch.ones(2)))
    trial = measure.Trial(lambda size, device: rivals, Size(1, 1, 1, "rowwise"), "eager", CPU)
    with gpu_clock() as clock:
        trial.capture(clock)
        trial.time(clock)
    assert "off by 1.00" in trial.failures["eager, ours"] and trial.times["graph"].keys() == {"plain"}


def test_the_command_times_everything_in_every_mode(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr(command, "SIZES", {"small": Size(3, 16, 32, "rowwise")})
    monkeypatch.setattr("sys.argv", ["entry_points"])
    command.main()
    rows = capsys.readouterr().out.splitlines()[4:]
    assert sorted(itertools.chain(*FAMILIES)) == sorted(calls.ENTRIES)
    assert [row.count(" / ") for row in rows] == [4] * len(calls.ENTRIES)


def test_the_report_has_the_worst_gap_first_and_names_what_is_missing():
    def record(entry, ours):
        us = {"eager": {"plain": 2}, "graph": {"ours": ours, "plain": 2}}
        return {"entry": entry, "input": "odd", "mode": "eager", "us": us, "failures": {"eager": "broken"}}

    lines = command.report([record("dequantize", 3), record("quantize", 5)]).splitlines()
    assert [x.split()[:3] for x in lines[3:5]] == [["quantize", "odd", "2.50"], ["dequantize", "odd", "1.50"]]
    assert {"quantize, odd, eager: broken", "quantize, odd, compiled: no result"} < set(lines)
