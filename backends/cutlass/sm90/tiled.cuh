// The kernel for many rows: persistent and warp-specialised. Without block scales, one binary serves
// both orders of the operands, so that either M or N can be cut in steps of its width.
//
//   math warpgroups    multiply each tile, scale it and store it: together, or a tile each in turn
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
  Factors factors[kTeams];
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

DEVICE bool in_cluster(const Params& params) { return params.p_receivers | params.q_receivers || is_split(params); }

// Blocks in one row of the cluster share P, and those in one column share Q.
DEVICE Parts parts_of(const Params& params, const Scheduler& scheduler, const Tile& tile) {
  Source p = p_source(params), q = q_source(params);
  p.first_row = scheduler.rank_q() * params.p_box_rows, p.receivers = params.p_receivers << scheduler.rank_p();
  q.first_row = scheduler.rank_p() * params.q_box_rows, q.receivers = params.q_receivers << scheduler.rank_q() * params.cluster_p;
  if constexpr (kGroupAxis == kGroupsAlongM) {
    // A box that lies wholly past its group's end is not loaded, and L2 keeps a weight that has further readers.
    if (params.cluster_q > 1) p.boxes.size = tile.p + (tile.row_end - tile.p > params.p_box_rows ? kTileP : params.p_box_rows);
    if (scheduler.table.height(tile.group) > 1) q.cache_hint = params.p_cache_hint;
  }
  return {p, q, tile.p, tile.q, is_swapped(params)};
}

DEVICE void load_operands(const Params& params, Shared& shared, Stage* stages) {
  if (kGroupAxis != kNoGroups) meet(in_cluster(params));  // the first tile depends on the table
  Scheduler scheduler{params, shared.table, shared.tickets};
  Tile tile = scheduler.tile();
  Parts parts = parts_of(params, scheduler, tile);
  if (cute::elect_one_sync()) parts.prefetch_descriptors();
  if (kGroupAxis == kNoGroups) meet(in_cluster(params));
  if (in_cluster(params)) cute::cluster_wait();
  if (!cute::elect_one_sync()) return;
  wait_for_previous_kernel();
  shared.loading.arrive();
  Loader loader{shared.ring, stages, params.stages};
  for (bool more = kGroupAxis == kNoGroups || scheduler.has_tile(); more;) {
    loader.load_tile(parts, tile.k_begin, tile.k_end, tile.group);
    scheduler.draw_ticket();
    scheduler.advance();
    if ((more = scheduler.has_tile())) tile = scheduler.tile(), parts = parts_of(params, scheduler, tile);
  }
  if (!params.lingers) let_next_kernel_start();  // any earlier, and its prefetches would compete with these loads
  if (params.p_receivers | params.q_receivers) loader.drain();
}

DEVICE void load_scales(const Params& params, Shared& shared, int warp) {
  const unsigned thread = threadIdx.x - 32 * (kMathWarps + 1);
  Scheduler scheduler{params, shared.table, shared.tickets};
  if constexpr (kGroupAxis == kNoGroups) {
    const Tile tile = scheduler.tile();
    const Part weight = parts_of(params, scheduler, tile).weight;
    const bool prefetches = warp == kMathWarps + 3 && cute::elect_one_sync();
    if (prefetches) prefetch_descriptor(weight.map);
    if (thread == 0) prefetch_descriptor(p_scale_map(params, tile.p));
    // The weight's first scales are in no cache.
    if (kBlockScaled && thread < 2) prefetch_into_l2(q_grid(params).from_block(tile.k_begin).at(tile.q + thread * (kTileQ - 1)));
    meet(in_cluster(params));
    if (prefetches) prefetch_weight(weight, shared.loading, tile.k_begin, tile.k_end);
    if (prefetches && kOutByTma) prefetch_descriptor(&params.out_map);
    __syncwarp();
  } else {
    meet(in_cluster(params));
  }
  if (in_cluster(params)) cute::cluster_wait();
  ScaleLoader scale_loader{params, shared.scale_ring, thread, unsigned(gatherers(params))};
  for (unsigned turn = 0; scheduler.has_tile(); scheduler.advance()) {
    Tile tile = scheduler.tile();
    if (kGroupAxis == kGroupsAlongK && tile.k_begin == tile.k_end) continue;
    if (kBlockScaled && thread < scale_loader.threads)
      scale_loader.load_tile(p_grid(params, tile.group), q_grid(params, tile.group), tile.p, tile.q, tile.k_begin, tile.k_end);
    __syncwarp();
    wait_for_previous_kernel();
    shared.factors[turn % kTeams].fetch(params, tile, thread, turn / kTeams % 2);
    ++turn;
  }
}

