"""The benchmark on a CPU: CUDA's graphs and events, and the peers' libraries, are replaced."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench import __main__ as command
from bench import cases, contenders, measure, peers, precompile, report, results, startup, targets, timing
from bench.cases import Case
from bench.entry import Contender, Kernel
from bench.operands import Operands, copies
from bench.results import Record
from fp8dispatch import dequantize, quantize, registry
from fp8dispatch.backend import Offer
from fp8dispatch_backends.emulate import Emulate

CPU = torch.device("cpu")
ROOT = Path(__file__).parent.parent
N, K = 256, 640  # five blocks along K, which torch takes only when padded


def product(a, scale_a, w, scale_w, dtype=torch.bfloat16):
    return (dequantize(a, scale_a, torch.float32) @ dequantize(w, scale_w, torch.float32).t()).to(dtype)


class Mslk:
    """Takes scales only as MSLK does, and its tensorwise kernel loses part of a growing sum."""

    def f8f8bf16(self, a, w, scale, use_fast_accum):
        return product(a, scale, w, 1.0)

    def f8f8bf16_tensorwise(self, a, w, scale, use_fast_accum):
        assert isinstance(scale, float)
        result = product(a, scale, w, 1.0)
        return torch.where(result > K / 2, 0.97 * result, result)

    def f8f8bf16_rowwise(self, a, w, x_scale, w_scale, bias=None, use_fast_accum=True):
        return product(a, x_scale[:, None], w, w_scale[:, None])

    def f8f8bf16_groupwise(self, a, w, x_scale, w_scale):
        assert x_scale.is_contiguous() and w_scale.is_contiguous()
        return product(a, x_scale.t(), w, w_scale.t())

    def triton_quantize_fp8_row(self, x):
        data, scale = quantize(x, "row")
        return data, scale.flatten()

    def triton_quantize_fp8_tensor(self, x):
        data, scale = quantize(x, "tensor")
        return data, scale.view(())

    def triton_quantize_fp8_group(self, x, size, k_major):
        data, scale = quantize(x, (1, size))
        return data, scale if k_major else scale.t().contiguous()


def deep_gemm_nt(a, b, d, c, recipe, compiled_dims):
    assert a[1].stride(0) == 1 and (b[1].stride(0) == 1 if recipe else b[1].is_contiguous())
    d.copy_(product(*a, *b, torch.float32) + (0 if c is None else c))


def old_scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum):
    assert a.stride(1) == b.stride(0) == 1
    return product(a, scale_a, b.t(), scale_b.t(), out_dtype)


def new_scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, output_dtype=torch.bfloat16):
    assert scale_a.stride(0) == scale_b.stride(0) == 1
    if recipe_b != recipe_a:
        assert len(scale_b) % 4 == 0
        scale_b = scale_b[: scale_a.shape[1]].t()
    return product(a, scale_a, b.t(), scale_b, output_dtype)


@pytest.fixture
def no_gpu(fake_cuda, monkeypatch):
    monkeypatch.setattr(timing, "REPLAY_US", 1)
    monkeypatch.setattr(measure, "HOST_CALLS", 2)
    monkeypatch.setattr("bench.floor.read", lambda *arguments: None)

    deep_gemm = SimpleNamespace(set_pdl=bool, fp8_gemm_nt=deep_gemm_nt)
    monkeypatch.setattr(peers, "_imported", lambda name: deep_gemm if name == "deep_gemm" else Mslk())
    monkeypatch.setattr(torch.ops, "mslk", Mslk(), raising=False)
    monkeypatch.setattr(torch, "_scaled_mm", old_scaled_mm)
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", new_scaled_mm)
    monkeypatch.setattr(torch, "addmm", lambda c, a, b, out_dtype, out: out.add_(a.float() @ b.float()))


@pytest.fixture
def run(no_gpu, monkeypatch, tmp_path):
    """Runs the command on small shapes, and gives its records."""
    small = {
        "baseline": [
            *cases.sweep("baseline", [(N, K)], (1, 32)),
            Case("baseline", 2048, 32, K, "rowwise", True),
        ],
        "heldout": cases.sweep("heldout", [(N, 512)], [33]),
        "wgrad": [Case("wgrad", 64, N, K, "groupwise", form="accumulate")],
        "spaced": cases.sweep("spaced", [(N, K)], [16], "spaced"),
        "bf16": cases.sweep("bf16", [(N, K)], [16], "from bf16"),
        "cliffs": [
            Case("cliffs", m, N, k, "blockwise", form=form, base=(16, N, K))
            for m, k, form in [
                (17, K, "plain"),
                (16, K + 1, "plain"),
                (16, K, "row-major b"),
                (16, K, "misaligned"),
            ]
        ],
        "host": cases.SUITES["host"](0),
        "kernels": [Case("kernels", 128, N, K, "rowwise")],
        "first": [],
    }
    monkeypatch.setattr(cases, "SUITES", {name: lambda _, x=list(x): x for name, x in small.items()})
    path = tmp_path / "new folder" / "results.jsonl"

    def run(arguments=""):
        command.main(
            [*f"--device cpu --workers 0 --rotation-mb 0.3 --rounds 3 {arguments} --out".split(), str(path)]
        )
        return results.load([path])[1]

    run.path = path
    return run


def test_whole_run_and_its_report(run, tmp_path):
    records = run()
    assert len(records) == 25
    ours = registry.backends().keys() - {"emulate"}
    failed = {
        (name, result["failure"][:30])
        for record in records
        for name, result in record.results.items()
        if "failure" in result and name not in ours
    }
    assert failed == {
        ("mslk/tensorwise", "wrong: it does not promote its"),
        ("mslk", "refused: above 16 rows its ker"),
    }
    first = records[0].results
    assert first["scaled_mm"]["us"] == 500 and first["scaled_mm"]["calls"] == 2
    assert first["auto"]["backend"] in registry.backends() and first["auto"]["error"] < 3e-3
    assert records[0].best("floor") and not records[1].best("floor")
    assert all(record.best("auto") for record in records if record.case.suite != "kernels")

    page = tmp_path / "results.md"
    report.main([str(run.path), "--markdown", str(page)])
    text = page.read_text()
    assert all(f"| {record.case} " in text for record in records)
    assert "Weight gradient" in text and "does not promote" in text and "at the median" in text


def test_plot(run, tmp_path):
    pytest.importorskip("matplotlib")
    run("--suites baseline heldout --contenders auto scaled_mm")
    page, picture = tmp_path / "results.md", tmp_path / "speedup.png"
    report.main([str(run.path), "--markdown", str(page), "--plot", str(picture)])
    assert "](speedup.png)" in page.read_text() and picture.read_bytes().startswith(b"\x89PNG")


def test_distinct_kernels_are_counted(plant):
    class Tiled(Emulate):
        preference, is_reference = 1, False

        def gemm(self, request, device):
            return [Offer(min(request.m // 50, 2), 1, 1, None, schedule=request.m)]

    plant("tiled", Tiled())
    found = startup.kernel_counts(Case("kernels", 300, N, K, "rowwise"), contenders.choose(["tiled"]), "sm90")
    assert found == {"tiled": {"role": "backend", "kernels": 3}}


def test_offers_are_timed_with_their_estimates(run):
    for record in run("--offers emulate --suites wgrad baseline --m 32 64"):
        assert record.results
        for result in record.results.values():
            assert result["role"] == "offer" and result["us"] > 0 and result["estimate_us"] > 0
        assert "estimate" in report.offers([record])


def test_a_killed_run_resumes(run):
    run("--suites baseline --m 1 --contenders bf16")
    run.path.write_text(run.path.read_text()[:-20])
    assert len(results.load([run.path])[1]) == 2
    records = run("--suites baseline --m 1 --contenders auto --resume")
    assert [list(record.results) for record in records] == [["bf16"], ["bf16"], ["auto"]]


@pytest.mark.parametrize(("arguments", "named"), [("--skip cublas", "'cublas'"), ("--m 7", "no case")])
def test_bad_options_are_named(run, capsys, arguments, named):
    with pytest.raises(SystemExit):
        run(arguments)
    assert named in capsys.readouterr().err and not run.path.exists()


def test_failing_contenders_are_recorded_and_the_rest_are_timed(no_gpu):
    operands = Operands(Case("wgrad", 64, N, K, "groupwise", form="accumulate"), CPU, 1)

    def peer(run):
        return Contender("peer", lambda x: [("", lambda: Kernel(run, x.a, x.weights, x))])

    def absent(operands):
        raise ImportError("no such library")

    chosen = {
        "absent": Contender("peer", absent),
        "overwrites": peer(lambda a, w: product(*a, *w)),
        "nan": peer(lambda a, w: product(*a, *w) * torch.nan),
        "right": peer(lambda a, w: operands.out.add_(product(*a, *w))),
    }
    found = {}
    measure.measure(operands, chosen, timing.Clock(), found)
    statuses = [x.get("failure", "").partition(":")[0] for x in found.values()]
    assert statuses == ["ImportError", "wrong", "wrong", ""]
    assert [name for name, x in found.items() if "us" in x] == ["right"]
    with pytest.raises(ZeroDivisionError):
        timing.Clock().capture(lambda: 1 / 0)


def test_suites_hold_the_cases_that_the_targets_need():
    baseline = cases.select(["baseline"])
    assert Counter(case.fast for case in baseline) == {False: 8 * 10 * 3, True: 8 * 2 * 2}
    held_out = cases.select(["heldout"], seed=1)
    assert held_out == cases.select(["heldout"], seed=1) != cases.select(["heldout"], seed=2)
    assert all(case.m % 2 and (case.n, case.k) not in cases.WEIGHTS for case in held_out)
    everything = cases.select(cases.SUITES)
    assert len(set(everything)) == len(everything)
    for target in targets.TARGETS:
        for suite in target.suites:
            assert any(case.suite == suite and target.applies(case) for case in everything), target.name
    assert cases.select(["baseline"], [16], ["rowwise"], [(4096, 4096)]) == [
        Case("baseline", 16, 4096, 4096, "rowwise")
    ]


def test_rotation_and_turns():
    grid = torch.rand(5, 3).t()
    many = copies(grid, 4)
    assert len({x.data_ptr() for x in many}) == 4
    assert all(x.equal(grid) and x.stride() == grid.stride() and x.data_ptr() % 16 == 0 for x in many)
    assert [timing.calls_in_graph(*x) for x in [(10, 10.0), (2, 740.0), (77, 40.0)]] == [100, 2, 77]
    orders = list(timing.turns("abcdef", 7))
    assert all(sorted(order) == list("abcdef") for order in orders)
    assert len({order[order.index("c") - 1] for order in orders}) > 1 < len({x.index("c") for x in orders})


def test_a_step_of_the_clock_in_the_middle_round_favours_no_contender():
    early, late = [100] * 4 + [116] * 3, [100] * 3 + [116] * 4
    found = timing.typical({"early": early, "late": late, "slow": [2 * x for x in late]})
    assert found["late"] == pytest.approx(found["early"]) == found["slow"] / 2
    assert 100 <= found["early"] <= 116


def timed(case, **times):
    roles = {"auto": "auto", "mslk": "peer", "scaled_mm": "peer", "cutlass": "backend"}
    return Record(
        case, {name: {"role": roles.get(name, "yardstick"), "us": us} for name, us in times.items()}
    )


def test_standings():
    few = Case("baseline", 1, 4096, 4096, "rowwise")
    records = [
        timed(few, auto=10, mslk=20, scaled_mm=30, floor=8, cutlass=9),
        timed(replace(few, m=16, n=1024), auto=10, mslk=12, scaled_mm=8, floor=1, cutlass=10),
        timed(replace(few, suite="heldout"), auto=10, mslk=11),
        timed(replace(few, suite="cliffs", m=129, base=(128, 4096, 4096)), auto=15, aligned=10),
        timed(replace(few, suite="cliffs", k=4097, base=(1, 4096, 4096)), auto=30, aligned=10, copy=15),
    ]

    def standings():
        return {(x.suite, x.target.name[:12]): (round(x.value, 3), x.met) for x in targets.standings(records)}

    assert standings() == {
        ("baseline", "M <= 16: spe"): (1.265, True),
        ("baseline", "M <= 16, wei"): (1.25, False),
        ("baseline", "M <= 128: sp"): (1.549, False),
        ("baseline", "Worst speedu"): (0.8, False),
        ("baseline", "Automatic ch"): (1.111, False),
        ("heldout", "M <= 16: spe"): (1.1, False),
        ("heldout", "Worst speedu"): (1.1, True),
        ("cliffs", "M + 1, N + 1"): (0.75, True),
        ("cliffs", "K = 4097, ro"): (1.2, False),
    }
    records.append(Record(replace(few, m=2), {"auto": {"role": "auto", "failure": "wrong: its error is 1"}}))
    assert standings()["baseline", "M <= 16: spe"] == (1.265, False)
    assert "1.265 **missed** (2 of 3 cases)" in report.summary(records)


def test_runs_are_merged_by_their_medians_and_rendered_without_torch(tmp_path):
    case, path = Case("cliffs", 17, N, K, "rowwise", base=(16, N, K)), tmp_path / "results.jsonl"
    for us in 9, 30, 10:
        results.append(path, timed(case, auto=us))
    assert results.load([path])[1] == [timed(case, auto=10)]
    code = "import sys, bench.report; bench.report.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    assert str(case) in subprocess.check_output([sys.executable, "-c", code, path], cwd=ROOT, text=True)


def touch(path, operands):
    yield "fails", lambda: 1 / 0
    yield (
        "",
        lambda: Kernel(lambda a, w: (a / str(operands.case.m)).write_text(str(os.getpid())), path, [0], None),
    )


def test_precompiling_runs_each_case_in_a_worker(tmp_path):
    chosen = contenders.choose(["auto", "deepgemm", "bf16"])
    chosen["touch"] = Contender("peer", partial(touch, tmp_path), compiles=True)
    precompile.precompile([Case("baseline", m, N, K, "rowwise") for m in (1, 2)], chosen, CPU, 1)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["1", "2"]
    assert (tmp_path / "1").read_text() != str(os.getpid())


def test_first_call_runs_in_fresh_processes():
    case = Case("first", 16, N, K, "blockwise")
    [(_, found)] = startup.first_calls([case], contenders.choose(["auto"]), CPU)
    assert (
        found["auto"].keys() == {"role", "backend", "cold_s", "warm_s"}
        and found["auto"]["backend"] in registry.backends()
    )
    assert "auto, cold (s)" in report.case_row(Record(case, found))


def test_the_floor_reads_every_word():
    code = """
import json, torch
from bench import floor
seen = []
for config in floor.CONFIGS:
    for place in None, 0, 20011, -1:
        words, sink = torch.ones(40004, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
        if place is not None:
            words[place] = floor.NEVER
        floor.read(config, 1, sink, words)
        seen.append(bool(sink))
print(json.dumps(seen))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    seen = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment))
    assert seen and seen == [False, True, True, True] * (len(seen) // 4)


@pytest.mark.gpu
def test_a_case_is_measured_on_the_gpu():
    found = {}
    with timing.gpu_clock(rounds=1) as clock:
        operands = Operands(Case("baseline", 16, N, K, "rowwise"), torch.device("cuda", 0), 1)
        measure.measure(operands, contenders.choose(["auto", "bf16"]), clock, found)
    assert [(name, x.get("failure"), "us" in x) for name, x in found.items()] == [
        ("auto", None, True),
        ("bf16", None, True),
    ]
