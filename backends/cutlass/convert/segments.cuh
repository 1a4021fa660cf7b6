// Quantizes rows in one read. A segment is a row, or a piece of one, that lies under one scale; a group of
// threads holds it in registers. A group is a power of two of threads, or the whole block.
#pragma once

#include "convert/cluster.cuh"
#include "convert/scales.cuh"

// Where a segment's maximum comes from. For a small tensor, either of the last two is quicker than a second launch.
enum Reach {
  kOwnGroup,
  kPeers,  // all the blocks, which are one cluster
  kScan,   // each block reads the whole, contiguous source
};

template <class Output, int kChunks, Reach kReach>
struct Segments {
  static constexpr int kFixedLanes = Output::kWidth / (kChunks * kChunk);  // or 0
  static constexpr int kRunLanes = kFixedLanes ? kFixedLanes : 32;         // for a target that is not aligned

  struct Shared {
    unsigned of_warps[32];
    Peers<1> peers;
  };

  DEVICE static unsigned scan_source(const Params& p) {
    constexpr int kInFlight = 16 / SOURCE_BYTES;
    const int size = p.rows * p.columns, stride = blockDim.x * kChunk;
    unsigned largest = 0;
    for (int first = threadIdx.x * kChunk; first < size; first += kInFlight * stride) {
      SourceChunk chunks[kInFlight];
      UNROLL for (int i = 0, at = first; i < kInFlight; ++i, at += stride)
        chunks[i] = load_chunk(p.source + at * SOURCE_BYTES, 1, size - at);
      UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
    }
    return largest;
  }

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    if constexpr (kReach == kPeers) shared.peers.open(p.peers, 1);
    const Source source = source_of(p);
    const unsigned lanes = kFixedLanes ? kFixedLanes : p.lanes, shift = 31 - __clz(lanes);
    const bool alone = !kFixedLanes && lanes == blockDim.x;
    const unsigned segment = alone ? block : (block * blockDim.x + threadIdx.x) >> shift;
    const unsigned lane = alone ? threadIdx.x : threadIdx.x & (lanes - 1);
    const unsigned row = across_of(p).quotient(segment);
    const int stride = lanes * kChunk;
    const long long column = (unsigned long long)(segment - row * p.across) * unsigned(kChunks * stride) + lane * kChunk;
    // The elements from this thread's first to the end of the row, or as many as can matter.
    const int left = row < p.rows ? int(min(p.columns - column, 1ll << 30)) : -stride;
    auto count = [&](int i) { return left - i * stride; };
    bool near_the_end = false;
    UNROLL for (int i = 0; i < kChunks; ++i) near_the_end |= unsigned(count(i) - 1) < 2 * kChunk - 1;
    const bool surrounded = source.surrounds(row, row, column == 0, near_the_end);
    const char* first = source.at(row, column);
    const Result result = Output::result(p);
    char* target = result.data + row * result.pitch + column;
    const Scale<Output> scale(p, row, column);

#if PIN
    if ((size_t(first) | size_t(target) | size_t(scale.target) | scale.owned | unsigned(left) | p.has_preset | p.power_of_two | __float_as_uint(p.amax_limit)) != 0)
#endif
    wait_for_inputs(p);
    SourceChunk chunks[kChunks];
    load_chunks(chunks, first, source.at(0, stride) - source.data, source.step, surrounded, count);

    float given;
    if (p.has_preset) {
      given = scale.preset();
    } else {
      unsigned largest = kReach == kScan ? scan_source(p) : 0;
      UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
      largest = largest_of_group(largest_in(largest), lane, lanes, shared.of_warps);
      given = to_float(kReach == kPeers ? shared.peers.largest(largest, p.peers, 1, 0) : largest);
    }
    const float inverse = scale.settle(given);
    auto cast = [&](int i) { return Output::Format::cast(chunks[i], [&](int) { return inverse; }); };
    UNROLL for (int i = 0; i < kChunks; ++i) {
      if constexpr (Output::kAligned) {
        store_aligned(target + i * stride, cast(i), count(i));
      } else {
        const int before = lane % kRunLanes * kChunk, size = min(count(i) + before, kRunLanes * kChunk);
        if (kRunLanes < 32 || size > 0) store_run<kRunLanes>(target + i * stride - before, cast(i), size);
      }
    }
  }
};
