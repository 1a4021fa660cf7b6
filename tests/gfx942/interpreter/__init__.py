"""Runs gfx942 code objects on the CPU, one instruction and one wave at a time.

Every instruction takes effect at once, so `s_waitcnt` and hazards are left to the compiler.
"""

import itertools
import struct
from collections import Counter

import numpy as np

from tests.gfx942.interpreter import matrix, scalar, transfers, vector
from tests.gfx942.interpreter.memory import Fault, GlobalMemory, Lds
from tests.gfx942.interpreter.wave import LANES, Wave

HANDLERS = scalar.HANDLERS | vector.HANDLERS | matrix.HANDLERS | transfers.HANDLERS
PRELOAD_HEADER_BYTES = 256  # of code for firmware that cannot put arguments in registers


def launch(kernel, grid, threads, arguments, tensors, dynamic_lds=0):
    """Run a kernel that may touch the elements of `tensors` and nothing else.

    `arguments` holds the bytes of each. Returns the cycles that each LDS instruction lost to bank conflicts.
    """
    if threads > kernel.metadata[".max_flat_workgroup_size"] or threads % LANES:
        raise Fault(f"{kernel.name} cannot have {threads} threads")
    segment = _argument_segment(kernel, grid, threads, arguments)
    memory, conflicts = GlobalMemory(segment, tensors), Counter()
    for z, y, x in itertools.product(*map(range, reversed(grid))):
        lds = Lds(kernel.metadata[".group_segment_fixed_size"] + dynamic_lds, conflicts)
        waves = [_new_wave(kernel, i, (x, y, z), segment, memory, lds) for i in range(threads // LANES)]
        while waves := [wave for wave in waves if _run_to_barrier(kernel, wave)]:
            lds.barrier()
    return conflicts


def _argument_segment(kernel, grid, threads, arguments):
    hidden = {}
    for axis, count, size in zip("xyz", grid, (threads, 1, 1), strict=True):
        hidden[f"hidden_block_count_{axis}"] = struct.pack("<I", count)
        hidden[f"hidden_group_size_{axis}"] = struct.pack("<H", size)
    # The compiler widens scalar loads, so the segment is readable to the end of its last 16 bytes.
    segment = np.zeros(-(-kernel.metadata[".kernarg_segment_size"] // 16) * 16, np.uint8)
    given = list(zip(kernel.parameters, arguments, strict=True))
    given += [(x, hidden[x[".value_kind"]]) for x in kernel.metadata[".args"] if x[".value_kind"] in hidden]
    for parameter, value in given:
        if len(value) != parameter[".size"]:
            raise Fault(f"{kernel.name} got {len(value)} bytes for {parameter}")
        segment[parameter[".offset"] :][: len(value)] = list(value)
    return segment


def _new_wave(kernel, index, workgroup, segment, memory, lds):
    """A wave as the hardware starts it, by the kernel's descriptor."""
    asked = kernel.descriptor
    for unknown in ("dispatch_ptr", "queue_ptr", "dispatch_id", "private_segment_size"):
        if asked[f"user_sgpr_{unknown}"]:
            raise Fault(f"{kernel.name} asks for the {unknown}, which is not modelled")
    preloaded = asked.get("user_sgpr_kernarg_preload_length", 0)
    initial = [segment.ctypes.data & 0xFFFFFFFF, segment.ctypes.data >> 32]
    initial += segment.view(np.uint32)[:preloaded].tolist()
    initial += [
        at for axis, at in zip("xyz", workgroup, strict=True) if asked[f"system_sgpr_workgroup_id_{axis}"]
    ]
    wave = Wave(index, kernel.entry + PRELOAD_HEADER_BYTES * bool(preloaded), memory, lds)
    wave.scalars[: len(initial)] = initial
    wave.vectors[0] = index * LANES + np.arange(LANES)
    return wave


@np.errstate(all="ignore")
def _run_to_barrier(kernel, wave):
    """Whether the wave stopped at a barrier, and not at its end."""
    while True:
        instruction = kernel.instructions[wave.address]
        wave.address = instruction.next_address
        if instruction.opcode in ("s_barrier", "s_endpgm"):
            return instruction.opcode == "s_barrier"
        try:
            if instruction.opcode not in HANDLERS:
                raise Fault("unknown opcode")
            # The modifiers are keywords, so a handler cannot pass over one that it does not know.
            HANDLERS[instruction.opcode](wave, instruction, *instruction.operands, **instruction.modifiers)
        except (Fault, TypeError) as error:
            raise Fault(f"{error}, at `{instruction.text}` in wave {wave.index} of {kernel.name}") from error
