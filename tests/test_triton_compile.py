"""The Triton kernels compiled for GPUs that are not here, and judged by their machine code."""

import re
import subprocess
from dataclasses import replace

import pytest

from fp8dispatch.device import described
from fp8dispatch_backends.triton import interpreting
from tests.support import BF16, E4M3, E4M3_FNUZ, E5M2, FP32, Case, routes_of

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(interpreting(), reason="TRITON_INTERPRET is set")

INSTRUCTIONS = {
    "sm80": r"mma\.sync\S*\.f32\.bf16\.bf16",
    "sm89": r"mma\.sync\S*\.f32\.e4m3\.e4m3",
    "sm90": r"wgmma\.mma_async\S*\.f32\.e4m3\.e4m3",
    "sm100": r"tcgen05\.mma\S*kind::f8f6f4",
    "sm120": r"mma\.sync\S*\.f32\.e4m3\.e4m3",
    "gfx90a": r"v_mfma_f32_\w+bf16",
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
    "gfx950": r"v_mfma_f32_\w+_f8f6f4",
}
LARGE = Case(4096, 4096, 4096, "blockwise", out_dtype=BF16)


def variants(target, *cases):
    return list(
        dict.fromkeys(route.offer.kernel for case in cases for route in routes_of("triton", case, target))
    )


def compiled(constants, target, folder):
    """The kernel's assembly, once it is known to fit the device and to keep everything in registers."""
    from fp8dispatch_backends.triton.compiler import compile_kernel

    device = described(target)
    kernel = compile_kernel(constants, device)
    assert kernel.metadata.shared <= device.shared_memory, constants
    if device.vendor == "amd":
        assert re.search(r"\.private_segment_fixed_size: 0\b", kernel.asm["amdgcn"]), constants
        return kernel.asm["amdgcn"], kernel.asm["ttgir"]
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"], text=True
    )
    assert " STACK:0 " in usage, (constants, usage)
    return kernel.asm["ptx"], kernel.asm["ttgir"]


def check(variant, target, folder, instruction=None):
    assembly, ir = compiled(variant, target, folder)
    assert re.search(instruction or INSTRUCTIONS[target], assembly), variant
    if target.startswith("sm"):
        assert ("cp.async.bulk.tensor" if variant.tile.tma else "cp.async.cg") in assembly, variant
    assert "tt.fp_to_fp" not in ir, f"{variant}: operands must reach the tensor cores unconverted"
    if variant.tile.pair:
        assert "{pendings = 2" in ir, f"{variant}: both products must run on while the loads are issued"
    loop = ir[ir.index("scf.for") : ir.index("scf.yield")]
    assert ("arith.addf" in loop) == variant.promote, f"{variant}: promotion is an addition in the loop"


@pytest.mark.parametrize("scaling", ["rowwise", "blockwise"])
def test_every_hopper_tile(scaling, tmp_path):
    for variant in variants("sm90", *(replace(LARGE, m=m, scaling=scaling) for m in (1, 32, 4096))):
        check(variant, "sm90", tmp_path)


@pytest.mark.parametrize("target", [x for x in INSTRUCTIONS if x != "sm90"])
def test_each_family_on_other_gpus(target, tmp_path):
    few_rows = replace(LARGE, m=1, scaling="rowwise")
    for case in (few_rows, LARGE, replace(LARGE, scaling="groupwise", out_dtype=E4M3)):
        check(variants(target, case)[-1], target, tmp_path)


@pytest.mark.parametrize("target", ["sm89", "sm100", "sm120", "gfx942", "gfx950"])
def test_mixed_formats_in_fine_blocks_on_other_gpus(target, tmp_path):
    (variant,) = variants(target, Case(1, 64, 256, "blocks_of_32", (E5M2, E4M3)))
    # On AMD they are widened, since Triton 3.6 swaps the two formats there.
    check(variant, target, tmp_path, r"mma\S*(e4m3\.e5m2|f8f6f4)|v_mfma_f32_\w+bf16")


@pytest.mark.parametrize(
    ("case", "instruction"),
    [
        (replace(LARGE, scaling="groupwise", out_dtype=FP32, accumulate=True), None),
        (replace(LARGE, scaling="rowwise", fast_accum=True), None),
        (replace(LARGE, scaling="blocks_of_32"), None),
        (replace(LARGE, n=4097), None),
        (replace(LARGE, out_dtype=E4M3), None),
        (replace(LARGE, formats=(E5M2, E4M3)), r"wgmma\S*\.f32\.e5m2\.e4m3"),
        (replace(LARGE, formats=(E4M3, E4M3_FNUZ)), r"wgmma\S*\.f32\.bf16\.bf16"),
    ],
    ids=str,
)
def test_the_largest_hopper_tile_with_other_options(case, instruction, tmp_path):
    check(variants("sm90", case)[-1], "sm90", tmp_path, instruction)


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_splits_are_added_up_without_atomics(target, tmp_path):
    assembly, _ = compiled(variants(target, LARGE)[0].out, target, tmp_path)
    assert not re.search(r"\b(atom|red)\.|_atomic_", assembly)


def test_an_overlapped_launch_waits_before_it_touches_memory(tmp_path):
    few_rows, many_rows = variants("sm90", replace(LARGE, m=1))[0], variants("sm90", LARGE)[-1]
    for constants in (few_rows, many_rows, few_rows.out):
        assembly, _ = compiled(constants, "sm90", tmp_path)
        assert (
            re.search(r"griddepcontrol\.wait|(ld|st)\.global|cp\.async", assembly)[0] == "griddepcontrol.wait"
        )
