"""The run-time side of the SM89 kernels: from a request and a kernel to a launch."""

from typing import Any

from fp8dispatch.addresses import from_addresses, tensor_scales
from fp8dispatch.device import Device, probe
from fp8dispatch.formats import FP8
from fp8dispatch.layout import ceil_div
from fp8dispatch.request import GemmRequest, Launch, Operand
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.cutlass.formats import FORMAT_CODES
from fp8dispatch_backends.cutlass.sm89.kernel import ARCH, PTX_ARCH, Kernel

BAND_ROWS = 1024  # of the activation, that L2 keeps while the weight passes
QUAD = 4  # the columns that a thread stores at once


def build(request: GemmRequest, kernel: Kernel, device: Device) -> Launch:
    from fp8dispatch_backends.cutlass import driver  # imports the compiler

    assert device.handle is not None
    gpu, tile, out = device.handle.index, kernel.tile, request.out
    # A newer GPU that stands in for this one compiles the PTX for itself.
    arch = ARCH if probe(device.handle).arch == device.arch else PTX_ARCH
    function = driver.load(kernel.program, arch, tile.family, gpu)
    run = driver.launcher(function, gpu, (tile.count(request), 1, 1), 32 * tile.warps, kernel.shared_bytes)
    pack = packer(
        kernel.program,
        **_side_fields("a", request.a),
        **_side_fields("b", request.b),
        out_row_stride=out.strides[0],
        out_column_stride=out.strides[1],
        m=request.m,
        n=request.n,
        k=request.k,
        band=ceil_div(min(request.m, BAND_ROWS), tile.m),
        out_format=FORMAT_CODES[out.dtype],
        out_in_quads=out.rows_aligned(QUAD * out.dtype.itemsize),
        bias_format=FORMAT_CODES[request.bias.dtype] if request.bias else 0,
        accumulate=request.accumulate,
    )
    a_is_tensor, b_is_tensor, out_is_tensor = tensor_scales(request)
    out_is_number = out.dtype in FP8 and not out_is_tensor

    def launch(
        a: int, b: int, scale_a: Any, scale_b: Any, bias: Any, out: int, out_scale: Any, _: None
    ) -> None:
        run(
            pack(
                a,
                b,
                scale_a if a_is_tensor else 0,
                scale_b if b_is_tensor else 0,
                bias or 0,
                out,
                out_scale if out_is_tensor else 0,
                0.0 if a_is_tensor else scale_a,
                0.0 if b_is_tensor else scale_b,
                out_scale if out_is_number else 1.0,
            )
        )

    return from_addresses(launch, request)


def _side_fields(name: str, side: Operand) -> dict[str, int]:
    (stride, k_stride), (shift, k_shift) = side.scale_strides, side.shifts
    return {
        f"{name}_pitch": side.data.strides[0],
        f"{name}_scale_stride": 4 * stride,
        f"{name}_scale_k_stride": 4 * k_stride,
        f"{name}_shift": shift,
        f"{name}_k_shift": k_shift,
    }
