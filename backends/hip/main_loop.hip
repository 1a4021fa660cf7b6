// The sum over K for one tile.
#pragma once
#include "block_scales.hip"
#include "operand.hip"

#define MFMA_NAME(x, y) __builtin_amdgcn_mfma_f32_16x16x32_##x##_##y
#define MFMA(x, y) MFMA_NAME(x, y)

constexpr int DEPTH = TILE_K / 32;  // the MFMAs that a step adds to each fragment

// Kinds of instruction, as the compiler's scheduler numbers them.
constexpr int MATRIX = 0x8, GLOBAL_READ = 0x20, LDS_READ = 0x100, LDS_WRITE = 0x200;

struct Tiles {
  Chunk a[TILE_M * CHUNKS], b[TILE_N * CHUNKS];
};

// While one step of K is multiplied from fragments, the next goes into LDS and STAGES more are in flight.
struct MainLoop {
  static constexpr bool SCALED = SCALES_A != Scales::epilogue || SCALES_B != Scales::epilogue;

  Operand<TILE_M, WAVE_M> a;
  Operand<TILE_N, WAVE_N> b;
  BlockScales<SCALES_A, WAVE_M, 1> a_scales;
  BlockScales<SCALES_B, WAVE_N, 4> b_scales;
  Sums sums = {};

  static constexpr int A_LOADS = decltype(a)::LOADS, LOADS = A_LOADS + decltype(b)::LOADS;  // in a step

  INLINE MainLoop(const Params& p, Tile tile, Tiles& lds)
      : a(side_a(p), tile.row, wave_m(), p.k, lds.a),
        b(side_b(p), tile.column, wave_n(), p.k, lds.b),
        a_scales(side_a(p), tile.row + wave_m() * WAVE_M),
        b_scales(side_b(p), tile.column + wave_n() * WAVE_N) {}

  INLINE void run(unsigned k, unsigned k_end) {
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      prefetch_scales(stage, k + stage * TILE_K, k_end);
      UNROLL for (int load = 0; load < LOADS; ++load) prefetch(stage, load, k + stage * TILE_K, k_end);
    }
    UNROLL for (int load = 0; load < LOADS; ++load) refill_lds(0, load, k, k_end);
    read_fragments();
    do {
      UNROLL for (int stage = 0; stage < STAGES; ++stage, k += TILE_K) {
        __syncthreads();  // every wave has its fragments, so LDS may be overwritten
        SCALED ? scaled_step(stage, k, k_end) : plain_step(stage, k, k_end);
        __builtin_amdgcn_sched_barrier(0);
      }
    } while (k < k_end);
  }

  INLINE void plain_step(int stage, unsigned k, unsigned k_end) {
    UNROLL for (int load = 0; load < LOADS; ++load) refill_lds((stage + 1) % STAGES, load, k + TILE_K, k_end);
    UNROLL for (int depth = 0; depth < DEPTH; ++depth)
      UNROLL for (int i = 0; i < FRAGMENTS_M; ++i)
        UNROLL for (int j = 0; j < FRAGMENTS_N; ++j) sums[i][j] = multiply_add(i, j, depth, sums[i][j]);
    read_fragments();
    interleave();
  }

  // Each block of K is summed from zero, a column of fragments at a time, and scaled as it joins the sums.
  // The compiler cannot interleave around those dependencies, so the loads are dealt to the columns here.
  INLINE void scaled_step(int stage, unsigned k, unsigned k_end) {
    constexpr int PHASES = BLOCKS * FRAGMENTS_N, BLOCK_DEPTH = DEPTH / BLOCKS;
    a_scales.distribute(stage);
    b_scales.distribute(stage);
    prefetch_scales(stage, k + STAGES * TILE_K, k_end);
    UNROLL for (int phase = 0; phase < PHASES; ++phase) {
      UNROLL for (int load = phase * LOADS / PHASES; load < (phase + 1) * LOADS / PHASES; ++load)
        refill_lds((stage + 1) % STAGES, load, k + TILE_K, k_end);
      // Nothing may cross. A mask that lets scalar instructions do so has LLVM 19 move s_barrier too.
      __builtin_amdgcn_sched_barrier(0);
      int block = phase / FRAGMENTS_N, j = phase % FRAGMENTS_N;
      Quad parts[FRAGMENTS_M] = {};
      UNROLL for (int depth = block * BLOCK_DEPTH; depth < (block + 1) * BLOCK_DEPTH; ++depth)
        UNROLL for (int i = 0; i < FRAGMENTS_M; ++i) parts[i] = multiply_add(i, j, depth, parts[i]);
      UNROLL for (int i = 0; i < FRAGMENTS_M; ++i)
        sums[i][j] += parts[i] * (a_scales.of(block, i) * b_scales.of(block, j));
    }
    read_fragments();
  }

  INLINE void prefetch(int stage, int load, unsigned k, unsigned k_end) {
    load < A_LOADS ? a.prefetch(stage, load, k, k_end) : b.prefetch(stage, load - A_LOADS, k, k_end);
  }

  INLINE void prefetch_scales(int stage, unsigned k, unsigned k_end) {
    a_scales.prefetch(stage, k, k_end);
    b_scales.prefetch(stage, k, k_end);
    // Loads return in order. If these moved behind the tiles', the wait for them would drain a whole stage.
    if constexpr (SCALED) __builtin_amdgcn_sched_barrier(0);
  }

  // Moves one load of the step at `k` into LDS, and starts to fill its registers again.
  INLINE void refill_lds(int stage, int load, unsigned k, unsigned k_end) {
    load < A_LOADS ? a.write_lds(stage, load) : b.write_lds(stage, load - A_LOADS);
    prefetch(stage, load, k + STAGES * TILE_K, k_end);
  }

  INLINE void read_fragments() {
    __syncthreads();  // every wave has written its rows of the tiles
    a.read_fragments();
    b.read_fragments();
  }

  // `b` goes first, which transposes the fragment: a lane then holds four columns, not four rows.
  INLINE Quad multiply_add(int i, int j, int depth, Quad sum) const {
    int slice = depth / 2, half = depth % 2;
    return MFMA(B_FORMAT, A_FORMAT)(b.fragments[j][slice][half], a.fragments[i][slice][half], sum, 0, 0, 0);
  }

  // Asks the compiler to spread a step's memory instructions among its MFMAs, which then hide them.
  static INLINE void interleave() {
    constexpr int READS = (FRAGMENTS_M + FRAGMENTS_N) * SLICES;
    constexpr int GAP = (FRAGMENTS_M * FRAGMENTS_N * DEPTH - READS) / (2 * LOADS);
    if constexpr (GAP > 0) {  // a tile of few rows waits for memory in any order
      UNROLL for (int i = 0; i < LOADS; ++i) {
        __builtin_amdgcn_sched_group_barrier(LDS_WRITE, 1, 0);
        __builtin_amdgcn_sched_group_barrier(MATRIX, GAP, 0);
        __builtin_amdgcn_sched_group_barrier(GLOBAL_READ, 1, 0);
        __builtin_amdgcn_sched_group_barrier(MATRIX, GAP, 0);
      }
      UNROLL for (int i = 0; i < READS; ++i) {
        __builtin_amdgcn_sched_group_barrier(LDS_READ, 1, 0);
        __builtin_amdgcn_sched_group_barrier(MATRIX, 1, 0);
      }
    }
  }
};
