// The ring of operand stages in shared memory, and the warp that fills it.
#pragma once

#include "sm90/config.cuh"

struct alignas(1024) Stage {
  unsigned char p[kTileP][kTileK];
  unsigned char q[kTileQ][kTileK];
};

// The barriers of a ring of buffers, and a place in it.
template <int kBuffers>
struct Ring {
  cutlass::arch::ClusterTransactionBarrier full[kBuffers];
  cutlass::arch::ClusterBarrier empty[kBuffers];

  DEVICE void init(int writers, int readers) {
#pragma unroll
    for (int i = 0; i < kBuffers; ++i) full[i].init(writers), empty[i].init(readers);
  }
};

struct Cursor {
  int index = 0, phase = 0;

  DEVICE void advance(int buffers) {
    if (++index == buffers) index = 0, phase ^= 1;
  }
};

// The part of one operand's tile that this block loads, and the blocks of the cluster that receive it.
struct Share {
  int first_row = 0;
  unsigned short receivers = 0;  // 0: this block alone
};

// Run by one thread.
struct Loader {
  const Params& params;
  Ring<kMaxStages>& ring;
  Stage* stages;
  Share p_share, q_share;
  Cursor cursor;

  // Blocks [k_begin, k_end) of the tile at (p, q).
  DEVICE void load_tile(int p, int q, int k_begin, int k_end) {
#pragma unroll 1
    for (int k = k_begin; k < k_end; ++k, cursor.advance(params.stages)) {
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
      ring.full[cursor.index].arrive_and_expect_tx(params.stage_bytes);
      // The weight goes first, as it has further to come.
      if (kTiled) load(params.q_map, params.q_cache_hint, stages[cursor.index].q, q_share, q, k);
      load(params.p_map, params.p_cache_hint, stages[cursor.index].p, p_share, p, k);
      if (!kTiled) load(params.q_map, params.q_cache_hint, stages[cursor.index].q, q_share, q, k);
    }
  }

  // A block must outlive the last arrivals that the others of its cluster send it.
  DEVICE void drain() {
    for (int i = 0; i < params.stages; ++i, cursor.advance(params.stages))
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
  }

 private:
  DEVICE void load(const TensorMap& map, uint64_t hint, unsigned char (*tile)[kTileK], Share share, int row, int k) {
    auto* barrier = reinterpret_cast<uint64_t*>(&ring.full[cursor.index]);
    if (kTiled && share.receivers)
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier, share.receivers, hint, tile[share.first_row], k * kTileK,
                                             row + share.first_row);
    else
      cute::SM90_TMA_LOAD_2D::copy(&map, barrier, hint, tile, k * kTileK, row);
  }
};

DEVICE void prefetch_descriptor(const TensorMap& map) {
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
}

// Run by one thread while the previous kernel finishes: draws the weight into L2 at about the memory's
// pace. It stops when the loads begin, since TMA works in order and prefetches would hold them up.
DEVICE void prefetch_weight(const TensorMap& weight, const cutlass::arch::ClusterBarrier& loading, int row,
                            int k_begin, int k_end) {
  constexpr int kMostBlocks = 16, kCyclesApart = 300;
  for (int k = k_begin; k < min(k_end, k_begin + kMostBlocks) && !loading.test_wait(0); ++k) {
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&weight, k * kTileK, row);
    for (long long start = clock64(); k > k_begin && clock64() - start < kCyclesApart && !loading.test_wait(0);) {}
  }
}
