"""Installs from the wheel, the sdist and a git URL, and what importing the package costs."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def build(kind, source):
    python("-c", f"from setuptools.build_meta import build_{kind} as build; build('{kind}')", cwd=source)
    (built,) = (source / kind).iterdir()
    return built


def wheel(source):
    built = build("wheel", source)
    assert built.name.endswith("-py3-none-any.whl")
    return built


def sdist(source):
    built = build("sdist", source)
    with tarfile.open(built) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert files(source / "tests", "tests") <= held, "its tests must be able to run"
    return built


def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    # Nothing of the developer's own set-up, such as hooks or signing, applies to this repository.
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run(git + command, check=True, env=alone)
    return f"git+{source.as_uri()}"


def files(folder, name):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {f"{name}/{path.relative_to(folder).as_posix()}" for path in found}


@pytest.mark.parametrize("package", [wheel, sdist, git_url])
def test_an_install_is_whole_and_runs_outside_the_checkout(package, tmp_path):
    source, home = tmp_path / "source", tmp_path / "environment"
    for folder in ("fp8dispatch", "backends", "bench", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", "MANIFEST.in", ".gitignore"):
        shutil.copy(ROOT / file, source)
    wanted = files(source / "fp8dispatch", "fp8dispatch") | files(source / "backends", "fp8dispatch_backends")

    # A new environment borrows the dependencies of this one, but not its hooks that lead to the checkout.
    venv.create(home)
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    site, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"
    python("-m", "pip", "--python", home, "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    installed = [path for path in site.iterdir() if path.is_dir() and path.suffix != ".dist-info"]
    assert set().union(*(files(path, path.name) for path in installed)) == wanted
    report = subprocess.check_output([scripts / "fp8dispatch", "demo", "--json"], cwd=tmp_path)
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
