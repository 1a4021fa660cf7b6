"""The command line."""

import json

import pytest

from fp8dispatch import cli
from fp8dispatch_backends import cache
from tests.support import BACKENDS, SCALINGS
from tests.test_registry import FAULTS, Planted


@pytest.fixture
def run(capsys):
    def run(*argv, status=0):
        assert cli.main(argv) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in argv else printed.out + printed.err

    return run


@pytest.mark.parametrize("command", [[], *([x.__name__.rpartition(".")[2]] for x in cli.COMMANDS)], ids=str)
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: fp8dispatch", *command]))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_demo(run, scaling):
    report = run("demo", "--shape", "70", "200", "336", "--scaling", scaling, "--json")
    assert report["backend"] in BACKENDS
    assert 0 < report["error"] < 3e-3
    assert report["tflops"] == pytest.approx(2 * 70 * 200 * 336 / report["time_us"] / 1e6)


def test_demo_and_info_fail_on_a_wrong_result(run, plant):
    plant("planted", Planted(spoil=lambda out: out.mul_(1.01)))
    assert "The result is wrong" in run("demo", "--shape", "8", "64", "64", "--backend", "planted", status=1)
    assert "relative error" in run("info", status=1)


@pytest.mark.parametrize(
    ("fault", "state"), list(zip(FAULTS.values(), ("declined", "unavailable", "failed"), strict=True))
)
def test_info_gives_each_state_with_its_reason(run, plant, fault, state):
    plant("planted", Planted(**fault[0]))
    report = run("info", "--json", status=int(state == "failed"))
    states = {row["backend"]: row for row in report["devices"][0]["backends"]}
    assert (states["planted"]["state"], states["emulate"]["state"]) == (state, "ready")
    assert fault[1] in states["planted"]["detail"]
    assert {"torch", "fp8dispatch"} <= set(report["versions"])


def test_explain(run, plant):
    report = run("explain", "1", "64", "256", "--target", "sm80", "--a-dtype", "bf16", "--json")
    assert (report["device"], report["preparation"]) == ("A100 (sm80)", ["quantizes a from bfloat16"])
    assert {row["backend"] for row in report["backends"]} == set(BACKENDS)
    assert "to float8_e5m2, blockwise" in run(
        "explain", "8", "256", "256", "--scaling=blockwise", "--out-dtype=e5m2"
    )
    plant("planted", Planted(refusal="it dislikes this shape"))
    assert "it dislikes this shape" in run("explain", "8", "8", "8", "--backend", "planted", status=1)


def test_bad_input_gets_one_plain_line(run, capsys):
    assert run("demo", "--backend", "cublas", status=2).startswith("fp8dispatch: error: unknown backend")
    assert run("explain", "1", "1", "1", "--target", "h100", status=2).count("\n") == 1
    with pytest.raises(SystemExit, match="2"):
        cli.main(["explain", "0", "1", "1"])
    assert "at least 1" in capsys.readouterr().err


def test_cache_clears_only_its_own_files(run, monkeypatch, tmp_path):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    (notes := tmp_path / "notes.txt").touch()
    cache.cached(["key"], lambda: b"binary")
    assert run("cache", "--json")["kernels"] == 1
    assert "removed 1" in run("cache", "clear")
    assert list(tmp_path.iterdir()) == [notes]
