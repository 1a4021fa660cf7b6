"""What lies between a plan and the kernel: the runtime, the stream, and addresses."""

import os
import subprocess
import sys

import pytest
import torch

from fp8dispatch import fp8_gemm
from tests.gfx942.toolchain import ROCM
from tests.support import E4M3_FNUZ, FP32, Case, Problem, assert_equal

pytestmark = pytest.mark.gfx942

SPLIT = Case(4, 32, 16384, formats=(E4M3_FNUZ, E4M3_FNUZ))


def test_each_call_runs_on_the_stream_of_its_time(gpu, monkeypatch):
    problem = Problem(SPLIT)
    for stream in (0x7F00_0000_1000, 0):
        monkeypatch.setattr("fp8dispatch_backends.hip.runtime.current_stream", lambda gpu, x=stream: x)
        gpu.launches.clear()
        problem.check(fp8_gemm(**problem.arguments(), backend="hip"))
        assert [(x.kernel.name, x.stream) for x in gpu.launches] == [
            ("gemm", stream),
            ("join_splits", stream),
        ]


@pytest.mark.parametrize("side", "ab")
def test_offsets_pass_32_bits(gpu, side):
    """The rows lie far apart, in memory that is never touched and so takes no room."""

    def spread(matrix):
        strides = (2**24 + 2**20) // matrix.itemsize, 1
        return torch.empty_strided(matrix.shape, strides, dtype=matrix.dtype).copy_(matrix)

    problem = Problem(Case(*((260, 8) if side == "a" else (8, 260)), 256, "groupwise", SPLIT.formats))
    arguments = problem.arguments()
    for name in (side, f"scale_{side}", "out"):
        arguments[name] = spread(arguments[name]) if side == "a" else spread(arguments[name].t()).t()
    assert_equal(fp8_gemm(**arguments, backend="hip"), problem.expected.float())


@pytest.mark.parametrize("number", [1e39, -1e39, 3])
def test_number_scale_is_rounded_to_fp32(gpu, number):
    ones = torch.ones(16, 16).to(E4M3_FNUZ)
    result = fp8_gemm(ones, ones.t(), number, 1.0, out_dtype=FP32, backend="hip")
    assert_equal(result, torch.full((16, 16), 16 * number, dtype=torch.float64).float())


def test_second_runtime_is_refused(torch_hip):
    program = f"""
import ctypes
from hip import hip
ctypes.CDLL({str(torch_hip)!r})
hip.hipGetErrorName(hip.hipError_t.hipSuccess)
import fp8dispatch_backends.hip.bindings
"""
    environment = os.environ | {"ROCM_PATH": str(ROCM)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert f"hip-python already uses {ROCM}" in result.stderr
