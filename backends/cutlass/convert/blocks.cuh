// Quantizes with one scale for each block of rows and columns, which a block of threads holds in registers.
// Each thread has a chunk of `kChunks` neighbouring rows.
#pragma once

#include "convert/scales.cuh"

template <class Output, int kChunks>
struct Blocks {
  static constexpr int kLanes = Output::kWidth / kChunk;

  struct Shared {
    unsigned of_warps[32];
  };

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    const Source source = source_of(p);
    const Result result = Output::result(p);
    const unsigned down = quotient(block, p.across_inverse);
    const int before = threadIdx.x % kLanes * kChunk;
    const long long row = (long long)down * Output::kHeight + threadIdx.x / kLanes * kChunks;
    const long long start = (long long)(block - down * p.across) * Output::kWidth, column = start + before;
    const int rows = count_inside(row, p.rows, kChunks), size = count_inside(start, p.columns, Output::kWidth);
    auto count = [&](int i) { return i < rows ? size - before : 0; };
    const bool surrounded = source.surrounds(row, row + kChunks - 1, column == 0, column + 2 * kChunk > p.columns);
    const char* first = source.at(row, column);
    char* target = result.data + row * result.pitch + column;
    const Scale<Output> scale(p, row, column);

    wait_for_inputs(p, first, target, scale.target);
    SourceChunk chunks[kChunks];
    load_chunks(chunks, first, source.pitch * SOURCE_BYTES, source.step, surrounded, count);
    unsigned largest = 0;
    UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
    const float inverse = scale.settle(to_float(largest_of_group(largest_in(largest), threadIdx.x, blockDim.x, shared.of_warps)));
    UNROLL for (int i = 0; i < kChunks; ++i)
      store_aligned(target + i * result.pitch, Output::Format::cast(chunks[i], [&](int) { return inverse; }), count(i));
  }
};
