// Block scales on their way through shared memory, taken from the caller's own layout.
//
// wgmma and TMA use nearly all of shared memory's cycles, so every other access delays them. Scales
// therefore come four blocks of K at a time: by one TMA copy where their layout allows, else gathered.
#pragma once

#include "sm90/pipeline.cuh"

constexpr int kBatch = 4;
constexpr int kBatchesHeld = (kMaxStages + kBatch - 1) / kBatch + 1;
constexpr int kScalesQ = kTileQ / (kBlockScaled ? kGranule : kTileQ);

// Where a column's factor lies, so that one 16-byte read gives a thread its four of 16 columns.
DEVICE int place_of_column(unsigned column) {
  return kTileQ % 16 ? column : column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

struct alignas(128) ScaleBatch {
  float4 p[kTileP];  // one row's, for each block
  float q[kBatch][kScalesQ];
};

struct alignas(128) ScaleRing : Ring<kBatchesHeld> {
  // The batches follow this struct, where there are any.
  DEVICE ScaleBatch& batch(int index) { return reinterpret_cast<ScaleBatch*>(this + 1)[index]; }
};

constexpr int kScaleBytes = kBlockScaled * kBatchesHeld * sizeof(ScaleBatch);

// Null where P's scales are gathered, and for a tile outside.
DEVICE const TensorMap* p_scale_map(const Params& x, int p) {
  return kTiled && x.p_scales_by_tma ? Boxed{x.p_scale_map, x.p_scale_edge_map, x.p_box_rows * x.cluster_q, x.p_size}.at(p) : nullptr;
}

// Run by `threads` threads, a multiple of kBatch, for which the ring's full barriers wait.
struct ScaleLoader {
  const Params& params;
  ScaleRing& ring;
  unsigned thread, threads;
  Cursor cursor;

  DEVICE void load_tile(Grid p_scales, Grid q_scales, int p, int q, int k_begin, int k_end) {
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += kBatch, cursor.advance(kBatchesHeld)) {
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
      ScaleBatch& batch = ring.batch(cursor.index);
      auto* full = reinterpret_cast<uint64_t*>(&ring.full[cursor.index]);
      if (const TensorMap* map = p_scale_map(params, p); map && thread == 0) {
        ring.full[cursor.index].expect_transaction(min(kTileP, params.p_size - p) * sizeof(float4));
        cute::SM90_TMA_LOAD_2D::copy(map, full, params.p_cache_hint, batch.p, k, p);
      }
      if (const int block = thread % kBatch; k + block < k_end) {
        const Grid p_block = p_scales.from_block(k + block), q_block = q_scales.from_block(k + block);
#pragma unroll 1
        for (int i = params.p_scales_by_tma ? kTileP : thread / kBatch; i < kTileP; i += threads / kBatch)
          copy_async(&batch.p[i].x + block, p_block.at(p + i));
#pragma unroll 1
        for (int i = thread / kBatch; i < kScalesQ; i += threads / kBatch)
          copy_async(batch.q[block] + (kGranule == 1 ? place_of_column(i) : i), q_block.at(q + i * kGranule));
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(full);  // when this thread's copies have landed
    }
  }
};
