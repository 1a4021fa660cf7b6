// Rows that start at any address, moved by aligned words: narrow accesses would be several times slower.
#pragma once

#include "convert/chunks.cuh"
#include "division.cuh"

// The aligned pairs of words that cover `kWords` words at any address. They reach less than a pair before those,
// and a whole one after them.
template <int kWords>
struct Window {
  struct alignas(8) Pair {
    unsigned words[2];
  };
  Pair pairs[kWords / 2 + 1];
  unsigned offset;

  DEVICE void load(const char* source, bool wanted) {
    offset = reinterpret_cast<unsigned long long>(source) % sizeof(Pair);
    UNROLL for (int i = 0; i <= kWords / 2; ++i) {
      pairs[i] = {};
      if (wanted) pairs[i] = reinterpret_cast<const Pair*>(source - offset)[i];
    }
  }

  // Gives the first `bytes` bytes, and zeros after them.
  DEVICE void cut(unsigned (&result)[kWords], int bytes) const {
    auto word = [&](int i) {
      const unsigned near = pairs[i / 2].words[i % 2], far = pairs[(i + 1) / 2].words[(i + 1) % 2];
      return offset & 4 ? far : near;  // a choice of the index would put `pairs` in memory
    };
    UNROLL for (int i = 0; i < kWords; ++i) result[i] = shifted_right(word(i), word(i + 1), 8 * offset);
    if (bytes > 0 && bytes < 4 * kWords) {
      keep_branch();
      UNROLL for (int i = 0; i < kWords; ++i) result[i] &= bytes >= 4 * i + 4 ? ~0u : bytes > 4 * i ? (1u << 8 * (bytes % 4)) - 1 : 0;
    }
  }
};

// Where a matrix lies. Strides are in elements.
struct Source {
  const char* data;
  long long rows, columns, pitch, step;
  bool dense;  // its rows follow each other with no gap, and are at least as long as any window

  DEVICE const char* at(long long row, long long column) const {
    return data + (row * pitch + column * (WHOLE_CHUNKS ? 1 : step)) * SOURCE_BYTES;
  }

  // Whether the matrix owns all that some windows in these rows reach, given whether they pass a row's start or end.
  DEVICE bool surrounds(long long top, long long bottom, bool passes_start, bool passes_end) const {
    return (step == 1) & (!passes_start | (dense & (top > 0))) & (!passes_end | (dense & (bottom + 1 < rows)));
  }
};

// From either kernel's argument, by the fields that `source_fields` in job.py fills.
template <class Params>
DEVICE Source source_of(const Params& p) { return {p.source, p.rows, p.columns, p.source_pitch, p.source_step, bool(p.dense)}; }

// Chunks that are `stride` bytes apart, of `count(i)` elements each. Unless their windows are `surrounded`,
// those of an unaligned source are loaded element by element.
template <int kCount, class Count>
DEVICE void load_chunks(SourceChunk (&chunks)[kCount], const char* source, long long stride, long long step, bool surrounded, Count count) {
  if (!WHOLE_CHUNKS && surrounded) {
    Window<SourceChunk::kWords> windows[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) windows[i].load(source + i * stride, count(i) > 0);
    UNROLL for (int i = 0; i < kCount; ++i) windows[i].cut(chunks[i].words, count(i) * SOURCE_BYTES);
  } else {
    UNROLL for (int i = 0; i < kCount; ++i) chunks[i] = load_chunk(source + i * stride, step, count(i));
  }
}

// The first and the last eight of `size` bytes, which aligned words may not cover, for sixteen lanes.
DEVICE int edge_byte(int lane, int size) { return lane < kChunk ? lane : size - 2 * kChunk + lane; }

// Stores the first `size` bytes, if any, of the chunks of sixteen neighbours. The whole warp must call it.
// Each lane writes the aligned word in which its chunk starts, and a byte near either end of the run.
DEVICE void store_run(char* run, Fp8Chunk chunk, int size) {
  const int lane = threadIdx.x % 16;
  auto chunk_of = [&](int thread) { return Fp8Chunk{from_thread(chunk.words[0], thread), from_thread(chunk.words[1], thread)}; };
  const int offset = reinterpret_cast<unsigned long long>(run) % kChunk, start = lane * kChunk - offset;
  const int edge = edge_byte(lane, size);
  const unsigned long long word = bytes_in(chunk) << 8 * offset | bytes_in(chunk_of(threadIdx.x - 1)) >> 1 >> (63 - 8 * offset);
  const char byte = bytes_in(chunk_of(threadIdx.x - lane + (edge >> 3))) >> 8 * (edge & 7);
  if ((start >= 0) & (start + kChunk <= size)) *reinterpret_cast<unsigned long long*>(run + start) = word;
  if ((edge >= 0) & (edge < size)) run[edge] = byte;
}

// Some threads store `size` bytes from shared memory, at most `kChunks` chunks each. One more chunk is read.
template <int kChunks>
DEVICE void store_line(char* target, const Fp8Chunk* line, int size, int member, int members) {
  const int head = -reinterpret_cast<unsigned long long>(target) % kChunk;
  const unsigned* words = line->words + head / 4;
  UNROLL for (int i = 0, at = member; i < kChunks; ++i, at += members) {
    const unsigned* own = words + 2 * at;
    if (head + (at + 1) * kChunk <= size)
      reinterpret_cast<Fp8Chunk*>(target + head)[at] = {shifted_right(own[0], own[1], 8 * head), shifted_right(own[1], own[2], 8 * head)};
  }
  NO_UNROLL for (int lane = member; lane < 2 * kChunk; lane += members)
    if (const int edge = edge_byte(lane, size); (edge >= 0) & (edge < size)) target[edge] = reinterpret_cast<const char*>(line)[edge];
}
