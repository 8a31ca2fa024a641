// The matrix product on Hopper: D (M x N) = A (M x K) * B (K x N), for each matrix of a batch.
//
//   Tile        Each consumer warpgroup holds WARPGROUP_M x TILE_N. They are cooperative, one above the other on one tile,
//               or two play PING_PONG. Blocks are persistent.
//   Pipeline    One producer warp, and a TmaPipeline whose stages hold a K tile of both operands.
//   Cluster     Either PAIRED blocks take adjacent tiles, and each multicasts half of the operand that they share. Or
//               SPLITS blocks split one tile's K, and add it up through each other's shared memory.
//   EXCHANGED   The planner has made the problem's B this kernel's A, so D is stored transposed.
//   TF32        wgmma cannot transpose it. So a transposed A, which is always EXCHANGED, goes through registers. If B is
//               transposed too, spare warps transpose it in each stage.
//   REALIGNS    A's rows are not aligned, so two warpgroups of producers load it, as in realigner.cuh.
//   Bound by    the tensor cores and the card's power, or by memory where K is short.
#pragma once
#include <kernels/matmul/boxes.cuh>
#include <kernels/matmul/panels.cuh>
#include <kernels/matmul/realigner.cuh>
#include <kernels/matmul/wgmma.cuh>

namespace matmul {

// The result is of type D. It leaves by TMA if there are BUFFERS for that, and else in vectors of VECTOR.
template <class T, class D, bool TRANSPOSED_A, bool TRANSPOSED_B, bool EXCHANGED, bool REALIGNS, int WARPGROUP_M, int TILE_N,
          int CONSUMERS, bool PING_PONG, bool PAIRED, int SPLITS, int BUFFERS, int VECTOR, class Epilogue>
struct Hopper {
  static constexpr int CONSUMER_WARPS = 4 * CONSUMERS, SHARERS = PING_PONG ? 1 : CONSUMERS, CLUSTER = PAIRED ? 2 : SPLITS;
  static constexpr int TILE_M = SHARERS * WARPGROUP_M, TILE_K = ROW_BYTES / sizeof(T), M_FRAGMENTS = WARPGROUP_M / WGMMA_M;
  static constexpr bool A_IN_REGISTERS = sizeof(T) == 4 && TRANSPOSED_A, TRANSPOSES_B = sizeof(T) == 4 && TRANSPOSED_B;
  // A lone consumer needs no more registers than it starts with, and then leaves room for a second block on its SM.
  static constexpr int THREADS = CONSUMERS == 1 ? WARPGROUP + WARP : (CONSUMERS + 1 + REALIGNS) * WARPGROUP, MIN_BLOCKS = CONSUMERS == 1 ? 2 : 1;
  static constexpr int PREPARERS = REALIGNS ? REALIGNING_WARPS : !TRANSPOSES_B ? 0 : TILE_N % 96 ? 2 : 3;  // warps that rework each stage
  static constexpr int PRODUCER_REGISTERS = REALIGNS ? 88 : TRANSPOSES_B ? 72 : CONSUMERS == 2 ? 40 : 32;
  static constexpr int CONSUMER_REGISTERS = REALIGNS ? 168 : TRANSPOSES_B ? 216 : CONSUMERS == 2 ? 232 : 160;
  static constexpr int PING_PONG_BARRIER = 1, CONSUMER_BARRIER = 3;
  // A transposed operand comes in squares.
  static constexpr int LOADED_N = TRANSPOSED_B ? (TILE_N + TILE_K - 1) / TILE_K * TILE_K : TILE_N;
  static constexpr int B_AT = TILE_M * ROW_BYTES, TILES_BYTES = B_AT + LOADED_N * ROW_BYTES;
  static constexpr int STAGE_BYTES = REALIGNS ? TILES_BYTES + TILE_M * 16 : TILES_BYTES, REALIGNING_LAG = 3;  // in stages
  static constexpr int PANEL_M = WARPGROUP_M / 4, PANEL_N = sizeof(D) == 2 && TILE_N % 64 == 0 && VECTOR > 1 ? 64 : 32;
  static constexpr int PANEL_ROWS = EXCHANGED ? PANEL_N : PANEL_M, PANEL_COLUMNS = EXCHANGED ? PANEL_M : PANEL_N;
  static constexpr int STRIP_STEP = EXCHANGED ? MMA_M : WGMMA_M, PANELS = TILE_N / PANEL_N;
  using Panels = Choose<BUFFERS == 0, EpiloguePanels<D, PANEL_ROWS, PANEL_COLUMNS, STRIP_STEP, VECTOR>,
                        TmaPanels<D, PANEL_ROWS, PANEL_COLUMNS, STRIP_STEP, BUFFERS>>;
  using BoxesA = Boxes<T, TILE_M, TRANSPOSED_A, PAIRED>;
  using BoxesB = Boxes<T, LOADED_N, TRANSPOSED_B, PAIRED>;
  using Pipeline = Choose<PAIRED, MulticastPipeline<2>, TmaPipeline>;
  using Accumulators = WarpgroupAccumulators<WARPGROUP_M, TILE_N>;
  static_assert(SPLITS == 1 || !(PAIRED || PING_PONG));
  static_assert(!REALIGNS || (CONSUMERS == 2 && CLUSTER == 1));
  static_assert(A_IN_REGISTERS ? EXCHANGED && M_FRAGMENTS == 2 && CONSUMERS == 2 : !TRANSPOSES_B);
  static_assert(A_IN_REGISTERS || !EXCHANGED || (sizeof(D) == 2 && M_FRAGMENTS == 1));

