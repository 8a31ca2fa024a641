// What generated code is written in: loads and stores of COUNT lanes, and the pointwise operations.
#pragma once
#include <kernels/kit/common.cuh>

#define EACH_LANE UNROLLED for (int i = 0; i < COUNT; ++i)

template <class T> constexpr bool is_float = same_type<T, float> || same_type<T, double>;

// `FastDivmod` for domains of 2^31 elements and more.
struct WideDivmod {
  i64 value;
  DEVICE i64 divmod(i64& index) const {
    const i64 remainder = index % value;
    index /= value;
    return remainder;
  }
};

template <int COUNT, class T, class Index> DEVICE Vector<T, COUNT> load_strided(const T* source, Index stride) {
  Vector<T, COUNT> values;
  EACH_LANE values[i] = source[i * stride];
  return values;
}
template <int COUNT, class Exists, class T, class Index>
DEVICE void store_strided_if(Exists exists, T* target, const Vector<T, COUNT>& values, Index stride) {
  EACH_LANE store_vector_if(exists, target + i * stride, Vector<T, 1>{values[i]});
}

// Loaded lanes that wait across a branch or a turn of a loop, where a Vector's would each take a register.
template <class T, int COUNT> struct Held {
  Words<T, COUNT> words;
  Held() = default;
  DEVICE Held(const Vector<T, COUNT>& values) : words(bit_cast<Words<T, COUNT>>(values)) {}
};
template <class To, class From, int COUNT> DEVICE Vector<To, COUNT> convert(const Held<From, COUNT>& held) {
  return convert<To>(bit_cast<Vector<From, COUNT>>(held.words));
}

// Lanes of a mask that has one bit an element. The shift waits for `convert`, so that loading waits for nothing.
template <int COUNT> struct Bits { u32 word, shift; };

// The offset must be a multiple of COUNT.
template <int COUNT, class Index> DEVICE Bits<COUNT> load_bits(const u8* mask, Index offset) {
  static_assert(COUNT <= 8);
  return {mask[offset >> 3], COUNT == 8 ? 0 : u32(offset & 7)};
}
template <int COUNT, class Index, class Stride> DEVICE Bits<COUNT> load_bits(const u8* mask, Index offset, Stride stride) {
  u32 word = 0;
  EACH_LANE word |= (mask[(offset + i * stride) >> 3] >> ((offset + i * stride) & 7) & 1) << i;
  return {word, 0};
}
template <class To, int COUNT> DEVICE Vector<To, COUNT> convert(const Bits<COUNT>& bits) {
  Vector<To, COUNT> values;
  EACH_LANE values[i] = bits.word >> bits.shift & 1 << i;
  return values;
}
template <class Exists, class Index> DEVICE void store_bits_if(Exists exists, u8* mask, Index offset, const Vector<bool, 8>& values) {
  constexpr int COUNT = 8;
  u32 word = 0;
  EACH_LANE word |= values[i] << i;
  store_vector_if(exists, mask + (offset >> 3), Vector<u8, 1>{u8(word)});
}

// Scalars travel as 64-bit words, with the value in the low bytes.
template <class T> DEVICE T scalar(u64 word) {
  if constexpr (same_type<T, float>) return __uint_as_float(u32(word));
  else if constexpr (same_type<T, double>) return bit_cast<double>(word);
  else return T(word);
}

// A float goes to a narrow integer by way of a wide one, so that it wraps as it does on a CPU.
template <class To, class From> DEVICE To to(From value) {
  if constexpr (is_float<From> && !is_float<To> && !same_type<To, bool> && sizeof(To) < 4) return To(i64(value));
  else return To(value);
}

// The float nearest to `value` that the 16-bit type T holds.
template <class T> DEVICE float rounded(float value) {
  if constexpr (same_type<T, bfloat16>) return __uint_as_float(pack<T>(0.0f, value));
  else return widen(convert<T>(value));
}

namespace op {

#define UNARY(name, function)                                 \
  DEVICE float name##_(float a) { return function##f(a); }    \
  DEVICE double name##_(double a) { return function(a); }
UNARY(exp, exp) UNARY(expm1, expm1) UNARY(log, log) UNARY(log1p, log1p) UNARY(sqrt, sqrt) UNARY(rsqrt, rsqrt)
UNARY(sin, sin) UNARY(cos, cos) UNARY(tanh, tanh) UNARY(erf, erf) UNARY(abs, fabs)
UNARY(floor, floor) UNARY(ceil, ceil) UNARY(round, rint) UNARY(trunc, trunc)
#undef UNARY

#define BINARY(name, result) template <class T> DEVICE T name##_(T a, T b) { return result; }
BINARY(add, a + b) BINARY(sub, a - b) BINARY(mul, a * b) BINARY(div, a / b)
BINARY(and, a & b) BINARY(or, a | b) BINARY(xor, a ^ b)
BINARY(maximum, a > b || a != a ? a : b) BINARY(minimum, a < b || a != a ? a : b)
BINARY(shift_left, u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0))
BINARY(shift_right, u64(b) < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0))
#undef BINARY

