// The forward pass and the input gradient are one computation: each result cell gathers source cells through some of
// the filter's taps. Forward, every cell uses every tap. In a strided input gradient, the cells with the same position
// modulo the stride, a phase, use the same few taps. A dead phase has none, and its cells are zero.
#pragma once
#include <kernels/kit/common.cuh>

// Cell j of a phase is result position first_cell + j * result_step. Through its tap t, which is the filter's
// first_tap + t * tap_step, it reads source position origin + j * source_step + t * tap_distance.
struct WalkAxis {
  int source_size, result_size, kernel, before, dilation;
  int source_step, result_step, tap_step, tap_distance;
  Divisor cells, phases;
  Divisor most_taps, fewer_taps;  // live phases differ by one tap at most
};

template <int RANK> struct Phase {
  int first_cell[RANK], first_tap[RANK], origin[RANK];
  Divisor taps[RANK];
  int tap_count = 1;

  // The only phase of the forward pass.
  DEVICE Phase(const WalkAxis (&axes)[RANK]) {
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      first_cell[a] = first_tap[a] = 0, origin[a] = -axes[a].before, taps[a] = axes[a].most_taps;
      tap_count *= axes[a].kernel;
    }
  }

  // A phase of the input gradient. Each block works its own out, so their number has no limit.
  DEVICE Phase(const WalkAxis (&axes)[RANK], int index) {
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const WalkAxis& axis = axes[a];
      first_cell[a] = axis.phases.peel(index);
      const int padded = first_cell[a] + axis.before, candidates = min(axis.tap_step, axis.kernel);
      int tap = 0;
      while (tap < candidates && (padded - tap * axis.dilation) % axis.result_step) ++tap;
      first_tap[a] = tap, origin[a] = tap < candidates ? (padded - tap * axis.dilation) / axis.result_step : 0;
      taps[a] = tap + (axis.most_taps.value - 1) * axis.tap_step < axis.kernel ? axis.most_taps : axis.fewer_taps;
      tap_count *= tap < candidates ? taps[a].value : 0;
    }
  }

  // The result's pixel for row `cell` of this phase's product, or -1 where the last stride overhangs the image.
  DEVICE int result_pixel(const WalkAxis (&axes)[RANK], int cell) const {
    u32 pixel = 0, pitch = 1;
    bool inside = true;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const u32 position = first_cell[a] + u32(axes[a].cells.peel(cell)) * axes[a].result_step;
      inside &= position < u32(axes[a].result_size);
      pixel += position * pitch, pitch *= axes[a].result_size;
    }
    return inside ? int(pixel + cell * pitch) : -1;
  }
};
