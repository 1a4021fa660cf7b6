"""Loads and stores."""

import functools

import numpy as np

from tests.gfx942.interpreter.memory import Fault
from tests.gfx942.interpreter.wave import LANES

DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
LOADS = DWORDS | {"ubyte": 1, "ushort": 2}
STORES = DWORDS | {"byte": 1, "byte_d16_hi": 1, "short": 2, "short_d16_hi": 2}
LDS_SIZES = {"b32": 4, "b64": 8, "b96": 12, "b128": 16}
RAW_DWORDS = 0x20000  # the last word of a buffer's descriptor


def _receive(wave, target, data, lanes):
    """Put each of `lanes`' bytes in its registers. The other active lanes get zeros."""
    received = np.zeros((LANES, 4 * target.count), np.uint8)
    received[lanes, : data.shape[1]] = data
    wave.set_vector(target, received)


def _sent(wave, instruction, source, size):
    first = 2 if instruction.opcode.endswith("d16_hi") else 0
    return wave.words(source).T.copy().view(np.uint8)[wave.active, first : first + size]


def _load(wave, target, addresses, size, lanes):
    data = wave.memory.load(addresses[lanes], size) if lanes.any() else np.zeros((0, size))
    _receive(wave, target, data, lanes)


def scalar_load(wave, instruction, target, base, offset):
    data = wave.memory.load(np.array([wave.scalar(base) + wave.scalar(offset)]), 4 * target.count)
    wave.set_scalar(target, int.from_bytes(data, "little"))


def _global_addresses(wave, address, base, offset):
    return wave.bits(address).astype(np.int64) + (0 if base is None else wave.scalar(base)) + offset


def global_load(size, wave, instruction, target, address, base, offset=0):
    _load(wave, target, _global_addresses(wave, address, base, offset), size, wave.active)


def global_store(size, wave, instruction, address, source, base, offset=0):
    if wave.active.any():
        addresses = _global_addresses(wave, address, base, offset)
        wave.memory.store(addresses[wave.active], _sent(wave, instruction, source, size))


def global_maximum(wave, instruction, address, source, base, offset=0):
    addresses = _global_addresses(wave, address, base, offset)
    for lane in np.flatnonzero(wave.active):
        found = wave.memory.load(addresses[[lane]], 4).view(np.uint32)
        wave.memory.store(addresses[[lane]], np.maximum(found, wave.bits(source)[lane]).view(np.uint8))


def buffer_load(size, wave, instruction, target, address, descriptor, scalar_offset, *, offen, offset=0):
    """A lane past the buffer's end reads zeros. Whatever the manual leaves in doubt is a fault."""
    low, high, length, kind = wave.scalars[descriptor.first : descriptor.first + 4]
    offsets = wave.bits(address).astype(np.int64) + offset
    inside = wave.active & (offsets < length)
    if high >> 16 or kind != RAW_DWORDS or wave.scalar(scalar_offset) or (offsets >= 2**32).any():
        raise Fault("only raw buffers are modelled, with no scalar offset and none that wraps")
    if (offsets[inside] + size > length).any():
        raise Fault("a load straddles the end of its buffer")
    _load(wave, target, (high << 32 | low) + offsets, size, inside)


def _lds_read(wave, instruction, target, address, size, offsets):
    addresses = wave.bits(address)
    parts = [wave.lds.load(wave, instruction, addresses + offset, size) for offset in offsets]
    _receive(wave, target, np.hstack(parts), wave.active)


def lds_read(size, wave, instruction, target, address, offset=0):
    _lds_read(wave, instruction, target, address, size, [offset])


def lds_read_two(size, step, wave, instruction, target, address, offset0=0, offset1=0):
    _lds_read(wave, instruction, target, address, size, [offset0 * step, offset1 * step])


def lds_write(size, wave, instruction, address, source, offset=0):
    wave.lds.store(wave, instruction, wave.bits(address) + offset, _sent(wave, instruction, source, size))


def lds_write_two(size, step, wave, instruction, address, first, second, offset0=0, offset1=0):
    lds_write(size, wave, instruction, address, first, offset0 * step)
    lds_write(size, wave, instruction, address, second, offset1 * step)


def lds_maximum(wave, instruction, address, source, offset=0):
    wave.lds.maximum(wave, instruction, wave.bits(address) + offset, wave.bits(source)[wave.active])


def permute_lanes(wave, instruction, target, address, source, offset=0):
    offered = np.where(wave.active, wave.bits(source), 0)
    wave.set_vector(target, offered[(wave.bits(address) + offset) // 4 % LANES])


def _family(prefix, handler, sizes):
    return {f"{prefix}_{name}": functools.partial(handler, size) for name, size in sizes.items()}


HANDLERS = {
    **{f"s_load_dword{count}": scalar_load for count in ("", "x2", "x4", "x8", "x16")},
    **_family("global_load", global_load, LOADS),
    **_family("global_store", global_store, STORES),
    **_family("buffer_load", buffer_load, LOADS),
    **_family("ds_read", lds_read, LDS_SIZES | {"u8": 1, "u16": 2}),
    **_family("ds_write", lds_write, LDS_SIZES | {"b8": 1, "b16": 2, "b16_d16_hi": 2}),
    **{
        f"ds_{name}2{spread}_b{8 * size}": functools.partial(handler, size, size * step)
        for name, handler in (("read", lds_read_two), ("write", lds_write_two))
        for spread, step in (("", 1), ("st64", 64))
        for size in (4, 8)
    },
    "global_atomic_umax": global_maximum,
    "ds_max_u32": lds_maximum,
    "ds_bpermute_b32": permute_lanes,
}
