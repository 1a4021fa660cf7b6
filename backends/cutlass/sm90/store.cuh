// The tiled kernel's way out. Each warp stages its own rows in shared memory, so no warp waits for another,
// and TMA writes them while the next tile is multiplied.
#pragma once

#include "sm90/mainloop.cuh"

constexpr int kStagedBytes = bytes_of(kStaged);
// A box is 16 rows of kBoxBytes, swizzled by that width. A warp's buffer holds kBoxes of them.
constexpr int kBoxBytes = BOX_BYTES;
constexpr int kBoxes = BOXES;
constexpr int kBoxColumns = kBoxBytes / kStagedBytes;
constexpr int kBoxesPerSlab = kTileQ / kBoxColumns;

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

  DEVICE void write_by_tma(const Params& params, int p, int q) {
    if (kOut == kFp32 && params.accumulate) cute::SM90_TMA_REDUCE_ADD_2D::copy(&params.out_map, bytes, q, p);
    else cute::SM90_TMA_STORE_2D::copy(&params.out_map, bytes, q, p);
  }

  // For an `out` that TMA cannot address or add to. Neighbouring lanes write neighbouring columns.
  DEVICE void write_by_lanes(const Params& params, int p, int q, int p_end) {
    constexpr int kWidth = kBoxColumns < 32 ? kBoxColumns : 32, kRowStep = 32 / kWidth;
    constexpr int kAhead = 4;  // what is accumulated into is read this far ahead of the writes
    const long long step = kRowStep * params.out_p_stride;
    const int rows = min(16, p_end - p), columns = min(kBoxColumns, params.q_size - q);
#pragma unroll 1
    for (int column = unsigned(lane_index()) % kWidth; column < columns; column += kWidth) {
      int row = unsigned(lane_index()) / kWidth;
      long long index = (p + row) * params.out_p_stride + (q + column) * params.out_q_stride;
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

// A warp's tiles on their way out, in as many rounds each as its buffer needs.
struct Writer {
  const Params& params;
  Box (&boxes)[kBoxes];
  int warp;
  int p, q, next = kTotal;  // the tile in the buffer, and its first box that is still to be written

  static constexpr int kTotal = kSlabs * kBoxesPerSlab;

  DEVICE void stage(const Sums& sums, int tile_p, int tile_q) {
#pragma unroll
    for (int first = 0; first < kTotal; first += kBoxes) {
      write_up_to(first ? first : kTotal);
      wait_for_buffer();
#pragma unroll
      for (int box = first; box < first + kBoxes && box < kTotal; ++box)
        boxes[box - first].fill(sums[box / kBoxesPerSlab] + box % kBoxesPerSlab * (kBoxColumns / 2));
      keep_order();
      cute::tma_store_fence();  // TMA reads through another proxy than the lanes wrote
      __syncwarp();
      p = tile_p, q = tile_q, next = first;
    }
  }

  DEVICE void write_up_to(int end) {
    if (next >= end) return;
    if (!params.out_by_tma) {
#pragma unroll 1
      for (int box = next; box < end; ++box) boxes[box % kBoxes].write_by_lanes(params, row_of(box), column_of(box), params.p_size);
    } else if (lane_index() == 0 && params.debug != 1) {
#pragma unroll 1
      for (int box = next; box < end; ++box) write_by_tma(box);
      cute::tma_store_arrive();
    }
    next = end;
  }

  DEVICE void write_some(int count) {
    if (!params.out_by_tma || next == kTotal) return;
    int end = min(next + count, kTotal);
    if (lane_index() == 0) {
#pragma unroll 1
      for (int box = next; box < end; ++box) write_by_tma(box);
      cute::tma_store_arrive();
    }
    next = end;
  }

  // Until TMA has read the boxes they may be neither refilled nor given up. Lane 0 issued the writes.
  DEVICE void wait_for_buffer() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  DEVICE int row_of(int box) { return p + warp_row(warp, box / kBoxesPerSlab); }
  DEVICE int column_of(int box) { return q + box % kBoxesPerSlab * kBoxColumns; }
  DEVICE void write_by_tma(int box) { boxes[box % kBoxes].write_by_tma(params, row_of(box), column_of(box)); }
};
