// The math warpgroups' loop over K.
#pragma once

#include "sm90/scales.cuh"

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
  Ring<kMaxStages>& ring;
  ScaleRing& scale_ring;
  Stage* stages;
  int warp, readers;
  Cursor cursor, scale_cursor;

  // sums = the product over the next `blocks` stages, with block scales applied.
  // `meanwhile` is called after every few blocks.
  template <class Work>
  DEVICE void multiply_tile(Sums& sums, int blocks, Work meanwhile) {
    if constexpr (kPartials == 0) accumulate_fast(sums, blocks, meanwhile);
    else accumulate_in_batches(sums, blocks, meanwhile);
  }

  template <class Work>
  DEVICE void accumulate_in_batches(Sums& sums, int blocks, Work meanwhile) {
#pragma unroll
    for (int i = 0; i < kSlabs * kTileQ / 2; ++i) sums[i / (kTileQ / 2)][i % (kTileQ / 2)] = 0.f;
#pragma unroll 1
    for (; blocks > 0; blocks -= kBatch) {
      if (kBlockScaled) wait(scale_ring.full[scale_cursor.index], scale_cursor.phase);
      const BlockScales* scales = scale_ring.batch(scale_cursor.index);
      if (kPartials > 1 && blocks >= kBatch) {
        accumulate_promoted<kBatch>(sums, scales);
      } else {
#pragma unroll 1
        for (int i = 0; i < min(blocks, kBatch); ++i) accumulate_promoted<1>(sums, scales + i);
      }
      if (kBlockScaled) {
        __syncwarp();
        if (lane_index() == 0) scale_ring.empty[scale_cursor.index].arrive();
        scale_cursor.advance(kBatchesHeld);
      }
      meanwhile();
    }
  }

 private:
  static constexpr int kUnits = kSlabs * kChunks;  // a unit is one slab by one chunk by one block of K
  static constexpr int kSteps = kTileK / 32;
  static constexpr int kSets = kPartials ? kPartials : 1;

  template <class Work>
  DEVICE void accumulate_fast(Sums& sums, int blocks, Work meanwhile) {
    int previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, cursor.advance(params.stages)) {
      wait(ring.full[cursor.index], cursor.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kSteps * kSlabs; ++i) mma(sums[i % kSlabs], i % kSlabs, 0, i / kSlabs, block > 0 || i >= kSlabs);
      cute::warpgroup_commit_batch();
      if (block % kBatch == kBatch - 1) meanwhile();
      cute::warpgroup_wait<1>();
      if (block > 0) release(previous);
      previous = cursor.index;
    }
    cute::warpgroup_wait<0>();
    release(previous);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
  }

  // Straight-line code with nothing in flight at its end: ptxas serialises wgmmas that cross a loop's edge.
  template <int kBlocks>
  DEVICE void accumulate_promoted(Sums& sums, const BlockScales* block_scales) {
    constexpr int kTotal = kBlocks * kUnits, kLag = kSets - 1;
    Partial partials[kSets];
    int stage_of[kSets];
#pragma unroll
    for (int i = 0; i < kTotal + kLag; ++i) {
      if (i < kTotal) {
        if (i % kUnits == 0) wait(ring.full[cursor.index], cursor.phase);
        issue(partials[i % kSets], i % kUnits);
        stage_of[i % kSets] = cursor.index;
        if (i % kUnits == kUnits - 1) cursor.advance(params.stages);
      }
      if (int done = i - kLag; done >= 0) {
        int unit = done % kUnits;
        UnitScales scales = unit_scales(block_scales[done / kUnits], unit);  // loaded while the wgmmas run
        if (i < kTotal) cute::warpgroup_wait<kLag>();
        else cute::warpgroup_wait<0>();
        pin(partials[done % kSets]);
        if (unit == kUnits - 1) release(stage_of[done % kSets]);
        promote(sums[unit / kChunks] + unit % kChunks * (kChunkQ / 2), partials[done % kSets], scales);
      }
    }
  }

  DEVICE void issue(Partial& partial, int unit) {
    pin(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) mma(partial, unit / kChunks, unit % kChunks, step, step > 0);
    cute::warpgroup_commit_batch();
  }

  // Where a scale of Q serves 8 columns or more, its products with the two rows' scales are formed ahead.
  static constexpr int kProducts = kGranule > 1 ? (kChunkQ + kGranule - 1) / (kGranule ? kGranule : 1) : 1;
  struct UnitScales {
    float upper[kProducts], lower[kProducts];
    const float2* columns;
  };

  DEVICE UnitScales unit_scales(const BlockScales& block, int unit) {
    UnitScales scales{};
    if constexpr (kBlockScaled) {
      const float* p = block.p + warp_row(warp, unit / kChunks) + lane_index() / 4;
      const float* q = block.q + unit % kChunks * kScalesQ / kChunks;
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

  // One wgmma: 32 of the current stage's K.
  DEVICE void mma(float* sums, int slab, int chunk, int step, bool add) {
    int p_row = (warp / 4 * kSlabs + slab) * 64, q_row = kTileP + chunk * kChunkQ;
    fma(sums, descriptor(p_row, step), descriptor(q_row, step), add, cute::make_int_sequence<kChunkQ / 2>{});
  }

  // Rows of 128 bytes, swizzled by 128, in groups of 8 that are 1024 bytes apart. Addresses count 16 bytes.
  DEVICE uint64_t descriptor(int row, int step) {
    uint32_t stage = (cute::cast_smem_ptr_to_uint(stages) & 0x3FFFF) / 16 + cursor.index * (sizeof(Stage) / 16);
    return 1ull << 62 | (1024ull / 16) << 32 | uint32_t(stage + row * (kTileK / 16) + 2 * step);
  }

  template <int... kIndex>
  static DEVICE void fma(float* sums, uint64_t p, uint64_t q, bool add, cute::int_sequence<kIndex...>) {
    Mma::fma(p, q, sums[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
  }
};
