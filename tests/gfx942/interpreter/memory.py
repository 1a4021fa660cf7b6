"""Global memory and LDS, which refuse what the hardware would let pass unnoticed."""

import ctypes
import functools

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

LDS_BYTES, BANKS = 64 * 1024, 32
NOBODY, SEVERAL = -1, -2


class Fault(Exception):
    """A kernel did what it must not, or what the interpreter does not know."""


def address_of(tensor):
    return tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize


class Region:
    """The bytes that a tensor spans. Those between its elements are out of bounds."""

    def __init__(self, tensor):
        shape = (*tensor.shape, tensor.itemsize)
        strides = (*(stride * tensor.itemsize for stride in tensor.stride()), 1)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self.start = address_of(tensor)
        self.bytes = np.frombuffer((ctypes.c_uint8 * span).from_address(self.start), np.uint8)
        self.inside = np.zeros(span, bool)
        as_strided(self.inside, shape, strides)[...] = True


class GlobalMemory:
    def __init__(self, argument_segment, tensors):
        self.regions = [Region(x) for x in (torch.from_numpy(argument_segment), *tensors) if x.numel()]

    def load(self, addresses, size):
        region, places = self._find(addresses, size)
        return region.bytes[places]

    def store(self, addresses, data):
        region, places = self._find(addresses, data.shape[1])
        region.bytes[places] = data

    def _find(self, addresses, size):
        lowest, highest = int(addresses.min()), int(addresses.max())
        if (addresses % min(size, 4)).any():
            raise Fault("misaligned global access")
        for region in self.regions:
            if region.start <= lowest and highest + size <= region.start + len(region.bytes):
                places = (addresses.astype(np.int64) - region.start)[:, None] + np.arange(size)
                if region.inside[places].all():
                    return region, places
        raise Fault(f"global access out of bounds, between {lowest:#x} and {highest + size:#x}")


class Lds:
    """A workgroup's LDS. Between two barriers, a byte that one wave writes is for that wave alone."""

    def __init__(self, size, conflicts):
        if size > LDS_BYTES:
            raise Fault(f"a workgroup cannot have {size} bytes of LDS")
        self.bytes, self.written = np.zeros(size, np.uint8), np.zeros(size, bool)
        self.writer, self.reader = np.full((2, size), NOBODY, np.int8)
        self.conflicts = conflicts

    def barrier(self):
        self.writer[:] = self.reader[:] = NOBODY

    def load(self, wave, instruction, addresses, size):
        places = self._places(wave, instruction, addresses, size)
        if _others(self.writer[places], wave).any():
            raise Fault("LDS race: reading what another wave wrote since the last barrier")
        if not self.written[places].all():
            raise Fault("read of unwritten LDS, or an LDS race with the wave that will write it")
        self.reader[places] = np.where(_others(self.reader[places], wave), SEVERAL, wave.index)
        return self.bytes[places]

    def store(self, wave, instruction, addresses, data):
        places = self._places(wave, instruction, addresses, data.shape[1])
        # Waves that hold copies of one value may all write it.
        clashes = _others(self.writer[places], wave) & (self.bytes[places] != data)
        if clashes.any() or _others(self.reader[places], wave).any():
            raise Fault("LDS race: overwriting what another wave used since the last barrier")
        self.bytes[places], self.written[places], self.writer[places] = data, True, wave.index

    def maximum(self, wave, instruction, addresses, words):
        """Atomic, so it races only with plain accesses."""
        places = self._places(wave, instruction, addresses, 4)
        writers = self.writer[places]
        if (_others(writers, wave) & (writers != SEVERAL)).any() or _others(self.reader[places], wave).any():
            raise Fault("LDS race: an atomic on what another wave used since the last barrier")
        if not self.written[places].all():
            raise Fault("atomic on unwritten LDS")
        np.maximum.at(self.bytes.view(np.uint32), places[:, 0] // 4, words)
        self.writer[places] = SEVERAL

    def _places(self, wave, instruction, addresses, size):
        addresses = np.where(wave.active, addresses.astype(np.int64), NOBODY)
        places, lost = _access(addresses.tobytes(), size, "read" in instruction.opcode)
        if addresses.max() + size > len(self.bytes):
            raise Fault("LDS access out of bounds")
        self.conflicts[instruction] += lost
        return places


def _others(users, wave):
    return (users != NOBODY) & (users != wave.index)


@functools.lru_cache(maxsize=4096)
def _access(packed_addresses, size, is_read):
    """The bytes of each active lane, and the cycles lost to lanes that want different words of one bank."""
    addresses = np.frombuffer(packed_addresses, np.int64)
    active = addresses[addresses != NOBODY]
    if (active % (16 if size == 12 else size)).any():
        raise Fault("misaligned LDS access")
    lanes = np.arange(len(addresses))
    if is_read and size == 16:  # lanes 0-3 are served with 20-23, lanes 4-7 with 16-19, and so on
        turns = lanes // 32 * 4 + (lanes // 4 % 4 ^ lanes // 16 % 2)
    else:
        turns = lanes * max(size, 4) // (4 * BANKS)
    lost = 0
    for turn in np.unique(turns[addresses != NOBODY]):
        served = addresses[(turns == turn) & (addresses != NOBODY)]
        words = np.unique((served[:, None] + np.arange(size)) // 4)
        lost += int(np.bincount(words % BANKS).max()) - 1
    return active[:, None] + np.arange(size), lost
