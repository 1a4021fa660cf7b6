// Quantizes short rows, with scales along them, where both the source and the target are dense. A block takes some
// rows as one span of aligned chunks, so nothing is shifted and no thread idles at a row's end.
// A chunk lies under one scale or under two, since none covers less than a chunk.
#pragma once

#include "convert/scales.cuh"

template <class Output, int kChunks, int kThreads>
struct Spans {
  static constexpr int kWidth = Output::kWidth == kWhole ? 1 << 30 : Output::kWidth;

  struct Shared {
    unsigned of_scales[kChunks * kThreads + 1];  // their maxima, and then their reciprocals
  };

  // The first `count` elements of a chunk lie under `scale`, and any others under the next.
  struct Cover {
    int scale, count;

    DEVICE static Cover at(const Params& p, int element) {
      const unsigned row = quotient(element, p.columns_inverse), column = element - row * unsigned(p.columns);
      return {int(row * p.across + column / kWidth), int(min(unsigned(p.columns) - column, kWidth - column % kWidth))};
    }
  };

  DEVICE static void publish(const SourceChunk& chunk, Cover cover, Shared& shared) {
    constexpr int kInWord = 4 / SOURCE_BYTES;
    unsigned first = 0, second = 0;
    UNROLL for (int i = 0; i < SourceChunk::kWords; ++i) {
      const unsigned mask = cover.count >= (i + 1) * kInWord ? ~0u : cover.count > i * kInWord ? 0xFFFF : 0;
      first = larger_each(first, magnitudes(chunk.words[i]) & mask), second = larger_each(second, magnitudes(chunk.words[i]) & ~mask);
    }
    atomicMax(shared.of_scales + cover.scale, largest_in(first));
    if (cover.count < kChunk) atomicMax(shared.of_scales + cover.scale + 1, largest_in(second));
  }

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    const long long top = (long long)block * p.span_rows;
    const int rows = count_inside(top, p.rows, p.span_rows), size = rows * int(p.columns), scales = rows * p.across;
    const char* source = p.source + top * p.columns * SOURCE_BYTES;
    char* target = Output::result(p).data + top * p.columns;
    auto start = [&](int i) { return int(i * blockDim.x + threadIdx.x) * kChunk; };
    NO_UNROLL for (int i = threadIdx.x; i <= scales; i += blockDim.x) shared.of_scales[i] = 0;

    wait_for_inputs(p, source, target);
    SourceChunk chunks[kChunks] = {};
    if (size % kChunk == 0) {
      UNROLL for (int i = 0; i < kChunks; ++i)
        if (start(i) < size) chunks[i] = *reinterpret_cast<const SourceChunk*>(source + start(i) * SOURCE_BYTES);
    } else {  // only the last block
      UNROLL for (int i = 0; i < kChunks; ++i) chunks[i] = load_chunk(source + start(i) * SOURCE_BYTES, 1, size - start(i));
    }
    __syncthreads();
    Cover covers[kChunks];
    UNROLL for (int i = 0; i < kChunks; ++i) {
      covers[i] = Cover::at(p, start(i));
      if (start(i) < size) publish(chunks[i], covers[i], shared);
    }
    __syncthreads();
    NO_UNROLL for (int i = threadIdx.x; i < scales; i += blockDim.x) {
      const int row = quotient(i, p.across_inverse);
      const Scale<Output> scale(p, top + row, (i - row * p.across) * Output::kWidth);
      shared.of_scales[i] = __float_as_uint(scale.settle(to_float(shared.of_scales[i])));
    }
    __syncthreads();
    UNROLL for (int i = 0; i < kChunks; ++i) {
      if (start(i) >= size) break;
      const unsigned first = shared.of_scales[covers[i].scale], second = shared.of_scales[covers[i].scale + 1];
      auto inverse = [&](int element) { return __uint_as_float(element < covers[i].count ? first : second); };
      store_aligned(target + start(i), Output::Format::cast(chunks[i], inverse), size - start(i));
    }
  }
};
