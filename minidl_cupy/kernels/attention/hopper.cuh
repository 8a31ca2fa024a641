// The block that runs each pass of attention on Hopper.
//
//   Tile        Each consumer warpgroup has 64 rows of one head, and takes the columns TILE_N at a time. Blocks are
//               persistent, and BLOCKS of them share an SM.
//   Pipeline    One producer warp, and two TmaPipelines: for the resident rows, and for the streamed columns.
//   Epilogue    Results take the place of the resident rows. Another warp stores them by TMA, and then releases the stage.
//   OVERLAP     A step's exponentials are taken while the step before it is still being accumulated. That needs more
//               registers. Without it, only other warpgroups keep the tensor cores busy meanwhile.
//   Bound by    memory up to a few hundred tokens, and then by the tensor cores and the exponentials.
#pragma once
#include <kernels/attention/passes.cuh>
#include <kernels/kit/pipelines.cuh>

namespace attention {

template <int WARPGROUPS> struct WgmmaTeams {
  static constexpr int COUNT = WARPGROUPS, ROWS = WGMMA_M, FRAGMENTS = 1;
  // A step is 1, or 0 where the operand is broadcast.
  struct Source {
    TensorMap map;
    int row_step, head_step, batch_step;
  };
  using Statistics = TensorMap;

  static DEVICE int warp_row() { return wgmma_warp_row(); }
  template <int PITCH> static DEVICE u64 descriptor(u32 address, u32 leading_bytes = 16) {
    constexpr u32 STRIDE = 8 * PITCH >> 4, SWIZZLE = (PITCH == ROW_BYTES ? 1u : 2u) << 30;
    return u64(STRIDE | SWIZZLE) << 32 | u32(make_descriptor(address, leading_bytes));
  }
  // Each product is one group of wgmmas.
  template <class Tile> static DEVICE void multiply(typename Tile::Scores& scores, u32 resident, u32 streamed) {
    using T = typename Tile::T;
    const u64 a = descriptor<Tile::PITCH>(resident), b = descriptor<Tile::PITCH>(streamed);
    const auto along = [](int k, int rows) { return k / Tile::PANEL * rows * Tile::PITCH + k % Tile::PANEL * 2; };
    wgmma_fence();
    wgmma<T, false, false, false>(scores, a, b);
    UNROLLED for (int k = 16; k < Tile::WIDTH; k += 16)
      wgmma<T, false, false>(scores, advance_descriptor(a, along(k, Tile::TILE_M)), advance_descriptor(b, along(k, Tile::TILE_N)));
    wgmma_commit();
  }
  template <class Tile> static DEVICE void accumulate(typename Tile::Sums& sums, const typename Tile::Weights& weights, u32 streamed) {
    const u64 b = descriptor<Tile::PITCH>(streamed, Tile::TILE_N * Tile::PITCH);
    wgmma_fence();
    UNROLLED for (int k = 0; k < Tile::TILE_N / 16; ++k)
      wgmma_from_registers<typename Tile::T>(sums, weights[k], advance_descriptor(b, 16 * k * Tile::PITCH));
    wgmma_commit();
  }
  template <int PENDING> static DEVICE void wait() { wgmma_wait<PENDING>(); }
  // ptxas lifts a wait for wgmmas above the arithmetic that should overlap them, unless a branch lies between. Waiting
  // again for a stage that is full already is such a branch.
  static DEVICE void end_arithmetic(const TmaPipeline& streamed) { streamed.consumer_wait(); }
  static DEVICE void store_matrices(u32 row, const u32 (&four)[4]) { stmatrix<false>(row, four); }
};

template <class Pass, int BLOCKS, bool OVERLAP> struct HopperBlock {
  using Tile = typename Pass::Tile;
  using Source = typename Tile::Team::Source;
  static constexpr int CONSUMERS = Tile::Team::COUNT, CONSUMER_WARPS = 4 * CONSUMERS, WARPGROUPS = CONSUMERS + 1;
  static constexpr int THREADS = WARPGROUPS * WARPGROUP, MIN_BLOCKS = BLOCKS, MOST_STAGES = Pass::MOST_STAGES;
  static constexpr int FIRST_REGISTERS = 64 / (WARPGROUPS * BLOCKS) * 8;
  static constexpr int CONSUMER_REGISTERS = (WARPGROUPS * FIRST_REGISTERS - 24) / CONSUMERS / 8 * 8;
  static constexpr int PRODUCER_REGISTERS = WARPGROUPS * FIRST_REGISTERS - CONSUMERS * CONSUMER_REGISTERS;
  static constexpr int RESIDENT_BYTES = Pass::RESIDENT * Tile::RESIDENT_BYTES;

  // The stages follow it.
  struct alignas(1024) SharedStorage {
    typename Pass::Shared own;
    StageBarriers resident[MOST_STAGES], streamed[MOST_STAGES];
    StageBarriers laid_out[MOST_STAGES];  // uses the `full` ones
  };
  struct Params {
    typename Tile::Given operands;
    typename Pass::Params own;
    TensorMap results[Pass::SUMS];
    PersistentScheduler scheduler;
    FastDivmod units, heads;
    int last_tile;
    StageLayout resident, streamed;
  };

  static DEVICE u32 laid_out_barrier(const TmaPipeline& resident) { return resident.full_barrier() + 2 * sizeof(SharedStorage::resident); }

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    const int warp = warp_index();
    TmaPipeline resident{p.resident, base, base + OFFSET_OF(SharedStorage, resident)};
    TmaPipeline streamed{p.streamed, base, base + OFFSET_OF(SharedStorage, streamed)};
    resident.init<THREADS / WARP>(warp, 1), streamed.init<THREADS / WARP>(THREADS / WARP - 1 - warp, CONSUMER_WARPS);
    if (warp < MOST_STAGES && elect_one()) mbarrier_init(laid_out_barrier(resident) + int(sizeof(StageBarriers)) * warp, CONSUMER_WARPS);
    if (warp == CONSUMER_WARPS && elect_one())
      UNROLLED for (int i = 0; i < 2; ++i) prefetch_tensor_map(p.operands.resident[i % Pass::RESIDENT].map), prefetch_tensor_map(p.operands.streamed[i].map);
    publish_barriers();

    if (warp >= CONSUMER_WARPS) {
      setmaxnreg_dec<PRODUCER_REGISTERS>();
      if (warp == CONSUMER_WARPS) Tile::for_each_tile(p, [&](Place at) { produce(p, resident, streamed, at); });
      if (warp == CONSUMER_WARPS + 1) grid_dependency_sync(), Tile::for_each_tile(p, [&](Place at) { store(p, resident, at); });
    } else {
      setmaxnreg_inc<CONSUMER_REGISTERS>();
      grid_dependency_sync();
      Tile::for_each_tile(p, [&](Place at) { consume(p, resident, streamed, at, warp / 4 * WGMMA_M); });
    }
  }

