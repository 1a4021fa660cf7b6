"""What is particular to the reference: its tiles, its memory, and its copies."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8dispatch import fp8_gemm, registry
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import probe
from fp8dispatch.layout import Layout
from fp8dispatch_backends.emulate import gemm
from tests.support import (
    BF16,
    CPU,
    DEVICE,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    GRIDS,
    TENSORS,
    Case,
    Problem,
    assert_equal,
    routes_of,
)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(gemm, "TILE", 128)


@pytest.mark.parametrize("scaling", GRIDS)
def test_scales_follow_the_tiles(small_tiles, scaling):
    problem = Problem(Case(270, 300, 400, scaling, bias=BF16, accumulate=True))
    problem.check(fp8_gemm(**problem.arguments(), backend="emulate"))


class LargestTemporary(TorchDispatchMode):
    def __init__(self, given):
        super().__init__()
        self.given, self.nbytes = {x.untyped_storage().data_ptr() for x in given if x is not None}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage.data_ptr() not in self.given:
                self.nbytes = max(self.nbytes, storage.nbytes())
        return result


@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
def test_no_temporary_is_larger_than_a_tile(small_tiles, scaling):
    case = Case(512, 512, 512, scaling, out_dtype=E4M3)
    problem, (route,) = Problem(case, CPU), routes_of("emulate", case, "cpu")
    given = list(map(problem.arguments().get, TENSORS))
    with LargestTemporary(given) as largest:
        route.build(probe(CPU))(*given)
    problem.check(given[5])
    assert 0 < largest.nbytes <= 4 * gemm.TILE**2


@pytest.mark.gpu
def test_the_bf16_product_for_gpus_without_fp8():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bf16")
    case = Case(70, 200, 2200, bias=BF16)
    problem, (route,) = Problem(case), routes_of("emulate", case, "sm80")
    assert "bf16" in route.offer.kernel
    given = list(map(problem.arguments().get, TENSORS))
    route.build(probe(DEVICE))(*given)
    problem.check(given[5])


@pytest.mark.parametrize(("dtype", "twin"), [(E4M3, E4M3_FNUZ), (E5M2, E5M2_FNUZ)], ids=str)
def test_every_ocp_byte_is_re_encoded_as_half_its_value(dtype, twin):
    source = torch.arange(256).to(torch.uint8).view(dtype).view(16, 16)
    request = RepackRequest(Layout.packed(dtype, 16, 16), Layout.packed(twin, 16, 32))
    target = torch.full((16, 32), torch.nan).to(twin)
    registry.build(request, probe(CPU), "emulate")[1](source, target)
    values = source.float()
    assert_equal(
        2 * target.float(), torch.cat([values.where(values.isfinite(), torch.nan), torch.zeros(16, 16)], 1)
    )
