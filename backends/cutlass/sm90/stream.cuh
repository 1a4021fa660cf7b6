// The kernel for few rows, where the time is that of reading the weight. The operands are swapped: P is
// the weight and Q the activation, so that a tile can be as narrow as 8 rows of the result. An SM can draw
// only so much from memory, so tiles are cut to whatever height gives every SM the same share.
//
// The blocks of a cluster split K. If it is not split, a block may take several tiles in turn.
#include "sm90/exchange.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/quantizer.cuh"

static_assert(kSlabs == 1 && kPartials == 2);

struct Shared {
  float q_scales[kTileQ];
  unsigned maxima[kTileQ];
  cutlass::arch::ClusterTransactionBarrier received[8];  // one for each math warp
  Ring<kMaxStages> ring;
  cutlass::arch::ClusterBarrier loading;
  ScaleRing scale_ring;
};
static_assert(sizeof(Shared) + kScaleBytes <= STAGES_OFFSET, "kernel.py counts shared memory differently");

struct Work {
  int tile, p, rows, q, rank, k_begin, k_end;

  DEVICE Work(const Params& params, int tile)
      : tile(tile),
        p(tile * params.rows + min(tile, params.taller)),
        rows(params.rows + (tile < params.taller)),
        q(blockIdx.y * kTileQ),
        rank(cute::block_rank_in_cluster()),
        k_begin(first_block(params)),
        k_end(end_block(params)) {}

  DEVICE Parts parts(const Params& params) const { return {p_source(params), q_source(params), p, q, true}; }
  DEVICE int tiles_left(const Params& params) const { return (params.clusters_p - tile + gridDim.x - 1) / gridDim.x; }
  DEVICE bool advance(const Params& params) {
    *this = Work(params, tile + gridDim.x);
    return tile < params.clusters_p;
  }
};

// One warp's exchange with the same warp of the other blocks. Piece j belongs to block (warp + j) % splits.
struct Exchange {
  cutlass::arch::ClusterTransactionBarrier& received;
  float4* inbox;  // [j / splits][the sender's distance from the owner - 1][lane]
  int rank, splits, first_owner, pieces;
  unsigned owned = 0;  // a bit for each piece

  DEVICE Exchange(const Params& params, const Work& work, Shared& shared, Stage* stages, int warp)
      : received(shared.received[warp]), rank(work.rank), splits(params.splits), first_owner(unsigned(warp) % splits) {
    pieces = min(kPieces, (params.q_size - work.q + 7) / 8);
    inbox = reinterpret_cast<float4*>(stages + params.stages) + lane_index();
    inbox += warp * (unsigned(kPieces + splits - 1) / splits) * (splits - 1) * 32;
    for (int j = rank - first_owner; j < pieces; j += splits) owned |= j >= 0 ? 1u << j : 0;
    if (lane_index() == 0) received.arrive_and_expect_tx(__popc(owned) * (splits - 1) * 32 * sizeof(float4));
  }

  // Afterwards the pieces that this block owns hold the whole sums.
  DEVICE void reduce(float* sums) {
    float4* slots = inbox;
#pragma unroll
    for (int j = 0, owner = first_owner; j < kPieces; ++j) {
      int distance = rank - owner + (rank < owner ? splits : 0);
      if (j < pieces && distance) send_piece(slots + (distance - 1) * 32, received, owner, sums + 4 * j);
      if (++owner == splits) owner = 0;
      if (owner == first_owner) slots += (splits - 1) * 32;
    }
    wait(received, 0);
    slots = inbox;
#pragma unroll
    for (int j = 0; j < kPieces; ++j) {
      if (!(owned >> j & 1)) continue;
#pragma unroll 1
      for (int sender = 1; sender < splits; ++sender, slots += 32) add_piece(sums + 4 * j, *slots);
    }
  }
};

// A thread's two rows of P in the result. All is worked out while the first stage is on its way, since
// whatever follows the last stage adds to the kernel's time.
struct Output {
  const Params& params;
  const float2* q_scales;
  char* rows[2];
  long long column_bytes;
  int columns[2];  // how many there are from this thread's first; none in a row outside the tile
  float row_scales[2], biases[2], out_scale;

  DEVICE Output(const Params& params, const Work& work, Shared& shared, int warp)
      : params(params), q_scales(reinterpret_cast<float2*>(shared.q_scales) + lane_index() % 4) {
    const int column = work.q + lane_index() % 4 * 2;
    column_bytes = params.out_q_stride * bytes_of(kOut);
    const bool fetches_q = !kBlockScaled && !kQuantizers && work.tile < gridDim.x;  // for all of its tiles
    float q_scale = !fetches_q ? 1.f : q_grid(params).value(work.q + threadIdx.x);
    unsigned bias[2];
    out_scale = out_scale_value(params);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int in_tile = warp_row(warp, 0) + lane_index() / 4 + 8 * i, row = work.p + in_tile;
      rows[i] = static_cast<char*>(params.out) + row * params.out_p_stride * bytes_of(kOut) + column * column_bytes;
      columns[i] = in_tile < work.rows ? params.q_size - column : 0;
      row_scales[i] = kBlockScaled ? 1.f : p_grid(params).value(row);
      bias[i] = bias_bits(params, row, params.p_size);
      asm volatile("" : "+l"(rows[i]), "+r"(columns[i]));  // or the compiler would sink them below the main loop
    }
    for (int i = 0; i < 2; ++i) biases[i] = bits_to_float(bias[i], params.bias_format);
    if (fetches_q) {
      if (threadIdx.x < kTileQ) shared.q_scales[threadIdx.x] = q_scale;
      keep_order();
      cutlass::arch::NamedBarrier::sync(32 * kMathWarps, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
      keep_order();
    }
  }