  // The stages follow it.
  struct alignas(1024) SharedStorage {
    char panels[CONSUMER_WARPS][Panels::WARP_BYTES];
    StageBarriers stages[MAX_STAGES];
    StageBarriers prepared[MAX_STAGES];  // uses the `full` ones
  };
  struct Params {
    Choose<REALIGNS, UnalignedOperand<T>, BoxedOperand> a;
    BoxedOperand b;
    typename Panels::Params panels;
    Work work;                      // whose tiles are a cluster's
    PersistentScheduler scheduler;  // among the clusters
    int partner_m, partner_n;       // from the first tile of a pair to the second
    int columns;
    int keeps_b;                    // if REALIGNS: K tile k of B stays in stage k, where the block's first tile loads it
    StageLayout stages;
    Epilogue epilogue;
  };

  static DEVICE int rank() { return blockIdx.x % CLUSTER; }
  static DEVICE u32 prepared_barrier(const TmaPipeline& pipeline) { return pipeline.full_barrier() + sizeof(SharedStorage::stages); }

  // Calls visit(the work tile's number, its place, its K tiles) for each of this block's.
  template <class Visit> static DEVICE void for_each_tile(const Params& p, Visit visit) {
    const int partner_m = PAIRED ? p.partner_m : 0, partner_n = PAIRED ? p.partner_n : 0;
    p.scheduler.for_each(blockIdx.x / CLUSTER, [&](int index) {
      TileGrid::WorkTile tile = p.work.grid.locate(index, TILE_M + partner_m, TILE_N + partner_n);
      tile.first_m += rank() * partner_m, tile.first_n += rank() * partner_n;
      visit(index, tile, p.work.k_splits.range(tile.split * SPLITS + rank() % SPLITS));
    });
  }

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    const int warp = warp_index();
    Pipeline pipeline{TmaPipeline{p.stages, base, base + OFFSET_OF(SharedStorage, stages)}};
    if (warp == CONSUMER_WARPS && elect_one()) {
      if constexpr (!REALIGNS) BoxesA::prefetch(p.a);
      BoxesB::prefetch(p.b);
    }
    if constexpr (BUFFERS > 0) if (warp == 0 && elect_one()) prefetch_tensor_map(p.panels.result);
    pipeline.template init<THREADS / WARP>(warp, 4 * SHARERS * (1 + PAIRED));
    if (PREPARERS && warp < p.stages.stages && elect_one())  // fewer stages fit than there are warps
      mbarrier_init(prepared_barrier(pipeline) + int(sizeof(StageBarriers)) * warp, PREPARERS);
    if constexpr (PAIRED) fence_async_proxy(), cluster_sync();
    else publish_barriers();

