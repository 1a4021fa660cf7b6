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

  DEVICE void init_full(int writers) {
#pragma unroll
    for (auto& barrier : full) barrier.init(writers);
  }
  DEVICE void init_empty(int readers) {
#pragma unroll
    for (auto& barrier : empty) barrier.init(readers);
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

// How a loop loads a part: never, for this block alone, by multicast, or as it finds at each turn.
enum Way { kNothing, kAlone, kShared, kEither };

// What a block loads of one operand for one tile.
struct Part {
  const TensorMap* map;  // or null, for nothing
  uint64_t cache_hint;
  int row, row_in_stage;  // in a stage, Q's rows follow P's
  unsigned short receivers;  // 0: this block alone

  template <Way kWay, class... Group>  // the third coordinate, if there is one
  DEVICE void load(uint64_t* barrier, Stage& stage, int k, Group... group) const {
    void* target = reinterpret_cast<unsigned char*>(&stage) + row_in_stage * kTileK;
    if (kWay == kNothing || (kWay == kEither && !map)) return;
    if (kWay == kShared || (kWay == kEither && receivers))
      cute::SM90_TMA_LOAD_MULTICAST::copy(map, barrier, receivers, cache_hint, target, k * kTileK, row, group...);
    else cute::SM90_TMA_LOAD::copy(map, barrier, cache_hint, target, k * kTileK, row, group...);
  }
};

// One operand as a block loads it. The blocks of a cluster that share its tile each load one box of that,
// and multicast it.
struct Source {
  Boxed boxes;
  uint64_t cache_hint;
  int tile_rows, row_in_stage, first_row = 0;
  unsigned short receivers = 0;

  DEVICE int bytes_at(int row) const { return max(0, min(tile_rows, boxes.size - row)) * kTileK; }
  DEVICE Part at(int row) const { return {boxes.at(row + first_row), cache_hint, row + first_row, row_in_stage + first_row, receivers}; }
};

DEVICE Source p_source(const Params& x) {
  return {{&x.p_map, x.p_box_rows, x.p_size}, x.p_cache_hint, kTiled ? kTileP : x.p_box_rows, 0};
}
DEVICE Source q_source(const Params& x) { return {{&x.q_map, x.q_box_rows, x.q_size}, x.q_cache_hint, kTileQ, kTileP}; }

DEVICE void prefetch_descriptor(const TensorMap* map) {
  if (map) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(map));
}

// What each stage of one tile takes.
struct Parts {
  Part weight, activation;
  int bytes;

  DEVICE Parts(const Source& p_source, const Source& q_source, int p, int q, bool swapped)
      : weight(swapped ? p_source.at(p) : q_source.at(q)),
        activation(swapped ? q_source.at(q) : p_source.at(p)),
        bytes(p_source.bytes_at(p) + (kQuantizers ? 0 : q_source.bytes_at(q))) {}

  DEVICE void prefetch_descriptors() const {
    prefetch_descriptor(weight.map);
    if (!kQuantizers) prefetch_descriptor(activation.map);
  }
};

// Run by one thread, in which every instruction waits for the one before. A loop that chose
// how to load at each turn would be slower than a small tile's stage.
struct Loader {
  Ring<kMaxStages>& ring;
  Stage* stages;
  int stage_count;
  Cursor cursor;

  DEVICE void load_tile(const Parts& parts, int k_begin, int k_end, int group = 0) {
    const bool both = parts.weight.map && parts.activation.map;
    const bool shares_weight = parts.weight.receivers, shares_activation = parts.activation.receivers;
    if (!kTiled) load<kAlone, kQuantizers ? kNothing : kAlone>(parts, k_begin, k_end, group);
    else if (!both || (shares_weight && shares_activation)) load<kEither, kEither>(parts, k_begin, k_end, group);
    else if (shares_weight) load<kShared, kAlone>(parts, k_begin, k_end, group);
    else if (shares_activation) load<kAlone, kShared>(parts, k_begin, k_end, group);
    else load<kAlone, kAlone>(parts, k_begin, k_end, group);
  }

  // A block must outlive the last arrivals that the others of its cluster send it.
  DEVICE void drain() {
    for (int i = 0; i < stage_count; ++i, cursor.advance(stage_count)) wait(ring.empty[cursor.index], cursor.phase ^ 1);
  }

 private:
  template <Way kWeight, Way kActivation>
  DEVICE void load(const Parts& parts, int k_begin, int k_end, int group) {
#pragma unroll 1
    for (int k = k_begin; k < k_end; ++k, cursor.advance(stage_count)) {
      wait(ring.empty[cursor.index], cursor.phase ^ 1);
      ring.full[cursor.index].arrive_and_expect_tx(parts.bytes);
      auto* full = reinterpret_cast<uint64_t*>(&ring.full[cursor.index]);
      // The weight goes first, as it has further to come.
      if (kGroupAxis == kGroupsAlongM) parts.weight.load<kWeight>(full, stages[cursor.index], k, group);
      else parts.weight.load<kWeight>(full, stages[cursor.index], k);
      parts.activation.load<kActivation>(full, stages[cursor.index], k);
    }
  }
};

// Run by one thread while the previous kernel finishes: draws the weight into L2 at about the memory's
// pace. It stops when the loads begin, since TMA works in order and prefetches would hold them up.
DEVICE void prefetch_weight(const Part& weight, const cutlass::arch::ClusterBarrier& loading, int k_begin, int k_end) {
  constexpr int kMostBlocks = 16, kCyclesApart = 300;
  for (int k = k_begin; weight.map && k < min(k_end, k_begin + kMostBlocks) && !loading.test_wait(0); ++k) {
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(weight.map, k * kTileK, weight.row);
    for (long long start = clock64(); k > k_begin && clock64() - start < kCyclesApart && !loading.test_wait(0);) {}
  }
}
