// The kernel for few rows. The weight is mma.sync's 16-row operand and goes from memory straight to
// registers; a block's warps take turns along K, and their sums are added in shared memory.
//
// A lane loads 16 consecutive bytes where the instruction expects four groups of 4. Both operands are
// so permuted alike within 64 of K, which leaves their product as it is.
#include "sm89/epilogue.cuh"

constexpr int kSlabs = kTileN / 16, kStrips = kTileM / 8;  // of the weight, and of the activation
constexpr int kRun = 4 * kChunk;                           // of K, that four lanes load from one row
constexpr int kRuns = kTileK / kRun;
constexpr int kBatch = BATCH;  // blocks of K that a warp has in flight

// The weight is read once, so it leaves L1 to the activation.
DEVICE uint4 load_once(const char* source) {
  uint4 bits;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(source));
  return bits;
}

// A lane's share of one block of K. What lies past the end of K is zero.
struct Fragments {
  uint4 weight[kRuns][kSlabs][2], activation[kRuns][kStrips];
  float weight_scale[kSpans][kSlabs][2], activation_scale[kSpans][kStrips][2];

  DEVICE void load(const Params& x, Corner corner, int k) {
    Side a = a_side(x), b = b_side(x);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      int offset = k + run * kRun + threadIdx.x % 4 * kChunk;
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const char* source = b.row_start(corner.n + 8 * i + sum_row(0)) + offset;
        weight[run][i / 2][i % 2] = offset < x.k ? load_once(source) : uint4{};
      }
#pragma unroll
      for (int j = 0; j < kStrips; ++j) {
        const char* source = a.row_start(corner.m + 8 * j + sum_row(0)) + offset;
        activation[run][j] = offset < x.k ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
    }
#pragma unroll
    for (int span = 0; span < kSpans * kBlockScaled; ++span) {
      int at = min(k + span * kSpan, x.k - 1);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) weight_scale[span][i / 2][i % 2] = *b.scale_at(corner.n + 8 * i + sum_row(0), at);
#pragma unroll
      for (int j = 0; j < 2 * kStrips; ++j)
        activation_scale[span][j / 2][j % 2] = *a.scale_at(corner.m + 8 * (j / 2) + sum_column(j), at);
    }
  }

  DEVICE void multiply(int span, int slab, int strip, float (&sums)[4]) const {
    // A span of 32 is what two of a row's four lanes hold, so the other two contribute zeros.
    bool in_span = kSpan >= kRun || threadIdx.x % 4 / 2 == span % 2;
    float short_sums[4] = {};
#pragma unroll
    for (int run = span * kSpan / kRun; run * kRun < (span + 1) * kSpan; ++run) {
      uint4 top = weight[run][slab][0], bottom = weight[run][slab][1];
      uint4 narrow = in_span ? activation[run][strip] : uint4{};
      multiply_add(short_sums, {top.x, bottom.x, top.y, bottom.y}, {narrow.x, narrow.y});
      multiply_add(short_sums, {top.z, bottom.z, top.w, bottom.w}, {narrow.z, narrow.w});
    }
    promote(sums, short_sums, weight_scale[span][slab], activation_scale[span][strip]);
  }
};

// 0 leaves the registers to the assembler, which for the smallest tile with the most scales would spill.
constexpr int kLeastResident = kSpans == 4 && kSlabs * kStrips == 1;

extern "C" __global__ void __launch_bounds__(kThreads, kLeastResident) stream(const __grid_constant__ Params x) {
  extern __shared__ __align__(128) char shared[];
  int warp = threadIdx.x / 32;
  Corner corner = tile_corner(x);

  float sums[kSlabs * kStrips][4] = {};
#pragma unroll 1
  for (int k = warp * kBatch * kTileK; k < x.k; k += kWarps * kBatch * kTileK) {
    Fragments batch[kBatch];
#pragma unroll
    for (int block = 0; block < kBatch; ++block) batch[block].load(x, corner, k + block * kTileK);
#pragma unroll
    for (int span = 0; span < kBatch * kSpans; ++span) {
#pragma unroll
      for (int product = 0; product < kSlabs * kStrips; ++product)
        batch[span / kSpans].multiply(span % kSpans, product / kStrips, product % kStrips, sums[product]);
    }
  }

  SumTile* parts = reinterpret_cast<SumTile*>(shared);
#pragma unroll
  for (int product = 0; product < kSlabs * kStrips; ++product) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      parts[warp][8 * (product % kStrips) + sum_column(i)][16 * (product / kStrips) + sum_row(i)] = sums[product][i];
  }
  finish<kWarps>(x, corner, parts);
}
