// Quantizes with one scale for each column, in one read. A strip is a few whole columns, which a block or some peers
// hold in registers, as patches. `Params::lanes` of those lie side by side.
#pragma once

#include "convert/cluster.cuh"
#include "convert/patches.cuh"
#include "convert/scales.cuh"

template <class Output>
struct Strips {
  static constexpr int kWarps = kThreads / 32;
  struct alignas(16) Inverses {
    float of[kChunk];
  };
  struct Shared {
    SourceChunk of_warps[kWarps][32];
    Inverses inverses[32];
    Mailbox<kThreads> mailbox;
  };

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    using Format = typename Output::Format;
    const bool has_peers = kMostPeers > 1 && p.peers > 1;
    if (has_peers) shared.mailbox.open(p.peers, p.lanes * kChunk);
    const Result result = Output::result(p);
    const int lanes = p.lanes, shift = 31 - __clz(lanes), lane = threadIdx.x & (lanes - 1);
    const long long left = (long long)(block >> (31 - __clz(p.peers))) * lanes * kChunk;
    const int top = (block & (p.peers - 1)) * (kThreads >> shift) * kChunk;
    const Place place = Place::at(top + (threadIdx.x >> shift) * kChunk, left + lane * kChunk, p.rows, p.columns);
    const bool settles = threadIdx.x < lanes * kChunk;  // the scale of one column
    const Scale<Output> scale(p, top, left + threadIdx.x);

    wait_for_inputs(p, source_of(p).at(place.row, place.column), scale.target);
    SourcePatch patch;
    load_patch(patch, source_of(p), place);
    SourceChunk maxima = column_maxima(patch);
    UNROLL for (int mask = 16; mask > 0; mask /= 2)
      if (mask >= lanes) UNROLL for (unsigned& word : maxima.words) word = larger_each(word, from_lane_xor(word, mask));
    if (threadIdx.x % 32 < lanes) shared.of_warps[threadIdx.x / 32][lane] = maxima;
    __syncthreads();

    unsigned largest = 0;
    if (settles) {
      constexpr int kInWord = 4 / SOURCE_BYTES;
      UNROLL for (const auto& of_warp : shared.of_warps)
        largest = larger_each(largest, of_warp[threadIdx.x / kChunk].words[threadIdx.x % kChunk / kInWord]);
      if (kInWord == 2) largest = threadIdx.x % 2 ? largest >> 16 : largest & 0xFFFF;
    }
    if (has_peers) shared.mailbox.meet();
    if (has_peers && settles) largest = shared.mailbox.largest_of_threads(largest, p.peers);
    if (settles) shared.inverses[threadIdx.x / kChunk].of[threadIdx.x % kChunk] = scale.settle(to_float(largest));
    __syncthreads();

    if (place.rows == 0) return;
    const Inverses inverses = shared.inverses[lane];
    Fp8Patch bytes;
    UNROLL for (int i = 0; i < kChunk; ++i) bytes[i] = Format::cast(patch[i], [&](int column) { return inverses.of[column]; });
    if constexpr (Output::kTransposed) transpose_patch(bytes);
    store_patch(bytes, result.data, result.pitch, Output::kTransposed ? place.transposed() : place);
  }
};
