// The tiled kernel's epilogue: result = sum * row's scale * column's scale + column's bias.
// Spare warps fetch these factors into shared memory, so that the math warps never wait for L2.
#pragma once

#include "sm90/scales.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/store.cuh"

constexpr int kFetchers = 96;  // threads
constexpr int kBiases = kMaySwap && kTileP > kTileQ ? kTileP : kTileQ;

// For a thread's sum i, from factors that lie by place_of_column.
DEVICE float of_column(const float4* factors, int i) {
  const float4 run = factors[i / 8 * 4 + lane_index() % 4];
  return (&run.x)[i % 8 / 4 * 2 + i % 2];
}

struct Factors {
  float4 scales[kTileQ / 4], biases[kBiases / 4];  // by place_of_column; swapped operands have a bias for each row
  float rows[kTileP];
  Tile tile;
  Fp8Divider divider;
  cutlass::arch::ClusterBarrier full, empty;

  DEVICE void init() { full.init(kFetchers), empty.init(32 * kTeamWarps); }

  // Every load is issued before the first is used: a short tile is over in two trips to memory.
  DEVICE void fetch(const Params& params, Tile next, int thread, int phase) {
    constexpr int kTrips = (kBiases + kFetchers - 1) / kFetchers;
    const bool swapped = is_swapped(params);
    // Three warpgroups leave this warp too few registers for what the compiler would work out ahead.
    if (kWarpgroups == 3) asm volatile("" : "+r"(thread));
    wait(empty, phase ^ 1);
#pragma unroll 1
    for (int row = thread; !kBlockScaled && row < kTileP; row += kFetchers) {
      if (params.p_scale) copy_async(rows + row, p_grid(params, next.group).at(next.p + row));
      else rows[row] = params.p_number;
    }
    float divisor = out_scale_value(params), scale[kTrips];
    unsigned bias[kTrips];
#pragma unroll
    for (int i = 0; i < kTrips; ++i) {
      const int index = kFetchers * i + thread;
      scale[i] = kBlockScaled || kFetchers * i >= kTileQ ? 1.f : q_grid(params, next.group).value(next.q + index);
      bias[i] = bias_bits(params, (swapped ? next.p : next.q) + index, swapped ? params.p_size : params.q_size, next.group);
    }
#pragma unroll
    for (int i = 0; i < kTrips; ++i) {
      const int index = kFetchers * i + thread, place = place_of_column(index);
      if (!kBlockScaled && index < kTileQ) (&scales->x)[place] = scale[i];
      if (index < kBiases) (&biases->x)[swapped ? index : place] = bits_to_float(bias[i], params.bias_format);
    }
    if (thread == 0) tile = next, divider = Fp8Divider(divisor);
    asm volatile("cp.async.wait_all;" ::: "memory");
    full.arrive();
  }

  // By a math warp, for each slab in turn. The sums are only read: ptxas would wait for the wgmmas in
  // flight before it let them be written.
  DEVICE void store(const Params& params, const Slab& sums, Boxes* buffers, int warp, int slab, int& phase) {
    if (slab == 0) wait(full, phase), phase ^= 1;
    Tile here = tile;
    if (kGroupAxis != kGroupsAlongM) here.row_begin = 0, here.row_end = params.p_size;  // known, so not read
    const int row = warp_row(warp, slab);
    const bool columns_alike = bytes_of(kOut) > 1 && !params.bias && (kBlockScaled || params.q_stride == 0);
    const float upper = kBlockScaled ? 1.f : rows[row + lane_index() / 4];
    const float lower = kBlockScaled ? 1.f : rows[row + lane_index() / 4 + 8];
    const float common = kBlockScaled ? 1.f : scales->x;
    const Fp8Divider divide = divider;
    auto rounded = [&](float value) { return bytes_of(kOut) == 1 ? divide(value) : value; };
    auto by_row = [&](int i) { return sums[i] * (i % 4 < 2 ? upper : lower); };

    // Reading the columns' factors takes longer than all else, so none is read in vain.
    auto with_results = [&](auto use) ALWAYS_INLINE {
      if (columns_alike) return use([&](int i) { return rounded(sums[i] * ((i % 4 < 2 ? upper : lower) * common)); });
      if (!kBlockScaled && !params.bias) return use([&](int i) { return rounded(by_row(i) * of_column(scales, i)); });
      use([&](int i) { return rounded(fmaf(by_row(i), kBlockScaled ? 1.f : of_column(scales, i), of_column(biases, i))); });
    };
    if (!is_swapped(params)) {
      store_slab(params, with_results, buffers[warp], slab, here, here.p + row);
    } else if constexpr (kMaySwap) {
      const float* bias = &biases->x + row + lane_index() / 4;
      const float upper_bias = bias[0], lower_bias = bias[8];
      auto store_with = [&](auto column_scale) ALWAYS_INLINE {
        auto result = [&](int i) { return fmaf(sums[i] * column_scale(i), i % 4 < 2 ? upper : lower, i % 4 < 2 ? upper_bias : lower_bias); };
        store_swapped_slab(params, result, buffers[warp / 4 * 4][0], slab, warp, here.p + row / 64 * 64, here.q);
      };
      if (params.q_stride == 0) store_with([&](int) { return common; });
      else store_with([&](int i) { return of_column(scales, i); });
    }
    if (slab == kSlabs - 1) empty.arrive();
  }

  // By a math warp that has no rows in the tile.
  DEVICE void pass(int& phase) {
    wait(full, phase), phase ^= 1;
    empty.arrive();
  }
};
