"""The real kernels pass the comparison that precedes their first automatic use."""

import pytest

from fp8dispatch import registry, samples
from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.layout import Layout
from fp8dispatch_backends.cutlass.convert import Converters
from tests.support import BF16, E4M3, E4M3_FNUZ, FNUZ, Case
from tests.test_trial import conversions, new_process, request_of  # noqa: F401

pytestmark = pytest.mark.gfx942

GEMM = request_of(Case(5, 4100, 4096, "blockwise", FNUZ, BF16, BF16))
QUANTIZERS = [job for job in conversions(E4M3_FNUZ) if isinstance(job, QuantizeRequest)]
COPY = RepackRequest(Layout.packed(E4M3, 131, 261), Layout.packed(E4M3_FNUZ, 131, 272))


@pytest.mark.parametrize("job", [GEMM, *QUANTIZERS[1::3], COPY])
def test_no_false_alarm(gpu, device, new_process, monkeypatch, job):  # noqa: F811
    monkeypatch.setattr(samples, "SMALL_ROWS", 144)  # the interpreter is slow
    monkeypatch.setattr(samples, "SMALL_COLUMNS", 256)
    for method in ("quantize", "repack"):
        monkeypatch.setattr(type(registry.backends()["hip"]), method, getattr(Converters, method))
    assert registry.build(job, device)[0].backend == "hip"
    assert gpu.launches
