// Copies FP8 data into the corner of a row-major target, and fills the rest with zeros.
//
// The host defines TRANSPOSED, ALIGNED_TARGET (as for `store_tile`), PIECES, and FIRST_NON_FINITE: 0, or that code of
// an OCP source whose fnuz twin is wanted.
#include "convert/patches.cuh"

// The host reads this definition to pack it. Strides are in bytes.
struct Params {
  long long rows, columns, source_pitch, source_step;
  long long target_rows, target_columns, target_pitch;
  unsigned long long across_inverse;
  int dense;
  int across;  // the tiles or pieces in a row, as the source lies
  const char* source;
  char* target;
};

// As `fp8dispatch.formats.to_fnuz_twin`, on four bytes. No sum carries into the next byte.
DEVICE unsigned recoded(unsigned word) {
  if constexpr (FIRST_NON_FINITE == 0) return word;
  constexpr unsigned kEach = 0x01010101, kSigns = 0x80 * kEach;
  const unsigned sizes = word & ~kSigns;
  const unsigned non_zero = (sizes + 0x7F * kEach) & kSigns, non_finite = (sizes + (0x80 - FIRST_NON_FINITE) * kEach) & kSigns;
  return (sizes & ~(non_finite - (non_finite >> 7))) | (word & non_zero) | non_finite;
}

#if PIECES

// Contiguous rows, into a target that is made of aligned pieces of two chunks. Each thread writes PIECES of them.
// The sizes, and the number of pieces, fit an int.
KERNEL(kThreads, RESIDENT_BLOCKS) repack_rows(const Params p) {
  let_next_kernel_start();
  constexpr int kPiece = 2 * kChunk;
  const Source source = source_of(p);
  unsigned rows[PIECES];
  int columns[PIECES], counts[PIECES];
  bool surrounded = true;
  UNROLL for (int i = 0; i < PIECES; ++i) {
    const unsigned piece = (blockIdx.x * PIECES + i) * kThreads + threadIdx.x;
    rows[i] = quotient(piece, p.across_inverse), columns[i] = (piece - rows[i] * p.across) * kPiece;
    counts[i] = rows[i] < unsigned(p.rows) ? int(p.columns) - columns[i] : 0;
    surrounded &= source.surrounds(rows[i], rows[i], columns[i] == 0, unsigned(counts[i] - 1) < 2 * kPiece - 1);
  }
  wait_for_previous_kernel();
  Chunk<2> pieces[PIECES];
  if (surrounded) {
    Window<4> windows[PIECES];
    UNROLL for (int i = 0; i < PIECES; ++i) windows[i].load(p.source + rows[i] * p.source_pitch + columns[i], counts[i] > 0);
    UNROLL for (int i = 0; i < PIECES; ++i) windows[i].cut(pieces[i].words, counts[i]);
  } else {
    UNROLL for (int i = 0; i < PIECES; ++i)
      UNROLL for (int half = 0; half < 2; ++half) {
        const Fp8Chunk chunk = load_chunk(p.source + rows[i] * p.source_pitch + columns[i] + half * kChunk, 1, counts[i] - half * kChunk);
        UNROLL for (int j = 0; j < 2; ++j) pieces[i].words[2 * half + j] = chunk.words[j];
      }
  }
  UNROLL for (int i = 0; i < PIECES; ++i) {
    UNROLL for (unsigned& word : pieces[i].words) word = recoded(word);
    char* target = p.target + rows[i] * p.target_pitch + columns[i];
    const int count = rows[i] < unsigned(p.target_rows) ? int(p.target_columns) - columns[i] : 0;
    if (count >= kPiece) *reinterpret_cast<Chunk<2>*>(target) = pieces[i];
    else UNROLL for (int half = 0; half < 2; ++half)
      store_aligned(target + half * kChunk, {pieces[i].words[2 * half], pieces[i].words[2 * half + 1]}, count - half * kChunk);
  }
}

#else

KERNEL(kThreads, RESIDENT_BLOCKS) repack_tiles(const Params p) {
  let_next_kernel_start();
  const unsigned down = quotient(blockIdx.x, p.across_inverse);
  const Tile tile = Tile::at(down, blockIdx.x - down * p.across);
  wait_for_previous_kernel();
  SourcePatch patch;
  load_patch(patch, source_of(p), tile.place(p.rows, p.columns));
  UNROLL for (Fp8Chunk& chunk : patch)
    UNROLL for (unsigned& word : chunk.words) word = recoded(word);
  if constexpr (TRANSPOSED) {
    __shared__ Fp8Chunk exchange[kTile][kPatches];
    transpose_tile(patch, exchange);
  }
  store_tile<ALIGNED_TARGET>(patch, p.target, p.target_pitch, TRANSPOSED ? tile.transposed() : tile, p.target_rows, p.target_columns);
}

#endif
