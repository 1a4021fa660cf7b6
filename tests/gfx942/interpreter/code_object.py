"""Reads a code object with LLVM's tools."""

import functools
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

from tests.gfx942.toolchain import OBJDUMP, READELF

FIRST_ACCUMULATOR = 256  # the accumulation registers are kept after the ordinary ones


class Register(NamedTuple):
    is_vector: bool
    first: int
    count: int
    negated: bool = False
    absolute: bool = False


VCC, EXEC = Register(False, 106, 2), Register(False, 126, 2)
NAMED = {"vcc": VCC, "exec": EXEC, "off": None} | {
    f"{name}_{half}": Register(False, pair.first + offset, 1)
    for name, pair in (("vcc", VCC), ("exec", EXEC))
    for offset, half in enumerate(("lo", "hi"))
}


@dataclass(frozen=True, eq=False)
class Instruction:
    text: str
    next_address: int
    opcode: str  # without the name of its encoding
    operands: tuple  # registers and numbers; anything else stays text, which no handler can compute with
    modifiers: dict


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    entry: int
    instructions: dict[int, Instruction]  # by address
    metadata: dict
    descriptor: dict[str, int]

    @property
    def parameters(self):
        return [x for x in self.metadata[".args"] if not x[".value_kind"].startswith("hidden")]


@functools.cache
def kernels(image):
    """The kernels of a code object, by name."""
    import yaml  # with the rest of the toolchain, it may be absent while the tests are collected

    with tempfile.NamedTemporaryFile() as file:
        file.write(image)
        file.flush()
        code = subprocess.check_output([OBJDUMP, "-D", "-j", ".text", "-j", ".rodata", file.name], text=True)
        notes = subprocess.check_output([READELF, "--notes", file.name], text=True)
    symbols = dict(re.findall(r"^\w+ <(.+)>:\n((?:.+\n)+)", code, re.MULTILINE))
    found = {}
    for metadata in yaml.safe_load(notes[notes.index("amdhsa.kernels") :])["amdhsa.kernels"]:
        name = metadata[".name"]
        lines = re.findall(r"^\t(.+?) *// (\w+):((?: \w{8})+)", symbols[name], re.MULTILINE)
        instructions = {
            int(at, 16): _instruction(text, int(at, 16) + 4 * len(words.split())) for text, at, words in lines
        }
        settings = re.findall(r"\.amdhsa_(\w+) (\d+)", symbols[f"{name}.kd"])
        found[name] = Kernel(
            name, min(instructions), instructions, metadata, {x: int(y) for x, y in settings}
        )
    return found


def _instruction(text, next_address):
    return Instruction(text, next_address, *_parse(text))


@functools.cache
def _parse(text):
    opcode, _, rest = text.partition(" ")
    *operands, last = rest.split(", ")
    last, *options = last.split(" ")
    modifiers = {}
    for name, _, value in (option.partition(":") for option in options):
        modifiers[name] = json.loads(value) if re.fullmatch(r"-?\d+|\[.*]", value) else value or True
    return re.sub("_(e32|e64|sdwa)$", "", opcode), tuple(map(_operand, [*operands, last])), modifiers


def _operand(text):
    if match := re.fullmatch(r"(-?)(\|?)([sva])\[?(\d+):?(\d*)]?\|?", text):
        minus, bar, file, first, last = match.groups()
        count = int(last or first) - int(first) + 1
        return Register(
            file != "s", int(first) + FIRST_ACCUMULATOR * (file == "a"), count, bool(minus), bool(bar)
        )
    if re.fullmatch(r"-?(0x[\da-f]+|\d+)", text):
        return int(text, 0)
    return float(text) if re.fullmatch(r"-?\d+\.\d+", text) else NAMED.get(text, text)
