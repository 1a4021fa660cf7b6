"""Vector arithmetic. An opcode's suffixes give the types of its result and its sources."""

import functools

import numpy as np

from tests.gfx942.interpreter.code_object import Register
from tests.gfx942.interpreter.memory import Fault
from tests.gfx942.interpreter.wave import LANES, lanes_of, mask_of, types_of

# The part of a register that an SDWA instruction selects: its first bit and its mask.
PARTS = {f"BYTE_{i}": (8 * i, 0xFF) for i in range(4)} | {f"WORD_{i}": (16 * i, 0xFFFF) for i in range(2)}
LOW_24 = 0xFFFFFF


def _same(x):
    return x


def _fma(x, y, z):
    return x.astype(np.float64) * y + z


def _field(x, offset, width):
    """Shifts the field to the top and back, which extends its sign if `x` has one."""
    above = np.maximum(32 - (width & 31).astype(np.int32) - (offset & 31).astype(np.int32), 0).astype(x.dtype)
    return np.where(width & 31, x << above >> (above + (offset & 31)), 0)


def _permute(high, low, selector):
    choices = np.zeros((LANES, 14), np.uint8)  # eight bytes, four signs, 0x00 and 0xFF
    choices[:, :8], choices[:, 13] = np.stack([low, high], 1).view(np.uint8), 0xFF
    choices[:, 8:12] = (choices[:, 1:8:2] >> 7) * 0xFF
    picks = np.minimum(selector.view(np.uint8).reshape(LANES, 4), 13)
    return np.take_along_axis(choices, picks, 1).view(np.uint32)[:, 0]


def _reverse(x):
    return np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little").view(np.uint32)


ARITHMETIC = {
    **dict.fromkeys(("v_mov_b32", "v_mov_b64", "v_cvt_f32_u32", "v_cvt_f32_f16", "v_cvt_f16_f32"), _same),
    **{f"v_accvgpr_{name}_b32": _same for name in ("read", "write", "mov")},
    **{f"v_add_{suffix}": np.add for suffix in ("u16", "u32", "f32")},
    **{f"v_min_{suffix}": np.minimum for suffix in ("u32", "i32")},
    **{f"v_max_{suffix}": np.maximum for suffix in ("u32", "i32")},
    **{f"v_lshlrev_b{bits}": lambda n, x, bits=bits: x << (n & bits - 1) for bits in (16, 32, 64)},
    **{f"v_lshrrev_b{bits}": lambda n, x, bits=bits: x >> (n & bits - 1) for bits in (16, 32, 64)},
    "v_ashrrev_i32": lambda n, x: x >> (n & 31),
    "v_ashrrev_i64": lambda n, x: x >> (n & 63),
    "v_max3_u32": lambda x, y, z: np.maximum(np.maximum(x, y), z),
    "v_sub_u32": np.subtract,
    "v_subrev_u32": lambda x, y: y - x,
    "v_add3_u32": lambda x, y, z: x + y + z,
    "v_xad_u32": lambda x, y, z: (x ^ y) + z,
    "v_add_lshl_u32": lambda x, y, n: x + y << (n & 31),
    "v_lshl_add_u32": lambda x, n, y: (x << (n & 31)) + y,
    "v_lshl_add_u64": lambda x, n, y: (x.astype(np.uint64) << (n & 7)) + y,
    "v_mul_lo_u32": np.multiply,
    "v_mul_hi_u32": lambda x, y: x.astype(np.uint64) * y >> 32,
    "v_mul_u32_u24": lambda x, y: (x & LOW_24) * (y & LOW_24),
    "v_mad_u32_u24": lambda x, y, z: (x & LOW_24) * (y & LOW_24) + z,
    "v_mul_i32_i24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "v_mad_i32_i24": lambda x, y, z: (x << 8 >> 8) * (y << 8 >> 8) + z,
    "v_alignbit_b32": lambda high, low, n: (high.astype(np.uint64) << 32 | low) >> (n & 31),
    "v_not_b32": np.invert,
    "v_and_b32": np.bitwise_and,
    "v_or_b32": np.bitwise_or,
    "v_xor_b32": np.bitwise_xor,
    "v_or3_b32": lambda x, y, z: x | y | z,
    "v_and_or_b32": lambda x, y, z: x & y | z,
    "v_lshl_or_b32": lambda x, n, y: x << (n & 31) | y,
    "v_bfi_b32": lambda mask, x, y: mask & x | ~mask & y,
    "v_bfe_u32": _field,
    "v_bfe_i32": _field,
    "v_bfrev_b32": _reverse,
    "v_perm_b32": _permute,
    "v_pack_b32_f16": lambda low, high: np.stack([low, high], 1).view(np.uint32)[:, 0],
    "v_mul_f32": np.multiply,
    "v_fma_f32": _fma,
    "v_min_f32": np.fmin,
    "v_max_f32": np.fmax,
    "v_rcp_f32": np.reciprocal,
    "v_rcp_iflag_f32": np.reciprocal,
    # The steps of an IEEE division. The last one is given both operands, and can just divide.
    "v_div_fmas_f32": _fma,
    "v_div_fixup_f32": lambda quotient, divisor, dividend: dividend / divisor,
    "v_cvt_u32_f32": lambda x: np.nan_to_num(x.astype(np.float64)).clip(0, 2**32 - 1),
    "v_cvt_f32_ubyte0": lambda x: x.view(np.uint32) & 0xFF,
}
PACKED = {"v_pk_add_f32": np.add, "v_pk_mul_f32": np.multiply, "v_pk_fma_f32": _fma}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "ngt": lambda x, y: ~(x > y),
    "u": lambda x, y: np.isnan(x) | np.isnan(y),
    "o": lambda x, y: ~np.isnan(x) & ~np.isnan(y),
}


