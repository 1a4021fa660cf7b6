"""What the NVIDIA compiler and driver layers make of a machine that is not as they expect."""

import ctypes

import pytest
import torch
from cuda.bindings import driver as cuda

from fp8dispatch_backends.cutlass import compiler, driver
from fp8dispatch_backends.sources import Program


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY, torch.OutOfMemoryError, "OUT_OF_MEMORY"),
        (1, driver.DriverError, "CUDA_ERROR_INVALID_VALUE"),
        (12345, driver.DriverError, "error 12345"),
    ],
)
def test_a_driver_status_becomes_a_named_error(status, error, message):
    with pytest.raises(error, match=message):
        driver.checked((status, None))


def test_a_function_that_the_driver_lacks(monkeypatch):
    monkeypatch.setattr(cuda, "cuGetProcAddress", lambda *arguments: (0, 0, 1))
    with pytest.raises(driver.DriverError, match="update the driver"):
        driver.entry_point("cuFromTheFuture")


def test_each_gpu_has_its_own_context_kernel_and_stream(monkeypatch, tmp_path):
    """Against a stand-in for the driver, in which a handle is the context that it was loaded in."""
    context, launched = [None], []

    def launch_kernel(config, handle, arguments, extra):
        launched.append((ctypes.cast(handle, ctypes.c_void_p).value, config._obj.stream, context[0]))
        return 0 if launched[-1][0] == context[0] else int(cuda.CUresult.CUDA_ERROR_INVALID_HANDLE)

    stand_in = {
        "cuCtxSetCurrent": lambda new: (0, context.__setitem__(0, new)),
        "cuModuleLoadData": lambda image: (0, context[0]),
        "cuModuleGetFunction": lambda module, name: (0, module),
    }
    for name in "cuFuncGetAttribute", "cuFuncSetAttribute", "cuDeviceGet", "cuDeviceGetAttribute":
        stand_in[name] = lambda *arguments: (0, 0)
    for name, function in stand_in.items():
        monkeypatch.setattr(cuda, name, function)
    monkeypatch.setattr(compiler, "binary", lambda program, arch: b"")
    monkeypatch.setattr(driver, "_primary_context", lambda gpu: 100 + gpu)
    monkeypatch.setattr(driver, "entry_point", lambda name: launch_kernel)
    monkeypatch.setattr(driver, "current_stream", lambda gpu: 200 + gpu)
    kernels = [driver.load(Program(tmp_path, "main.cuh"), "sm_90a", "f", gpu) for gpu in (0, 1)]
    for gpu in 1, 0:
        driver.launcher(kernels[gpu], gpu, (1, 1, 1), 32)(b"argument")
    assert launched == [(101, 201, 101), (100, 200, 101), (100, 200, 100)]


def test_headers_that_are_too_new_name_their_cure(monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda package: "13.3.5.0.6")
    with pytest.raises(compiler.CompileError, match=r"nvidia-cuda-cccl<13\.2"):
        compiler._include_folders.__wrapped__()


def test_headers_in_a_folder_with_an_odd_name(tmp_path, monkeypatch):
    folder = tmp_path / "a b, é's $x"
    folder.mkdir()
    (folder / "odd.h").write_text("#define ODD 1")
    (tmp_path / "main.cuh").write_text("#include <odd.h>\n__global__ void f(int* x) { *x = ODD; }")
    monkeypatch.setattr(compiler, "_include_folders", lambda: (str(folder),))
    binary, report = compiler.compile_program(Program(tmp_path, "main.cuh"), "sm_90a")
    assert binary.startswith(b"\x7fELF") and "\0" not in report
