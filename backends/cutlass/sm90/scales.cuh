// Block scales on their way through shared memory, taken from the caller's own layout.
//
// wgmma and TMA use nearly all of shared memory's cycles, so every other access delays them. Scales
// therefore come several blocks of K at a time: by one TMA copy where their layout allows, else gathered.
#pragma once

#include "sm90/pipeline.cuh"

constexpr int kBatch = BATCH;  // blocks
constexpr int kBatchesHeld = (kMaxStages + kBatch - 1) / kBatch + 1;
constexpr int kScalesQ = kTileQ / (kBlockScaled ? kGranule : kTileQ);

// Where a column's factor lies, so that one 16-byte read gives a thread its four of 16 columns.
DEVICE int place_of_column(unsigned column) {
  return kTileQ % 16 ? column : column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

struct alignas(32 * kBatch) ScaleBatch {
  float p[kTileP][kBatch];  // swizzled by the width of a row
  float q[kBatch][kScalesQ + 4 * (kGranule == 1)];  // or a column's blocks would all be in one bank

  // Of row `eights` + `row`, where the first is a multiple of 8.
  DEVICE float& of_p(int eights, unsigned row, unsigned block) {
    return ((p + eights)[row] + (block / 4 ^ row * kBatch / 32 % (kBatch / 4)) * 4)[block % 4];
  }
};

struct alignas(ScaleBatch) ScaleRing : Ring<kBatchesHeld> {
  // The batches follow this struct, where there are any.
  DEVICE ScaleBatch& batch(int index) { return reinterpret_cast<ScaleBatch*>(this + 1)[index]; }
  // Quantizers put Q's scales here, and the stage's own barriers guard them.
  DEVICE float* q_of_stage(unsigned stage) { return batch(stage / kBatch).q[stage % kBatch]; }
};

constexpr int kScaleBytes = kBlockScaled * kBatchesHeld * sizeof(ScaleBatch);

// Null where P's scales are gathered, and for a tile outside.
DEVICE const TensorMap* p_scale_map(const Params& x, int p) {
  return kTiled && x.p_scales_by_tma ? Boxed{&x.p_scale_map, x.p_box_rows * x.cluster_q, x.p_size}.at(p) : nullptr;
}

// Run by `threads` threads, a multiple of kBatch, for which the ring's full barriers wait.
struct ScaleLoader {
  const Params& params;
  ScaleRing& ring;
  unsigned thread, threads;
  Cursor cursor;

  DEVICE void load_tile(Grid p_scales, Grid q_scales, int p, int q, int k_begin, int k_end) {
    const TensorMap* map = thread == 0 ? p_scale_map(params, p) : nullptr;
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += kBatch, cursor.advance(kBatchesHeld)) {
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
      ScaleBatch& batch = ring.batch(cursor.index);
      auto* full = reinterpret_cast<uint64_t*>(&ring.full[cursor.index]);
      // Only here, with every address worked out, or the first scales would queue behind a whole ring of stages.
      wait_for_previous_kernel();
      if (map) {
        ring.full[cursor.index].expect_transaction(min(kTileP, params.p_size - p) * sizeof(batch.p[0]));
        cute::SM90_TMA_LOAD_2D::copy(map, full, params.p_cache_hint, batch.p, k, p);
      }
      if (const int block = thread % kBatch; k + block < k_end) {
        const Grid p_block = p_scales.from_block(k + block), q_block = q_scales.from_block(k + block);
        if (!params.p_scales_by_tma || !kTiled)
          for_rows<kTileP>([&](int i) { copy_async(&batch.of_p(0, i, block), p_block.at(p + i)); });
        if (!kQuantizers)
          for_rows<kScalesQ>([&](int i) { copy_async(batch.q[block] + (kGranule == 1 ? place_of_column(i) : i), q_block.at(q + i * kGranule)); });
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(full);  // when this thread's copies have landed
    }
  }

 private:
  // This thread's share. In the streaming kernel a lone warp must keep up with memory.
  template <int kRows, class Visit>
  DEVICE void for_rows(Visit visit) const {
    if constexpr (kTiled) {
#pragma unroll 1
      for (int row = thread / kBatch; row < kRows; row += threads / kBatch) visit(row);
    } else {
#pragma unroll
      for (int first = 0; first < kRows; first += 32 / kBatch) visit(first + thread / kBatch);
    }
  }
};
