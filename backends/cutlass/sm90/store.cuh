// The tiled kernel's way out. Each warp stages its own rows in shared memory, so no warp waits for another,
// and TMA writes them while the next tile is multiplied.
#pragma once

#include "sm90/mainloop.cuh"

// A 16-bit `out` that is accumulated into is staged in fp32, to be rounded only once.
constexpr Format kStaged = Format(STAGED_FORMAT);
constexpr int kStagedBytes = bytes_of(kStaged);
// A box is 16 rows of kBoxBytes, swizzled by that width. A warp's buffer holds kBoxes of them.
constexpr int kBoxBytes = BOX_BYTES;
constexpr int kBoxes = BOXES;
constexpr int kBoxColumns = kBoxBytes / kStagedBytes;
constexpr int kBoxesPerSlab = kTileQ / kBoxColumns;

struct alignas(8 * kBoxBytes) Box {
  unsigned char bytes[16 * kBoxBytes];

  DEVICE unsigned char* at(int row, int column) {
    int offset = row * kBoxBytes + column * kStagedBytes;
    return bytes + (offset ^ (offset / 128 % (kBoxBytes / 16) * 16));
  }

  // From this thread's sums for the box's columns.
  DEVICE void fill(const float* sums) {
    int lane = lane_index();
    if constexpr (kStagedBytes == 2) {
#pragma unroll
      for (int column = 0; column < kBoxColumns; column += 16, sums += 8)
        cute::SM90_U32x4_STSM_N::copy(round_pair<kStaged>(sums[0], sums[1]), round_pair<kStaged>(sums[2], sums[3]),
                                      round_pair<kStaged>(sums[4], sums[5]), round_pair<kStaged>(sums[6], sums[7]),
                                      *reinterpret_cast<cute::uint128_t*>(at(lane % 16, column + lane / 16 * 8)));
    } else {
#pragma unroll
      for (int pair = 0; pair < kBoxColumns / 4; ++pair, sums += 2) {
        unsigned char* target = at(lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2);
        if constexpr (kStagedBytes == 4) *reinterpret_cast<float2*>(target) = {sums[0], sums[1]};
        else *reinterpret_cast<unsigned short*>(target) = round_pair<kStaged>(sums[0], sums[1]);
      }
    }
  }

  DEVICE void write_by_tma(const Params& params, int p, int q) {
    if (kOut == kFp32 && params.accumulate) cute::SM90_TMA_REDUCE_ADD_2D::copy(&params.out_map, bytes, q, p);
    else cute::SM90_TMA_STORE_2D::copy(&params.out_map, bytes, q, p);
  }

  // For an `out` that TMA cannot address or add to. Neighbouring lanes write neighbouring columns.
  DEVICE void write_by_lanes(const Params& params, int p, int q, int p_end) {
    constexpr int kBatch = 8;  // what is accumulated into is read this far ahead of the writes
#pragma unroll 1
    for (int first = lane_index(); first < 16 * kBoxColumns; first += 32 * kBatch) {
      float old[kBatch] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        int element = first + i % kBatch * 32, row = element / kBoxColumns, column = element % kBoxColumns;
        if (p + row >= p_end || q + column >= params.q_size) continue;
        long long index = (p + row) * params.out_p_stride + (q + column) * params.out_q_stride;
        if (i < kBatch) {
          if (kStaged == kFp32 && params.accumulate) old[i] = load_as_float(params.out, index, kOut);
        } else if constexpr (kStagedBytes == 4) {
          store_rounded<kOut>(params.out, index, *reinterpret_cast<float*>(at(row, column)) + old[i % kBatch]);
        } else if constexpr (kStagedBytes == 2) {
          static_cast<unsigned short*>(params.out)[index] = *reinterpret_cast<unsigned short*>(at(row, column));
        } else {
          static_cast<unsigned char*>(params.out)[index] = *at(row, column);
        }
      }
    }
  }
};

// Until TMA has read this warp's boxes they may be neither refilled nor given up. Lane 0 issued the writes.
DEVICE void wait_for_boxes() {
  cute::tma_store_wait<0>();
  __syncwarp();
}

// The warp's part of the tile at (p, q), in as many rounds as its buffer needs.
DEVICE void store_tile(const Params& params, const Sums& sums, Box (&boxes)[kBoxes], int warp, int p, int q) {
  constexpr int kTotal = kSlabs * kBoxesPerSlab;
  auto row_of = [&](int box) { return p + warp_row(warp, box / kBoxesPerSlab); };
  auto column_of = [&](int box) { return q + box % kBoxesPerSlab * kBoxColumns; };
#pragma unroll
  for (int first = 0; first < kTotal; first += kBoxes) {
    const int end = first + kBoxes < kTotal ? first + kBoxes : kTotal;
    wait_for_boxes();
#pragma unroll
    for (int box = first; box < end; ++box)
      boxes[box - first].fill(sums[box / kBoxesPerSlab] + box % kBoxesPerSlab * (kBoxColumns / 2));
    keep_order();
    cute::tma_store_fence();  // TMA reads through another proxy than the lanes wrote
    __syncwarp();
    if (!params.out_by_tma) {
#pragma unroll 1
      for (int box = first; box < end; ++box)
        boxes[box - first].write_by_lanes(params, row_of(box), column_of(box), params.p_size);
    } else if (lane_index() == 0) {
#pragma unroll
      for (int box = first; box < end; ++box) boxes[box - first].write_by_tma(params, row_of(box), column_of(box));
      cute::tma_store_arrive();
    }
  }
}
