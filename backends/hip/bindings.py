"""hip-python, bound to the ROCm libraries that torch has loaded.

Left alone it looks in ROCM_PATH or /opt/rocm. Beside a torch wheel that brings its own ROCm it would then
load a second runtime, to which torch's streams and memory mean nothing.
"""

import ctypes
import os
from types import ModuleType
from typing import Any

import torch  # noqa: F401  (it loads the libraries)
from rocm.bindings import hip, hiprtc
from rocm.bindings.util import paths

__all__ = ["HIPRTC_FILE", "HipError", "checked", "hip", "hiprtc"]


class HipError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a binding returned beside its status."""
    if result[0] != 0:
        raise HipError(f"ROCm reported {result[0].name}")
    return result[-1]


def _file_at(address: Any) -> bytes:
    """The loaded library that an address lies in."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(ctypes.cast(address, ctypes.c_void_p), info)
    return info[0] or b""


def _bind(module: ModuleType, symbol: str) -> bytes:
    """Have a module of bindings open the library from which torch gets `symbol`, and return its name."""
    file = _file_at(ctypes.CDLL("libtorch_hip.so", os.RTLD_NOLOAD)[symbol])
    search, paths.get_library_path = paths.get_library_path, lambda *_: file
    try:
        module.has_symbol(symbol)  # a module opens its library once, when it is first used
    finally:
        paths.get_library_path = search
    return file


HIPRTC_FILE = _bind(hiprtc, "hiprtcCompileProgram")
_wanted = _bind(hip, "hipModuleLaunchKernel")
# An error's name is a constant in the library that gave it, which shows if the program bound another first.
_bound = _file_at(int(checked(hip.hipGetErrorName(hip.hipError_t.hipSuccess))))
if _bound != _wanted:
    raise HipError(
        f"hip-python already uses {os.fsdecode(_bound)}, but torch uses {os.fsdecode(_wanted)}; "
        f"import {__name__} before hip-python is first called"
    )
