// The two ways to keep loads in flight while a block multiplies. Each cycles through stages of shared memory.
#pragma once
#include <kernels/kit/common.cuh>

// Every thread both loads and multiplies (sm_80). The loads run STAGES - 1 stages ahead, and one barrier a stage both
// publishes it and frees the one before. Unless ASYNC, the threads fill the stages with ordinary stores.
template <int STAGES, bool ASYNC = true> struct CpAsyncPipeline {
  int stage_bytes, writing = 0, reading = 0;  // the last two are stages, in bytes from the first

  DEVICE void advance(int& offset) { offset = offset == (STAGES - 1) * stage_bytes ? 0 : offset + stage_bytes; }
  // Due for every stage, even one with nothing left to load, since the wait counts the groups.
  DEVICE void producer_commit() {
    if constexpr (ASYNC) cp_async_commit();
    advance(writing);
  }
  DEVICE void consumer_wait() const {
    if constexpr (ASYNC) cp_async_wait<STAGES - 2>();
    __syncthreads();
  }
  DEVICE void consumer_release() { advance(reading); }
};

// Where a TmaPipeline's stages lie in shared memory. The planner chooses it.
struct StageLayout { int offset, stage_bytes, stages; };
// TMA completes a stage's `full` barrier, and each consumer warp arrives at its `empty` one.
struct StageBarriers { u64 full, empty; };
constexpr int MAX_STAGES = 16;

// Through a shuffle, or the compiler would read a slow special register anew at each use.
DEVICE u32 shared_base() { return shuffle_word(shared_address(shared_memory()), 0); }

// Warp specialization (sm_90): a producer warp issues TMA loads, and consumer warps multiply. Each has its own copy of
// this struct, whose phase bit flips whenever the stage wraps around.
struct TmaPipeline {
  const StageLayout& layout;
  u32 base, barriers;  // the addresses of shared memory, and of StageBarriers[MAX_STAGES]
  int stage = 0, phase_bit = 0, first_stage = 0;  // the last is where this producer began

  DEVICE u32 data() const { return base + layout.offset + stage * layout.stage_bytes; }
  DEVICE u32 full_barrier(int index) const { return barriers + int(sizeof(StageBarriers)) * index; }
  DEVICE u32 full_barrier() const { return full_barrier(stage); }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }

  // The block's WARPS warps share the stages out. `publish_barriers` must follow.
  template <int WARPS> DEVICE void init(int warp, int consumer_warps) const {
    NOT_UNROLLED for (int index = warp; index < layout.stages; index += WARPS)
      if (elect_one()) mbarrier_init(full_barrier(index), 1), mbarrier_init(full_barrier(index) + 8, consumer_warps);
  }
  DEVICE void producer_wait() const { mbarrier_wait(empty_barrier(), phase_bit ^ 1); }
  // By a whole warp. Once the stage is empty, one lane calls load(stage's address, barrier), which brings `bytes`.
  // If consumers read the stage with ordinary loads, a proxy fence must lie between those and TMA's writes. It is here
  // because a consumer's own would wait for its stores to global memory.
  //
  // It waits for the previous kernel itself. A producer's set-up takes half a microsecond, which then overlaps that kernel.
  template <bool READ_BY_THREADS = false, class Load> DEVICE void produce(u32 bytes, Load load) {
    producer_wait();
    if constexpr (READ_BY_THREADS) fence_async_proxy();
    if (stage == first_stage) grid_dependency_sync();
    if (elect_one()) mbarrier_arrive_expect_tx(full_barrier(), bytes), load(data(), full_barrier());
    advance();
  }
  DEVICE void consumer_wait() const { mbarrier_wait(full_barrier(), phase_bit); }
  DEVICE bool is_full() const { return mbarrier_test(full_barrier(), phase_bit); }
  // By a whole warp. MMAs in flight hold a stage after the pipeline has advanced, so it goes by its barrier; 0 is none.
  static DEVICE void consumer_release(u32 empty_barrier) {
    if (empty_barrier && lane_index() == 0) mbarrier_arrive(empty_barrier);
  }
  DEVICE void advance() { if (++stage == layout.stages) stage = 0, phase_bit ^= 1; }
  DEVICE void advance(int count) {
    const int wraps = (stage + count) / layout.stages;
    stage += count - wraps * layout.stages, phase_bit ^= wraps & 1;
  }
};

// For a cluster whose blocks multicast into each other's stages. A stage is empty once the consumers of all BLOCKS have
// released it, so `init` must count them all, and `cluster_sync` must follow it.
template <int BLOCKS> struct MulticastPipeline : TmaPipeline {
  template <bool READ_BY_THREADS = false, class Load> DEVICE void produce(u32 bytes, Load load) {
    static_assert(!READ_BY_THREADS);
    mbarrier_wait_for_cluster(empty_barrier(), phase_bit ^ 1);
    if (stage == first_stage) grid_dependency_sync();
    if (elect_one()) mbarrier_arrive_expect_tx(full_barrier(), bytes), load(data(), full_barrier());
    advance();
  }
  static DEVICE void consumer_release(u32 empty_barrier) {
    if (empty_barrier && lane_index() < BLOCKS) mbarrier_arrive_in_cluster(empty_barrier, lane_index());
  }
  // By the producer, at its end: the block must outlive the others' arrivals at its barriers.
  DEVICE void drain() {
    NOT_UNROLLED for (int left = layout.stages; left; --left, advance()) mbarrier_wait_for_cluster(empty_barrier(), phase_bit ^ 1);
  }
};

// Shows the initialized barriers to TMA and to every warp.
DEVICE void publish_barriers() {
  fence_async_proxy();
  __syncthreads();
}
// The same, and then every warp waits for the previous kernel's results.
DEVICE void finish_prologue() { publish_barriers(), grid_dependency_sync(); }
