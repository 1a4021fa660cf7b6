"""The wheel, and what importing the package costs."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def test_the_wheel_is_pure_whole_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("fp8dispatch", "backends", "bench", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    wanted = {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in [("fp8dispatch", "fp8dispatch"), ("backends", "fp8dispatch_backends")]
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
        archive.extractall(site)

    demo = """
import fp8dispatch.cli, fp8dispatch_backends
print(fp8dispatch.__file__, fp8dispatch_backends.__file__, sep="\\n")
raise SystemExit(fp8dispatch.cli.main(["demo", "--json"]))
"""
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    core, backends, report = python("-c", demo, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}).split(
        "\n", 2
    )
    assert Path(core).is_relative_to(site)
    assert Path(backends).is_relative_to(site)
    assert json.loads(report)["error"] < 3e-3


def test_import_and_explain_load_no_compiler_and_leave_the_gpu_alone():
    script = """
import sys, torch
before = set(sys.modules)
import fp8dispatch
x = torch.empty(256, 256, device="meta")
for target in ("sm90", "gfx942"):
    fp8dispatch.explain(x, x, target=target)
assert not torch.cuda.is_initialized()
print(*set(sys.modules) - before)
"""
    loaded = python("-c", script).split()
    compilers = (
        "triton",
        "hip",
        "cuda.bindings.nvrtc",
        "cutlass_library",
        "torch._dynamo",
        "torch._inductor",
    )
    assert "fp8dispatch" in loaded
    assert [name for name in loaded if name.startswith(compilers)] == []
