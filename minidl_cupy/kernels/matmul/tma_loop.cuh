// mma.sync behind a TMA producer, for cards that have TMA but no wgmma. The warps that multiply then load nothing.
//
//   Tile        That of an MmaSync of eight warps. Blocks are persistent.
//   Pipeline    TmaPipeline. No warp waits for another. Each stage has a producer warp of its own, so that the schedulers
//               share those instructions, which delay their MMAs.
//   Operands    `Operands` has the tensor maps, and loads one K tile. That is all that an implicit GEMM replaces.
//   Epilogue    `Product` is the kernel for the interleaved loop, whose `locate` and `finish` serve here too.
#pragma once
#include <kernels/matmul/warp_stores.cuh>

namespace matmul {

template <class BlockMma> struct TmaStorage {
  SharedStorage<BlockMma> stages;
  char scratch[BlockMma::THREADS / WARP * WARP_SCRATCH_BYTES];
  StageBarriers barriers[BlockMma::STAGES];
};

// TMA brings a transposed operand in panels of 128 bytes.
template <class T, int EXTENT, int K> struct PanelledTile {
  using Panel = SwizzledTile<T, K, ROW_BYTES / sizeof(T)>;
  static constexpr bool TRANSPOSED = true;
  static constexpr int PITCH = ROW_BYTES, PANELS = EXTENT / Panel::COLUMNS;

  static DEVICE int offset(int k, int column) { return column / Panel::COLUMNS * Panel::BYTES + Panel::offset(k, column % Panel::COLUMNS); }
  // Calls load(address, first column) for each.
  template <class Load> static DEVICE void for_each_panel(u32 tile, Load load) {
    UNROLLED for (int panel = 0; panel < PANELS; ++panel) load(tile + panel * Panel::BYTES, panel * Panel::COLUMNS);
  }
};
template <class BlockMma, int EXTENT, bool TRANSPOSED>
using TmaTile =
    Choose<TRANSPOSED, PanelledTile<typename BlockMma::T, EXTENT, BlockMma::TILE_K>, OperandTile<typename BlockMma::T, EXTENT, false, BlockMma::TILE_K>>;

template <class BlockMma, class Product, class Operands> struct TmaLoop {
  using SharedStorage = TmaStorage<BlockMma>;
  using Stages = matmul::SharedStorage<BlockMma>;
  static constexpr int CONSUMER_WARPS = 8, THREADS = BlockMma::THREADS + WARPGROUP, MIN_BLOCKS = 1, STEPS = BlockMma::K_BYTES / K_STEP_BYTES;
  static_assert(BlockMma::THREADS == CONSUMER_WARPS * WARP && STEPS % 2 == 0 && BlockMma::STAGES <= WARPGROUP / WARP);

  struct Params {
    Operands operands;
    typename Product::Params product;
  };

  static DEVICE void run(const Params& p) {
    const StageLayout layout{0, Stages::STAGE_BYTES, BlockMma::STAGES};
    const u32 base = shared_base();
    const int warp = warp_index();
    TmaPipeline pipeline{layout, base, base + OFFSET_OF(SharedStorage, barriers)};
    if (warp == CONSUMER_WARPS && elect_one()) p.operands.prefetch();
    pipeline.template init<THREADS / WARP>(warp, CONSUMER_WARPS);
    publish_barriers();
    if (warp >= CONSUMER_WARPS) {
      setmaxnreg_dec<40>();
      if (warp - CONSUMER_WARPS < BlockMma::STAGES) produce(p, pipeline, warp - CONSUMER_WARPS);
    } else {
      setmaxnreg_inc<232>();
      consume(p.product, pipeline);
    }
  }

  // `Operands::load` locates a K tile and calls next(start). Then start(A's address, B's, barrier) starts its loads.
  static DEVICE void produce(const Params& p, TmaPipeline& pipeline, int own_stage) {
    pipeline.stage = pipeline.first_stage = own_stage;
    const auto next = [&](auto start) {
      pipeline.template produce<true>(Stages::STAGE_BYTES, [&](u32 stage, u32 barrier) { start(stage, stage + Stages::B_AT, barrier); });
      pipeline.advance(BlockMma::STAGES - 1);
    };
    int k_tile = own_stage;
    p.product.scheduler.for_each(blockIdx.x, [&](int number) {
      const auto tile = Product::locate(p.product, number);
      NOT_UNROLLED for (; k_tile < tile.k_tiles; k_tile += BlockMma::STAGES) p.operands.load(p.product, tile, k_tile * BlockMma::TILE_K, next);
      k_tile -= tile.k_tiles;
    });
  }

  static DEVICE void consume(const typename Product::Params& p, TmaPipeline& pipeline) {
    const typename BlockMma::template Reader<typename Operands::TileA, typename Operands::TileB> reader(Stages::B_AT);
    const bool releases = opaque(lane_index()) == 0;
    int reading = 0;
    grid_dependency_sync();
    p.scheduler.for_each(blockIdx.x, [&](int number) {
      const auto tile = Product::locate(p, number);
      BlockMma mma;
      typename BlockMma::Fragments fragments[2];
      // The last step's MMAs are left for the next K tile, where they hide its first reads.
      const auto read_k_tile = [&](bool is_first) {
        UNROLLED for (int step = 0; step < STEPS; ++step) {
          reader.read(fragments[step % 2], reading, step);
          if (step || !is_first) mma.multiply(fragments[1 - step % 2]);
        }
        __syncwarp();
        if (releases) mbarrier_arrive(pipeline.empty_barrier());
        pipeline.advance(), reading = pipeline.stage ? reading + Stages::STAGE_BYTES : 0;
      };
      if (int left = tile.k_tiles; !Product::MAY_BE_EMPTY || left) {
        pipeline.consumer_wait(), read_k_tile(true), --left;
        // A branch lets the MMAs drain. So while the loads keep up, a K tile has one, and the stage is tested among the MMAs.
        NOT_UNROLLED while (left) {
          pipeline.consumer_wait();
          NOT_UNROLLED do read_k_tile(false); while (!any_in_warp(!--left | !pipeline.is_full()));
        }
        mma.multiply(fragments[1]);
      }
      if constexpr (Product::GATHERS_STATISTICS) named_barrier_sync(0, BlockMma::THREADS);  // the last tile's have left the scratch
      Product::finish(p, tile, mma, reinterpret_cast<SharedStorage*>(shared_memory())->scratch);
    });
  }
};
}  // namespace matmul
