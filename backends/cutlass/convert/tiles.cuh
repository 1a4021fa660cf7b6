// Quantizes tile by tile, for any blocks, into one or two results, of which one may be transposed.
// Where a scale spans tiles, `find_maxima` runs first.
//
// The host defines RESULTS, and FORMAT, HEIGHT, WIDTH and TRANSPOSED with the prefixes FIRST_ and SECOND_.
#include "convert/tile_scales.cuh"

using FirstScales = TileScales<FIRST_HEIGHT, FIRST_WIDTH>;
using SecondScales = TileScales<SECOND_HEIGHT, SECOND_WIDTH>;
constexpr bool kFirstSpans = FirstScales::kSpansTiles, kSecondSpans = RESULTS == 2 && SecondScales::kSpansTiles;

// The two results' scales are joined by different warps.
DEVICE int second_thread() { return threadIdx.x ^ kThreads / 2; }

// Behind many tiles, the next kernel's waiting blocks would crowd onto the processors that are free first.
DEVICE void let_next_start_if_small(const Params& p) {
  if (p.down * p.across <= 128) let_next_kernel_start();
}

DEVICE void load_tile(SourcePatch& patch, const Params& p, Tile tile) {
  load_patch(patch, p.source, p.source_pitch, WHOLE_CHUNKS ? 1 : p.source_step, Place(tile, p.rows, p.columns));
}

// The blocks lie over the matrix as a grid, and move over it together, from the top to the bottom.
KERNEL(kThreads, RESIDENT_BLOCKS) find_maxima(const Params p) {
  let_next_start_if_small(p);
  __shared__ FirstScales first;
  __shared__ SecondScales second;
  const int top = blockIdx.x / p.finders_across, left = blockIdx.x % p.finders_across;
  wait_for_previous_kernel();
  for (int down = top; down < p.down; down += p.finders_down) {
    for (int across = left; across < p.across; across += p.finders_across) {
      const Tile tile = Tile::at(down, across);
      SourcePatch patch;
      load_tile(patch, p, tile);
      __syncthreads();  // the last tile's maxima have been read
      if constexpr (kFirstSpans) first.publish(patch);
      if constexpr (kSecondSpans) second.publish(patch);
      __syncthreads();
      auto record = [&](const auto& scales, unsigned* partials, int thread) {
        const bool new_rows = across == left, new_columns = down == top;
        if (scales.kByPatch) scales.record(p, partials, tile, blockIdx.x, new_rows && new_columns, thread);
        else if (scales.kByColumn) scales.record(p, partials, tile, top, new_columns, thread);
        else scales.record(p, partials, tile, left, new_rows, thread);
      };
      if constexpr (kFirstSpans) record(first, p.partials, threadIdx.x);
      if constexpr (kSecondSpans) record(second, p.partials + p.second_partials, second_thread());
    }
  }
}

template <bool kTransposed>
DEVICE void write_result(const Params& p, const Result& result, Fp8Patch& bytes, Tile tile) {
  if constexpr (kTransposed) transpose_tile(bytes);
  const Place place = kTransposed ? Place(tile.transposed(), p.columns, p.rows) : Place(tile, p.rows, p.columns);
  store_patch(bytes, result.data, result.pitch, place);
}

KERNEL(kThreads, RESIDENT_BLOCKS) quantize_tiles(const Params p) {
  let_next_start_if_small(p);
  __shared__ FirstScales first;
  __shared__ SecondScales second;
  // From the bottom up, since L2 holds what was read or written last.
  const unsigned index = p.down * p.across - 1 - blockIdx.x;
  const Tile tile = Tile::at(index / p.across, index % p.across);
  wait_for_previous_kernel();
  SourcePatch patch;
  load_tile(patch, p, tile);
  if (!p.has_preset) {
    if constexpr (kFirstSpans) first.publish_partials(p, p.partials, tile);
    if constexpr (kSecondSpans) second.publish_partials(p, p.partials + p.second_partials, tile);
    if constexpr (!kFirstSpans) first.publish(patch);
    if constexpr (RESULTS == 2 && !kSecondSpans) second.publish(patch);
    __syncthreads();
  }
  first.settle<Fp8<FIRST_FORMAT>>(p, Result::first(p), tile, threadIdx.x);
  if constexpr (RESULTS == 2) second.settle<Fp8<SECOND_FORMAT>>(p, Result::second(p), tile, second_thread());
  __syncthreads();

  // Both results row by row, so that only one row is held in fp32.
  Fp8Patch first_bytes, second_bytes;
  UNROLL for (int row = 0; row < kChunk; ++row) {
    first_bytes[row] = first.own_inverses().cast<Fp8<FIRST_FORMAT>>(patch, row);
    if constexpr (RESULTS == 2) second_bytes[row] = second.own_inverses().cast<Fp8<SECOND_FORMAT>>(patch, row);
  }
  write_result<FIRST_TRANSPOSED>(p, Result::first(p), first_bytes, tile);
  if constexpr (RESULTS == 2) write_result<SECOND_TRANSPOSED>(p, Result::second(p), second_bytes, tile);
}
