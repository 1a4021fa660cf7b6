"""The benchmarks' processes, which prepare together and are timed alone."""

import json
import multiprocessing
import os
import sys
import time

import pytest

from bench import processes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="processes are suspended by a signal")


def job(alone, role, ticks):
    if role == "never ready":
        while True:
            ticks.value += 1
            time.sleep(0.001)
    if role == "crashes":
        with alone():
            os._exit(1)
    if role == "raises":
        with alone():
            raise ValueError
    for _ in range(2 if role == "watches" else 0):
        while_others_run = ticks.value
        while ticks.value == while_others_run:
            time.sleep(0.001)
        with alone():
            time.sleep(0.2)  # a loaded machine delivers signals late
            before = ticks.value
            time.sleep(0.1)
            yield {"ticks": ticks.value - before}
    yield {"role": role}


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in "OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS":
        monkeypatch.setenv(name, "1")
    ticks = multiprocessing.get_context("spawn").RawValue("q")
    return lambda roles, seconds: processes.run(
        f"{__name__}:job", [(role, ticks) for role in roles], seconds, tmp_path / "out"
    )


def test_the_others_stand_still_during_a_turn_and_go_on_after_it(run, tmp_path):
    records = run(["never ready", "watches"], 120)
    found = [next(records), next(records)]
    assert found == [{"ticks": 0}] * 2
    assert [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()] == found
    records.close()


def test_a_failure_during_a_turn_stops_no_other(run):
    start = time.monotonic()
    assert list(run(["crashes", "raises", "works"], 120)) == [{"role": "works"}]
    assert time.monotonic() - start < 120


def test_a_run_is_cut_short(run):
    before = set(multiprocessing.active_children())
    assert list(run(["never ready"], 0.5)) == []
    for process in set(multiprocessing.active_children()) - before:
        process.join(60)
    assert set(multiprocessing.active_children()) <= before
