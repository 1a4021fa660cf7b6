// The math warpgroups' loop over K.
//
// A multiplier hands a tile's sums to `retire(slab)`, and does so where wgmmas are in flight: some slabs
// are still `pending` when `multiply_tile` returns, to be retired under the next tile's first wgmmas or by
// `retire_pending`. Below kBatch blocks of K the caller must use the latter.
#pragma once

#include "sm90/mma.cuh"
#include "sm90/scales.cuh"

// Sums the whole of K in the tensor cores' short accumulator.
struct FastMultiplier {
  Stages stages;
  ScaleRing& no_scales;
  bool pending = false;

  template <class Retire>
  DEVICE void multiply_tile(Sums& sums, int blocks, Retire retire) {
    stages.wait_until_full();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      // This wait has nothing to wait for, but without it ptxas adds one for the wgmmas just issued.
      if (slab > 0) cute::warpgroup_wait<1>(), pin(sums[slab]);
      if (slab > 0 && pending) retire(slab);
      pin(sums[slab]);
      stages.multiply(sums[slab], slab, false);
    }
    int held = stages.cursor.index;
#pragma unroll 1
    for (stages.advance(); --blocks > 0; stages.advance()) {
      stages.wait_until_full();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        stages.multiply(sums[slab], slab, true);
        if (slab == 0) cute::warpgroup_wait<1>(), stages.release(held);
      }
      held = stages.cursor.index;
    }
    cute::warpgroup_wait<kSlabs - 1>();
    pin(sums[0]);
    if (kSlabs == 1) stages.release(held);
    retire(0);
    cute::warpgroup_wait<0>();
    if (kSlabs > 1) pin(sums[kSlabs - 1]), stages.release(held);
    pending = true;
  }

  template <class Retire>
  DEVICE void retire_pending(Retire retire) {
    if (kSlabs > 1) retire(kSlabs - 1);
    pending = false;
  }
};

// The scales of a thread's two rows of one slab, for the blocks that are left of a batch.
struct RowScales {
  float4 upper, lower;

  DEVICE void load(const ScaleBatch& batch, int warp, int slab) {
    const float4* rows = batch.p + warp_row(warp, slab) + lane_index() / 4;
    if (kBlockScaled) upper = rows[0], lower = rows[8];
  }
  DEVICE float2 take() {
    float2 first{upper.x, lower.x};
    upper = {upper.y, upper.z, upper.w}, lower = {lower.y, lower.z, lower.w};
    return first;
  }
};

// Q's scales for one block: one for each granule, or for each of this thread's columns.
struct ColumnScales {
  static constexpr int kCount = kGranule == 1 ? kTileQ / 4 : kScalesQ;
  alignas(16) float values[kCount];

  DEVICE void load(const ScaleBatch& batch, int block) {
    using Run = cute::conditional_t<kGranule != 1, float, cute::conditional_t<kTileQ % 16 == 0, float4, float2>>;
    const Run* runs = reinterpret_cast<const Run*>(batch.q[block]);
#pragma unroll
    for (int i = 0; kBlockScaled && i < sizeof(values) / sizeof(Run); ++i)
      reinterpret_cast<Run*>(values)[i] = runs[kGranule == 1 ? 4 * i + lane_index() % 4 : i];
  }
};

DEVICE void promote(Slab& sums, const Slab& partial, float2 rows, const ColumnScales& columns) {
#pragma unroll
  for (int i = 0; i < kTileQ / 2; ++i) {
    float row = i % 4 < 2 ? rows.x : rows.y;
    if constexpr (!kBlockScaled) sums[i] += partial[i];
    else if constexpr (kGranule == 1) sums[i] = fmaf(partial[i] * columns.values[i / 4 * 2 + i % 2], row, sums[i]);
    else sums[i] = fmaf(partial[i], row * columns.values[i / 4 * kScalesQ / (kTileQ / 8)], sums[i]);
  }
}

// Sums each unit (one slab by one block of K) in the short accumulator, and adds it to fp32 sums, times
// its block scales. Shared memory answers slowly while wgmmas run, so scales are read well before their use.
//
// With two sets of partial sums, a unit is promoted while the next is multiplied. With one, the other
// warpgroup keeps the tensor cores busy meanwhile, provided that this one is back in time: so it looks
// ahead to the next stage and the next scales before it waits for its wgmmas, and not after.
struct PromotingMultiplier {
  Stages stages;
  ScaleRing& scale_ring;
  bool pending = false;
  Cursor batch;
  RowScales rows[kSlabs];
  ColumnScales next_columns;  // unless each column has its own, which are too many to hold twice

