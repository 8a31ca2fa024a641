// Depthwise convolution with large filters at stride 1, on tensor cores: the forward pass and the input gradient.
//
// GEMM view, for one channel and one row of the filter: M = result columns, K = source columns, N = 8 rows.
// A is the banded Toeplitz matrix A[m][k] = filter[k - m + shift], and B is the image.
// Tile: a patch of 8 DEPTH x 16 ACROSS pixels of CHANNELS channels; a warp takes one channel at a time. The 8 rows of
// a B are DEPTH apart, so the next row of the filter needs just one new B for its DEPTH products.
// Pipeline: transpose in, multiply, transpose out, while other blocks of the SM are in other phases.
// Bound: memory and shared memory at 7x7, tensor cores at 31x31.
#pragma once
#include <conv/depthwise/planes.cuh>
#include <epilogue.cuh>

// Columns come in blocks of 8. Result block m meets source block k if LOW <= k - m <= HIGH; there are BLOCKS of those.
template <int BLOCKS_, int LOW_, int HIGH_> struct Band {
  static constexpr int BLOCKS = BLOCKS_, LOW = LOW_, HIGH = HIGH_;
};

template <class T, int R, int S, int DEPTH, int ACROSS, class Band, int CHANNELS, int WARPS, int BLOCKS_PER_SM, class Epilogue>
struct ToeplitzConv {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS_PER_SM;
  static constexpr int OFFSETS = Band::HIGH - Band::LOW + 1, PAIRS = (Band::BLOCKS + 1) / 2;
  // A row of the filter is kept as the pairs (tap i - 1, tap i) for i = 0 .. S, and then a pair of zeros.
  static constexpr int ROW_WORDS = S + 2, FILTER_WORDS = R * ROW_WORDS;
  using Column = typename Epilogue::template Column<8>;

  // Rows that are DEPTH apart lie side by side, which is what ldmatrix reads without a bank conflict.
  struct Layout {
    static constexpr int LINES = 8 + (R + DEPTH - 2) / DEPTH, BLOCK_UNITS = DEPTH * LINES, UNITS = Band::BLOCKS * BLOCK_UNITS;
    static DEVICE int unit(int row, int block) { return block * BLOCK_UNITS + row % DEPTH * LINES + row / DEPTH; }
    static DEVICE UnitPlace place(u32 unit) { return {int(unit % LINES * DEPTH + unit / LINES % DEPTH), int(unit / BLOCK_UNITS * 8)}; }
  };
  using Tile = Planes<Layout, CHANNELS, THREADS>;

  struct Params {
    Images<T> source;
    const T* weight;
    int flip, height, width, channels;
    int pad_top, margin, shift;  // a plane starts `margin` columns left of its patch; shift = left padding - margin
    int prefetch;
    Patches patches;
    Epilogue epilogue;
  };

  static DEVICE View view_of(const Params& p, const Patches::Patch& patch) {
    return {patch.sample, patch.row - p.pad_top, patch.column - p.margin, p.patches.rows + R - 1, p.patches.columns + S - 1 - p.shift};
  }

  // The filters pass through `scratch` as they are, and then a thread pairs up one row at a time.
  static DEVICE void load_filters(const Params& p, u32* filters, T* scratch, int channels) {
    copy_to_shared<8>(scratch, p.weight + blockIdx.x * CHANNELS * R * S, channels * R * S);
    for (u32 row = threadIdx.x; row < channels * R; row += THREADS) {
      const T* taps = scratch + (p.flip ? (row + R - 2 * (row % R)) * S - 1 : row * S);
      u32 pair = 0;
#pragma unroll
      for (int i = 0; i < ROW_WORDS; ++i) {
        pair = pair >> 16 | (i < S ? u32(taps[p.flip ? -i : i].bits) << 16 : 0);
        filters[row * ROW_WORDS + i] = pair;
      }
    }
    __syncthreads();
  }