    if (warp >= CONSUMER_WARPS) {
      if constexpr (CONSUMERS > 1) setmaxnreg_dec<PRODUCER_REGISTERS>();
      if constexpr (REALIGNS) produce_and_realign(p, pipeline, warp == CONSUMER_WARPS);
      else if (warp == CONSUMER_WARPS) produce(p, pipeline);
      else if (TRANSPOSES_B && warp <= CONSUMER_WARPS + PREPARERS) transpose(p, pipeline, warp - CONSUMER_WARPS - 1);
    } else {
      if constexpr (CONSUMERS > 1) setmaxnreg_inc<CONSUMER_REGISTERS>();
      grid_dependency_sync();
      consume(p, pipeline, warp);
    }
  }

  // ---- The producer, and the warps that prepare its stages

  static DEVICE void produce(const Params& p, Pipeline& pipeline) {
    for_each_tile(p, [&](int, TileGrid::WorkTile tile, KRange k_tiles) {
      int matrix[BATCH_AXES];
      p.work.locate_matrix(matrix, tile.batch);
      const BoxesA a(p.a, tile.first_m, matrix);
      const BoxesB b(p.b, tile.first_n, matrix);
      NOT_UNROLLED for (int k = k_tiles.begin * TILE_K; k < k_tiles.end * TILE_K; k += TILE_K)
        pipeline.template produce<A_IN_REGISTERS>(a.bytes() + b.bytes(), [&](u32 stage, u32 barrier) {
          a.load(stage, barrier, k), b.load(stage + B_AT, barrier, k);
        });
    });
    if constexpr (PAIRED) pipeline.drain();
  }

  // By a whole warp.
  static DEVICE void hand_over(const TmaPipeline& pipeline) {
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive(prepared_barrier(pipeline));
  }

  static DEVICE void produce_and_realign(const Params& p, Pipeline& pipeline, bool loads_b) {
    Realigner<T, TILE_M, TRANSPOSED_A, TILES_BYTES> realigner;
    TmaPipeline behind = pipeline;
    u32 on_their_way = 0, shifts = 0;  // four bits for each such stage
    const auto realign_oldest = [&] { realigner.realign(behind.data(), shifts >> 4 * --on_their_way & 15), hand_over(behind), behind.advance(); };
    for_each_tile(p, [&](int index, TileGrid::WorkTile tile, KRange k_tiles) {
      const bool needs_b = !p.keeps_b || index == blockIdx.x;
      const int first_k = k_tiles.begin * TILE_K;
      realigner.aim(p.a, p.work.matrix_of(p.a.matrices, tile.batch), TRANSPOSED_A ? first_k : tile.first_m, TRANSPOSED_A ? tile.first_m : first_k);
      grid_dependency_sync();
      int matrix[BATCH_AXES];
      p.work.locate_matrix(matrix, tile.batch);
      const BoxesB b(p.b, tile.first_n, matrix);
      NOT_UNROLLED for (int k = first_k; k < k_tiles.end * TILE_K; k += TILE_K) {
        if (on_their_way == REALIGNING_LAG) cp_async_wait<REALIGNING_LAG - 1>(), realign_oldest();
        pipeline.producer_wait();
        realigner.load(pipeline.data(), p.a), cp_async_commit();
        shifts = shifts << 4 | realigner.shift, ++on_their_way;
        if (loads_b) pipeline.produce(needs_b * b.bytes(), [&](u32 stage, u32 barrier) { if (needs_b) b.load(stage + B_AT, barrier, k); });
        else pipeline.advance();
      }
    });
    NOT_UNROLLED for (cp_async_wait<0>(); on_their_way;) realign_oldest();
  }

  static DEVICE void transpose(const Params& p, Pipeline& pipeline, int transposer) {
    for_each_tile(p, [&](int, TileGrid::WorkTile, KRange k_tiles) {
      NOT_UNROLLED for (int k = k_tiles.begin; k < k_tiles.end; ++k, pipeline.advance()) {
        pipeline.consumer_wait();
        NOT_UNROLLED for (int square = transposer; square < TILE_N / 32; square += PREPARERS)
          transpose_square(shared_memory() + (pipeline.data() - pipeline.base) + B_AT + square * SQUARE_BYTES);
        fence_async_proxy(), hand_over(pipeline);
      }
    });
  }

