// Stands in for minidl_cupy/kernels/kit/ptx.cuh, and for the CUDA built-ins that our kernels use.
#pragma once
#include <machine.h>
#include <string.h>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static  // blocks run one after another

#include <kernels/kit/types.cuh>

// Declared by hand: <math.h> would triple the time of a compile.
#define DECLARE(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
DECLARE(exp) DECLARE(exp2) DECLARE(expm1) DECLARE(log) DECLARE(log2) DECLARE(log1p) DECLARE(sqrt) DECLARE(sin) DECLARE(cos)
DECLARE(tanh) DECLARE(erf) DECLARE(floor) DECLARE(ceil) DECLARE(rint) DECLARE(trunc) DECLARE(fabs)
#undef DECLARE
#define DECLARE(name) extern "C" float name##f(float, float) noexcept; extern "C" double name(double, double) noexcept;
DECLARE(pow) DECLARE(atan2) DECLARE(fmod) DECLARE(fmax) DECLARE(fmin) DECLARE(copysign)
#undef DECLARE
inline float fmaf(float a, float b, float c) { return float(double(a) * b + c); }
extern "C" double fma(double, double, double) noexcept;
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline float __expf(float value) { return expf(value); }
inline float __logf(float value) { return logf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __frcp_rn(float value) { return 1 / value; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) >> (shift & 31); }
inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
template <class T> T atomicExch(T* at, T value) { const T old = *at; *at = value; return old; }
template <class T> T atomicAdd(T* at, T value) { return atomicExch(at, T(*at + value)); }
template <class T> T atomicMax(T* at, T value) { return atomicExch(at, max(*at, value)); }
template <class T> T atomicCAS(T* at, T expected, T value) { return atomicExch(at, *at == expected ? value : *at); }
template <class T> T __ldcg(const T* at) { return *at; }
inline void __threadfence() {}
inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }

template <class T> constexpr emulator::Element ELEMENT = same_type<T, half> ? emulator::HALF : same_type<T, bfloat16> ? emulator::BFLOAT16 : emulator::TF32;

using emulator::grid_dependency_sync;
void grid_dependency_sync_after(auto...) { grid_dependency_sync(); }
inline char* shared_memory() { return emulator::shared_base(); }
inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - emulator::shared_base() | emulator::cluster_rank() << 24; }
template <class T> T* shared_pointer(u32 address) { return reinterpret_cast<T*>(shared_memory() + (address - shared_address(shared_memory()))); }
inline const char* stepped(const void* address, int count, int bytes) { return static_cast<const char*>(address) + i64(count) * bytes; }
inline void sync_branches() { emulator::sync_block(); }
inline void named_barrier_sync(int barrier, int threads) { emulator::named_barrier(barrier, threads, true); }
inline void named_barrier_arrive(int barrier, int threads) { emulator::named_barrier(barrier, threads, false); }
inline u32 shuffle_word(u32 value, int source) { return emulator::shuffle(value, source); }
using emulator::any_in_block, emulator::ballot;
inline bool any_in_warp(bool condition) { return ballot(condition); }
template <class Words> void store_words_if(bool exist, void* target, const Words& words) {
  emulator::note_global_access();
  if (exist) *static_cast<Words*>(target) = words;
}
inline void prefetch_to_l2(const void* source) { (void)*static_cast<const volatile char*>(source); }
inline void prefetch_bytes_to_l2(const void* source, u32 bytes) {
  if (!bytes || (u64(source) | bytes) % 16) emulator::fail("a bulk prefetch is empty or not aligned to 16 bytes");
  prefetch_to_l2(source);
  prefetch_to_l2(static_cast<const char*>(source) + bytes - 1);
}
constexpr int L2_LINE_BYTES = 128;
inline void discard_line(const void* line) {
  if (u64(line) % L2_LINE_BYTES) emulator::fail("a discarded line is not aligned");
  memset(const_cast<void*>(line), 0xFF, L2_LINE_BYTES);
}

inline float widen(half value) { return emulator::half_to_float(value.bits); }
inline float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
template <class T> u32 pack(float low, float high) { return emulator::narrow(ELEMENT<T>, low) | u32(emulator::narrow(ELEMENT<T>, high)) << 16; }
inline u32 round_to_tf32(u32 bits) { return (bits & 0x7F800000) == 0x7F800000 ? bits : (bits + 0x1000) & ~0x1FFFu; }

template <bool LARGER> float extreme(float a, float b) { return (LARGER ? a > b : a < b) || a != a ? a : b; }

