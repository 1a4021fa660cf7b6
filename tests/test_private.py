"""The private names of torch and Triton: all are listed in one module, and do what it says."""

import ast
import pkgutil
from pathlib import Path

import pytest
import torch

from fp8dispatch import private

ROOT = Path(__file__).parents[1]
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def private_attributes(path):
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
    }


def own_names(path):
    """Methods, and attributes assigned to `self`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if getattr(node.value, "id", None) == "self" else []


def test_no_other_file_uses_a_private_name_that_is_not_listed():
    files = [path for folder in ("fp8dispatch", "backends") for path in (ROOT / folder).rglob("*.py")]
    # fp8dispatch.hf extends transformers, whose names test_hf_load.py exercises.
    files = [path for path in files if path.name != "private.py" and path.parent.name != "hf"]
    used = set().union(*map(private_attributes, files))
    listed = set().union(*private.ELSEWHERE.values())
    assert used - OF_NAMED_TUPLES - set().union(*map(own_names, files)) <= listed <= used


@pytest.mark.parametrize("owner", private.ELSEWHERE)
def test_the_listed_names_exist(owner):
    found = (
        torch.nn.Module() if owner == "torch.nn.Module" else pkgutil.resolve_name(owner.replace(".", ":", 1))
    )
    assert [name for name in private.ELSEWHERE[owner] if not hasattr(found, name)] == []


def test_a_descriptor_is_tritons_own_without_its_checks():
    checked = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor
    unchecked, tensor = private.unchecked_descriptor(), torch.zeros(64, 64)
    layout = [64, 64], [64, 1], [16, 32]
    assert isinstance(unchecked(tensor, *layout), checked)
    assert vars(unchecked(tensor, *layout)) == vars(checked(tensor, *layout))
    misaligned = tensor.view(-1)[1:]
    with pytest.raises(AssertionError, match="aligned"):
        checked(misaligned, *layout)
    assert unchecked(misaligned, *layout).base is misaligned
