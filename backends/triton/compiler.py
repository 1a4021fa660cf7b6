"""Compiles the kernels for a device, which need not be present."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from fp8dispatch.device import Device
from fp8dispatch.layout import ALIGNED
from fp8dispatch_backends.triton.epilogue import sum_splits
from fp8dispatch_backends.triton.grouped_kernel import grouped_gemm
from fp8dispatch_backends.triton.kernel import scaled_gemm
from fp8dispatch_backends.triton.variant import Depth, Grid, Output, Result, Steps, Variant

_SCALE = "*fp32", "fp32", Grid._make(["i32"] * 3 + ["i64"] * 2)
_RESULT = Result._make(["i32"] * 6 + ["i64"] * 2)
_DEPTH = Depth._make(["i32"] * 2 + ["i64"] * 2)
_STEPS = Steps._make(["i32"] + ["i64"] * 5)


def compile_kernel(constants: Variant | Output, device: Device) -> CompiledKernel:
    """The GEMM kernel of a Variant, or for an Output the kernel that adds up its splits.

    The binary's arguments are those of the launch with tuples flattened, and then Triton's own two.
    """
    out = constants.out if isinstance(constants, Variant) else constants
    ending = {"targets": ("*fp32", f"*{out.element}", "*fp32", "fp32"), "result": _RESULT}
    aligned = ["partials"]
    options: dict[str, int] = {"enable_fp_fusion": True}  # which is not the default from Triton 3.10 on
    if out.overlap:
        options["launch_pdl"] = True
    types: dict[str, object]
    if isinstance(constants, Variant):
        tile, kernel = constants.tile, scaled_gemm
        if tile.tma:
            a = f"tensordesc<{constants.a_type}[{tile.a_rows}, {constants.depth}]>"
            b = f"tensordesc<{constants.b_type}[{tile.n}, {constants.depth}]>"
        else:
            a, b = f"*{constants.a_type}", f"*{constants.b_type}"
            aligned += ["a", "b"]
        types = {"a": a, "b": b, "scale_a": _SCALE, "scale_b": _SCALE, "partials": "*fp32"}
        types |= {**ending, "depth": _DEPTH}
        if constants.groups:
            kernel, types = grouped_gemm, types | {"offsets": "*i32", "steps": _STEPS}
        types["V"] = "constexpr"
        options |= {"num_warps": tile.warps, "num_stages": tile.stages}
    else:
        kernel, types = sum_splits, {"partials": "*fp32", "splits": "i32", **ending, "OUT": "constexpr"}
    names = list(types)
    paths: list[tuple[int, ...]] = [(names.index(name),) for name in aligned]
    if out.vector > 1:
        paths.append((names.index("targets"), 1))
    hints = {path: [["tt.divisibility", ALIGNED]] for path in paths}
    return triton.compile(ASTSource(kernel, types, {names[-1]: constants}, hints), _target(device), options)


def _target(device: Device) -> GPUTarget:
    if device.vendor == "nvidia":
        return GPUTarget("cuda", device.capability, 32)
    return GPUTarget("hip", device.arch, 64 if device.arch.startswith("gfx9") else 32)
