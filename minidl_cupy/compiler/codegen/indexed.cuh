// Elements whose addresses are data, and random bits.
#pragma once
#include <compiler/codegen/faults.cuh>

// The cells of a tensor along one axis.
template <class T> struct Line {
  const T* first;
  i64 stride;
  DEVICE Compute<T> operator[](i64 at) const { return convert<Compute<T>>(first[at * stride]); }
};

// `fault` is a Fault*, or Unreported.
template <class T, class Reporter> DEVICE Compute<T> gather(Line<T> source, i64 index, i64 size, Reporter fault) {
  return check_index(index, size, fault) ? source[index] : 0;
}

// A place along the indexed axis.
template <class Index> struct Entry { Index w; };

// For lanes that share their index, as a row of an embedding does. `read` loads all lanes of an entry.
template <class T, int COUNT, class Index, class Reporter, class Read>
DEVICE Vector<Compute<T>, COUNT> gather_lanes(i64 index, i64 size, Reporter fault, Read read) {
  return convert<Compute<T>>(check_index(index, size, fault) ? read(Entry<Index>{Index(index)}) : Vector<T, COUNT>{});
}

// Scatter runs backwards: each cell of the result finds the values that are meant for it, in order. No atomics.
// Sums are wide, since one cell may take any number of values.
template <class T> using ScatterSum = Choose<is_float<Compute<T>>, double, T>;

template <bool ADD, class T, class Reporter>
DEVICE Compute<T> scatter(ScatterSum<T> cell, i64 position, i64 size, i64 length, Reporter fault, Line<i64> index, Line<T> values) {
  for (i64 at = 0; at < length; ++at)
    if (check_index(index[at], size, fault) && index[at] == position) cell = ADD ? cell + values[at] : values[at];
  return cell;
}

// Where a sorted index has its first entry of at least `bound`.
DEVICE i64 count_below(i64 bound, i64 length, Line<i64> index) {
  i64 low = 0;
  for (i64 high = length; low < high;) {
    const i64 middle = (low + high) >> 1;
    if (index[middle] < bound) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The entries of a sorted index that are meant for one position.
struct Entries { i64 first, end; };

// The end is sought in a stretch that doubles, since most positions have few entries.
template <class Reporter> DEVICE Entries find_entries(i64 position, i64 size, i64 length, Reporter fault, Line<i64> index) {
  if (position == 0) check_index(index[0], size, fault), check_index(index[length - 1], size, fault);
  const i64 first = count_below(position, length, index);
  const Line<i64> rest = {index.first + first * index.stride, index.stride};
  i64 stretch = 15;
  while (stretch < length - first && rest[stretch] == position) stretch = 2 * stretch + 1;
  return {first, first + count_below(position + 1, min(stretch, length - first), rest)};
}

// Calls add(read(order[at])) for each entry in turn, with the loads of several in flight.
template <int IN_FLIGHT, class Read, class Add> DEVICE void add_entries(Entries entries, Line<i64> order, Read read, Add add) {
  NOT_UNROLLED for (i64 at = entries.first; at < entries.end; at += IN_FLIGHT) {
    decltype(read(0)) values[IN_FLIGHT];
    UNROLLED for (int ahead = 0; ahead < IN_FLIGHT; ++ahead) values[ahead] = read(order[min(at + ahead, entries.end - 1)]);
    UNROLLED for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
      if (at + ahead < entries.end) add(values[ahead]);
  }
}

// The same scatter with a sorted index. Its entry `at` is that of values[order[at]].
template <bool ADD, class T, class Reporter>
DEVICE Compute<T> scatter(ScatterSum<T> cell, i64 position, i64 size, i64 length, Reporter fault, Line<i64> index, Line<T> values, Line<i64> order) {
  const auto [first, end] = find_entries(position, size, length, fault, index);
  if (!ADD) return first < end ? values[order[end - 1]] : cell;
  ScatterSum<T> sum = 0;
  add_entries<8>({first, end}, order, [&](i64 at) { return values[at]; }, [&](Compute<T> value) { sum += value; });
  return first < end ? cell + sum : cell;
}

// Lanes that share their index search once.
template <class T, int COUNT> struct ScatterSums {
  ScatterSum<T> sums[COUNT];
  bool any;
  DEVICE Compute<T> added_to(ScatterSum<T> cell, int lane) const { return any ? cell + sums[lane] : cell; }
};

template <class T, int COUNT, class Index, class Reporter, class Read>
DEVICE ScatterSums<T, COUNT> scatter_sums(i64 position, i64 size, i64 length, Reporter fault, Line<i64> index, Line<i64> order, Read read) {
  const auto [first, end] = find_entries(position, size, length, fault, index);
  ScatterSums<T, COUNT> found = {{}, first < end};
  add_entries<4>({first, end}, order, [&](i64 at) { return read(Entry<Index>{Index(at)}); }, [&](const Vector<T, COUNT>& entry) {
    const auto values = convert<Compute<T>>(entry);
    EACH_LANE found.sums[i] += values[i];
  });
  return found;
}

// SplitMix64. `state` holds the seed and the counter.
DEVICE i64 random_bits(Line<i64> state, i64 position) {
  u64 bits = u64(state[0]) + (u64(state[1]) + position + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}
