// Depthwise convolution with small filters, in all three passes.
//
//   GEMM view   None: no channel meets another, so it runs on CUDA cores.
//   Tile        A thread has WIDTH channels of a tile that is COLUMNS wide, and slides down it. The filter, and the
//               accumulators of the result rows that are still open, stay in registers. Each source row is read once
//               and added to every row that it reaches.
//   Pipeline    In registers, with no barrier: the next step's row is loaded during this step's arithmetic, and a later
//               one is prefetched to L2.
//   Bound by    memory up to 5x5, and float32 FMAs above.
#pragma once
#include <kernels/conv/depthwise/images.cuh>
#include <kernels/conv/depthwise/thread_map.cuh>

namespace conv::depthwise {

// One axis of the filter. Result y and tap r meet source x where x * UP = y * DOWN + r - padding. A strided fprop
// has DOWN = 2. Dgrad has the filter flipped, and UP = 2 if it is strided. The first result's PHASE is padding % UP.
template <int TAPS_, int DOWN_, int UP_, int PHASE_> struct SlidingAxis {
  static constexpr int TAPS = TAPS_, DOWN = DOWN_, UP = UP_, PHASE = PHASE_;
};

// Left to itself, the compiler would widen the values anew in each branch that uses them.
template <class T, int WIDTH> DEVICE Vector<float, WIDTH> widen_once(const Vector<T, WIDTH>& values) {
  Vector<float, WIDTH> wide = convert<float>(values);
  UNROLLED for (float& value : wide.values) pin_register(value);
  return wide;
}

// COUNT adjacent pixels of one row after another. Those outside the image read as zero.
template <class T, int WIDTH, int COUNT> struct RowReader {
  using Row = Vector<T, WIDTH>[COUNT];
  using Mask = Choose<COUNT < 32, u32, u64>;

  const T* pixels;
  Mask inside;
  int row, end_row, width, pixel_bytes;

  DEVICE RowReader(const Images<T>& images, const Thread<WIDTH>& me, int sample, int row, int end_row, int column)
      : pixels(images.at(sample, row, column, me.channel, me.map.channels)),
        inside(bits_within<Mask>(column, COUNT, images.width)), row(row), end_row(min(end_row, images.height)),
        width(images.width), pixel_bytes(me.map.channels * sizeof(T)) {}

  DEVICE void read(Row& to) {
    const Mask wanted = u32(row) < u32(end_row) ? inside : 0;
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      to[i] = {};
      if (wanted >> i & 1) to[i] = load_vector<WIDTH>(pixels_on(pixels, i, pixel_bytes));
    }
    pixels = pixels_on(pixels, width, pixel_bytes);
    ++row;
  }

  // Prefetches the middle OWN pixels of a later row. The threads that share a 32-byte sector take a pixel each.
  template <int OWN> DEVICE void prefetch(int rows_ahead, int column) const {
    constexpr int SHARERS = 32 / sizeof(Vector<T, WIDTH>);
    if (u32(row + rows_ahead) >= u32(end_row)) return;
    UNROLLED for (int first = 0; first < OWN; first += SHARERS) {
      const int own = first + column % SHARERS, pixel = (COUNT - OWN) / 2 + own;
      if (own < OWN && (inside >> pixel & 1)) prefetch_to_l2(pixels_on(pixels, rows_ahead * width + pixel, pixel_bytes));
    }
  }
};

