// Reductions of COUNT lanes at once. A reducer takes them through `add`, with the first lane's position and the step
// between lanes, and `summary` then gives what it has found. Summaries are merged in a fixed order. Those that an
// epilogue may have also take lanes that may not exist, with no branch.
#pragma once
#include <compiler/codegen/elements.cuh>

template <class T> struct Adding {
  static DEVICE T start() { return 0; }
  static DEVICE T apply(T a, T b) { return a + b; }
};
template <class T> struct Multiplying {
  static DEVICE T start() { return 1; }
  static DEVICE T apply(T a, T b) { return a * b; }
};
template <class T, bool LARGEST> struct Selecting {
  static DEVICE T start() { return worst<T, LARGEST>(); }
  static DEVICE T apply(T a, T b) { return LARGEST ? op::maximum_(a, b) : op::minimum_(a, b); }
};

// Stands in where a group reduces nothing.
struct NoReducer {
  DEVICE void clear() {}
  DEVICE NoReducer summary() const { return {}; }
};

// A reduction whose state is one value.
template <class T, int COUNT, class Rule> struct Fold {
  T values[COUNT];

  DEVICE void clear() { EACH_LANE values[i] = Rule::start(); }
  DEVICE void add(const Vector<T, COUNT>& lanes, i64, int, bool exist = true) {
    EACH_LANE values[i] = op::where_(exist, Rule::apply(values[i], lanes[i]), values[i]);
  }
  DEVICE bool needs_samples() const { return false; }
  DEVICE void add(const Vector<T, COUNT>&, i64, int, Sample) {}
  DEVICE Fold summary() const { return *this; }
  DEVICE void merge(const Fold& other) { EACH_LANE values[i] = Rule::apply(values[i], other.values[i]); }
  DEVICE Fold<T, 1, Rule> lane(int i) const { return {{values[i]}}; }
  DEVICE T result(int) const { return values[0]; }
};

// The first position of the largest or smallest value. NaN beats every number.
template <class T, int COUNT, bool LARGEST> struct Position {
  i64 positions[COUNT];
  T values[COUNT];

  DEVICE void clear() { EACH_LANE values[i] = worst<T, LARGEST>(), positions[i] = worst<i64, false>(); }
  DEVICE void offer(int i, T value, i64 position) {
    const T best = values[i];
    const bool ties = value == best || (value != value && best != best);
    const bool wins = ties ? position < positions[i] : value != value || (LARGEST ? value > best : value < best);
    if (wins) values[i] = value, positions[i] = position;
  }
  DEVICE void add(const Vector<T, COUNT>& lanes, i64 first, int step, Always = {}) { EACH_LANE offer(i, lanes[i], first + i * step); }
  DEVICE Position summary() const { return *this; }
  DEVICE void merge(const Position& other) { EACH_LANE offer(i, other.values[i], other.positions[i]); }
  DEVICE Position<T, 1, LARGEST> lane(int i) const { return {{positions[i]}, {values[i]}}; }
  DEVICE i64 result(int) const { return positions[0]; }
};

// Two units in the last place off at most, and far quicker than `/`. Merges wait for one another.
DEVICE float quotient(float a, float b) { return __fdividef(a, b); }
DEVICE double quotient(double a, double b) { return a / b; }

// Count, mean and summed squared deviations, merged by Chan's formula. Raw sums of squares would cancel.
template <class T, int COUNT> struct MomentSummary {
  T count, means[COUNT], deviations[COUNT];

  DEVICE void clear() { *this = {}; }
  DEVICE void merge(const MomentSummary& other) {
    const T total = count + other.count, share = count > 0 ? quotient(other.count, total) : 1;
    EACH_LANE {
      const T gap = other.means[i] - means[i];
      means[i] = gap - gap == 0 ? means[i] + gap * share : means[i] + other.means[i];  // an infinite mean stays so
      deviations[i] += other.deviations[i] + gap * (gap * (count * share));
    }
    count = total;
  }
  DEVICE MomentSummary<T, 1> lane(int i) const { return {count, {means[i]}, {deviations[i]}}; }
  DEVICE T result(int which) const { return which ? deviations[0] / count : count > 0 ? means[0] : count / count; }
};

// One thread sums about one of its first elements, which costs no division until the summary.
template <class T, int COUNT> struct Moments {
  T count, pivots[COUNT], sums[COUNT], squares[COUNT];

  DEVICE void clear() { *this = {}; }
  DEVICE bool needs_samples() const { return count == 0; }
  DEVICE void add(const Vector<T, COUNT>& lanes, i64, int, Sample sample) {
    if (sample.exists) EACH_LANE pivots[i] = op::abs_(lanes[i]) < worst<T, false>() ? lanes[i] : 0;
  }
  DEVICE void add(const Vector<T, COUNT>& lanes, i64 first, int step, Always = {}) {
    if (__builtin_expect(needs_samples(), false)) add(lanes, first, step, Sample{true});
    add(lanes, first, step, true);
  }
  DEVICE void add(const Vector<T, COUNT>& lanes, i64, int, bool exist) {
    count = op::where_(exist, count + 1, count);
    EACH_LANE {
      const T gap = lanes[i] - pivots[i];
      sums[i] = op::where_(exist, sums[i] + gap, sums[i]);
      squares[i] = op::where_(exist, squares[i] + gap * gap, squares[i]);
    }
  }
  DEVICE MomentSummary<T, COUNT> summary() const {
    MomentSummary<T, COUNT> found{count};
    const T inverse = count > 0 ? 1 / count : 0;
    EACH_LANE {
      const T shift = sums[i] * inverse;
      found.means[i] = pivots[i] + shift;
      found.deviations[i] = op::maximum_(squares[i] - sums[i] * shift, T(0));
    }
    return found;
  }
};

// Two reducers, or two summaries, side by side. Nest it for more.
template <class First, class Second> struct Both {
  First first;
  Second second;

  DEVICE void clear() { first.clear(), second.clear(); }
  DEVICE bool needs_samples() const { return first.needs_samples() || second.needs_samples(); }
  DEVICE void merge(const Both& other) { first.merge(other.first), second.merge(other.second); }
  DEVICE auto summary() const { return Both<decltype(first.summary()), decltype(second.summary())>{first.summary(), second.summary()}; }
  DEVICE auto lane(int i) const { return Both<decltype(first.lane(i)), decltype(second.lane(i))>{first.lane(i), second.lane(i)}; }
};

// Where summaries wait for a second kernel: one row of `outputs` for each slot.
struct Partials {
  void* summaries;
  i64 outputs;

  template <class Summary> DEVICE Summary& at(int slot, i64 output) const { return static_cast<Summary*>(summaries)[slot * outputs + output]; }
  template <class Summary> DEVICE void put(int slot, i64 output, const Summary& summary) const { at<Summary>(slot, output) = summary; }
};
