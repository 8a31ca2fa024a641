// Depthwise convolution with large filters at stride 1, on tensor cores: the forward pass and the input gradient.
//
// GEMM view, for one channel and one row of the filter: M = 16 rows, K = source columns, N = 8 result columns.
// A is the image, and B is the banded Toeplitz matrix B[k][n] = filter[k - n + shift].
// Tile: a patch of 8 DEPTH x 8 ACROSS pixels of CHANNELS channels; a warp takes one channel at a time. The 16 rows of
// an A lie DEPTH / 2 apart, so each row of the filter needs just one new A for each block of columns.
// Pipeline: transpose in, multiply, transpose out. The next patch is on its way from before the multiplying.
// Bound: shared memory at 7x7, tensor cores at 31x31.
#pragma once
#include <kernels/conv/depthwise/planes.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::depthwise {

// Columns come in blocks of 8. Result block m meets source block k if LOW <= k - m <= HIGH; there are BLOCKS of those.
template <int BLOCKS_, int LOW_, int HIGH_> struct Band {
  static constexpr int BLOCKS = BLOCKS_, LOW = LOW_, HIGH = HIGH_;
};

// One block of 8 columns after another. Rows that are DEPTH apart lie side by side, so ldmatrix has no bank conflict.
template <int ROWS, int BLOCKS, int DEPTH> struct BlockLayout {
  static constexpr int LINES = (ROWS + DEPTH - 1) / DEPTH, BLOCK_UNITS = DEPTH * LINES, UNITS = BLOCKS * BLOCK_UNITS;
  static DEVICE int unit(int row) { return row % DEPTH * LINES + row / DEPTH; }
  static DEVICE UnitPlace place(u32 unit) { return {int(unit % LINES * DEPTH + unit / LINES % DEPTH), int(unit / BLOCK_UNITS * 8)}; }
};

template <class T, int R, int S, int DEPTH, int ACROSS, class Band, int CHANNELS, int WARPS, int BLOCKS_PER_SM, bool EARLY, class Epilogue>
struct ToeplitzConv {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS_PER_SM;
  static constexpr int OFFSETS = Band::HIGH - Band::LOW + 1, HALF_DEPTH = DEPTH / 2;
  // A row of the filter is kept as the pairs (tap i - 1, tap i) for i = 0 .. S, and then a pair of zeros.
  static constexpr int ROW_WORDS = S + 2, FILTER_WORDS = R * ROW_WORDS;
  using Fragment = typename Epilogue::template Fragment<8>;

  using Layout = BlockLayout<8 * DEPTH + R - 1, Band::BLOCKS, DEPTH>;
  using ResultLayout = BlockLayout<8 * DEPTH, ACROSS, DEPTH>;
  using Tile = Planes<Layout, CHANNELS, THREADS, EARLY>;