// A product is never contracted with a sum. A value is then the same in every kernel that computes it, fused or not,
// which a test such as x == max(x) depends on.
DEVICE float mul_(float a, float b) { return __fmul_rn(a, b); }
DEVICE double mul_(double a, double b) { return __dmul_rn(a, b); }

DEVICE float maximum_(float a, float b) { return extreme<true>(a, b); }
DEVICE float minimum_(float a, float b) { return extreme<false>(a, b); }

template <class T> DEVICE bool eq_(T a, T b) { return a == b; }
template <class T> DEVICE bool ne_(T a, T b) { return a != b; }
template <class T> DEVICE bool lt_(T a, T b) { return a < b; }
template <class T> DEVICE bool le_(T a, T b) { return a <= b; }

template <class T> DEVICE T cast_(T a) { return a; }
template <class T> DEVICE T neg_(T a) { return -a; }
template <class T> DEVICE T abs_(T a) { return a < 0 ? T(-a) : a; }
DEVICE float sigmoid_(float a) { return fast_reciprocal(1 + exp_(-a)); }
DEVICE double sigmoid_(double a) { return 1 / (1 + exp_(-a)); }
template <class T> DEVICE T where_(bool condition, T a, T b) { return condition ? a : b; }

// The normal distribution function. Its tail is 2 to the power of a polynomial that falls for ever, whose coefficients
// minimize the tail's largest error, 4e-8. That is as exact as erf(a / sqrt(2)) / 2 + 1 / 2, in a third of the instructions.
DEVICE float normal_cdf_(float a) {
  constexpr float COEFFICIENTS[] = {3.37377787e-5f,  -1.61293647e-4f, -1.91703992e-4f, 7.12686591e-3f,
                                    -5.25336154e-2f, -4.59198296e-1f, -1.151106f,      -1};
  float power = -2.33494598e-6f;
  UNROLLED for (const float coefficient : COEFFICIENTS) power = fmaf(power, fabsf(a), coefficient);
  const float tail = fast_exp2(power);
  return a > 0 ? 1 - tail : tail;
}

DEVICE float atan2_(float a, float b) { return atan2f(a, b); }
DEVICE double atan2_(double a, double b) { return atan2(a, b); }
DEVICE float pow_(float a, float b) { return b == 2 ? mul_(a, a) : powf(a, b); }
DEVICE double pow_(double a, double b) { return b == 2 ? mul_(a, a) : pow(a, b); }
template <class T> DEVICE T pow_(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? (exponent & 1 ? -1 : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return T(result);
}

// The remainder of a division that rounds towards zero.
DEVICE float remainder_of(float a, float b) { return fmodf(a, b); }
DEVICE double remainder_of(double a, double b) { return fmod(a, b); }
template <class T> DEVICE T remainder_of(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class T> DEVICE bool signs_differ(T remainder, T b) { return remainder != 0 && (remainder < 0) != (b < 0); }

template <class T> DEVICE T mod_(T a, T b) {
  const T remainder = remainder_of(a, b);
  return signs_differ(remainder, b) ? T(remainder + b) : remainder;
}
template <class T> DEVICE T floor_div_(T a, T b) {
  const T remainder = remainder_of(a, b);
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    const T quotient = (a - remainder) / b - signs_differ(remainder, b), whole = floor_(quotient);
    return quotient == 0 ? T(0) * (a / b) : quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return b == 0 ? 0 : b == -1 ? T(-a) : T(a / b - signs_differ(remainder, b));
  }
}

}  // namespace op

// The value that loses to every other in a search for the largest, or for the smallest.
template <class T, bool LARGEST> DEVICE T worst() {
  if constexpr (is_float<T>) return __uint_as_float(LARGEST ? 0xFF800000 : 0x7F800000);
  else if constexpr (T(-1) > 0) return LARGEST ? T(0) : T(-1);
  else return T((u64(1) << (8 * sizeof(T) - 1)) - !LARGEST);
}
