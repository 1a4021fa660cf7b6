// From fp32 sums in shared memory to `out`. The loop is not unrolled, so the output's format costs no variant.
#pragma once

#include "sm89/config.cuh"

constexpr int kQuad = 4;               // the neighbouring columns that a thread finishes
constexpr int kSumPitch = SUM_PITCH;  // padded, so that a warp writes its sums to distinct banks

using SumTile = float[kTileM][kSumPitch];

template <Format kFormat>
DEVICE void store_quad(char* target, const float (&values)[kQuad]) {
  if constexpr (kFormat == kFp32) {
    *reinterpret_cast<float4*>(target) = {values[0], values[1], values[2], values[3]};
  } else {
    unsigned low = round_pair<kFormat>(values[0], values[1]), high = round_pair<kFormat>(values[2], values[3]);
    if constexpr (bytes_of(kFormat) == 2) *reinterpret_cast<uint2*>(target) = {low, high};
    if constexpr (bytes_of(kFormat) == 1) *reinterpret_cast<unsigned*>(target) = low | high << 16;
  }
}

template <Format kFormat, int kParts>
DEVICE void finish_as(const Params& x, Corner corner, const SumTile* parts) {
  constexpr int kQuadsAcross = kTileN / kQuad;
  constexpr bool kFp8 = bytes_of(kFormat) == 1;
  int column = threadIdx.x % kQuadsAcross * kQuad, n = corner.n + column;
  float column_scale[kQuad], bias[kQuad];
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    column_scale[i] = b_side(x).final_scale(n + i);
    bias[i] = x.bias ? load_as_float(x.bias, min(n + i, x.n - 1), x.bias_format) : 0.f;
  }
  Fp8Divider divide(kFp8 && x.out_scale ? *x.out_scale : x.out_number);
  long long step = x.out_column_stride * bytes_of(kFormat);

#pragma unroll 1
  for (int row = threadIdx.x / kQuadsAcross; row < min(kTileM, x.m - corner.m); row += kThreads / kQuadsAcross) {
    float values[kQuad] = {}, row_scale = a_side(x).final_scale(corner.m + row);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {  // in a fixed order, so that every run gives the same bits
      float4 sums = *reinterpret_cast<const float4*>(&parts[part][row][column]);
      values[0] += sums.x, values[1] += sums.y, values[2] += sums.z, values[3] += sums.w;
    }
    char* target = static_cast<char*>(x.out) + (corner.m + row) * x.out_row_stride * bytes_of(kFormat) + n * step;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      values[i] = values[i] * row_scale * column_scale[i] + bias[i];
      if constexpr (kFp8)
        values[i] = divide(values[i]);
      else if (x.accumulate && n + i < x.n)
        values[i] += load_as_float(target + i * step, 0, kFormat);
    }
    if (x.out_in_quads && n + kQuad <= x.n) {
      store_quad<kFormat>(target, values);
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) store_rounded_if<kFormat>(n + i < x.n, target + i * step, values[i]);
    }
  }
}

// Adds up kParts tiles of sums, applies the scales and the bias, and rounds once. All threads call it.
template <int kParts>
DEVICE void finish(const Params& x, Corner corner, const SumTile* parts) {
  __syncthreads();  // a thread reads sums that other warps wrote
  switch (x.out_format) {
    case kBf16: return finish_as<kBf16, kParts>(x, corner, parts);
    case kFp16: return finish_as<kFp16, kParts>(x, corner, parts);
    case kFp32: return finish_as<kFp32, kParts>(x, corner, parts);
    case kE4m3: return finish_as<kE4m3, kParts>(x, corner, parts);
    case kE5m2: return finish_as<kE5m2, kParts>(x, corner, parts);
  }
}
