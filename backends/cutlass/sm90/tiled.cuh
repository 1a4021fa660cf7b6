// The kernel for many rows: persistent and warp-specialised. Without block scales, one binary serves
// both orders of the operands, so that either M or N can be cut in steps of its width.
//
//   math warpgroups    multiply each tile, scale it and store it
//   the loading warp   keeps the ring of stages full, across tiles, multicasting within the cluster
//   three more warps   fetch block scales, and each tile's epilogue factors
//
// Where there are too few tiles for the SMs, a cluster takes one tile and its blocks split K.
#include "sm90/exchange.cuh"
#include "sm90/factors.cuh"
#include "sm90/mainloop.cuh"

// If not 0, the last warpgroup gives its registers to the math warpgroups, which then have this many.
constexpr int kMathRegisters = MATH_REGISTERS;
constexpr int kOtherRegisters = kMathRegisters ? 65536 / THREADS / 8 * 8 * (kWarpgroups + 1) - kWarpgroups * kMathRegisters : 0;

struct Shared {
  Factors factors;
  GroupTable table;
  Tickets tickets;
  Ring<kMaxStages> ring;
  cutlass::arch::ClusterBarrier loading;
  cutlass::arch::ClusterTransactionBarrier received[kMaySplit ? kMathWarps : 1];
  ScaleRing scale_ring;
};
// Then come the block scales, each math warp's output boxes, and the stages.
static_assert(sizeof(Shared) + kScaleBytes + kMathWarps * sizeof(Boxes) <= STAGES_OFFSET, "see kernel.py");

// No more threads gather than have work.
DEVICE int gatherers(const Params& params) {
  return params.p_scales_by_tma ? min(kBatch * kScalesQ, kFetchers) : kFetchers;
}

DEVICE void load_operands(const Params& params, Shared& shared, Stage* stages) {
  Scheduler scheduler{params, shared.table, shared.tickets};
  // Blocks in one row of the cluster share P, and those in one column share Q.
  Source p = p_source(params), q = q_source(params);
  if (params.cluster_q > 1) {
    p.first_row = scheduler.rank_q() * params.p_box_rows;
    for (int i = 0; i < params.cluster_q; ++i) p.receivers |= 1 << (i * params.cluster_p + scheduler.rank_p());
  }
  if (params.cluster_p > 1) {
    q.first_row = scheduler.rank_p() * params.q_box_rows;
    q.receivers = ((1 << params.cluster_p) - 1) << (scheduler.rank_q() * params.cluster_p);
  }
  Tile tile = scheduler.tile();
  prefetch_descriptor(p.boxes.at(tile.p + p.first_row)), prefetch_descriptor(q.boxes.at(tile.q + q.first_row));
  wait_for_previous_kernel();
  shared.loading.arrive();
  Loader loader{shared.ring, stages, params.stages, p, q};
  for (; scheduler.has_tile(); scheduler.advance(), tile = scheduler.tile()) {
    if constexpr (kGroupAxis == kGroupsAlongM) {
      // A box that lies wholly past its group's end is not loaded, and L2 keeps a weight that has further readers.
      if (params.cluster_q > 1) loader.p_source.boxes.size = tile.p + (tile.row_end - tile.p > params.p_box_rows ? kTileP : params.p_box_rows);
      loader.q_source.cache_hint = shared.table.height(tile.group) > 1 ? params.p_cache_hint : params.q_cache_hint;
    }
    loader.load_tile(tile.p, tile.q, tile.k_begin, tile.k_end, is_swapped(params), tile.group);
    scheduler.draw_ticket();
  }
  let_next_kernel_start();  // any earlier, and its prefetches would compete with these loads
  if (p.receivers | q.receivers) loader.drain();
}

DEVICE void load_scales(const Params& params, Shared& shared, int warp) {
  const unsigned thread = threadIdx.x - 32 * (kMathWarps + 1);
  Scheduler scheduler{params, shared.table, shared.tickets};
  if (kGroupAxis == kNoGroups && warp == kMathWarps + 3 && cute::elect_one_sync()) {
    Tile tile = scheduler.tile();
    prefetch_descriptor(p_scale_map(params, tile.p));
    if (kOutByTma) prefetch_descriptor(&params.out_map);
    const int p = tile.p + scheduler.rank_q() * params.p_box_rows, q = tile.q + scheduler.rank_p() * params.q_box_rows;
    const TensorMap* weight = is_swapped(params) ? p_source(params).boxes.at(p) : q_source(params).boxes.at(q);
    prefetch_weight(weight, shared.loading, is_swapped(params) ? p : q, tile.k_begin, tile.k_end);
  }
  __syncwarp();
  wait_for_previous_kernel();
  ScaleLoader scale_loader{params, shared.scale_ring, thread, unsigned(gatherers(params))};
  for (int phase = 0; scheduler.has_tile(); scheduler.advance()) {
    Tile tile = scheduler.tile();
    if (kGroupAxis == kGroupsAlongK && tile.k_begin == tile.k_end) continue;
    if (kBlockScaled && thread < scale_loader.threads)
      scale_loader.load_tile(p_grid(params, tile.group), q_grid(params, tile.group), tile.p, tile.q, tile.k_begin, tile.k_end);
    __syncwarp();
    shared.factors.fetch(params, tile, thread, phase);
    phase ^= 1;
  }
}

