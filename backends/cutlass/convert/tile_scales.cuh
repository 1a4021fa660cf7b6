// The scales of one result within a tile.
//
// Threads publish the maxima of their patches in shared memory, as [band of the tile][line]. A line is a column
// where each column has its own scales, a row where each row has, and otherwise the eight rows of a patch. Bands
// cut across the lines, a patch wide. After a barrier, one thread for each line of each block joins its bands.
#pragma once

#include "convert/patches.cuh"
#include "convert/scales.cuh"

template <int kHeight, int kWidth>
struct TileScales {
  static constexpr bool kByColumn = kWidth == 1, kByPatch = kHeight != 1 && !kByColumn;
  static constexpr bool kSpansTiles = kHeight == kWhole || kWidth == kWhole;
  static constexpr int inside_tile(int side) { return side == kWhole ? kTile : side; }
  static constexpr int kOwnLines = kByPatch ? 1 : kChunk, kLines = kPatches * kOwnLines;
  static constexpr int kBlockLines = kByPatch ? inside_tile(kHeight) / kChunk : 1;
  static constexpr int kBlockBands = inside_tile(kByColumn ? kHeight : kWidth) / kChunk;
  static constexpr int kCells = kLines * (kPatches / kBlockBands);

  template <class T>
  struct alignas(kByPatch ? 4 : 16) Lines {
    T of[kOwnLines];
  };
  using Magnitudes = Lines<unsigned>;

  alignas(16) unsigned maxima[kPatches][kLines + (kByPatch ? 1 : 4)];  // padded against bank conflicts
  alignas(16) float inverses[kCells];

  DEVICE static int own_band() { return kByColumn ? patch_row() : patch_column(); }
  DEVICE static int own_line() { return (kByColumn ? patch_column() : patch_row()) * kOwnLines; }

  DEVICE void publish(const SourcePatch& patch) {
    Magnitudes own;
    if constexpr (kByColumn) {
      const SourceChunk columns = column_maxima(patch);
      UNROLL for (int i = 0; i < kChunk; ++i) own.of[i] = element(columns, i);
    } else {
      own = {};
      UNROLL for (int i = 0; i < kChunk; ++i) own.of[i % kOwnLines] = larger_each(own.of[i % kOwnLines], patch[i]);
      UNROLL for (unsigned& line : own.of) line = largest_in(line);
    }
    *reinterpret_cast<Magnitudes*>(&maxima[own_band()][own_line()]) = own;
  }

  // A scale that spans tiles has a partial maximum from each block of `Maxima` that met it. They lie
  // as [tile along the lines][slot][line], or as [slot] for the whole matrix.
  DEVICE static int slots(const Params& p) {
    return kByPatch ? p.finders_across * p.finders_down : kByColumn ? p.finders_down : p.finders_across;
  }
  DEVICE static long long first_partial(const Params& p, Tile tile) {
    return kByPatch ? 0 : (kByColumn ? tile.column : tile.row) * slots(p);
  }
  DEVICE static bool folded(const Params& p) { return kSpansTiles && !kByPatch && slots(p) > p.most_slots; }

  // Publishes those in place of the patches' own. After `Fold` the first slot stands for all.
  DEVICE void publish_partials(const Params& p, const unsigned* partials, Tile tile, bool only_first) {
    const Magnitudes* found = reinterpret_cast<const Magnitudes*>(partials + first_partial(p, tile));
    const int count = (only_first ? 1 : slots(p)) * (kByPatch ? 1 : kPatches);
    Magnitudes own{};
    NO_UNROLL for (int at = threadIdx.x; at < count; at += 2 * kThreads) {
      const Magnitudes one = found[at], other = at + kThreads < count ? found[at + kThreads] : Magnitudes{};
      UNROLL for (int i = 0; i < kOwnLines; ++i) own.of[i] = larger(own.of[i], larger(one.of[i], other.of[i]));
    }
    *reinterpret_cast<Magnitudes*>(&maxima[patch_row()][patch_column() * kOwnLines]) = own;
  }

  DEVICE unsigned join(int cell) const {
    unsigned largest = 0;
    UNROLL for (int i = 0; i < kBlockBands; ++i) largest = larger(largest, maxima[cell / kLines * kBlockBands + i][cell % kLines]);
    return largest_of_lanes(largest, kBlockLines);
  }

  // Adds a tile's published maxima to this block's partial ones. One thread makes every access to a
  // partial, so the first is a store and nothing needs zeroing.
  DEVICE void record(const Params& p, unsigned* partials, Tile tile, int slot, bool first, int thread) const {
    if (thread >= (kByPatch ? 32 : kLines)) return;
    const unsigned largest = join(thread % kCells);
    if (kByPatch && thread > 0) return;
    unsigned* partial = partials + first_partial(p, tile) + slot * (kByPatch ? 1 : kLines) + thread;
    if (first) *partial = largest;
    else atomicMax(partial, largest);  // which, unlike a load, is not waited for
  }

  // With a scale for each line, `settle` stores single words, which are slow if they miss L2.
  template <class Output>
  DEVICE static void prefetch(const Params& p, Tile tile, int thread) {
    if (kSpansTiles || kByPatch || thread >= kLines) return;
    const Scale<Output> scale(p, tile.row + (kByColumn ? 0 : thread), tile.column + (kByColumn ? thread : 0));
    if (scale.inside) prefetch_into_l2(scale.target);
  }

  // Forms the tile's scales from the maxima in `published`, or from the preset.
  template <class Output>
  DEVICE void settle(const Params& p, Tile tile, int thread, const TileScales& published) {
    NO_UNROLL for (int cell = thread; cell < (kCells < 32 ? 32 : kCells); cell += kThreads) {  // whole warps
      const unsigned largest = p.has_preset ? 0 : published.join(cell % kCells);
      if (cell >= kCells) break;
      const int along = cell % kLines * (kTile / kLines), across = cell / kLines * kBlockBands * kChunk;
      const Scale<Output> scale(p, tile.row + (kByColumn ? across : along), tile.column + (kByColumn ? along : across));
      inverses[cell] = scale.settle(p.has_preset ? scale.preset() : to_float(largest));
    }
  }

  // The reciprocals of the scales over this thread's patch.
  struct Inverses {
    Lines<float> lines;

    template <class Format>
    DEVICE Fp8Chunk cast(const SourcePatch& patch, int row) const {
      return Format::cast(patch[row], [&](int column) { return lines.of[kByColumn ? column : row % kOwnLines]; });
    }
  };
  DEVICE Inverses own_inverses() const {
    return *reinterpret_cast<const Inverses*>(&inverses[own_band() / kBlockBands * kLines + own_line()]);
  }
};
