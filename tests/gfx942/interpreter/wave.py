"""A wave's registers."""

import functools

import numpy as np

from tests.gfx942.interpreter.code_object import EXEC, Register

LANES = 64
ALL_LANES = 2**LANES - 1
POISON = 0x7FC0DEAD  # in a register that was never written: a NaN, and an index far out of bounds

# By the suffixes of opcodes. The 24-bit instructions cut their operands themselves.
TYPES = {
    f"{kind}{bits}": np.dtype(f"{kind.replace('b', 'u')}{(32 if bits == 24 else bits) // 8}")
    for kind in "buif"
    for bits in (16, 24, 32, 64)
}


@functools.cache
def types_of(opcode):
    """The types of an instruction's result and of its sources."""
    named = [TYPES[part] for part in opcode.split("_") if part in TYPES] or [TYPES["b32"]]
    return named[0], named[-1]


@functools.lru_cache(maxsize=4096)
def lanes_of(mask):
    return np.array([mask >> lane & 1 for lane in range(LANES)], bool)


@functools.lru_cache(maxsize=4096)
def _in_every_lane(value, is_wide):
    return np.full(LANES, value, np.uint64 if is_wide else np.uint32)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little"), "little")


class Wave:
    def __init__(self, index, address, memory, lds):
        self.index, self.address, self.memory, self.lds = index, address, memory, lds
        self.scalars = [POISON] * 128
        self.vectors = np.full((512, LANES), POISON, np.uint32)
        self.scc = False
        self.set_scalar(EXEC, ALL_LANES)

    @property
    def active(self):
        return lanes_of(self.scalars[EXEC.first] | self.scalars[EXEC.first + 1] << 32)

    def scalar(self, operand, bits=32):
        """A scalar register's bits, or those of a constant that is `bits` wide."""
        if isinstance(operand, Register):
            low, *high = self.scalars[operand.first : operand.first + operand.count]
            return low | high[0] << 32 if high else low
        if isinstance(operand, float):
            return int(np.array(operand, TYPES[f"f{bits}"]).view(TYPES[f"u{bits}"]))
        return operand & (2**bits - 1)

    def set_scalar(self, register, value):
        for word in range(register.count):
            self.scalars[register.first + word] = value >> 32 * word & 0xFFFFFFFF

    def words(self, register):
        """Vector registers as [word, lane]."""
        return self.vectors[register.first : register.first + register.count]

    def bits(self, operand, bits=32):
        """Any operand in every lane, as wide as its registers, or as `bits` if it is a constant."""
        if not isinstance(operand, Register):
            return _in_every_lane(self.scalar(operand, bits), bits == 64)
        if not operand.is_vector:
            return _in_every_lane(self.scalar(operand), operand.count == 2)
        if operand.count == 1:
            return self.vectors[operand.first]
        return self.words(operand).T.copy().view(np.uint64)[:, 0]

    def set_vector(self, register, values):
        """Write the active lanes, from one value for each lane. A 16-bit value clears the upper half."""
        if values.itemsize == 2:
            values = values.view(np.uint16).astype(np.uint32)
        words = np.ascontiguousarray(values).view(np.uint32).reshape(LANES, register.count).T
        active = self.active
        np.copyto(self.words(register), words, where=active is lanes_of(ALL_LANES) or active)