def _sources(wave, dtype, operands, src0_sel="DWORD", src1_sel="DWORD"):
    values = []
    for operand, part in zip(operands, (src0_sel, src1_sel, "DWORD"), strict=False):
        bits = wave.bits(operand, 8 * dtype.itemsize)
        if part != "DWORD":
            bits = bits >> PARTS[part][0] & PARTS[part][1]
        value = (
            bits.astype(np.uint16).view(dtype)
            if dtype.itemsize == 2
            else bits.view(f"{dtype.kind}{bits.itemsize}")
        )
        if isinstance(operand, Register) and (operand.absolute or operand.negated):
            real = value.view(f"f{value.itemsize}")
            real = abs(real) if operand.absolute else real
            value = (-real if operand.negated else real).view(value.dtype)
        values.append(value)
    return values


def _deliver(wave, target, result, dst_sel, dst_unused):
    if dst_sel != "DWORD":
        if dst_unused != "UNUSED_PAD":
            raise Fault(f"{dst_unused} is not modelled")
        first, mask = PARTS[dst_sel]
        result = (result.view(f"u{result.itemsize}").astype(np.uint32) & mask) << first
    wave.set_vector(target, result)


def compute(function, wave, instruction, target, *sources, dst_sel="DWORD", dst_unused=None, **parts):
    result_type, source_type = types_of(instruction.opcode)
    result = function(*_sources(wave, source_type, sources, **parts)).astype(result_type)
    _deliver(wave, target, result, dst_sel, dst_unused)


def compare(function, wave, instruction, target, *sources, **parts):
    holds = function(*_sources(wave, types_of(instruction.opcode)[1], sources, **parts))
    wave.set_scalar(target, mask_of(holds & wave.active))


def in_class(wave, instruction, target, source, classes):
    """Bits 0 and 1 of `classes` are the NaNs, and bits 2 to 9 run from minus infinity to infinity."""
    (x,) = _sources(wave, np.dtype(np.float32), [source])
    rank = (x != 0).astype(np.uint32) + (abs(x) >= np.finfo(np.float32).smallest_normal) + np.isinf(x)
    bit = np.where(np.isnan(x), x.view(np.uint32) >> 22 & 1, np.where(np.signbit(x), 5 - rank, 6 + rank))
    wave.set_scalar(target, mask_of((wave.bits(classes) >> bit & 1).astype(bool) & wave.active))


def select(wave, instruction, target, if_clear, if_set, mask, dst_sel="DWORD", dst_unused=None, **parts):
    if_clear, if_set = _sources(wave, np.dtype(np.uint32), (if_clear, if_set), **parts)
    _deliver(wave, target, np.where(lanes_of(wave.scalar(mask, 64)), if_set, if_clear), dst_sel, dst_unused)


