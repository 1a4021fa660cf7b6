// Warps of the streaming kernel that quantize up to four rows of a 16-bit activation into the stages, while the weight is on
// its way. Every block does so for itself, and gets the bytes and scales that convert/ would.
#pragma once

#define SOURCE_BYTES 2
#define WHOLE_CHUNKS 1
#include "convert/rounding.cuh"
#include "sm90/scales.cuh"

// What lies under one scale, in the order of `Span` in fusion.py. A given scale is Q's grid.
enum Span { kGivenScale, kWholeTensor, kWholeRow, kBlockOfRow };

// The warps take the stages in turn, and eight lanes hold one row's block.
struct Quantizer {
  using Format = Fp8<Q_FORMAT>;
  static constexpr int kLanes = 8, kChunks = kTileK / kChunk / kLanes, kAhead = 4;

  const Params& params;
  Ring<kMaxStages>& ring;
  ScaleRing& scale_ring;
  Stage* stages;
  unsigned* maxima;   // one for each row, zero at first
  float* row_scales;  // for the epilogue, where there are no block scales
  int warp;
  int row = lane_index() / kLanes, lane = lane_index() % kLanes;

  // Blocks [k_begin, k_end), once for each of `tiles`.
  DEVICE void run(int k_begin, int k_end, int tiles) const {
    const int span = params.q_span;
    float scale = 1.f, inverse = 1.f;
    if (span == kWholeTensor || span == kWholeRow) find_maxima();
    if (span != kBlockOfRow) {
      scale = span == kGivenScale ? q_grid(params).value(0) : scale_of(maxima[span == kWholeRow && row < params.q_size ? row : 0]);
      inverse = 1.f / scale;
      if (!kBlockScaled && warp == 0 && lane == 0) row_scales[row] = scale;
    }

    // A barrier's phase tells only two rounds apart, so no warp may get a whole ring ahead.
    const unsigned warps = min(kQuantizers, params.stages), blocks = k_end - k_begin, turns = tiles * blocks;
    Cursor cursor{warp};
    NO_UNROLL for (unsigned first = warp < warps ? warp : turns; first < turns; first += kAhead * warps) {
      SourceChunk chunks[kAhead][kChunks];
      UNROLL for (unsigned i = 0, turn = first; i < kAhead; ++i, turn += warps) {
        const int column = (k_begin + turn % blocks) * kTileK + lane * kChunks * kChunk;
        UNROLL for (int j = 0; j < kChunks; ++j) chunks[i][j] = load(row, turn < turns ? column + j * kChunk : params.k_size);
      }
      UNROLL for (unsigned i = 0, turn = first; i < kAhead; ++i, turn += warps)
        if (turn < turns) fill(cursor, chunks[i], scale, inverse), cursor.skip(warps, params.stages);
    }
  }

 private:
  DEVICE float scale_of(unsigned largest) const { return Format::scale_for(to_float(largest), params.amax_limit); }

  // Zeros outside the activation.
  DEVICE SourceChunk load(int row, int column) const {
    const char* source = params.q_map.address + (row * params.q_pitch + column) * SOURCE_BYTES;
    return load_chunk(source, 1, row < params.q_size && column < params.k_size);
  }

  DEVICE void find_maxima() const {
    constexpr int kThreads = 32 * kQuantizers, kInFlight = 8;
    const int thread = 32 * warp + lane_index(), shift = __clz(params.q_size - 1) - __clz(kThreads - 1);
    const int row = thread >> shift, lanes = 1 << shift;  // that share a row
    unsigned largest = 0;
    NO_UNROLL for (int column = (thread & lanes - 1) * kChunk; column < params.k_size; column += kInFlight * lanes * kChunk) {
      SourceChunk chunks[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) chunks[i] = load(row, column + i * lanes * kChunk);
      UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
    }
    largest = largest_of_lanes(largest_in(largest), 32);
    if (lane_index() == 0) atomicMax(maxima + (params.q_span == kWholeRow ? row : 0), largest);
    keep_order();
    cutlass::arch::NamedBarrier::sync(kThreads, cutlass::arch::ReservedNamedBarriers::TransformBarrier);
    keep_order();
  }

  DEVICE void fill(Cursor cursor, const SourceChunk (&chunks)[kChunks], float scale, float inverse) const {
    if (kBlockScaled && params.q_span == kBlockOfRow) {
      unsigned largest = 0;
      UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
      largest = largest_of_lanes(largest_in(largest), kLanes);
      // Dividing a zero takes the slow path, and the whole warp would wait for it.
      scale = scale_of(row < params.q_size ? largest : 0x3C00), inverse = 1.f / scale;
    }
    alignas(16) Fp8Chunk bytes[kChunks];
    UNROLL for (int i = 0; i < kChunks; ++i) bytes[i] = Format::cast(chunks[i], [&](int) { return inverse; });
    wait(ring.empty[cursor.index], cursor.phase ^ 1);
    reinterpret_cast<uint4*>(stages[cursor.index].q[row])[lane ^ row] = *reinterpret_cast<uint4*>(bytes);
    if (kBlockScaled && lane == 0) scale_ring.q_of_stage(cursor.index)[place_of_column(row)] = scale;
    keep_order();
    cutlass::arch::fence_view_async_shared();  // wgmma reads through the asynchronous proxy
    ring.full[cursor.index].arrive();
  }
};
