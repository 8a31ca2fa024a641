// Every inline PTX instruction of the project, each behind a small function. Tests replace this header with a CPU
// emulation. Addresses in shared memory are 32-bit numbers.
#pragma once
#include <kernels/kit/types.cuh>

#ifndef HAS_TMA
#error "the HAS_ macros of device/capabilities.py must be defined"
#endif

// ---- Blocks and warps

// Programmatic dependent launch: waits for the previous kernel's results, then lets the next one be started early.
DEVICE void grid_dependency_sync() {
#if HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}
// The same, once these words of the set-up have been worked out. ptxas would put a plain wait before all that.
template <class... Words> DEVICE void grid_dependency_sync_after(Words... words) {
#if HAS_DEPENDENT_LAUNCH
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x5EED; @p griddepcontrol.wait; }" ::"r"((u32(words) ^ ...)) : "memory");
#endif
  grid_dependency_sync();
}
// The block's dynamic shared memory, aligned to 1024 bytes if the kernel declares no other.
DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
template <class T> DEVICE T* shared_pointer(u32 address) { return static_cast<T*>(__cvta_shared_to_generic(address)); }
// The address `count` steps of so many bytes on, in one instruction. The compiler would keep the product in two registers.
DEVICE const char* stepped(const void* address, int count, int bytes) {
  const char* sum;
  asm("{ .reg .s32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high;\n"
      "mov.b64 %0, {low, high}; }" : "=l"(sum) : "r"(count), "r"(bytes), "l"(address));
  __builtin_assume(__isGlobal(sum));
  return sum;
}
// As __syncthreads, for warps that reach it in different branches.
DEVICE void sync_branches() { asm volatile("barrier.sync 0;" ::: "memory"); }
// A named barrier among `threads` threads. Barrier 0 is __syncthreads's.
DEVICE void named_barrier_sync(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
// Counts towards such a barrier without waiting.
DEVICE void named_barrier_arrive(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
// The value that lane `source` holds. The whole warp takes part.
DEVICE u32 shuffle_word(u32 value, int source) { return __shfl_sync(~0u, value, source); }
// Whether the condition holds in any lane of the warp, or in any thread of the block. The second is also a barrier.
DEVICE bool any_in_warp(bool condition) { return __any_sync(~0u, condition); }
DEVICE bool any_in_block(bool condition) { return __syncthreads_or(condition); }
// A bit for each lane in which it holds.
DEVICE u32 ballot(bool condition) { return __ballot_sync(~0u, condition); }
// Stores up to 16 bytes to global memory, if they `exist`. Around a plain store the compiler would branch, and move all
// the work for that store into the branch.
template <class Word, int COUNT> DEVICE void store_words_if(bool exist, void* target, const Vector<Word, COUNT>& words) {
#define STORE(shape, operands, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." shape " [%1], " operands "; }" ::"r"(u32(exist)), "l"(target), __VA_ARGS__ : "memory")
  if constexpr (COUNT == 4) STORE("v4.b32", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  else if constexpr (COUNT == 2) STORE("v2.b32", "{%2, %3}", "r"(words[0]), "r"(words[1]));
  else if constexpr (sizeof(Word) == 4) STORE("b32", "%2", "r"(words[0]));
  else if constexpr (sizeof(Word) == 2) STORE("b16", "%2", "h"(words[0]));
  else STORE("b8", "%2", "h"(u16(words[0])));
#undef STORE
}
// Starts fetching the 32 bytes around a global address into L2.
DEVICE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }
// The same for a range of bytes, by a whole warp. Address and size are multiples of 16.
DEVICE void prefetch_bytes_to_l2(const void* source, u32 bytes) {
#if HAS_TMA
  if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#else  // a miss in L2 fetches two sectors
  NOT_UNROLLED for (u32 at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64) prefetch_to_l2(static_cast<const char*>(source) + at);
#endif
}
// Lets L2 drop an aligned line and never write it back, so that what it held is lost.
constexpr int L2_LINE_BYTES = 128;
DEVICE void discard_line(const void* line) {
#if HAS_L2_DISCARD
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

// ---- Conversions, to nearest even

DEVICE float widen(half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}
DEVICE float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
// Two floats as a pair of 16-bit T, `low` at the lower address.
template <class T> DEVICE u32 pack(float low, float high) {
  u32 pair;
#if HAS_BFLOAT16
  if constexpr (same_type<T, half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  const auto narrow = [](float value) -> u32 {
    const u32 bits = __float_as_uint(value);
    if constexpr (same_type<T, bfloat16>) return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    u16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
  };
  pair = narrow(low) | narrow(high) << 16;
#endif
  return pair;
}
// A float's bits, rounded to the nearest TF32. Tensor cores would truncate.
DEVICE u32 round_to_tf32(u32 bits) {
#if HAS_TF32_NEAREST_EVEN  // one instruction, where rounding ties away from zero takes two
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// ---- Arithmetic

// The larger or the smaller of two floats, or NaN if either is.
template <bool LARGER> DEVICE float extreme(float a, float b) {
#if HAS_NAN_EXTREMES
  if constexpr (LARGER) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return (LARGER ? a > b : a < b) || a != a ? a : b;
#endif
}

// The larger of each, and a * b + c, for pairs of 16-bit T, on cards with HAS_NAN_EXTREMES. A NaN result is positive.
template <class T> DEVICE u32 max_pair(u32 a, u32 b) {
  if constexpr (same_type<T, half>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
template <class T> DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (same_type<T, half>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// A byte for each element of two such pairs, filled with its sign bit.
DEVICE u32 sign_bytes(u32 low, u32 high) {
  asm("prmt.b32 %0, %0, %1, 0xFDB9;" : "+r"(low) : "r"(high));
  return low;
}

// 2 to the power, in one instruction. It is off by two units in the last place at most, and is never subnormal.
DEVICE float fast_exp2(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}
// Likewise in one instruction, where `/` has a branch that keeps a thread's lanes from overlapping. It is off by one unit.
DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// ---- Asynchronous copies from global to shared memory (sm_80)

// Copies 4, 8 or 16 aligned bytes. If not `valid` it writes zeros and reads nothing.
template <int BYTES> DEVICE void cp_async(u32 target, const void* source, bool valid = true) {
  const int size = valid ? BYTES : 0;
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(size) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES), "r"(size) : "memory");
}
// Copies the first `bytes` of 16, and writes zeros for the rest.
DEVICE void cp_async_prefix(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// ---- Warp-wide matrix instructions (sm_75 for float16, and else sm_80)

// Loads COUNT 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i. Lane l gets
// elements 2(l % 4) and the next of row l / 4, or of that column if TRANSPOSE.
template <bool TRANSPOSE, int COUNT> DEVICE void ldmatrix(u32 (&to)[COUNT], u32 row) {
#define LOAD_MATRICES(shape, operands, ...) \
  if constexpr (TRANSPOSE) asm volatile("ldmatrix.sync.aligned.m8n8." shape ".trans.shared.b16 " operands : __VA_ARGS__ : "r"(row) : "memory"); \
  else asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " operands : __VA_ARGS__ : "r"(row) : "memory");
  if constexpr (COUNT == 1) { LOAD_MATRICES("x1", "{%0}, [%1];", "=r"(to[0])) }
  if constexpr (COUNT == 2) { LOAD_MATRICES("x2", "{%0, %1}, [%2];", "=r"(to[0]), "=r"(to[1])) }
  if constexpr (COUNT == 4) { LOAD_MATRICES("x4", "{%0, %1, %2, %3}, [%4];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])) }
#undef LOAD_MATRICES
}
// mma.sync: d (16 x 8) += a (16 x 16 bytes) * b (16 bytes x 8). T = float means TF32. fragments.cuh has the layouts.
template <class T> DEVICE void mma_half_k(float (&d)[4], u32 a_0, u32 a_1, u32 b_0) {
#define MMA(shape, type) \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a_0), "r"(a_1), "r"(b_0))
  if constexpr (same_type<T, half>) MMA("m16n8k8", "f16");
  else if constexpr (same_type<T, bfloat16>) MMA("m16n8k8", "bf16");
  else MMA("m16n8k4", "tf32");
#undef MMA
}
// The same over a whole K step of 32 bytes, which on Turing takes two.
template <class T> DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b_0, u32 b_1) {
#if !HAS_MMA_K16
  mma_half_k<T>(d, a[0], a[1], b_0), mma_half_k<T>(d, a[2], a[3], b_1);
#else
#define MMA(shape, type) \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_0), "r"(b_1))
  if constexpr (same_type<T, half>) MMA("m16n8k16", "f16");
  else if constexpr (same_type<T, bfloat16>) MMA("m16n8k16", "bf16");
  else MMA("m16n8k8", "tf32");
#undef MMA
#endif
}

// ---- mbarriers and warp specialization, on cards with TMA

DEVICE void mbarrier_init(u32 barrier, int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory"); }
DEVICE void mbarrier_arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
// Arrives, and holds the phase open until TMA has delivered `bytes`.
DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Waits until the phase with this phase bit is over. The wait is bounded, so a fault is an error and not a hung card.
#define BOUNDED_WAIT(semantics) \
  asm volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n" \
               "AGAIN: mbarrier.try_wait.parity" semantics ".shared::cta.b64 p, [%0], %1; @p bra DONE;\n" \
               "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 2000000; @p bra AGAIN; trap;\n" \
               "DONE: }" ::"r"(barrier), "r"(phase_bit) : "memory")
DEVICE void mbarrier_wait(u32 barrier, u32 phase_bit) { BOUNDED_WAIT(""); }
// Whether that phase is over. If it is, this acquires as the wait does.
DEVICE bool mbarrier_test(u32 barrier, u32 phase_bit) {
  u32 is_over;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_over) : "r"(barrier), "r"(phase_bit) : "memory");
  return is_over;
}
// Orders ordinary accesses to shared memory ahead of later ones by TMA or wgmma: this thread's, and those of other
// threads that it has acquired, as by a mbarrier_wait for their mbarrier_arrive. Reads need it as much as writes.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// True in one lane of the whole warp. Unlike a test of the lane's index, it tells the compiler that the lane is alone,
// which the instructions for barriers and TMA need; otherwise each becomes a slow loop over the lanes.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}
// Moves registers between a block's warpgroups.
template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Clusters of blocks, which run together and can read each other's shared memory

// A barrier among the cluster's threads that have not exited. It waits for no access to memory.
DEVICE void cluster_sync_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }
// The same, and what a thread wrote to its block's shared memory before it is visible to the cluster after it.
DEVICE void cluster_sync() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_sync_relaxed();
}
// Arrives at this barrier's counterpart in the block `rank`, which waits with the function below. The two order no
// ordinary access, which would cost a fence to L2. They suit a stage that only wgmmas have read, once those are done.
DEVICE void mbarrier_arrive_in_cluster(u32 barrier, int rank) {
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [at]; }"
               ::"r"(barrier), "r"(rank) : "memory");
}
DEVICE void mbarrier_wait_for_cluster(u32 barrier, u32 phase_bit) { BOUNDED_WAIT(".relaxed.cluster"); }
#undef BOUNDED_WAIT
// Four floats from the shared memory of the cluster's block `rank`.
DEVICE Vector<float, 4> load_from_cluster(u32 address, int rank) {
  Vector<float, 4> to;
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "r"(address), "r"(rank) : "memory");
  return to;
}

// ---- TMA. Coordinates have the innermost axis first; elements outside the array read as zero.

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The cluster's form is the older one. Where TMA cannot reach other blocks, only the block's form is one instruction.
#if HAS_TMA_MULTICAST
#define BULK_TARGET ".shared::cluster"
#else
#define BULK_TARGET ".shared::cta"
#endif
#define BULK_LOAD(mode, operands, ...) \
  asm volatile("cp.async.bulk.tensor." mode BULK_TARGET ".global.mbarrier::complete_tx::bytes [%0], " operands ";" \
               ::"r"(target), "l"(&map), "r"(barrier), __VA_ARGS__ : "memory")
// Loads a tiled map's box.
template <int RANK> DEVICE void tma_load(u32 target, const TensorMap& map, u32 barrier, const int (&at)[RANK]) {
  if constexpr (RANK == 2) BULK_LOAD("2d", "[%1, {%3,%4}], [%2]", "r"(at[0]), "r"(at[1]));
  if constexpr (RANK == 3) BULK_LOAD("3d", "[%1, {%3,%4,%5}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  if constexpr (RANK == 4) BULK_LOAD("4d", "[%1, {%3,%4,%5,%6}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  if constexpr (RANK == 5) BULK_LOAD("5d", "[%1, {%3,%4,%5,%6,%7}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}
// Loads an im2col map's box of pixels, from (channel, spatial..., sample) on, each moved by `offset`.
template <int RANK> DEVICE void tma_load_im2col(u32 target, const TensorMap& map, u32 barrier, const int (&at)[RANK], const u16* offset) {
  if constexpr (RANK == 3) BULK_LOAD("3d.im2col", "[%1, {%3,%4,%5}], [%2], {%6}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(offset[0]));
  if constexpr (RANK == 4)
    BULK_LOAD("4d.im2col", "[%1, {%3,%4,%5,%6}], [%2], {%7,%8}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(offset[0]), "h"(offset[1]));
  if constexpr (RANK == 5)
    BULK_LOAD("5d.im2col", "[%1, {%3,%4,%5,%6,%7}], [%2], {%8,%9,%10}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
              "h"(offset[0]), "h"(offset[1]), "h"(offset[2]));
}
#undef BULK_LOAD
#undef BULK_TARGET
// Loads a box once for all the cluster's blocks that have a bit in `ranks`. Each gets it at `target`, and at `barrier`.
DEVICE void tma_load_multicast(u32 target, const TensorMap& map, u32 barrier, const int (&at)[5], u16 ranks) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%3,%4,%5,%6,%7}], [%2], %8;" ::"r"(target), "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]),
               "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(ranks) : "memory");
}
// Stores as much of a box as lies inside the array.
DEVICE void tma_store(u32 source, const TensorMap& map, const int (&at)[3]) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2,%3,%4}], [%0];"
               ::"r"(source), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]) : "memory");
}
DEVICE void tma_store(u32 source, const TensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0];"
               ::"r"(source), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]) : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until at most PENDING of this thread's committed groups have yet to read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// ---- Hopper: stmatrix and wgmma

