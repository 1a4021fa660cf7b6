"""The conversion kernels that each other architecture is given. test_routing.py has the GEMMs."""

import pytest

from fp8dispatch import registry
from fp8dispatch.device import described
from fp8dispatch.formats import OCP
from fp8dispatch_backends.cutlass import compiler
from tests.test_trial import conversions


@pytest.mark.parametrize("target", ["gfx950", "gfx90a", "gfx1201"])
def test_other_amd_gpus_never_get_the_fnuz_quantizers(target):
    device = described(target)
    assert device.e4m3 in OCP
    assert {registry.rank(x, device)[0].backend for x in conversions(device.e4m3)} == {"emulate"}


def test_sm100_gets_quantizers_that_compile_for_it():
    device = described("sm100")
    for request in conversions(device.e4m3):
        route = registry.rank(request, device)[0].route
        assert route.backend == "cutlass"
        for launched in route.offer.schedule.passes:
            assert "for 'sm_100'" in compiler.compile_program(launched.program, "sm_100")[1]
