"""The choice of a backend, the fallback, `explain` and the run-time check, with planted backends."""

import warnings

import pytest
import torch

from fp8dispatch import MismatchError, UnsupportedError, explain, fp8_gemm, registry
from fp8dispatch.backend import Backend, Missing, Offer
from fp8dispatch.settings import BACKEND, CHECK
from tests.support import BF16, CPU, DEVICE, E4M3, FP16, SCALINGS, Case, Problem


class Planted(Backend):
    """The reference under another name, first in line, with whatever fault it is given."""

    preference = 0

    def __init__(self, refusal=None, lack=None, broken=False, spoil=None, device_us=0.0):
        self.refusal, self.lack, self.broken, self.spoil, self.device_us = (
            refusal,
            lack,
            broken,
            spoil,
            device_us,
        )
        self.reference, self.builds, self.launches = registry.backends()["emulate"], 0, 0

    def missing(self, device):
        return self.lack

    def needs(self, request, device):
        if self.refusal:
            raise UnsupportedError(self.refusal)
        return self.reference.needs(request, device)

    def gemm(self, request, device):
        def launch(*arguments):
            self.launches += 1
            self.reference.gemm(request, device)[0].build()(*arguments)
            if self.spoil:
                self.spoil(arguments[5])

        def build():
            self.builds += 1
            if self.broken:
                raise OSError("the compiler is on fire")
            return launch

        return [Offer("planted kernel", self.device_us, 0.0, build, "in one wave")]


def run(m=4, **options):
    problem = Problem(Case(m, 24, 32), CPU)
    problem.check(fp8_gemm(**problem.arguments(**options)))


def explained(**options):
    return explain(**Case(4, 24, 32).arguments(), **{"target": CPU} | options)


@pytest.mark.parametrize(
    ("argument", "variable", "chosen"),
    [
        (None, "", "planted"),
        (None, "  ", "planted"),
        (None, "Auto", "planted"),
        (None, " EMULATE ", "emulate"),
        (" Emulate", "", "emulate"),
        ("planted", "emulate", "planted"),
        ("auto", "emulate", "planted"),
        ("emulate", "nonsense", "emulate"),
    ],
)
def test_precedence(plant, monkeypatch, argument, variable, chosen):
    plant("planted", backend := Planted())
    monkeypatch.setenv(BACKEND, variable)
    run(backend=argument)
    assert backend.launches == (chosen == "planted")
    assert explained(backend=argument).backend == chosen


def test_a_change_of_the_variable_takes_effect_at_the_next_call(plant, monkeypatch):
    plant("planted", backend := Planted())
    for variable, launches in [("", 1), ("emulate", 1), ("", 2)]:
        monkeypatch.setenv(BACKEND, variable)
        run()
        assert backend.launches == launches
    assert backend.builds == 1
    monkeypatch.setenv(BACKEND, "cublas")
    with pytest.raises(ValueError, match="unknown backend 'cublas'"):
        run()


FAULTS = {
    "declines": ({"refusal": "it dislikes this shape"}, "it dislikes this shape"),
    "lacks a package": (
        {"lack": Missing("there is no compiler", "pip install compiler")},
        "pip install compiler",
    ),
    "fails to build": ({"broken": True}, "the compiler is on fire"),
}


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_forced_backend_never_falls_back(plant, monkeypatch, fault, reason):
    plant("planted", Planted(**fault))
    arguments = Problem(Case(4, 24, 32), CPU).arguments()
    with pytest.raises(UnsupportedError, match=reason):
        fp8_gemm(**arguments, backend="planted")
    monkeypatch.setenv(BACKEND, "planted")
    with pytest.raises(UnsupportedError, match=reason):
        fp8_gemm(**arguments)
    assert arguments["out"].isnan().all()
    assert explained().backend is None
    assert reason in str(explained())


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_the_automatic_choice_goes_on_and_warns_once_of_what_can_be_mended(plant, fault, reason):
    plant("planted", backend := Planted(**fault))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for m in (4, 5, 6):
            run(m)
    assert [reason in str(warning.message) for warning in caught] == [True] * ("refusal" not in fault)
    assert backend.builds <= 1
    assert explained().backend not in ("planted", None)