  // Free of branches, so that the pieces' instructions interleave.
  DEVICE void write(float* sums, unsigned owned) {
    auto each_element = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kTileQ / 2; ++i) {
        int row = i / 2 % 2, column = i / 4 * 8 + i % 2;
        visit(i, row, rows[row] + column * column_bytes, (owned >> i / 4 & 1) && column < columns[row]);
      }
    };
    const Fp8Divider divide(out_scale);
    each_element([&](int i, int row, char*, bool) {
      float2 scales = kBlockScaled ? float2{1.f, 1.f} : q_scales[i / 4 * 4];
      sums[i] = fmaf(sums[i] * (i % 2 ? scales.y : scales.x), row_scales[row], biases[row]);
      if (bytes_of(kOut) == 1) sums[i] = divide(sums[i]);
    });
    if (kStaged == kFp32 && params.accumulate)
      each_element([&](int i, int, char* target, bool exists) { sums[i] += exists ? load_as_float(target, 0, kOut) : 0.f; });
    each_element([&](int i, int, char* target, bool exists) { store_rounded_if<kOut>(exists, target, sums[i]); });
  }
};

// The math warps share the work.
DEVICE void init_barriers(Shared& shared, int warp) {
  if (warp == 0) shared.ring.init_full(kQuantizers ? 1 + 32 : 1);
  if (warp == 1) shared.ring.init_empty((kQuantizers ? 32 : 1) * kMathWarps);
  if (warp == 2 && kBlockScaled) shared.scale_ring.init_full(32), shared.scale_ring.init_empty(32 * kMathWarps);
  if (warp == 3) shared.loading.init(1);
  shared.received[warp].init(1);
  cutlass::arch::fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) stream(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  auto* stages = reinterpret_cast<Stage*>(memory + STAGES_OFFSET);
  const int warp = warp_index();
  const bool in_cluster = params.splits > 1;
  Work work(params, cute::cluster_id_in_grid().x);

  if (warp < kMathWarps) {
    if (cute::elect_one_sync()) init_barriers(shared, warp);
    if (kQuantizers && threadIdx.x < kTileQ) shared.maxima[threadIdx.x] = 0;
    meet(in_cluster);
    Exchange exchange(params, work, shared, stages, warp);
    if (in_cluster) cute::cluster_wait();
    wait_for_previous_kernel();
    Multiplier multiplier{{params, shared.ring, stages, warp, 1}, shared.scale_ring};
    do {
      Output output(params, work, shared, warp);
      Sums sums;
      multiplier.multiply_tile(sums, work.k_end - work.k_begin, [](int) {});
      if (params.splits > 1) exchange.reduce(sums[0]);
      output.write(sums[0], exchange.owned);
    } while (work.advance(params));
    return;
  }
  const Parts parts = work.parts(params);
  if (warp == kMathWarps && cute::elect_one_sync()) parts.prefetch_descriptors();
  if (kBlockScaled && warp == kMathWarps + 1) {  // those of the first and the last row, a sector apart
    const int row = work.p + lane_index() % 2 * (work.rows - 1), k = work.k_begin + lane_index() / 2 * 8;
    prefetch_into_l2(p_grid(params).from_block(min(k, work.k_end - 1)).at(row));
  }
  meet(in_cluster);
  if (in_cluster) cute::cluster_wait();  // now, since racecheck never finishes if they wait at their end
  if (warp == kMathWarps) {
    if (cute::elect_one_sync()) {
      wait_for_previous_kernel();
      shared.loading.arrive();
      Loader loader{shared.ring, stages, params.stages};
      loader.load_tile(parts, work.k_begin, work.k_end);
      while (work.advance(params)) loader.load_tile(work.parts(params), work.k_begin, work.k_end);
      let_next_kernel_start();
    }
  } else if (!kQuantizers || warp == kMathWarps + 1) {
    if (cute::elect_one_sync()) prefetch_weight(parts.weight, shared.loading, work.k_begin, work.k_end);
    if constexpr (kBlockScaled) {
      __syncwarp();
      ScaleLoader loader{params, shared.scale_ring, unsigned(lane_index()), 32};
      do loader.load_tile(p_grid(params), q_grid(params), work.p, work.q, work.k_begin, work.k_end);
      while (work.advance(params));
      asm volatile("cp.async.wait_all;" ::: "memory");
    }
  } else if constexpr (kQuantizers > 0) {
    const int tiles = work.tiles_left(params);
    wait_for_previous_kernel();
    Quantizer{params, shared.ring, shared.scale_ring, stages, shared.maxima, shared.q_scales, warp - kMathWarps - 2}.run(work.k_begin, work.k_end, tiles);
  }
}
