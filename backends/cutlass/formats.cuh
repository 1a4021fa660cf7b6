// Number formats: conversion from and to fp32. It needs no header, so small kernels compile at once.
#pragma once

#define DEVICE __device__ __forceinline__
#define ALWAYS_INLINE __attribute__((always_inline))

// In the order of FORMAT_CODES in formats.py.
enum Format { kBf16, kFp16, kFp32, kE4m3, kE5m2 };

constexpr int bytes_of(Format format) { return format == kFp32 ? 4 : format <= kFp16 ? 2 : 1; }

// Element `index` of a bf16, fp16 or fp32 array, in two steps so that many loads can be in flight.
DEVICE unsigned load_bits(const void* data, long long index, int format) {
  return format == kFp32 ? static_cast<const unsigned*>(data)[index] : static_cast<const unsigned short*>(data)[index];
}
DEVICE float bits_to_float(unsigned bits, int format) {
  float half;
  asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"((unsigned short)bits));
  return format == kFp16 ? half : __uint_as_float(format == kBf16 ? bits << 16 : bits);
}
DEVICE float load_as_float(const void* data, long long index, int format) {
  return bits_to_float(load_bits(data, index, format), format);
}

// Two values rounded to nearest even, the first in the low bits. FP8 saturates, infinities too.
template <Format kFormat>
DEVICE unsigned round_pair(float first, float second) {
  unsigned wide = 0;
  unsigned short narrow = 0;
  if constexpr (kFormat == kBf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(second), "f"(first));
  if constexpr (kFormat == kFp16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(second), "f"(first));
  if constexpr (kFormat == kE4m3)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(narrow) : "f"(second), "f"(first));
  if constexpr (kFormat == kE5m2)
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(narrow) : "f"(second), "f"(first));
  return wide | narrow;
}

// A predicated store: the compiler would branch round an `if`.
template <Format kFormat>
DEVICE void store_rounded_if(bool wanted, void* target, float value) {
  unsigned bits = kFormat == kFp32 ? __float_as_uint(value) : round_pair<kFormat>(value, 0);
#define STORE(type) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], %2;}" ::"r"(int(wanted)), "l"(target), "r"(bits))
  if constexpr (bytes_of(kFormat) == 4) STORE("b32");
  if constexpr (bytes_of(kFormat) == 2) STORE("b16");
  if constexpr (bytes_of(kFormat) == 1) STORE("b8");
#undef STORE
}

// Gives what an FP8 output stores: the quotient, by one Newton step from the reciprocal, since a true division
// would bring a call and its spills into every epilogue.
struct Fp8Divider {
  float divisor, inverse;

  DEVICE explicit Fp8Divider(float out_scale) : divisor(out_scale), inverse(1.f / out_scale) {}

  DEVICE float operator()(float value) const {
    float guess = fminf(fmaxf(value * inverse, -0x1p20f), 0x1p20f);  // finite, and past where FP8 saturates
    float quotient = fmaf(fmaf(-guess, divisor, value), inverse, guess);
    return fmaf(value, 0.f, quotient);  // an infinity, which would saturate, becomes NaN
  }
};
