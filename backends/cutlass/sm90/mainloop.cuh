// The math warpgroups' loop over K.
#pragma once

#include "sm90/scales.cuh"

// A thread holds, of each 8 columns j of a slab, the elements
//   [4j + 0, 4j + 1] = row lane / 4 of its warp's 16, columns 8j + 2 (lane % 4) and the next,
//   [4j + 2, 4j + 3] = the same, 8 rows further down.
using Slab = float[kTileQ / 2];
using Sums = Slab[kSlabs];

// The first of a warp's 16 rows in one of its slabs.
DEVICE int warp_row(int warp, int slab) { return (warp / 4 * kSlabs + slab) * 64 + warp % 4 * 16; }

// Keeps the compiler from moving a use of registers across the asynchronous wgmmas that write them.
DEVICE void pin(Slab& slab) {
#pragma unroll
  for (int i = 0; i < kTileQ / 2; ++i) cute::warpgroup_fence_operand(slab[i]);
}

DEVICE void clear(Slab& slab) {
#pragma unroll
  for (int i = 0; i < kTileQ / 2; ++i) slab[i] = 0.f;
}

// A math warp's view of the ring of stages, which `readers` blocks of a cluster share.
struct Stages {
  const Params& params;
  Ring<kMaxStages>& ring;
  Stage* stages;
  int warp, readers;
  Cursor cursor;

  DEVICE void wait_until_full() { wait(ring.full[cursor.index], cursor.phase); }
  DEVICE void advance() { cursor.advance(params.stages); }

  // Starts the product of the current stage for one slab, as one group of wgmmas.
  DEVICE void multiply(Slab& result, int slab, bool add) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kTileK / 32; ++step)
      mma(result, descriptor((warp / 4 * kSlabs + slab) * 64, step), descriptor(kTileP, step), add || step > 0,
          cute::make_int_sequence<kTileQ / 2>{});
    cute::warpgroup_commit_batch();
  }

  // Each warp tells each block that wrote into the stage. Its lanes have met in the wgmma wait before.
  DEVICE void release(int stage) {
    if (MULTICAST) ring.empty[stage].arrive(lane_index(), lane_index() < readers);
    else if (lane_index() == 0) ring.empty[stage].arrive();
  }

 private:
  // Rows of 128 bytes, swizzled by 128, in groups of 8 that are 1024 bytes apart. Addresses count 16 bytes.
  DEVICE uint64_t descriptor(int row, int step) {
    uint32_t stage = (cute::cast_smem_ptr_to_uint(stages) & 0x3FFFF) / 16 + cursor.index * (sizeof(Stage) / 16);
    return 1ull << 62 | (1024ull / 16) << 32 | uint32_t(stage + row * (kTileK / 16) + 2 * step);
  }

  template <int... kIndex>
  static DEVICE void mma(Slab& result, uint64_t p, uint64_t q, bool add, cute::int_sequence<kIndex...>) {
    Mma::fma(p, q, result[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
  }
};

// Both multipliers leave a tile's sums to `retire(slab)`, and call it where wgmmas are in flight to hide it:
// some slabs are still `pending` when `multiply_tile` returns, and are retired under the next tile's
// first wgmmas, or by `retire_pending`.

// Sums the whole of K in the tensor cores' short accumulator.
struct FastMultiplier {
  Stages stages;
  ScaleRing& unused;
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
  }
};

// The block scales of one unit, which is one slab by one block of K. While wgmmas run, shared memory
// answers slowly, so these are read well before they are used.
struct UnitScales {
  static constexpr int kShared = kGranule > 1 ? kScalesQ : 1;
  float rows[2], shared[kShared];  // the latter are Q's, where one serves 8 columns or more

  DEVICE void load(const BlockScales& block, int warp, int slab) {
    if (!kBlockScaled) return;
    rows[0] = block.p[warp_row(warp, slab) + lane_index() / 4];
    rows[1] = block.p[warp_row(warp, slab) + lane_index() / 4 + 8];
#pragma unroll
    for (int i = 0; i < kShared; ++i) shared[i] = kGranule > 1 ? block.q[i] : 1.f;
  }
};

// Q's scales, where each column has its own.
struct ColumnScales {
  float2 pairs[kTileQ / 8];

  DEVICE void load(const BlockScales& block) {
    if (kGranule != 1) return;
#pragma unroll
    for (int j = 0; j < kTileQ / 8; ++j) pairs[j] = reinterpret_cast<const float2*>(block.q)[4 * j + lane_index() % 4];
  }
};

