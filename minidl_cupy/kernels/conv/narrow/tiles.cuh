// What the narrow kernels share: tiles of pixels, and the ring of shared-memory stages that they pass through.
//
// The pixels that a kernel walks over are its cells, and a tile is a box of them. The tile is cut into bands of ROWS
// rows, and the bands' columns are numbered straight through, so any 16 of them make a strip, whatever the image's
// width. A warp takes one strip at a time, and each of its 16 columns is one row pointer of ldmatrix.
//
// An operand's tile lies in shared memory as a dense box, border included. Its pixels are an odd number of 16-byte
// chunks apart, which spreads them over the banks with no swizzle, so a filter tap is a constant added to a pointer.
//
// Blocks are persistent. blockIdx.x picks a slice of the channels, and blockIdx.y is the first tile.
#pragma once
#include <kernels/kit/common.cuh>

namespace conv::narrow {

constexpr int STRIP = 16, CHUNK_BYTES = 16, MAX_TAPS = 64, MAX_STAGES = 8;

struct Place { int x, y, z, sample; };

// The sizes of a box's first three axes, to take a flat index apart.
struct Extents {
  FastDivmod x, y, z;
  DEVICE Place place_of(int index) const { return {x.divmod(index), y.divmod(index), z.divmod(index), index}; }
};

struct Tiling {
  Extents tiles, bands;
  Place size;  // of a tile, in cells
  int count, columns, strips;

  DEVICE Place corner_of(int tile) const {
    const Place at = tiles.place_of(tile);
    return {at.x * size.x, at.y * size.y, at.z * size.z, at.sample * size.sample};
  }
  // The top cell of a column, within its tile. The last strip is filled up with repeats.
  template <int ROWS> DEVICE Place top_of(int column) const {
    const Place at = bands.place_of(min(column, columns - 1));
    return {at.x, at.y * ROWS, at.z, at.sample};
  }
};

// A filter tap, or the top one of those that share their rows of pixels.
struct Tap {
  int pixel_offset;  // bytes, from a cell's pointer
  int index;         // in the weight
};

// Loads a box with TMA, which also pads the pixels, writes the border's zeros and rounds to TF32.
struct EngineLoader {
  static constexpr bool USES_ENGINE = true;
  TensorMap map;
  int pixel_words;  // if not 0, the map's first axis runs over a whole row of pixels, which the engine copies sooner
  int windows_as_depth;  // if set, its depth axis runs over the windows, so that a pixel's padding is not read from memory

