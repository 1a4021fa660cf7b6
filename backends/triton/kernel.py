"""The GEMM kernel. A program computes one tile of the result over one split of K."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp8dispatch_backends.triton.epilogue import finish, load_bias, multiple_of, partial_sums

BAND_ROWS = tl.constexpr(2048)  # programs that run together cover a band this high, and so share L2


@triton.jit
def tile_origin(index: tl.tensor, m: tl.tensor, n: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The first row and column of a tile. Tiles run down a band, then across it."""
    BAND: tl.constexpr = BAND_ROWS // V.tile.m
    per_band = BAND * tl.cdiv(n, V.tile.n)
    top, place = index // per_band * BAND, index % per_band
    height = tl.minimum(tl.cdiv(m, V.tile.m) - top, BAND)
    return (top + place % height) * V.tile.m, place // height * V.tile.n


@triton.jit
def load_operand(
    data: tl.tensor,
    pitch: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    position: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """ROWS rows from `first` on, over one step of K from `position`, with zeros past the edges."""
    if V.tile.tma:
        values = data.load([first, position])
    else:
        ALIGNMENT: tl.constexpr = 8 if V.a_type == "bf16" else 16
        rows, along = first + tl.arange(0, ROWS), tl.arange(0, V.depth)
        pointers = data + rows[:, None] * multiple_of(pitch, ALIGNMENT) + along[None, :]
        inside = (rows < count)[:, None] & (along < multiple_of(k - position, ALIGNMENT))[None, :]
        values = tl.load(pointers + multiple_of(position, V.depth), inside, 0.0)
    if V.interpreted and V.a_type == "bf16":  # the interpreter would multiply the bits as integers
        values = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_scales(
    scale: tl.tuple, first: tl.tensor, count: tl.tensor, position: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The scales of ROWS rows from `first` on, at `position` along K. The last row stands for later ones."""
    pointer, _, grid = scale
    rows = tl.minimum(first + tl.arange(0, ROWS), count - 1)
    return tl.load(
        pointer + (rows >> grid.row_shift) * grid.row_stride + (position >> grid.k_shift) * grid.k_stride
    )


@triton.jit
def compact(values: tl.tensor) -> tl.tensor:
    """A vector unchanged, but loaded one element to a thread.

    Triton would have each thread load all that its share of the tile needs, and spill the addresses.
    It cannot give a scan the tile's layout, so a scan over one element stops that.
    """
    return tl.cumsum(values[:, None], 1).reshape(values.shape)


@triton.jit
def final_scales(scale: tl.tuple, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Scales that hold for all of K, from memory or from a Python number."""
    pointer, number, grid = scale
    rows = first + tl.arange(0, ROWS)
    stored = (rows < count) & (grid.stored != 0)
    return tl.load(pointer + (rows >> grid.row_shift) * grid.row_stride, stored, number)


@triton.jit
def multiply(x: tl.tensor, w: tl.tensor, sums: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """One step's product on the tensor cores, added to `sums` unless that is None."""
    # Without a stated limit, Triton would fold a promotion back into the tensor cores' accumulator.
    LIMIT: tl.constexpr = V.depth if V.promote else None
    if V.tile.swap:
        product = tl.dot(w, x.T, sums, max_num_imprecise_acc=LIMIT)
    else:
        product = tl.dot(x, w.T, sums, max_num_imprecise_acc=LIMIT)
    return product


@triton.jit
def promote(
    sums: tl.tensor, part: tl.tensor, x_scales: tl.tensor, w_scales: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Add one step's product to `sums`. A side's scales are None if they wait for the epilogue."""
    X_AXIS: tl.constexpr = 0 if V.tile.swap else 1
    if V.a_scales > 1 and V.b_scales > 1:  # their outer product would take as many registers as the tile
        part = part * x_scales.expand_dims(X_AXIS) * w_scales.expand_dims(1 - X_AXIS)
    elif x_scales is not None and w_scales is not None:
        part *= x_scales.expand_dims(X_AXIS) * w_scales.expand_dims(1 - X_AXIS)
    elif x_scales is not None:
        part *= x_scales.expand_dims(X_AXIS)
    elif w_scales is not None:
        part *= w_scales.expand_dims(1 - X_AXIS)
    return sums + part


@triton.jit
def multiply_add(
    sums: tl.tensor, x: tl.tensor, w: tl.tensor, x_scales: tl.tensor, w_scales: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    if V.promote:
        sums = promote(sums, multiply(x, w, None, V), x_scales, w_scales, V)
    else:
        sums = multiply(x, w, sums, V)
    return sums


@triton.jit
def finish_in_strips(
    sums: tl.tensor, rows: tl.tensor, left: tl.tensor, targets: tl.tuple, result: tl.tuple, OUT: tl.constexpr
) -> None:
    """`finish` a few columns at a time, where a whole tile's addresses and values would spill."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    if ROWS > 32 and OUT.strip < COLUMNS:
        first, second = sums.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        finish_in_strips(first, rows, left, targets, result, OUT)
        finish_in_strips(second, rows, left + COLUMNS // 2, targets, result, OUT)
    else:
        finish(sums, rows, left + tl.arange(0, COLUMNS), targets, result, OUT)


@triton.jit
def store_tile(
    sums: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    targets: tl.tuple,
    result: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Apply the remaining scales, then finish the tile or leave it for `sum_splits`."""
    OUT: tl.constexpr = V.out
    rows, columns = top + tl.arange(0, sums.shape[0]), left + tl.arange(0, sums.shape[1])
    if row_scales is not None:
        sums *= compact(row_scales)[:, None]
    if column_scales is not None:
        sums *= compact(column_scales)[None, :]
    if V.tile.twin or tl.num_programs(1) == 1:  # twin tiles are never split
        finish_in_strips(sums + compact(bias)[None, :], rows, left, targets, result, OUT)
    else:
        pointers, inside = partial_sums(partials, tl.program_id(1), rows, columns, result)
        tl.store(pointers, sums, inside)


@triton.jit
def scaled_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tuple,
    scale_b: tl.tuple,
    partials: tl.tensor,
    targets: tl.tuple,
    result: tl.tuple,
    depth: tl.tuple,
    V: tl.constexpr,
) -> None:
    """`a` is [M, K] and `b` is [N, K], with aligned rows. Strides are 64-bit, and so is every offset."""
    top, left = tile_origin(tl.program_id(0), result.m, result.n, V)
    start = tl.program_id(1) * depth.per_split
    stop = start + tl.minimum(depth.per_split, depth.k - start)
    if V.out.overlap:
        gdc_wait()  # the previous kernel may still be writing any of the inputs
    compute_tile(a, b, scale_a, scale_b, partials, targets, result, depth, (top, left, start, stop, 0), V)


@triton.jit
def compute_tile(
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tuple,
    scale_b: tl.tuple,
    partials: tl.tensor,
    targets: tl.tuple,
    result: tl.tuple,
    depth: tl.tuple,
    place: tl.tuple,
    V: tl.constexpr,
) -> None:
    """One tile over K from `start` to `stop`. The matrix of `b` begins at its row `b_top`."""
    ROWS: tl.constexpr = V.tile.m // 2 if V.tile.twin else V.tile.m
    COLUMNS: tl.constexpr = V.tile.n
    m, n, k = result.m, result.n, depth.k
    top, left, start, stop, b_top = place
    sums = tl.zeros((COLUMNS, ROWS) if V.tile.swap else (ROWS, COLUMNS), tl.float32)
    twin_sums = sums
    # The epilogue's vectors are loaded first, so that the main loop hides their latency.
    row_scales = None if V.a_scales else final_scales(scale_a, top, m, ROWS)
    twin_scales = None if V.a_scales or not V.tile.twin else final_scales(scale_a, top + ROWS, m, ROWS)
    column_scales = None if V.b_scales else final_scales(scale_b, left, n, COLUMNS)
    bias = load_bias(targets[0], left + tl.arange(0, COLUMNS), result)

    first_part, second_part = sums, sums

    # Stating the stages on the loop has the scales prefetched too, not only the operands.
    for position in tl.range(start, stop, V.depth * (1 + V.tile.pair), num_stages=V.tile.stages):
        x = load_operand(a, depth.a_pitch, top, m, position, k, ROWS, V)
        w = load_operand(b, depth.b_pitch, b_top + left, b_top + n, position, k, COLUMNS, V)
        x_scales = load_scales(scale_a, top, m, position, V.a_scales) if V.a_scales else None
        w_scales = load_scales(scale_b, left, n, position, V.b_scales) if V.b_scales else None
        if V.tile.pair:
            later = position + V.depth
            x2 = load_operand(a, depth.a_pitch, top, m, later, k, ROWS, V)
            w2 = load_operand(b, depth.b_pitch, b_top + left, b_top + n, later, k, COLUMNS, V)
            within = tl.minimum(later, k - 1)
            x2_scales = load_scales(scale_a, top, m, within, V.a_scales) if V.a_scales else None
            w2_scales = load_scales(scale_b, left, n, within, V.b_scales) if V.b_scales else None
            # Triton waits for a product at once, unless only branches use it and it outlives the loop.
            # So both run while the next loads are issued. The first branch is always taken.
            first_part, second_part = multiply(x, w, None, V), multiply(x2, w2, None, V)
            if top < m:
                sums = promote(sums, first_part, x_scales, w_scales, V)
            if later < stop:
                sums = promote(sums, second_part, x2_scales, w2_scales, V)
        elif V.tile.twin and V.a_scales + V.b_scales > 0 and V.b_scales <= 1:
            # Triton issues the next loads before these branches, which gives the scales longer to arrive.
            # They also keep the second product from starting while the first holds its registers.
            y = load_operand(a, depth.a_pitch, top + ROWS, m, position, k, ROWS, V)
            y_scales = load_scales(scale_a, top + ROWS, m, position, V.a_scales) if V.a_scales else None
            if top < m:
                sums = multiply_add(sums, x, w, x_scales, w_scales, V)
            if top + ROWS < m:
                twin_sums = multiply_add(twin_sums, y, w, y_scales, w_scales, V)
        else:
            sums = multiply_add(sums, x, w, x_scales, w_scales, V)
            if V.tile.twin:
                # Loaded this late it gets a wait of its own, which keeps the assembler from starting the
                # second product while the first still holds its registers.
                y = load_operand(a, depth.a_pitch, top + ROWS, m, position, k, ROWS, V)
                y_scales = load_scales(scale_a, top + ROWS, m, position, V.a_scales) if V.a_scales else None
                twin_sums = multiply_add(twin_sums, y, w, y_scales, w_scales, V)
    if V.tile.pair and top >= m:  # never, but it has the products outlive the loop
        sums = first_part + second_part

    if V.out.overlap:
        gdc_launch_dependents()
    tile = sums.T if V.tile.swap else sums
    store_tile(tile, top, left, row_scales, column_scales, bias, partials, targets, result, V)
    if V.tile.twin:
        store_tile(
            twin_sums, top + ROWS, left, twin_scales, column_scales, bias, partials, targets, result, V
        )
