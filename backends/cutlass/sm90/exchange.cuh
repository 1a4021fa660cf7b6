// How the blocks of a cluster that split K add up their sums. Each sum has an owner among those blocks, to
// whose shared memory the others send theirs. The owner adds them in a fixed order, so the bits do not depend
// on timing, and there is no workspace. The inbox lies behind the stages.
#pragma once

#include "sm90/mma.cuh"

constexpr int kPieces = kTileQ / 8;  // of 8 columns: four sums for each thread

DEVICE void send_piece(float4* slot, const cutlass::arch::ClusterTransactionBarrier& received, int owner, const float* piece) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(in_block(slot, owner)), "r"(in_block(&received, owner)), "f"(piece[0]), "f"(piece[1]), "f"(piece[2]), "f"(piece[3])
               : "memory");
}

DEVICE void add_piece(float* sums, float4 piece) { sums[0] += piece.x, sums[1] += piece.y, sums[2] += piece.z, sums[3] += piece.w; }

// The tiled kernel's way, once in a launch: warpgroup g's slab belongs to block g % splits.
// True if this warp now holds the whole sums, and false if it has given them away.
DEVICE bool gather_slab(const Params& params, Slab& sums, cutlass::arch::ClusterTransactionBarrier& received, Stage* stages, unsigned warp) {
  constexpr int kSlots = 32 * kPieces;  // of one warp
  const unsigned splits = params.splits, owner = warp / 4 % splits, distance = (cute::block_rank_in_cluster() + splits - owner) % splits;
  float4* slots = reinterpret_cast<float4*>(stages + params.stages) + (warp / 4 / splits * 4 + warp % 4) * (splits - 1) * kSlots + lane_index();
  if (distance) {
#pragma unroll
    for (int j = 0; j < kPieces; ++j) send_piece(slots + (distance - 1) * kSlots + 32 * j, received, owner, sums + 4 * j);
    return false;
  }
  if (lane_index() == 0) received.arrive_and_expect_tx((splits - 1) * kSlots * sizeof(float4));
  wait(received, 0);
#pragma unroll 1
  for (int sender = 1; sender < splits; ++sender, slots += kSlots) {
#pragma unroll
    for (int j = 0; j < kPieces; ++j) add_piece(sums + 4 * j, slots[32 * j]);
  }
  return true;
}
