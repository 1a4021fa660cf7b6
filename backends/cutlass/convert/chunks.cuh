// A chunk is eight neighbouring elements of a row: what a thread loads or stores at once.
//
// The host defines SOURCE_BYTES, and WHOLE_CHUNKS if the source is all aligned, complete chunks.
#pragma once

#include "convert/platform.cuh"

constexpr int kChunk = 8;

template <int kBytes>
struct alignas(kBytes == 1 ? 8 : 16) Chunk {
  static constexpr int kWords = 2 * kBytes;
  unsigned words[kWords];
};
using SourceChunk = Chunk<SOURCE_BYTES>;
using Fp8Chunk = Chunk<1>;

// How many of the `most` elements from `first` on lie before `size`.
DEVICE int count_inside(long long first, long long size, int most) {
  long long left = size - first;
  return left > most ? most : left < 0 ? 0 : int(left);
}

// The `count` elements at `source` that are `step` elements apart, and zeros after them. No load is
// behind a branch, so all of a thread's are in flight together.
DEVICE SourceChunk load_chunk(const char* source, long long step, int count) {
  SourceChunk chunk{};
  if constexpr (WHOLE_CHUNKS) {
    if (count > 0) chunk = *reinterpret_cast<const SourceChunk*>(source);
  } else {
    UNROLL for (int i = 0; i < kChunk; ++i, source += step * SOURCE_BYTES) {
      unsigned bits = i >= count          ? 0
                      : SOURCE_BYTES == 1 ? *reinterpret_cast<const unsigned char*>(source)
                      : SOURCE_BYTES == 2 ? *reinterpret_cast<const unsigned short*>(source)
                                          : *reinterpret_cast<const unsigned*>(source);
      chunk.words[i * SOURCE_BYTES / 4] |= bits << (i * SOURCE_BYTES % 4 * 8);
    }
  }
  return chunk;
}

DEVICE unsigned long long bytes_in(Fp8Chunk chunk) { return (unsigned long long)chunk.words[1] << 32 | chunk.words[0]; }

// The first `count` bytes, at a multiple of a chunk.
DEVICE void store_aligned(char* target, Fp8Chunk chunk, int count) {
  if (count >= kChunk) *reinterpret_cast<Fp8Chunk*>(target) = chunk;
  else NO_UNROLL for (int i = 0; i < count; ++i) target[i] = bytes_in(chunk) >> 8 * i;
}
