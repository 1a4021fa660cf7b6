"""Gradients of `fp8_grouped_gemm`, against those of the same product in float64."""

import pytest
import torch

from fp8dispatch import UnsupportedError, fp8_grouped_gemm, quantize, quantize_groups
from tests.grouped.support import spans
from tests.support import BF16, DEVICE, E4M3, SCALINGS

OFFSETS = (1, 1, 140, 268, 290)
M, N, K = 300, 200, 272


def inputs(m=M, offsets=OFFSETS, dtype=BF16):
    """Leaves for a, the weights and the bias, then the offsets and a gradient. Groups differ in size."""
    seeded, count = torch.Generator().manual_seed(0), len(offsets)
    a, w, bias, grad = (torch.randn(x, generator=seeded) for x in ((m, K), (count, N, K), (count, N), (m, N)))
    w *= 4.0 ** torch.arange(count)[:, None, None] * (1 + torch.arange(N)[:, None] % 3)
    leaves = (x.to(DEVICE, dtype).requires_grad_() for x in (a, w, bias))
    return *leaves, torch.tensor(offsets, dtype=torch.int32, device=DEVICE), grad.to(DEVICE, dtype)


def exact(a, w, bias, offsets, grad):
    a, w, bias = (x.detach().double().requires_grad_() for x in (a, w, bias))
    groups = enumerate(spans(offsets.tolist(), len(a)))
    loss = sum(((a[rows] @ w[g].t() + bias[g]) * grad[rows]).sum() for g, rows in groups)
    return torch.autograd.grad(loss, (a, w, bias))


def assert_near(got, expected, tolerance=0.05):
    """Each row of `a` and each group's matrix by itself. What should be zero is exactly zero."""
    error, size = (x.flatten(1).norm(dim=1) for x in (got.double() - expected, expected))
    assert (error <= tolerance * size).all(), (error / size).nan_to_num().max()


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_all_three_gradients(scaling, transposed):
    a, w, bias, offsets, grad = inputs()
    b = w.mT if transposed else w.mT.contiguous()
    y = fp8_grouped_gemm(a, b, offsets=offsets, bias=bias, scaling=scaling)
    with torch.no_grad():
        assert torch.equal(y, fp8_grouped_gemm(a, b, offsets=offsets, bias=bias, scaling=scaling))
    got = torch.autograd.grad(y, (a, b, bias), grad)
    assert got[1].stride() == b.stride()
    expected, rough = exact(a, w, bias, offsets, grad), 0.09 if scaling == "tensorwise" else 0.06
    assert_near(got[0], expected[0], rough)
    assert_near(got[1].mT, expected[1], rough)
    assert_near(got[2], expected[2], 0.004)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_frozen_b_passes_the_gradient_on(scaling):
    a, w, bias, offsets, grad = inputs()
    data, scale = quantize_groups(w.mT, scaling)
    scale = {"tensorwise": scale.flatten(), "rowwise": scale[:, 0]}.get(scaling, scale)
    fp8_grouped_gemm(a, data, None, scale, offsets).backward(grad)
    assert_near(a.grad, exact(a, w, bias, offsets, grad)[0], 0.06)


@pytest.mark.parametrize("per_group", [True, False])
def test_an_fp8_a_passes_the_gradient_to_b(per_group):
    a, w, bias, offsets, grad = inputs()
    data, scale = quantize(a, "tensor" if per_group else "row")
    scale = scale.expand(len(OFFSETS), 1, 1) if per_group else scale.flatten()
    fp8_grouped_gemm(data, w.mT, scale, None, offsets).backward(grad)
    assert_near(w.grad, exact(a, w, bias, offsets, grad)[1], 0.06)


@pytest.mark.parametrize("scaling", SCALINGS[:3])
def test_nan_reaches_only_its_own_group(scaling):
    a, w, bias, offsets, grad = inputs()
    clean = torch.autograd.grad(
        fp8_grouped_gemm(a, w.mT, offsets=offsets, bias=bias, scaling=scaling), (a, w, bias), grad
    )
    with torch.no_grad():
        a[290:] = grad[290:] = a[139] = grad[139] = torch.nan
    y = fp8_grouped_gemm(a, w.mT, offsets=offsets, bias=bias, scaling=scaling)
    got = torch.autograd.grad(y, (a, w, bias), grad)
    assert y[140:].isfinite().all() and not y[139].isfinite().any()
    assert torch.equal(got[0][140:], clean[0][140:])
    for dirty, expected in zip(got[1:], clean[1:], strict=True):
        assert torch.equal(dirty[[0, 1, 3, 4]], expected[[0, 1, 3, 4]]) and not dirty[2].isfinite().any()


@pytest.mark.parametrize(("m", "offsets"), [(0, (0, 0)), (1, (1,)), (256, (128, 256)), (40, (-3, 30, 7, 99))])
def test_unusual_groups(m, offsets):
    a, w, bias, offsets, grad = inputs(m, offsets, torch.float32)
    got = torch.autograd.grad(fp8_grouped_gemm(a, w.mT, offsets=offsets, bias=bias), (a, w, bias), grad)
    for x, expected in zip(got, exact(a, w, bias, offsets, grad), strict=True):
        assert_near(x, expected, 0.06)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_one_compiled_graph_trains_at_any_size(scaling):
    def step(a, w, bias, offsets):
        return fp8_grouped_gemm(a, w.mT, offsets=offsets, bias=bias, scaling=scaling)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    for index, m in enumerate((M, 411)):
        *leaves, offsets, grad = inputs(m)
        torch._dynamo.mark_dynamic(leaves[0], 0)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = torch.autograd.grad(compiled(*leaves, offsets), leaves, grad)
        assert all(map(torch.equal, got, torch.autograd.grad(step(*leaves, offsets), leaves, grad)))


def test_a_gradient_is_computed_or_refused():
    a, w, _, offsets, grad = inputs()
    data, scale = quantize_groups(w.mT)
    for name, arguments in (
        ("a", {"b": w.mT, "out": torch.empty_like(grad)}),
        ("a", {"b": w.mT, "out_dtype": E4M3, "out_scale": 1.0}),
        ("scale_b", {"b": data, "scale_b": scale.clone().requires_grad_()}),
    ):
        with pytest.raises(UnsupportedError, match=f"^{name} needs a gradient"):
            fp8_grouped_gemm(a, offsets=offsets, **arguments)
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(fp8_grouped_gemm(a, w.mT, offsets=offsets), a, grad, create_graph=True)
