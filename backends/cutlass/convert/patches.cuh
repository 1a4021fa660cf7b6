// A block of 16 x 16 threads holds a tile of 128 x 128 elements, and each thread a patch of 8 x 8.
#pragma once

#include "convert/chunks.cuh"

constexpr int kTile = 128, kPatches = kTile / kChunk, kThreads = kPatches * kPatches;

DEVICE int patch_row() { return threadIdx.x / kPatches; }
DEVICE int patch_column() { return threadIdx.x % kPatches; }

// A tile, by its first row and column.
struct Tile {
  long long row, column;

  DEVICE static Tile at(unsigned down, unsigned across) { return {(long long)down * kTile, (long long)across * kTile}; }
  DEVICE Tile transposed() const { return {column, row}; }
};

// This thread's part of a tile of a matrix.
struct Place {
  long long row, column;
  int rows, columns;  // those inside the matrix

  DEVICE Place(Tile tile, long long matrix_rows, long long matrix_columns)
      : row(tile.row + patch_row() * kChunk),
        column(tile.column + patch_column() * kChunk),
        rows(count_inside(row, matrix_rows, kChunk)),
        columns(count_inside(column, matrix_columns, kChunk)) {}

  DEVICE int count(int i) const { return i < rows ? columns : 0; }
};

using SourcePatch = SourceChunk[kChunk];
using Fp8Patch = Fp8Chunk[kChunk];

DEVICE void load_patch(SourcePatch& patch, const char* source, long long pitch, long long step, Place place) {
  source += (place.row * pitch + place.column * step) * SOURCE_BYTES;
  UNROLL for (int i = 0; i < kChunk; ++i) patch[i] = load_chunk(source + i * pitch * SOURCE_BYTES, step, place.count(i));
}

DEVICE void store_patch(const Fp8Patch& patch, char* target, long long pitch, Place place) {
  target += place.row * pitch + place.column;
  bool whole = place.rows + place.columns == 2 * kChunk && (reinterpret_cast<unsigned long long>(target) | pitch) % kChunk == 0;
  if (whole) {
    UNROLL for (int i = 0; i < kChunk; ++i) *reinterpret_cast<Fp8Chunk*>(target + i * pitch) = patch[i];
  } else {
    UNROLL for (int i = 0; i < kChunk; ++i) store_chunk(target + i * pitch, patch[i], place.count(i));
  }
}

// Leaves each thread with its patch of the transposed tile. A block may call it once.
DEVICE void transpose_tile(Fp8Patch& patch) {
  __shared__ Fp8Chunk exchange[kTile][kPatches];
  const int slot = patch_row() ^ patch_column();  // the same for both partners, and free of bank conflicts
  UNROLL for (int word = 0; word < 2; ++word) {
    Fp8Chunk columns[4];
    UNROLL for (int half = 0; half < 2; ++half) {  // 4 x 4 bytes
      const Fp8Chunk* rows = patch + 4 * half;
      unsigned upper_left = pick_bytes<0, 4, 1, 5>(rows[0].words[word], rows[1].words[word]);
      unsigned upper_right = pick_bytes<2, 6, 3, 7>(rows[0].words[word], rows[1].words[word]);
      unsigned lower_left = pick_bytes<0, 4, 1, 5>(rows[2].words[word], rows[3].words[word]);
      unsigned lower_right = pick_bytes<2, 6, 3, 7>(rows[2].words[word], rows[3].words[word]);
      columns[0].words[half] = pick_bytes<0, 1, 4, 5>(upper_left, lower_left);
      columns[1].words[half] = pick_bytes<2, 3, 6, 7>(upper_left, lower_left);
      columns[2].words[half] = pick_bytes<0, 1, 4, 5>(upper_right, lower_right);
      columns[3].words[half] = pick_bytes<2, 3, 6, 7>(upper_right, lower_right);
    }
    UNROLL for (int i = 0; i < 4; ++i) exchange[patch_column() * kChunk + 4 * word + i][slot] = columns[i];
  }
  __syncthreads();
  UNROLL for (int i = 0; i < kChunk; ++i) patch[i] = exchange[patch_row() * kChunk + i][slot];
}