  static DEVICE void load_rows(u32 (&to)[PAIRS][2], u32 plane, int row) {
    const int lane = lane_index();
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const u32 address = plane + 16 * (Layout::unit(row, 2 * pair) + lane % 8);
      if (2 * pair + 1 < Band::BLOCKS) load_matrices<false>(to[pair], address + lane / 8 % 2 * 16 * Layout::BLOCK_UNITS);
      else load_matrices<false>(reinterpret_cast<u32(&)[1]>(to[pair]), address);
    }
  }

  // Adds the product of a 16x16 piece of the Toeplitz matrix, or of the half of it that the band crosses.
  static DEVICE void multiply(float (&sum)[4], const u32 (&band)[OFFSETS], const u32 (&rows)[2], int result_block, int source_block) {
    const int offset = source_block - result_block;
    const auto in_band = [](int at) { return Band::LOW <= at && at <= Band::HIGH; };
    const auto piece = [&](int at) { return in_band(at) ? band[at - Band::LOW] : 0; };
    const bool left = in_band(offset) || in_band(offset - 1);
    const bool right = source_block + 1 < Band::BLOCKS && (in_band(offset + 1) || in_band(offset));
    if (left && right) mma<T>(sum, {piece(offset), piece(offset - 1), piece(offset + 1), piece(offset)}, rows[0], rows[1]);
    else if (left) mma_short<T>(sum, piece(offset), piece(offset - 1), rows[0]);
    else if (right) mma_short<T>(sum, piece(offset + 1), piece(offset), rows[1]);
  }

  // Replaces a channel's plane by its results. Unit (depth, column) holds that column's 8 rows from `depth` on.
  static DEVICE void convolve(const Params& p, Unit* plane, const u32* filter, float bias) {
    const int lane = lane_index(), diagonal = 2 * (lane % 4) - lane / 4 + p.shift;
    float sums[DEPTH][ACROSS][4] = {};
    u32 rows[DEPTH][PAIRS][2];
#pragma unroll
    for (int row = 0; row < DEPTH - 1; ++row) load_rows(rows[row], shared_address(plane), row);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      load_rows(rows[(r + DEPTH - 1) % DEPTH], shared_address(plane), r + DEPTH - 1);
      u32 band[OFFSETS];
#pragma unroll
      for (int i = 0; i < OFFSETS; ++i) band[i] = (filter + min(u32(8 * (Band::LOW + i) + diagonal + 1), u32(S + 1)))[r * ROW_WORDS];
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
#pragma unroll
        for (int piece = 0; piece < DEPTH * ACROSS; ++piece) {
          const int depth = piece % DEPTH, across = piece / DEPTH;
          multiply(sums[depth][across], band, rows[(r + depth) % DEPTH][pair], 2 * across, 2 * pair);
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int block = 0; block < DEPTH * ACROSS * 2; ++block) {
      const float* two = sums[block / 2 / ACROSS][block / 2 % ACROSS] + block % 2 * 2;
      reinterpret_cast<u32*>(plane)[block * WARP + lane] = pack<T>(two[0] + bias, two[1] + bias);
    }
  }

  static DEVICE void store(const Params& p, const Tile& tile, const Patches::Patch& patch, Column& results) {
    const int rows = min(p.patches.rows, p.height - patch.row), columns = min(p.patches.columns, p.width - patch.column);
#pragma unroll 1
    for (int unit = Tile::my_first_unit(); unit < DEPTH * ACROSS * 16; unit += Tile::UNITS_AT_ONCE) {
      const int depth = unit / (16 * ACROSS), column = unit % (16 * ACROSS);
      if (column >= columns || Tile::my_channel() >= p.channels) continue;
      const i64 pixel = (patch.sample * p.height + patch.row + depth) * p.width + patch.column + column;
      Unit channels[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) channels[i] = tile[8 * Tile::my_octet()][i * Layout::UNITS + unit];
#pragma unroll
      for (int first = 0; first < 8; first += 4) {
        typename Column::Fetched fetched[4];
#pragma unroll
        for (int line = first; line < first + 4; ++line) {
          if (line * DEPTH + depth < rows) fetched[line % 4] = results.fetch(p.epilogue, pixel + i64(DEPTH * p.width) * line);
        }
#pragma unroll
        for (int line = first; line < first + 4; ++line) {
          const auto values = bit_cast<Vector<T, 8>>(transposed_row(channels, line));
          if (line * DEPTH + depth < rows) results.store(p.epilogue, pixel + i64(DEPTH * p.width) * line, values, fetched[line % 4]);
        }
      }
    }
  }

  static DEVICE void run(const Params& p) {
    constexpr int BATCH = Epilogue::GATHERS_STATISTICS || Layout::UNITS <= Tile::UNITS_AT_ONCE || THREADS * MIN_BLOCKS > 512 ? 1 : 2;
    const Tile tile{reinterpret_cast<Unit*>(shared_memory())};
    u32* filters = reinterpret_cast<u32*>(tile.start + Tile::SIZE);
    const int first_channel = blockIdx.x * CHANNELS, channels = min(CHANNELS, p.channels - first_channel);
    const bool has_channel = Tile::my_channel() < p.channels;
    if (p.prefetch) Tile::prefetch(p.source, p.channels, view_of(p, p.patches[blockIdx.y]));
    load_filters(p, filters, reinterpret_cast<T*>(tile.start), channels);
    Column results(p.epilogue, has_channel ? Tile::my_channel() : 0);
    for (int item = blockIdx.y; item < p.patches.count; item += gridDim.y) {
      const Patches::Patch patch = p.patches[item];
      tile.template load<BATCH>(p.source, p.channels, view_of(p, patch));
      if (p.prefetch && item + gridDim.y < p.patches.count) Tile::prefetch(p.source, p.channels, view_of(p, p.patches[item + gridDim.y]));
      __syncthreads();
#pragma unroll 1
      for (int channel = warp_index(); channel < channels; channel += WARPS) {
        const float bias = p.epilogue.has_bias() ? p.epilogue.bias(first_channel + channel) : 0;
        convolve(p, tile[channel], filters + channel * FILTER_WORDS, bias);
      }
      __syncthreads();
      store(p, tile, patch, results);
      __syncthreads();
    }
    publish_statistics<Tile::OCTETS, THREADS>(p.epilogue, results, has_channel, blockIdx.y, threadIdx.x, shared_memory(), 1);
  }
};