  // ---- The consumers

  static DEVICE void consume(const Params& p, Pipeline& pipeline, int warp) {
    const int warpgroup = warp / 4, own_m = PING_PONG ? 0 : warpgroup * WARPGROUP_M;
    u32 turn = 0, panels_stored = 0;
    for_each_tile(p, [&](int index, TileGrid::WorkTile tile, KRange k_tiles) {
      int left = k_tiles.end - k_tiles.begin;  // never 0
      if (PING_PONG && turn++ % 2 != warpgroup) return pipeline.advance(left);
      Accumulators accumulators = {};
      if (PING_PONG && turn > 1) PingPong<PING_PONG_BARRIER>::wait(warpgroup);
      u32 in_use = 0;
#pragma unroll 1
      do {
        const u32 a = pipeline.data() + own_m * ROW_BYTES;
        const u32 b_stage = REALIGNS && p.keeps_b ? pipeline.base + p.stages.offset + (k_tiles.end - left) * STAGE_BYTES : pipeline.data();
        const u64 b = make_descriptor(b_stage + B_AT, TRANSPOSED_B && !TRANSPOSES_B ? TILE_K * ROW_BYTES : 16);
        pipeline.consumer_wait();
        if constexpr (PREPARERS > 0) mbarrier_wait(prepared_barrier(pipeline), pipeline.phase_bit);
        if constexpr (REALIGNS) fence_async_proxy();  // the realigners' own would wait for their later copies
        if constexpr (A_IN_REGISTERS) wgmma_k_tile_transposed_tf32<true>(accumulators, a, b, [&] { pipeline.consumer_release(in_use); });
        else wgmma_k_tile<T, TRANSPOSED_A, TRANSPOSED_B, K_TILE_STEPS>(accumulators, make_descriptor(a), b), pipeline.consumer_release(in_use);
        in_use = pipeline.empty_barrier(), pipeline.advance();
      } while (--left);
      if (PING_PONG && !p.scheduler.is_last(index)) PingPong<PING_PONG_BARRIER>::hand_over(warpgroup);
      wgmma_wait<0>();
      if constexpr (A_IN_REGISTERS) __syncwarp();  // one lane releases what all have read
      pipeline.consumer_release(in_use);
      pin(accumulators);

      tile.first_m += own_m;
      if (SPLITS == 1 || gather_splits(p, accumulators, warp)) store(p, accumulators, tile, warp, panels_stored);
      if constexpr (SPLITS > 1) cluster_sync_relaxed();  // a block's shared memory must outlive the others' reads
    });
    Panels::finish();
  }

  // Each warp's rows fall to one block of the cluster, which adds the others' accumulators to its own in a fixed order.
  // Returns whether this is that block. A split tile is its block's only one, so they can take the stages' place.
  static DEVICE bool gather_splits(const Params& p, Accumulators& accumulators, int warp) {
    constexpr int COUNT = TILE_N / 2, STEP = CONSUMER_WARPS * WARP;
    float* const own = reinterpret_cast<float*>(shared_memory() + p.stages.offset) + 4 * threadIdx.x;
    const bool gathers = warp % SPLITS == rank();
    named_barrier_sync(CONSUMER_BARRIER, STEP);
    if (!gathers) {
      UNROLLED for (int i = 0; i < M_FRAGMENTS * COUNT; i += 4) {
        const float* four = accumulators[i / COUNT] + i % COUNT;
        store_vector(own + i * STEP, Vector<float, 4>{four[0], four[1], four[2], four[3]});
      }
    }
    cluster_sync();
    if (!gathers) return false;
#pragma unroll(M_FRAGMENTS * COUNT <= 32 ? 3 : 1)
    for (int other = 1; other < SPLITS; ++other)
      UNROLLED for (int i = 0; i < M_FRAGMENTS * COUNT; i += 4) {
        const Vector<float, 4> part = load_from_cluster(shared_address(own + i * STEP), rank() ^ other);
        UNROLLED for (int j = 0; j < 4; ++j) accumulators[i / COUNT][i % COUNT + j] += part[j];
      }
    return true;
  }

