// What the three passes of attention do with a warpgroup's 64 x TILE_N scores.
//
// The rows of the scores are *resident* in shared memory for a whole work tile, and their columns are *streamed* past.
// Rows are queries and columns are keys, or the other way round if BY_KEYS.
#pragma once
#include <kernels/kit/pipelines.cuh>
#include <kernels/kit/tiles.cuh>

namespace attention {

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }

// An operand with the axes (batch, head, row, column). A step is 1, or 0 where it is broadcast.
struct Source {
  TensorMap map;
  int row_step, head_step, batch_step;
};
template <class T> struct Target {
  T* data;
  i64 batch_stride, head_stride, row_stride, column_stride;

  DEVICE T* row(int batch, int head, int index) const { return data + batch * batch_stride + head * head_stride + index * row_stride; }
};
struct Operands {
  Source resident[2], streamed[2], mask;
  const u64* seeds;
  int rows, columns, query_heads, causal;
  FastDivmod group;  // the query heads that share a key head
  float scale, kept_scale;
  u32 dropped_below;
};
// A tile of scores. `head` is that of its rows.
struct Place { int row, column, head, query_head, batch; };

// `merge` over the four lanes that share a row.
template <class Merge> DEVICE float across_row(float value, Merge merge) {
  value = merge(value, shuffle(value, lane_index() ^ 1));
  return merge(value, shuffle(value, lane_index() ^ 2));
}
DEVICE float row_sum(float value) { return across_row(value, [](float a, float b) { return a + b; }); }
template <class Value, int COUNT> DEVICE void pin_all(Value (&values)[COUNT]) {
  UNROLLED for (int i = 0; i < COUNT; ++i) pin_register(values[i]);
}
// ptxas lifts a wait for wgmmas above the arithmetic that should overlap them, unless a branch lies between. Waiting
// again for a stage that is full already is such a branch.
DEVICE void end_arithmetic(const TmaPipeline& streamed) { streamed.consumer_wait(); }

