// The kernel for many rows: cp.async fills a ring of stages, and each warp feeds mma.sync by ldmatrix.
#include <cute/arch/util.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "sm89/epilogue.cuh"

using Chunk = cute::uint128_t;

constexpr int kStages = STAGES;
constexpr int kChunks = kTileK / kChunk;  // in a row of a stage
constexpr int kWarpN = 32, kWarpsAcross = kTileN / kWarpN, kWarpM = kTileM * kWarpsAcross / kWarps;
constexpr int kDown = kWarpM / 16, kAcross = kWarpN / 8;  // a warp's products

// One operand's rows in one stage.
template <int kRows>
struct Panel {
  Chunk chunks[kRows][kChunks];

  // Swizzled, so that the same chunk of eight rows, which ldmatrix reads at once, covers all the banks.
  DEVICE Chunk& at(int row, int chunk) { return chunks[row][chunk ^ row % 8]; }

  DEVICE void fetch(const Side& side, int first_row, int k, int k_size) {
    int chunk = threadIdx.x % kChunks, offset = k + chunk * kChunk;
    bool inside = offset < k_size;  // else the chunk is filled with zeros
#pragma unroll
    for (int pass = 0; pass < kRows * kChunks / kThreads; ++pass) {
      int row = pass * (kThreads / kChunks) + threadIdx.x / kChunks;
      const Chunk* source = reinterpret_cast<const Chunk*>(side.row_start(first_row + row) + (inside ? offset : 0));
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Chunk>::copy(*source, at(row, chunk), inside);
    }
  }
};

struct Stage {
  Panel<kTileM> a;
  Panel<kTileN> b;
};

// For each span of a stage, the scale of every row of `a` and then of `b`.
using StageScales = float[kSpans][kTileM + kTileN];

DEVICE void fetch_scales(const Params& x, Corner corner, int k, StageScales& scales) {
  static_assert(kTileM + kTileN <= kThreads);
  int row = threadIdx.x;
  if (row >= kTileM + kTileN) return;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    int at = min(k + span * kSpan, x.k - 1);
    const float* source = row < kTileM ? a_side(x).scale_at(corner.m + row, at) : b_side(x).scale_at(corner.n + row - kTileM, at);
    cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(*source, scales[span][row]);
  }
}

// A span's fragments of `b` stay in registers while the warp goes down `a`, so that only one row of
// products has short sums at a time.
DEVICE void multiply_span(Stage& stage, const StageScales& scales, int span, Corner warp, float (&sums)[kDown][kAcross][4]) {
  constexpr int kSteps = kSpan / 32;
  int lane = threadIdx.x % 32, first_chunk = span * kSpan / kChunk;
  unsigned b[kSteps][kAcross][2];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int j = 0; j < kAcross; j += 2) {
      Chunk& source = stage.b.at(warp.n + 8 * (j + lane / 16) + lane % 8, first_chunk + 2 * step + lane / 8 % 2);
      cute::SM75_U32x4_LDSM_N::copy(source, b[step][j][0], b[step][j][1], b[step][j + 1][0], b[step][j + 1][1]);
    }
  }
  auto scale = [&](int row) { return kBlockScaled ? scales[span][row] : 1.f; };
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    int top = warp.m + 16 * i;
    float short_sums[kAcross][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      unsigned a[4];
      Chunk& source = stage.a.at(top + lane % 16, first_chunk + 2 * step + lane / 16);
      cute::SM75_U32x4_LDSM_N::copy(source, a[0], a[1], a[2], a[3]);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) multiply_add(short_sums[j], a, b[step][j]);
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      int left = kTileM + warp.n + 8 * j;
      promote(sums[i][j], short_sums[j], {scale(top + sum_row(0)), scale(top + sum_row(2))},
              {scale(left + sum_column(0)), scale(left + sum_column(1))});
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) tiled(const __grid_constant__ Params x) {
  extern __shared__ __align__(128) char shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  StageScales* scales = reinterpret_cast<StageScales*>(stages + kStages);
  int warp_index = threadIdx.x / 32;
  Corner corner = tile_corner(x), warp = {warp_index / kWarpsAcross * kWarpM, warp_index % kWarpsAcross * kWarpN};

  // Past the end of K it commits an empty group, so that the count of groups in flight stays the same.
  auto fetch = [&](int k, int slot) {
    if (k < x.k) {
      stages[slot].a.fetch(a_side(x), corner.m, k, x.k);
      stages[slot].b.fetch(b_side(x), corner.n, k, x.k);
      if constexpr (kBlockScaled) fetch_scales(x, corner, k, scales[slot]);
    }
    cute::cp_async_fence();
  };
#pragma unroll
  for (int slot = 0; slot < kStages - 1; ++slot) fetch(slot * kTileK, slot);

  float sums[kDown][kAcross][4] = {};
#pragma unroll 1
  for (int k = 0, slot = 0, spent = kStages - 1; k < x.k; k += kTileK, spent = slot, slot = (slot + 1) % kStages) {
    cute::cp_async_wait<kStages - 2>();
    __syncthreads();  // every thread's copies into `slot` have landed, and every warp has left `spent`
    fetch(k + (kStages - 1) * kTileK, spent);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) multiply_span(stages[slot], scales[slot], span, warp, sums);
  }

  __syncthreads();  // the sums take the place of the stages
  SumTile* tile = reinterpret_cast<SumTile*>(shared);
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
#pragma unroll
      for (int half = 0; half < 4; half += 2) {
        float* pair = &(*tile)[warp.m + 16 * i + sum_row(half)][warp.n + 8 * j + sum_column(0)];
        *reinterpret_cast<float2*>(pair) = {sums[i][j][half], sums[i][j][half + 1]};
      }
    }
  }
  finish<1>(x, corner, tile);
}