  DEVICE void load(u32 target, const Place& at, int window, int channels, u32 barrier) const {
    const int first = windows_as_depth ? 0 : window * channels + at.x * pixel_words;
    tma_load(target, map, barrier, {first, pixel_words ? 0 : at.x, at.y, windows_as_depth ? window : at.z, at.sample});
  }
};

// Loads a box with cp.async, all threads together.
template <class T> struct ThreadLoader {
  static constexpr bool USES_ENGINE = false;
  const T* data;
  Place size;
  Extents box;
  FastDivmod pixel_chunks;
  int all_channels, pixel_bytes, chunks;

  DEVICE void load(u32 target, const Place& corner, int window, int channels) const {
#pragma unroll 2
    for (int index = threadIdx.x; index < chunks; index += blockDim.x) {
      int pixel = index;
      const int chunk = pixel_chunks.divmod(pixel), channel = window * channels + chunk * int(CHUNK_BYTES / sizeof(T));
      const Place at = box.place_of(pixel);
      const u32 x = corner.x + at.x, y = corner.y + at.y, z = corner.z + at.z, sample = corner.sample + at.sample;
      const bool inside = x < size.x && y < size.y && z < size.z && sample < size.sample && channel < all_channels;
      const i64 offset = i64(((sample * size.z + z) * size.y + y) * size.x + x) * all_channels + channel;
      cp_async<CHUNK_BYTES>(target + pixel * pixel_bytes + chunk * CHUNK_BYTES, data + (inside ? offset : 0), inside);
    }
  }
};

// One tensor as a kernel reads it: a block sees one window of its channels.
template <class Loader> struct Operand {
  Loader loader;
  Place step, origin;  // the box of cell c begins at pixel c * step + origin
  Place cell_bytes;    // from one cell to the next, in shared memory
  int stage_offset, window_channels;
  FastDivmod slices_per_window;

  DEVICE int window() const { return slices_per_window.divide(blockIdx.x); }
  DEVICE int offset_of(const Place& cell) const {
    return stage_offset + cell.x * cell_bytes.x + cell.y * cell_bytes.y + cell.z * cell_bytes.z + cell.sample * cell_bytes.sample;
  }
  template <class... Barrier> DEVICE void load(u32 stage, const Place& cell, Barrier... barrier) const {
    const Place at = {cell.x * step.x + origin.x, cell.y * step.y + origin.y, cell.z * step.z + origin.z, cell.sample};
    loader.load(stage + stage_offset, at, window(), window_channels, barrier...);
  }
};

// Tensor cores would truncate float32, so what TMA has not rounded is rounded on its way to them.
template <class T, class Loader, int COUNT> DEVICE void round_fragments(u32 (&fragments)[COUNT]) {
  if constexpr (same_type<T, float> && !Loader::USES_ENGINE) {
    UNROLLED for (u32& fragment : fragments) fragment = round_to_tf32(fragment);
  }
}

// The start of shared memory. The stages follow it.
struct alignas(128) RingHeader {
  u64 filled[MAX_STAGES], emptied[MAX_STAGES];
  u32 departures[MAX_STAGES];
  u32 zeros[64], unused;
};
DEVICE RingHeader& ring_header() { return *reinterpret_cast<RingHeader*>(shared_memory()); }
DEVICE char* ring_stages() { return shared_memory() + sizeof(RingHeader); }

// Reads a word of each line of the arguments, so that they miss the constant cache together, and early.
template <class Params> DEVICE void preload_arguments(const Params& p) {
  u32 mixed = 0;
  UNROLLED for (int at = 0; at < sizeof(Params) - sizeof(p.taps) + 64; at += 64) mixed ^= reinterpret_cast<const u32*>(&p)[at / 4];
  if (threadIdx.x == 0) ring_header().unused = mixed;
}

// With TMA no warp waits for another: the last one to leave a stage refills it. So the warps drift apart,
// and one's stores overlap another's products. Without it there are two stages, and a barrier for each tile.
template <class Loader, int OPERANDS> struct Ring {
  Operand<Loader> operands[OPERANDS];
  Tiling tiling;
  int stages, stage_bytes, loaded_bytes;

  DEVICE u32 address_of(int stage) const { return shared_address(ring_stages()) + stage * stage_bytes; }

  DEVICE void fill(int stage, int tile) const {
    if (tile >= tiling.count) return;
    const Place corner = tiling.corner_of(tile);
    if constexpr (Loader::USES_ENGINE) {
      const u32 barrier = shared_address(&ring_header().filled[stage]);
      mbarrier_arrive_expect_tx(barrier, loaded_bytes);
      UNROLLED for (const auto& operand : operands) operand.load(address_of(stage), corner, barrier);
    } else {
      UNROLLED for (const auto& operand : operands) operand.load(address_of(stage), corner);
      cp_async_commit();
    }
  }

  // The last warp has the least of the filter to load.
  static DEVICE bool is_starter() { return threadIdx.x == blockDim.x - WARP; }

  // What needs no result of the previous kernel.
  DEVICE void prepare() const {
    if constexpr (Loader::USES_ENGINE) {
      if (!is_starter()) return;
      UNROLLED for (const auto& operand : operands) prefetch_tensor_map(operand.loader.map);
      NOT_UNROLLED for (int stage = 0; stage < stages; ++stage) {
        mbarrier_init(shared_address(&ring_header().filled[stage]), 1);
        mbarrier_init(shared_address(&ring_header().emptied[stage]), blockDim.x / WARP);
        ring_header().departures[stage] = 0;
      }
      fence_async_proxy();
    }
  }

  // Begins the first loads. The block must synchronize between this and `for_each_strip`.
  DEVICE void start() const {
    if constexpr (Loader::USES_ENGINE) {
      if (!is_starter()) return;
      NOT_UNROLLED for (int stage = 0; stage < stages; ++stage) fill(stage, blockIdx.y + stage * gridDim.y);
    } else {
      fill(0, blockIdx.y);
    }
  }

  // By a whole warp. Every lane's reads are ordered ahead of the refill by a chain: the warp's barrier, the release and
  // acquire of `emptied`, and the proxy fence. The relaxed count only picks the last warp. A releasing count, or a
  // fence in every warp, would also wait for the warp's stores to global memory.
  DEVICE void leave(int stage, int lap, int next_tile) const {
    const u32 emptied = shared_address(&ring_header().emptied[stage]);
    u32 departed = 0;
    __syncwarp();
    if (elect_one()) mbarrier_arrive(emptied), departed = atomicAdd(&ring_header().departures[stage], 1u) + 1;
    if (!any_in_warp(departed == (lap + 1) * (blockDim.x / WARP))) return;
    mbarrier_wait(emptied, lap & 1);
    fence_async_proxy();
    if (elect_one()) fill(stage, next_tile);
  }

  // Calls work(stage's address, tile's corner, strip). The block's strips are dealt in turn to `sharers` warps.
  template <class Work> DEVICE void for_each_strip(int sharer, int sharers, Work work) const {
    int stage = 0, lap = 0, strip = sharer;
    NOT_UNROLLED for (int tile = blockIdx.y; tile < tiling.count; tile += gridDim.y) {
      const Place corner = tiling.corner_of(tile);
      if constexpr (Loader::USES_ENGINE) {
        mbarrier_wait(shared_address(&ring_header().filled[stage]), lap & 1);
      } else {
        cp_async_wait<0>();
        __syncthreads();
        fill(stage ^ 1, tile + gridDim.y);
      }
      NOT_UNROLLED for (; strip < tiling.strips; strip += sharers) work(address_of(stage), corner, strip);
      strip -= tiling.strips;
      if constexpr (Loader::USES_ENGINE) {
        const int next = tile + stages * gridDim.y;
        if (next < tiling.count) leave(stage, lap, next);
      }
      if (++stage == stages) stage = 0, ++lap;
    }
  }
};

// Loads mma's right operand for TILES tiles of 8 columns, two at a time. Lanes 8 to 15 point at the second half of the
// depth, and lanes 16 on at the next tile.
template <bool TRANSPOSE, int TILES> DEVICE void load_right_operands(u32 (&to)[2 * TILES], u32 pointer, int tile_bytes) {
  UNROLLED for (int tile = 0; tile < TILES; tile += 2) {
    if (tile + 1 < TILES) ldmatrix<TRANSPOSE>(reinterpret_cast<u32(&)[4]>(to[2 * tile]), pointer + tile * tile_bytes);
    else ldmatrix<TRANSPOSE>(reinterpret_cast<u32(&)[2]>(to[2 * tile]), pointer + tile * tile_bytes);
  }
}
}  // namespace conv::narrow
