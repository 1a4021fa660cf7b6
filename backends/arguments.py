"""Packs a kernel's one by-value argument. The struct in the kernel's source is its only definition."""

import functools
import re
import struct
from collections.abc import Callable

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


def packer(program: Program, name: str = "Params", /, **fixed: float) -> Callable[..., bytes]:
    """A function from the struct's varying fields, in order, to its bytes.

    `fixed` gives the fields that are the same in every launch, which the struct must list first.
    """
    layout = fields(program, name)
    names = list(layout)
    if set(fixed) != set(names[: len(fixed)]):
        raise KeyError(f"{name} starts with {names[: len(fixed)]}, not with {list(fixed)}")
    codes, end = [], 0
    for offset, code, _ in layout.values():
        codes.append(f"{offset - end}x{code}")
        end = offset + struct.calcsize(f"<{code}")
    head = struct.pack("<" + "".join(codes[: len(fixed)]), *(fixed[field] for field in names[: len(fixed)]))
    padding = -end % max(alignment for _, _, alignment in layout.values())
    return functools.partial(
        struct.Struct(f"<{len(head)}s{''.join(codes[len(fixed) :])}{padding}x").pack, head
    )