template <class T, class Function> u32 on_pairs(Function function, auto... pairs) {
  const auto result = [&](int shift) -> u32 {
    const float value = function(widen(T{u16(pairs >> shift)})...);
    return value == value ? pack<T>(value, 0) : 0x7FFF;
  };
  return result(0) | result(16) << 16;
}
template <class T> u32 max_pair(u32 a, u32 b) { return on_pairs<T>(extreme<true>, a, b); }
template <class T> u32 fma_pair(u32 a, u32 b, u32 c) { return on_pairs<T>(fmaf, a, b, c); }
inline u32 sign_bytes(u32 low, u32 high) { return (__byte_perm(low, high, 0x7531) >> 7 & 0x01010101) * 0xFF; }
inline float fast_exp2(float power) { return power < -126 ? 0 : exp2f(power); }
inline float fast_reciprocal(float value) { return fabsf(value) > 0x1p126f ? copysignf(0, value) : 1 / value; }

template <int BYTES> void cp_async(u32 target, const void* source, bool valid = true) { emulator::cp_async(target, source, BYTES, valid * BYTES); }
inline void cp_async_prefix(u32 target, const void* source, int bytes) { emulator::cp_async(target, source, 16, bytes); }
using emulator::cp_async_commit;
template <int PENDING> void cp_async_wait() { emulator::cp_async_wait(PENDING); }

template <bool TRANSPOSE, int COUNT> void ldmatrix(u32 (&to)[COUNT], u32 row) { emulator::move_matrices(to, COUNT, row, TRANSPOSE, false); }
template <bool TRANSPOSE> void stmatrix(u32 row, const u32 (&from)[4]) { emulator::move_matrices(const_cast<u32*>(from), 4, row, TRANSPOSE, true); }
template <class T> void mma(float (&sum)[4], const u32 (&a)[4], u32 b_0, u32 b_1) {
  const u32 b[] = {b_0, b_1};
  emulator::mma(ELEMENT<T>, 2, sum, a, b);
}
template <class T> void mma_half_k(float (&sum)[4], u32 a_0, u32 a_1, u32 b_0) {
  const u32 a[] = {a_0, a_1};
  emulator::mma(ELEMENT<T>, 1, sum, a, &b_0);
}

using emulator::mbarrier_init, emulator::mbarrier_test, emulator::mbarrier_wait, emulator::wgmma_commit;
inline void mbarrier_arrive(u32 barrier) { emulator::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) { emulator::mbarrier_arrive(barrier, bytes); }
using emulator::fence_async_proxy;
inline bool elect_one() { return emulator::sync_warp(), threadIdx.x % 32 == 0; }
template <int COUNT> void setmaxnreg_dec() {}
template <int COUNT> void setmaxnreg_inc() {}
inline void prefetch_tensor_map(const TensorMap&) {}
template <int RANK> void tma_load_im2col(u32 target, const TensorMap& map, u32 barrier, const int (&at)[RANK], const u16* offset) {
  emulator::load_tensor(target, &map, barrier, RANK, at, offset);
}
template <int RANK> void tma_load(u32 target, const TensorMap& map, u32 barrier, const int (&at)[RANK]) { tma_load_im2col(target, map, barrier, at, nullptr); }
inline void tma_load_multicast(u32 target, const TensorMap& map, u32 barrier, const int (&at)[5], u16 ranks) {
  emulator::multicast_tensor(target, &map, barrier, 5, at, ranks);
}
template <int RANK> void tma_store(u32 source, const TensorMap& map, const int (&at)[RANK]) { emulator::store_tensor(source, &map, RANK, at); }
using emulator::tma_store_commit;
template <int PENDING> void tma_store_wait() { emulator::tma_store_wait(PENDING); }
using emulator::cluster_sync, emulator::mbarrier_arrive_in_cluster;
inline void mbarrier_wait_for_cluster(u32 barrier, u32 phase_bit) { mbarrier_wait(barrier, phase_bit); }
inline void cluster_sync_relaxed() { cluster_sync(); }
inline Vector<float, 4> load_from_cluster(u32 address, int rank) { return *static_cast<const Vector<float, 4>*>(emulator::in_block(address, 16, rank)); }
inline void load_words(u32& first, u32& second, u32 address) {
  const auto words = *reinterpret_cast<const Vector<u32, 2>*>(emulator::in_block(address, 8, emulator::cluster_rank()));
  emulator::note_read(address);
  first = words[0], second = words[1];
}
inline void wgmma_fence() {}
template <int PENDING> void wgmma_wait() { emulator::wgmma_wait(PENDING); }
inline void pin_register(float&) {}
inline void pin_register(u32&) {}
template <class T, bool TRANSPOSE_A, bool TRANSPOSE_B, bool ADDS = true, int COUNT> void wgmma(float (&sum)[COUNT], u64 a, u64 b) {
  emulator::wgmma(ELEMENT<T>, TRANSPOSE_A, TRANSPOSE_B, ADDS, sum, 2 * COUNT, a, nullptr, b);
}
template <class T = float, bool TRANSPOSE_B = sizeof(T) == 2, int COUNT> void wgmma_from_registers(float (&sum)[COUNT], const u32 (&a)[4], u64 b) {
  emulator::wgmma(ELEMENT<T>, false, TRANSPOSE_B, true, sum, 2 * COUNT, 0, a, b);
}
