"""`fp8dispatch tune` and `check`, and the ranking that is stored."""

import json
import warnings

import pytest

from fp8dispatch import explain, ranking, versions
from fp8dispatch.device import probe
from fp8dispatch.grid import SCALINGS
from fp8dispatch.ranking import Timing
from tests.support import CPU, Case
from tests.test_cli import run  # noqa: F401
from tests.test_registry import Planted

DEVICE = probe(CPU)


def chosen(m=8, scaling="rowwise", **options):
    return explain(**Case(m, 256, 256, scaling).arguments(), target=CPU, **options).backend


def timing(backend, m, measured_us, scaling="rowwise"):
    return Timing(backend, scaling, m, 256, 256, measured_us, 1.0)


@pytest.fixture
def tuned(plant):
    """The planted backend was measured to be far slower than the reference at 8 rows, rowwise."""
    plant("planted", Planted(device_us=50.0))
    slow, fast = timing("planted", 8, 100.0), timing("planted", 4096, 0.01)
    ranking.store(DEVICE, [slow, fast, timing("planted", 8, 0.01, "blockwise"), timing("emulate", 8, 1.0)])
    return ranking.path(DEVICE)


def test_the_nearest_measurement_decides(tuned):
    assert [chosen(m) for m in (1, 8, 100, 300, 8192)] == ["emulate"] * 3 + ["planted"] * 2
    assert chosen(scaling="blockwise") == chosen(scaling="blocks_of_32") == "planted"
    assert chosen(backend="planted") == "planted"
    assert explain(**Case(8, 256, 256).arguments(), target="cpu").backend == "planted"  # a described device
    assert list(tuned.parent.iterdir()) == [tuned]


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace("100.0", "NaN"), "damaged"),
        (lambda text: text.replace("100.0", '"100"'), "damaged"),
        (edited(timings=[{"backend": "planted"}]), "damaged"),
        (edited(format=2), "has format 2"),
        (edited(stamp=versions.stamp(DEVICE) | {"torch": "1.0"}), r"stale \(torch was 1.0 and is 2"),
    ],
)
def test_a_useless_ranking_is_ignored_with_one_warning_and_left_alone(tuned, spoil, word):
    tuned.write_text(text := spoil(tuned.read_text()))
    with pytest.warns(UserWarning, match=f"{word}.*fp8dispatch tune"):
        assert chosen() == "planted"
    with warnings.catch_warnings(action="error"):
        assert chosen() == "planted"
    assert tuned.read_text() == text


def test_tune_stores_what_it_measured_and_leaves_out_a_wrong_backend(run, plant):  # noqa: F811
    plant("planted", Planted(spoil=lambda out: out.mul_(1.1)))
    report = run("tune", "--shape", "70", "200", "336", "--scaling", "blockwise", "--json", status=1)
    assert [fault.split(",")[0] for fault in report["faults"]] == ["planted"]
    with open(report["path"], encoding="utf-8") as file:
        stored = {x["backend"]: round(x["measured_us"], 1) for x in json.load(file)["timings"]}
    assert "emulate" in stored
    assert report["timings"] == [{"scaling": "blockwise", "M": 70, "N": 200, "K": 336, **stored}]
    assert run("tune", "--reset", "--json")["removed"]
    assert "has no ranking" in run("tune", "--reset")


def test_check_names_the_backend_and_the_case_that_are_wrong(run, plant, monkeypatch):  # noqa: F811
    monkeypatch.setattr("fp8dispatch.commands.check.SHAPES", [(70, 200, 333)])
    monkeypatch.setattr("fp8dispatch.commands.check.LONG_SUMS", [(8, 128, 1024)])
    monkeypatch.setattr(
        "fp8dispatch.commands.check.GRIDS", {x: SCALINGS[x] for x in ("rowwise", "blockwise")}
    )
    plant("planted", Planted(spoil=lambda out: out.mul_(1.01) if out.shape == (8, 128) else out))
    report = run("check", "--shape", "70", "200", "336", "--json", status=1)
    tallies = {x["backend"]: (x["right"], x["wrong"]) for x in report["conformance"]}
    assert (tallies["planted"], tallies["emulate"]) == ((2, 2), (4, 0))
    assert [x.split(": ")[0] for x in report["faults"]] == [
        f"planted, {scaling} (8, 128, 1024) to float32, same_sign" for scaling in ("rowwise", "blockwise")
    ]
