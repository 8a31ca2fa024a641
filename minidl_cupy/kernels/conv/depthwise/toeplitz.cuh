// Fprop and dgrad of a depthwise convolution with a large filter at stride 1, on tensor cores.
//
//   GEMM view   For one channel and one row of the R x S filter: M = 16 rows, N = 8 result columns, K = source columns.
//               A is the image, and B is the banded Toeplitz matrix B[k][n] = filter[k - n + shift].
//   Tile        8 DEPTH x 8 ACROSS pixels of CHANNELS channels, of which a warp takes one at a time. The 16 rows of an A
//               lie DEPTH / 2 apart, so each row of the filter needs just one new A for each panel of 8 columns.
//   Pipeline    Transpose in, multiply, transpose out. The next tile is on its way from before the MMAs (planes.cuh).
//   Bound by    shared memory at 7x7, and the tensor cores at 31x31.
#pragma once
#include <kernels/conv/depthwise/planes.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::depthwise {

// The result's panel n meets the source's panel k if LOW <= k - n <= HIGH. The source has PANELS.
template <int PANELS_, int LOW_, int HIGH_> struct Band {
  static constexpr int PANELS = PANELS_, LOW = LOW_, HIGH = HIGH_;
};

// One panel after another. Rows that are DEPTH apart lie side by side, so ldmatrix has no bank conflict.
template <int ROWS, int PANELS, int DEPTH> struct PanelLayout {
  static constexpr int LINES = (ROWS + DEPTH - 1) / DEPTH, PANEL_VECTORS = DEPTH * LINES, VECTORS = PANELS * PANEL_VECTORS;
  static DEVICE int vector(int row) { return row % DEPTH * LINES + row / DEPTH; }
  static DEVICE Position place(u32 vector) {
    return {int(vector % LINES * DEPTH + vector / LINES % DEPTH), int(vector / PANEL_VECTORS * 8)};
  }
};

template <int R, int S, int DEPTH, int PANELS, int CHANNELS> struct ToeplitzStorage {
  using Layout = PanelLayout<8 * DEPTH + R - 1, PANELS, DEPTH>;
  // A row of the filter is kept as the pairs (tap i - 1, tap i) for i = 0 .. S, and then a pair of zeros.
  static constexpr int ROW_WORDS = S + 2, FILTER_WORDS = R * ROW_WORDS;
  static constexpr int PLANES = PLANES_VECTORS<Layout, CHANNELS>, RAW_FILTERS = CHANNELS / 8 * R * S;
  Vector16 planes[PLANES > RAW_FILTERS ? PLANES : RAW_FILTERS];  // at first the filters pass through them
  u32 filters[CHANNELS * FILTER_WORDS];
  float biases[CHANNELS];
};

template <class T, int R, int S, int DEPTH, int ACROSS, class Band, int CHANNELS, int WARPS, int BLOCKS, bool EARLY,
          class Epilogue>
struct ToeplitzFpropDgrad {
  using SharedStorage = ToeplitzStorage<R, S, DEPTH, Band::PANELS, CHANNELS>;
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS, ROW_WORDS = SharedStorage::ROW_WORDS;
  static constexpr int OFFSETS = Band::HIGH - Band::LOW + 1, M_FRAGMENTS = DEPTH / 2, FRAGMENTS = M_FRAGMENTS * ACROSS;
  using Layout = typename SharedStorage::Layout;
  using ResultLayout = PanelLayout<8 * DEPTH, ACROSS, DEPTH>;
  using TilePlanes = Planes<Layout, CHANNELS, THREADS, EARLY>;
  using Fragment = typename Epilogue::template Fragment<8>;
  using Accumulators = float[M_FRAGMENTS][ACROSS][4];

  struct Params {
    Images<T> source;
    const T* weight;
    int flip, height, width, channels;
    int pad_top, margin, shift;  // a plane starts `margin` columns left of its tile; shift = left padding - margin
    Tiling tiling;
    Epilogue epilogue;
  };

