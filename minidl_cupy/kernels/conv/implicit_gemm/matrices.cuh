// The operands of the implicit GEMM: matrices with matmul::DenseMatrix's interface that exist only as index arithmetic.
//
// Fprop and dgrad are one computation: each pixel of the result gathers pixels of the source through some of the
// filter's taps. In fprop every pixel uses every tap. In a strided dgrad, the pixels with the same position modulo the
// stride, a phase, use the same few taps. A dead phase has none, and its pixels are zero.
#pragma once
#include <kernels/matmul/multistage.cuh>

namespace conv::implicit_gemm {

// Point j of a phase is result position first_position + j * result_step. Through its tap t, which is the filter's
// first_tap + t * tap_step, it reads source position origin + j * source_step + t * tap_distance.
struct WalkAxis {
  int source_size, result_size, kernel, before, dilation;
  int source_step, result_step, tap_step, tap_distance;
  FastDivmod points, phases;
  FastDivmod most_taps, fewer_taps;  // live phases differ by one tap at most
};

template <int RANK> struct Phase {
  int first_position[RANK], first_tap[RANK], origin[RANK];
  FastDivmod taps[RANK];
  int tap_count = 1;

  // The only phase of fprop.
  DEVICE Phase(const WalkAxis (&axes)[RANK]) {
    UNROLLED for (int a = 0; a < RANK; ++a) {
      first_position[a] = first_tap[a] = 0, origin[a] = -axes[a].before, taps[a] = axes[a].most_taps;
      tap_count *= axes[a].kernel;
    }
  }

  // A phase of dgrad. Each block works its own out, so their number has no limit.
  DEVICE Phase(const WalkAxis (&axes)[RANK], int index) {
    UNROLLED for (int a = RANK - 1; a >= 0; --a) {
      const WalkAxis& axis = axes[a];
      first_position[a] = axis.phases.divmod(index);
      const int padded = first_position[a] + axis.before, candidates = min(axis.tap_step, axis.kernel);
      int tap = 0;
      while (tap < candidates && (padded - tap * axis.dilation) % axis.result_step) ++tap;
      const bool is_live = tap < candidates;
      first_tap[a] = tap, origin[a] = is_live ? (padded - tap * axis.dilation) / axis.result_step : 0;
      taps[a] = tap + (axis.most_taps.value - 1) * axis.tap_step < axis.kernel ? axis.most_taps : axis.fewer_taps;
      tap_count *= is_live ? taps[a].value : 0;
    }
  }
};

// The result's pixel for a point of a phase, or -1 where the last stride overhangs the image.
template <int RANK, class Position> DEVICE int result_pixel(const WalkAxis (&axes)[RANK], const Position* first_position, int point) {
  u32 pixel = 0, pitch = 1;
  bool inside = true;
  UNROLLED for (int a = RANK - 1; a >= 0; --a) {
    const u32 position = first_position[a] + u32(axes[a].points.divmod(point)) * axes[a].result_step;
    inside &= position < u32(axes[a].result_size);
    pixel += position * pitch, pitch *= axes[a].result_size;
  }
  return inside ? int(pixel + point * pitch) : -1;
}

// A row for each point of the phase, a column for each (tap, channel). Padding lies outside.
template <class T, int RANK> struct Im2colMatrix {
  struct Row { u32 pixel, position[RANK]; };
  struct Column { u32 pixel, position[RANK], channel; };
  const T* data;  // at the group's first channel
  u32 pitch;      // of a pixel
  const FastDivmod& channels;
  const WalkAxis (&axes)[RANK];
  const Phase<RANK>& phase;

  DEVICE Row row(int index) const {
    Row row = {};
    u32 pixels = 1;
    UNROLLED for (int a = RANK - 1; a >= 0; --a) {
      row.position[a] = phase.origin[a] + axes[a].points.divmod(index) * axes[a].source_step;
      row.pixel += row.position[a] * pixels, pixels *= axes[a].source_size;
    }
    row.pixel += index * pixels;
    return row;
  }
  DEVICE Column column(int index) const {
    Column column = {};
    column.channel = channels.divmod(index);
    u32 pixels = 1;
    UNROLLED for (int a = RANK - 1; a >= 0; --a) {
      column.position[a] = u32(a ? phase.taps[a].divmod(index) : index) * axes[a].tap_distance;
      column.pixel += column.position[a] * pixels, pixels *= axes[a].source_size;
    }
    return column;
  }
  DEVICE bool inside(const Row& row, const Column& column) const {
    bool inside = true;
    UNROLLED for (int a = 0; a < RANK; ++a) inside &= row.position[a] + column.position[a] < u32(axes[a].source_size);
    return inside;
  }
  DEVICE u32 line(const Row& row, const Column& column) const { return row.pixel + column.pixel; }
  DEVICE u32 within(const Column& column) const { return column.channel; }
};

// The filter as dgrad sees it: a row for each (tap of the phase, output channel), a column for each input channel.
// It is read where it lies, with no repacking.
template <class T, int RANK> struct DgradFilterMatrix {
  using Row = int;
  using Column = int;
  const T* data;  // at the group's first output channel
  int pitch, filter_taps;
  const FastDivmod& out_channels;
  const WalkAxis (&axes)[RANK];
  const Phase<RANK>& phase;

  DEVICE Row row(int index) const {
    int row = out_channels.divmod(index) * filter_taps, taps = 1;
    UNROLLED for (int a = RANK - 1; a >= 0; --a) {
      row += (phase.first_tap[a] + (a ? phase.taps[a].divmod(index) : index) * axes[a].tap_step) * taps;
      taps *= axes[a].kernel;
    }
    return row;
  }
  DEVICE Column column(int index) const { return index; }
  DEVICE bool inside(Row, Column) const { return true; }
  DEVICE int line(Row row, Column) const { return row; }
  DEVICE int within(Column column) const { return column; }
};
}  // namespace conv::implicit_gemm
