// Conversions, vector access and index arithmetic that every kernel uses.
#pragma once
#include <kernels/kit/ptx.cuh>

constexpr int WARP = 32, WARPGROUP = 4 * WARP;

// For values in registers: one in memory would be read a byte at a time.
template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class To, class From> DEVICE To convert(From value) {
  if constexpr (same_type<To, From>) return value;
  else if constexpr (is_16_bit_float<From>) return convert<To>(widen(value));
  else if constexpr (is_16_bit_float<To>) return To{u16(pack<To>(float(value), 0.0f))};
  else return To(value);
}

// Converts 16-bit floats a pair at a time, which halves the instructions.
template <class To, class From, int COUNT> DEVICE Vector<To, COUNT> convert(const Vector<From, COUNT>& from) {
  if constexpr (same_type<To, From>) {
    return from;
  } else if constexpr (is_16_bit_float<To> && same_type<From, float> && COUNT % 2 == 0) {
    Vector<u32, COUNT / 2> pairs;
    UNROLLED for (int i = 0; i < COUNT / 2; ++i) pairs[i] = pack<To>(from[2 * i], from[2 * i + 1]);
    return bit_cast<Vector<To, COUNT>>(pairs);
  } else if constexpr (is_16_bit_float<From> && same_type<To, float> && COUNT % 2 == 0) {
    const auto pairs = bit_cast<Vector<u32, COUNT / 2>>(from);
    Vector<float, COUNT> to;
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      if constexpr (same_type<From, half>) to[i] = widen(half{u16(pairs[i / 2] >> i % 2 * 16)});
      else to[i] = bit_cast<float>(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
    }
    return to;
  } else {
    Vector<To, COUNT> to;
    UNROLLED for (int i = 0; i < COUNT; ++i) to[i] = convert<To>(from[i]);
    return to;
  }
}

// Whole words keep the compiler from splitting a vector of small elements into one register each.
template <class T, int COUNT>
using Words = Choose<sizeof(T) * COUNT % 4 == 0, Vector<u32, (sizeof(T) * COUNT + 3) / 4>, Vector<T, COUNT>>;

// The address must be aligned to the vector.
template <int COUNT, class T> DEVICE Vector<T, COUNT> load_vector(const T* source) {
  const Words<T, COUNT> words = *reinterpret_cast<const Words<T, COUNT>*>(source);
  return bit_cast<Vector<T, COUNT>>(words);
}
template <int COUNT, class T> DEVICE void store_vector(T* target, const Vector<T, COUNT>& values) {
  *reinterpret_cast<Words<T, COUNT>*>(target) = bit_cast<Words<T, COUNT>>(values);
}

// A condition that is known to hold, for code that can do better than with one that may not.
struct Always { DEVICE operator bool() const { return true; } };
// In the place of such a condition: the values are neither stored nor added up, but show what their like will be.
struct Sample {
  bool exists;
  DEVICE explicit operator bool() const { return exists; }
};

template <int COUNT, class T> DEVICE void store_vector_if(Always, T* target, const Vector<T, COUNT>& values) { store_vector(target, values); }
template <int COUNT, class T> DEVICE void store_vector_if(Sample, T*, const Vector<T, COUNT>&) {}
// To global memory, with no branch.
template <int COUNT, class T> DEVICE void store_vector_if(bool exists, T* target, const Vector<T, COUNT>& values) {
  constexpr int BYTES = sizeof(values), PIECES = (BYTES + 15) / 16;
  using Piece = Vector<Choose<BYTES == 1, u8, Choose<BYTES == 2, u16, u32>>, (BYTES / PIECES + 3) / 4>;
  const auto pieces = bit_cast<Vector<Piece, PIECES>>(values);
  UNROLLED for (int i = 0; i < PIECES; ++i) store_words_if(exists, reinterpret_cast<Piece*>(target) + i, pieces[i]);
}

// The value, of any whole number of words, that lane `source` holds.
template <class T> DEVICE T shuffle(const T& value, int source) {
  static_assert(sizeof(T) % 4 == 0);
  struct AsWords { u32 words[sizeof(T) / 4]; } moved = bit_cast<AsWords>(value);
  UNROLLED for (u32& word : moved.words) word = shuffle_word(word, source);
  return bit_cast<T>(moved);
}

// The same value, but the compiler cannot work out early, and keep in registers, all that follows from it.
DEVICE int opaque(int value) {
  float bits = bit_cast<float>(value);
  pin_register(bits);
  return bit_cast<int>(bits);
}

// A cheap alarm for NaN and infinity, at one instruction for two values. Values beyond 1e19 may set it off as well.
struct NonFiniteProbe {
  float total = 0;
  DEVICE void take(float a, float b) { total = fmaf(a, b, total); }
  DEVICE bool found() const { return !(fabsf(total) <= 3.4e38f); }
};

DEVICE int lane_index() { return threadIdx.x % WARP; }
// The same value, which the compiler must keep: it cannot work a shuffle's result out again in a loop.
DEVICE u32 in_register(u32 value) { return shuffle_word(value, lane_index()); }
// Through a shuffle, so that the compiler knows it to be the same across the warp.
DEVICE int warp_index() { return shuffle_word(threadIdx.x / WARP, 0); }

template <class T> DEVICE constexpr T ceil_div(T count, int unit) { return (count + unit - 1) / unit; }

// Division of 0 .. 2^31 - 1 by a run-time constant, as one multiplication. A planner gives just the divisor.
struct FastDivmod {
  int value;
  u32 multiplier;
  int shift;

  DEVICE int divide(int number) const { return (__umulhi(number, multiplier) + u32(number)) >> shift; }
  // Returns the remainder and leaves the quotient in `index`, so that calls take a flat index apart, innermost first.
  DEVICE int divmod(int& index) const {
    const int quotient = divide(index), remainder = index - quotient * value;
    index = quotient;
    return remainder;
  }
};
