// The kernel for many rows: persistent and warp-specialised. P is the activation and Q the weight.
//
//   math warpgroups   multiply each tile, scale it and store it
//   the loading warp  keeps the ring of stages full, across tiles, multicasting within the cluster
//   the other warps   fetch the next tile's epilogue scales and bias, so that the math warps never wait for L2
#include "sm90/scheduler.cuh"
#include "sm90/store.cuh"

// If not 0, the loading warpgroup gives its registers to the math warpgroups, which then have this many.
constexpr int kMathRegisters = MATH_REGISTERS;
constexpr int kLoaderRegisters = kGroups == 2 ? 40 : 32;

constexpr int kFactorThreads = THREADS - 32 * (kMathWarps + 1);

// result = sum * rows[r] * scale[c] + bias[c]
struct Factors {
  float4 columns[kTileQ / 2];  // of two columns: both scales, then both biases
  float rows[kTileP];
  Tile tile;
  float out_scale;
  cutlass::arch::ClusterBarrier full, empty;
};

struct Shared {
  Factors factors;
  Ring<kMaxStages> ring;
  cutlass::arch::ClusterBarrier loading;
  ScaleRing scale_ring;
};
// Then come the block scales, each math warp's output boxes, and the stages.
using Boxes = Box[kBuffers][kBoxes];
static_assert(sizeof(Shared) + kScaleBytes + kMathWarps * sizeof(Boxes) <= STAGES_OFFSET, "kernel.py counts shared memory differently");

DEVICE void load_operands(const Params& params, Shared& shared, Stage* stages) {
  Scheduler scheduler{params};
  // Blocks in one row of the cluster share P, and those in one column share Q.
  Share p_share, q_share;
  if (params.cluster_q > 1) {
    p_share.first_row = scheduler.rank_q() * (kTileP / params.cluster_q);
    for (int i = 0; i < params.cluster_q; ++i) p_share.receivers |= 1 << (i * params.cluster_p + scheduler.rank_p());
  }
  if (params.cluster_p > 1) {
    q_share.first_row = scheduler.rank_p() * (kTileQ / params.cluster_p);
    q_share.receivers = ((1 << params.cluster_p) - 1) << (scheduler.rank_q() * params.cluster_p);
  }
  Tile tile = scheduler.tile();
  prefetch_descriptor(params.p_map), prefetch_descriptor(params.q_map);
  wait_for_previous_kernel();
  shared.loading.arrive();
  Loader loader{params, shared.ring, stages, p_share, q_share};
  for (; scheduler.has_tile(); scheduler.advance(), tile = scheduler.tile())
    loader.load_tile(tile.p, tile.q, 0, params.k_blocks, scheduler.index == cute::cluster_id_in_grid().x);
  let_next_kernel_start();
  if (p_share.receivers | q_share.receivers) loader.drain();
}

DEVICE void load_factors(const Params& params, Shared& shared) {
  Factors& factors = shared.factors;
  if (warp_index() == kMathWarps + 3 && cute::elect_one_sync()) {
    Scheduler scheduler{params};
    int row = scheduler.tile().q + scheduler.rank_p() * (kTileQ / params.cluster_p);
    if (params.out_by_tma) prefetch_descriptor(params.out_map);
    prefetch_weight(params, params.q_map, shared.loading, row, 0, params.k_blocks);
  }
  __syncwarp();
  wait_for_previous_kernel();
  constexpr int kRounds = (kTileQ + kFactorThreads - 1) / kFactorThreads;
  const int thread = threadIdx.x - 32 * (kMathWarps + 1);
  ScaleLoader<kFactorThreads> scale_loader{params, shared.scale_ring, thread};
  int phase = 0;
  for (Scheduler scheduler{params}; scheduler.has_tile(); scheduler.advance(), phase ^= 1) {
    Tile tile = scheduler.tile();
    if (kBlockScaled) scale_loader.load_tile(tile.p, tile.q, 0, params.k_blocks);
    wait(factors.empty, phase ^ 1);
    // Every load is issued before the first is used: a short tile is over in two trips to memory.
    if (!kBlockScaled) {
#pragma unroll 1
      for (int row = thread; row < kTileP; row += kFactorThreads)
        if (params.p_scale) copy_async(factors.rows + row, p_grid(params).at(tile.p + row));
        else factors.rows[row] = params.p_number;
    }
    float out_scale = out_scale_value(params), scales[kRounds];
    unsigned biases[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      int column = tile.q + kFactorThreads * i + thread;
      scales[i] = kBlockScaled ? 1.f : q_grid(params).value(column);
      biases[i] = bias_bits(params, column, params.q_size);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      int column = kFactorThreads * i + thread;
      if (column >= kTileQ) continue;
      float* pair = &factors.columns[column / 2].x + column % 2;
      pair[0] = scales[i], pair[2] = bits_to_float(biases[i], params.bias_format);
    }
    if (thread == 0) factors.tile = tile, factors.out_scale = out_scale;
    asm volatile("cp.async.wait_all;" ::: "memory");
    factors.full.arrive();
  }
}

