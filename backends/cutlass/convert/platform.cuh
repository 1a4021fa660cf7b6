// The few operations that NVRTC and hiprtc spell differently. A "warp" is 32 lanes: half a wave on AMD.
#pragma once

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#ifdef __HIP__

#define DEVICE __device__ __attribute__((always_inline)) inline
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads) void

DEVICE void let_next_kernel_start() {}
DEVICE void wait_for_previous_kernel() {}
DEVICE void prefetch_into_l2(const void*) {}
DEVICE void forget_cached_loads() {}
DEVICE unsigned from_lane_xor(unsigned value, int mask) {
  return __builtin_amdgcn_ds_bpermute((threadIdx.x ^ mask) * 4, value);
}
DEVICE unsigned from_thread(unsigned value, int thread) { return __builtin_amdgcn_ds_bpermute(thread * 4, value); }
DEVICE unsigned shifted_right(unsigned low, unsigned high, unsigned bits) { return __builtin_amdgcn_alignbit(high, low, bits); }
DEVICE unsigned larger_halves(unsigned x, unsigned y) {
  using Halves = unsigned short __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(unsigned, __builtin_elementwise_max(__builtin_bit_cast(Halves, x), __builtin_bit_cast(Halves, y)));
}
DEVICE float half_to_float(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }
template <int k0, int k1, int k2, int k3>
DEVICE unsigned pick_bytes(unsigned low, unsigned high) {
  return __builtin_amdgcn_perm(high, low, k0 | k1 << 8 | k2 << 16 | k3 << 24);
}

#else

#include "overlap.cuh"

#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void

// For loads that come before the wait: L1 may hold lines from before the writes of an earlier kernel.
DEVICE void forget_cached_loads() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE unsigned from_lane_xor(unsigned value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE unsigned from_thread(unsigned value, int thread) { return __shfl_sync(~0u, value, thread); }  // of this warp
DEVICE unsigned shifted_right(unsigned low, unsigned high, unsigned bits) { return __funnelshift_r(low, high, bits); }  // modulo 32
DEVICE unsigned larger_halves(unsigned x, unsigned y) { return __vmaxu2(x, y); }
DEVICE float half_to_float(unsigned bits) { return bits_to_float(bits, kFp16); }
template <int k0, int k1, int k2, int k3>
DEVICE unsigned pick_bytes(unsigned low, unsigned high) {
  return __byte_perm(low, high, k0 | k1 << 4 | k2 << 8 | k3 << 12);
}

#endif

// In a rare branch, whose work the compiler would otherwise give to every thread.
DEVICE void keep_branch() { asm volatile(""); }

DEVICE unsigned larger(unsigned x, unsigned y) { return x > y ? x : y; }

// The largest value in each aligned group of `lanes`, a power of two. The whole warp must call it.
DEVICE unsigned largest_of_lanes(unsigned value, int lanes) {
#if __CUDA_ARCH__ >= 800
  if (lanes >= 32) return __reduce_max_sync(~0u, value);
#endif
  UNROLL for (int mask = 1; mask < 32; mask *= 2)
    if (mask < lanes) value = larger(value, from_lane_xor(value, mask));
  return value;
}

// Likewise for a group of whole warps, in which this thread is `lane`. The whole block must call it, once.
DEVICE unsigned largest_of_group(unsigned value, unsigned lane, unsigned lanes, unsigned (&of_warps)[32]) {
  if (lanes <= 32) return largest_of_lanes(value, lanes);
  value = largest_of_lanes(value, 32);
  if (lane % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return largest_of_lanes(lane % 32 < lanes / 32 ? of_warps[(threadIdx.x - lane) / 32 + lane % 32] : 0, 32);
}
