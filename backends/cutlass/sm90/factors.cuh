// The tiled kernel's epilogue: result = sum * row's scale * column's scale + column's bias.
// Spare warps fetch these factors into shared memory, so that the math warps never wait for L2.
#pragma once

#include "sm90/scales.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/store.cuh"

constexpr int kFetchers = 96;  // threads

struct Factors {
  float4 scales[kTileQ / 4], biases[kTileQ / 4];  // by place_of_column
  float rows[kTileP];
  Tile tile;
  Fp8Divider divider;
  cutlass::arch::ClusterBarrier full, empty;

  DEVICE void init() { full.init(kFetchers), empty.init(32 * kMathWarps); }

  // Every load is issued before the first is used: a short tile is over in two trips to memory.
  DEVICE void fetch(const Params& params, Tile next, int thread, int phase) {
    constexpr int kRounds = (kTileQ + kFetchers - 1) / kFetchers;
    wait(empty, phase ^ 1);
#pragma unroll 1
    for (int row = thread; !kBlockScaled && row < kTileP; row += kFetchers) {
      if (params.p_scale) copy_async(rows + row, p_grid(params, next.group).at(next.p + row));
      else rows[row] = params.p_number;
    }
    float divisor = out_scale_value(params), scale[kRounds];
    unsigned bias[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      int column = next.q + kFetchers * i + thread;
      scale[i] = kBlockScaled ? 1.f : q_grid(params, next.group).value(column);
      bias[i] = bias_bits(params, column, params.q_size, next.group);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (kFetchers * i + thread >= kTileQ) continue;
      int place = place_of_column(kFetchers * i + thread);
      (&scales->x)[place] = scale[i], (&biases->x)[place] = bits_to_float(bias[i], params.bias_format);
    }
    if (thread == 0) tile = next, divider = Fp8Divider(divisor);
    asm volatile("cp.async.wait_all;" ::: "memory");
    full.arrive();
  }

  // By a math warp, for each slab in turn. The sums are only read: ptxas would wait for the wgmmas in
  // flight before it let them be written.
  DEVICE void store(const Params& params, const Slab& sums, Box (&boxes)[kBoxes], int warp, int slab, int& phase) {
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

    auto with_results = [&](auto use) ALWAYS_INLINE {
      if (columns_alike) return use([&](int i) { return rounded(sums[i] * ((i % 4 < 2 ? upper : lower) * common)); });
      use([&](int i) {
        int run = i / 8 * 4 + lane_index() % 4, column = i % 8 / 4 * 2 + i % 2;
        const float4 scale = scales[run], bias = biases[run];
        float scaled = sums[i] * (i % 4 < 2 ? upper : lower);
        return rounded(fmaf(scaled, kBlockScaled ? 1.f : (&scale.x)[column], (&bias.x)[column]));
      });
    };
    store_slab(params, with_results, boxes, here, here.p + row);
    if (slab == kSlabs - 1) empty.arrive();
  }
};
