// The quantizers' argument, and the forming of scales, as `QuantizeRequest.write_scales` defines it.
#pragma once

#include "convert/rounding.cuh"
#include "convert/shifted.cuh"

// The host reads this definition to pack it. The fields that a plan fixes come first. Rows and columns are
// always the source's, and strides are in elements.
struct Params {
  long long rows, columns, source_pitch, source_step;
  long long first_pitch, first_row_stride, first_column_stride, first_preset_row_stride, first_preset_column_stride;
  long long second_pitch, second_row_stride, second_column_stride, second_preset_row_stride, second_preset_column_stride;
  long long second_partials;  // where the second result's start
  unsigned long long columns_inverse, across_inverse, lanes_inverse;  // see division.cuh
  int dense;                  // as in `Source`
  int has_preset, preset_is_amax, power_of_two;
  float amax_limit;
  int across, down;                  // the segments, blocks or tiles in the matrix
  int lanes, peers;                  // the threads across a segment or a strip, and the blocks under one scale
  int finders_across, finders_down;  // tiles.cuh: the blocks of `Maxima`
  int most_slots;                    // tiles.cuh: more partial maxima than this go through `Fold`
  int rows_ahead;                    // segments.cuh: the distance of its prefetch
  int span_rows;                     // spans.cuh: the rows of a block
  int blocks;                        // this task's share of the launch
  int defers_next;                   // the next kernel may start only after this one's wait
  int source_is_ready;               // the previous kernel did so, and writes nothing of the source
  float preset_number;
  const float* preset;  // null if it is a number
  const char* source;
  unsigned* partials;
  char* first_data;
  float* first_scales;
  char* second_data;
  float* second_scales;
};

// The condition always holds. It makes the compiler fetch the parameters and form the `addresses` before the wait,
// where that costs nothing.
template <class... Pointers>
DEVICE void wait_for_inputs(const Params& p, Pointers... addresses) {
  const unsigned options = p.has_preset | p.power_of_two | __float_as_uint(p.amax_limit);
  if ((reinterpret_cast<unsigned long long>(addresses) | ... | options) != 0) wait_for_previous_kernel();
  if (p.defers_next) let_next_kernel_start();
}

// One of the two results.
struct Result {
  char* data;
  float* scales;
  long long pitch, row_stride, column_stride, preset_row_stride, preset_column_stride;

  DEVICE static Result first(const Params& p) {
    return {p.first_data, p.first_scales, p.first_pitch, p.first_row_stride, p.first_column_stride,
            p.first_preset_row_stride, p.first_preset_column_stride};
  }
  DEVICE static Result second(const Params& p) {
    return {p.second_data, p.second_scales, p.second_pitch, p.second_row_stride, p.second_column_stride,
            p.second_preset_row_stride, p.second_preset_column_stride};
  }
};

constexpr int kWhole = 0;  // as a block's side

// What is known of a result when it is compiled: which of the two it is, its format, the sides of its blocks, whether
// it lies across the source, and whether its rows start at multiples of a chunk.
template <int index, int format, int height, int width, bool transposed, bool aligned>
struct Output {
  static constexpr int kIndex = index, kFormat = format, kHeight = height, kWidth = width;
  static constexpr bool kTransposed = transposed, kAligned = aligned;
  using Format = Fp8<format>;

  DEVICE static Result result(const Params& p) { return index == 0 ? Result::first(p) : Result::second(p); }
};

// The scale over one element of the source.
template <class Output>
struct Scale {
  const Params& p;
  bool inside, owned;  // the first element of a block owns its scale
  float* target;
  long long preset_index;

  template <int kSide>
  DEVICE static long long block_of(unsigned long long place) {
    if constexpr (kSide == kWhole) return 0;
    else return place / kSide;
  }

  DEVICE Scale(const Params& p, long long row, long long column) : p(p) {
    const Result result = Output::result(p);
    const long long down = block_of<Output::kHeight>(row), across = block_of<Output::kWidth>(column);
    inside = row < p.rows && column < p.columns;
    owned = inside && down * Output::kHeight == row && across * Output::kWidth == column;
    target = result.scales + down * result.row_stride + across * result.column_stride;
    preset_index = down * result.preset_row_stride + across * result.preset_column_stride;
  }

  DEVICE float preset() const { return p.preset && inside ? p.preset[preset_index] : p.preset_number; }

  // Forms it from a maximum or the preset, stores it, and gives its reciprocal.
  DEVICE float settle(float scale) const {
    if (!p.has_preset || p.preset_is_amax) scale = Output::Format::scale_for(scale, p.amax_limit);
    constexpr unsigned kExponent = 0x7F800000;
    unsigned bits = __float_as_uint(scale);
    if (p.power_of_two && (bits & kExponent) != kExponent) scale = __uint_as_float((bits + 0x007FFFFF) & kExponent);
    if (owned) *target = scale;
    return 1.f / scale;
  }
};
