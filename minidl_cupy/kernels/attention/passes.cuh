// The three passes of attention. Each is a team's registers for one work tile, and what a block calls at each step:
// `multiply` issues the scores, `weigh` waits for them and works on them while PENDING later products run,
// `round` makes them weights, and `accumulate` issues their products.
//
//               Resident   Streamed   Scores                      Sums
//   Forward     Q          K, V       S = Q K^T                   O += P V           P = exp(S - logsumexp)
//   QueryGrad   Q, dO      K, V       S, and dP = dO V^T          dQ += dS K         dS = P (dP - delta)
//   KeyGrad     K, V       Q, dO      S^T and dP^T                dV += P^T dO       delta = sum(dO O) along a row
//                                                                 dK += dS^T Q
#pragma once
#include <kernels/attention/tiles.cuh>

namespace attention {

struct Nothing {};
constexpr int SHIFT = 0, DELTA = 1, REST = 2;  // the rows of the statistics

// The softmax is online: sums are kept relative to the largest score so far, and rescaled when that grows.
template <class Tiles> struct Forward {
  using Tile = Tiles;
  using Shared = Nothing;
  using Scores = typename Tile::Scores;
  static constexpr int RESIDENT = 1, SUMS = 1, MOST_STAGES = 8, STATISTICS_BYTES = 0;
  static constexpr bool READS_OUTPUT = false;
  struct Params { Target<float> logsumexp; };

  const typename Tile::Given& p;
  const Params& own;
  u32 resident;
  typename Tile::Sums output;
  typename Tile::Weights weights;
  float peak[Tile::OWN_ROWS], total[Tile::OWN_ROWS], rescale[Tile::OWN_ROWS];

  DEVICE void start(const Place&) {
    UNROLLED for (float& value : peak) value = minus_infinity();
  }
  DEVICE void multiply(Scores& scores, u32 stage) const { Tile::multiply(scores, resident, stage); }
  DEVICE float shift(int r) const { return peak[r] == minus_infinity() ? 0 : peak[r]; }

  template <int PENDING, class Stream> DEVICE void weigh(Scores& scores, const Stream& streamed, const Place& at) {
    const auto is_kept = Tile::dropout(p, at);
    Tile::template wait<PENDING>(), pin_all(scores);
    Tile::mask(scores, p, streamed.data(), at);
    float most[Tile::OWN_OF_8];
    UNROLLED for (int i = 0; i < Tile::SCORES; ++i) most[i % Tile::OWN_OF_8] = i < Tile::OWN_OF_8 ? scores[i] : fmaxf(most[i % Tile::OWN_OF_8], scores[i]);
    UNROLLED for (int r = 0; r < Tile::OWN_ROWS; ++r) {
      const float before = peak[r], largest = across_row(fmaxf(most[2 * r], most[2 * r + 1]), [](float a, float b) { return fmaxf(a, b); });
      peak[r] = fmaxf(before, Tile::shift_of_score(largest, p));
      total[r] *= rescale[r] = Tile::exp_of_shift(before - shift(r));
    }
    UNROLLED for (int i = 0; i < Tile::SCORES; ++i) {
      const float weight = Tile::exp_of_score(scores[i], shift(Tile::row_of(i)), 0, p);
      total[Tile::row_of(i)] += weight;
      scores[i] = is_kept(i) ? weight : 0;
    }
    pin_all(scores);
  }
  DEVICE void round(Scores& scores) {
    UNROLLED for (int i = 0; i < Tile::SUMS; ++i) output[i] *= rescale[Tile::row_of(i)];
    pin_sums(), Tile::round(weights, scores);
  }
  DEVICE void accumulate(u32 stage) { Tile::accumulate(output, weights, stage + Tile::STREAMED_BYTES); }
  DEVICE void pin_sums() { pin_all(output); }

  DEVICE void finish(const Place& at) {
    float factors[Tile::OWN_ROWS];
    UNROLLED for (int r = 0; r < Tile::OWN_ROWS; ++r) {
      const float sum = row_sum(total[r]), divisor = sum == 0 ? 1 : sum;  // a row that is all masked gives zeros
      const int row = Tile::own_row(at, r);
      factors[r] = __fdividef(p.kept_scale, divisor);
      if (row >= p.rows || lane_index() % 4) continue;
      float* const logsumexp = own.logsumexp.row(at.batch, at.head, row);
      if constexpr (Tile::MASKED) logsumexp[0] = shift(r), logsumexp[1] = __logf(divisor);
      else logsumexp[0] = shift(r) * LN_2 + __logf(divisor);
    }
    Tile::lay_out(output, [&](int r) { return factors[r]; }, resident);
  }
};

template <class Tile> struct ScoresAndGrads {
  typename Tile::Scores values, grads;

  DEVICE void multiply(u32 resident, u32 stage) {
    Tile::multiply(values, resident, stage);
    Tile::multiply(grads, resident + Tile::RESIDENT_BYTES, stage + Tile::STREAMED_BYTES);
  }
};

// It also leaves each query's statistics for KeyGrad. The mask's gradient is dS, of type MaskGrad unless that is
// Nothing. In float it is added up in `slots` partial sums over the batch, each of whose elements belongs to one thread.
template <class Tiles, class MaskGrad> struct QueryGrad {
  using Tile = Tiles;
  using Shared = Nothing;
  using Scores = ScoresAndGrads<Tile>;
  static constexpr int RESIDENT = 2, SUMS = 1, MOST_STAGES = 8, STATISTICS_BYTES = 0;
  static constexpr bool READS_OUTPUT = true;
  struct Params {
    typename Tile::Team::Source output;
    Target<float> logsumexp, statistics;
    Target<MaskGrad> mask_grad;
    FastDivmod slots;
  };

  const typename Tile::Given& p;
  const Params& own;
  u32 resident;
  typename Tile::Sums query_grad;
  typename Tile::Weights weights;
  float logsumexp[Tile::OWN_ROWS][2], delta[Tile::OWN_ROWS];

  DEVICE void start(const Place& at) {
    UNROLLED for (int r = 0; r < Tile::OWN_ROWS; ++r)
      UNROLLED for (int part = 0; part <= Tile::MASKED; ++part)
        logsumexp[r][part] = own.logsumexp.row(at.batch, at.head, min(Tile::own_row(at, r), p.rows - 1))[part * own.logsumexp.column_stride];
  }
  DEVICE float shift(int r) const { return Tile::shift_of_logarithm(logsumexp[r][0]); }
  DEVICE float rest(int r) const { return logsumexp[r][1] * LOG2_E; }
  DEVICE void read_output(u32 tile) {
    UNROLLED for (int square = 0; square < Tile::K_STEPS * Tile::FRAGMENTS; ++square) {
      const int k = square / Tile::FRAGMENTS, f = square % Tile::FRAGMENTS;
      u32 output[4], grad[4];
      ldmatrix<false>(output, tile + Tile::fragment_offset(k, f)), ldmatrix<false>(grad, resident + Tile::RESIDENT_BYTES + Tile::fragment_offset(k, f));
      const Vector<float, 8> left = Tile::widened(output), right = Tile::widened(grad);
      UNROLLED for (int i = 0; i < 8; ++i) delta[2 * f + i / 2 % 2] = fmaf(left[i], right[i], delta[2 * f + i / 2 % 2]);
    }
    UNROLLED for (float& value : delta) value = row_sum(value);
  }
  DEVICE void multiply(Scores& scores, u32 stage) const { scores.multiply(resident, stage); }

  template <int PENDING, class Stream> DEVICE void weigh(Scores& scores, const Stream& streamed, const Place& at) {
    auto& [values, grads] = scores;
    const auto is_kept = Tile::dropout(p, at);
    Tile::template wait<PENDING + 1>(), pin_all(values);
    Tile::mask(values, p, streamed.data(), at);
    UNROLLED for (int i = 0; i < Tile::SCORES; ++i) values[i] = Tile::exp_of_score(values[i], shift(Tile::row_of(i)), rest(Tile::row_of(i)), p);
    pin_all(values), Tile::Team::end_arithmetic(streamed), Tile::template wait<PENDING>(), pin_all(grads);
    UNROLLED for (int i = 0; i < Tile::SCORES; ++i)
      grads[i] = values[i] * ((!Tile::DROPS ? grads[i] : is_kept(i) ? grads[i] * p.kept_scale : 0) - delta[Tile::row_of(i)]);
    if constexpr (!same_type<MaskGrad, Nothing>) store_mask_grad(grads, at);
    pin_all(grads);
  }
  DEVICE void store_mask_grad(const typename Tile::Scores& grads, const Place& at) const {
    int earlier = at.batch;
    const int slot = own.slots.divmod(earlier), left = p.columns - Tile::own_column(at);
    UNROLLED for (int r = 0; r < Tile::OWN_ROWS; ++r) {
      const int row = Tile::own_row(at, r), end = row < p.rows ? left : 0;
      MaskGrad* const first = own.mask_grad.row(slot, at.head, row) + Tile::own_column(at);
      Vector<float, 2> sums[Tile::TILE_N / 8] = {};
      if constexpr (same_type<MaskGrad, float>)
        UNROLLED for (int n = 0; n < Tile::TILE_N / 8; ++n) if (earlier && 8 * n < end) sums[n] = load_vector<2>(first + 8 * n);
      UNROLLED for (int n = 0; n < Tile::TILE_N / 8; ++n) {
        const Vector<float, 2> pair = {sums[n][0] + grads[Tile::OWN_OF_8 * n + 2 * r], sums[n][1] + grads[Tile::OWN_OF_8 * n + 2 * r + 1]};
        if (8 * n < end) store_vector(first + 8 * n, convert<MaskGrad>(pair));
      }
    }
  }
  DEVICE void round(Scores& scores) { Tile::round(weights, scores.grads); }
  DEVICE void accumulate(u32 stage) { Tile::accumulate(query_grad, weights, stage); }
  DEVICE void pin_sums() { pin_all(query_grad); }

  DEVICE void finish(const Place& at) {
    UNROLLED for (int r = 0; r < Tile::OWN_ROWS; ++r)
      if (const int row = Tile::own_row(at, r); row < p.rows && lane_index() % 4 == 0) {
        const auto statistic = [&](int which) -> float& { return own.statistics.row(at.batch, at.head, which)[row]; };
        statistic(SHIFT) = shift(r), statistic(DELTA) = delta[r];
        if constexpr (Tile::MASKED) statistic(REST) = rest(r);
      }
    Tile::lay_out(query_grad, [&](int) { return p.scale; }, resident);
  }
};

template <class Tiles> struct KeyGrad {
  using Tile = Tiles;
  using Scores = ScoresAndGrads<Tile>;
  static constexpr int RESIDENT = 2, SUMS = 2, MOST_STAGES = 4, STATISTICS_BYTES = (2 + Tile::MASKED) * Tile::TILE_N * sizeof(float);
  static constexpr bool READS_OUTPUT = false;
  struct Shared { float statistics[MOST_STAGES][2 + 2 * Tile::MASKED][Tile::TILE_N]; };  // an even count keeps them aligned
  struct Params { typename Tile::Team::Statistics statistics; };

  const typename Tile::Given& p;
  const Params& own;
  u32 resident;
  typename Tile::Sums key_grad, value_grad;
  typename Tile::Weights weights, weight_grads;

  DEVICE void start(const Place&) {}
  DEVICE void multiply(Scores& scores, u32 stage) const { scores.multiply(resident, stage); }

  template <int PENDING, class Stream> DEVICE void weigh(Scores& scores, const Stream& streamed, const Place& at) {
    auto& [values, grads] = scores;
    const auto& statistics = reinterpret_cast<const Shared*>(shared_memory())->statistics[streamed.stage];
    const auto of_columns = [&](int which, int i) { return load_vector<2>(statistics[which] + accumulator_column(i / Tile::FRAGMENTS, lane_index())); };
    const auto is_kept = Tile::dropout(p, at);
    Tile::template wait<PENDING + 1>(), pin_all(values);
    Tile::mask(values, p, streamed.data(), at);
    UNROLLED for (int first = 0; first < Tile::SCORES; first += Tile::OWN_OF_8) {
      const Vector<float, 2> shift = of_columns(SHIFT, first), rest = of_columns(Tile::MASKED ? REST : SHIFT, first);
      UNROLLED for (int i = first; i < first + Tile::OWN_OF_8; ++i) values[i] = Tile::exp_of_score(values[i], shift[i % 2], rest[i % 2], p);
    }
    pin_all(values), Tile::Team::end_arithmetic(streamed), Tile::template wait<PENDING>(), pin_all(grads);
    UNROLLED for (int first = 0; first < Tile::SCORES; first += Tile::OWN_OF_8) {
      const Vector<float, 2> delta = of_columns(DELTA, first);
      UNROLLED for (int i = first; i < first + Tile::OWN_OF_8; ++i) {
        const bool kept = is_kept(i);
        grads[i] = values[i] * ((!Tile::DROPS ? grads[i] : kept ? grads[i] * p.kept_scale : 0) - delta[i % 2]);
        if (!kept) values[i] = 0;
      }
    }
    if (PENDING) pin_all(values), pin_all(grads);
  }
  DEVICE void round(Scores& scores) { Tile::round(weights, scores.values), Tile::round(weight_grads, scores.grads); }
  DEVICE void accumulate(u32 stage) {
    Tile::accumulate(value_grad, weights, stage + Tile::STREAMED_BYTES), Tile::accumulate(key_grad, weight_grads, stage);
  }
  DEVICE void pin_sums() { pin_all(key_grad), pin_all(value_grad); }

  DEVICE void finish(const Place&) {
    Tile::lay_out(key_grad, [&](int) { return p.scale; }, resident);
    Tile::lay_out(value_grad, [&](int) { return p.kept_scale; }, resident + Tile::RESIDENT_BYTES);
  }
};
}  // namespace attention
