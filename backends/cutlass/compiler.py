"""Compiles kernels with NVRTC, on headers from pip packages. It needs no GPU."""

import functools
import os
from importlib.metadata import distribution, version
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory
from packaging.version import Version

from fp8dispatch_backends.sources import Program

OPTIONS = ("-std=c++17", "-default-device", "-DNDEBUG", "--ptxas-options=--verbose")
HEADER_PACKAGES = ("nvidia-cutlass", "nvidia-cuda-cccl")
CLASHING_CCCL = Version("13.2")  # from here on its std::tuple_size is not the one that CuTe 4.2 declares


class CompileError(RuntimeError):
    pass


def binary(program: Program, arch: str) -> bytes:
    """A cubin for an `arch` such as "sm_90a", or PTX for one such as "compute_89", through the cache."""
    return program.cached((*_toolchain(), arch, *OPTIONS), lambda: compile_program(program, arch)[0])


def compile_program(program: Program, arch: str) -> tuple[bytes, str]:
    """The binary, and the compiler's report on registers and spills."""
    names, texts = ([item.encode() for item in items] for items in zip(*program.sources.items(), strict=True))
    options = [*OPTIONS, f"--gpu-architecture={arch}", *program.define_options]
    if any(b"#include <" in text for text in texts):
        options += [f"--include-path={folder}" for folder in _include_folders()]
    handle = _checked(nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), list(map(os.fsencode, options)))
        raw_log = _fetch(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC could not compile {program.main} ({status.name}):\n{log}")
        if arch.startswith("compute_"):
            return _fetch(handle, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
        return _fetch(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


@functools.cache
def _toolchain() -> tuple[str, ...]:
    return str(nvrtc.nvrtcVersion()[1:]), *map(version, HEADER_PACKAGES)


@functools.cache
def _include_folders() -> tuple[str, ...]:
    runtime = find_nvidia_header_directory("cudart")
    if runtime is None:
        raise CompileError("CUDA's headers were not found (to mend it: pip install nvidia-cuda-runtime)")
    if Version(version("nvidia-cuda-cccl")) >= CLASHING_CCCL:  # pip only warns when it breaks our bound
        command = f'pip install "nvidia-cuda-cccl<{CLASHING_CCCL}"'
        raise CompileError(f"CCCL is too new for CUTLASS's headers (to mend it: {command})")
    cutlass = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    cccl = distribution("nvidia-cuda-cccl").locate_file("nvidia/cu13/include")
    # CUTLASS spells CCCL's headers with or without "cccl/", by the compiler's version.
    return str(cutlass), runtime, f"{cccl}/cccl", str(cccl)


def _fetch(handle: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(handle)))
    _checked(get(handle, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
