import os
from dataclasses import replace

import pytest
import torch

from fp8dispatch import explanation, plan, quantization, registry
from fp8dispatch.backend import Backend
from fp8dispatch.device import described
from tests import support
from tests.conftest import forget_plans
from tests.gfx942 import toolchain
from tests.gfx942.stand_in import StandIn, build_libraries


@pytest.fixture(scope="session")
def torch_hip(tmp_path_factory):
    """The file of a stand-in for torch's ROCm library."""
    if obstacle := toolchain.obstacle():
        (pytest.fail if os.environ.get(toolchain.REQUIRED) else pytest.skip)(obstacle)
    return build_libraries(tmp_path_factory.mktemp("rocm"))


@pytest.fixture(scope="session")
def stand_in(torch_hip):
    return StandIn(torch_hip)


@pytest.fixture
def device():
    return replace(described("gfx942"), handle=support.CPU)


@pytest.fixture
def gpu(stand_in, device, monkeypatch):
    """Makes the CPU a gfx942, and gives its runtime."""
    # hiprtc finds its device libraries there. So would hip-python find a real runtime, were it left to.
    monkeypatch.setenv("ROCM_PATH", str(toolchain.ROCM))
    from fp8dispatch_backends.hip import runtime

    def checked(result, check=runtime.checked):
        fault, stand_in.fault = stand_in.fault, None
        if fault:
            raise fault
        return check(result)

    monkeypatch.setattr(runtime, "checked", checked)
    monkeypatch.setattr(runtime, "current_stream", lambda gpu: 0)
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: stand_in.expose(tensor))
    for module in (explanation, plan, quantization, support):
        monkeypatch.setattr(module, "probe", lambda handle: device)
    for backend in registry.backends().values():  # only GEMMs are simulated
        for job in ("quantize", "repack") * (not backend.is_reference):
            monkeypatch.setattr(type(backend), job, getattr(Backend, job))
    monkeypatch.setattr(registry, "_failed", {})
    stand_in.launches.clear()
    forget_plans()
    yield stand_in
    forget_plans()
