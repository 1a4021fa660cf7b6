"""The MFMA instructions for FP8 and bf16. They sum in float64, and ignore which lanes are active."""

import functools
import itertools

import numpy as np
import torch

from tests.gfx942.interpreter.code_object import Register
from tests.gfx942.interpreter.wave import LANES


class Format:
    def __init__(self, dtype):
        self.bits = np.dtype(f"u{dtype.itemsize}")
        every = np.arange(256**dtype.itemsize).astype(self.bits)
        self.values = torch.from_numpy(every).view(dtype).double().numpy()

    def matrix(self, words, size):
        """The [size, k] operand in a pair of registers."""
        return self.values.take(words.view(self.bits).take(_operand_layout(size, 4 // self.bits.itemsize)))


FP8 = {"fp8": Format(torch.float8_e4m3fnuz), "bf8": Format(torch.float8_e5m2fnuz)}
BF16 = Format(torch.bfloat16)


@functools.cache
def _operand_layout(size, per_word):
    """For each [row, k], its place among the registers' elements. A lane holds neighbours along K."""
    row, k = np.ogrid[:size, : 2 * per_word * LANES // size]
    group, element = np.divmod(k, 2 * per_word)
    return (element // per_word * LANES + group * size + row) * per_word + element % per_word


@functools.cache
def _result_layout(size):
    """For each [register, lane], its place in the product."""
    register, lane = np.ogrid[: size * size // LANES, :LANES]
    row = 4 * (LANES // size) * (register // 4) + 4 * (lane // size) + register % 4
    return row * size + lane % size


def multiply(size, left_format, right_format, wave, instruction, target, left, right, addend):
    product = left_format.matrix(wave.words(left), size) @ right_format.matrix(wave.words(right), size).T
    before = wave.words(addend) if isinstance(addend, Register) else wave.bits(addend)
    wave.words(target).view(np.float32)[:] = product.take(_result_layout(size)) + before.view(np.float32)


HANDLERS = {
    **{
        f"v_mfma_f32_{size}x{size}x{k}_{left}_{right}": functools.partial(
            multiply, size, FP8[left], FP8[right]
        )
        for size, k in ((16, 32), (32, 16))
        for left, right in itertools.product(FP8, repeat=2)
    },
    "v_mfma_f32_16x16x16_bf16": functools.partial(multiply, 16, BF16, BF16),
    "v_mfma_f32_32x32x8_bf16": functools.partial(multiply, 32, BF16, BF16),
}