DEVICE void promote(Slab& sums, const Slab& partial, const UnitScales& unit, const ColumnScales& columns) {
#pragma unroll
  for (int i = 0; i < kTileQ / 2; ++i) {
    int j = i / 4;
    float row = unit.rows[i / 2 % 2];
    if constexpr (!kBlockScaled) sums[i] += partial[i];
    else if constexpr (kGranule > 1) sums[i] = fmaf(partial[i], row * unit.shared[j * kScalesQ / (kTileQ / 8)], sums[i]);
    else sums[i] = fmaf(partial[i] * (i % 2 ? columns.pairs[j].y : columns.pairs[j].x), row, sums[i]);
  }
}

// Sums each unit in the short accumulator, and adds it to fp32 sums, times its block scales.
//
// With two sets of partial sums, a unit is promoted while the next is multiplied. With one, the other
// warpgroup keeps the tensor cores busy meanwhile, provided that this one is back in time: so it makes sure
// of the next stage and the next scales before it waits for its wgmmas, and not after.
struct PromotingMultiplier {
  Stages stages;
  ScaleRing& scale_ring;
  bool pending = false;
  Cursor batch;

  template <class Retire>
  DEVICE void multiply_tile(Sums& sums, int blocks, Retire retire) {
    if (!pending || blocks < kBatch) {
      retire_pending(retire);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) clear(sums[slab]);
    }
    UnitScales next;
    if (kLooksAhead) stages.wait_until_full(), next.load(*wait_for_scales(batch), stages.warp, 0);
#pragma unroll 1
    for (; blocks >= kBatch; blocks -= kBatch, pending = false) {
      accumulate<kBatch>(sums, 0, blocks > kBatch, next, retire);
      release_scales();
    }
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) accumulate<1>(sums, block, block + 1 < blocks, next, retire);
    if (blocks > 0) release_scales();
    pending = true;
  }

  template <class Retire>
  DEVICE void retire_pending(Retire retire) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      if (pending) retire(slab);
    pending = false;
  }

 private:
  static constexpr int kSets = kPartials ? kPartials : 1, kLag = kSets - 1;
  static constexpr bool kLooksAhead = kSets == 1;

  // Blocks [first, first + kBlocks) of the current batch; `more` follow in this tile.
  // Straight-line code with nothing in flight at its end, since ptxas would serialise wgmmas across a loop.
  template <int kBlocks, class Retire>
  DEVICE void accumulate(Sums& sums, int first, bool more, UnitScales& next, Retire retire) {
    constexpr int kUnits = kBlocks * kSlabs;
    const BlockScales* blocks = (kLooksAhead ? scale_ring.batch(batch.index) : wait_for_scales(batch)) + first;
    Slab partials[kSets];
    UnitScales scales[kSets];
    ColumnScales columns;
    int stage_of[kSets];
#pragma unroll
    for (int unit = 0; unit < kUnits + kLag; ++unit) {
      const int done = unit - kLag, set = unit % kSets, slab = unit % kSlabs;
      if (done >= 0 && done % kSlabs == 0) columns.load(blocks[done / kSlabs]);
      if (unit < kUnits) {
        if (!kLooksAhead && slab == 0) stages.wait_until_full();
        pin(partials[set]);
        stages.multiply(partials[set], slab, false);
        stage_of[set] = stages.cursor.index;
        if (slab == kSlabs - 1) stages.advance();
        if (kLooksAhead) scales[set] = next;
        else scales[set].load(blocks[unit / kSlabs], stages.warp, slab);
      }
      if (done < 0) continue;
      if (kBlocks == kBatch && done < kSlabs && pending) retire(done), clear(sums[done]);
      if (kLooksAhead && (unit + 1 < kUnits || more)) {
        if (slab == kSlabs - 1) stages.wait_until_full();
        Cursor following = batch;
        following.advance(kBatchesHeld);
        bool crosses = kBlocks == kBatch && unit + 1 == kUnits;
        next.load(crosses ? *wait_for_scales(following) : blocks[(unit + 1) / kSlabs], stages.warp, (unit + 1) % kSlabs);
      }
      if (unit < kUnits) cute::warpgroup_wait<kLag>();
      else cute::warpgroup_wait<0>();
      pin(partials[done % kSets]);
      if (done % kSlabs == kSlabs - 1) stages.release(stage_of[done % kSets]);
      promote(sums[done % kSlabs], partials[done % kSets], scales[done % kSets], columns);
    }
  }

  DEVICE const BlockScales* wait_for_scales(Cursor cursor) {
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
