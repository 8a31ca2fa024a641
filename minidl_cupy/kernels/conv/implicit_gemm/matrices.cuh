// The operands of the implicit GEMM, as matrices that exist only as address arithmetic. Each resolves a row number
// and a column number once, and then names the element where they cross. Adjacent columns are adjacent in memory.
#pragma once
#include <kernels/conv/implicit_gemm/phase.cuh>

template <class T> struct DenseMatrix {
  using Element = T;
  using Row = int;
  using Column = int;
  const T* data;
  int pitch;

  DEVICE Row row(int index) const { return index; }
  DEVICE Column column(int index) const { return index; }
  DEVICE bool inside(Row, Column) const { return true; }
  DEVICE const T* at(Row row, Column column) const { return data + column + i64(row) * pitch; }
};

// The im2col matrix: a row for each cell of the phase, a column for each (tap, channel). Padding lies outside.
template <class T, int RANK> struct PatchMatrix {
  using Element = T;
  struct Row { u32 pixel, position[RANK]; };
  struct Column { u32 pixel, position[RANK], channel; };
  const T* data;  // at the group's first channel
  int pixel_pitch;
  const Divisor& channels;
  const WalkAxis (&axes)[RANK];
  const Phase<RANK>& phase;

  DEVICE Row row(int index) const {
    Row row = {};
    u32 pitch = 1;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      row.position[a] = phase.origin[a] + axes[a].cells.peel(index) * axes[a].source_step;
      row.pixel += row.position[a] * pitch, pitch *= axes[a].source_size;
    }
    row.pixel += index * pitch;
    return row;
  }
  DEVICE Column column(int index) const {
    Column column = {};
    column.channel = channels.peel(index);
    u32 pitch = 1;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      column.position[a] = (a ? phase.taps[a].peel(index) : index) * axes[a].tap_distance;
      column.pixel += column.position[a] * pitch, pitch *= axes[a].source_size;
    }
    return column;
  }
  DEVICE bool inside(const Row& row, const Column& column) const {
    bool inside = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) inside &= row.position[a] + column.position[a] < u32(axes[a].source_size);
    return inside;
  }
  DEVICE const T* at(const Row& row, const Column& column) const {
    return data + column.channel + u64(row.pixel + column.pixel) * u32(pixel_pitch);
  }
};

// The filter as the input gradient sees it: a row for each (tap of the phase, output channel), a column for each
// input channel. It is read where it lies, with no repacking.
template <class T, int RANK> struct PhaseFilterMatrix {
  using Element = T;
  using Row = int;
  using Column = int;
  const T* data;  // at the group's first output channel
  int in_channels, filter_taps;
  const Divisor& out_channels;
  const WalkAxis (&axes)[RANK];
  const Phase<RANK>& phase;

  DEVICE Row row(int index) const {
    int cell = out_channels.peel(index) * filter_taps, pitch = 1;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      cell += (phase.first_tap[a] + (a ? phase.taps[a].peel(index) : index) * axes[a].tap_step) * pitch;
      pitch *= axes[a].kernel;
    }
    return cell;
  }
  DEVICE Column column(int index) const { return index; }
  DEVICE bool inside(Row, Column) const { return true; }
  DEVICE const T* at(Row row, Column column) const { return data + column + i64(row) * in_channels; }
};
