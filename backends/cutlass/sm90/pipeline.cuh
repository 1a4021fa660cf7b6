// The ring of stages in shared memory, and the warp that fills it.
#pragma once

#include "sm90/config.cuh"

struct alignas(1024) Stage {
  unsigned char p[kTileP][kTileK];
  unsigned char q[kTileQ][kTileK];
};

// Block scales come four blocks of K at a time, which reads a row-major grid in runs of 16 bytes and a
// column-major one in runs of 32. So their ring is longer than the operands': three slots for those that
// come early, and one since a block is promoted after its stage has been released.
constexpr int kScaleBatch = 4;
constexpr int kScaleSlots = kBlockScaled ? kMaxStages + kScaleBatch : 0;
constexpr int kScalesQ = kBlockScaled ? kTileQ / (kBlockScaled ? kGranule : 1) : 1;

struct alignas(32) ScaleSlot {
  float p[kTileP];
  float q[kScalesQ];
};

struct alignas(32) Ring {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];

  // kScaleSlots of them follow this struct.
  DEVICE ScaleSlot& scales(int slot) { return reinterpret_cast<ScaleSlot*>(this + 1)[slot]; }

  // By one thread. A stage that is multicast is free when the math warps of all `readers` blocks are done.
  DEVICE void init(int readers) {
#pragma unroll
    for (int stage = 0; stage < kMaxStages; ++stage) full[stage].init(1), empty[stage].init(kMathWarps * readers);
  }
};

constexpr int kRingBytes = sizeof(Ring) + kScaleSlots * sizeof(ScaleSlot);

// A place in both rings.
struct Cursor {
  int stage = 0, phase = 0, slot = 0;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
    if (kBlockScaled && ++slot == kScaleSlots) slot = 0;
  }
};

// The part of one operand's tile that this block loads, and the blocks of the cluster that receive it.
struct Share {
  int first_row = 0;
  unsigned short receivers = 0;  // 0: this block alone
};

struct Loader {
  const Params& params;
  Ring& ring;
  Stage* stages;
  Share p_share, q_share;
  Cursor cursor;

  // By the whole warp: blocks [k_begin, k_end) of the tile at (p, q).
  DEVICE void load_tile(int p, int q, int k_begin, int k_end) {
    for (int k = k_begin; k < k_end; ++k, cursor.advance(params.stages)) {
      wait(ring.empty[cursor.stage], cursor.phase ^ 1);
      auto& full = ring.full[cursor.stage];
      bool gathers = kBlockScaled && (k - k_begin) % kScaleBatch == 0;
      if (cute::elect_one_sync()) {
        if (gathers) full.expect_transaction(sizeof(Stage));
        else full.arrive_and_expect_tx(sizeof(Stage));
        load(params.p_map, params.p_cache_hint, stages[cursor.stage].p, p_share, p, k);
        load(params.q_map, params.q_cache_hint, stages[cursor.stage].q, q_share, q, k);
      }
      if (gathers) {
        gather_scales(p, q, k, k_end);
        // Each lane holds the barrier open until its copies have landed; only then comes the arrival.
        cutlass::arch::cpasync_barrier_arrive(barrier());
        __syncwarp();
        if (cute::elect_one_sync()) full.arrive();
      }
    }
  }

  // A block must outlive the last arrivals that the others of its cluster send it.
  DEVICE void drain() {
    for (int i = 0; i < params.stages; ++i, cursor.advance(params.stages))
      wait(ring.empty[cursor.stage], cursor.phase ^ 1);
  }

 private:
  DEVICE uint64_t* barrier() { return reinterpret_cast<uint64_t*>(&ring.full[cursor.stage]); }

  DEVICE void load(const TensorMap& map, uint64_t hint, unsigned char (*tile)[kTileK], Share share, int row, int k) {
    if (share.receivers)
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier(), share.receivers, hint, tile[share.first_row],
                                             k * kTileK, row + share.first_row);
    else
      cute::SM90_TMA_LOAD_2D::copy(&map, barrier(), hint, tile, k * kTileK, row);
  }

  DEVICE void gather_scales(int p, int q, int k, int k_end) {
    int ahead = lane_index() % kScaleBatch, slot = cursor.slot + ahead;
    if (k + ahead >= k_end) return;
    ScaleSlot& scales = ring.scales(slot < kScaleSlots ? slot : slot - kScaleSlots);
    gather<kTileP, 1>(scales.p, p_grid(params), p, k + ahead);
    gather<kScalesQ, kGranule>(scales.q, q_grid(params), q, k + ahead);
  }

  template <int kCount, int kStep>
  static DEVICE void gather(float* target, Grid grid, int first_row, int k) {
    constexpr int kAtOnce = 32 / kScaleBatch;
#pragma unroll 4
    for (int first = 0; first < kCount; first += kAtOnce) {
      int i = first + lane_index() / kScaleBatch;
      if (kCount % kAtOnce == 0 || i < kCount) copy_async(target + i, grid.at(first_row + i * kStep, k));
    }
  }
};

// By the loading warp, before the previous kernel has finished: start the weight on its way into L2.
DEVICE void prefetch_weight(const Params& params, const TensorMap& weight, int row, int k_begin, int k_end) {
  if (!cute::elect_one_sync()) return;
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&params.p_map));
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&params.q_map));
  for (int k = k_begin; k < min(k_end, k_begin + params.prefetch_blocks); ++k)
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&weight, k * kTileK, row);
}
