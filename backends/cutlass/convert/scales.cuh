// The quantizers' argument, and the forming of scales, as `QuantizeRequest.write_scales` defines it.
#pragma once

#include "convert/rounding.cuh"

// The host reads this definition to pack it. The fields that a plan fixes come first. Rows and columns are
// always the source's, strides are in elements, and a shift is the log2 of a scale's block.
struct Params {
  long long rows, columns, source_pitch, source_step;
  long long first_pitch, first_row_stride, first_column_stride, first_preset_row_stride, first_preset_column_stride;
  long long second_pitch, second_row_stride, second_column_stride, second_preset_row_stride, second_preset_column_stride;
  long long second_partials;  // where the second result's start
  int first_row_shift, first_column_shift, second_row_shift, second_column_shift;
  int has_preset, preset_is_amax, power_of_two;
  float amax_limit;
  int across, down;                // the segments or tiles in the matrix
  int lanes;                       // segments.cuh: the threads that share a segment
  int finders_across, finders_down;  // tiles.cuh: the blocks of `find_maxima`
  float preset_number;
  const float* preset;  // null if it is a number
  const char* source;
  unsigned* partials;
  char* first_data;
  float* first_scales;
  char* second_data;
  float* second_scales;
};

// One of the two results.
struct Result {
  char* data;
  float* scales;
  long long pitch, row_stride, column_stride, preset_row_stride, preset_column_stride;
  int row_shift, column_shift;

  DEVICE static Result first(const Params& p) {
    return {p.first_data, p.first_scales, p.first_pitch, p.first_row_stride, p.first_column_stride,
            p.first_preset_row_stride, p.first_preset_column_stride, p.first_row_shift, p.first_column_shift};
  }
  DEVICE static Result second(const Params& p) {
    return {p.second_data, p.second_scales, p.second_pitch, p.second_row_stride, p.second_column_stride,
            p.second_preset_row_stride, p.second_preset_column_stride, p.second_row_shift, p.second_column_shift};
  }
};

// The scale over one element of the source.
struct Scale {
  const Params& p;
  bool inside, owned;  // the first element of a block owns its scale
  float* target;
  long long preset_index;

  DEVICE Scale(const Params& p, const Result& result, long long row, long long column) : p(p) {
    long long down = row >> result.row_shift, across = column >> result.column_shift;
    inside = row < p.rows && column < p.columns;
    owned = inside && down << result.row_shift == row && across << result.column_shift == column;
    target = result.scales + down * result.row_stride + across * result.column_stride;
    preset_index = down * result.preset_row_stride + across * result.preset_column_stride;
  }

  DEVICE float preset() const { return p.preset && inside ? p.preset[preset_index] : p.preset_number; }

  // Forms it from a maximum or the preset, stores it, and gives its reciprocal.
  template <class Format>
  DEVICE float settle(float scale) const {
    if (!p.has_preset || p.preset_is_amax) scale = Format::scale_for(scale, p.amax_limit);
    constexpr unsigned kExponent = 0x7F800000;
    unsigned bits = __float_as_uint(scale);
    if (p.power_of_two && (bits & kExponent) != kExponent) scale = __uint_as_float((bits + 0x007FFFFF) & kExponent);
    if (owned) *target = scale;
    return 1.f / scale;
  }
};
