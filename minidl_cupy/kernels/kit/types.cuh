// Element types. The 16-bit floats are our own, so that no toolkit header is needed at run time.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")
#define OFFSET_OF(Struct, member) u32(u64(&static_cast<Struct*>(nullptr)->member))  // NVRTC has no offsetof

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct half { u16 bits; };
struct bfloat16 { u16 bits; };

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <bool CONDITION, class Then, class Else> struct Choice { using Type = Then; };
template <class Then, class Else> struct Choice<false, Then, Else> { using Type = Else; };
template <bool CONDITION, class Then, class Else> using Choose = typename Choice<CONDITION, Then, Else>::Type;

template <class T> constexpr bool is_16_bit_float = same_type<T, half> || same_type<T, bfloat16>;
// The type that arithmetic on T is carried out in.
template <class T> using Compute = Choose<is_16_bit_float<T>, float, T>;

// Adjacent elements that move in one instruction, or in 16-byte pieces.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
  T values[COUNT];
  DEVICE T& operator[](int index) { return values[index]; }
  DEVICE const T& operator[](int index) const { return values[index]; }
};

// Made by the driver, and read by TMA alone.
struct alignas(64) TensorMap { u64 opaque[16]; };
