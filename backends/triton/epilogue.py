"""Device code that turns scaled fp32 sums into the stored result."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

SUM_WIDTH = tl.constexpr(512)  # columns that one program of `sum_splits` finishes


@triton.jit
def multiple_of(value: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    """`value` unchanged, in a form from which the compiler can tell that `factor` divides it."""
    return value // factor * factor


@triton.jit
def partial_sums(
    partials: tl.tensor, split: tl.tensor, rows: tl.tensor, columns: tl.tensor, result: tl.tuple
) -> tl.tuple:
    """Pointers into one split's slice of the workspace, and which of them are in bounds."""
    pitch = multiple_of(result.partial_pitch, 16)
    pointers = partials + (split * result.m + rows).to(tl.int64)[:, None] * pitch + columns[None, :]
    return pointers, (rows < result.m)[:, None] & (columns < pitch)[None, :]


@triton.jit
def encode_fp8(sums: tl.tensor, divisor: tl.tensor, OUT: tl.constexpr) -> tl.tensor:
    """The bytes of ``sums / divisor``, rounded once to nearest even and saturated.

    Triton's own conversion rounds twice on some GPUs, and lacks the other vendor's formats.
    """
    scaled = tl.div_rn(sums, divisor)
    size = tl.minimum(tl.abs(scaled), OUT.largest)
    lowest = tl.full((), OUT.smallest_normal, tl.float32).to(tl.int32, bitcast=True) >> 23
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, lowest)
    # The last bit of `anchor` is worth one FP8 step at this exponent, so the addition does the rounding.
    anchor = (exponent + (23 - OUT.mantissa_bits)) << 23
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = ((exponent - lowest) << OUT.mantissa_bits) + steps
    sign = (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    if OUT.fnuz:
        sign = tl.where(code == 0, 0, sign)
    finite = (tl.abs(sums) < float("inf")) & (scaled == scaled)
    return tl.where(finite, code | sign, 0x80 if OUT.fnuz else 0x7F).to(tl.uint8)


@triton.jit
def load_bias(bias: tl.tensor, columns: tl.tensor, result: tl.tuple) -> tl.tensor:
    """The bias in fp32, or zeros. Its dtype is known only at launch, so all loads but one are masked."""
    kind = tl.where(columns < result.n, result.bias_kind, 0)
    bits = tl.load(bias.to(tl.pointer_type(tl.int16)) + columns, kind == 1, 0)
    half = tl.load(bias.to(tl.pointer_type(tl.float16)) + columns, kind == 2, 0.0)
    single = tl.load(bias.to(tl.pointer_type(tl.float32)) + columns, kind == 3, 0.0)
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True) + half.to(tl.float32) + single


@triton.jit
def finish(
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    targets: tl.tuple,
    result: tl.tuple,
    OUT: tl.constexpr,
) -> None:
    """Add the old output if that is asked for, round once, and store."""
    _, out, out_scale, out_number = targets
    if OUT.element == "u8":
        out = out.to(tl.pointer_type(tl.uint8))
    pointers = out + rows[:, None] * multiple_of(result.row_stride, OUT.vector)
    pointers += columns[None, :] * (1 if OUT.vector > 1 else result.column_stride)
    inside = (rows < result.m)[:, None] & (columns < multiple_of(result.n, OUT.vector))[None, :]
    if OUT.element == "u8":
        tl.store(
            pointers, encode_fp8(sums, tl.load(out_scale, result.scale_stored != 0, out_number), OUT), inside
        )
    elif result.accumulate != 0:
        tl.store(pointers, sums + tl.load(pointers, inside).to(tl.float32), inside)
    else:
        tl.store(pointers, sums, inside)


@triton.jit
def sum_splits(
    partials: tl.tensor, splits: tl.tensor, targets: tl.tuple, result: tl.tuple, OUT: tl.constexpr
) -> None:
    """Add up the splits of K, always in the same order, and finish a piece of one row."""
    pieces = tl.cdiv(result.n, SUM_WIDTH)
    rows = tl.program_id(0) // pieces + tl.arange(0, 1)
    columns = tl.program_id(0) % pieces * SUM_WIDTH + tl.arange(0, SUM_WIDTH)
    sums = tl.zeros((1, SUM_WIDTH), tl.float32)
    if OUT.overlap:
        gdc_wait()
    bias = load_bias(targets[0], columns, result)
    for first in range(0, splits, 4):
        for offset in tl.static_range(4):  # unrolled, so that the loads are in flight together
            pointers, inside = partial_sums(partials, first + offset, rows, columns, result)
            sums += tl.load(pointers, inside & (first + offset < splits), 0.0)
    finish(sums + bias[None, :], rows, columns, targets, result, OUT)
