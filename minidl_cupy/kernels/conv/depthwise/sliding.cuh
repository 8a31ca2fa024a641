// Depthwise convolution with small filters, on CUDA cores. No channel meets another, so there is no GEMM.
//
// Tile: a thread owns WIDTH channels of a strip of STRIP result columns, and slides down it. The filter, and the
// result rows that are still open, stay in registers. Each source row is read once and added to every row that it
// reaches. Pipeline: the next step's row is loaded during this step's arithmetic, and a later one is sent for to L2.
// There is no barrier in the loop. Bound: memory up to 5x5, float32 multiply-adds above.
#pragma once
#include <kernels/conv/depthwise/image.cuh>
#include <kernels/conv/depthwise/team.cuh>

namespace conv::depthwise {

// One axis of the filter. Result y and tap r meet source x where x * UP = y * DOWN + r - padding. A strided forward
// pass has DOWN = 2. The input gradient has the filter flipped, and UP = 2 if it is strided. PHASE is padding % UP.
template <int TAPS_, int DOWN_, int UP_, int PHASE_> struct Slide {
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

  DEVICE RowReader(const Images<T>& images, const Member<WIDTH>& me, int sample, int row, int end_row, int column)
      : pixels(images.at(sample, row, column, me.channel, me.team.channels)),
        inside(bits_within<Mask>(column, COUNT, images.width)), row(row), end_row(min(end_row, images.height)),
        width(images.width), pixel_bytes(me.team.channels * sizeof(T)) {}

  DEVICE void read(Row& to) {
    const Mask wanted = u32(row) < u32(end_row) ? inside : 0;
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      to[i] = {};
      if (wanted >> i & 1) to[i] = load_vector<WIDTH>(pixels_on(pixels, i, pixel_bytes));
    }
    pixels = pixels_on(pixels, width, pixel_bytes);
    ++row;
  }

  // Sends for the middle OWN pixels of a later row. The threads that share a 32-byte sector take a pixel each.
  template <int OWN> DEVICE void prefetch(int rows_ahead, int column) const {
    constexpr int SHARERS = 32 / sizeof(Vector<T, WIDTH>);
    if (u32(row + rows_ahead) >= u32(end_row)) return;
    UNROLLED for (int first = 0; first < OWN; first += SHARERS) {
      const int own = first + column % SHARERS, pixel = (COUNT - OWN) / 2 + own;
      if (own < OWN && (inside >> pixel & 1)) prefetch_to_l2(pixels_on(pixels, rows_ahead * width + pixel, pixel_bytes));
    }
  }
};

