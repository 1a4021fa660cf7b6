// Copies FP8 data, tile by tile, into the corner of a row-major target, and fills the rest with zeros.
//
// The host defines TRANSPOSED, and FIRST_NON_FINITE: 0, or that code of an OCP source whose fnuz twin is wanted.
#include "convert/patches.cuh"

// The host reads this definition to pack it. Strides are in bytes.
struct Params {
  long long rows, columns, source_pitch, source_step;
  long long target_rows, target_columns, target_pitch;
  int across;  // the tiles in a row, as the source lies
  const char* source;
  char* target;
};

// Contiguous rows at any address: each chunk is cut from the three aligned words around it.
DEVICE void load_shifted(SourcePatch& patch, const char* source, long long pitch, Place place) {
  const unsigned long long kept = place.columns == kChunk ? ~0ull : (1ull << 8 * place.columns) - 1;
  unsigned words[kChunk][3] = {}, offsets[kChunk];
  UNROLL for (int i = 0; i < kChunk; ++i, source += pitch) {
    offsets[i] = reinterpret_cast<unsigned long long>(source) % 4;
    UNROLL for (int j = 0; j < 3; ++j)
      if (place.count(i) > 0) words[i][j] = reinterpret_cast<const unsigned*>(source - offsets[i])[j];
  }
  UNROLL for (int i = 0; i < kChunk; ++i)
    UNROLL for (int j = 0; j < 2; ++j) {
      const unsigned long long pair = (unsigned long long)words[i][j + 1] << 32 | words[i][j];
      patch[i].words[j] = unsigned(pair >> 8 * offsets[i]) & unsigned(kept >> 32 * j);
    }
}

// As `fp8dispatch.formats.to_fnuz_twin`, on four bytes. No sum carries into the next byte.
DEVICE unsigned to_fnuz_twin(unsigned word) {
  constexpr unsigned kEach = 0x01010101, kSigns = 0x80 * kEach;
  const unsigned sizes = word & ~kSigns;
  const unsigned non_zero = (sizes + 0x7F * kEach) & kSigns, non_finite = (sizes + (0x80 - FIRST_NON_FINITE) * kEach) & kSigns;
  return (sizes & ~(non_finite - (non_finite >> 7))) | (word & non_zero) | non_finite;
}

KERNEL(kThreads, RESIDENT_BLOCKS) repack(const Params p) {
  let_next_kernel_start();
  const Tile tile = Tile::at(blockIdx.x / p.across, blockIdx.x % p.across);
  const Place place(tile, p.rows, p.columns);
  // The words around a patch must not reach past either end of the matrix.
  const long long first = place.row * p.source_pitch + place.column, end = (p.rows - 1) * p.source_pitch + p.columns;
  const bool shifts = p.source_step == 1 && first >= 4 && first + (place.rows - 1) * p.source_pitch + 12 <= end;
  wait_for_previous_kernel();
  SourcePatch patch;
  if (!WHOLE_CHUNKS && shifts) load_shifted(patch, p.source + first, p.source_pitch, place);
  else load_patch(patch, p.source, p.source_pitch, WHOLE_CHUNKS ? 1 : p.source_step, place);
  if constexpr (FIRST_NON_FINITE != 0) {
    UNROLL for (Fp8Chunk& chunk : patch)
      UNROLL for (unsigned& word : chunk.words) word = to_fnuz_twin(word);
  }
  if constexpr (TRANSPOSED) transpose_tile(patch);
  store_patch(patch, p.target, p.target_pitch, Place(TRANSPOSED ? tile.transposed() : tile, p.target_rows, p.target_columns));
}
