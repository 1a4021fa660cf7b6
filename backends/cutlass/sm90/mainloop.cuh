// The math warpgroups' loop over K.
//
// A multiplier hands each slab of a tile's sums to `retire(slab)`. It may leave one pending when
// `multiply_tile` returns, for the next tile or `retire_pending`.
#pragma once

#include "sm90/mma.cuh"
#include "sm90/scales.cuh"

// Sums the whole of K in the tensor cores' short accumulator. Of two slabs, each is retired while the
// other's wgmmas run.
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

// The same sums, by two warpgroups that take tiles in turn. Named barriers 3 and 4 pass the turn.
struct AlternatingMultiplier {
  Stages stages;
  ScaleRing& no_scales;

  // Passes over the other warpgroup's tile, and waits until it has issued all its wgmmas.
  DEVICE void await_turn(int blocks) {
    const unsigned end = stages.cursor.index + blocks, rounds = end / stages.params.stages;
    stages.cursor = {int(end - rounds * stages.params.stages), stages.cursor.phase ^ int(rounds & 1)};
    asm volatile("bar.sync %0, 256;" ::"r"(3 + stages.warp / 4) : "memory");
  }

  template <class Retire>
  DEVICE void multiply_tile(Sums& sums, int blocks, Retire retire, bool hands_on) {
    int held = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, stages.advance()) {
      stages.wait_until_full();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        stages.multiply(sums[slab], slab, block > 0);
        if (slab == 0) cute::warpgroup_wait<1>();
        if (slab == 0 && block > 0) stages.release(held);
      }
      held = stages.cursor.index;
    }
    if (hands_on) asm volatile("bar.arrive %0, 256;" ::"r"(4 - stages.warp / 4) : "memory");
    cute::warpgroup_wait<0>();
    stages.release(held);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) retire(slab);
  }
};

// Q's scales for one block: one for each granule, or for each of this thread's columns.
struct ColumnScales {
  static constexpr int kCount = kGranule == 1 ? kTileQ / 4 : kScalesQ;
  alignas(16) float values[kCount];

  DEVICE void load(const float* scales) {
    using Run = cute::conditional_t<kGranule != 1, float, cute::conditional_t<kTileQ % 16 == 0, float4, float2>>;
    const Run* runs = reinterpret_cast<const Run*>(scales);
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
// its block scales. With two sets of partial sums, a unit is promoted while the next is multiplied. With one,
// another warpgroup keeps the tensor cores busy meanwhile, provided that this one is back in time. So the
// next barriers are tested before a promotion, which hides the answer's latency, and waited for only if need be.
struct PromotingMultiplier {
  Stages stages;
  ScaleRing& scale_ring;
  Cursor batch;
  bool ready = false;  // the next stage and its scales are known to be there

  template <class Retire>
  DEVICE void multiply_tile(Sums& sums, int blocks, Retire retire) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) clear(sums[slab]);
    // Large tiles have no cycle to spare for a loop's edge, and in a long body ptxas leaves fewer
    // register bank conflicts.
#pragma unroll 1
    for (; kBatch == 4 && kSlabs * kTileQ > 128 && kGranule != 1 && blocks >= 2 * kBatch; blocks -= 2 * kBatch)
      accumulate<kBatch>(sums, 0, true), accumulate<kBatch>(sums, 0, true);
#pragma unroll 1
    for (; blocks >= kBatch; blocks -= kBatch) accumulate<kBatch>(sums, 0, true);
    int block = 0;
#pragma unroll 1
    for (; kBatch > 4 && block + 2 <= blocks; block += 2) accumulate<2>(sums, block, block + 2 == blocks);
#pragma unroll 1
    for (; block < blocks; ++block) accumulate<1>(sums, block, block + 1 == blocks);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) retire(slab);
  }

  template <class Retire>
  DEVICE void retire_pending(Retire) {}

  // For a warpgroup that has no rows in the tile: keeps its place in the rings, and leaves the others the tensor cores.
  DEVICE void pass_tile(int blocks) {
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, stages.advance()) {
      if (kBlockScaled && block % kBatch == 0) wait(scale_ring.full[batch.index], batch.phase), scale_ring.empty[batch.index].arrive();
      if (block % kBatch == 0) batch.advance(kBatchesHeld);
      stages.wait_until_full();
      __syncwarp();
      stages.release(stages.cursor.index);
    }
    ready = false;
  }

 private:
  static constexpr int kSets = kPartials ? kPartials : 1, kLag = kSets - 1;

  // Blocks [first, first + kBlocks) of a batch of scales.
  // Straight-line code with nothing in flight at its end, since ptxas would serialise wgmmas across a loop.
  template <int kBlocks>
  DEVICE void accumulate(Sums& sums, int first, bool ends_batch) {
    constexpr int kUnits = kBlocks * kSlabs;
    if (__builtin_expect(!ready, false)) {
      if (kBlockScaled) wait(scale_ring.full[batch.index], batch.phase);
      stages.wait_until_full();
    }
    ScaleBatch& scales = scale_ring.batch(batch.index);
    Slab partials[kSets];
    ColumnScales columns;
    int stage_of[kSets];
#pragma unroll
    for (int unit = 0; unit < kUnits + kLag; ++unit) {
      const int done = unit - kLag, slab = unit % kSlabs, done_slab = done % kSlabs;
      if (unit > 0 && unit < kUnits && slab == 0) stages.wait_until_full();
      float2 rows = {};
      if (kBlockScaled && done >= 0) {
        const int block = first + done / kSlabs;
        const float* row = &scales.of_p(warp_row(stages.warp, 0), lane_index() / 4, block) + 64 * done_slab * kBatch;
        if (done_slab == 0) columns.load(kQuantizers ? scale_ring.q_of_stage(stage_of[done % kSets]) : scales.q[block]);
        rows = {row[0], row[8 * kBatch]};
      }
      if (unit < kUnits) {
        pin(partials[unit % kSets]);
        stages.multiply(partials[unit % kSets], slab, false);
        stage_of[unit % kSets] = stages.cursor.index;
        if (slab == kSlabs - 1) stages.advance();
      }
      if (done < 0) continue;
      if (unit < kUnits) cute::warpgroup_wait<kLag>();
      else cute::warpgroup_wait<0>();
      pin(partials[done % kSets]);
      if (done_slab == kSlabs - 1) stages.release(stage_of[done % kSets]);
      if (done == kUnits - 1) {
        if (kBlockScaled && ends_batch) scale_ring.empty[batch.index].arrive();
        if (ends_batch) batch.advance(kBatchesHeld);
        ready = is_full(stages.ring, stages.cursor) & (!kBlockScaled || is_full(scale_ring, batch));
      }
      promote(sums[done_slab], partials[done % kSets], rows, columns);
      pin(sums[done_slab]);  // or the compiler may put the additions off, and spill
    }
  }
};

using SharingMultiplier = cute::conditional_t<kPartials == 0, FastMultiplier, PromotingMultiplier>;
using Multiplier = cute::conditional_t<kInTurn, AlternatingMultiplier, SharingMultiplier>;