// What all three passes share: which source cells and taps meet which cells of the open result rows.
template <class T, int WIDTH, int STRIP, class Y, class X> struct SlidingWindow {
  using Floats = Vector<float, WIDTH>;
  static constexpr int TAPS = Y::TAPS * X::TAPS;
  static constexpr int OPEN_ROWS = (Y::TAPS + Y::DOWN - 1) / Y::DOWN;
  static constexpr int SOURCE_COLUMNS = ((STRIP - 1) * X::DOWN + X::TAPS - 1 - X::PHASE) / X::UP + 1;
  static constexpr int OWN_COLUMNS = STRIP * X::DOWN / X::UP;
  using Reader = RowReader<T, WIDTH, SOURCE_COLUMNS>;

  // A step reads DOWN source rows, and closes the UP oldest of the open result rows.
  struct Step {
    Floats source[Y::DOWN][SOURCE_COLUMNS];

    // Calls `meet(source cell, tap, column)` for every product that this step gives to one open row.
    template <class Meet> DEVICE void for_products(int open_row, Meet meet) const {
      UNROLLED for (int row = 0; row < Y::DOWN; ++row) {
        const int r = Y::TAPS - (open_row + 1) * Y::DOWN + row;
        UNROLLED for (int s = 0; s < X::TAPS; ++s) {
          UNROLLED for (int column = 0; column < STRIP; ++column) {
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

  // Walks down one patch of the result. `top` is the oldest open row.
  struct Walk {
    int top;
    Reader reader;
    typename Reader::Row next[Y::DOWN];

    static DEVICE int lead(const Source& source) { return Y::TAPS - Y::DOWN - source.pad_top; }
    // Steps that would read nothing but the padding above the image are left out.
    static DEVICE int first_top(const Source& source, int begin) {
      const int top = begin - OPEN_ROWS + 1;
      return Y::DOWN > 1 ? top : ceil_div(max(top + lead(source), 0), Y::UP) * Y::UP - lead(source);
    }

    DEVICE Walk(const Source& source, const Member<WIDTH>& me, const Patches::Patch& patch, int end)
        : top(first_top(source, patch.row)),
          reader(source.images, me, patch.sample, (top * Y::DOWN + lead(source)) / Y::UP,
                 max(((end - 1) * Y::DOWN + lead(source)) / Y::UP + Y::DOWN, 0),
                 (patch.column * X::DOWN - source.pad_left + X::PHASE) / X::UP) {
      UNROLLED for (auto& row : next) reader.read(row);
      NOT_UNROLLED for (int ahead = 0; ahead < source.prefetch_steps * Y::DOWN; ++ahead) reader.template prefetch<OWN_COLUMNS>(ahead, me.column);
    }

    DEVICE Step step(const Source& source, const Member<WIDTH>& me) {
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

// The forward pass and the input gradient.
template <class T, int WIDTH, int STRIP, class Y, class X, int MAX_THREADS, class Epilogue> struct SlidingConv {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1;
  using Window = SlidingWindow<T, WIDTH, STRIP, Y, X>;
  using Floats = typename Window::Floats;
  using Fragment = typename Epilogue::template Fragment<WIDTH>;
  static constexpr int TAPS = Window::TAPS, OPEN_ROWS = Window::OPEN_ROWS;

  struct Params {
    typename Window::Source source;
    const T* weight;
    int flip, height, width;
    Team team;
    Patches patches;
    Epilogue epilogue;
  };

  // A thread's taps lie far from its neighbour's, so they go through shared memory.
  static DEVICE void load_filter(Floats (&filter)[TAPS], const Params& p, const Member<WIDTH>& me) {
    T* slab = reinterpret_cast<T*>(shared_memory());
    copy_to_shared<WIDTH>(slab, p.weight + me.slab_begin * TAPS, me.slab_size * TAPS);
    const T* mine = slab + me.column * WIDTH * TAPS + (p.flip ? TAPS - 1 : 0);
    UNROLLED for (int cell = 0; cell < WIDTH * TAPS; ++cell) {
      const int tap = cell % TAPS, i = cell / TAPS;
      filter[tap][i] = convert<float>(mine[i * TAPS + (p.flip ? -tap : tap)]);
      pin_register(filter[tap][i]);
    }
  }

  static DEVICE void slide(const Params& p, const Member<WIDTH>& me, const Patches::Patch& patch, const Floats (&filter)[TAPS],
                           const Floats& bias, Fragment& results) {
    const int end = min(patch.row + p.patches.rows, p.height), columns = p.width - patch.column;
    typename Window::Walk walk(p.source, me, patch, end);
    Floats open[OPEN_ROWS][STRIP];
    UNROLLED for (int cell = 0; cell < OPEN_ROWS * STRIP; ++cell) open[cell / STRIP][cell % STRIP] = bias;
    const int rows = end - patch.row, first_pixel = (patch.sample * p.height + patch.row) * p.width + patch.column;
    // The epilogue's operands are loaded a step ahead, like the source.
    typename Fragment::Fetched fetched[Y::UP][STRIP];
    const auto fetch = [&](int row, int in_patch) {
      const i64 pixel = first_pixel + in_patch * p.width;
      if (u32(in_patch) < u32(rows)) for_first<STRIP>(columns, [&](int i) { fetched[row][i] = results.fetch(p.epilogue, pixel + i); });
    };
    UNROLLED for (int row = 0; row < Y::UP; ++row) fetch(row, walk.top - patch.row + row);
    NOT_UNROLLED for (int top = walk.top - patch.row; top < rows; top += Y::UP) {
      const auto step = walk.step(p.source, me);
      UNROLLED for (int row = 0; row < OPEN_ROWS; ++row) {
        if (u32(top + row) < u32(rows)) {
          // Moving a row up costs nothing: its first multiply-add reads one register and writes another.
          UNROLLED for (int i = 0; i < STRIP; ++i) open[row][i] = row + Y::UP < OPEN_ROWS ? open[row + Y::UP][i] : bias;
          step.for_products(row, [&](const Floats& source, int tap, int i) { multiply_add(open[row][i], source, filter[tap]); });
          const i64 pixel = first_pixel + (top + row) * p.width;
          const auto store = [&](int i) { results.store(p.epilogue, pixel + i, convert<T>(open[row][i]), fetched[row][i]); };
          if (row < Y::UP) for_first<STRIP>(columns, store);
        }
        if (row < Y::UP) fetch(row, top + row + Y::UP);
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Member<WIDTH> me(p.team);
    const Floats bias = me.template bias<float>(p.epilogue);
    Floats filter[TAPS];
    load_filter(filter, p, me);
    Fragment results(p.epilogue, me.active ? me.channel : 0);
    for (u32 item = me.first_item(); me.active && item < p.patches.count; item += me.item_step()) {
      slide(p, me, p.patches[item], filter, bias, results);
    }
    me.publish(p.epilogue, results);
  }
};

// The weight gradient: the forward pass's walk, with the output's gradient in the open rows and the sums in the filter.
template <class T, int WIDTH, int STRIP, class Y, class X, int MAX_THREADS> struct SlidingWeightGrad {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1;
  using Window = SlidingWindow<T, WIDTH, STRIP, Y, X>;
  using Floats = typename Window::Floats;
  using Reader = RowReader<T, WIDTH, STRIP>;
  static constexpr int TAPS = Window::TAPS, OPEN_ROWS = Window::OPEN_ROWS;

  struct Params {
    typename Window::Source source;
    Images<T> gradient;
    float* partials;
    Team team;
    Patches patches;
  };

  static DEVICE void slide(const Params& p, const Member<WIDTH>& me, const Patches::Patch& patch, Floats (&sums)[TAPS]) {
    const int end = min(patch.row + p.patches.rows, p.gradient.height);
    typename Window::Walk walk(p.source, me, patch, end);
    Reader reader(p.gradient, me, patch.sample, patch.row, end, patch.column);
    typename Reader::Row next;
    reader.read(next);
    NOT_UNROLLED for (int ahead = 0; ahead < p.source.prefetch_steps; ++ahead) reader.template prefetch<STRIP>(ahead, me.column);
    Floats open[OPEN_ROWS][STRIP] = {};
    // Rows open from the first of the patch on, even where the walk starts later.
    NOT_UNROLLED for (int top = patch.row - OPEN_ROWS + 1; top < end; ++top) {
      UNROLLED for (int cell = 0; cell < OPEN_ROWS * STRIP; ++cell) {
        const int row = cell / STRIP, i = cell % STRIP;
        open[row][i] = row + 1 < OPEN_ROWS ? open[row + 1][i] : widen_once(next[i]);
      }
      if (p.source.prefetch_steps) reader.template prefetch<STRIP>(p.source.prefetch_steps, me.column);
      reader.read(next);
      if (top < walk.top) continue;
      const auto step = walk.step(p.source, me);
      UNROLLED for (int row = 0; row < OPEN_ROWS; ++row) {
        if (u32(top + row - patch.row) >= u32(end - patch.row)) continue;
        step.for_products(row, [&](const Floats& source, int tap, int i) { multiply_add(sums[tap], source, open[row][i]); });
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Member<WIDTH> me(p.team);
    Floats sums[TAPS] = {};
    for (u32 item = me.first_item(); me.active && item < p.patches.count; item += me.item_step()) slide(p, me, p.patches[item], sums);
    float* partial = p.partials + (i64(blockIdx.y) * p.team.channels + me.slab_begin) * TAPS;
    me.add_up(sums, [&](int cell, const Floats& totals) { store_vector(partial + cell, totals); });
  }
};
}  // namespace conv::depthwise
