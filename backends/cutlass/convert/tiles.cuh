// Quantizes tile by tile, for any blocks, into one or two results, of which one may be transposed.
// Where a scale spans tiles, `Maxima` runs in a launch before.
#pragma once

#include "convert/tile_scales.cuh"

// With one result, `Second` is `First`.
template <class First, class Second>
struct TileTask {
  using FirstScales = TileScales<First::kHeight, First::kWidth>;
  using SecondScales = TileScales<Second::kHeight, Second::kWidth>;
  static constexpr bool kTwoResults = First::kIndex != Second::kIndex;
  // Two results with the same format and blocks have the same bytes.
  static constexpr bool kTwoCasts = First::kFormat != Second::kFormat || First::kHeight != Second::kHeight || First::kWidth != Second::kWidth;
  static constexpr bool kFirstSpans = FirstScales::kSpansTiles, kSecondSpans = kTwoCasts && SecondScales::kSpansTiles;

  // The two results' scales are joined by different warps.
  DEVICE static int second_thread() { return threadIdx.x ^ kThreads / 2; }

  DEVICE static void load_tile(SourcePatch& patch, const Params& p, Tile tile) {
    load_patch(patch, source_of(p), tile.place(p.rows, p.columns));
  }
};

// The blocks lie over the matrix as a grid, and move over it together, from the top to the bottom.
template <class First, class Second>
struct Maxima {
  using Task = TileTask<First, Second>;
  struct Shared {
    typename Task::FirstScales first;
    typename Task::SecondScales second;
  };

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    const int top = block / p.finders_across, left = block % p.finders_across;
    wait_for_inputs(p);
    if (top >= p.finders_down) return;
    for (int down = top; down < p.down; down += p.finders_down) {
      for (int across = left; across < p.across; across += p.finders_across) {
        const Tile tile = Tile::at(down, across);
        SourcePatch patch;
        Task::load_tile(patch, p, tile);
        __syncthreads();  // the last tile's maxima have been read
        if constexpr (Task::kFirstSpans) shared.first.publish(patch);
        if constexpr (Task::kSecondSpans) shared.second.publish(patch);
        __syncthreads();
        auto record = [&](const auto& scales, unsigned* partials, int thread) {
          const bool new_rows = across == left, new_columns = down == top;
          if (scales.kByPatch) scales.record(p, partials, tile, block, new_rows && new_columns, thread);
          else if (scales.kByColumn) scales.record(p, partials, tile, top, new_columns, thread);
          else scales.record(p, partials, tile, left, new_rows, thread);
        };
        if constexpr (Task::kFirstSpans) record(shared.first, p.partials, threadIdx.x);
        if constexpr (Task::kSecondSpans) record(shared.second, p.partials + p.second_partials, Task::second_thread());
      }
    }
  }
};

// In a narrow matrix so many blocks of `Maxima` meet each line that a tile would read more slots than data.
// A block of this joins the slots of one tile's lines in the first.
template <class First, class Second>
struct Fold {
  using Shared = typename Maxima<First, Second>::Shared;

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    const Tile tile = Tile::at(block, block);
    auto fold = [&](auto& scales, unsigned* partials) {
      if (!scales.folded(p)) return;
      scales.publish_partials(p, partials, tile, false);
      __syncthreads();
      scales.record(p, partials, tile, 0, true, threadIdx.x);
    };
    wait_for_inputs(p);
    fold(shared.first, p.partials);
    if constexpr (TileTask<First, Second>::kSecondSpans) fold(shared.second, p.partials + p.second_partials);
  }
};

template <class First, class Second>
struct Tiles {
  using Task = TileTask<First, Second>;
  struct Shared : Maxima<First, Second>::Shared {
    Fp8Chunk exchange[First::kTransposed || Second::kTransposed ? kTile : 1][kPatches];
  };

  template <class Output>
  DEVICE static void write(const Params& p, Fp8Patch& bytes, Tile tile, Shared& shared) {
    const Result result = Output::result(p);
    if constexpr (Output::kTransposed) {
      transpose_tile(bytes, shared.exchange);
      store_tile<Output::kAligned>(bytes, result.data, result.pitch, tile.transposed(), p.columns, p.rows);
    } else {
      store_tile<Output::kAligned>(bytes, result.data, result.pitch, tile, p.rows, p.columns);
    }
  }

  DEVICE static void run(const Params& p, unsigned block, Shared& shared) {
    using FirstFormat = typename First::Format;
    using SecondFormat = typename Second::Format;
    auto& first = shared.first;
    auto& second = shared.second;
    // From the bottom up, since L2 holds what was read or written last.
    const int index = p.down * p.across - 1 - block;
    if (index < 0) return;
    const unsigned down = quotient(index, p.across_inverse);
    const Tile tile = Tile::at(down, index - down * p.across);
    if (p.source_is_ready) forget_cached_loads();
    else wait_for_inputs(p);
    SourcePatch patch;
    Task::load_tile(patch, p, tile);
    if (p.source_is_ready) wait_for_inputs(p);
    if constexpr (WHOLE_CHUNKS && Task::kTwoCasts) {
      first.template prefetch<First>(p, tile, threadIdx.x);
      second.template prefetch<Second>(p, tile, Task::second_thread());
    }
    if (!p.has_preset) {
      if constexpr (Task::kFirstSpans) first.publish_partials(p, p.partials, tile, first.folded(p));
      if constexpr (Task::kSecondSpans) second.publish_partials(p, p.partials + p.second_partials, tile, second.folded(p));
      if constexpr (!Task::kFirstSpans) first.publish(patch);
      if constexpr (Task::kTwoCasts && !Task::kSecondSpans) second.publish(patch);
      __syncthreads();
    }
    first.template settle<First>(p, tile, threadIdx.x, first);
    if constexpr (Task::kTwoCasts) second.template settle<Second>(p, tile, Task::second_thread(), second);
    else if constexpr (Task::kTwoResults) second.template settle<Second>(p, tile, Task::second_thread(), first);
    __syncthreads();

    // Both results row by row, so that only one row is held in fp32.
    Fp8Patch first_bytes, second_bytes;
    UNROLL for (int row = 0; row < kChunk; ++row) {
      first_bytes[row] = first.own_inverses().template cast<FirstFormat>(patch, row);
      second_bytes[row] = Task::kTwoCasts ? second.own_inverses().template cast<SecondFormat>(patch, row) : first_bytes[row];
    }
    write<First>(p, first_bytes, tile, shared);
    if constexpr (Task::kTwoResults) write<Second>(p, second_bytes, tile, shared);
  }
};