DEVICE void compute_tiles(const Params& params, Shared& shared, Stage* stages, int warp) {
  Multiplier multiplier{{params, shared.ring, stages, warp, params.cluster_p * params.cluster_q}, shared.scale_ring};
  Boxes& buffers = reinterpret_cast<Boxes*>(stages)[warp - kMathWarps];
  Sums sums;
  int phase = 0, at = 5;
  auto retire = [&](int slab) __attribute__((always_inline)) {
    mark(params, at++);
    if (slab == 0) wait(shared.factors.full, phase), phase ^= 1;
    Tile tile = shared.factors.tile;
    mark(params, at++);
    int row = warp_row(warp, slab);
    float row_scales[2] = {1.f, 1.f}, out_scale = shared.factors.out_scale;
    if (!kBlockScaled) row_scales[0] = shared.factors.rows[row + lane_index() / 4], row_scales[1] = shared.factors.rows[row + lane_index() / 4 + 8];
    // The sums are only read: ptxas would wait for the wgmmas in flight before it let them be written.
    auto result = [&](int i) {
      float4 pair = shared.factors.columns[i / 4 * 4 + lane_index() % 4];
      float scale = kBlockScaled ? 1.f : i % 2 ? pair.y : pair.x, bias = i % 2 ? pair.w : pair.z;
      float value = fmaf(sums[slab][i] * row_scales[i / 2 % 2], scale, bias);
      return bytes_of(kOut) == 1 ? divide_for_fp8(value, out_scale) : value;
    };
    store_slab(params, result, buffers[slab % kBuffers], tile.p + row, tile.q);
    if (slab == kSlabs - 1 && lane_index() == 0) shared.factors.empty.arrive();  // the lanes met in store_slab
    mark(params, at++);
  };
  mark(params, 1);
  wait_for_previous_kernel();
  mark(params, 2);
#if TRACE
  wait(shared.ring.full[0], 0);
#endif
  mark(params, 3);
  Scheduler scheduler{params};
  do multiplier.multiply_tile(sums, params.k_blocks, retire), scheduler.advance();
  while (scheduler.has_tile());
  multiplier.retire_pending(retire);
  wait_for_buffers<0>();
  mark(params, 4);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) tiled(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  auto* stages = reinterpret_cast<Stage*>(memory + STAGES_OFFSET);
  mark(params, 0);
  int warp = warp_index(), cluster = params.cluster_p * params.cluster_q;

  if (warp == 0 && cute::elect_one_sync()) {
    shared.ring.init(1, kMathWarps * cluster);
    if (kBlockScaled) shared.scale_ring.init(kFactorThreads, kMathWarps);
    shared.loading.init(1);
    shared.factors.full.init(kFactorThreads);
    shared.factors.empty.init(kMathWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  // No block may multicast into another, or arrive on its barriers, before those exist.
  if (cluster > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();

  if (warp >= kMathWarps) {
    if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (warp > kMathWarps) load_factors(params, shared);
    else if (cute::elect_one_sync()) load_operands(params, shared, stages);
  } else {
    if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<kMathRegisters ? kMathRegisters : 24>();
    compute_tiles(params, shared, stages, warp);
  }
}
