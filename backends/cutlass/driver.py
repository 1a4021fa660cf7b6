"""Loads and launches kernels through the CUDA driver.

The calls that take raw memory go through ctypes, which costs a launch a microsecond less than the bindings.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from cuda.bindings import driver as cuda

from fp8dispatch.private import current_stream
from fp8dispatch_backends.cutlass import compiler
from fp8dispatch_backends.sources import Program

STREAMS_KEPT = 64
_API_VERSION = 12000


class DriverError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a binding returned beside its status."""
    if (status := result[0]) == 0:
        return result[1] if len(result) > 1 else None
    # A driver may be newer than the bindings, and know more errors.
    name = next((known.name for known in cuda.CUresult if known == status), f"error {status}")
    # Memory may be free again at the next call, so its lack must not mark a kernel as broken.
    kind = torch.OutOfMemoryError if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
    raise kind(f"the CUDA driver reported {name}")


@functools.cache
def entry_point(name: str) -> Any:
    """A driver function. Its arguments are ctypes values, or integers that fit an int."""
    # torch's default stream is the legacy one.
    flags = cuda.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = checked(cuda.cuGetProcAddress(name.encode(), _API_VERSION, int(flags)))
    if not address:  # the look-up itself succeeds
        raise DriverError(f"the CUDA driver has no {name} (to mend it: update the driver)")
    return ctypes.CFUNCTYPE(c_int)(int(address))


@functools.cache
def _primary_context(gpu: int) -> Any:
    checked(cuda.cuInit(0))
    return checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(gpu))))


def bind_context(gpu: int) -> None:
    """torch binds its context to a thread only when that thread first calls the CUDA runtime."""
    checked(cuda.cuCtxSetCurrent(_primary_context(gpu)))


@functools.cache
def load(program: Program, arch: str, name: str, gpu: int) -> Any:
    """The kernel `name` on one GPU, allowed all the shared memory there is. It is never unloaded."""
    image = compiler.binary(program, arch)
    bind_context(gpu)
    function = checked(cuda.cuModuleGetFunction(checked(cuda.cuModuleLoadData(image)), name.encode()))
    limit = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    attribute = cuda.CUfunction_attribute
    static = checked(cuda.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    dynamic = checked(cuda.cuDeviceGetAttribute(limit, checked(cuda.cuDeviceGet(gpu)))) - static
    checked(
        cuda.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
    )
    return function


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute, for the attributes whose value is up to three integers."""

    _fields_ = (("id", c_uint64), ("value", c_uint32 * 16))


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


def _config(
    grid: tuple[int, int, int], threads: int, shared_bytes: int, cluster: int, overlapped: bool, stream: int
) -> _Config:
    names, attributes = cuda.CUlaunchAttributeID, []
    if cluster > 1:
        attributes.append(_Attribute(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, (cluster, 1, 1)))
    if overlapped:
        attributes.append(_Attribute(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
    array = (_Attribute * len(attributes))(*attributes)
    return _Config(grid, (threads, 1, 1), shared_bytes, stream, array, len(attributes))


def resident_clusters(function: Any, gpu: int, threads: int, shared_bytes: int, cluster: int) -> int:
    """How many clusters of two or more blocks the GPU runs at once."""
    bind_context(gpu)
    count, config = c_int(), _config((cluster, 1, 1), threads, shared_bytes, cluster, False, 0)
    query = entry_point("cuOccupancyMaxActiveClusters")
    checked((query(byref(count), c_void_p(int(function)), byref(config)),))
    return count.value


def launcher(
    function: Any,
    gpu: int,
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
    overlapped: bool = False,
) -> Callable[[Any], None]:
    """A function that launches the kernel on torch's current stream, given its one argument.

    That is packed bytes, or the last of an `Argument`'s views. The driver copies it at once.

    An `overlapped` kernel (SM90 and newer) may start before the previous one has finished, and must
    call `wait_for_previous_kernel` before it touches global memory.
    """
    launch_kernel, handle = entry_point("cuLaunchKernelEx"), c_void_p.from_param(int(function))

    @functools.lru_cache(maxsize=STREAMS_KEPT)
    def config_for(stream: int) -> Any:
        return byref(_config(grid, threads, shared_bytes, cluster, overlapped, stream))

    def launch(argument: Any) -> None:
        config = config_for(current_stream(gpu))
        arguments = byref(c_char_p(argument)) if type(argument) is bytes else argument
        if status := launch_kernel(config, handle, arguments, None):
            if status in (cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT, cuda.CUresult.CUDA_ERROR_INVALID_HANDLE):
                bind_context(gpu)
                status = launch_kernel(config, handle, arguments, None)
            checked((status,))

    return launch
