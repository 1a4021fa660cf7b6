// What both SM90 kernels are configured by: the macros that kernel.py defines, and the launch's argument.
//
// A block computes a tile of kTileP x kTileQ. P is the operand that wgmma takes 64 rows at a time, and Q
// the one whose width it takes in steps of 8. P is the activation, unless the operands are swapped: always
// in `stream`, and in `tiled` where the launch says so.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>

#include "formats.cuh"
#include "division.cuh"
#include "grid.cuh"
#include "overlap.cuh"

using Mma = cute::SM90::GMMA::MMA_ATOM<>;

constexpr bool kTiled = TILED;
enum GroupAxis { kNoGroups, kGroupsAlongM, kGroupsAlongK };
constexpr GroupAxis kGroupAxis = GroupAxis(GROUP_AXIS);

constexpr int kWarpgroups = WARPGROUPS;  // that multiply
constexpr int kSlabs = SLABS;    // slabs of 64 rows that each of them owns
// The warpgroups take whole tiles in turn, so that one stores while the other multiplies. Else they share each tile.
constexpr bool kInTurn = IN_TURN;
constexpr int kTeams = kInTurn ? kWarpgroups : 1, kTeamWarps = 4 * kWarpgroups / kTeams;
constexpr int kTileP = 16 * kSlabs * kTeamWarps;
constexpr int kTileQ = TILE_Q;
constexpr int kTileK = 128;  // one stage, one scale block, and the interval of promotion
constexpr int kMaxStages = MAX_STAGES;
constexpr int kMathWarps = 4 * kWarpgroups;
constexpr int kQuantizers = QUANTIZERS;  // warps that make Q from a 16-bit source; if 0, TMA loads it

// Sets of registers for short sums. 0 is fast accumulation; with 2, promotion overlaps the next wgmmas.
constexpr int kPartials = PARTIALS;
// If not 0, scales have blocks along K, and one of Q's serves this many of the tile's columns.
constexpr int kGranule = GRANULE;
constexpr bool kBlockScaled = kGranule != 0;
constexpr Format kOut = Format(OUT_FORMAT);
// fp32 where `out` may be accumulated into, so that the sum is rounded only once; else kOut.
constexpr Format kStaged = Format(STAGED_FORMAT);
constexpr bool kMaySwap = MAY_SWAP, kMaySplit = MAY_SPLIT;

struct alignas(64) TensorMap {
  const char* address;
  unsigned char rest[120];
};

struct Params {
  long long out_p_stride, out_q_stride;
  unsigned long long p_cache_hint, q_cache_hint;
  // From one group to the next: the scales' in bytes, the others' in elements.
  long long p_scale_group_stride, q_scale_group_stride, bias_group_stride, out_group_stride;
  // tiled: for `quotient`, of the clusters in a band, and of the heights of a band and of the last one.
  unsigned long long per_band_inverse, band_inverse, last_band_inverse;
  long long q_pitch;  // quantizers: of the source at q_map's address, in elements
  int k_size, q_span;
  float amax_limit;
  int groups;
  int p_size, q_size, k_blocks;
  // Row r of P has its scale for block k at (r >> p_shift) * p_stride + k * p_k_stride bytes from p_scale.
  int p_shift, p_stride, p_k_stride, q_shift, q_stride, q_k_stride;
  int p_scales_by_tma;
  int bias_format, accumulate;
  int stages, p_box_rows, q_box_rows;
  // tiled: the cluster's shape in blocks, the problem's in clusters, and how many of those a band has along M.
  int cluster_p, cluster_q, clusters_p, clusters_q, band, swapped;
  int lingers;  // as in `Schedule`
  int p_receivers, q_receivers;  // a bit for each block that shares the first block's tile; 0 if no other does
  int rows, taller;  // stream: a tile has `rows` rows, or one more if it is among the first `taller`
  int splits, split_blocks;  // if there are several, the blocks of a cluster each take this much of one tile's K

  const float* p_scale;  // or null, for the number below
  const float* q_scale;
  const float* out_scale;
  const void* bias;  // or null
  float p_number, q_number, out_number;
  void* out;
  const int* offsets;
  int* counter;  // zero at first; or null, if the clusters take their tiles in a fixed order
  TensorMap p_map, p_edge_map, q_map, q_edge_map, out_map, p_scale_map, p_scale_edge_map;
};

using Grid = ScaleGrid<int>;

DEVICE Grid p_grid(const Params& x, int group = 0) {
  return {reinterpret_cast<const char*>(x.p_scale) + group * x.p_scale_group_stride, x.p_number, x.p_size, x.p_shift, x.p_stride, x.p_k_stride};
}
DEVICE Grid q_grid(const Params& x, int group = 0) {
  return {reinterpret_cast<const char*>(x.q_scale) + group * x.q_scale_group_stride, x.q_number, x.q_size, x.q_shift, x.q_stride, x.q_k_stride};
}

DEVICE bool is_swapped(const Params& x) { return kMaySwap && x.swapped; }
DEVICE bool is_split(const Params& x) { return kMaySplit && x.splits > 1; }
// This block's part of K.
DEVICE int first_block(const Params& x) { return !kTiled || is_split(x) ? cute::block_rank_in_cluster() * x.split_blocks : 0; }
DEVICE int end_block(const Params& x) { return kMaySplit ? min(first_block(x) + x.split_blocks, x.k_blocks) : x.k_blocks; }

DEVICE unsigned bias_bits(const Params& x, int index, int size, int group = 0) {
  return x.bias ? load_bits(x.bias, group * x.bias_group_stride + min(index, size - 1), x.bias_format) : 0;
}
DEVICE float out_scale_value(const Params& x) { return bytes_of(kOut) > 1 ? 1.f : x.out_scale ? *x.out_scale : x.out_number; }

// The same place in the shared memory of a block of the cluster.
DEVICE unsigned in_block(const void* place, int rank) { return cute::set_block_rank(cute::cast_smem_ptr_to_uint(place), rank); }

DEVICE int lane_index() { return threadIdx.x % 32; }
// By a shuffle, which tells the compiler that the whole warp agrees.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

DEVICE void copy_async(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global)
               : "memory");
}

// CUTLASS's barriers and fences do not tell the compiler that they order memory.
DEVICE void keep_order() { asm volatile("" ::: "memory"); }

// Once, by every warp, when the block's barriers exist. Each role meets the others at a place of its own, so
// that it can work out its first steps beforehand. Whoever reaches into another block must `cluster_wait` too.
DEVICE void meet(bool in_cluster) {
  __syncwarp();
  asm volatile("barrier.sync 0;" ::: "memory");
  if (in_cluster) cute::cluster_arrive_relaxed();
}

DEVICE void wait(const cutlass::arch::ClusterBarrier& barrier, int phase) {
  barrier.wait(phase);
  keep_order();
}
