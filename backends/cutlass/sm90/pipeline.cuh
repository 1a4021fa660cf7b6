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
  // By at most a whole ring.
  DEVICE void skip(int steps, int buffers) {
    if ((index += steps) >= buffers) index -= buffers, phase ^= 1;
  }
};

template <int kBuffers>
DEVICE bool is_full(const Ring<kBuffers>& ring, Cursor cursor) {
  bool full = ring.full[cursor.index].test_wait(cursor.phase);
  keep_order();
  return full;
}

// TMA takes several times longer over a row past the edge than over a real one, so the box that would
// cross the edge has a descriptor of its own, cut to fit. What stays in the buffer past the edge only
// reaches results that are not stored.
struct Boxed {
  const TensorMap* maps;  // a whole box's, and behind it the edge's
  int box_rows, size;

  // Null if the box at `row` lies outside.
  DEVICE const TensorMap* at(int row) const { return row < size ? maps + (row + box_rows > size) : nullptr; }
};

// One operand as a block loads it. The blocks of a cluster that share its tile each load one box of that,
// and multicast it.
struct Source {
  Boxed boxes;
  uint64_t cache_hint;
  int tile_rows, first_row = 0;
  unsigned short receivers = 0;  // 0: this block alone

  DEVICE int bytes_at(int row) const { return max(0, min(tile_rows, boxes.size - row)) * kTileK; }

  template <class... Group>  // the third coordinate, if there is one
  DEVICE void load(const TensorMap* map, uint64_t* barrier, unsigned char (*tile)[kTileK], int row, int k,
                   Group... group) const {
    if (kTiled && !map) return;
    if (kTiled && receivers)
      cute::SM90_TMA_LOAD_MULTICAST::copy(map, barrier, receivers, cache_hint, tile[first_row], k * kTileK,
                                          row + first_row, group...);
    else
      cute::SM90_TMA_LOAD::copy(map, barrier, cache_hint, tile, k * kTileK, row, group...);
  }
};

DEVICE Source p_source(const Params& x) {
  return {{&x.p_map, x.p_box_rows, x.p_size}, x.p_cache_hint, kTiled ? kTileP : x.p_box_rows};
}
DEVICE Source q_source(const Params& x) { return {{&x.q_map, x.q_box_rows, x.q_size}, x.q_cache_hint, kTileQ}; }

// Run by one thread.
struct Loader {
  Ring<kMaxStages>& ring;
  Stage* stages;
  int stage_count;
  Source p_source, q_source;
  Cursor cursor;

  // Blocks [k_begin, k_end) of the tile at (p, q).
  DEVICE void load_tile(int p, int q, int k_begin, int k_end, bool swapped, int q_group = 0) {
    const TensorMap *p_map = p_source.boxes.at(p + p_source.first_row), *q_map = q_source.boxes.at(q + q_source.first_row);
    const int bytes = p_source.bytes_at(p) + (kQuantizers ? 0 : q_source.bytes_at(q));
#pragma unroll 1
    for (int k = k_begin; k < k_end; ++k, cursor.advance(stage_count)) {
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
      ring.full[cursor.index].arrive_and_expect_tx(bytes);
      auto* full = reinterpret_cast<uint64_t*>(&ring.full[cursor.index]);
      // The weight goes first, as it has further to come.
      if (kGroupAxis == kGroupsAlongM) q_source.load(q_map, full, stages[cursor.index].q, q, k, q_group);
      else if (!swapped) q_source.load(q_map, full, stages[cursor.index].q, q, k);
      p_source.load(p_map, full, stages[cursor.index].p, p, k);
      if (swapped && !kQuantizers) q_source.load(q_map, full, stages[cursor.index].q, q, k);
    }
  }

  // A block must outlive the last arrivals that the others of its cluster send it.
  DEVICE void drain() {
    for (int i = 0; i < stage_count; ++i, cursor.advance(stage_count)) wait(ring.empty[cursor.index], cursor.phase ^ 1);
  }
};

DEVICE void prefetch_descriptor(const TensorMap* map) {
  if (map) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(map));
}

// Run by one thread while the previous kernel finishes: draws the weight into L2 at about the memory's
// pace. It stops when the loads begin, since TMA works in order and prefetches would hold them up.
DEVICE void prefetch_weight(const TensorMap* weight, const cutlass::arch::ClusterBarrier& loading, int row,
                            int k_begin, int k_end) {
  constexpr int kMostBlocks = 16, kCyclesApart = 300;
  for (int k = k_begin; weight && k < min(k_end, k_begin + kMostBlocks) && !loading.test_wait(0); ++k) {
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(weight, k * kTileK, row);
    for (long long start = clock64(); k > k_begin && clock64() - start < kCyclesApart && !loading.test_wait(0);) {}
  }
}