def multiply_add_wide(wave, instruction, target, carry, x, y, addend):
    """The carry is not formed, and keeps no value that a later instruction could pass off as it."""
    wide, narrow = types_of(instruction.opcode)
    x, y = _sources(wave, narrow, (x, y))
    wave.set_vector(target, x.astype(wide) * y + wave.bits(addend, 64).view(wide))
    wave.set_scalar(carry, 0x5555555555555555)


def with_carry(sign, wave, instruction, target, carry_out, x, y, carry_in=0):
    x, y = (wave.bits(source).astype(np.int64) for source in (x, y))
    exact = x + sign * (y + lanes_of(wave.scalar(carry_in, 64)))
    wave.set_vector(target, exact.astype(np.uint32))
    wave.set_scalar(carry_out, mask_of((exact >> 32 != 0) & wave.active))


def packed_maximum(wave, instruction, target, x, y):
    if not isinstance(x, Register) or not isinstance(y, Register):
        raise Fault("packed constants are not modelled")
    wave.set_vector(
        target, np.maximum(wave.bits(x).view(np.uint16), wave.bits(y).view(np.uint16)).view(np.uint32)
    )


def mixed_fma(wave, instruction, target, *sources, op_sel=(0, 0, 0), op_sel_hi=(0, 0, 0)):
    """`op_sel_hi` says which sources are fp16, and `op_sel` in which half they lie."""
    values = (
        wave.bits(source).view(np.float16)[half::2] if is_half else wave.bits(source).view(np.float32)
        for source, half, is_half in zip(sources, op_sel, op_sel_hi, strict=True)
    )
    wave.set_vector(target, _fma(*values).astype(np.float32))


def _halves(wave, operand):
    """A packed source as [half, lane]. A constant is in the low half."""
    return wave.bits(operand).astype(np.uint64).view(np.float32).reshape(LANES, 2).T


def packed(function, wave, instruction, target, *sources, op_sel=(0, 0, 0), op_sel_hi=(1, 1, 1)):
    picked = (_halves(wave, source)[[op_sel[i], op_sel_hi[i]]] for i, source in enumerate(sources))
    wave.set_vector(target, function(*picked).astype(np.float32).T)


def packed_move(wave, instruction, target, low, high, op_sel=(0, 0)):
    wave.set_vector(target, np.stack([_halves(wave, low)[op_sel[0]], _halves(wave, high)[op_sel[1]]], 1))


def read_lane(wave, instruction, target, source, lane=None):
    lane = wave.active.argmax() if lane is None else wave.scalar(lane) % LANES
    wave.set_scalar(target, int(wave.bits(source)[lane]))


def write_lane(wave, instruction, target, source, lane):
    wave.words(target)[0, wave.scalar(lane) % LANES] = wave.scalar(source)


HANDLERS = {
    **{opcode: functools.partial(compute, function) for opcode, function in ARITHMETIC.items()},
    **{opcode: functools.partial(packed, function) for opcode, function in PACKED.items()},
    **{
        f"v_cmp_{name}_{suffix}": functools.partial(compare, function)
        for name, function in COMPARISONS.items()
        for suffix in ("u16", "u32", "i32", "u64", "i64", "f32")
    },
    "v_fmac_f32": lambda wave, instruction, target, x, y: compute(
        _fma, wave, instruction, target, x, y, target
    ),
    "v_div_scale_f32": lambda wave, instruction, target, flag, x, *_: compute(
        _same, wave, instruction, target, x
    ),
    **dict.fromkeys(("v_add_co_u32", "v_addc_co_u32"), functools.partial(with_carry, 1)),
    **dict.fromkeys(("v_sub_co_u32", "v_subb_co_u32"), functools.partial(with_carry, -1)),
    "v_subbrev_co_u32": lambda wave, instruction, target, carry_out, x, y, carry_in: with_carry(
        -1, wave, instruction, target, carry_out, y, x, carry_in
    ),
    "v_pk_max_u16": packed_maximum,
    "v_fma_mix_f32": mixed_fma,
    "v_cmp_class_f32": in_class,
    "v_cndmask_b32": select,
    "v_mad_u64_u32": multiply_add_wide,
    "v_mad_i64_i32": multiply_add_wide,
    "v_pk_mov_b32": packed_move,
    "v_readlane_b32": read_lane,
    "v_readfirstlane_b32": read_lane,
    "v_writelane_b32": write_lane,
}