def test_estimates_decide_only_on_a_timed_device(plant):
    plant("fast", Planted())
    plant("slow", Planted(device_us=1e6))
    assert explained(target="sm90").backend == "fast"
    assert explained(target="sm120").backend == "slow"


def test_explain_builds_nothing_and_shows_every_backend(plant):
    plant("planted", backend := Planted(lack=Missing("there is no compiler", "pip install compiler")))
    x, w = torch.ones(1, 256, dtype=BF16), torch.ones(256, 200, dtype=BF16)
    explanation = explain(x, w, scaling="blockwise", target="sm90")
    assert (explanation.backend, backend.builds) == ("planted", 0)  # a target has all its packages
    assert {row["backend"] for row in explanation.rows()} == set(registry.backends())
    for words in (
        "(1, 200, 256)",
        "blockwise",
        "sm90",
        "quantizes a",
        "planted kernel in one wave",
        "slower",
    ):
        assert words in str(explanation)


def test_explain_shows_copies():
    assert "widens scale_a" in str(explain(**Case(4, 24, 32, scale_dtype=BF16).arguments(), target="cpu"))


SPOILERS = {
    "one element": lambda out: out[3, 7].copy_(out[3, 7].float() + 400),
    "a lost scale": lambda out: out[:, 128:].copy_(out[:, 128:].float() / 2),
    "NaN": lambda out: out[1, 1].copy_(torch.tensor(torch.nan)),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("out_dtype", [BF16, E4M3], ids=str)
def test_the_check_catches_a_wrong_backend(plant, monkeypatch, spoil, out_dtype):
    plant("planted", Planted(spoil=spoil))
    arguments = Problem(Case(8, 200, 320, "blockwise", out_dtype=out_dtype, values="normal")).arguments()
    fp8_gemm(**arguments, backend="planted")
    monkeypatch.setenv(CHECK, "1")
    with pytest.raises(MismatchError, match=r"'planted' \(planted kernel\) differs from 'emulate'"):
        fp8_gemm(**arguments, backend="planted")


@pytest.mark.parametrize(
    "case",
    [
        *(Case(70, 200, 336, scaling, out_dtype=BF16, bias=BF16, values="normal") for scaling in SCALINGS),
        Case(70, 200, 336, out_dtype=FP16, accumulate=True, a="transposed", out="stepped", scale_dtype=BF16),
        Case(70, 200, 336, "tensorwise", out_dtype=E4M3, scale_dtype=float),
        Case(70, 200, 4096, out_dtype=BF16, values="same_sign", fast_accum=True),
        Case(5, 16, 0, bias=BF16),
    ],
    ids=str,
)
def test_the_check_passes_right_results(monkeypatch, case):
    monkeypatch.setenv(CHECK, "1")
    problem = Problem(case)
    problem.check(fp8_gemm(**problem.arguments()))


def test_the_check_bears_cancellation_outliers_and_nan(monkeypatch):
    monkeypatch.setenv(CHECK, "1")
    a, b = torch.full((16, 128), 2.5), torch.full((16, 128), 3.0)
    a[:, 0] = b[:, 0] = 256  # the short accumulator drops every other product beside this one
    a[1, 1], b[:, 1], a[2, 5] = -256, 256, torch.nan
    a[3:, 1] = 0
    result = fp8_gemm(a.to(E4M3).to(DEVICE), b.to(E4M3).to(DEVICE).t(), 1.0, 1.0)
    assert result.isnan().any(1).tolist() == [row == 2 for row in range(16)]


def test_the_check_variable_is_not_guessed(monkeypatch):
    monkeypatch.setenv(CHECK, "maybe")
    with pytest.raises(ValueError, match="set it to 1 or 0"):
        run()