  template <class Retire>
  DEVICE void multiply_tile(Sums& sums, int blocks, Retire retire) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      if (!pending) clear(sums[slab]);
    if (kLooksAhead) look_ahead(batch, 0);
#pragma unroll 1
    for (; blocks >= kBatch; blocks -= kBatch, pending = false) {
      accumulate<kBatch>(sums, 0, blocks > kBatch, retire);
      release_scales();
    }
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) accumulate<1>(sums, block, block + 1 < blocks, retire);
    if (blocks > 0) release_scales();
    pending = true;
  }

  template <class Retire>
  DEVICE void retire_pending(Retire retire) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) retire(slab);
    pending = false;
  }

 private:
  static constexpr int kSets = kPartials ? kPartials : 1, kLag = kSets - 1;
  static constexpr bool kLooksAhead = kSets == 1;

  // Blocks [first, first + kBlocks) of the current batch; `more` follow in this tile.
  // Straight-line code with nothing in flight at its end, since ptxas would serialise wgmmas across a loop.
  template <int kBlocks, class Retire>
  DEVICE void accumulate(Sums& sums, int first, bool more, Retire retire) {
    constexpr int kUnits = kBlocks * kSlabs;
    const ScaleBatch& scales = kLooksAhead ? scale_ring.batch(batch.index) : wait_for_scales(batch);
    Slab partials[kSets];
    ColumnScales columns;
    int stage_of[kSets];
#pragma unroll
    for (int unit = 0; unit < kUnits + kLag; ++unit) {
      const int slab = unit % kSlabs, done = unit - kLag, done_slab = done % kSlabs;
      const bool may_retire = kBlocks == kBatch && done >= 0 && done < kSlabs;
      if (done >= 0 && done_slab == 0) {
        if (kGranule != 1) columns = next_columns;
        else if (!may_retire) columns.load(scales, first + done / kSlabs);
      }
      if (unit < kUnits) {
        if (!kLooksAhead && slab == 0) stages.wait_until_full();
        pin(partials[unit % kSets]);
        stages.multiply(partials[unit % kSets], slab, false);
        stage_of[unit % kSets] = stages.cursor.index;
        if (slab == kSlabs - 1) stages.advance();
      }
      if (may_retire && pending) retire(done), clear(sums[done]);
      if (may_retire && kGranule == 1) columns.load(scales, 0);  // only now, as retiring needs the registers
      if (int due = unit + kLooksAhead; due < kSlabs && first == 0) rows[due].load(scales, stages.warp, due);
      if (!kLooksAhead && kGranule > 1 && slab == 0 && unit < kUnits) next_columns.load(scales, first + unit / kSlabs);
      if (done < 0) continue;

      const float2 row_scales = rows[done_slab].take();
      if (kLooksAhead && slab == kSlabs - 1 && (unit + 1 < kUnits || more)) {
        Cursor following = batch;
        following.advance(kBatchesHeld);
        if (kBlocks == kBatch && unit + 1 == kUnits) look_ahead(following, 0);
        else look_ahead(batch, first + unit / kSlabs + 1, false);
      }
      if (unit < kUnits) cute::warpgroup_wait<kLag>();
      else cute::warpgroup_wait<0>();
      pin(partials[done % kSets]);
      if (done_slab == kSlabs - 1) stages.release(stage_of[done % kSets]);
      promote(sums[done_slab], partials[done % kSets], row_scales, columns);
    }
  }

  DEVICE void look_ahead(Cursor place, int block, bool new_batch = true) {
    stages.wait_until_full();
    if (new_batch) rows[0].load(wait_for_scales(place), stages.warp, 0);
    if (kGranule > 1) next_columns.load(scale_ring.batch(place.index), block);
  }

  DEVICE const ScaleBatch& wait_for_scales(Cursor cursor) {
    if (kBlockScaled) wait(scale_ring.full[cursor.index], cursor.phase);
    return scale_ring.batch(cursor.index);
  }

  DEVICE void release_scales() {
    if (!kBlockScaled) return;
    __syncwarp();
    if (lane_index() == 0) scale_ring.empty[batch.index].arrive();
    batch.advance(kBatchesHeld);
  }
};

using Multiplier = cute::conditional_t<kPartials == 0, FastMultiplier, PromotingMultiplier>;
