// The weight gradient of 3 x 3 filters that keep the image's size. It multiplies next to none of the padding.
//
// Sixteen rows are walked abreast, so a K step is one column of them. A tap to the left or right is then the step before or
// after, whose fragments a warp holds anyway, and where a run of neighbours ends it is left out. As far as the batch
// allows, the rows are the same row of different images, so a filter row that falls in the padding is left out too.
//
//   step j        has the gradient g[j], and for each filter row the input x[j]
//   centre taps   g[j] x[j]
//   outer taps    g[j] x[j - 1] and g[j - 1] x[j], unless step j begins a run
//
//   Tile        64 output channels x 64 input channels x the nine taps of one plane of the filter, over one split of K.
//   Pipeline    CpAsyncPipeline. A K tile has four steps, and no run is shorter.
//   Bound by    the tensor cores.
#pragma once
#include <kernels/matmul/mma_sync.cuh>
#include <kernels/matmul/warp_stores.cuh>

namespace conv::implicit_gemm {

constexpr int ABREAST = 16, ABREAST_TILE = 64, MAX_ABREAST_SPLITS = 255;
// A warp looks at a row in each half of the sixteen. From so many images on, the rows of a half meet the padding together.
constexpr int IMAGES_TO_SKIP_ROWS = ABREAST / 2;

// The order of the steps, strip after strip of sixteen rows. With dilation a row has several runs, and the first few are longer.
struct AbreastWalk {
  FastDivmod width, height, image_rows;  // the last counts those of all planes
  FastDivmod long_run, short_run;
  int long_runs, dilation, row_dilation;
  int images_log2, image_sets;  // so many images have the same row walked before the next, and so often

