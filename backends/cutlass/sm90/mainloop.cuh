// The math warpgroups' loop over K.
#pragma once

#include "sm90/pipeline.cuh"

// A thread holds, of each slab and each 8 columns j, the elements
//   [4j + 0, 4j + 1] = row lane / 4 of its warp's 16, columns 8j + 2 (lane % 4) and the next,
//   [4j + 2, 4j + 3] = the same, 8 rows further down.
using Sums = float[kSlabs][kTileQ / 2];
using Partial = float[kChunkQ / 2];

// The first of a warp's 16 rows in one of its slabs.
DEVICE int warp_row(int warp, int slab) { return (warp / 4 * kSlabs + slab) * 64 + warp % 4 * 16; }

// Keeps the compiler from moving a use of registers across the asynchronous wgmmas that write them.
template <int kCount>
DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(values[i]);
}

// `readers` blocks of a cluster share each stage.
struct Multiplier {
  const Params& params;
  Ring& ring;
  Stage* stages;
  int warp, readers;
  Cursor cursor;
  uint32_t fragments[4][4];

  // sums = the product over the next `blocks` stages, with block scales applied.
  DEVICE void multiply_tile(Sums& sums, int blocks) {
    if constexpr (kPartials == 0) {
      accumulate_fast(sums, blocks);
    } else {
#pragma unroll
      for (int i = 0; i < kSlabs * kTileQ / 2; ++i) sums[i / (kTileQ / 2)][i % (kTileQ / 2)] = 0.f;
      if constexpr (kPartials > 1)
        for (; blocks >= 4; blocks -= 4) accumulate_promoted<4>(sums);
#pragma unroll 1
      for (; blocks > 0; --blocks) accumulate_promoted<1>(sums);
    }
  }

 private:
  static constexpr int kUnits = kSlabs * kChunks;  // a unit is one slab by one chunk by one block of K
  static constexpr int kSteps = kTileK / 32;
  static constexpr int kSets = kPartials ? kPartials : 1;

