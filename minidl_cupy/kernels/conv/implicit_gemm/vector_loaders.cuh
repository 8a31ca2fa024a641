// The implicit GEMM's loaders for the interleaved loop. They have the interface of matmul/vector_loaders.cuh.
//
// In fprop and dgrad a thread keeps its points for all of K, and looks its tap up in a table at each K tile. Each tap of
// each axis has a bit. A point marks those that fall in the padding, and a tap its own, so a load takes a single test.
#pragma once
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/kit/scheduler.cuh>
#include <kernels/matmul/vector_loaders.cuh>

namespace conv::implicit_gemm {

using matmul::Source, matmul::VectorCopies, matmul::Window;

constexpr int MAX_TAPS = 160, MAX_PHASES = 64, AXIS_TAPS = 31;  // the last is for all axes together
constexpr u32 PAST_THE_END = 0x80000000;

// A phase's taps end with one that is PAST_THE_END, and whose `filter_tap` is negative.
struct alignas(8) Tap { int pixel; u32 bits; };
struct PhaseTaps { u16 first, last, first_position[3]; };

// Tap t of point j reads inside the source if t * dilation is at least `first - j * step`, by less than `length`.
struct Reach {
  int first, step, length;
  FastDivmod dilation;

  // The taps that do, as a range and as a bit for each.
  DEVICE KRange range(int point, int taps) const {
    const auto below = [&](int limit) { return min(dilation.divide(max(limit + dilation.value - 1, 0)), taps); };
    return {below(first - point * step), below(first - point * step + length)};
  }
  DEVICE u32 inside(int point, int taps) const {
    const KRange live = range(point, taps);
    return (1u << live.end) - 1 ^ (1u << live.begin) - 1;
  }
};

template <int RANK> struct TapTable {
  WalkAxis axes[RANK];
  FastDivmod channels;    // of one group of the source
  Reach reaches[RANK];
  PhaseTaps phases[MAX_PHASES];
  short filter_taps[MAX_TAPS];
  Tap taps[MAX_TAPS];

  struct Place { int tap, channel; };
  DEVICE Place place_of(int k, int first_tap, int last_tap) const {
    const int channel = channels.divmod(k);
    return {min(first_tap + k, last_tap), channel};
  }

  // The outermost axis's taps that some of these points need. Each point must have one.
  DEVICE KRange outer_taps(int first_point, int last_point) const {
    UNROLLED for (int a = RANK - 1; a > 0; --a) first_point = axes[a].points.divide(first_point), last_point = axes[a].points.divide(last_point);
    const KRange top = reaches[0].range(axes[0].points.divmod(first_point), axes[0].kernel);
    const KRange bottom = reaches[0].range(axes[0].points.divmod(last_point), axes[0].kernel);
    const bool in_one_sample = first_point == last_point;
    return {in_one_sample ? min(top.begin, bottom.begin) : 0, in_one_sample ? max(top.end, bottom.end) : axes[0].kernel};
  }
};

// A row for each point, and K along (tap, channel).
template <class BlockMma, int RANK, int ROWS> struct Im2colLoader : VectorCopies<BlockMma, ROWS, false> {
  using Copies = VectorCopies<BlockMma, ROWS, false>;
  using T = typename BlockMma::T;
  struct Row { int pixel; u32 padding; };

  const TapTable<RANK>& table;
  const int pitch_bytes;
  const T* data;
  int k, first_tap, last_tap;
  typename TapTable<RANK>::Place place;
  Row rows[Copies::OWN_ROWS];
  const char* in_pixel_0;
  u32 tap_bits;

  DEVICE Im2colLoader(const TapTable<RANK>& table, int pitch) : table(table), pitch_bytes(pitch * sizeof(T)) {}

  DEVICE Row row_of(int point) const {
    u32 inside = 0;
    int pixel = 0, pixels = 1, bit = 0;
    UNROLLED for (int a = RANK - 1; a >= 0; --a) {
      const WalkAxis& axis = table.axes[a];
      const int position = axis.points.divmod(point);
      inside |= table.reaches[a].inside(position, axis.kernel) << bit, bit += axis.kernel;
      pixel += position * axis.source_step * pixels, pixels *= axis.source_size;
    }
    return {pixel + point * pixels, ~inside};
  }
  // Threads that load the same rows share the work on them.
  DEVICE void aim(const T* source, const PhaseTaps& phase, Window window) {
    constexpr int SHARERS = Copies::ACROSS;
    const int sharer = threadIdx.x % SHARERS, point = window.mn_begin + Copies::first_row() + sharer * Copies::ROW_STEP;
    UNROLLED for (int first = 0; first < Copies::OWN_ROWS; first += SHARERS) {
      Row own = row_of(point + first * Copies::ROW_STEP);
      if (u32(point + first * Copies::ROW_STEP) >= u32(window.mn_end)) own.padding = ~0u;
      UNROLLED for (int r = 0; r < SHARERS && first + r < Copies::OWN_ROWS; ++r) rows[first + r] = shuffle(own, lane_index() - sharer + r);
    }
    data = source, first_tap = phase.first, last_tap = phase.last;
    seek(window.k_begin + Copies::first_column());
  }
  DEVICE void seek(int index) {
    place = table.place_of(k = index, first_tap, last_tap);
    const Tap tap = table.taps[place.tap];
    in_pixel_0 = stepped(stepped(data, place.channel, sizeof(T)), tap.pixel, pitch_bytes), tap_bits = tap.bits;
  }
  DEVICE void advance() { seek(k + Copies::TILE_K); }
  DEVICE Source source(int r, int) const { return {stepped(in_pixel_0, rows[r].pixel, pitch_bytes), !(rows[r].padding & tap_bits)}; }
};

// As DgradFilterMatrix.
template <class BlockMma, int RANK> struct DgradFilterLoader : VectorCopies<BlockMma, BlockMma::TILE_N, true> {
  using Copies = VectorCopies<BlockMma, BlockMma::TILE_N, true>;
  using T = typename BlockMma::T;

  const TapTable<RANK>& table;
  const int pitch_bytes, filter_taps;
  const T* data;
  int k, first_tap, last_tap, mn_left, rows[Copies::OWN_ROWS];  // a row past the end of K is -1

  DEVICE DgradFilterLoader(const TapTable<RANK>& table, int pitch, int taps) : table(table), pitch_bytes(pitch * sizeof(T)), filter_taps(taps) {}
  DEVICE void aim(const T* filter, const PhaseTaps& phase, Window window) {
    const int mn = window.mn_begin + Copies::first_column();
    data = filter + mn, mn_left = window.mn_end - mn, first_tap = phase.first, last_tap = phase.last;
    seek(window.k_begin + Copies::first_row());
  }
  DEVICE void seek(int index) {
    k = index;
    UNROLLED for (int r = 0; r < Copies::OWN_ROWS; ++r) {
      const auto place = table.place_of(k + r * Copies::ROW_STEP, first_tap, last_tap);
      const int tap = table.filter_taps[place.tap];
      rows[r] = opaque(place.channel * filter_taps + tap | tap >> 31);
    }
  }
  DEVICE void advance() { seek(k + Copies::TILE_K); }
  DEVICE Source source(int r, int c, int later_taps = 0) const {
    return {stepped(data, rows[r] + later_taps, pitch_bytes) + c * Copies::ACROSS * 16, rows[r] >= 0 && c * Copies::COLUMN_STEP < mn_left};
  }
};

// For wgrad: K runs down the points, and a thread keeps its columns of (tap, channel).
template <class BlockMma, int RANK> struct TransposedIm2colLoader : VectorCopies<BlockMma, BlockMma::TILE_N, true> {
  using Copies = VectorCopies<BlockMma, BlockMma::TILE_N, true>;
  using Matrix = Im2colMatrix<typename BlockMma::T, RANK>;

  const Matrix matrix;
  const int pitch_bytes = matrix.pitch * sizeof(*matrix.data);
  int k, k_end;
  typename Matrix::Row rows[Copies::OWN_ROWS];
  typename Matrix::Column columns[Copies::OWN_COLUMNS];
  const char* in_pixel_0[Copies::OWN_COLUMNS];

  DEVICE TransposedIm2colLoader(const Matrix& matrix) : matrix(matrix) {}
  DEVICE void aim(const typename BlockMma::T* data, Window window) {
    UNROLLED for (int c = 0; c < Copies::OWN_COLUMNS; ++c) {
      const int column = window.mn_begin + Copies::first_column() + c * Copies::COLUMN_STEP;
      columns[c] = matrix.column(column);
      if (column >= window.mn_end) columns[c].position[0] = PAST_THE_END;
      in_pixel_0[c] = stepped(data + columns[c].channel, columns[c].pixel, pitch_bytes);
    }
    k_end = window.k_end, seek(window.k_begin + Copies::first_row());
  }
  DEVICE void seek(int index) {
    k = index;
    UNROLLED for (int r = 0; r < Copies::OWN_ROWS; ++r) rows[r] = matrix.row(k + r * Copies::ROW_STEP);
  }
  DEVICE void advance() { seek(k + Copies::TILE_K); }
  DEVICE Source source(int r, int c) const {
    return {stepped(in_pixel_0[c], rows[r].pixel, pitch_bytes), (k + r * Copies::ROW_STEP < k_end) & matrix.inside(rows[r], columns[c])};
  }
};
}  // namespace conv::implicit_gemm
