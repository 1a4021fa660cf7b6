"""A call that differs from an earlier one in anything that its plan depends on is not taken for it."""

import itertools
from dataclasses import replace

import pytest
import torch

from fp8dispatch import fp8_gemm, gemm, quantize
from tests.support import BF16, DEVICE, E4M3, E5M2, FP16, LAYOUTS, Case, Problem

BASE = Case(48, 48, 256, bias=BF16, out_dtype=BF16)
LOOKALIKES = [
    *(replace(BASE, **{name: x}) for name, x in itertools.product(("a", "b", "vectors", "out"), LAYOUTS)),
    *(replace(BASE, scaling=x) for x in ("tensorwise", "blockwise", "groupwise")),
    replace(BASE, scaling="tensorwise", scale_dtype=float),
    replace(BASE, scale_dtype=BF16),
    replace(BASE, formats=(E5M2, E4M3)),
    replace(BASE, bias=FP16),
    replace(BASE, bias=None),
    replace(BASE, out=None),
    replace(BASE, accumulate=True),
]


def test_calls_of_one_shape_keep_their_own_plans():
    for case in itertools.chain.from_iterable((BASE, x, x) for x in LOOKALIKES):
        problem = Problem(case)
        problem.check(fp8_gemm(**problem.arguments()))


def test_a_repeated_call_is_not_described_again(monkeypatch):
    weight = quantize(torch.randn(32, 64, device=DEVICE), "row").t()
    first, second = (quantize(torch.randn(8, 64, device=DEVICE), "row") for _ in range(2))
    expected = fp8_gemm(second, weight)
    fp8_gemm(first, weight)
    monkeypatch.setattr(gemm, "cached_plan", pytest.fail)
    assert torch.equal(fp8_gemm(second, weight), expected)


def test_a_gradient_is_noticed_after_a_call_without_one():
    x, weight = torch.randn(8, 64, device=DEVICE), torch.randn(64, 32, device=DEVICE)
    assert not fp8_gemm(x, weight).requires_grad
    assert fp8_gemm(x.requires_grad_(), weight).requires_grad
