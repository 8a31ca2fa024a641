// The block that runs each pass of attention on cards without wgmma.
//
//   GEMM view   Scores: M = resident rows, N = streamed columns, K = the head. Sums: N = the head, K = streamed columns.
//   Tile        Each warp has 16 or 32 rows of one head, and takes the columns TILE_N at a time. A block takes one unit,
//               or several if they are very many or it adds up a mask's gradient.
//   Pipeline    Two stages and one barrier a step: all threads start the next step's loads, and then multiply.
//   Epilogue    Results take the place of a warp's resident rows, and it stores them in whole rows.
//   Bound by    memory up to a few hundred tokens, and then by the tensor cores. With 16 rows a warp, every ldmatrix
//               feeds just two MMAs, and shared memory is the bound on an A100.
#pragma once
#include <kernels/attention/passes.cuh>

namespace attention {

template <int WARPS, int M_FRAGMENTS> struct MmaTeams {
  static constexpr int COUNT = WARPS, FRAGMENTS = M_FRAGMENTS, ROWS = FRAGMENTS * MMA_M;
  // Strides and a row's length are in bytes. A mask that all queries share has one row, and a `row_step` of 0.
  struct Source {
    char* data;
    i64 batch_stride, head_stride, row_stride;
    int rows, row_bytes, row_step;

    DEVICE char* row(int batch, int head, int index) const { return data + batch * batch_stride + head * head_stride + index * row_stride; }
  };
  using Statistics = Source;

  static DEVICE int warp_row() { return 0; }

  // The 16 x 16 square of a streamed tile at (16 n, 16 k), as B with K along its rows, or down them if TRANSPOSE.
  template <class Tile, bool TRANSPOSE> static DEVICE void read_square(u32 (&to)[4], u32 streamed, int n, int k) {
    const int lane = lane_index(), row = matrix_row<TRANSPOSE>(lane / 8) + lane % 8, column = 8 * matrix_half<TRANSPOSE>(lane / 8);
    const u32 first = streamed + SwizzledTile<typename Tile::T, Tile::TILE_N, Tile::PANEL>::offset(row, column);
    ldmatrix<TRANSPOSE>(to, (first ^ 32 * k % Tile::PITCH) + (16 * k / Tile::PANEL * Tile::TILE_N + 16 * n) * Tile::PITCH);
  }
  // Adds A times such a square to columns 16 n to 16 n + 15 of a list.
  template <class Tile> static DEVICE void add_square(float* list, int n, const u32 (*a)[4], const u32 (&b)[4]) {
    UNROLLED for (int f = 0; f < FRAGMENTS; ++f)
      UNROLLED for (int j = 0; j < 2; ++j)
        mma<typename Tile::T>(reinterpret_cast<float(&)[4]>(list[Tile::listed(n, f, 4 * j)]), a[f], b[2 * j], b[2 * j + 1]);
  }
  template <class Tile> static DEVICE void multiply(typename Tile::Scores& scores, u32 resident, u32 streamed) {
    UNROLLED for (float& score : scores) score = 0;
    UNROLLED for (int k = 0; k < Tile::K_STEPS; ++k) {
      u32 a[FRAGMENTS][4], b[4];
      UNROLLED for (int f = 0; f < FRAGMENTS; ++f) ldmatrix<false>(a[f], resident + Tile::fragment_offset(k, f));
      UNROLLED for (int n = 0; n < Tile::TILE_N / 16; ++n) read_square<Tile, false>(b, streamed, n, k), add_square<Tile>(scores, n, a, b);
    }
  }
  template <class Tile> static DEVICE void accumulate(typename Tile::Sums& sums, const typename Tile::Weights& weights, u32 streamed) {
    UNROLLED for (int n = 0; n < Tile::TILE_N / 16; ++n)
      UNROLLED for (int k = 0; k < Tile::K_STEPS; ++k) {
        u32 b[4];
        read_square<Tile, true>(b, streamed, n, k), add_square<Tile>(sums, k, weights + n * FRAGMENTS, b);
      }
  }
  // mma.sync's results are there when they are used.
  template <int PENDING> static DEVICE void wait() {}
  template <class Stream> static DEVICE void end_arithmetic(const Stream&) {}
  // As stmatrix, which these cards may lack.
  static DEVICE void store_matrices(u32 row, const u32 (&four)[4]) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const u32 offset = shuffle_word(row, 8 * i + lane_index() / 4) - shared_address(shared_memory());
      reinterpret_cast<u32*>(shared_memory() + offset)[lane_index() % 4] = four[i];
    }
  }
};

