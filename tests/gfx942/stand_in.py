"""A HIP runtime whose GPU is the interpreter, and whose memory is that of CPU tensors."""

import ctypes
import struct
import subprocess
import weakref
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

from tests.gfx942 import interpreter
from tests.gfx942.interpreter.code_object import Kernel, kernels
from tests.gfx942.interpreter.memory import address_of
from tests.gfx942.toolchain import ROCM

LAUNCH_FAILURE = 719  # a hipError_t


class Launched(NamedTuple):
    kernel: Kernel
    stream: int
    bank_conflicts: Counter


def build_libraries(folder):
    """The runtime, and a `libtorch_hip.so` that depends on it and on the real hiprtc, as torch's does."""
    runtime, torch_hip = folder / "libamdhip64.so", folder / "libtorch_hip.so"
    link = ["cc", "-shared", "-fPIC", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*link, runtime, Path(__file__).with_suffix(".c")], check=True)
    options = [f"-Wl,-soname,{torch_hip.name}", f"-Wl,-rpath,{ROCM / 'lib'}"]
    subprocess.run([*link, torch_hip, *options, runtime, ROCM / "lib" / "libhiprtc.so"], check=True)
    return torch_hip


class StandIn:
    def __init__(self, library):
        self.launches, self.fault = [], None
        self._handles, self._tensors = [None], weakref.WeakValueDictionary()
        loaded, handle = ctypes.CDLL(library), POINTER(c_void_p)
        self._callbacks = {
            "load_module": self._callback(self._load_module, handle, c_void_p),
            "get_function": self._callback(self._get_function, handle, c_void_p, c_char_p),
            "launch": self._callback(self._launch, c_void_p, POINTER(c_uint), c_void_p, handle, handle),
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(loaded, name).value = ctypes.cast(callback, c_void_p).value

    def expose(self, tensor):
        """A tensor's address. While the tensor lives, a kernel that is given the address may use it."""
        self._tensors[id(tensor)] = tensor
        return address_of(tensor)

    def run(self, kernel, grid, threads, arguments, stream=0, dynamic_lds=0):
        packed = b"".join(argument for argument in arguments if len(argument) % 8 == 0)
        addresses = {word for (word,) in struct.iter_unpack("<Q", packed)}
        tensors = [x for x in self._tensors.values() if address_of(x) in addresses]
        conflicts = interpreter.launch(kernel, grid, threads, arguments, tensors, dynamic_lds)
        self.launches.append(Launched(kernel, stream, conflicts))

    def _callback(self, function, *types):
        def guarded(*arguments):
            try:
                function(*arguments)
            except BaseException as error:  # ctypes would print it and carry on
                self.fault = error
                return LAUNCH_FAILURE
            return 0

        return CFUNCTYPE(c_int, *types)(guarded)

    def _new_handle(self, value):
        self._handles.append(value)
        return len(self._handles) - 1

    def _load_module(self, module, image):
        # An ELF file ends with its table of sections.
        start, size, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        module[0] = self._new_handle(kernels(ctypes.string_at(image, start + size * count)))

    def _get_function(self, function, module, name):
        function[0] = self._new_handle(self._handles[module][name.decode()])

    def _launch(self, function, sizes, stream, parameters, extra):
        kernel = self._handles[function]
        assert not extra and sizes[4:6] == [1, 1]
        arguments = [ctypes.string_at(parameters[i], x[".size"]) for i, x in enumerate(kernel.parameters)]
        self.run(kernel, sizes[:3], sizes[3], arguments, stream or 0, sizes[6])
