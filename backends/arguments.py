"""Packs a kernel's one by-value argument. The struct in the kernel's source is its only definition."""

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Callable

from fp8dispatch.layout import round_up
from fp8dispatch_backends.sources import Program

# C type -> its code for `struct`, and its alignment. A tensor map is its address and 120 further bytes.
_TYPES = {
    "int": ("i", 4),
    "float": ("f", 4),
    "long long": ("q", 8),
    "unsigned long long": ("Q", 8),
    "TensorMap": ("Q120s", 64),
}
_POINTER = ("Q", 8)
_DECLARATION = re.compile(r"([\w ]+?\*?) (\w+(?:, \w+)*);")


@functools.cache
def fields(program: Program, name: str = "Params") -> dict[str, tuple[int, str, int]]:
    """The offset, code and alignment of each field of a flat struct."""
    text = re.sub(r"//.*", "", "\n".join(program.sources.values()))
    body = text.split(f"struct {name} {{", 1)[1].split("};", 1)[0]
    found, offset = {}, 0
    for c_type, names in _DECLARATION.findall(body):
        code, alignment = _POINTER if c_type.endswith("*") else _TYPES[c_type.strip()]
        for field in names.split(", "):
            offset += -offset % alignment
            found[field] = offset, code, alignment
            offset += struct.calcsize(f"<{code}")
    return found


def filled(program: Program, name: str = "Params", /, **values: float | bytes) -> bytes:
    """The struct with these fields, and zeros in the others. A tensor map is given without its address."""
    layout = fields(program, name)
    end = max(offset + struct.calcsize(f"<{code}") for offset, code, _ in layout.values())
    memory = bytearray(round_up(end, max(alignment for _, _, alignment in layout.values())))
    for field, value in values.items():
        offset, code, _ = layout[field]
        struct.pack_into(f"<{code}", memory, offset, *((0, value) if isinstance(value, bytes) else (value,)))
    return bytes(memory)


def packer(program: Program, name: str = "Params", /, **fixed: float) -> Callable[..., bytes]:
    """A function from the struct's varying fields, in order, to its bytes.

    `fixed` gives the fields that are the same in every launch, which the struct must list first.
    """
    layout = fields(program, name)
    names = list(layout)
    if set(fixed) != set(names[: len(fixed)]):
        raise KeyError(f"{name} starts with {names[: len(fixed)]}, not with {list(fixed)}")
    whole, varying = filled(program, name, **fixed), [layout[field] for field in names[len(fixed) :]]
    end = head = varying[0][0] if varying else len(whole)
    codes = ""
    for offset, code, _ in varying:
        codes += f"{offset - end}x{code}"
        end = offset + struct.calcsize(f"<{code}")
    return functools.partial(struct.Struct(f"<{head}s{codes}{len(whole) - end}x").pack, whole[:head])


class Argument(threading.local):
    """A struct whose varying fields are set in place, which for a long one is cheaper than packing it.

    Each thread has its own `views`: the struct as pointers, as floats, and as a launch takes it.
    """

    def __init__(self, initial: bytes) -> None:
        memory = ctypes.create_string_buffer(initial, len(initial))
        raw, pointer = memoryview(memory).cast("B"), ctypes.c_void_p(ctypes.addressof(memory))
        self.views = raw.cast("P"), raw.cast("f"), ctypes.byref(pointer)


def places(program: Program, *names: str) -> list[int]:
    """The index of each field of `Params` in the view of its kind: floats, or else pointers."""
    layout = fields(program)
    return [offset // (4 if code == "f" else 8) for offset, code, _ in (layout[name] for name in names)]
