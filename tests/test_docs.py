"""The examples in the documentation run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from fp8dispatch import cli, fp8_gemm
from tests.support import BF16, Case, Problem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def run_examples(page):
    names = {}
    for example in examples(page, "python"):
        exec(compile(example, page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x, "python")], ids=lambda page: page.name)
def test_python_examples(page):
    assert "torch" in run_examples(page)


def test_the_example_backend_is_right(plant):
    plant("plain", run_examples(ROOT / "docs/backends.md")["Plain"]())
    for case in (Case(7, 9, 33, bias=BF16, accumulate=True), Case(7, 9, 33, "tensorwise", scale_dtype=float)):
        problem = Problem(case)
        problem.check(fp8_gemm(**problem.arguments(), backend="plain"))


@pytest.mark.parametrize("line", "".join(examples(ROOT / "docs/cli.md", "sh")).splitlines())
def test_command_examples(line):
    assert cli.main(shlex.split(line)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
