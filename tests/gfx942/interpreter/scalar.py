"""Scalar arithmetic and branches."""

import functools
import operator
from dataclasses import replace

from tests.gfx942.interpreter.code_object import EXEC, VCC
from tests.gfx942.interpreter.wave import types_of

LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda x, y: x & ~y,
    "orn2": lambda x, y: x | ~y,
    "not": operator.invert,
}
ORDER = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {"lg": operator.ne}

# The instructions, by what they leave in SCC.
UNCHANGED = {
    "s_mov_b32": lambda x: x,
    "s_mov_b64": lambda x: x,
    "s_brev_b32": lambda x: int(f"{x:032b}"[::-1], 2),
    "s_flbit_i32_b32": lambda x: 32 - x.bit_length() if x else -1,
    "s_mul_i32": operator.mul,
    "s_mul_hi_i32": lambda x, y: x * y >> 32,
    "s_mul_hi_u32": lambda x, y: x * y >> 32,
}
NONZERO = {
    **{f"s_{name}_b{bits}": function for name, function in LOGIC.items() for bits in (32, 64)},
    "s_lshl_b32": lambda x, y: x << y % 32,
    "s_lshl_b64": lambda x, y: x << y % 64,
    "s_lshr_b32": lambda x, y: x >> y % 32,
    "s_lshr_b64": lambda x, y: x >> y % 64,
    "s_ashr_i32": lambda x, y: x >> y % 32,
    "s_ashr_i64": lambda x, y: x >> y % 64,
    "s_bfe_u32": lambda x, y: x >> y % 32 & 2 ** (y >> 16 & 127) - 1,
    "s_bfe_i32": lambda x, y: signed(x >> y % 32, width) if (width := y >> 16 & 127) else 0,
    "s_abs_i32": abs,
}
OVERFLOW = {
    **{f"s_add_{kind}32": operator.add for kind in "iu"},
    **{f"s_sub_{kind}32": operator.sub for kind in "iu"},
    **{f"s_lshl{n}_add_u32": lambda x, y, n=n: (x << n) + y for n in (1, 2, 3, 4)},
}
WITH_CARRY = {
    "s_addc_u32": lambda x, y, carry: x + y + carry,
    "s_subb_u32": lambda x, y, carry: x - y - carry,
}
FIRST_CHOSEN = {f"s_{function.__name__}_{kind}32": function for function in (min, max) for kind in "iu"}
BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.scalar(VCC),
    "s_cbranch_vccnz": lambda wave: wave.scalar(VCC),
    "s_cbranch_execz": lambda wave: not wave.scalar(EXEC),
    "s_cbranch_execnz": lambda wave: wave.scalar(EXEC),
}


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def _values(wave, instruction, operands):
    dtype = types_of(instruction.opcode)[0]
    values = [wave.scalar(operand, 8 * dtype.itemsize) for operand in operands]
    return [signed(value, 8 * dtype.itemsize) for value in values] if dtype.kind == "i" else values


def compute(function, wave, instruction, target, *sources):
    opcode, values = instruction.opcode, _values(wave, instruction, sources)
    result = function(*values, wave.scc) if opcode in WITH_CARRY else function(*values)
    wave.set_scalar(target, result)
    if opcode in NONZERO:
        wave.scc = wave.scalar(target) != 0
    elif opcode in FIRST_CHOSEN:
        wave.scc = result != values[1]
    elif opcode not in UNCHANGED:
        wave.scc = [result] != _values(wave, instruction, [target])


def compare(function, wave, instruction, *sources):
    wave.scc = bool(function(*_values(wave, instruction, sources)))


def select(wave, instruction, target, *sources):
    wave.set_scalar(target, _values(wave, instruction, sources)[not wave.scc])


def save_exec(function, wave, instruction, target, source):
    before = wave.scalar(EXEC)
    wave.set_scalar(EXEC, function(wave.scalar(source, 64), before))
    wave.set_scalar(target, before)
    wave.scc = wave.scalar(EXEC) != 0


def branch(is_taken, wave, instruction, words):
    if is_taken(wave):
        wave.address += 4 * signed(words, 16)


def with_short_constant(opcode, sources):
    """The form of an instruction whose last source is a 16-bit constant, and whose first is its target."""

    def handle(wave, instruction, register, constant):
        constant = signed(constant, 16) if opcode.endswith(("i32", "b32")) else constant
        HANDLERS[opcode](wave, replace(instruction, opcode=opcode), *[register] * sources, constant)

    return handle


HANDLERS = {
    **{
        opcode: functools.partial(compute, function)
        for opcode, function in (UNCHANGED | NONZERO | OVERFLOW | WITH_CARRY | FIRST_CHOSEN).items()
    },
    **{
        f"s_cmp_{name}_{suffix}": functools.partial(compare, function)
        for name, function in ORDER.items()
        for suffix in ("i32", "u32", "u64")
    },
    **{
        f"s_cmpk_{name}_{kind}32": with_short_constant(f"s_cmp_{name}_{kind}32", 1)
        for name in ORDER
        for kind in "iu"
    },
    **{f"s_{name}_saveexec_b64": functools.partial(save_exec, function) for name, function in LOGIC.items()},
    **{opcode: functools.partial(branch, is_taken) for opcode, is_taken in BRANCHES.items()},
    **dict.fromkeys(("s_waitcnt", "s_nop", "s_setprio"), lambda *operands, **counters: None),
    "s_bitcmp0_b32": functools.partial(compare, lambda x, y: ~x >> y % 32 & 1),
    "s_bitcmp1_b32": functools.partial(compare, lambda x, y: x >> y % 32 & 1),
    "s_cselect_b32": select,
    "s_cselect_b64": select,
    "s_movk_i32": with_short_constant("s_mov_b32", 1),
    "s_addk_i32": with_short_constant("s_add_i32", 2),
    "s_mulk_i32": with_short_constant("s_mul_i32", 2),
}
