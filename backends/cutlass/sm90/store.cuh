// The tiled kernel's way out. Each warp stages its own rows in shared memory, so no warp waits for another,
// and TMA writes them while the next tile is multiplied.
#pragma once

#include "sm90/mma.cuh"
#include "sm90/scheduler.cuh"

constexpr int kStagedBytes = bytes_of(kStaged);
// Known when compiling, since the other way's loops cost the main loop its conflict-free registers.
constexpr bool kOutByTma = OUT_BY_TMA;
// A box is 16 rows of kBoxBytes, swizzled by that width. A buffer holds kBoxes of them, and a
// warp fills its buffers in turn, each in one round.
constexpr int kBoxBytes = BOX_BYTES;
constexpr int kBoxes = BOXES, kBuffers = BUFFERS;
constexpr int kBoxColumns = kBoxBytes / kStagedBytes;
constexpr int kBoxesPerSlab = kTileQ / kBoxColumns;
constexpr int kRounds = (kBoxesPerSlab + kBoxes - 1) / kBoxes;  // for a slab
static_assert(kSlabs * kRounds % kBuffers == 0);

DEVICE long long out_index(const Params& params, int group, int p, int q) {
  return (kGroupAxis == kGroupsAlongK ? group * params.out_group_stride : 0) + p * params.out_p_stride +
         q * params.out_q_stride;
}

struct alignas(8 * kBoxBytes) Box {
  unsigned char bytes[16 * kBoxBytes];

