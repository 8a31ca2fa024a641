// The stages that a persistent block's tiles pass through. blockIdx.x is its N tile, and blockIdx.y its first work tile.
//
// Unlike the kit's TmaPipeline it has no producer warp, whose registers the MMAs need: the last warp to release a stage
// refills it. No warp waits for another, so they drift apart, and one's stores overlap another's MMAs. With cp.async
// all threads load, and there is a barrier for each tile.
#pragma once
#include <kernels/conv/narrow/tiles.cuh>

namespace conv::narrow {

constexpr int MAX_STAGES = 8, MAX_CP_ASYNC_STAGES = 4;

// The stages follow it.
struct alignas(128) SharedStorage {
  u64 full[MAX_STAGES], empty[MAX_STAGES];
  u32 releases[MAX_STAGES];
  u32 zeros[64], unused;  // wgrad reads zeros for a stack's repeated columns
};
DEVICE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(shared_memory()); }
DEVICE char* first_stage() { return shared_memory() + sizeof(SharedStorage); }

// Reads a word of each line of the parameters, so that they miss the constant cache together, and early.
template <class Params> DEVICE void preload_params(const Params& p) {
  constexpr int LINE = 64, BYTES = sizeof(Params) - sizeof(p.taps) + LINE;  // with the first few taps
  u32 mixed = 0;
  UNROLLED for (int at = 0; at < BYTES; at += LINE) mixed ^= reinterpret_cast<const u32*>(&p)[at / 4];
  if (threadIdx.x == 0) shared().unused = mixed;
}

template <class Loader, int OPERANDS> struct Pipeline {
  Operand<Loader> operands[OPERANDS];
  Tiling tiling;
  int stages, stage_bytes, loaded_bytes;

  DEVICE u32 address_of(int stage) const { return shared_address(first_stage()) + stage * stage_bytes; }

  DEVICE void produce(int stage, int tile) const {
    if (tile >= tiling.count) return;
    const Coord corner = tiling.corner_of(tile);
    if constexpr (Loader::USES_TMA) {
      const u32 barrier = shared_address(&shared().full[stage]);
      mbarrier_arrive_expect_tx(barrier, loaded_bytes);
      UNROLLED for (const auto& operand : operands) operand.load(address_of(stage), corner, barrier);
    } else {
      UNROLLED for (const auto& operand : operands) operand.load(address_of(stage), corner);
    }
  }
  // By so many tiles cp.async runs ahead.
  DEVICE int lead() const { return max(stages - 1, 1); }

  // The last warp has the least of the filter to load.
  static DEVICE bool is_first_producer() { return threadIdx.x == blockDim.x - WARP; }

  // It needs no result of the previous kernel.
  DEVICE void init() const {
    if constexpr (Loader::USES_TMA) {
      if (!is_first_producer()) return;
      UNROLLED for (const auto& operand : operands) prefetch_tensor_map(operand.loader.map);
      NOT_UNROLLED for (int stage = 0; stage < stages; ++stage) {
        mbarrier_init(shared_address(&shared().full[stage]), 1);
        mbarrier_init(shared_address(&shared().empty[stage]), blockDim.x / WARP);
        shared().releases[stage] = 0;
      }
      fence_async_proxy();
    }
  }

  // Begins the first loads, once the previous kernel is done. The block must synchronize between this and `for_each_stack`.
  DEVICE void start() const {
    if constexpr (Loader::USES_TMA) {
      if (!is_first_producer()) return;
      grid_dependency_sync();
      NOT_UNROLLED for (int stage = 0; stage < stages; ++stage) produce(stage, blockIdx.y + stage * gridDim.y);
    } else {
      grid_dependency_sync();
      NOT_UNROLLED for (int stage = 0; stage < lead(); ++stage) produce(stage, blockIdx.y + stage * gridDim.y), cp_async_commit();
    }
  }

  // By a whole warp, after the stage's earlier `uses`. Every lane's reads are ordered ahead of the refill by a chain:
  // the warp's barrier, the release and acquire of `empty`, and the proxy fence. The relaxed count only picks the last
  // warp. A releasing count, or a fence in every warp, would also wait for the warp's stores to global memory.
  DEVICE void consumer_release(int stage, int uses, int next_tile) const {
    const u32 empty = shared_address(&shared().empty[stage]);
    u32 releases = 0;
    __syncwarp();
    if (elect_one()) mbarrier_arrive(empty), releases = atomicAdd(&shared().releases[stage], 1u) + 1;
    if (!any_in_warp(releases == (uses + 1) * (blockDim.x / WARP))) return;
    mbarrier_wait(empty, uses & 1);
    fence_async_proxy();
    if (elect_one()) produce(stage, next_tile);
  }

  // Calls work(stage's address, tile's corner, stack). The stacks are dealt in turn to `warps`, of which this is `warp`.
  template <class Work> DEVICE void for_each_stack(int warp, int warps, Work work) const {
    int stage = 0, uses = 0, stack = warp;  // the lowest bit of `uses` is the phase bit
    NOT_UNROLLED for (int tile = blockIdx.y; tile < tiling.count; tile += gridDim.y) {
      const Coord corner = tiling.corner_of(tile);
      if constexpr (Loader::USES_TMA) {
        mbarrier_wait(shared_address(&shared().full[stage]), uses & 1);
      } else {
        if (stages == MAX_CP_ASYNC_STAGES) cp_async_wait<MAX_CP_ASYNC_STAGES - 2>();
        else if (stages > 2) cp_async_wait<1>();
        else cp_async_wait<0>();
        __syncthreads();
        if (stages > 1) produce((stage ? stage : stages) - 1, tile + lead() * gridDim.y), cp_async_commit();
      }
      NOT_UNROLLED for (; stack < tiling.stacks; stack += warps) work(address_of(stage), corner, stack);
      stack -= tiling.stacks;
      if constexpr (Loader::USES_TMA) {
        const int next = tile + stages * gridDim.y;
        if (next < tiling.count) consumer_release(stage, uses, next);
      } else if (stages == 1) {
        __syncthreads();
        produce(0, tile + gridDim.y), cp_async_commit();
      }
      if (++stage == stages) stage = 0, ++uses;
    }
  }
};
}  // namespace conv::narrow
