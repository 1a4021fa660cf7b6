// A math warp's sums, and the wgmmas that form them from a stage.
#pragma once

#include "sm90/pipeline.cuh"

// A thread holds, of each 8 columns j of a slab, the elements
//   [4j + 0, 4j + 1] = row lane / 4 of its warp's 16, columns 8j + 2 (lane % 4) and the next,
//   [4j + 2, 4j + 3] = the same, 8 rows further down.
using Slab = float[kTileQ / 2];
using Sums = Slab[kSlabs];

// The first of a warp's 16 rows in one of its slabs.
DEVICE int slab_row(int warp, int slab) { return ((kInTurn ? 0 : warp / 4) * kSlabs + slab) * 64; }
DEVICE int warp_row(int warp, int slab) { return slab_row(warp, slab) + warp % 4 * 16; }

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
  // The first stage's barrier in the block that this lane tells. Behind a shuffle, which ptxas does not
  // repeat, it stays in a register, and is not worked out anew while the tensor cores wait.
  unsigned remote_empty = !kTiled || kGroupAxis == kGroupsAlongK ? 0 : __shfl_sync(~0u, in_block(ring.empty, is_split(params) ? cute::block_rank_in_cluster() : lane_index() % 8), lane_index());

  DEVICE void wait_until_full() { wait(ring.full[cursor.index], cursor.phase); }
  DEVICE void advance() { cursor.advance(params.stages); }

  // Starts the product of the current stage for one slab, as one group of wgmmas.
  DEVICE void multiply(Slab& result, int slab, bool add) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kTileK / 32; ++step)
      mma(result, descriptor(slab_row(warp, slab), step), descriptor(kTileP, step), add || step > 0,
          cute::make_int_sequence<kTileQ / 2>{});
    cute::warpgroup_commit_batch();
  }

  // Each warp tells each block that wrote into the stage. Its lanes have met in the wgmma wait before.
  // Where a stage guards scales that each lane reads for itself, each lane arrives.
  DEVICE void release(int stage) {
    if (kGroupAxis == kGroupsAlongK)  // which has no register to spare
      ring.empty[stage].arrive(lane_index(), lane_index() < readers);
    else if (kTiled)  // predicated, since after a branch ptxas would no longer trust the lanes to agree
      asm volatile("{.reg .pred p; setp.lt.s32 p, %1, %2; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}"
                   :
                   : "r"(remote_empty + stage * unsigned(sizeof(ring.empty[0]))), "r"(lane_index()), "r"(readers));
    else if (kQuantizers || lane_index() == 0) ring.empty[stage].arrive();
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