  DEVICE unsigned char* at(unsigned row, unsigned column) {
    unsigned offset = row * kBoxBytes + column * kStagedBytes;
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

  template <class... Place>
  DEVICE void write_by_tma(const Params& params, Place... place) {
    if (kOut == kFp32 && params.accumulate) cute::SM90_TMA_REDUCE_ADD::copy(&params.out_map, bytes, place...);
    else cute::SM90_TMA_STORE::copy(&params.out_map, bytes, place...);
  }

  // For an `out` that TMA cannot address or add to. Neighbouring lanes write neighbouring columns.
  DEVICE void write_by_lanes(const Params& params, const Tile& tile, int p, int q) {
    constexpr int kWidth = kBoxColumns < 32 ? kBoxColumns : 32, kRowStep = 32 / kWidth;
    constexpr int kAhead = 4;  // what is accumulated into is read this far ahead of the writes
    const long long step = kRowStep * params.out_p_stride;
    const int rows = min(16, tile.row_end - p), columns = min(kBoxColumns, params.q_size - q);
#pragma unroll 1
    for (int column = unsigned(lane_index()) % kWidth; column < columns; column += kWidth) {
      int row = max(tile.row_begin - p, 0) + unsigned(lane_index()) / kWidth;
      long long index = out_index(params, tile.group, p + row, q + column);
#pragma unroll 1
      for (; row < rows; row += kAhead * kRowStep, index += kAhead * step) {
        float old[kAhead] = {};
#pragma unroll
        for (int i = 0; i < kAhead; ++i)
          if (kStaged == kFp32 && params.accumulate && row + i * kRowStep < rows)
            old[i] = load_as_float(params.out, index + i * step, kOut);
#pragma unroll
        for (int i = 0; i < kAhead; ++i)
          if (row + i * kRowStep < rows) store(params.out, index + i * step, at(row + i * kRowStep, column), old[i]);
      }
    }
  }

  static DEVICE void store(void* out, long long index, const unsigned char* staged, float old) {
    if constexpr (kStagedBytes == 4) 
      store_rounded_if<kOut>(true, static_cast<char*>(out) + index * bytes_of(kOut), *reinterpret_cast<const float*>(staged) + old);
    if constexpr (kStagedBytes == 2) static_cast<uint16_t*>(out)[index] = *reinterpret_cast<const uint16_t*>(staged);
    if constexpr (kStagedBytes == 1) static_cast<uint8_t*>(out)[index] = *staged;
  }
};

using Boxes = Box[kBuffers][kBoxes];  // one warp's

// Until TMA has read a buffer it may be neither refilled nor given up. Lane 0 issued the writes.
template <int kStillInUse>
DEVICE void wait_for_buffers() {
  cute::tma_store_wait<kStillInUse>();
  __syncwarp();
}

// The warp's 16 rows of one slab, from row `p`, in as many rounds as a buffer needs.
// `with_results(use)` calls `use` with a function from the index of a sum to its result.
template <class Results>
DEVICE void store_slab(const Params& params, Results with_results, Boxes& buffers, int slab, const Tile& tile, int p) {
  // TMA stops at the edge of the result, but not at that of a group.
  const bool whole = kGroupAxis != kGroupsAlongM || (p >= tile.row_begin && p + 16 <= tile.row_end);
#pragma unroll
  for (int first = 0; first < kBoxesPerSlab; first += kBoxes) {
    const int count = first + kBoxes < kBoxesPerSlab ? kBoxes : kBoxesPerSlab - first;
    Box* boxes = buffers[(slab * kRounds + first / kBoxes) % kBuffers];
    with_results([&](auto result) ALWAYS_INLINE {
#pragma unroll
      for (int box = 0; box < count; ++box) {
        float values[kBoxColumns / 2];
#pragma unroll
        for (int i = 0; i < kBoxColumns / 2; ++i) values[i] = result((first + box) * (kBoxColumns / 2) + i);
        if (box == 0) wait_for_buffers<kBuffers - 1>();
        boxes[box].fill(values);
      }
    });
    keep_order();
    cute::tma_store_fence();  // TMA reads through another proxy than the lanes wrote
    __syncwarp();
    if (!kOutByTma || !whole) {
#pragma unroll 1
      for (int box = 0; box < count; ++box) boxes[box].write_by_lanes(params, tile, p, tile.q + (first + box) * kBoxColumns);
    } else if (lane_index() == 0) {
#pragma unroll
      for (int box = 0; box < count; ++box) {
        int q = tile.q + (first + box) * kBoxColumns;
        if (p >= tile.row_end || q >= params.q_size) continue;
        if (kGroupAxis == kGroupsAlongK) boxes[box].write_by_tma(params, q, p, tile.group);
        else boxes[box].write_by_tma(params, q, p);
      }
    }
    if (lane_index() == 0) cute::tma_store_arrive();  // even if empty, since waiting counts these
  }
}

// A slab of swapped operands, from row `p`. A warp holds only 32 bytes of each row of the result, so a
// warpgroup fills its four buffers as one, with boxes of kBoxColumns rows of 128 bytes.
template <class Result>
DEVICE void store_swapped_slab(const Params& params, Result result, Box* buffers, int slab, int warp, int p, int q) {
  const int lane = lane_index();
  const bool issues = warp % 4 == 0 && lane == 0;
  auto meet_warpgroup = [&] { asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory"); };
  const int own = (lane / 16 * 8 + lane % 8) * 8 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8);
#pragma unroll
  for (int first = 0; first < kBoxesPerSlab; first += kBoxes) {
    const int count = first + kBoxes < kBoxesPerSlab ? kBoxes : kBoxesPerSlab - first;
    Box* boxes = buffers + (slab * kRounds + first / kBoxes) % kBuffers * 4 * kBoxes;
#pragma unroll
    for (int column = 0; column < count * kBoxColumns; column += 16) {
      unsigned pairs[4];
#pragma unroll
      for (int i = 0, sum = (first * kBoxColumns + column) / 2; i < 4; ++i, sum += 2)
        pairs[i] = round_pair<kStaged>(result(sum), result(sum + 1));
      if (column == 0) wait_for_buffers<kBuffers - 1>(), meet_warpgroup();
      cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3], reinterpret_cast<cute::uint128_t*>(boxes)[own + 8 * column]);
    }
    keep_order();
    cute::tma_store_fence();
    meet_warpgroup();
#pragma unroll
    for (int box = 0; box < count; ++box)
      if (int row = q + (first + box) * kBoxColumns; issues && p < params.p_size && row < params.q_size)
        boxes[4 * box].write_by_tma(params, p, row);
    if (issues) cute::tma_store_arrive();
  }
}

// By one warp: zeros for what no group writes, in rows first, first + step, ... up to `end`.
DEVICE void store_zeros(const Params& params, int group, int first, int step, int end, int q, int q_end) {
  const int width = kOutByTma ? 16 / bytes_of(kOut) : 1;
  for (int row = first; row < end && !params.accumulate; row += step)
    for (int column = q + lane_index() * width; column < q_end; column += 32 * width) {
      char* target = static_cast<char*>(params.out) + out_index(params, group, row, column) * bytes_of(kOut);
      if (kOutByTma) *reinterpret_cast<uint4*>(target) = {};
      else store_rounded_if<kOut>(true, target, 0.f);
    }
}