// The reverse of ldmatrix, for four matrices.
template <bool TRANSPOSE> DEVICE void stmatrix(u32 row, const u32 (&from)[4]) {
#define STORE_MATRICES(modifier) \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};" \
               ::"r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory")
  if constexpr (TRANSPOSE) STORE_MATRICES(".trans");
  else STORE_MATRICES("");
#undef STORE_MATRICES
}
// Two adjacent words of shared memory.
DEVICE void load_words(u32& first, u32& second, u32 address) { asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(first), "=r"(second) : "r"(address) : "memory"); }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Hides a value's origin from the compiler, and keeps its uses from moving across wgmma_wait.
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// PTX names each accumulator, so the lists are spelled out, sixteen columns at a time. The accumulators are the first
// operands, so the numbers of the inputs depend on N.
#define D_AT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define D_16 D_AT(0)
#define D_32 D_16, D_AT(8)
#define D_48 D_32, D_AT(16)
#define D_64 D_48, D_AT(24)
#define D_80 D_64, D_AT(32)
#define D_96 D_80, D_AT(40)
#define D_112 D_96, D_AT(48)
#define D_128 D_112, D_AT(56)
#define D_144 D_128, D_AT(64)
#define D_160 D_144, D_AT(72)
#define D_176 D_160, D_AT(80)
#define D_192 D_176, D_AT(88)
#define D_208 D_192, D_AT(96)
#define D_224 D_208, D_AT(104)
#define D_240 D_224, D_AT(112)
#define D_256 D_240, D_AT(120)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define EACH_WIDTH(USE) \
  static_assert(COUNT % 8 == 0 && COUNT <= 128, "N is a multiple of 16, up to 256"); \
  USE(16, 8, 9, 10, 11, 12) USE(32, 16, 17, 18, 19, 20) USE(48, 24, 25, 26, 27, 28) USE(64, 32, 33, 34, 35, 36) \
  USE(80, 40, 41, 42, 43, 44) USE(96, 48, 49, 50, 51, 52) USE(112, 56, 57, 58, 59, 60) USE(128, 64, 65, 66, 67, 68) \
  USE(144, 72, 73, 74, 75, 76) USE(160, 80, 81, 82, 83, 84) USE(176, 88, 89, 90, 91, 92) USE(192, 96, 97, 98, 99, 100) \
  USE(208, 104, 105, 106, 107, 108) USE(224, 112, 113, 114, 115, 116) USE(240, 120, 121, 122, 123, 124) USE(256, 128, 129, 130, 131, 132)
