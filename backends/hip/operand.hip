// One operand's way to the matrix cores: global memory, a stage in registers, LDS, fragments.
#pragma once
#include "common.hip"

constexpr int CHUNKS = TILE_K / sizeof(Chunk);  // in a row of a tile
constexpr int SLICES = CHUNKS / 4;              // a wave reads four chunks of each row at once

// Stated, since the compiler falls back on slow flat instructions where it loses track of a pointer.
using LdsChunk = __attribute__((address_space(3))) Chunk;

// The eight lanes that LDS serves together cover its 32 banks, whether they hold one row or eight.
INLINE unsigned swizzled(unsigned row, unsigned chunk) { return row * CHUNKS + (chunk ^ row % 8); }

template <int ROWS, int WAVE_ROWS>
struct Operand {
  static constexpr int ROWS_PER_LOAD = THREADS / CHUNKS, LOADS = ROWS / ROWS_PER_LOAD;
  static constexpr int FRAGMENTS = WAVE_ROWS / FRAGMENT;

  __amdgpu_buffer_rsrc_t buffer;
  LdsChunk* lds;
  unsigned pitch, wave_row;
  Chunk stages[STAGES][LOADS];
  Chunk fragments[FRAGMENTS][SLICES];

  INLINE Operand(const Side& side, unsigned first_row, unsigned wave, unsigned k, Chunk* tile)
      : lds((LdsChunk*)tile), pitch(side.pitch), wave_row(wave * WAVE_ROWS) {
    // The buffer ends with the tile's last real row, and a load past its end gives zeros.
    constexpr int RAW_DWORDS = 0x20000;
    char* base = const_cast<char*>(side.data) + static_cast<long long>(first_row) * pitch;
    unsigned bytes = (smaller(side.rows - first_row, ROWS) - 1) * pitch + k;
    buffer = __builtin_amdgcn_make_buffer_rsrc(base, 0, bytes, RAW_DWORDS);
  }

  // Starts load `i` of the tile at `k`. What lies at or past `k_end` is read as zeros, so no loop has a tail.
  INLINE void prefetch(int stage, int i, unsigned k, unsigned k_end) {
    constexpr unsigned PAST_ANY_BUFFER = 1u << 31;
    unsigned column = k + threadIdx.x % CHUNKS * sizeof(Chunk);
    unsigned offset = threadIdx.x / CHUNKS * pitch + (column < k_end ? column : PAST_ANY_BUFFER);
    auto words = __builtin_amdgcn_raw_buffer_load_b128(buffer, offset + i * ROWS_PER_LOAD * pitch, 0, 0);
    stages[stage][i] = __builtin_bit_cast(Chunk, words);
  }

  INLINE void write_lds(int stage, int i) {
    lds[swizzled(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS) + i * ROWS_PER_LOAD * CHUNKS] = stages[stage][i];
  }

  // A lane takes 16 neighbouring values where two MFMAs would take 8 and 8. That only reorders the sum
  // within a slice, since both operands do it.
  INLINE void read_fragments() {
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
      const LdsChunk* first = lds + swizzled(wave_row + lane() % FRAGMENT, 4 * slice + lane() / FRAGMENT);
      UNROLL for (int i = 0; i < FRAGMENTS; ++i) fragments[i][slice] = first[i * FRAGMENT * CHUNKS];
    }
  }
};