// What all three passes share: which source pixels and taps meet which pixels of the open result rows.
template <class T, int WIDTH, int COLUMNS, class Y, class X> struct SlidingWindow {
  using Floats = Vector<float, WIDTH>;
  static constexpr int TAPS = Y::TAPS * X::TAPS;
  static constexpr int OPEN_ROWS = (Y::TAPS + Y::DOWN - 1) / Y::DOWN;
  static constexpr int SOURCE_COLUMNS = ((COLUMNS - 1) * X::DOWN + X::TAPS - 1 - X::PHASE) / X::UP + 1;
  static constexpr int OWN_COLUMNS = COLUMNS * X::DOWN / X::UP;
  using Reader = RowReader<T, WIDTH, SOURCE_COLUMNS>;

  // A step reads DOWN source rows, and closes the UP oldest of the open result rows.
  struct Step {
    Floats source[Y::DOWN][SOURCE_COLUMNS];

    // Calls `meet(source pixel, tap, column)` for every product that this step gives to one open row.
    template <class Meet> DEVICE void for_each_product(int open_row, Meet meet) const {
      UNROLLED for (int row = 0; row < Y::DOWN; ++row) {
        const int r = Y::TAPS - (open_row + 1) * Y::DOWN + row;
        UNROLLED for (int s = 0; s < X::TAPS; ++s) {
          UNROLLED for (int column = 0; column < COLUMNS; ++column) {
            const int place = column * X::DOWN + s - X::PHASE;
            if (r >= 0 && place % X::UP == 0) meet(source[row][place / X::UP], r * X::TAPS + s, column);
          }
        }
      }
    }
  };

  struct Source {
    Images<T> images;
    int pad_top, pad_left, prefetch_steps;
  };

  // Goes down one tile of the result. `top` is the oldest open row.
  struct Iterator {
    int top;
    Reader reader;
    typename Reader::Row next[Y::DOWN];

    static DEVICE int lead(const Source& source) { return Y::TAPS - Y::DOWN - source.pad_top; }
    // Steps that would read nothing but the padding above the image are left out.
    static DEVICE int first_top(const Source& source, int begin) {
      const int top = begin - OPEN_ROWS + 1;
      return Y::DOWN > 1 ? top : ceil_div(max(top + lead(source), 0), Y::UP) * Y::UP - lead(source);
    }

    DEVICE Iterator(const Source& source, const Thread<WIDTH>& me, const Tile& tile, int end)
        : top(first_top(source, tile.row)),
          reader(source.images, me, tile.sample, (top * Y::DOWN + lead(source)) / Y::UP,
                 max(((end - 1) * Y::DOWN + lead(source)) / Y::UP + Y::DOWN, 0),
                 (tile.column * X::DOWN - source.pad_left + X::PHASE) / X::UP) {
      UNROLLED for (auto& row : next) reader.read(row);
      NOT_UNROLLED for (int ahead = 0; ahead < source.prefetch_steps * Y::DOWN; ++ahead)
        reader.template prefetch<OWN_COLUMNS>(ahead, me.column);
    }

    DEVICE Step step(const Source& source, const Thread<WIDTH>& me) {
      Step step;
      UNROLLED for (int row = 0; row < Y::DOWN; ++row) {
        UNROLLED for (int i = 0; i < SOURCE_COLUMNS; ++i) step.source[row][i] = widen_once(next[row][i]);
      }
      UNROLLED for (auto& row : next) {
        if (source.prefetch_steps) reader.template prefetch<OWN_COLUMNS>(source.prefetch_steps * Y::DOWN, me.column);
        reader.read(row);
      }
      return step;
    }
  };
};

