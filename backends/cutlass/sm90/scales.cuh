// Block scales on their way through shared memory. They are gathered from the caller's own layout,
// four blocks of K at a time: a row-major grid is then read in runs of 16 bytes, a column-major one of 32.
#pragma once

#include "sm90/pipeline.cuh"

constexpr int kBatch = 4;
constexpr int kBatchesHeld = SCALE_BATCHES;
constexpr int kScalesQ = kTileQ / (kBlockScaled ? kGranule : kTileQ);

struct alignas(32) BlockScales {
  float p[kTileP];
  float q[kScalesQ];
};

struct alignas(32) ScaleRing : Ring<kBatchesHeld> {
  // The batches follow this struct, where there are any.
  DEVICE BlockScales* batch(int index) { return reinterpret_cast<BlockScales*>(this + 1) + index * kBatch; }
};

constexpr int kScaleBytes = kBlockScaled * kBatchesHeld * kBatch * sizeof(BlockScales);

// Run by kThreads threads, a multiple of 32.
template <int kThreads>
struct ScaleLoader {
  const Params& params;
  ScaleRing& ring;
  int thread;
  Cursor cursor;

  DEVICE void load_tile(int p, int q, int k_begin, int k_end) {
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += kBatch, cursor.advance(kBatchesHeld)) {
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
      if (int block = thread % kBatch; k + block < k_end) {
        BlockScales& scales = ring.batch(cursor.index)[block];
        gather<kTileP, 1>(scales.p, p_grid(params).from_block(k + block), p);
        gather<kScalesQ, kGranule>(scales.q, q_grid(params).from_block(k + block), q);
      }
      // Each thread arrives when its copies have landed.
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&ring.full[cursor.index]));
    }
  }

 private:
  template <int kCount, int kStep>
  DEVICE void gather(float* target, Grid grid, int first_row) {
    constexpr int kAtOnce = kThreads / kBatch;
#pragma unroll 4
    for (int first = 0; first < kCount; first += kAtOnce) {
      int i = first + thread / kBatch;
      if (kCount % kAtOnce == 0 || i < kCount) copy_async(target + i, grid.at(first_row + i * kStep));
    }
  }
};
