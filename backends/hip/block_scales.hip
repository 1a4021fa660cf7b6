// The scales that change along K. Each lane loads those of one of its wave's rows, and passes them to the
// lanes that need them. In LDS they would leave no room for a second resident 128 x 128 tile.
#pragma once
#include "common.hip"

// A lane's sums lie in HELD neighbouring rows of each of the operand's fragments.
template <Scales SCALES, int WAVE_ROWS, int HELD>
struct BlockScales {
  static_assert(WAVE_ROWS <= LANES);
  static constexpr int FRAGMENTS = WAVE_ROWS / FRAGMENT;

  const float* lane_scales;
  long long k_stride;
  float stages[STAGES][BLOCKS];
  Quad values[BLOCKS][FRAGMENTS];  // for each of the lane's sums

  INLINE BlockScales(const Side& side, unsigned wave_row)
      : lane_scales(side.scales_of(wave_row + lane() % WAVE_ROWS)), k_stride(side.scale_k_stride) {}

  // Blocks at or past `k_end` sum to zero, and borrow the last one's scale.
  INLINE void prefetch(int stage, unsigned k, unsigned k_end) {
    UNROLL for (int block = 0; block < BLOCKS; ++block)
      stages[stage][block] = lane_scales[smaller(k + block * K_BLOCK, k_end - 1) / K_BLOCK * k_stride];
  }

  INLINE void distribute(int stage) {
    unsigned row = HELD == 1 ? lane() % FRAGMENT : lane() / FRAGMENT * HELD;
    UNROLL for (int block = 0; block < BLOCKS; ++block)
      UNROLL for (int i = 0; i < FRAGMENTS; ++i)
        UNROLL for (int c = 0; c < 4; ++c) {
          int bits = __builtin_bit_cast(int, stages[stage][block]), first = i * FRAGMENT;
          bits = SCALES == Scales::shared ? __builtin_amdgcn_readlane(bits, first)
                                          : __builtin_amdgcn_ds_bpermute(4 * (first + row + c % HELD), bits);
          values[block][i][c] = __builtin_bit_cast(float, bits);
        }
  }

  INLINE Quad of(int block, int fragment) const { return values[block][fragment]; }
};

template <int WAVE_ROWS, int HELD>
struct BlockScales<Scales::epilogue, WAVE_ROWS, HELD> {
  INLINE BlockScales(const Side&, unsigned) {}
  INLINE void prefetch(int, unsigned, unsigned) {}
  INLINE void distribute(int) {}
  INLINE Quad of(int, int) const { return 1; }
};