// Each warpgroup takes every other tile.
template <class Multiplier, class Retire>
DEVICE void alternate_tiles(const Params& params, Shared& shared, Multiplier& multiplier, Sums& sums, Retire retire) {
  Scheduler scheduler{params, shared.table, shared.tickets};
  const bool leads = multiplier.stages.warp < 4;
  if (!leads) scheduler.advance();
  for (bool waits = !leads; scheduler.has_tile(); scheduler.advance(), waits = true) {
    if (waits) multiplier.await_turn(params.k_blocks);
    scheduler.advance();
    multiplier.multiply_tile(sums, params.k_blocks, retire, scheduler.has_tile());
  }
}

// All warpgroups share every tile.
template <class Multiplier, class Retire>
DEVICE void share_tiles(const Params& params, Shared& shared, Multiplier& multiplier, Sums& sums, Retire retire, int& phase) {
  const int warp = multiplier.stages.warp;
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
        multiplier.pass_tile(blocks), shared.factors[0].pass(phase);
        scheduler.advance();
        continue;
      }
    }
    multiplier.multiply_tile(sums, blocks, retire);
    scheduler.advance();
    if (kGroupAxis == kGroupsAlongK || !scheduler.has_tile()) multiplier.retire_pending(retire);
  }
}

template <class Multiplier>  // so that each kind needs only what it is asked for
DEVICE void compute_tiles(const Params& params, Shared& shared, Stage* stages, int warp) {
  Multiplier multiplier{{params, shared.ring, stages, warp, params.cluster_p * params.cluster_q}, shared.scale_ring};
  Boxes* buffers = reinterpret_cast<Boxes*>(stages) - kMathWarps;
  Sums sums = {};
  int phase = 0;
  auto retire = [&](int slab) ALWAYS_INLINE {
    if (is_split(params) && !gather_slab(params, sums[slab], shared.received[warp], stages, warp)) return;
    shared.factors[kInTurn ? warp / 4 : 0].store(params, sums[slab], buffers, warp, slab, phase);
  };
  wait_for_previous_kernel();
  if constexpr (kInTurn) alternate_tiles(params, shared, multiplier, sums, retire);
  else share_tiles(params, shared, multiplier, sums, retire, phase);
  if constexpr (kGroupAxis == kGroupsAlongM) {
    int first = shared.table.ends[params.groups] + blockIdx.x * kMathWarps + warp;
    store_zeros(params, 0, first, gridDim.x * kMathWarps, params.p_size, 0, params.q_size);
  }
  wait_for_buffers<0>();
}

// Four warps share the work.
DEVICE void init_barriers(const Params& params, Shared& shared, int warp) {
  if (warp == 0) shared.ring.init_full(1);
  if (warp == 1) shared.ring.init_empty(kTeamWarps * params.cluster_p * params.cluster_q);
  if (warp == 2) {
    if (kBlockScaled) shared.scale_ring.init_full(gatherers(params)), shared.scale_ring.init_empty(32 * kMathWarps);
    for (Factors& factors : shared.factors) factors.init();
  }
  if (warp == 3) {
    shared.loading.init(1);
    for (auto& barrier : shared.received) barrier.init(1);
    if (kGroupAxis == kGroupsAlongM) shared.tickets.init();
  }
  cutlass::arch::fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) tiled(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  auto* stages = reinterpret_cast<Stage*>(memory + STAGES_OFFSET);
  const int warp = warp_index();
  if (warp >= kMathWarps) {
    if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    if (warp > kMathWarps) load_scales(params, shared, warp);
    else load_operands(params, shared, stages);
  } else {
    if (cute::elect_one_sync()) init_barriers(params, shared, warp);
    __syncwarp();
    if (kGroupAxis != kNoGroups && warp == 3) wait_for_previous_kernel(), shared.table.fill(params);
    meet(in_cluster(params));
    if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<kMathRegisters ? kMathRegisters : 24>();
    if (in_cluster(params)) cute::cluster_wait();
    compute_tiles<Multiplier>(params, shared, stages, warp);
  }
}