template <class Pass, bool ASYNC> struct MmaBlock {
  using Tile = typename Pass::Tile;
  using Team = typename Tile::Team;
  using Source = typename Team::Source;
  static constexpr int THREADS = Team::COUNT * WARP, MIN_BLOCKS = 1;
  // QueryGrad's rows of O lie in the second stage until its first load.
  static constexpr int OUTPUT_BYTES = Pass::READS_OUTPUT * Tile::RESIDENT_BYTES;
  static constexpr int SECOND_BYTES = OUTPUT_BYTES > Tile::STAGE_BYTES ? OUTPUT_BYTES : Tile::STAGE_BYTES;
  static constexpr int RESIDENT_AT = Tile::BY_KEYS * sizeof(typename Pass::Shared), STAGES_AT = RESIDENT_AT + Pass::RESIDENT * Tile::RESIDENT_BYTES;
  static constexpr int SHARED_BYTES = STAGES_AT + Tile::STAGE_BYTES + SECOND_BYTES;
  static_assert(RESIDENT_AT % ROW_BYTES == 0);

  struct Params {
    typename Tile::Given operands;
    typename Pass::Params own;
    Source results[Pass::SUMS];
    PersistentScheduler scheduler;
    FastDivmod units, heads;
    int last_tile;
  };
  struct Stream {
    int stage;
    DEVICE int offset() const { return STAGES_AT + stage * Tile::STAGE_BYTES; }
    DEVICE u32 data() const { return shared_address(shared_memory()) + offset(); }
  };

  // The first `bytes` of a vector, from 0 to 16, and zeros for the rest.
  static DEVICE void copy(int offset, const char* source, int bytes) {
    if constexpr (ASYNC) {
      cp_async_prefix(shared_address(shared_memory()) + offset, source, bytes);
    } else {
      u16* const target = reinterpret_cast<u16*>(shared_memory() + offset);
      store_vector(target, bytes == 16 ? load_vector<8>(reinterpret_cast<const u16*>(source)) : Vector<u16, 8>{});
      NOT_UNROLLED for (int i = 0; i < bytes % 16 / 2; ++i) target[i] = reinterpret_cast<const u16*>(source)[i];
    }
  }
  // ROWS x COLUMNS from (row, column) on, in panels of PANEL columns. Adjacent threads take a row of a panel.
  template <int ROWS, int COLUMNS = Tile::WIDTH, int PANEL = Tile::PANEL>
  static DEVICE void load(const Source& source, int offset, int batch, int head, int row, int column = 0) {
    using Panel = SwizzledTile<u16, ROWS, PANEL>;
    constexpr int ACROSS = PANEL / 8, ROW_STEP = THREADS / ACROSS;
    const u32 thread = opaque(threadIdx.x);  // or what follows would be kept in registers from step to step
    const int own_row = thread / ACROSS, own_column = thread % ACROSS * 8;
    const int rows_left = source.rows - row - own_row, bytes_left = source.row_bytes - 2 * (column + own_column);
    const char* const first = source.row(batch, head, row + own_row) + 2 * (column + own_column);
    UNROLLED for (int left = 0; left < COLUMNS; left += PANEL)
      UNROLLED for (int top = 0; top < ROWS; top += ROW_STEP) {
        if ((top + ROW_STEP > ROWS && top + own_row >= ROWS) || (left + PANEL > COLUMNS && left + own_column >= COLUMNS)) continue;
        const int bytes = top < rows_left ? min(max(bytes_left - 2 * left, 0), 16) : 0;
        copy(offset + Panel::offset(own_row, own_column) + left / PANEL * Panel::BYTES + top * Panel::PITCH, first + top * source.row_stride + 2 * left, bytes);
      }
  }
  static DEVICE void load_stage(const Params& params, Stream stream, const Place& at) {
    const auto& p = params.operands;
    const int head = Tile::BY_KEYS ? at.query_head : p.group.divide(at.head);
    UNROLLED for (int i = 0; i < 2; ++i) load<Tile::TILE_N>(p.streamed[i], stream.offset() + i * Tile::STREAMED_BYTES, at.batch, head, at.column);
    if constexpr (Tile::MASKED) {
      const int query = Tile::BY_KEYS ? at.column : at.row, key = Tile::BY_KEYS ? at.row : at.column;
      constexpr int KEYS = Tile::BY_KEYS ? Tile::TILE_M : Tile::TILE_N;
      load<Tile::MASK_ROWS, KEYS, 64>(p.mask, stream.offset() + Tile::MASK_AT, at.batch, at.query_head, query * p.mask.row_step, key);
    }
    if constexpr (Tile::BY_KEYS) {
      const Source& statistics = params.own.statistics;
      const int which = threadIdx.x / (Tile::TILE_N / 4), byte = 4 * at.column + threadIdx.x % (Tile::TILE_N / 4) * 16;
      if (16 * threadIdx.x < Pass::STATISTICS_BYTES)
        copy(stream.stage * (RESIDENT_AT / Pass::MOST_STAGES) + 16 * threadIdx.x, statistics.row(at.batch, at.query_head, which) + byte,
             min(max(statistics.row_bytes - byte, 0), 16));
    }
  }
  // Until every thread's loads have landed. No warp still reads the other stage after it.
  static DEVICE void finish_loads() {
    if constexpr (ASYNC) cp_async_commit(), cp_async_wait<0>();
    __syncthreads();
  }

  // A warp's own rows, from where it has laid them out.
  static DEVICE void store(const Source& result, int offset, const Place& at) {
    using Panel = SwizzledTile<u16, Tile::TILE_M, Tile::PANEL>;
    constexpr int ACROSS = Tile::PANEL / 8;
    const u32 lane = opaque(lane_index());
    UNROLLED for (int panel = 0; panel < Tile::PANELS; ++panel)
      UNROLLED for (int top = 0; top < Team::ROWS; top += WARP / ACROSS) {
        const int row = top + lane / ACROSS, within = lane % ACROSS * 8, column = panel * Tile::PANEL + within;
        if (at.row + row >= result.rows) continue;
        const u16* const source = Panel::at(shared_memory() + offset + panel * Panel::BYTES, row, within);
        u16* const target = reinterpret_cast<u16*>(result.row(at.batch, at.head, at.row + row)) + column;
        const int count = result.row_bytes / 2 - column;
        if (count >= 8) store_vector(target, load_vector<8>(source));
        else NOT_UNROLLED for (int i = 0; i < count; ++i) target[i] = source[i];
      }
  }

  static DEVICE void run(const Params& p) {
    Tile::for_each_tile(p, [&](const Place& at) { run_tile(p, at), __syncthreads(); });
  }

  static DEVICE void run_tile(const Params& p, const Place& tile) {
    const KRange all = Tile::steps_of(p.operands, tile.row, Tile::TILE_M);
    UNROLLED for (int i = 0; i < Pass::RESIDENT; ++i)
      load<Tile::TILE_M>(p.operands.resident[i], RESIDENT_AT + i * Tile::RESIDENT_BYTES, tile.batch, tile.head, tile.row);
    if constexpr (Pass::READS_OUTPUT) load<Tile::TILE_M>(p.own.output, Stream{1}.offset(), tile.batch, tile.head, tile.row);
    Stream stream{0};
    load_stage(p, stream, Tile::at_step(p.operands, tile, all.begin));

    const int own_m = warp_index() * Team::ROWS, resident = RESIDENT_AT + own_m * Tile::PITCH;
    Place at = tile;
    at.row += own_m;
    Pass pass{p.operands, p.own, shared_address(shared_memory()) + resident};
    pass.start(at);
    if constexpr (Pass::READS_OUTPUT) finish_loads(), pass.read_output(Stream{1}.data() + own_m * Tile::PITCH);

    NOT_UNROLLED for (int step = all.begin; step < all.end; ++step, stream.stage ^= 1) {
      finish_loads();
      if (step + 1 < all.end) load_stage(p, {stream.stage ^ 1}, Tile::at_step(p.operands, tile, step + 1));
      const KRange own = Tile::steps_of(p.operands, opaque(at.row), Team::ROWS);
      if (at.row >= p.operands.rows || step < own.begin || step >= own.end) continue;
      typename Pass::Scores scores;
      pass.multiply(scores, stream.data());
      pass.template weigh<0>(scores, stream, Tile::at_step(p.operands, at, step));
      pass.round(scores);
      pass.accumulate(stream.data());
    }
    if (at.row >= p.operands.rows) return;
    __syncwarp();
    pass.finish(at);
    __syncwarp();
    UNROLLED for (int i = 0; i < Pass::SUMS; ++i) store(p.results[i], resident + i * Tile::RESIDENT_BYTES, at);
  }
};
}  // namespace attention