template <class Multiplier>  // so that only a promoting one needs `pass_tile`
DEVICE void compute_tiles(const Params& params, Shared& shared, Stage* stages, int warp) {
  Multiplier multiplier{{params, shared.ring, stages, warp, params.cluster_p * params.cluster_q}, shared.scale_ring};
  Boxes* buffers = reinterpret_cast<Boxes*>(stages) - kMathWarps;
  Sums sums = {};
  int phase = 0;
  auto retire = [&](int slab) ALWAYS_INLINE {
    if (is_split(params) && !gather_slab(params, sums[slab], shared.received[warp], stages, warp)) return;
    shared.factors.store(params, sums[slab], buffers, warp, slab, phase);
  };
  wait_for_previous_kernel();
  for (Scheduler scheduler{params, shared.table, shared.tickets}; scheduler.has_tile();) {
    int blocks = end_block(params) - first_block(params);
    if constexpr (kGroupAxis == kGroupsAlongK) {
      Tile tile = scheduler.tile();
      blocks = tile.k_end - tile.k_begin;
      if (blocks == 0) {
        store_zeros(params, tile.group, tile.p + warp, kMathWarps, min(tile.p + kTileP, params.p_size), tile.q, min(tile.q + kTileQ, params.q_size));
        scheduler.advance();
        continue;
      }
    }
    if constexpr (kGroupAxis == kGroupsAlongM && kPartials > 0 && kWarpgroups > 1) {
      if (__any_sync(~0u, warp_row(warp / 4 * 4, 0) >= scheduler.rows)) {
        multiplier.pass_tile(blocks), shared.factors.pass(phase);
        scheduler.advance();
        continue;
      }
    }
    multiplier.multiply_tile(sums, blocks, retire);
    scheduler.advance();
    if (kGroupAxis == kGroupsAlongK || !scheduler.has_tile()) multiplier.retire_pending(retire);
  }
  if constexpr (kGroupAxis == kGroupsAlongM) {
    int first = shared.table.ends[params.groups] + blockIdx.x * kMathWarps + warp;
    store_zeros(params, 0, first, gridDim.x * kMathWarps, params.p_size, 0, params.q_size);
  }
  wait_for_buffers<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) tiled(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  auto* stages = reinterpret_cast<Stage*>(memory + STAGES_OFFSET);
  const int warp = warp_index(), cluster = params.cluster_p * params.cluster_q;

  if (warp == kMathWarps && cute::elect_one_sync()) prefetch_descriptor(&params.p_map), prefetch_descriptor(&params.q_map);
  if (warp == 0 && cute::elect_one_sync()) {
    shared.ring.init(1, kMathWarps * cluster);
    cutlass::arch::fence_barrier_init();
  }
  if (warp == 1 && cute::elect_one_sync()) {
    if (kBlockScaled) shared.scale_ring.init(gatherers(params), 32 * kMathWarps);
    shared.loading.init(1);
    shared.factors.init();
    if (kGroupAxis == kGroupsAlongM) shared.tickets.init();
    cutlass::arch::fence_barrier_init();
  }
  if (is_split(params) && warp == 2 && lane_index() < kMathWarps) shared.received[lane_index()].init(1), cutlass::arch::fence_barrier_init();
  if (kGroupAxis != kNoGroups && warp == 2) wait_for_previous_kernel(), shared.table.fill(params);
  __syncthreads();
  // No block may multicast into another, or arrive on its barriers, before those exist.
  if (cluster > 1 || is_split(params)) cute::cluster_arrive_relaxed(), cute::cluster_wait();

  if (warp >= kMathWarps) {
    if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    if (warp > kMathWarps) load_scales(params, shared, warp);
    else if (cute::elect_one_sync()) load_operands(params, shared, stages);
  } else {
    if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<kMathRegisters ? kMathRegisters : 24>();
    compute_tiles<Multiplier>(params, shared, stages, warp);
  }
}