  template <int ROWS, int COUNT = Tile::PANELS, int STEP = Tile::PANEL>
  static DEVICE void load(const Source& source, u32 target, u32 barrier, int batch, int head, int row, int column = 0) {
    UNROLLED for (int panel = 0; panel < COUNT; ++panel) {
      const int at[] = {column + panel * STEP, row * source.row_step, head * source.head_step, batch * source.batch_step};
      tma_load(target + panel * ROWS * STEP * 2, source.map, barrier, at);
    }
  }
  static DEVICE void load_stage(const typename Tile::Given& p, u32 stage, u32 barrier, const Place& at) {
    const int head = Tile::BY_KEYS ? at.query_head : p.group.divide(at.head);
    UNROLLED for (int i = 0; i < 2; ++i) load<Tile::TILE_N>(p.streamed[i], stage + i * Tile::STREAMED_BYTES, barrier, at.batch, head, at.column);
    const int query = Tile::BY_KEYS ? at.column : at.row, key = Tile::BY_KEYS ? at.row : at.column;
    if constexpr (Tile::MASKED) load<Tile::MASK_ROWS, Tile::MASK_PANELS, 64>(p.mask, stage + Tile::MASK_AT, barrier, at.batch, at.query_head, query, key);
  }
  static DEVICE void load_statistics(const Params& p, const TmaPipeline& streamed, const Place& at) {
    const int start[] = {at.column, 0, at.batch * p.operands.query_heads + at.query_head};
    tma_load(streamed.base + streamed.stage * u32(sizeof(typename Pass::Shared) / MOST_STAGES), p.own.statistics, streamed.full_barrier(), start);
  }