#define WGMMA(width, shape, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width shape " {" NAMES_##width "}, " operands ";" : D_##width : __VA_ARGS__)

// d (64 x N) += a (64 x 32 bytes) * b (32 bytes x N), where N = 2 COUNT; or d = a * b, unless it ADDS. The operands are
// descriptors of shared memory, K-major unless transposed, which TF32 cannot be.
template <class T, bool TRANSPOSE_A, bool TRANSPOSE_B, bool ADDS = true, int COUNT> DEVICE void wgmma(float (&d)[COUNT], u64 a, u64 b) {
#define INPUTS "l"(a), "l"(b), "n"(int(ADDS)), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B))
#define FROM_SHARED(width, A, B, ADD, TA, TB) \
  if constexpr (2 * COUNT == width) { \
    if constexpr (same_type<T, float>) WGMMA(width, "k8.f32.tf32.tf32", "%" #A ", %" #B ", %" #ADD ", 1, 1", INPUTS); \
    else if constexpr (same_type<T, half>) WGMMA(width, "k16.f32.f16.f16", "%" #A ", %" #B ", %" #ADD ", 1, 1, %" #TA ", %" #TB, INPUTS); \
    else WGMMA(width, "k16.f32.bf16.bf16", "%" #A ", %" #B ", %" #ADD ", 1, 1, %" #TA ", %" #TB, INPUTS); \
  }
  EACH_WIDTH(FROM_SHARED)
#undef INPUTS
}
// The same with each warp's rows of `a` in registers, as mma takes them. They stay untouched until the wait. `b` is
// K-major in TF32, and by default transposed in a 16-bit type.
template <class T = float, bool TRANSPOSE_B = sizeof(T) == 2, int COUNT> DEVICE void wgmma_from_registers(float (&d)[COUNT], const u32 (&a)[4], u64 b) {
#define HELD(width, shape, A0, A1, A2, A3, B, transposed) \
  WGMMA(width, shape, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", 1, 1, 1" transposed, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define HELD_16_BIT(width, shape, ...) \
  { if constexpr (TRANSPOSE_B) HELD(width, shape, __VA_ARGS__, ", 1"); else HELD(width, shape, __VA_ARGS__, ", 0"); }
#define FROM_REGISTERS(width, A0, A1, A2, A3, B) \
  if constexpr (2 * COUNT == width) { \
    if constexpr (same_type<T, float>) HELD(width, "k8.f32.tf32.tf32", A0, A1, A2, A3, B, ""); \
    else if constexpr (same_type<T, half>) HELD_16_BIT(width, "k16.f32.f16.f16", A0, A1, A2, A3, B) \
    else HELD_16_BIT(width, "k16.f32.bf16.bf16", A0, A1, A2, A3, B) \
  }
  EACH_WIDTH(FROM_REGISTERS)
}