  // ---- The epilogue

  static DEVICE void store(const Params& p, Accumulators& accumulators, const TileGrid::WorkTile& tile, int warp, u32& stored) {
    using Panel = typename Panels::Panel;
    constexpr int COUNT = TILE_N / 2, IN_A_PANEL = PANEL_N / 2;
    const int lane = lane_index(), matrix = p.work.result_matrix(tile);
    // Where accumulator `i` of a fragment lies in a panel's row, or if EXCHANGED which row it is in.
    const auto across = [&](int i) { return accumulator_column(i, lane); };
    const auto exchanged_column = [&](int fragment, int i) {
      return A_IN_REGISTERS ? transposed_tf32_row<true>() % 32 + 8 * fragment + i / 2 % 2 : accumulator_row(i, lane);
    };
    const int m = tile.first_m + warp % 4 * (EXCHANGED ? PANEL_M : MMA_M);
    if (p.epilogue.has_bias()) {
      UNROLLED for (int i = 0; i < M_FRAGMENTS * COUNT; ++i) {
        const int fragment = i % M_FRAGMENTS, at = i / M_FRAGMENTS;
        const int column = EXCHANGED ? m + exchanged_column(fragment, at) : tile.first_n + across(at);
        accumulators[fragment][at] += p.epilogue.bias(min(column, p.columns - 1));
      }
    }
    u32 pairs[M_FRAGMENTS][COUNT / 2];  // rounding them all first frees half the registers for the epilogue
    if constexpr (sizeof(D) == 2) {
      UNROLLED for (int i = 0; i < M_FRAGMENTS * COUNT; i += 2)
        pairs[i / COUNT][i % COUNT / 2] = pack<D>(accumulators[i / COUNT][i % COUNT], accumulators[i / COUNT][i % COUNT + 1]);
    }
    const auto lay_out = [&](char* buffer, int panel) {
      UNROLLED for (int fragment = 0; fragment < M_FRAGMENTS; ++fragment)
        UNROLLED for (int i = 0; i < IN_A_PANEL; i += sizeof(D) == 2 ? 8 : 2) {
          const float* own = accumulators[fragment] + panel * IN_A_PANEL;
          if constexpr (sizeof(D) == 2) {
            const u32* four = pairs[fragment] + (panel * IN_A_PANEL + i) / 2;
            const int in_m = MMA_M * fragment + matrix_row<true>(lane / 8), in_n = 2 * i + 8 * matrix_half<true>(lane / 8);
            const int offset = Panel::offset((EXCHANGED ? in_n : in_m) + lane % 8, EXCHANGED ? in_m : in_n);
            stmatrix<EXCHANGED>(shared_address(buffer) + offset, {four[0], four[1], four[2], four[3]});
          } else if constexpr (EXCHANGED) {  // a thread's upper and lower accumulators are adjacent columns
            const int upper = accumulator_in_row(0, i / 2);
            store_vector(Panel::at(buffer, across(upper), exchanged_column(fragment, 0)), Vector<float, 2>{own[upper], own[upper + 2]});
          } else {
            store_vector(Panel::at(buffer, MMA_M * fragment + accumulator_row(i, lane), across(i)), Vector<float, 2>{own[i], own[i + 1]});
          }
        }
    };
    // A generated epilogue may be long, so its code stands once, and only the choice of registers is unrolled. Without
    // `opaque` the compiler would make that choice an index, and the registers an array in local memory.
    char* const buffers = reinterpret_cast<SharedStorage*>(shared_memory())->panels[warp];
#pragma unroll(BUFFERS ? PANELS : 1)
    for (int panel = 0; panel < PANELS; ++panel) {
      const int n = tile.first_n + panel * PANEL_N;
      Panels::store(p.panels, p.epilogue, buffers, stored++, {matrix, EXCHANGED ? n : m, EXCHANGED ? m : n}, [&](char* buffer) {
        UNROLLED for (int each = 0; each < PANELS; ++each)
          if ((BUFFERS ? each : opaque(each)) == panel) lay_out(buffer, each);
      });
    }
  }
};
}  // namespace matmul