  static DEVICE void produce(const Params& p, TmaPipeline& resident, TmaPipeline& streamed, const Place& at) {
    resident.produce<true>(RESIDENT_BYTES, [&](u32 stage, u32 barrier) {
      UNROLLED for (int i = 0; i < Pass::RESIDENT; ++i)
        load<Tile::TILE_M>(p.operands.resident[i], stage + i * Tile::RESIDENT_BYTES, barrier, at.batch, at.head, at.row);
    });
    if constexpr (Pass::READS_OUTPUT)
      streamed.produce<true>(Tile::RESIDENT_BYTES, [&](u32 stage, u32 barrier) {
        load<Tile::TILE_M>(p.own.output, stage, barrier, at.batch, at.head, at.row);
      });
    const KRange steps = Tile::steps_of(p.operands, at.row, Tile::TILE_M);
    NOT_UNROLLED for (int step = steps.begin; step < steps.end; ++step)
      streamed.produce<true>(Tile::STAGE_BYTES + Pass::STATISTICS_BYTES, [&](u32 stage, u32 barrier) {
        const Place place = Tile::at_step(p.operands, at, step);
        load_stage(p.operands, stage, barrier, place);
        if constexpr (Tile::BY_KEYS) load_statistics(p, streamed, place);
      });
  }

  static DEVICE void store(const Params& p, TmaPipeline& resident, const Place& at) {
    mbarrier_wait(laid_out_barrier(resident), resident.phase_bit);
    fence_async_proxy();
    if (elect_one()) {
      UNROLLED for (int panel = 0; panel < Pass::SUMS * Tile::PANELS; ++panel) {
        const int start[] = {panel % Tile::PANELS * Tile::PANEL, at.row, at.head, at.batch};
        tma_store(resident.data() + panel * Tile::TILE_M * Tile::PITCH, p.results[panel / Tile::PANELS], start);
      }
      tma_store_commit(), tma_store_wait<0>(), mbarrier_arrive(resident.empty_barrier());
    }
    resident.advance();
  }

  static DEVICE void release(u32 barrier) {
    __syncwarp();  // one lane arrives for what all have read or written
    if (lane_index() == 0) mbarrier_arrive(barrier);
  }

  static DEVICE void consume(const Params& p, TmaPipeline& resident, TmaPipeline& streamed, Place at, int own_m) {
    const KRange all = Tile::steps_of(p.operands, at.row, Tile::TILE_M);
    at.row += own_m;
    const auto hand_over = [&] { release(laid_out_barrier(resident)), resident.advance(); };
    const auto skip = [&](int count) {
      NOT_UNROLLED for (; count > 0; --count) streamed.consumer_wait(), release(streamed.empty_barrier()), streamed.advance();
    };
    if (at.row >= p.operands.rows) return resident.consumer_wait(), hand_over(), skip(Pass::READS_OUTPUT + all.end - all.begin);
    const KRange steps = Tile::steps_of(p.operands, at.row, WGMMA_M);
    Pass pass{p.operands, p.own, resident.data() + own_m * Tile::PITCH};
    pass.start(at);
    resident.consumer_wait();
    if constexpr (Pass::READS_OUTPUT) {
      streamed.consumer_wait();
      pass.read_output(streamed.data() + own_m * Tile::PITCH);
      release(streamed.empty_barrier()), streamed.advance();
    }
    if (Tile::BY_KEYS) skip(steps.begin - all.begin);

    // A step's scores become weights, which multiply its stage. That stage is `held` until they have.
    u32 held, held_barrier;
    const auto issue_held = [&] { pass.accumulate(held); };
    const auto retire_held = [&] { wgmma_wait<0>(), pass.pin_sums(), release(held_barrier); };
    const auto take_step = [&](int step, bool overlaps) {
      typename Pass::Scores scores;
      streamed.consumer_wait();
      pass.multiply(scores, streamed.data());
      const Place place = Tile::at_step(p.operands, at, step);
      if (overlaps) issue_held(), pass.template weigh<Pass::SUMS>(scores, streamed, place), Tile::Team::end_arithmetic(streamed), retire_held();
      else pass.template weigh<0>(scores, streamed, place);
      pass.round(scores);
      held = streamed.data(), held_barrier = streamed.empty_barrier(), streamed.advance();
    };
    int step = steps.begin;
    if constexpr (OVERLAP) {
      take_step(step, false);
      NOT_UNROLLED while (++step < steps.end) take_step(step, true);
      issue_held(), retire_held();
    } else {
      NOT_UNROLLED do take_step(step, false), issue_held(), retire_held();
      while (++step < steps.end);
    }

    pass.finish(at);
    fence_async_proxy(), hand_over();
    if (!Tile::BY_KEYS) skip(all.end - steps.end);
  }
};
}  // namespace attention
