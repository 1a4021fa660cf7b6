// The kernel for few rows, where the time is that of reading the weight. The operands are swapped: P is
// the weight and Q the activation, so that a tile can be as narrow as 8 rows of the result.
//
// The blocks of a cluster split K. Each warp's sums are cut into pieces of 8 columns, and each piece has an
// owner among those blocks, to whose shared memory the others send theirs. The owner adds them in the order
// of K, so the bits do not depend on timing, and there is no workspace.
#include "sm90/mainloop.cuh"

static_assert(kSlabs == 1);
constexpr int kPieces = kTileQ / 8;

struct Shared {
  float q_scales[kTileQ];
  cutlass::arch::ClusterTransactionBarrier received[8];  // one for each math warp
  Ring ring;
};

constexpr int kStagesOffset = (sizeof(Shared) - sizeof(Ring) + kRingBytes + 1023) / 1024 * 1024;
static_assert(kStagesOffset == STAGES_OFFSET, "kernel.py counts shared memory differently");

struct Work {
  int p, q, rank, k_begin, k_end, pieces;

  DEVICE explicit Work(const Params& params)
      : p(cute::cluster_id_in_grid().x * kTileP),
        q(blockIdx.y * kTileQ),
        rank(cute::block_rank_in_cluster()),
        k_begin(rank * params.split_blocks),
        k_end(min(k_begin + params.split_blocks, params.k_blocks)),
        pieces(min(kPieces, (params.q_size - q + 7) / 8)) {}
};

DEVICE void send(float4* target, const void* barrier, int rank, const float* values) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          cute::set_block_rank(cute::cast_smem_ptr_to_uint(target), rank)),
      "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(barrier), rank)), "f"(values[0]), "f"(values[1]),
      "f"(values[2]), "f"(values[3])
      : "memory");
}

DEVICE void compute_tile(const Params& params, const Work& work, Shared& shared, Stage* stages, int warp) {
  // Piece j belongs to block (warp + j) % splits. Its inbox, after the stages, is [warp][j / splits][sender][lane].
  const int lane = lane_index(), splits = params.splits;
  const int first_owner = warp % splits, first_owned = (work.rank + splits - first_owner) % splits;
  const int owned = (work.pieces - first_owned + splits - 1) / splits;
  float4* inbox = reinterpret_cast<float4*>(stages + params.stages) + lane;
  inbox += warp * ((kPieces + splits - 1) / splits) * splits * 32;
  if (lane == 0) shared.received[warp].arrive_and_expect_tx(owned * (splits - 1) * 32 * sizeof(float4));

  // The epilogue's inputs are fetched while the first stage is on its way.
  wait_for_previous_kernel();
  const int row = work.p + warp_row(warp, 0) + lane / 4;
  float row_scale[2], out_scale = out_scale_value(params);
  unsigned bias[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    row_scale[i] = kBlockScaled ? 1.f : p_grid(params).value(row + 8 * i);
    bias[i] = bias_bits(params, row + 8 * i, params.p_size);
  }
  float q_scale = kBlockScaled ? 1.f : q_grid(params).value(work.q + threadIdx.x);

  Sums sums;
  Multiplier{params, shared.ring, stages, warp, 1}.multiply_tile(sums, work.k_end - work.k_begin);

  if (splits > 1) cute::cluster_wait();  // the others' barriers exist
  float4* slot = inbox + work.rank * 32;
#pragma unroll
  for (int j = 0, owner = first_owner; j < kPieces; ++j) {
    const float* piece = sums[0] + 4 * j;
    if (j >= work.pieces) continue;
    if (owner == work.rank) *slot = {piece[0], piece[1], piece[2], piece[3]};
    else send(slot, &shared.received[warp], owner, piece);
    if (++owner == splits) owner = 0;
    if (owner == first_owner) slot += splits * 32;
  }
  if (threadIdx.x < kTileQ) shared.q_scales[threadIdx.x] = q_scale;
  keep_order();
  cutlass::arch::NamedBarrier::sync(32 * kMathWarps, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
  wait(shared.received[warp], 0);

#pragma unroll 2
  for (int j = first_owned; j < work.pieces; j += splits, inbox += splits * 32) {
    float total[4] = {};
    for (int sender = 0; sender < splits; ++sender) {
      float4 part = inbox[sender * 32];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int p = row + i / 2 * 8, column = 8 * j + lane % 4 * 2 + i % 2, q = work.q + column;
      if (p >= params.p_size || q >= params.q_size) continue;
      long long index = p * params.out_p_stride + q * params.out_q_stride;
      float value = fmaf(total[i] * shared.q_scales[column], row_scale[i / 2], bits_to_float(bias[i / 2], params.bias_format));
      if constexpr (bytes_of(kOut) == 1) value = divide_for_fp8(value, out_scale);
      else if (params.accumulate) value += load_as_float(params.out, index, kOut);
      store_rounded<kOut>(params.out, index, value);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) stream(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  auto* stages = reinterpret_cast<Stage*>(memory + kStagesOffset);
  const int warp = warp_index();
  const Work work(params);

  if (warp == kMathWarps) prefetch_weight(params, params.p_map, work.p, work.k_begin, work.k_end);
  if (warp == 0 && cute::elect_one_sync()) {
    shared.ring.init(1);
#pragma unroll
    for (int i = 0; i < kMathWarps; ++i) shared.received[i].init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (params.splits > 1) cute::cluster_arrive_relaxed();

  if (warp == kMathWarps) {
    wait_for_previous_kernel();
    if (!params.late_trigger) let_next_kernel_start();
    Loader{params, shared.ring, stages}.load_tile(work.p, work.q, work.k_begin, work.k_end);
    let_next_kernel_start();
    if (params.splits > 1) cute::cluster_wait();
  } else {
    compute_tile(params, work, shared, stages, warp);
  }
}
