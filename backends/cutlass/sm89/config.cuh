// What both SM89 kernels are configured by: the macros that kernel.py defines, and the launch's argument.
//
// A block computes kTileM rows of `a` by kTileN rows of `b`, the weight. Both are contiguous along K.
#pragma once

#include <cute/arch/mma_sm89.hpp>

#include "formats.cuh"
#include "grid.cuh"

using Mma = cute::MMA_ATOM;

constexpr int kTileM = TILE_M, kTileN = TILE_N;
constexpr int kTileK = 128;
constexpr int kWarps = WARPS, kThreads = 32 * kWarps;
constexpr int kChunk = 16;  // the bytes of one load; K is a multiple of it

constexpr bool kBlockScaled = K_BLOCK != 0;
// The tensor cores' short accumulator holds one span of K, which is then scaled and added in fp32.
constexpr int kSpan = kBlockScaled ? K_BLOCK : kTileK;
constexpr int kSpans = kTileK / kSpan;

struct Params {
  long long a_pitch, a_scale_stride, a_scale_k_stride, b_pitch, b_scale_stride, b_scale_k_stride;  // in bytes
  long long out_row_stride, out_column_stride;
  int a_shift, a_k_shift, b_shift, b_k_shift;  // the logarithms of the scale blocks' sides
  int m, n, k;
  int band;  // in tiles: see `tile_corner`
  int out_format, out_in_quads, bias_format, accumulate;

  const char* a;
  const char* b;
  const char* a_scale;  // or null, for the number below
  const char* b_scale;
  const void* bias;  // or null
  void* out;
  const float* out_scale;
  float a_number, b_number, out_number;
};

// One operand.
struct Side {
  const char* data;
  long long pitch;
  ScaleGrid<long long> scales;
  int k_shift;

  // Rows past the edge repeat the last, so that nothing outside the operand is read.
  DEVICE const char* row_start(int row) const { return data + min(row, scales.size - 1) * pitch; }
  DEVICE const float* scale_at(int row, int k) const { return scales.from_block(k >> k_shift).at(row); }
  // What is left for the epilogue to apply.
  DEVICE float final_scale(int row) const { return kBlockScaled ? 1.f : scales.value(row); }
};

DEVICE Side a_side(const Params& x) {
  return {x.a, x.a_pitch, {x.a_scale, x.a_number, x.m, x.a_shift, x.a_scale_stride, x.a_scale_k_stride}, x.a_k_shift};
}
DEVICE Side b_side(const Params& x) {
  return {x.b, x.b_pitch, {x.b_scale, x.b_number, x.n, x.b_shift, x.b_scale_stride, x.b_scale_k_stride}, x.b_k_shift};
}

struct Corner {
  int m, n;
};

// Blocks go down a band of rows before they go across it, so that those that run at once share L2.
DEVICE Corner tile_corner(const Params& x) {
  int down = (x.m + kTileM - 1) / kTileM, across = (x.n + kTileN - 1) / kTileN, index = blockIdx.x;
  int top = index / (x.band * across) * x.band, height = min(x.band, down - top), within = index - top * across;
  return {(top + within % height) * kTileM, within / height * kTileN};
}

// In a 16 x 8 product, lane 4 * g + t holds sum i at row g + 8 * (i / 2) and column 2 * t + i % 2.
DEVICE int sum_row(int i) { return threadIdx.x % 32 / 4 + 8 * (i / 2); }
DEVICE int sum_column(int i) { return threadIdx.x % 4 * 2 + i % 2; }

DEVICE void multiply_add(float (&d)[4], const unsigned (&tall)[4], const unsigned (&narrow)[2]) {
  Mma::fma(d[0], d[1], d[2], d[3], tall[0], tall[1], tall[2], tall[3], narrow[0], narrow[1], d[0], d[1], d[2], d[3]);
}

DEVICE void promote(float (&sums)[4], const float (&span)[4], const float (&row_scale)[2], const float (&column_scale)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += kBlockScaled ? span[i] * (row_scale[i / 2] * column_scale[i % 2]) : span[i];
}
