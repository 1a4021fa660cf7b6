"""The FP8 MFMA instructions. They sum exactly and round once, and ignore which lanes are active."""

import functools
import itertools

import numpy as np
import torch

from tests.gfx942.interpreter.code_object import Register
from tests.gfx942.interpreter.wave import LANES

VALUES = {
    name: torch.arange(256, dtype=torch.uint8).view(dtype).double().numpy()
    for name, dtype in (("fp8", torch.float8_e4m3fnuz), ("bf8", torch.float8_e5m2fnuz))
}


@functools.cache
def _layout(size):
    """For an operand's [row, k], its byte in the registers; for [register, lane], its result element."""
    groups = LANES // size
    row, k = np.ogrid[:size, : 8 * groups]
    lane, byte = k // 8 * size + row, k % 8
    operand = (byte // 4 * LANES + lane) * 4 + byte % 4
    register, lane = np.ogrid[: size * size // LANES, :LANES]
    row = 4 * groups * (register // 4) + 4 * (lane // size) + register % 4
    return operand, row * size + lane % size


def multiply(size, left_values, right_values, wave, instruction, target, left, right, addend):
    operand, result = _layout(size)
    x = left_values.take(wave.words(left).view(np.uint8).take(operand))
    y = right_values.take(wave.words(right).view(np.uint8).take(operand))
    before = wave.words(addend) if isinstance(addend, Register) else wave.bits(addend)
    wave.words(target).view(np.float32)[:] = (x @ y.T).take(result) + before.view(np.float32)


HANDLERS = {
    f"v_mfma_f32_{size}x{size}x{k}_{left}_{right}": functools.partial(
        multiply, size, VALUES[left], VALUES[right]
    )
    for size, k in ((16, 32), (32, 16))
    for left, right in itertools.product(VALUES, repeat=2)
}
