// A thread holds a patch of 8 x 8 elements, and a block of 16 x 16 threads a tile of 128 x 128.
#pragma once

#include "convert/shifted.cuh"

constexpr int kTile = 128, kPatches = kTile / kChunk, kThreads = kPatches * kPatches;

DEVICE int patch_row() { return threadIdx.x / kPatches; }
DEVICE int patch_column() { return threadIdx.x % kPatches; }

// A patch's place in a matrix.
struct Place {
  long long row, column;
  int rows, columns;  // those inside the matrix

  DEVICE static Place at(long long row, long long column, long long matrix_rows, long long matrix_columns) {
    return {row, column, count_inside(row, matrix_rows, kChunk), count_inside(column, matrix_columns, kChunk)};
  }
  DEVICE Place transposed() const { return {column, row, columns, rows}; }
  DEVICE int count(int i) const { return i < rows ? columns : 0; }
};

// A tile, by its first row and column.
struct Tile {
  long long row, column;

  DEVICE static Tile at(unsigned down, unsigned across) { return {(long long)down * kTile, (long long)across * kTile}; }
  DEVICE Tile transposed() const { return {column, row}; }
  DEVICE Place place(long long matrix_rows, long long matrix_columns) const {
    return Place::at(row + patch_row() * kChunk, column + patch_column() * kChunk, matrix_rows, matrix_columns);
  }
};

using SourcePatch = SourceChunk[kChunk];
using Fp8Patch = Fp8Chunk[kChunk];

DEVICE void load_patch(SourcePatch& patch, const Source& source, Place place) {
  const bool surrounded = source.surrounds(place.row, place.row + kChunk - 1, place.column == 0, place.column + 2 * kChunk > source.columns);
  load_chunks(patch, source.at(place.row, place.column), source.pitch * SOURCE_BYTES, source.step, surrounded, [&](int i) { return place.count(i); });
}

// The target's rows start at multiples of a chunk.
DEVICE void store_patch(const Fp8Patch& patch, char* target, long long pitch, Place place) {
  target += place.row * pitch + place.column;
  if (place.columns == kChunk) {
    UNROLL for (int i = 0; i < kChunk; ++i)
      if (i < place.rows) *reinterpret_cast<Fp8Chunk*>(target + i * pitch) = patch[i];
  } else {
    NO_UNROLL for (int column = 0; column < place.columns; ++column)
      UNROLL for (int i = 0; i < kChunk; ++i)
        if (i < place.rows) target[i * pitch + column] = bytes_in(patch[i]) >> 8 * column;
  }
}

template <bool kAligned>
DEVICE void store_tile(const Fp8Patch& patch, char* target, long long pitch, Tile tile, long long rows, long long columns) {
  const Place place = tile.place(rows, columns);
  if constexpr (kAligned) {
    store_patch(patch, target, pitch, place);
  } else {
    const int size = count_inside(tile.column, columns, kTile);
    target += place.row * pitch + tile.column;
    UNROLL for (int i = 0; i < kChunk; ++i) store_run(target + i * pitch, patch[i], i < place.rows ? size : 0);
  }
}

DEVICE void transpose_patch(Fp8Patch& patch) {
  Fp8Patch columns;
  UNROLL for (int word = 0; word < 2; ++word)
    UNROLL for (int half = 0; half < 2; ++half) {  // 4 x 4 bytes
      const Fp8Chunk* rows = patch + 4 * half;
      unsigned upper_left = pick_bytes<0, 4, 1, 5>(rows[0].words[word], rows[1].words[word]);
      unsigned upper_right = pick_bytes<2, 6, 3, 7>(rows[0].words[word], rows[1].words[word]);
      unsigned lower_left = pick_bytes<0, 4, 1, 5>(rows[2].words[word], rows[3].words[word]);
      unsigned lower_right = pick_bytes<2, 6, 3, 7>(rows[2].words[word], rows[3].words[word]);
      columns[4 * word].words[half] = pick_bytes<0, 1, 4, 5>(upper_left, lower_left);
      columns[4 * word + 1].words[half] = pick_bytes<2, 3, 6, 7>(upper_left, lower_left);
      columns[4 * word + 2].words[half] = pick_bytes<0, 1, 4, 5>(upper_right, lower_right);
      columns[4 * word + 3].words[half] = pick_bytes<2, 3, 6, 7>(upper_right, lower_right);
    }
  UNROLL for (int i = 0; i < kChunk; ++i) patch[i] = columns[i];
}

// Leaves each thread with its patch of the transposed tile. `exchange` has a line for each row, and serves once.
DEVICE void transpose_tile(Fp8Patch& patch, Fp8Chunk (*exchange)[kPatches]) {
  const int slot = patch_row() ^ patch_column();  // the same for both partners, and free of bank conflicts
  transpose_patch(patch);
  UNROLL for (int i = 0; i < kChunk; ++i) exchange[patch_column() * kChunk + i][slot] = patch[i];
  __syncthreads();
  UNROLL for (int i = 0; i < kChunk; ++i) patch[i] = exchange[patch_row() * kChunk + i][slot];
}
