// Quantizes rows in one read. A segment is a row, or a piece of one, that lies under one scale; a group of
// threads holds it in registers. A group is a power of two of threads, or whole warps.
#pragma once

#include "convert/cluster.cuh"
#include "convert/scales.cuh"

// `kScanners` is 0, 1 or kMostPeers: so many blocks together find the maximum of the whole, contiguous source for
// themselves, which for a small one is quicker than a second launch.
// The rows of a target that is not aligned pass through a line of `kLine` bytes.
template <class Output, int kChunks, int kScanners, int kLine>
struct Segments {
  static constexpr int kFixedLanes = Output::kWidth / (kChunks * kChunk);  // or 0

  struct Shared {
    Fp8Chunk line[kLine / kChunk + 1];
    unsigned of_warps[32];
    Mailbox<16> mailbox;  // for blocks of up to 512 threads
  };

  DEVICE static unsigned scan_share(const Params& p, unsigned block) {
    constexpr int kInFlight = 16 / SOURCE_BYTES;
    const int size = p.rows * p.columns, stride = kScanners * blockDim.x * kChunk;
    unsigned largest = 0;
    for (int first = ((block & (kScanners - 1)) * blockDim.x + threadIdx.x) * kChunk; first < size; first += kInFlight * stride) {
      SourceChunk chunks[kInFlight];
      UNROLL for (int i = 0, at = first; i < kInFlight; ++i, at += stride)
        chunks[i] = load_chunk(p.source + at * SOURCE_BYTES, 1, size - at);
      UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
    }
    return largest;
  }

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    if constexpr (kScanners > 1) shared.mailbox.open(kScanners, blockDim.x / 32);
    const Source source = source_of(p);
    const unsigned lanes = kFixedLanes ? kFixedLanes : p.lanes, thread = block * blockDim.x + threadIdx.x;
    const unsigned segment = kFixedLanes ? thread / lanes : quotient(thread, p.lanes_inverse), lane = thread - segment * lanes;
    const unsigned row = quotient(segment, p.across_inverse);
    const int stride = lanes * kChunk;
    const long long column = (unsigned long long)(segment - row * p.across) * unsigned(kChunks * stride) + lane * kChunk;
    // The elements from this thread's first to the end of the row, or as many as can matter.
    const int left = row < p.rows ? int(min(p.columns - column, 1ll << 30)) : 0;
    auto count = [&](int i) { return left - i * stride; };
    bool near_the_end = false;
    UNROLL for (int i = 0; i < kChunks; ++i) near_the_end |= unsigned(count(i) - 1) < 2 * kChunk - 1;
    const bool surrounded = source.surrounds(row, row, column == 0, near_the_end);
    const char* first = source.at(row, column);
    const Result result = Output::result(p);
    char* target = result.data + row * result.pitch + column;
    const Scale<Output> scale(p, row, column);

    if constexpr (kScanners > 1) shared.mailbox.meet();
    wait_for_inputs(p, first, target, scale.target);
    SourceChunk chunks[kChunks];
    load_chunks(chunks, first, source.at(0, stride) - source.data, source.step, surrounded, count);
    if constexpr (!WHOLE_CHUNKS) {  // shifting takes long, and memory would idle meanwhile
      const long long spread = column + lane * (kChunks - 1) * kChunk;  // evenly over the segment
      if (row + p.rows_ahead < p.rows && spread < p.columns) prefetch_into_l2(source.at(row + p.rows_ahead, spread));
    }

    float given;
    if (p.has_preset) {
      given = scale.preset();
    } else {
      unsigned largest = 0;
      if constexpr (kScanners > 0) largest = scan_share(p, block);
      UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
      largest = largest_in(largest);
      given = to_float(kScanners > 1 ? shared.mailbox.largest_of_all(largest) : largest_of_group(largest, lane, lanes, shared.of_warps));
    }
    const float inverse = scale.settle(given);
    auto cast = [&](int i) { return Output::Format::cast(chunks[i], [&](int) { return inverse; }); };
    if constexpr (Output::kAligned) {
      UNROLL for (int i = 0; i < kChunks; ++i) store_aligned(target + i * stride, cast(i), count(i));
    } else {
      const int place = (threadIdx.x - lane) * kChunks + lane;  // in chunks
      UNROLL for (int i = 0; i < kChunks; ++i) shared.line[place + i * lanes] = cast(i);
      __syncthreads();
      // The block's threads in one row store their part of it together.
      const unsigned in_row = thread - row * p.across * lanes, member = min(in_row, threadIdx.x);
      const int members = member + min(p.across * lanes - in_row, blockDim.x - threadIdx.x);
      const int start = (threadIdx.x - member) * kChunks, before = (place - start) * kChunk;
      if (row < p.rows) store_line<kChunks>(target - before, shared.line + start, min(left + before, members * kChunks * kChunk), member, members);
    }
  }
};
