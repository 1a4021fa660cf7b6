// From the source's bits to FP8. The host defines SOURCE_IS_FP16.
//
// Maxima are kept as magnitudes: the source's bits without the sign. As integers these are in the order of
// their values, with NaN above infinity, so a NaN reaches its scale.
#pragma once

#include "convert/chunks.cuh"

// The magnitudes of a word's one or two elements, and the larger ones of two such words.
DEVICE unsigned magnitudes(unsigned word) { return word & (SOURCE_BYTES == 2 ? 0x7FFF7FFF : 0x7FFFFFFF); }
DEVICE unsigned larger_each(unsigned x, unsigned y) { return SOURCE_BYTES == 2 ? larger_halves(x, y) : larger(x, y); }
DEVICE unsigned largest_in(unsigned word) { return SOURCE_BYTES == 2 ? larger(word & 0xFFFF, word >> 16) : word; }

DEVICE unsigned larger_each(unsigned so_far, const SourceChunk& chunk) {
  UNROLL for (unsigned word : chunk.words) so_far = larger_each(so_far, magnitudes(word));
  return so_far;
}

template <int kRows>
DEVICE SourceChunk column_maxima(const SourceChunk (&rows)[kRows]) {
  SourceChunk columns{};
  UNROLL for (const SourceChunk& row : rows)
    UNROLL for (int i = 0; i < SourceChunk::kWords; ++i) columns.words[i] = larger_each(columns.words[i], magnitudes(row.words[i]));
  return columns;
}

DEVICE unsigned element(const SourceChunk& chunk, int i) {
  return SOURCE_BYTES == 4 ? chunk.words[i] : i % 2 ? chunk.words[i / 2] >> 16 : chunk.words[i / 2] & 0xFFFF;
}

DEVICE float to_float(unsigned bits) {
  return SOURCE_IS_FP16 ? half_to_float(bits) : __uint_as_float(SOURCE_BYTES == 2 ? bits << 16 : bits);
}

// An FP8 format, by its place in `fp8dispatch.formats.FP8`.
template <int kIndex>
struct Fp8 {
  static constexpr bool kWideRange = kIndex % 2, kFnuz = kIndex / 2;
  static constexpr int kMantissa = kWideRange ? 2 : 3, kBias = (kWideRange ? 15 : 7) + kFnuz;
  static constexpr float kLargest = kWideRange ? 57344 : kFnuz ? 240 : 448;

  // The comparisons keep a NaN.
  DEVICE static float scale_for(float amax, float limit) {
    float scale = (amax > limit ? limit : amax) / kLargest;
    return scale < 0x1p-126f ? 0x1p-126f : scale;
  }

  // Rounds to nearest even and saturates, with no FP8 instruction.
  DEVICE static unsigned encode(float value) {
    constexpr unsigned kLowestExponent = 128 - kBias;
    float size = fminf(fabsf(value), kLargest);
    unsigned exponent = larger(__float_as_uint(size) >> 23, kLowestExponent);
    // The last bit of this power of two is worth one FP8 step, so adding it does the rounding.
    unsigned anchor = (exponent + 23 - kMantissa) << 23;
    unsigned code = __float_as_uint(size + __uint_as_float(anchor)) - anchor + ((exponent - kLowestExponent) << kMantissa);
    if (code || !kFnuz) code |= __float_as_uint(value) >> 24 & 0x80;
    return value == value ? code : kFnuz ? 0x80 : 0x7F;
  }

  DEVICE static unsigned encode_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
    if constexpr (!kFnuz) return round_pair<kWideRange ? kE5m2 : kE4m3>(first, second);
#endif
    return encode(first) | encode(second) << 8;
  }

  // `inverse(i)` is the reciprocal of element i's scale.
  template <class Inverse>
  DEVICE static Fp8Chunk cast(const SourceChunk& chunk, Inverse inverse) {
    float scaled[kChunk];
    UNROLL for (int i = 0; i < kChunk; ++i) {
      float value = to_float(element(chunk, i));
      scaled[i] = fmaf(value, 0.f, value) * inverse(i);  // an infinity, which would saturate, becomes NaN
    }
    Fp8Chunk result;
    UNROLL for (int i = 0; i < kChunk; i += 4)
      result.words[i / 4] = pick_bytes<0, 1, 4, 5>(encode_pair(scaled[i], scaled[i + 1]), encode_pair(scaled[i + 2], scaled[i + 3]));
    return result;
  }
};