  struct Params {
    Images<T> source;
    const T* weight;
    int flip, height, width, channels;
    int pad_top, margin, shift;  // a plane starts `margin` columns left of its patch; shift = left padding - margin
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
      UNROLLED for (int i = 0; i < ROW_WORDS; ++i) {
        pair = pair >> 16 | (i < S ? u32(taps[p.flip ? -i : i].bits) << 16 : 0);
        filters[row * ROW_WORDS + i] = pair;
      }
    }
    __syncthreads();
  }

  // The A operands of every block of columns: rows `row`, `row` + DEPTH and so on, and those HALF_DEPTH further down.
  using Rows = u32[2 * Band::BLOCKS];

  static DEVICE void load_rows(Rows& to, const Unit* plane, int row) {
    const int lane = lane_index();
    const int mine = lane % 8 + lane / 8 % 2 * (Layout::unit(row + HALF_DEPTH) - Layout::unit(row));
    const u32 address = shared_address(plane) + sizeof(Unit) * (mine + Layout::unit(row));
    constexpr int BLOCK_BYTES = Layout::BLOCK_UNITS * sizeof(Unit);
    UNROLLED for (int k = 0; k < Band::BLOCKS; k += 2) {
      if (k + 1 < Band::BLOCKS) ldmatrix<false>(reinterpret_cast<u32(&)[4]>(to[2 * k]), address + (k + lane / 16) * BLOCK_BYTES);
      else ldmatrix<false>(reinterpret_cast<u32(&)[2]>(to[2 * k]), address + k * BLOCK_BYTES);
    }
  }

  // Adds one result block's products with the source blocks that the band crosses. Two blocks that were loaded together
  // make one instruction; any other pair would have to be moved into adjacent registers.
  static DEVICE void multiply(float (&sum)[4], const Rows& rows, const u32 (&band)[OFFSETS], int block) {
    const auto crossed = [&](int k) { return k < Band::BLOCKS && Band::LOW <= k - block && k - block <= Band::HIGH; };
    UNROLLED for (int k = 0; k < Band::BLOCKS; ++k) {
      const int offset = k - block - Band::LOW;
      if (!crossed(k)) continue;
      if (!crossed(k ^ 1)) mma_half_k<T>(sum, rows[2 * k], rows[2 * k + 1], band[offset]);
      else if (k % 2 == 0) mma<T>(sum, {rows[2 * k], rows[2 * k + 1], rows[2 * k + 2], rows[2 * k + 3]}, band[offset], band[offset + 1]);
    }
  }

  using Sums = float[HALF_DEPTH][ACROSS][4];

  // One result from the definition. It stops at a NaN, and starts in the middle of the filter, which padding reaches last.
  static DEVICE float exact_result(const Params& p, const Unit* plane, const u32* filter, float sum, int row, int column) {
    NOT_UNROLLED for (u32 count = 0, r = R / 2, s = S / 2; count < R * S && sum == sum; ++count) {
      const u32 source = column + s - p.shift;
      const T* unit = reinterpret_cast<const T*>(plane + source / 8 * Layout::BLOCK_UNITS + Layout::unit(row + r));
      sum += widen(source < 8 * Band::BLOCKS ? unit[source % 8] : T{}) * widen(T{u16(filter[r * ROW_WORDS + s] >> 16)});
      if (++s == S) s = 0, r = r + 1 == R ? 0 : r + 1;
    }
    return sum;
  }

  // The zeros beside the band turn a NaN or infinity into NaN in whole blocks of a row, so NaN results are summed again.
  static DEVICE void repair(const Params& p, Sums& sums, const Unit* plane, const u32* filter, float bias) {
    constexpr int CELLS = HALF_DEPTH * ACROSS * 4;
    static_assert(CELLS <= 32);
    const auto at = [&](int cell) -> float& { return sums[cell / 4 / ACROSS][cell / 4 % ACROSS][cell % 4]; };
    u32 suspects = 0;
    UNROLLED for (int cell = 0; cell < CELLS; ++cell) suspects |= u32(at(cell) != at(cell)) << cell;
    NOT_UNROLLED for (u32 cell = 0; suspects; ++cell, suspects >>= 1) {
      const int row = lane_index() / 4 * DEPTH + cell / 2 % 2 * HALF_DEPTH + cell / 4 / ACROSS;
      const int column = cell / 4 % ACROSS * 8 + lane_index() % 4 * 2 + cell % 2;
      if (suspects % 2 == 0 || row >= p.patches.rows || column >= p.patches.columns) continue;
      const float exact = exact_result(p, plane, filter, bias, row, column);
      if (exact != exact) continue;
      UNROLLED for (int other = 0; other < CELLS; ++other) at(other) = other == cell ? exact : at(other);
    }
  }

  // Replaces a channel's plane by its results, which lie like a plane with no border.
  static DEVICE void convolve(const Params& p, Unit* plane, const u32* filter, float bias) {
    const int lane = lane_index(), diagonal = 2 * (lane % 4) - lane / 4 + p.shift;
    Sums sums;
    UNROLLED for (int cell = 0; cell < HALF_DEPTH * ACROSS * 4; ++cell) sums[cell / 4 / ACROSS][cell / 4 % ACROSS][cell % 4] = bias;
    Rows rows[HALF_DEPTH];
    UNROLLED for (int row = 0; row < HALF_DEPTH - 1; ++row) load_rows(rows[row], plane, row);
    UNROLLED for (int r = 0; r < R; ++r) {
      load_rows(rows[(r + HALF_DEPTH - 1) % HALF_DEPTH], plane, r + HALF_DEPTH - 1);
      u32 band[OFFSETS];
      UNROLLED for (int i = 0; i < OFFSETS; ++i) band[i] = (filter + min(u32(8 * (Band::LOW + i) + diagonal + 1), u32(S + 1)))[r * ROW_WORDS];
      UNROLLED for (int piece = 0; piece < HALF_DEPTH * ACROSS; ++piece) {
        const int depth = piece / ACROSS, block = piece % ACROSS;
        multiply(sums[depth][block], rows[(r + depth) % HALF_DEPTH], band, block);
      }
    }
    NonFiniteProbe probe;
    UNROLLED for (int piece = 0; piece < HALF_DEPTH * ACROSS; ++piece) probe.take(sums[piece / ACROSS][piece % ACROSS][0], sums[piece / ACROSS][piece % ACROSS][2]);
    if (probe.found()) repair(p, sums, plane, filter, bias);
    __syncwarp();
    UNROLLED for (int piece = 0; piece < DEPTH * ACROSS; ++piece) {
      const int depth = piece % DEPTH, block = piece / DEPTH;
      const float* two = sums[depth % HALF_DEPTH][block] + depth / HALF_DEPTH * 2;
      reinterpret_cast<u32*>(plane)[piece * WARP + lane] = pack<T>(two[0], two[1]);
    }
  }

  static DEVICE void store(const Params& p, const Tile& tile, const Patches::Patch& patch, Fragment& results) {
    constexpr int AT_ONCE = 4;  // pixels whose fused operands are in flight
    const int rows = min(p.patches.rows, p.height - patch.row), columns = min(p.patches.columns, p.width - patch.column);
    NOT_UNROLLED for (int unit = Tile::my_first_unit(); unit < ResultLayout::UNITS; unit += Tile::UNITS_AT_ONCE) {
      const UnitPlace place = ResultLayout::place(unit);
      if (place.row >= rows || place.column >= columns || Tile::my_channel() >= p.channels) continue;
      const i64 pixel = (patch.sample * p.height + patch.row + place.row) * p.width + patch.column + place.column;
      Unit channels[8];
      UNROLLED for (int i = 0; i < 8; ++i) channels[i] = tile[8 * Tile::my_octet()][i * Layout::UNITS + unit];
      UNROLLED for (int first = 0; first < 8; first += AT_ONCE) {
        const int left = columns - place.column - first;
        typename Fragment::Fetched fetched[AT_ONCE];
        for_first<AT_ONCE>(left, [&](int i) { fetched[i] = results.fetch(p.epilogue, pixel + first + i); });
        for_first<AT_ONCE>(left, [&](int i) {
          results.store(p.epilogue, pixel + first + i, bit_cast<Vector<T, 8>>(transposed_row(channels, first + i)), fetched[i]);
        });
      }
    }
  }

  static DEVICE void run(const Params& p) {
    constexpr int IN_FLIGHT = Epilogue::GATHERS_STATISTICS || THREADS * MIN_BLOCKS > 512 ? 1 : 2;
    Tile tile{reinterpret_cast<Unit*>(shared_memory())};
    u32* filters = reinterpret_cast<u32*>(tile.start + max(Tile::SIZE, CHANNELS / 8 * R * S));  // the planes, or the scratch
    const int first_channel = blockIdx.x * CHANNELS, channels = min(CHANNELS, p.channels - first_channel);
    const bool has_channel = Tile::my_channel() < p.channels;
    tile.begin_load(p.source, p.channels, view_of(p, p.patches[blockIdx.y]));
    float* biases = reinterpret_cast<float*>(filters + CHANNELS * FILTER_WORDS);
    if (threadIdx.x < channels) biases[threadIdx.x] = p.epilogue.has_bias() ? p.epilogue.bias(first_channel + threadIdx.x) : 0;
    load_filters(p, filters, reinterpret_cast<T*>(tile.start), channels);
    Fragment results(p.epilogue, has_channel ? Tile::my_channel() : 0);
    for (int item = blockIdx.y; item < p.patches.count; item += gridDim.y) {
      const Patches::Patch patch = p.patches[item];
      tile.template finish_load<IN_FLIGHT>(p.source, p.channels, view_of(p, patch));
      if (item + gridDim.y < p.patches.count) tile.begin_load(p.source, p.channels, view_of(p, p.patches[item + gridDim.y]));
      __syncthreads();
      NOT_UNROLLED for (int channel = warp_index(); channel < channels; channel += WARPS) {
        convolve(p, tile[channel], filters + channel * FILTER_WORDS, biases[channel]);
      }
      __syncthreads();
      store(p, tile, patch, results);
      __syncthreads();
    }
    publish_statistics<Tile::OCTETS, THREADS>(p.epilogue, results, has_channel, blockIdx.y, threadIdx.x, shared_memory(), 1);
  }
};
}  // namespace conv::depthwise
