// What the three passes of attention do with a team's scores. A *team* multiplies together: it is a warpgroup
// with wgmma (hopper.cuh), and a warp with mma.sync (mma_sync.cuh).
//
// The rows of the scores are *resident* in shared memory for a whole work tile, and their columns are *streamed* past.
// Rows are queries and columns are keys, or the other way round if BY_KEYS.
#pragma once
#include <kernels/kit/scheduler.cuh>
#include <kernels/kit/tiles.cuh>

namespace attention {

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }

template <class T> struct Target {
  T* data;
  i64 batch_stride, head_stride, row_stride, column_stride;

  DEVICE T* row(int batch, int head, int index) const { return data + batch * batch_stride + head * head_stride + index * row_stride; }
};
// A Source is an operand with the axes (batch, head, row, column), as a block's loads want it.
template <class Source> struct Operands {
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

// HEAD is the head size, rounded up to 32. Loads fill what overhangs an operand with zeros.
template <class Element, int HEAD, class Teams, int COLUMNS, bool TRANSPOSED, bool HAS_MASK, bool HAS_DROPOUT> struct Tiles {
  using T = Element;
  using Team = Teams;
  using Given = Operands<typename Team::Source>;
  static constexpr bool BY_KEYS = TRANSPOSED, MASKED = HAS_MASK, DROPS = HAS_DROPOUT;
  static constexpr int WIDTH = HEAD, TILE_M = Team::COUNT * Team::ROWS, TILE_N = COLUMNS;
  // A tile is cut into panels, whose rows are as long as a swizzle's.
  static constexpr int PANEL = WIDTH <= 32 ? 32 : 64, PITCH = 2 * PANEL, PANELS = (WIDTH + PANEL - 1) / PANEL;
  static constexpr int RESIDENT_BYTES = PANELS * TILE_M * PITCH, STREAMED_BYTES = PANELS * TILE_N * PITCH;
  static constexpr int MASK_ROWS = BY_KEYS ? TILE_N : TILE_M, MASK_PANELS = BY_KEYS ? TILE_M / 64 : (TILE_N + 63) / 64;
  static constexpr int MASK_AT = 2 * STREAMED_BYTES, STAGE_BYTES = MASK_AT + MASKED * MASK_PANELS * MASK_ROWS * ROW_BYTES;
  // A thread has two rows in each of its warp's M fragments. Its scores and sums are listed by (8 columns, row, column).
  static constexpr int FRAGMENTS = Team::FRAGMENTS, OWN_ROWS = 2 * FRAGMENTS, OWN_OF_8 = 2 * OWN_ROWS;
  static constexpr int SCORES = TILE_N / 8 * OWN_OF_8, SUMS = WIDTH / 8 * OWN_OF_8, K_STEPS = WIDTH / 16;
  using Scores = float[SCORES];
  using Sums = float[SUMS];
  using Weights = u32[TILE_N / 16 * FRAGMENTS][4];  // scores, rounded to be the A of a product

  static DEVICE int row_of(int i) { return i / 2 % OWN_ROWS; }
  static DEVICE int column_of(int i) { return i / OWN_OF_8 * 8 + i % 2; }  // from the thread's first on
  // Where the list has element `i` of the eight that a thread holds of M fragment `f` and columns 16 k to 16 k + 15.
  static DEVICE int listed(int k, int f, int i) { return (2 * k + i / 4) * OWN_OF_8 + 4 * f + i % 4; }

  // ---- Products. `resident` is the address of the team's own rows.

  // scores = resident * streamed^T
  static DEVICE void multiply(Scores& scores, u32 resident, u32 streamed) { Team::template multiply<Tiles>(scores, resident, streamed); }
  // sums += weights * streamed
  static DEVICE void accumulate(Sums& sums, const Weights& weights, u32 streamed) { Team::template accumulate<Tiles>(sums, weights, streamed); }
  // Until all products but the last PENDING are done.
  template <int PENDING> static DEVICE void wait() { Team::template wait<PENDING>(); }
  static DEVICE void round(Weights& weights, Scores& scores) {
    pin_all(scores);  // or they might be rounded while the last weights are in flight
    UNROLLED for (int i = 0; i < SCORES; i += 2) {
      const int first = listed(i / 8 / FRAGMENTS, i / 8 % FRAGMENTS, i % 8);
      weights[i / 8][i / 2 % 4] = pack<T>(scores[first], scores[first + 1]);
    }
    UNROLLED for (auto& fragment : weights) pin_all(fragment);
  }

  // ---- Scores

  static DEVICE int own_row(const Place& at, int r) { return at.row + Team::warp_row() + (8 * r + accumulator_row(0, lane_index())); }
  static DEVICE int own_column(const Place& at) { return at.column + accumulator_column(0, lane_index()); }
  static DEVICE Vector<float, 8> widened(const u32 (&four)[4]) { return convert<float>(bit_cast<Vector<T, 8>>(four)); }

  // Scales the scores and adds the mask, if there is one. Those that are past the end, or in the future, become -inf.
  static DEVICE void mask(Scores& scores, const Given& p, u32 stage, const Place& at) {
    if constexpr (MASKED) {
      const int lane = lane_index(), first_m = threadIdx.x / WARP * FRAGMENTS * MMA_M + matrix_row<true>(lane / 8);
      UNROLLED for (int square = 0; square < TILE_N / 16 * FRAGMENTS; ++square) {
        const int k = square / FRAGMENTS, f = square % FRAGMENTS, m = first_m + MMA_M * f;
        const int n = 16 * k + 8 * matrix_half<true>(lane / 8), query = ((BY_KEYS ? n : m) + lane % 8) * p.mask.row_step, key = BY_KEYS ? m : n;
        u32 four[4];
        ldmatrix<BY_KEYS>(four, stage + MASK_AT + key / 64 * MASK_ROWS * ROW_BYTES + SwizzledTile<T, MASK_ROWS, 64>::offset(query, key % 64));
        const Vector<float, 8> added = widened(four);
        UNROLLED for (int i = 0; i < 8; ++i) scores[listed(k, f, i)] = fmaf(scores[listed(k, f, i)], p.scale, added[i]);
      }
    }
    const auto hide = [&](auto is_hidden) {
      UNROLLED for (int i = 0; i < SCORES; ++i)
        scores[i] = is_hidden(column_of(i), own_row(at, row_of(i)) - own_column(at)) ? minus_infinity() : scores[i];
    };
    if (at.column + TILE_N > p.columns) hide([&](int column, int) { return column >= p.columns - own_column(at); });
    if (p.causal && (BY_KEYS ? at.column < at.row + Team::ROWS : at.column + TILE_N > at.row))
      hide([](int column, int diagonal) { return BY_KEYS ? column < diagonal : column > diagonal; });
  }

  // A row's scores are taken relative to a shift. Without a mask that is in units of ln 2, which leaves one FMA for each
  // score. With one it is in the mask's units, since a mask may hold the lowest finite number. Such a shift would
  // swallow the logarithm of the row's sum, which is therefore kept apart, as `rest`, in units of ln 2.
  static DEVICE float shift_of_score(float score, const Given& p) { return MASKED ? score : score * (p.scale * LOG2_E); }
  static DEVICE float shift_of_logarithm(float logarithm) { return MASKED ? logarithm : logarithm * LOG2_E; }
  static DEVICE float exp_of_shift(float shift) { return fast_exp2(MASKED ? shift * LOG2_E : shift); }
  static DEVICE float exp_of_score(float score, float shift, float rest, const Given& p) {
    return fast_exp2(MASKED ? fmaf(score - shift, LOG2_E, -rest) : fmaf(score, p.scale * LOG2_E, -shift));
  }

  // Returns is_kept(i) for the thread's scores: the hash that the primitive defines.
  static DEVICE auto dropout(const Given& p, const Place& at) {
    constexpr u32 GOLDEN = 0x9E3779B9;
    const u64 seed = DROPS ? p.seeds[at.batch * p.query_heads + at.query_head] : 0;
    const u32 down = BY_KEYS ? GOLDEN : GOLDEN * p.columns, across = BY_KEYS ? GOLDEN * p.rows : GOLDEN;
    const u32 first = u32(seed) + own_row(at, 0) * down + own_column(at) * across, salt = seed >> 32, least = p.dropped_below;
    return [=](int i) {
      u32 bits = first + 8 * row_of(i) * down + column_of(i) * across;
      bits = (bits ^ bits >> 16 ^ salt) * 0x7FEB352D;
      return !DROPS || (bits ^ bits >> 15) * 0x846CA68B >= least;
    };
  }

  // ---- A warp's own rows of a resident tile

  // Where this lane points ldmatrix or stmatrix, for M fragment `f` and columns 16 k to 16 k + 15.
  static DEVICE int fragment_offset(int k, int f) {
    const int lane = lane_index(), row = Team::warp_row() + matrix_row<true>(lane / 8) + lane % 8;
    const int first = opaque(SwizzledTile<T, TILE_M, PANEL>::offset(row, 8 * matrix_half<true>(lane / 8)));
    return (16 * k / PANEL * TILE_M + MMA_M * f) * PITCH + (first ^ 32 * k % PITCH);
  }
  // Results, times factor(r) in the thread's row r, take the place of those rows, which no other warp reads.
  template <class Factor> static DEVICE void lay_out(const Sums& sums, Factor factor, u32 resident) {
    UNROLLED for (int square = 0; square < K_STEPS * FRAGMENTS; ++square) {
      const int k = square / FRAGMENTS, f = square % FRAGMENTS;
      const auto pair = [&](int i) { return pack<T>(sums[listed(k, f, 2 * i)] * factor(2 * f + i % 2), sums[listed(k, f, 2 * i + 1)] * factor(2 * f + i % 2)); };
      Team::store_matrices(resident + fragment_offset(k, f), {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // ---- The walk over work tiles and their steps

  // `Params` has a scheduler of units: a unit is a work tile, or if causal a long one and a short one. BY_KEYS goes
  // backwards, so it starts with what the pass before it has left in L2.
  template <class Params, class Visit> static DEVICE void for_each_tile(const Params& p, Visit visit) {
    p.scheduler.for_each(blockIdx.x, [&](int index) {
      if (BY_KEYS) index = p.scheduler.work_tiles - 1 - index;
      const int unit = p.units.divmod(index), head = p.heads.divmod(index);
      NOT_UNROLLED for (int tile = p.operands.causal ? p.last_tile - unit : unit;; tile = unit) {
        visit(Place{tile * TILE_M, 0, head, head, index});
        if (tile == unit) break;
      }
    });
  }
  // The steps that `count` rows from `row` on need: at least one. BY_KEYS has a step for each query head of the group.
  static DEVICE KRange steps_of(const Given& p, int row, int count) {
    const int all = ceil_div(p.columns, TILE_N);
    if (BY_KEYS) return {p.causal ? min(row / TILE_N, all - 1) * p.group.value : 0, all * p.group.value};
    return {0, p.causal ? min(ceil_div(row + count, TILE_N), all) : all};
  }
  static DEVICE Place at_step(const Given& p, Place at, int step) {
    if (BY_KEYS) at.query_head = at.head * p.group.value + p.group.divmod(step);
    at.column = step * TILE_N;
    return at;
  }
};
}  // namespace attention
