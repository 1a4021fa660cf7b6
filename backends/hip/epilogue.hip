// From sums to `out`: scales, bias and accumulation in fp32, and then one rounding.
#pragma once
#include "common.hip"

template <Scales SCALES>
INLINE float late_scale(const Side& side, unsigned row) {
  if constexpr (SCALES != Scales::epilogue) return 1;
  return side.scales ? *side.scales_of(row) : side.number;
}

template <class T>
INLINE Quad read_bias(const Params& p, unsigned column) {
  Quad bias;
  UNROLL for (int c = 0; c < 4; ++c)
    bias[c] = static_cast<const T*>(p.bias)[smaller(column + c, p.n - 1)];
  return bias;
}

// Finishes one quad of columns, in any number of rows.
struct Epilogue {
  const Params& p;
  unsigned column;
  Quad scales, bias = 0;

  INLINE Epilogue(const Params& p, unsigned column) : p(p), column(column) {
    UNROLL for (int c = 0; c < 4; ++c) scales[c] = late_scale<SCALES_B>(side_b(p), column + c);
    if (p.bias_type == BF16_BIAS) bias = read_bias<__bf16>(p, column);
    if (p.bias_type == FP16_BIAS) bias = read_bias<_Float16>(p, column);
    if (p.bias_type == FP32_BIAS) bias = read_bias<float>(p, column);
  }

  INLINE void store(unsigned row, Quad sum) const {
    Quad result = sum * (late_scale<SCALES_A>(side_a(p), row) * scales) + bias;
    Out* out = p.out + row * p.out_row_stride + column * p.out_column_stride;
    if (p.out_in_quads && column + 4 <= p.n) {
      auto* quad = reinterpret_cast<Vector<Out, 4>*>(out);
      if (p.accumulate) result += __builtin_convertvector(*quad, Quad);
      *quad = __builtin_convertvector(result, Vector<Out, 4>);
      return;
    }
    _Pragma("nounroll") for (unsigned c = column; c < smaller(column + 4, p.n); ++c) {
      *out = static_cast<Out>(p.accumulate ? result[0] + static_cast<float>(*out) : result[0]);
      result = result.yzwx;
      out += p.out_column_stride;
    }
  }
};

INLINE Quad& partial(const Params& p, long long split, unsigned row, unsigned column) {
  return p.partials[(split * p.m + row) * ceil_div(p.n, 4) + column / 4];
}

// The tile leaves through LDS, a slab of one fragment row of each wave at a time. Neighbouring threads then
// store neighbouring quads, and each thread keeps its columns, with their scales and bias, throughout.
constexpr int QUADS = TILE_N / 4, SLAB_ROWS = WAVES_M * FRAGMENT;
using Slab = Quad[SLAB_ROWS][QUADS + 1];  // the spare quad shifts each row by four banks

INLINE void store_tile(const Params& p, Tile tile, const Sums& sums, Slab& slab) {
  unsigned quad = threadIdx.x % QUADS, column = tile.column + 4 * quad;
  Epilogue epilogue(p, column);
  UNROLL for (int i = 0; i < FRAGMENTS_M; ++i) {
    __syncthreads();  // every wave has read what LDS held before
    Quad* mine = &slab[wave_m() * FRAGMENT + lane() % FRAGMENT][wave_n() * WAVE_N / 4 + lane() / FRAGMENT];
    UNROLL for (int j = 0; j < FRAGMENTS_N; ++j) mine[j * FRAGMENT / 4] = sums[i][j];
    __syncthreads();  // the slab is whole
    _Pragma("nounroll") for (unsigned r = threadIdx.x / QUADS; r < SLAB_ROWS; r += THREADS / QUADS) {
      unsigned row = tile.row + r / FRAGMENT * WAVE_M + i * FRAGMENT + r % FRAGMENT;
      if (row >= p.m || column >= p.n) break;
      if (p.partials)
        partial(p, blockIdx.y, row, column) = slab[r][quad];
      else
        epilogue.store(row, slab[r][quad]);
    }
  }
}