  DEVICE void accumulate_fast(Sums& sums, int blocks) {
    int previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, cursor.advance(params.stages)) {
      wait(ring.full[cursor.stage], cursor.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kSteps * kSlabs; ++i) {
        int step = i / kSlabs, slab = i % kSlabs;
        mma(sums[slab], p_descriptor(slab) + 2 * step, q_descriptor(0) + 2 * step, block > 0 || step > 0,
            cute::make_int_sequence<kChunkQ / 2>{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (block > 0) release(previous);
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    release(previous);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
  }

  // Straight-line code with nothing in flight at its end: ptxas serialises wgmmas that cross a loop's edge.
  template <int kBlocks>
  DEVICE void accumulate_promoted(Sums& sums) {
    constexpr int kTotal = kBlocks * kUnits, kLag = kSets - 1;
    Partial partials[kSets];
    Cursor issued[kSets];
#pragma unroll
    for (int i = 0; i < kTotal + kLag; ++i) {
      if (i < kTotal) {
        if (i % kUnits == 0) wait(ring.full[cursor.stage], cursor.phase);
        issue(partials[i % kSets], i % kUnits);
        issued[i % kSets] = cursor;
        if (i % kUnits == kUnits - 1) cursor.advance(params.stages);
      }
      if (int done = i - kLag; done >= 0) {
        int unit = done % kUnits;
        UnitScales scales = unit_scales(issued[done % kSets].slot, unit);  // loaded while the wgmmas run
        if (i < kTotal) cute::warpgroup_wait<kLag>();
        else cute::warpgroup_wait<0>();
        pin(partials[done % kSets]);
        if (unit == kUnits - 1) release(issued[done % kSets].stage);
        promote(sums[unit / kChunks] + unit % kChunks * (kChunkQ / 2), partials[done % kSets], scales);
      }
    }
  }


  DEVICE void issue(Partial& partial, int unit) {
#if P_IN_REGISTERS
    if (unit % kChunks == 0) {
      int lane = lane_index();
      unsigned char* row = stages[cursor.stage].p[warp_row(warp, unit / kChunks) + lane % 16];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        auto& f = fragments[step];
        cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<cute::uint128_t*>(row)[(2 * step + lane / 16) ^ lane % 8], f[0], f[1], f[2], f[3]);
      }
    }
#endif
#if ORDERED
    cutlass::arch::NamedBarrier::sync(256, 1 + warp / 4);
#endif
    pin(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
#if P_IN_REGISTERS
      mma(partial, fragments[step], q_descriptor(unit % kChunks) + 2 * step, step > 0,
          cute::make_int_sequence<kChunkQ / 2>{});
#else
      mma(partial, p_descriptor(unit / kChunks) + 2 * step, q_descriptor(unit % kChunks) + 2 * step, step > 0,
          cute::make_int_sequence<kChunkQ / 2>{});
#endif
    cute::warpgroup_commit_batch();
#if ORDERED
    cutlass::arch::NamedBarrier::arrive(256, 1 + (warp / 4 + 1) % kGroups);
#endif
  }

  // Where a scale of Q serves 8 columns or more, its products with the two rows' scales are formed ahead.
  static constexpr int kProducts = kGranule > 1 ? (kChunkQ + kGranule - 1) / (kGranule ? kGranule : 1) : 1;
  struct UnitScales {
    float upper[kProducts], lower[kProducts];
    const float2* columns;
  };

  DEVICE UnitScales unit_scales(int slot, int unit) {
    UnitScales scales{};
    if constexpr (kBlockScaled) {
      const float* p = ring.scales(slot).p + warp_row(warp, unit / kChunks) + lane_index() / 4;
      const float* q = ring.scales(slot).q + unit % kChunks * kScalesQ / kChunks;
      scales.columns = reinterpret_cast<const float2*>(q) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        scales.upper[i] = kGranule > 1 ? p[0] * q[i] : p[0];
        scales.lower[i] = kGranule > 1 ? p[8] * q[i] : p[8];
      }
    }
    return scales;
  }

  static DEVICE void promote(float* sums, const Partial& partial, const UnitScales& scales) {
#pragma unroll
    for (int j = 0; j < kChunkQ / 8; ++j) {
      float2 column = kGranule == 1 ? scales.columns[4 * j] : float2{};
      int product = kGranule > 1 ? 8 * j / (kGranule ? kGranule : 1) : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float value = partial[4 * j + i], row = i < 2 ? scales.upper[product] : scales.lower[product];
        if constexpr (kGranule == 1) value *= i % 2 ? column.y : column.x;
        sums[4 * j + i] = kBlockScaled ? fmaf(value, row, sums[4 * j + i]) : sums[4 * j + i] + value;
      }
    }
  }

  // Each warp tells each block that wrote into the stage. Its lanes have met in the wgmma wait before.
  DEVICE void release(int stage) {
    if (MULTICAST) ring.empty[stage].arrive(lane_index(), lane_index() < readers);
    else if (lane_index() == 0) ring.empty[stage].arrive();
  }

  // Rows of 128 bytes, swizzled by 128, in groups of 8 that are 1024 bytes apart. Addresses count 16 bytes.
  DEVICE uint32_t descriptor(int offset) {
    return (cute::cast_smem_ptr_to_uint(stages) & 0x3FFFF) / 16 + cursor.stage * (sizeof(Stage) / 16) + offset / 16;
  }
  DEVICE uint32_t p_descriptor(int slab) { return descriptor((warp / 4 * kSlabs + slab) * 64 * kTileK); }
  DEVICE uint32_t q_descriptor(int chunk) { return descriptor((kTileP + chunk * kChunkQ) * kTileK); }
  static DEVICE uint64_t widen(uint32_t address) { return 1ull << 62 | (1024ull / 16) << 32 | address; }

#if P_IN_REGISTERS
  template <int... kIndex>
  static DEVICE void mma(float* sums, const uint32_t* p, uint32_t q, bool add, cute::int_sequence<kIndex...>) {
    Mma::fma(p[0], p[1], p[2], p[3], widen(q), sums[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
  }
  static DEVICE void mma(float* sums, uint32_t p, uint32_t q, bool add, cute::make_int_sequence<kChunkQ / 2>) {}
#else
  template <int... kIndex>
  static DEVICE void mma(float* sums, uint32_t p, uint32_t q, bool add, cute::int_sequence<kIndex...>) {
    Mma::fma(widen(p), widen(q), sums[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
  }
#endif
};
