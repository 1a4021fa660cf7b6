// Quantizes rows in one read. A segment is a row, or a piece of one, that lies under one scale; a group of
// threads holds it in registers. A group is a part of a warp, or the whole block.
//
// The host defines FIRST_FORMAT, CHUNKS (for each thread) and SCANS: whether each block finds the maximum of the
// whole, contiguous source for itself, which for a small one is quicker than a second launch.
#include "convert/scales.cuh"

DEVICE unsigned scan_source(const Params& p) {
  constexpr int kInFlight = 16 / SOURCE_BYTES;
  const int size = p.rows * p.columns, stride = blockDim.x * kChunk;
  unsigned largest = 0;
  for (int first = threadIdx.x * kChunk; first < size; first += kInFlight * stride) {
    SourceChunk chunks[kInFlight];
    UNROLL for (int i = 0, at = first; i < kInFlight; ++i, at += stride)
      chunks[i] = load_chunk(p.source + at * SOURCE_BYTES, 1, size - at);
    UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
  }
  return largest;
}

DEVICE unsigned largest_of_group(unsigned value, int lanes) {
  __shared__ unsigned of_warps[32];
  value = largest_of_lanes(value, lanes);
  if (lanes <= 32) return value;
  const int lane = threadIdx.x % 32;
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return largest_of_lanes(lane < lanes / 32 ? of_warps[lane] : 0, 32);
}

KERNEL(1024, 1) quantize_segments(const Params p) {
  let_next_kernel_start();  // a GEMM can prefetch its weight meanwhile
  using Format = Fp8<FIRST_FORMAT>;
  const Result result = Result::first(p);
  const unsigned lanes = p.lanes, across = p.across, shift = 31 - __clz(lanes);
  const unsigned segment = lanes > 32 ? blockIdx.x : blockIdx.x * (blockDim.x >> shift) + (threadIdx.x >> shift);
  const unsigned lane = lanes > 32 ? threadIdx.x : threadIdx.x & (lanes - 1);
  const int stride = lanes * kChunk;
  const long long row = segment / across, column = (long long)(segment % across) * (CHUNKS * stride) + lane * kChunk;
  const int count = row < p.rows ? count_inside(column, p.columns, CHUNKS * stride) : 0;
  const long long step = WHOLE_CHUNKS ? 1 : p.source_step;
  const char* source = p.source + (row * p.source_pitch + column * step) * SOURCE_BYTES;
  char* target = result.data + row * result.pitch + column;
  const Scale scale(p, result, row, column);

  wait_for_previous_kernel();
  SourceChunk chunks[CHUNKS];
  UNROLL for (int i = 0; i < CHUNKS; ++i) chunks[i] = load_chunk(source + i * stride * step * SOURCE_BYTES, step, count - i * stride);

  float given;
  if (p.has_preset) {
    given = scale.preset();
  } else {
    unsigned largest = SCANS ? scan_source(p) : 0;
    UNROLL for (const SourceChunk& chunk : chunks) largest = larger_each(largest, chunk);
    given = to_float(largest_of_group(largest_in(largest), lanes));
  }
  const float inverse = scale.settle<Format>(given);
  UNROLL for (int i = 0; i < CHUNKS; ++i)
    store_chunk(target + i * stride, Format::cast(chunks[i], [&](int) { return inverse; }), count - i * stride);
}
