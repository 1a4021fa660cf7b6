"""Compiles kernels with hiprtc. It needs no GPU."""

import os
from typing import Any

from fp8dispatch_backends.hip.bindings import HIPRTC_FILE, HipError, checked, hiprtc
from fp8dispatch_backends.hip.kernel import ARCH
from fp8dispatch_backends.sources import Program

OPTIONS = (f"--offload-arch={ARCH}", "-std=c++17", "-O3")


def binary(program: Program) -> bytes:
    """The program's code object, through the cache."""
    # hiprtcVersion gives the version of the interface, not of the compiler, so the file stands for that.
    library = os.stat(HIPRTC_FILE)
    compiler = repr((HIPRTC_FILE, library.st_size, library.st_mtime_ns))
    return program.cached((compiler, *OPTIONS), lambda: _compile(program))


def _compile(program: Program) -> bytes:
    headers = {name.encode(): text.encode() for name, text in program.sources.items()}
    name = program.main.encode()
    text = headers.pop(name)
    options = [option.encode() for option in (*OPTIONS, *program.define_options)]
    handle = checked(hiprtc.hiprtcCreateProgram(text, name, len(headers), [*headers.values()], [*headers]))
    try:
        (status,) = hiprtc.hiprtcCompileProgram(handle, len(options), options)
        if status != 0:
            log = _fetch(handle, hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
            raise HipError(f"hiprtc could not compile {program.main}:\n{log.decode(errors='replace')}")
        return _fetch(handle, hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)
    finally:
        hiprtc.hiprtcDestroyProgram(handle.createRef())


def _fetch(handle: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(checked(get_size(handle)))
    checked(get(handle, buffer))
    return bytes(buffer)
