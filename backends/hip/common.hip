// The kernels' arguments, and the shapes that follow from a configuration.
//
// The host defines TILE_M, TILE_N, TILE_K, WAVES_M, WAVES_N, STAGES, WAVES_PER_SIMD, A_FORMAT, B_FORMAT
// (fp8 for e4m3fnuz, bf8 for e5m2fnuz), A_SCALES, B_SCALES and OUT_TYPE.
#pragma once

template <class T, int SIZE>
using Vector = T __attribute__((ext_vector_type(SIZE)));
using Chunk = Vector<long long, 2>;  // 16 FP8 values along K: a lane's share of two MFMAs
using Quad = Vector<float, 4>;       // four neighbouring columns of one row of the result
using Out = OUT_TYPE;

// Where an operand's scales are applied.
enum class Scales {
  epilogue,  // they do not change along K
  shared,    // after each block of K; the rows of a fragment have one scale
  each,      // after each block of K; each row has its own
};

constexpr Scales SCALES_A = Scales::A_SCALES, SCALES_B = Scales::B_SCALES;

enum Bias { NO_BIAS, BF16_BIAS, FP16_BIAS, FP32_BIAS };

// The host reads this definition to pack it. The fields that a plan fixes come first.
struct Params {
  long long a_scale_row_stride, a_scale_k_stride, b_scale_row_stride, b_scale_k_stride;
  long long out_row_stride, out_column_stride;
  int m, n, k, k_per_split, splits;
  int a_pitch, b_pitch;
  int a_scale_shift, b_scale_shift;  // log2 of the rows under one scale
  int bias_type, accumulate;
  int out_in_quads;  // whether four columns of `out` are one aligned vector
  const char* a;
  const char* b;
  const float* a_scales;  // null if the scale is a number
  float a_number;
  const float* b_scales;
  float b_number;
  const void* bias;
  Out* out;
  Quad* partials;  // [splits, M, ceil(N / 4)], or null if K is not split
};

// A workgroup's part of the result, by its first row and column.
struct Tile {
  unsigned row, column;
};

constexpr int LANES = 64, THREADS = LANES * WAVES_M * WAVES_N;
constexpr int FRAGMENT = 16;  // an MFMA's rows and columns
constexpr int WAVE_M = TILE_M / WAVES_M, WAVE_N = TILE_N / WAVES_N;
constexpr int FRAGMENTS_M = WAVE_M / FRAGMENT, FRAGMENTS_N = WAVE_N / FRAGMENT;
constexpr int K_BLOCK = 128, BLOCKS = TILE_K / K_BLOCK;

#define INLINE __device__ __attribute__((always_inline)) inline
#define UNROLL _Pragma("unroll")

// A wave's share of the tile. Of each fragment, lane l holds row l % 16 and the quad l / 16.
using Sums = Quad[FRAGMENTS_M][FRAGMENTS_N];

INLINE unsigned lane() { return threadIdx.x % LANES; }
INLINE unsigned wave_m() { return threadIdx.x / LANES / WAVES_N; }
INLINE unsigned wave_n() { return threadIdx.x / LANES % WAVES_N; }
INLINE unsigned smaller(unsigned x, unsigned y) { return x < y ? x : y; }
INLINE unsigned ceil_div(unsigned x, unsigned y) { return (x + y - 1) / y; }

// `a` as [M, K], or `b` as [N, K].
struct Side {
  const char* data;
  int rows, pitch;
  const float* scales;
  float number;
  int scale_shift;
  long long scale_row_stride, scale_k_stride;

  // A row's first scale. Rows past the end borrow the last one's, and are never stored.
  INLINE const float* scales_of(unsigned row) const {
    return scales + (smaller(row, rows - 1) >> scale_shift) * scale_row_stride;
  }
};

INLINE Side side_a(const Params& p) {
  return {p.a, p.m, p.a_pitch, p.a_scales, p.a_number, p.a_scale_shift,
          p.a_scale_row_stride, p.a_scale_k_stride};
}

INLINE Side side_b(const Params& p) {
  return {p.b, p.n, p.b_pitch, p.b_scales, p.b_number, p.b_scale_shift,
          p.b_scale_row_stride, p.b_scale_k_stride};
}
