// All three passes of a depthwise convolution at stride 1, with a filter up to 8 wide, on tensor cores.
//
// A block slides down a strip (../strips/README.md) of 128 columns and 32 channels. Each warp has four of those channels,
// for all of a row. A row is 16 segments of 8 columns, and a segment's results depend on itself and the next one alone.
#pragma once
#include <kernels/conv/strips/repair.cuh>

namespace conv::depthwise {

constexpr int SEGMENT = 8, WARP_CHANNELS = 4;

// The lanes that read together lie 32 columns apart, so those trade 16-byte vectors. That leaves a two-way bank
// conflict, which a row that is moved in pieces of 8 bytes avoids by trading those too.
template <int PIECE> struct BandedRow {
  static constexpr int COLUMNS = 128, CHANNELS = 32, PERIOD = COLUMNS, COLUMN_BYTES = 2 * CHANNELS, BYTES = COLUMNS * COLUMN_BYTES;
  static constexpr int THREADS = CHANNELS / WARP_CHANNELS * WARP;

  static DEVICE u32 offset(u32 column, u32 channel) {
    const u32 swizzle = column / 32 % 4 * 16 + (PIECE == WARP_CHANNELS ? column / 2 % 2 * 8 : 0);
    return column % COLUMNS * COLUMN_BYTES + (channel * 2 ^ swizzle);
  }
  static DEVICE int warp_channel() { return threadIdx.x / WARP * WARP_CHANNELS; }
  static DEVICE u32 warp_address(const char* row, int column) { return in_register(shared_address(row) + offset(column, warp_channel())); }
};

// A warp's channels of one pixel. An operand wants two pixels of one channel in a register, which is one `prmt`.
using WarpPixel = Vector<u32, WARP_CHANNELS / 2>;

DEVICE WarpPixel& pixel_at(u32 address, int columns_on) { return *shared_pointer<WarpPixel>(address + columns_on * BandedRow<8>::COLUMN_BYTES); }
DEVICE u32 paired(const WarpPixel& low, const WarpPixel& high, int channel) {
  return __byte_perm(low[channel / 2], high[channel / 2], channel % 2 ? 0x7632 : 0x5410);
}

//   GEMM view   For one channel and one row of the filter: M = segments, N = a segment's results, K = the 16 source columns
//               from its start. B is the banded matrix B[k][n] = filter[k - n].
//   Tile        A source row is added to the R result rows that it reaches, of which one is then finished.
//   Bound by    memory, and in 3-D by L2, from which each of the filter's PLANES loads the source anew.
template <class T, class Window, int PIECE, int STAGES, bool COMPACT, class Epilogue> struct BandedFpropDgrad {
  using Row = BandedRow<PIECE>;
  static constexpr int THREADS = Row::THREADS, MIN_BLOCKS = 1, PLANES = Window::PLANES, R = Window::R, S = Window::S;
  using Filter = u32[PLANES][R][WARP_CHANNELS];

  static constexpr int SHARED_BYTES = (STAGES + 2) * Row::BYTES;
  struct SharedStorage { char sources[STAGES][Row::BYTES], results[2][Row::BYTES]; };
  struct Params { strips::Pass<T, Epilogue> layer; };

  // The orders within M, N and K are free. A lane has every fourth column of two segments from this one, and reads a third.
  static DEVICE int lane_column() { return lane_index() / 4 % 4 * 4 * SEGMENT + lane_index() / 16 * 2 * SEGMENT + lane_index() % 4; }
  // k - n, for the first of the lane's elements of B.
  static DEVICE int diagonal() { return lane_index() % 4 - lane_index() / 8 - lane_index() / 4 % 2 * 4; }

  // B's two halves are triangles that fit together, so one register holds both.
  static DEVICE void load_filter(const strips::Pass<T, Epilogue>& p, Filter& filter, int first_channel) {
    constexpr int DIRECTION = Window::DGRAD ? -1 : 1;
    const T* const first = p.weight + first_channel * Window::TAPS + Window::DGRAD * (Window::TAPS - 1);
    const int low = diagonal() & 7, high = diagonal() + 4 & 7;
    const T *const lows = first + DIRECTION * min(low, S - 1), *const highs = first + DIRECTION * min(high, S - 1);
    const u32 selector = (low < S ? 0x10 : 0x22) | (high < S ? 0x5400 : 0x2200);  // byte 2 is zero
    UNROLLED for (int i = 0; i < PLANES * R * WARP_CHANNELS; ++i) {
      const int row = i / WARP_CHANNELS, channel = i % WARP_CHANNELS, at = channel * Window::TAPS + DIRECTION * row * S;
      filter[row / R][row % R][channel] = __byte_perm(lows[at].bits, highs[at].bits, selector);
    }
  }

  static DEVICE void run(const Params& params) {
    const strips::Pass<T, Epilogue>& p = params.layer;
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    const int steps = p.stack.own_rows() + R - 1;
    strips::SourceRows<T, Row, PIECE, THREADS, Window, STAGES> source(p.source, p.stack, shared.sources[0]);

    const int first_channel = min(int(blockIdx.x) * Row::CHANNELS + Row::warp_channel(), p.stack.source.channels - WARP_CHANNELS);
    Filter filter;
    load_filter(p, filter, first_channel);
    source.load(0, STAGES - 1);
    float bias[WARP_CHANNELS] = {};
    if (p.epilogue.has_bias()) UNROLLED for (int i = 0; i < WARP_CHANNELS; ++i) bias[i] = p.epilogue.bias(first_channel + i);
    u32 upper = (diagonal() >= 0 ? 0xFFFF : 0) | (diagonal() >= -4 ? 0xFFFF0000 : 0);
    strips::Drain<T, Row, PIECE, THREADS, Window, Epilogue> drain(p, shared.results[0]);
    const u32 sources[2] = {Row::warp_address(shared.sources[0], lane_column()), Row::warp_address(shared.sources[0], lane_column() + 2 * SEGMENT)};
    const u32 results = Row::warp_address(shared.results[0], lane_column());

    WarpPixel pixels[6];  // read a row ahead of their MMAs
    const auto read = [&](int plane) {
      const int stage = strips::next_stage(source.pipeline);
      UNROLLED for (int i = 0; i < 6; ++i) pixels[i] = pixel_at(sources[i / 4] + stage, i % 4 * 4);
      source.load(plane + STAGES - 1);
    };
    read(0), source.advance(STAGES - 1);
    float sums[R][WARP_CHANNELS][4] = {};  // of the result rows that have met 1 to R rows of the filter
    NOT_UNROLLED for (int step = 0; step <= steps; ++step) {
      const int filling = (step & 1) * Row::BYTES, draining = Row::BYTES - filling;
      UNROLLED for (int plane = 0; plane < PLANES; ++plane) {
        u32 a[WARP_CHANNELS][4];
        UNROLLED for (int i = 0; i < WARP_CHANNELS; ++i)
          UNROLLED for (int word = 0; word < 4; ++word) a[i][word] = paired(pixels[(word + 1) / 2 * 2], pixels[(word + 1) / 2 * 2 + 1], i);
        read(plane + 1);
        if (plane == PLANES - 1) drain.read(draining);
        if constexpr (COMPACT) upper = in_register(upper);  // or the compiler would keep both halves
        UNROLLED for (int r = R - 1; r >= 0; --r)
          UNROLLED for (int i = 0; i < WARP_CHANNELS; ++i) {
            if (plane == 0) UNROLLED for (int j = 0; j < 4; ++j) sums[r][i][j] = r ? sums[r - 1][i][j] : 0;
            mma<T>(sums[r][i], a[i], filter[plane][r][i] & upper, filter[plane][r][i] & ~upper);
          }
        if (plane < PLANES - 1) source.advance(plane + STAGES);
      }
      drain.store(step >= R);
      strips::Repair<T, Row, Window, 1> repair;
      UNROLLED for (int j = 0; j < 4; ++j) {
        const auto both = [&](int i) { return pack<T>(sums[R - 1][i][j] + bias[i], sums[R - 1][i + 1][j] + bias[i + 1]); };
        pixel_at(results + filling, 4 * j) = {repair.watched(both(0)), repair.watched(both(2))};
      }
      source.advance(PLANES - 1 + STAGES), drain.advance(step >= R);
      if (step >= R - 1 && step < steps) repair.template run<Row::COLUMNS, WARP_CHANNELS>(drain, shared.results[0] + filling, 0, Row::warp_channel());
    }
    drain.finish();
  }
};

//   GEMM view   For one channel and one row of the filter: K = segments, N = a segment's columns of the gradient, M = the 16
//               input columns from its start. Tap s is the sum of the diagonal m - n = s.
//   Tile        An input row meets the last R rows of the gradient. Block z has one plane of the filter, and block y writes
//               split y of the workspace.
//   Bound by    memory, and in 3-D by L2.
template <class T, class Window, int PIECE, int STAGES> struct BandedWgrad {
  using Row = BandedRow<PIECE>;
  static constexpr int THREADS = Row::THREADS, MIN_BLOCKS = 1, R = Window::R, S = Window::S;
  using Sums = float[R][WARP_CHANNELS][4];

  static constexpr int SHARED_BYTES = STAGES * 2 * Row::BYTES;
  using Params = strips::WgradParams<T>;

  // The order within K is free. A lane has one column of four adjacent segments from this one, and for A of a fifth.
  static DEVICE int lane_column() { return lane_index() % 4 * 4 * SEGMENT + lane_index() / 4; }

  // Of rows m and m + 8, one lies on a diagonal from 0 to 7. The first lane of quad s gathers diagonal s.
  static DEVICE float diagonal_sum(const float (&sums)[4]) {
    const int lane = lane_index();
    const auto of_column = [&](int j) { return accumulator_row(0, lane) >= accumulator_column(j, lane) ? sums[j] : sums[j + 2]; };
    float sum = of_column(0) + shuffle(of_column(1), (lane + 4) % WARP);
    UNROLLED for (int lanes = 1; lanes < 4; lanes *= 2) sum += shuffle(sum, (lane + 9 * lanes) % WARP);
    return sum;
  }

  static DEVICE void write_split(const Params& p, const Sums& sums) {
    const int first_channel = blockIdx.x * Row::CHANNELS + Row::warp_channel(), channels = p.stack.source.channels;
    const int column = lane_index() / 4;
    float* const filters = p.workspace + (i64(blockIdx.y) * channels + first_channel) * Window::TAPS + blockIdx.z * R * S + column;
    const bool writes = first_channel < channels && lane_index() % 4 == 0 && column < S;
    UNROLLED for (int r = 0; r < R; ++r)
      UNROLLED for (int i = 0; i < WARP_CHANNELS; ++i)
        store_vector_if(writes, filters + i * Window::TAPS + r * S, Vector<float, 1>{diagonal_sum(sums[r][i])});
  }

  static DEVICE void run(const Params& p) {
    const char* const stages = shared_memory();
    strips::RowPairs<T, Row, Row, PIECE, THREADS, Window, STAGES> rows(p, stages);
    const u32 addresses[2] = {Row::warp_address(stages, lane_column()), Row::warp_address(stages, lane_column() + 4 * SEGMENT)};
    WarpPixel inputs[5], gradients[4];  // read a row ahead of their MMAs
    const auto read = [&] {
      const int stage = strips::next_stage(rows.pipeline);
      UNROLLED for (int i = 0; i < 5; ++i) inputs[i] = pixel_at(addresses[i / 4] + stage, i % 4 * SEGMENT);
      UNROLLED for (int i = 0; i < 4; ++i) gradients[i] = pixel_at(addresses[0] + stage + Row::BYTES, i * SEGMENT);
      rows.load();
    };
    read(), rows.advance();
    Sums sums = {};
    u32 b[R][WARP_CHANNELS][2] = {};  // row r of the filter takes the gradient from r steps ago
#pragma unroll 2
    for (int steps = p.stack.own_rows() + R - 1; steps; --steps) {
      u32 a[WARP_CHANNELS][4];
      UNROLLED for (int i = 0; i < WARP_CHANNELS; ++i) {
        UNROLLED for (int word = 0; word < 4; ++word) a[i][word] = paired(inputs[word], inputs[word + 1], i);
        UNROLLED for (int r = R - 1; r >= 0; --r)
          UNROLLED for (int word = 0; word < 2; ++word)
            b[r][i][word] = r ? b[r - 1][i][word] : paired(gradients[2 * word], gradients[2 * word + 1], i);
      }
      read();
      UNROLLED for (int r = R - 1; r >= 0; --r)
        UNROLLED for (int i = 0; i < WARP_CHANNELS; ++i) mma<T>(sums[r][i], a[i], b[r][i][0], b[r][i][1]);
      rows.advance();
    }
    write_split(p, sums);
    cp_async_wait<0>();
  }
};
}  // namespace conv::depthwise
