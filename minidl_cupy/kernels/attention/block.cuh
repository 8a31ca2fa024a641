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
#include <kernels/attention/tiles.cuh>
#include <kernels/kit/scheduler.cuh>

namespace attention {

template <class Pass, int BLOCKS, bool OVERLAP> struct Block {
  using Tile = typename Pass::Tile;
  static constexpr int CONSUMER_WARPS = 4 * Tile::CONSUMERS, WARPGROUPS = Tile::CONSUMERS + 1;
  static constexpr int THREADS = WARPGROUPS * WARPGROUP, MIN_BLOCKS = BLOCKS, MOST_STAGES = Pass::MOST_STAGES;
  static constexpr int FIRST_REGISTERS = 64 / (WARPGROUPS * BLOCKS) * 8;
  static constexpr int CONSUMER_REGISTERS = (WARPGROUPS * FIRST_REGISTERS - 24) / Tile::CONSUMERS / 8 * 8;
  static constexpr int PRODUCER_REGISTERS = WARPGROUPS * FIRST_REGISTERS - Tile::CONSUMERS * CONSUMER_REGISTERS;
  static constexpr int RESIDENT_BYTES = Pass::RESIDENT * Tile::RESIDENT_BYTES;

  // The stages follow it.
  struct alignas(1024) SharedStorage {
    typename Pass::Shared own;
    StageBarriers resident[MOST_STAGES], streamed[MOST_STAGES];
    StageBarriers laid_out[MOST_STAGES];  // uses the `full` ones
  };
  struct Params {
    Operands operands;
    typename Pass::Params own;
    TensorMap results[Pass::SUMS];
    PersistentScheduler scheduler;
    FastDivmod units, heads;  // a unit is a work tile, or if causal a long one and a short one
    int last_tile;
    StageLayout resident, streamed;
  };

  // BY_KEYS goes backwards, so it starts with what the pass before it has left in L2.
  template <class Visit> static DEVICE void for_each_tile(const Params& p, Visit visit) {
    p.scheduler.for_each(blockIdx.x, [&](int index) {
      if (Tile::BY_KEYS) index = p.scheduler.work_tiles - 1 - index;
      const int unit = p.units.divmod(index), head = p.heads.divmod(index);
      NOT_UNROLLED for (int tile = p.operands.causal ? p.last_tile - unit : unit;; tile = unit) {
        visit(Place{tile * Tile::TILE_M, 0, head, head, index});
        if (tile == unit) break;
      }
    });
  }
  // The steps that `count` rows from `row` on need: at least one. BY_KEYS has a step for each query head of the group.
  static DEVICE KRange steps_of(const Operands& p, int row, int count) {
    const int all = ceil_div(p.columns, Tile::TILE_N);
    if (Tile::BY_KEYS) return {p.causal ? min(row / Tile::TILE_N, all - 1) * p.group.value : 0, all * p.group.value};
    return {0, p.causal ? min(ceil_div(row + count, Tile::TILE_N), all) : all};
  }
  static DEVICE Place at_step(const Operands& p, Place at, int step) {
    if (Tile::BY_KEYS) at.query_head = at.head * p.group.value + p.group.divmod(step);
    at.column = step * Tile::TILE_N;
    return at;
  }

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
    finish_prologue();

    if (warp >= CONSUMER_WARPS) {
      setmaxnreg_dec<PRODUCER_REGISTERS>();
      if (warp == CONSUMER_WARPS) for_each_tile(p, [&](Place at) { produce(p, resident, streamed, at); });
      if (warp == CONSUMER_WARPS + 1) for_each_tile(p, [&](Place at) { store(p, resident, at); });
    } else {
      setmaxnreg_inc<CONSUMER_REGISTERS>();
      for_each_tile(p, [&](Place at) { consume(p, resident, streamed, at, warp / 4 * WGMMA_M); });
    }
  }

  static DEVICE void produce(const Params& p, TmaPipeline& resident, TmaPipeline& streamed, const Place& at) {
    resident.produce<true>(RESIDENT_BYTES, [&](u32 stage, u32 barrier) {
      UNROLLED for (int i = 0; i < Pass::RESIDENT; ++i)
        Tile::template load<Tile::TILE_M>(p.operands.resident[i], stage + i * Tile::RESIDENT_BYTES, barrier, at.batch, at.head, at.row);
    });
    if constexpr (Pass::READS_OUTPUT)
      streamed.produce<true>(Tile::RESIDENT_BYTES, [&](u32 stage, u32 barrier) {
        Tile::template load<Tile::TILE_M>(p.own.output, stage, barrier, at.batch, at.head, at.row);
      });
    const KRange steps = steps_of(p.operands, at.row, Tile::TILE_M);
    NOT_UNROLLED for (int step = steps.begin; step < steps.end; ++step)
      streamed.produce<true>(Tile::STAGE_BYTES + Pass::STATISTICS_BYTES, [&](u32 stage, u32 barrier) {
        const Place place = at_step(p.operands, at, step);
        Tile::load_stage(p.operands, stage, barrier, place);
        if constexpr (Tile::BY_KEYS) Pass::load_statistics(p.operands, p.own, streamed, place);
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
    const KRange all = steps_of(p.operands, at.row, Tile::TILE_M);
    at.row += own_m;
    const auto hand_over = [&] { release(laid_out_barrier(resident)), resident.advance(); };
    const auto skip = [&](int count) {
      NOT_UNROLLED for (; count > 0; --count) streamed.consumer_wait(), release(streamed.empty_barrier()), streamed.advance();
    };
    if (at.row >= p.operands.rows) return resident.consumer_wait(), hand_over(), skip(Pass::READS_OUTPUT + all.end - all.begin);
    const KRange steps = steps_of(p.operands, at.row, WGMMA_M);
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
      const Place place = at_step(p.operands, at, step);
      if (overlaps) issue_held(), pass.template weigh<Pass::SUMS>(scores, streamed, place), end_arithmetic(streamed), retire_held();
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
