"""TMA descriptors, encoded once for a plan and pointed at each call's tensors for free."""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from cuda.bindings import driver as cuda

from fp8dispatch.layout import ALIGNED, Layout, round_up
from fp8dispatch_backends.cutlass.driver import DriverError, bind_context, checked, entry_point

_Type, _Swizzle = cuda.CUtensorMapDataType, cuda.CUtensorMapSwizzle
# Only fp32 is ever added to; the rest is moved as bits.
_TYPES = {
    1: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: _Type.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}
_SWIZZLES = {
    16: _Swizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: _Swizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: _Swizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: _Swizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_Promotion = cuda.CUtensorMapL2promotion
_PROMOTIONS = {
    128: _Promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: _Promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}
_PROBES = (0x7F0000000000, 0x12345678FF0)


class Stack(NamedTuple):
    """A third axis, of matrices."""

    size: int
    stride: int  # in elements


def descriptor(
    matrix: Layout, box_rows: int, box_bytes: int, gpu: int, fetch: int = 128, stack: Stack | None = None
) -> bytes:
    """All but the address of the descriptor of a row-major matrix, whose boxes are swizzled by their width.

    L2 rounds what it fetches for it to `fetch` bytes.

    A descriptor's first 8 bytes are its address. CUDA calls the type opaque, so that is confirmed here
    for each one: encoding it anew in every call would cost more than the launch.
    """
    if box_rows == 0:
        return b""
    bind_context(gpu)
    first, second = (_encode(matrix, box_rows, box_bytes, address, fetch, stack) for address in _PROBES)
    addresses = tuple(int.from_bytes(encoded[:8], "little") for encoded in (first, second))
    if addresses != _PROBES or first[8:] != second[8:]:
        raise DriverError("this CUDA driver lays out tensor maps in an unknown way")
    return first[8:]


def _encode(
    matrix: Layout, box_rows: int, box_bytes: int, address: int, fetch: int, stack: Stack | None
) -> bytes:
    size, (rows, columns) = matrix.dtype.itemsize, matrix.shape
    count, stride = stack or (1, 0)
    memory = ctypes.create_string_buffer(256)
    aligned = round_up(ctypes.addressof(memory), 128)
    status = entry_point("cuTensorMapEncodeTiled")(
        c_void_p(aligned),
        int(_TYPES[size]),
        3 if stack else 2,
        c_void_p(address),
        (c_uint64 * 3)(columns, rows, count),
        (c_uint64 * 2)(matrix.strides[0] * size, stride * size if count > 1 else ALIGNED),
        (c_uint32 * 3)(box_bytes // size, box_rows, 1),
        (c_uint32 * 3)(1, 1, 1),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(_SWIZZLES[box_bytes]),
        int(_PROMOTIONS[fetch]),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # zeros
    )
    checked((status,))
    return ctypes.string_at(aligned, 128)