template <class T, int WIDTH, int COLUMNS, class Y, class X, int MAX_THREADS, class Epilogue> struct SlidingFpropDgrad {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1;
  using Window = SlidingWindow<T, WIDTH, COLUMNS, Y, X>;
  using Floats = typename Window::Floats;
  using Fragment = typename Epilogue::template Fragment<WIDTH>;
  static constexpr int TAPS = Window::TAPS, OPEN_ROWS = Window::OPEN_ROWS;

  struct Params {
    typename Window::Source source;
    const T* weight;
    int flip, height, width;
    ThreadMap threads;
    FastDivmod samples;  // whose statistics are kept apart, so that a block keeps to one; or 1 for the whole batch
    Tiling tiling;       // its `tiles` are one such sample's
    Epilogue epilogue;
  };

  // A thread's taps lie far from its neighbour's, so they go through shared memory.
  static DEVICE void load_filter(Floats (&filter)[TAPS], const Params& p, const Thread<WIDTH>& me) {
    T* staged = reinterpret_cast<T*>(shared_memory());
    copy_to_shared<WIDTH>(staged, p.weight + me.first_channel * TAPS, me.block_channels * TAPS);
    const T* mine = staged + me.column * WIDTH * TAPS + (p.flip ? TAPS - 1 : 0);
    UNROLLED for (int element = 0; element < WIDTH * TAPS; ++element) {
      const int tap = element % TAPS, i = element / TAPS;
      filter[tap][i] = convert<float>(mine[i * TAPS + (p.flip ? -tap : tap)]);
      pin_register(filter[tap][i]);
    }
  }

  static DEVICE void slide(const Params& p, const Thread<WIDTH>& me, const Tile& tile, const Floats (&filter)[TAPS],
                           const Floats& bias, Fragment& fragment) {
    const int end = min(tile.row + p.tiling.rows, p.height), columns = p.width - tile.column;
    typename Window::Iterator iterator(p.source, me, tile, end);
    Floats open[OPEN_ROWS][COLUMNS];
    UNROLLED for (int i = 0; i < OPEN_ROWS * COLUMNS; ++i) open[i / COLUMNS][i % COLUMNS] = bias;
    const int rows = end - tile.row, first_pixel = (tile.sample * p.height + tile.row) * p.width + tile.column;
    // The epilogue's operands are loaded a step ahead, like the source.
    typename Fragment::Fetched fetched[Y::UP][COLUMNS];
    const auto fetch = [&](int row, int in_tile) {
      const i64 pixel = first_pixel + in_tile * p.width;
      if (u32(in_tile) < u32(rows))
        for_first<COLUMNS>(columns, [&](int i) { fetched[row][i] = fragment.fetch(p.epilogue, pixel + i); });
    };
    // And a step before that they start for L2. The threads that share a 32-byte sector take a pixel each.
    const auto prefetch = [&](int in_tile) {
      if constexpr (FETCHES<Fragment>) {
        constexpr int SHARERS = 32 / sizeof(Vector<T, WIDTH>);
        if (u32(in_tile) >= u32(rows)) return;
        UNROLLED for (int first = 0; first < COLUMNS; first += SHARERS)
          if (const int own = first + me.column % SHARERS; own < min(COLUMNS, columns))
            fragment.prefetch(p.epilogue, first_pixel + in_tile * p.width + own);
      }
    };
    UNROLLED for (int row = 0; row < Y::UP; ++row) fetch(row, iterator.top - tile.row + row);
    NOT_UNROLLED for (int top = iterator.top - tile.row; top < rows; top += Y::UP) {
      const auto step = iterator.step(p.source, me);
      UNROLLED for (int row = 0; row < OPEN_ROWS; ++row) {
        if (u32(top + row) < u32(rows)) {
          // Moving a row up costs nothing: its first multiply-add reads one register and writes another.
          UNROLLED for (int i = 0; i < COLUMNS; ++i) open[row][i] = row + Y::UP < OPEN_ROWS ? open[row + Y::UP][i] : bias;
          step.for_each_product(row, [&](const Floats& x, int tap, int i) { multiply_add(open[row][i], x, filter[tap]); });
          const i64 pixel = first_pixel + (top + row) * p.width;
          const auto store = [&](int i) { fragment.store(p.epilogue, pixel + i, convert<T>(open[row][i]), fetched[row][i]); };
          if (row < Y::UP) for_first<COLUMNS>(columns, store);
        }
        if (row < Y::UP) fetch(row, top + row + Y::UP), prefetch(top + row + 2 * Y::UP);
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Thread<WIDTH> me(p.threads);
    const Floats bias = me.template bias<float>(p.epilogue);
    Floats filter[TAPS];
    load_filter(filter, p, me);
    Fragment fragment(p.epilogue, me.active ? me.channel : 0);
    int block = blockIdx.y;
    const u32 first = p.samples.divmod(block) * p.tiling.tiles, step = p.samples.divide(gridDim.y) * p.threads.rows;
    for (u32 index = block * p.threads.rows + me.row; me.active && index < p.tiling.tiles; index += step)
      slide(p, me, p.tiling[first + index], filter, bias, fragment);
    me.publish(p.epilogue, fragment);
  }
};

// As fprop, with the output's gradient in the open rows, and the accumulators in the filter's place.
template <class T, int WIDTH, int COLUMNS, class Y, class X, int MAX_THREADS> struct SlidingWgrad {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1;
  using Window = SlidingWindow<T, WIDTH, COLUMNS, Y, X>;
  using Floats = typename Window::Floats;
  using Reader = RowReader<T, WIDTH, COLUMNS>;
  static constexpr int TAPS = Window::TAPS, OPEN_ROWS = Window::OPEN_ROWS;

  struct Params {
    typename Window::Source source;
    Images<T> gradient;
    float* workspace;
    ThreadMap threads;
    Tiling tiling;
  };

  static DEVICE void slide(const Params& p, const Thread<WIDTH>& me, const Tile& tile, Floats (&accumulators)[TAPS]) {
    const int end = min(tile.row + p.tiling.rows, p.gradient.height);
    typename Window::Iterator iterator(p.source, me, tile, end);
    Reader reader(p.gradient, me, tile.sample, tile.row, end, tile.column);
    typename Reader::Row next;
    reader.read(next);
    NOT_UNROLLED for (int ahead = 0; ahead < p.source.prefetch_steps; ++ahead)
      reader.template prefetch<COLUMNS>(ahead, me.column);
    Floats open[OPEN_ROWS][COLUMNS] = {};
    // Rows open from the first of the tile on, even where the iterator starts later.
    NOT_UNROLLED for (int top = tile.row - OPEN_ROWS + 1; top < end; ++top) {
      UNROLLED for (int pixel = 0; pixel < OPEN_ROWS * COLUMNS; ++pixel) {
        const int row = pixel / COLUMNS, i = pixel % COLUMNS;
        open[row][i] = row + 1 < OPEN_ROWS ? open[row + 1][i] : widen_once(next[i]);
      }
      if (p.source.prefetch_steps) reader.template prefetch<COLUMNS>(p.source.prefetch_steps, me.column);
      reader.read(next);
      if (top < iterator.top) continue;
      const auto step = iterator.step(p.source, me);
      UNROLLED for (int row = 0; row < OPEN_ROWS; ++row) {
        if (u32(top + row - tile.row) >= u32(end - tile.row)) continue;
        step.for_each_product(row, [&](const Floats& x, int tap, int i) {
          multiply_add(accumulators[tap], x, open[row][i]);
        });
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Thread<WIDTH> me(p.threads);
    Floats accumulators[TAPS] = {};
    for (u32 index = me.first_tile(); me.active && index < p.tiling.tiles; index += me.tile_step())
      slide(p, me, p.tiling[index], accumulators);
    float* split = p.workspace + (i64(blockIdx.y) * p.threads.channels + me.first_channel) * TAPS;
    me.reduce(accumulators, [&](int element, const Floats& totals) { store_vector(split + element, totals); });
  }
};
}  // namespace conv::depthwise
