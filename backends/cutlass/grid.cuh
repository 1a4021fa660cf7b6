// The grid of fp32 scales over one operand of a GEMM.
#pragma once

#include "formats.cuh"

// Strides are in bytes, and never negative. As `int` they make an address one instruction.
template <class Stride>
struct ScaleGrid {
  static constexpr bool kNarrow = sizeof(Stride) == 4;

  const char* data;  // or null, for the number
  float number;
  int size, shift;  // the operand's rows, and the logarithm of those that share a scale
  Stride stride, k_stride;

  DEVICE ScaleGrid from_block(unsigned k) const {
    unsigned long long step = kNarrow ? unsigned(k_stride) : k_stride;
    return {data + k * step, number, size, shift, stride, k_stride};
  }
  // Rows past the edge repeat the last, so that nothing outside the grid is read.
  DEVICE const float* at(int row) const {
    int index = min(row, size - 1) >> shift;
    const float* address;
    if constexpr (kNarrow) asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(data));
    else address = reinterpret_cast<const float*>(data + index * stride);
    return address;
  }
  DEVICE float value(int row) const { return data ? *at(row) : number; }
};