// WIDTH is the head size, rounded up to 32. TMA fills what overhangs an operand with zeros.
template <class Element, int WIDTH, int WARPGROUPS, int COLUMNS, bool TRANSPOSED, bool HAS_MASK, bool HAS_DROPOUT> struct Tiles {
  using T = Element;
  static constexpr bool BY_KEYS = TRANSPOSED, MASKED = HAS_MASK, DROPS = HAS_DROPOUT;
  static constexpr int CONSUMERS = WARPGROUPS, TILE_M = CONSUMERS * WGMMA_M, TILE_N = COLUMNS;
  // A tile is cut into panels, whose rows are as long as a swizzle's.
  static constexpr int PANEL = WIDTH <= 32 ? 32 : 64, PITCH = 2 * PANEL, PANELS = (WIDTH + PANEL - 1) / PANEL;
  static constexpr int RESIDENT_BYTES = PANELS * TILE_M * PITCH, STREAMED_BYTES = PANELS * TILE_N * PITCH;
  static constexpr int MASK_ROWS = BY_KEYS ? TILE_N : TILE_M, MASK_PANELS = BY_KEYS ? CONSUMERS : (TILE_N + 63) / 64;
  static constexpr int MASK_AT = 2 * STREAMED_BYTES, STAGE_BYTES = MASK_AT + MASKED * MASK_PANELS * MASK_ROWS * ROW_BYTES;
  static constexpr int SCORES = TILE_N / 2, SUMS = WIDTH / 2, K_STEPS = WIDTH / 16;
  using Scores = float[SCORES];
  using Sums = float[SUMS];
  using Weights = u32[TILE_N / 16][4];  // scores, rounded to be the A of a product

  // ---- Loads, by the producer

  template <int ROWS, int COUNT = PANELS, int STEP = PANEL>
  static DEVICE void load(const Source& source, u32 target, u32 barrier, int batch, int head, int row, int column = 0) {
    UNROLLED for (int panel = 0; panel < COUNT; ++panel) {
      const int at[] = {column + panel * STEP, row * source.row_step, head * source.head_step, batch * source.batch_step};
      tma_load(target + panel * ROWS * STEP * 2, source.map, barrier, at);
    }
  }
  static DEVICE void load_stage(const Operands& p, u32 stage, u32 barrier, const Place& at) {
    const int head = BY_KEYS ? at.query_head : p.group.divide(at.head);
    UNROLLED for (int i = 0; i < 2; ++i) load<TILE_N>(p.streamed[i], stage + i * STREAMED_BYTES, barrier, at.batch, head, at.column);
    const int query = BY_KEYS ? at.column : at.row, key = BY_KEYS ? at.row : at.column;
    if constexpr (MASKED) load<MASK_ROWS, MASK_PANELS, 64>(p.mask, stage + MASK_AT, barrier, at.batch, at.query_head, query, key);
  }

  // ---- Products. Each is one group of wgmmas, and `resident` is the address of the warpgroup's own rows.

  static DEVICE u64 descriptor(u32 address, u32 leading_bytes = 16) {
    constexpr u32 STRIDE = 8 * PITCH >> 4, SWIZZLE = (PITCH == ROW_BYTES ? 1u : 2u) << 30;
    return u64(STRIDE | SWIZZLE) << 32 | u32(make_descriptor(address, leading_bytes));
  }
  // scores = resident * streamed^T
  static DEVICE void multiply(Scores& scores, u32 resident, u32 streamed) {
    const u64 a = descriptor(resident), b = descriptor(streamed);
    const auto along = [](int k, int rows) { return k / PANEL * rows * PITCH + k % PANEL * 2; };
    wgmma_fence();
    wgmma<T, false, false, false>(scores, a, b);
    UNROLLED for (int k = 16; k < WIDTH; k += 16)
      wgmma<T, false, false>(scores, advance_descriptor(a, along(k, TILE_M)), advance_descriptor(b, along(k, TILE_N)));
    wgmma_commit();
  }
  // sums += weights * streamed
  static DEVICE void accumulate(Sums& sums, const Weights& weights, u32 streamed) {
    const u64 b = descriptor(streamed, TILE_N * PITCH);
    wgmma_fence();
    UNROLLED for (int k = 0; k < TILE_N / 16; ++k) wgmma_from_registers<T>(sums, weights[k], advance_descriptor(b, 16 * k * PITCH));
    wgmma_commit();
  }
  static DEVICE void round(Weights& weights, Scores& scores) {
    pin_all(scores);  // or they might be rounded while the last weights are in flight
    UNROLLED for (int i = 0; i < SCORES; i += 2) weights[i / 8][i / 2 % 4] = pack<T>(scores[i], scores[i + 1]);
    UNROLLED for (int k = 0; k < TILE_N / 16; ++k) pin_all(weights[k]);
  }

  // ---- Scores

  static DEVICE int own_row(const Place& at, int half) { return at.row + wgmma_warp_row() + accumulator_row(2 * half, lane_index()); }
  static DEVICE int own_column(const Place& at) { return at.column + accumulator_column(0, lane_index()); }
  static DEVICE Vector<float, 8> widened(const u32 (&four)[4]) { return convert<float>(bit_cast<Vector<T, 8>>(four)); }

  // Scales the scores and adds the mask, if there is one. Those that are past the end, or in the future, become -inf.
  static DEVICE void mask(Scores& scores, const Operands& p, u32 stage, const Place& at) {
    if constexpr (MASKED) {
      const int lane = lane_index(), m = threadIdx.x / WARP * MMA_M + matrix_row<true>(lane / 8);
      UNROLLED for (int k = 0; k < TILE_N / 16; ++k) {
        const int n = 16 * k + 8 * matrix_half<true>(lane / 8), query = ((BY_KEYS ? n : m) + lane % 8) * p.mask.row_step, key = BY_KEYS ? m : n;
        u32 four[4];
        ldmatrix<BY_KEYS>(four, stage + MASK_AT + key / 64 * MASK_ROWS * ROW_BYTES + SwizzledTile<T, MASK_ROWS, 64>::offset(query, key % 64));
        const Vector<float, 8> added = widened(four);
        UNROLLED for (int i = 0; i < 8; ++i) scores[8 * k + i] = fmaf(scores[8 * k + i], p.scale, added[i]);
      }
    }
    const auto hide = [&](auto is_hidden) {
      UNROLLED for (int i = 0; i < SCORES; ++i)
        scores[i] = is_hidden(accumulator_column(i, 0), own_row(at, i / 2 % 2) - own_column(at)) ? minus_infinity() : scores[i];
    };
    if (at.column + TILE_N > p.columns) hide([&](int column, int) { return column >= p.columns - own_column(at); });
    if (p.causal && (BY_KEYS ? at.column < at.row + WGMMA_M : at.column + TILE_N > at.row))
      hide([](int column, int diagonal) { return BY_KEYS ? column < diagonal : column > diagonal; });
  }

  // A row's scores are taken relative to a shift. Without a mask that is in units of ln 2, which leaves one FMA for each
  // score. With one it is in the mask's units, since a mask may hold the lowest finite number. Such a shift would
  // swallow the logarithm of the row's sum, which is therefore kept apart, as `rest`, in units of ln 2.
  static DEVICE float shift_of_score(float score, const Operands& p) { return MASKED ? score : score * (p.scale * LOG2_E); }
  static DEVICE float shift_of_logarithm(float logarithm) { return MASKED ? logarithm : logarithm * LOG2_E; }
  static DEVICE float exp_of_shift(float shift) { return fast_exp2(MASKED ? shift * LOG2_E : shift); }
  static DEVICE float exp_of_score(float score, float shift, float rest, const Operands& p) {
    return fast_exp2(MASKED ? fmaf(score - shift, LOG2_E, -rest) : fmaf(score, p.scale * LOG2_E, -shift));
  }

  // Returns is_kept(i) for the thread's scores: the hash that the primitive defines.
  static DEVICE auto dropout(const Operands& p, const Place& at) {
    constexpr u32 GOLDEN = 0x9E3779B9;
    const u64 seed = DROPS ? p.seeds[at.batch * p.query_heads + at.query_head] : 0;
    const u32 down = BY_KEYS ? GOLDEN : GOLDEN * p.columns, across = BY_KEYS ? GOLDEN * p.rows : GOLDEN;
    const u32 first = u32(seed) + own_row(at, 0) * down + own_column(at) * across, salt = seed >> 32, least = p.dropped_below;
    return [=](int i) {
      u32 bits = first + accumulator_row(i, 0) * down + accumulator_column(i, 0) * across;
      bits = (bits ^ bits >> 16 ^ salt) * 0x7FEB352D;
      return !DROPS || (bits ^ bits >> 15) * 0x846CA68B >= least;
    };
  }

  // ---- A warp's own 16 rows of a resident tile

  // Where this lane points ldmatrix or stmatrix, for the accumulators of columns 16 k to 16 k + 15.
  static DEVICE int fragment_offset(int k) {
    const int lane = lane_index(), row = wgmma_warp_row() + matrix_row<true>(lane / 8) + lane % 8;
    const int first = opaque(SwizzledTile<T, TILE_M, PANEL>::offset(row, 8 * matrix_half<true>(lane / 8)));
    return 16 * k / PANEL * TILE_M * PITCH + (first ^ 32 * k % PITCH);
  }
  // Results take the place of those rows, which no other warp reads.
  static DEVICE void lay_out(const Sums& sums, const float (&factors)[2], u32 resident) {
    UNROLLED for (int k = 0; k < K_STEPS; ++k) {
      const auto pair = [&](int i) { return pack<T>(sums[8 * k + 2 * i] * factors[i % 2], sums[8 * k + 2 * i + 1] * factors[i % 2]); };
      stmatrix<false>(resident + fragment_offset(k), {pair(0), pair(1), pair(2), pair(3)});
    }
  }
};
}  // namespace attention