  static DEVICE View view_of(const Params& p, const Tile& tile) {
    const int top = tile.row - p.pad_top, left = tile.column - p.margin;
    return {tile.sample, top, left, p.tiling.rows + R - 1, p.tiling.columns + S - 1 - p.shift};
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

  // The A operands of every panel: rows `row`, `row` + DEPTH and so on, and those M_FRAGMENTS further down.
  using Rows = u32[2 * Band::PANELS];

  static DEVICE void load_rows(Rows& to, const Vector16* plane, int row) {
    const int lane = lane_index();
    const int mine = lane % 8 + lane / 8 % 2 * (Layout::vector(row + M_FRAGMENTS) - Layout::vector(row));
    const u32 address = shared_address(plane) + sizeof(Vector16) * (mine + Layout::vector(row));
    constexpr int PANEL_BYTES = Layout::PANEL_VECTORS * sizeof(Vector16);
    UNROLLED for (int k = 0; k < Band::PANELS; k += 2) {
      if (k + 1 < Band::PANELS) ldmatrix<false>(reinterpret_cast<u32(&)[4]>(to[2 * k]), address + (k + lane / 16) * PANEL_BYTES);
      else ldmatrix<false>(reinterpret_cast<u32(&)[2]>(to[2 * k]), address + k * PANEL_BYTES);
    }
  }

  // Adds one result panel's products with the source panels that the band crosses. Two panels that were loaded
  // together make one MMA; any other pair would have to be moved into adjacent registers.
  static DEVICE void multiply(float (&accumulators)[4], const Rows& rows, const u32 (&band)[OFFSETS], int n) {
    const auto crossed = [&](int k) { return k < Band::PANELS && Band::LOW <= k - n && k - n <= Band::HIGH; };
    UNROLLED for (int k = 0; k < Band::PANELS; ++k) {
      const int offset = k - n - Band::LOW;
      if (!crossed(k)) continue;
      if (!crossed(k ^ 1)) mma_half_k<T>(accumulators, rows[2 * k], rows[2 * k + 1], band[offset]);
      else if (k % 2 == 0)
        mma<T>(accumulators, {rows[2 * k], rows[2 * k + 1], rows[2 * k + 2], rows[2 * k + 3]}, band[offset], band[offset + 1]);
    }
  }

  static DEVICE float& at(Accumulators& accumulators, int i) { return accumulators[i / 4 / ACROSS][i / 4 % ACROSS][i % 4]; }

  // One result from the definition. It stops at a NaN, and starts in the middle of the filter, which padding reaches last.
  static DEVICE float exact_result(const Params& p, const Vector16* plane, const u32* filter, float sum, int row, int column) {
    NOT_UNROLLED for (u32 count = 0, r = R / 2, s = S / 2; count < R * S && sum == sum; ++count) {
      const u32 source = column + s - p.shift;
      const T* vector = reinterpret_cast<const T*>(plane + source / 8 * Layout::PANEL_VECTORS + Layout::vector(row + r));
      sum += widen(source < 8 * Band::PANELS ? vector[source % 8] : T{}) * widen(T{u16(filter[r * ROW_WORDS + s] >> 16)});
      if (++s == S) s = 0, r = r + 1 == R ? 0 : r + 1;
    }
    return sum;
  }

  // The zeros beside the band turn a NaN or infinity into NaN in whole panels of a row, so NaN results are summed again.
  static DEVICE void repair(const Params& p, Accumulators& accumulators, const Vector16* plane, const u32* filter, float bias) {
    constexpr int COUNT = FRAGMENTS * 4;
    static_assert(COUNT <= 32);
    u32 suspects = 0;
    UNROLLED for (int i = 0; i < COUNT; ++i) suspects |= u32(at(accumulators, i) != at(accumulators, i)) << i;
    NOT_UNROLLED for (u32 i = 0; suspects; ++i, suspects >>= 1) {
      const int row = lane_index() / 4 * DEPTH + i / 2 % 2 * M_FRAGMENTS + i / 4 / ACROSS;
      const int column = i / 4 % ACROSS * 8 + accumulator_column(0, lane_index()) + i % 2;
      if (suspects % 2 == 0 || row >= p.tiling.rows || column >= p.tiling.columns) continue;
      const float exact = exact_result(p, plane, filter, bias, row, column);
      if (exact != exact) continue;
      UNROLLED for (int other = 0; other < COUNT; ++other) at(accumulators, other) = other == i ? exact : at(accumulators, other);
    }
  }

  // Replaces a channel's plane by its results, which lie like a plane with no halo.
  static DEVICE void convolve(const Params& p, Vector16* plane, const u32* filter, float bias) {
    const int lane = lane_index(), diagonal = 2 * (lane % 4) - lane / 4 + p.shift;  // k - n + shift, in B's first word
    Accumulators accumulators;
    UNROLLED for (int i = 0; i < FRAGMENTS * 4; ++i) at(accumulators, i) = bias;
    Rows rows[M_FRAGMENTS];
    UNROLLED for (int row = 0; row < M_FRAGMENTS - 1; ++row) load_rows(rows[row], plane, row);
    UNROLLED for (int r = 0; r < R; ++r) {
      load_rows(rows[(r + M_FRAGMENTS - 1) % M_FRAGMENTS], plane, r + M_FRAGMENTS - 1);
      u32 band[OFFSETS];
      UNROLLED for (int i = 0; i < OFFSETS; ++i) {
        const u32 pair = min(u32(8 * (Band::LOW + i) + diagonal + 1), u32(S + 1));  // beside the band, the zeros
        band[i] = (filter + pair)[r * ROW_WORDS];
      }
      UNROLLED for (int i = 0; i < FRAGMENTS; ++i) {
        const int m = i / ACROSS, n = i % ACROSS;
        multiply(accumulators[m][n], rows[(r + m) % M_FRAGMENTS], band, n);
      }
    }
    NonFiniteProbe probe;
    UNROLLED for (int i = 0; i < FRAGMENTS; ++i) probe.take(at(accumulators, 4 * i), at(accumulators, 4 * i + 2));
    if (probe.found()) repair(p, accumulators, plane, filter, bias);
    __syncwarp();
    UNROLLED for (int matrix = 0; matrix < DEPTH * ACROSS; ++matrix) {
      const int depth = matrix % DEPTH, n = matrix / DEPTH;
      const float* two = accumulators[depth % M_FRAGMENTS][n] + accumulator_in_row(depth / M_FRAGMENTS, 0);
      reinterpret_cast<u32*>(plane)[matrix * WARP + lane] = pack<T>(two[0], two[1]);
    }
  }

  static DEVICE void store(const Params& p, const TilePlanes& planes, const Tile& tile, Fragment& fragment) {
    constexpr int BATCH = 4;  // pixels whose fused operands are in flight
    const int rows = min(p.tiling.rows, p.height - tile.row), columns = min(p.tiling.columns, p.width - tile.column);
    NOT_UNROLLED for (int vector = TilePlanes::my_first_vector(); vector < ResultLayout::VECTORS; vector += TilePlanes::AT_ONCE) {
      const Position place = ResultLayout::place(vector);
      if (place.row >= rows || place.column >= columns || TilePlanes::my_channel() >= p.channels) continue;
      const i64 pixel = (tile.sample * p.height + tile.row + place.row) * p.width + tile.column + place.column;
      Vector16 channels[8];
      UNROLLED for (int i = 0; i < 8; ++i) channels[i] = planes[8 * TilePlanes::my_octet()][i * Layout::VECTORS + vector];
      UNROLLED for (int first = 0; first < 8; first += BATCH) {
        const int left = columns - place.column - first;
        typename Fragment::Fetched fetched[BATCH];
        for_first<BATCH>(left, [&](int i) { fetched[i] = fragment.fetch(p.epilogue, pixel + first + i); });
        for_first<BATCH>(left, [&](int i) {
          fragment.store(p.epilogue, pixel + first + i, bit_cast<Vector<T, 8>>(transposed_row(channels, first + i)), fetched[i]);
        });
      }
    }
  }

  static DEVICE void run(const Params& p) {
    constexpr int IN_FLIGHT = Epilogue::GATHERS_STATISTICS || THREADS * MIN_BLOCKS > 512 ? 1 : 2;
    TilePlanes planes{reinterpret_cast<SharedStorage*>(shared_memory())->planes};
    // The storage's other members. Reached by name, they compile to another main loop than the tuned one.
    u32* filters = reinterpret_cast<u32*>(planes.start + max(SharedStorage::PLANES, SharedStorage::RAW_FILTERS));
    float* biases = reinterpret_cast<float*>(filters + CHANNELS * SharedStorage::FILTER_WORDS);
    const int first_channel = blockIdx.x * CHANNELS, channels = min(CHANNELS, p.channels - first_channel);
    const bool has_channel = TilePlanes::my_channel() < p.channels;
    planes.begin_load(p.source, p.channels, view_of(p, p.tiling[blockIdx.y]));
    if (threadIdx.x < channels) biases[threadIdx.x] = p.epilogue.has_bias() ? p.epilogue.bias(first_channel + threadIdx.x) : 0;
    load_filters(p, filters, reinterpret_cast<T*>(planes.start), channels);
    Fragment fragment(p.epilogue, has_channel ? TilePlanes::my_channel() : 0);
    for (int index = blockIdx.y; index < p.tiling.tiles; index += gridDim.y) {
      const Tile tile = p.tiling[index];
      planes.template finish_load<IN_FLIGHT>(p.source, p.channels, view_of(p, tile));
      if (index + gridDim.y < p.tiling.tiles)
        planes.begin_load(p.source, p.channels, view_of(p, p.tiling[index + gridDim.y]));
      __syncthreads();
      NOT_UNROLLED for (int channel = warp_index(); channel < channels; channel += WARPS)
        convolve(p, planes[channel], filters + channel * SharedStorage::FILTER_WORDS, biases[channel]);
      __syncthreads();
      store(p, planes, tile, fragment);
      __syncthreads();
    }
    constexpr int OCTETS = TilePlanes::OCTETS;
    publish_statistics<OCTETS, THREADS>(p.epilogue, fragment, has_channel, blockIdx.y, threadIdx.x, shared_memory(), 1);
  }
};
}  // namespace conv::depthwise