  struct Place { int pixel, image_row, y; bool exists, begins_run; };
  DEVICE Place locate(int step, int row) const {
    int strip = step;
    const int in_strip = width.divmod(strip), past_long = in_strip - long_runs * long_run.value;
    int run = past_long < 0 ? in_strip : past_long;
    const int along = past_long < 0 ? long_run.divmod(run) : short_run.divmod(run);
    const int x = along * dilation + run + (past_long < 0 ? 0 : long_runs);
    const int walked_rows = strip * ABREAST + row, images = 1 << images_log2;
    int set = walked_rows >> images_log2;
    const int image_row = image_rows.divmod(set), image = set * images + (walked_rows & images - 1);
    int plane = image_row;
    return {(image * image_rows.value + image_row) * width.value + x, image_row, height.divmod(plane), set < image_sets, !along};
  }
};

template <class T> struct AbreastWgrad {
  static constexpr int SIDE = 3, TILE = ABREAST_TILE, STEPS = K_TILE_STEPS, STAGES = 3;
  using BlockMma = matmul::MmaSync<T, TILE, TILE, 2, 4, ROW_BYTES, 1, STAGES, matmul::BY_CP_ASYNC, true>;  // of one tap
  using Tile = OperandTile<T, TILE, true>;  // a stage has the gradient's, and then the input's for each filter row
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, STAGE_BYTES = (1 + SIDE) * TILE * ROW_BYTES;
  // A K tile's case is the filter row that it leaves out, times BEGINNINGS, plus the step that begins a run, or else STEPS.
  static constexpr int TOP = 0, NO_ROW = 1, BOTTOM = 2, BEGINNINGS = STEPS + 1, WHOLE = NO_ROW * BEGINNINGS + STEPS;

  struct Params {
    const T *input, *output_grad;
    float* workspace;  // or null, to write `weight_grad`
    T* weight_grad;
    int in_channels, out_channels;  // of one group
    int in_pitch, out_pitch;        // of a pixel, in bytes
    AbreastWalk walk;
    FastDivmod planes;           // of the filter
    int plane_rows, front_rows;  // place those planes, in rows of the input
    TileGrid grid;  // whose batch is the groups' planes
    i64 partial_size;
    int first_k_tiles[MAX_ABREAST_SPLITS + 1];  // of each split, and the end
  };

  // Eight lanes copy two rows of a step. They share the work of locating those, for four K tiles at a time.
  struct Loader {
    static constexpr int SHARERS = 8, AHEAD = 4, WARPS = THREADS / WARP;
    const Params& p;
    const char *gradient, *input;
    int step, plane_shift, pixel;
    u32 target, copies;             // the last has a bit for each tile of the stage
    u32 tops, bottoms, beginnings;  // ballots

    DEVICE Loader(const Params& p, int k_tile, int out_channel, int in_channel, int plane) : p(p) {
      const int lane = lane_index(), column = lane % SHARERS * 8;
      step = (k_tile + lane % AHEAD) * STEPS + lane / SHARERS, plane_shift = plane * p.plane_rows - p.front_rows;
      gradient = reinterpret_cast<const char*>(p.output_grad + out_channel + column);
      input = stepped(p.input + in_channel + column, plane_shift * p.walk.width.value, p.in_pitch);
      target = in_register(shared_address(shared_memory()) + Tile::offset(lane / SHARERS * ABREAST + threadIdx.x / WARP, column));
    }

    DEVICE void locate() {
      const AbreastWalk& walk = p.walk;
      const AbreastWalk::Place place = walk.locate(max(step, 0), threadIdx.x / WARP + lane_index() % SHARERS / AHEAD * WARPS);
      const bool exists = place.exists & step >= 0, keeps_rows = 1 << walk.images_log2 < IMAGES_TO_SKIP_ROWS;
      const bool has_top = place.y >= walk.row_dilation, has_bottom = place.y + walk.row_dilation < walk.height.value;
      const bool has_plane = exists & u32(place.image_row + plane_shift) < u32(walk.image_rows.value);
      pixel = place.pixel, copies = exists | (has_plane ? has_top << 1 | 4 | has_bottom << 3 : 0), step += AHEAD * STEPS;
      tops = ballot(has_top | keeps_rows), bottoms = ballot(has_bottom | keeps_rows), beginnings = ballot(place.begins_run);
    }

    // Starts the copies of one of the located K tiles, and returns its case.
    DEVICE int load(int stage, int own) const {
      UNROLLED for (int row = 0; row < ABREAST / WARPS; ++row) {
        const int holder = lane_index() / SHARERS * SHARERS + row * AHEAD + own, centre = shuffle(pixel, holder);
        const u32 exist = shuffle(copies, holder), first = target + stage + row * WARPS * Tile::PITCH;
        cp_async<16>(first, stepped(gradient, centre, p.out_pitch), exist & 1);
        UNROLLED for (int r = 0; r < SIDE; ++r) {
          const char* const source = stepped(input, centre + (r - 1) * p.walk.row_dilation * p.walk.width.value, p.in_pitch);
          cp_async<16>(first + (1 + r) * Tile::BYTES, source, exist & 2 << r);
        }
      }
      const u32 lanes = 0x11111111 << own;  // that located it
      const int left_out = !(tops & lanes) ? TOP : !(bottoms & lanes) ? BOTTOM : NO_ROW;
      return left_out * BEGINNINGS + __popc((beginnings >> own & 0x01010101) - 1) / SHARERS;  // it counts the lanes below
    }
  };

  struct Fragments { u32 gradient[BlockMma::M_FRAGMENTS][4], input[SIDE][4]; };
  struct Warp {
    FragmentReader<T, Tile, true> gradient{0, BlockMma::first_m()};
    FragmentReader<T, Tile, false> input{Tile::BYTES, BlockMma::first_n()};
    Fragments fragments[2];  // of the even and the odd steps
    BlockMma taps[SIDE][SIDE];

    DEVICE void read(int stage, int step) {
      Fragments& to = fragments[step % 2];
      UNROLLED for (int i = 0; i < BlockMma::M_FRAGMENTS; ++i) gradient.read(to.gradient[i], stage, i, step);
      UNROLLED for (int r = 0; r < SIDE; ++r) input.read(to.input[r], stage + r * Tile::BYTES, 0, step);
    }
    DEVICE void add(int left_out, int s, const Fragments& g, const Fragments& x) {
      UNROLLED for (int i = 0; i < BlockMma::M_FRAGMENTS; ++i)
        UNROLLED for (int r = 0; r < SIDE; ++r)
          UNROLLED for (int j = 0; j < BlockMma::N_FRAGMENTS; ++j)
            if (r != left_out || r == NO_ROW) mma<T>(taps[r][s].accumulators[i][j], g.gradient[i], x.input[r][2 * j], x.input[r][2 * j + 1]);
    }
    // Each case is compiled on its own: an MMA that is merely predicated takes its time all the same, and a branch that of ten.
    template <int CASE = 0, int END = SIDE * BEGINNINGS, class ReadNext> DEVICE void multiply(int which, ReadNext read_next) {
      if constexpr (constexpr int HALF = (CASE + END) / 2; HALF > CASE) {
        return which < HALF ? multiply<CASE, HALF>(which, read_next) : multiply<HALF, END>(which, read_next);
      } else {
        UNROLLED for (int step = 0; step < STEPS; ++step) {
          const Fragments &now = fragments[step % 2], &before = fragments[1 - step % 2];
          if (step != CASE % BEGINNINGS) add(CASE / BEGINNINGS, 0, now, before), add(CASE / BEGINNINGS, 2, before, now);
          read_next(step);
          add(CASE / BEGINNINGS, 1, now, now);
        }
      }
    }
  };

  static DEVICE void run(const Params& p) {
    TileGrid::WorkTile tile = p.grid.template locate<TILE, TILE>(blockIdx.x);
    const int plane = p.planes.divmod(tile.batch);
    // The last tile of each side overlaps the one before, and stores the same bits there.
    const int first_m = tile.batch * p.out_channels + min(tile.first_m, p.out_channels - TILE), first_n = min(tile.first_n, p.in_channels - TILE);
    const KRange k_tiles{p.first_k_tiles[tile.split], p.first_k_tiles[tile.split + 1]};
    Loader loader(p, k_tiles.begin - 1, first_m, tile.batch * p.in_channels + first_n, plane);  // for the step before the first
    Warp warp;
    warp.gradient.keep_in_registers(), warp.input.keep_in_registers();
    CpAsyncPipeline<STAGES> pipeline{STAGE_BYTES};
    int cases[2] = {};  // of the K tiles that are on their way
    const auto load = [&](int own) { cases[0] = cases[1], cases[1] = loader.load(pipeline.writing, own), pipeline.producer_commit(); };
    const auto turn_stage = [&] { pipeline.consumer_release(), pipeline.consumer_wait(); };

    loader.locate();
    grid_dependency_sync_after(loader.pixel, loader.copies);
    load(0), load(1), pipeline.consumer_wait();
    warp.read(pipeline.reading, STEPS - 1), load(2);
    turn_stage(), warp.read(pipeline.reading, 0);
    int own = STAGES;  // the next to load, of the K tiles that are located
    const auto read_next = [&](int step) {
      if (step == STEPS - 1) turn_stage();
      warp.read(pipeline.reading, (step + 1) % STEPS);
      if (step == 0) load(own++);
    };
    NOT_UNROLLED for (int left = k_tiles.end - k_tiles.begin; left > 0; loader.locate(), own = 0) {
      const int end = min(Loader::AHEAD, own + left);
      left -= end - own;
      NOT_UNROLLED do {
        if (cases[0] != WHOLE) warp.multiply(cases[0], read_next);
        else NOT_UNROLLED do warp.template multiply<WHOLE, WHOLE + 1>(WHOLE, read_next); while (own < end & cases[0] == WHOLE);
      } while (own < end);
    }
    cp_async_wait<0>();
    __syncthreads();

    const int pitch = p.planes.value * SIDE * SIDE * p.in_channels;
    const StoreEpilogue<T> whole{p.weight_grad, nullptr, pitch};
    float* const partial = p.workspace + tile.split * p.partial_size;
    UNROLLED for (int tap = 0; tap < SIDE * SIDE; ++tap) {
      BlockMma& mma = warp.taps[tap / SIDE][tap % SIDE];
      const int column = (plane * SIDE * SIDE + tap) * p.in_channels + first_n;
      if (p.workspace) matmul::store_partial_tile<4>(mma, shared_memory(), partial, pitch, first_m, column, TILE, TILE);
      else matmul::store_by_warps<T, 8>(whole, mma, shared_memory(), matmul::AdjacentRows{first_m, TILE}, column, TILE, 0);
    }
  }
};
}  // namespace conv::implicit_gemm
