// The forward pass of a layer with few input channels, on Hopper in 16-bit types.
//
//   GEMM view   M = the output's columns, over all samples. N = output channels. K = the filter's rows, end to end.
//   Tile        A warpgroup slides down a strip of 64 columns, with the window of the input under them in its registers as A.
//               So each row of the output loads only the rows that are new. The block's filters stay in shared memory.
//   Pipeline    Lanes load their words of A from global memory a step ahead, and no warpgroup waits for another.
//   Bound by    memory, and the latency of loads that queue behind the stores.
#pragma once
#include <kernels/conv/lane_channels.cuh>

namespace conv::window {

// A row of the filter meets ELEMENTS adjacent ones of the input. From LEADING before those, where a word starts, they are cut
// into octets, of which each lane of a quad has one word. K's order is free, so a lane takes WIDE adjacent words where it can.
template <int R_, int STRIDE_, int ELEMENTS_, int LEADING, int WIDE_> struct Window {
  static constexpr int R = R_, STRIDE = STRIDE_, ELEMENTS = ELEMENTS_, WIDE = WIDE_;
  static constexpr int OCTETS = (LEADING + ELEMENTS + 7) / 8, WIDE_OCTETS = OCTETS / WIDE * WIDE;
  static constexpr bool WORDS_IN_FILTER = !LEADING && ELEMENTS % 2 == 0;

  // The first of a lane's two elements.
  static DEVICE int element(u32 octet, int lane) {
    return (octet < WIDE_OCTETS ? octet / WIDE * WIDE * 4 + lane * WIDE + octet % WIDE : octet * 4 + lane) * 2 - LEADING;
  }
  static DEVICE bool exists(int element) { return u32(element) < ELEMENTS; }
  // A zero of the filter would make NaN of a NaN beside it.
  static DEVICE u32 masked(u32 word, int octet) {
    if (exists(element(octet, 0)) && exists(element(octet, 3) + 1)) return word;
    const int own = element(octet, lane_index() % 4);
    return word & ((exists(own) ? 0xFFFF : 0) | (exists(own + 1) ? 0xFFFF0000 : 0));
  }
};

template <class T, class Window, int TILE_N, int WARPGROUPS, class Epilogue> struct Fprop {
  static constexpr int THREADS = WARPGROUPS * WARPGROUP, MIN_BLOCKS = 1, R = Window::R, STRIDE = Window::STRIDE, OCTETS = Window::OCTETS;
  static constexpr int K_STEPS = (R * OCTETS + 1) / 2, KEPT = R - STRIDE, PREFETCH_STEPS = 4;
  static constexpr int K_TILE_BYTES = TILE_N * ROW_BYTES, FILTER_BYTES = (K_STEPS + K_TILE_STEPS - 1) / K_TILE_STEPS * K_TILE_BYTES;
  using Results = LaneChannels<T, TILE_N, TILE_N < 32 ? 4 : 8, Epilogue>;
  using Row = u32[OCTETS][2];  // a lane's word of each octet, for its two columns

  struct SharedStorage {
    char filters[FILTER_BYTES];  // swizzled K tiles
    float bias[TILE_N];
  };
  struct Params {
    const T *input, *weight;
    int height, row_bytes, out_channels, columns;
    FastDivmod out_height, out_width;
    int top, column_bytes, origin;  // the padding above, and where in a row of the input each column's window starts
    int warpgroup_steps;            // a step is a row of a strip, and the strips lie one below the other
    Epilogue epilogue;
  };

  static DEVICE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(shared_memory()); }

  // A lane's two columns of a strip, the next row of the input to load, and the steps that are left in that strip.
  struct Cursor {
    const char* windows[2];
    int pixels[2], row, steps;
    u32 present = 0;  // a bit for each word of a Row

    static DEVICE int byte_of(int octet) { return (Window::element(octet, lane_index() % 4) - Window::element(0, 0)) * int(sizeof(T)); }

    DEVICE Cursor(const Params& p, int step, int end) {
      int strip = step;
      const int y = p.out_height.divmod(strip);
      row = y * STRIDE - p.top, steps = min(end - step, p.out_height.value - y);
      UNROLLED for (int half = 0; half < 2; ++half) {
        int sample = strip * WGMMA_M + wgmma_warp_row() + accumulator_row(2 * half, lane_index());
        const bool exists = sample < p.columns;
        const int x = p.out_width.divmod(sample), start = x * p.column_bytes + p.origin;
        windows[half] = reinterpret_cast<const char*>(p.input) + (i64(sample) * p.height + row) * p.row_bytes + start;
        pixels[half] = exists ? (sample * p.out_height.value + y) * p.out_width.value + x : -1;
        UNROLLED for (int octet = 0; octet < OCTETS; ++octet) present |= u32(exists && u32(start + byte_of(octet)) < u32(p.row_bytes)) << 2 * octet + half;
      }
      present = in_register(present);
    }
    template <int WORDS> DEVICE void load_words(Row& to, int octet, u32 loaded) const {
      UNROLLED for (int half = 0; half < 2; ++half) {
        Vector<u32, WORDS> words = {};
        if (loaded >> 2 * octet + half & 1) words = load_vector<WORDS>(reinterpret_cast<const u32*>(windows[half] + byte_of(octet)));
        UNROLLED for (int i = 0; i < WORDS; ++i) to[octet + i][half] = words[i];
      }
    }
    DEVICE void load(const Params& p, Row& to, bool wanted = true) {
      const u32 loaded = wanted & u32(row++) < u32(p.height) ? present : 0;
      UNROLLED for (int octet = 0; octet < Window::WIDE_OCTETS; octet += Window::WIDE) load_words<Window::WIDE>(to, octet, loaded);
      UNROLLED for (int octet = Window::WIDE_OCTETS; octet < OCTETS; ++octet) load_words<1>(to, octet, loaded);
      UNROLLED for (const char*& window : windows) window += p.row_bytes;
    }
    // Brings the rows of a later step to L2. A quad's lanes share its columns and those rows out.
    DEVICE void prefetch(const Params& p, int later) const {
      constexpr int MIDDLE = OCTETS / 2;
      const int half = lane_index() % 2;
      UNROLLED for (int first = 0; first < STRIDE; first += 2) {
        const int down = later * STRIDE + first + (STRIDE > 1 ? lane_index() / 2 % 2 : 0);
        if (u32(row + down) < u32(p.height) && present >> 2 * MIDDLE + half & 1)
          prefetch_to_l2(stepped((half ? windows[1] : windows[0]) + byte_of(MIDDLE), down, p.row_bytes));
      }
    }
    DEVICE void start(const Params& p, Row (&rows)[R]) {
      UNROLLED for (Row& each : rows) load(p, each);
      NOT_UNROLLED for (int later = 0; later < min(steps - 1, PREFETCH_STEPS); ++later) prefetch(p, later);
    }
  };

  // A thread brings one octet of K at a time. Channels past the last are never stored, so they may repeat it.
  static DEVICE void load_filters(const Params& p) {
    constexpr u32 ALL_K = 2 * K_STEPS, PIECES = ALL_K * TILE_N, TURNS = ceil_div(PIECES, THREADS), BATCH = TURNS < 3 ? TURNS : 3;
    NOT_UNROLLED for (u32 first = threadIdx.x; first < PIECES; first += BATCH * THREADS) {
      Vector<u32, 4> pieces[BATCH];
      UNROLLED for (int i = 0; i < BATCH; ++i) {
        const u32 piece = min(first + i * THREADS, PIECES - 1), k = piece % ALL_K, r = k / OCTETS;
        const int channel = min(int(blockIdx.y) * TILE_N + Results::channel_at(piece / ALL_K), p.out_channels - 1);
        const T* const row = p.weight + (channel * R + r) * Window::ELEMENTS;
        const auto read = [&](auto bits, int element) -> u32 {
          return r < R && Window::exists(element) ? *reinterpret_cast<const decltype(bits)*>(row + element) : 0;
        };
        UNROLLED for (int lane = 0; lane < 4; ++lane) {
          const int element = Window::element(k % OCTETS, lane);
          pieces[i][lane] = Window::WORDS_IN_FILTER ? read(u32(), element) : __byte_perm(read(u16(), element), read(u16(), element + 1), 0x5410);
        }
      }
      UNROLLED for (int i = 0; i < BATCH; ++i)
        if (const u32 piece = first + i * THREADS, k = piece % ALL_K; piece < PIECES)
          store_vector(SwizzledTile<u32, TILE_N, ROW_BYTES / 4>::at(shared().filters + k / 8 * K_TILE_BYTES, piece / ALL_K, k % 8 * 4), pieces[i]);
    }
    fence_async_proxy();
    __syncthreads();
  }

  static DEVICE void multiply(float (&accumulators)[TILE_N / 2], const Row (&window)[R + 1]) {
    const u64 filters = make_descriptor(shared_address(shared().filters));
    wgmma_fence();
    UNROLLED for (int step = 0; step < K_STEPS; ++step) {
      const u32 *const low = window[2 * step / OCTETS][2 * step % OCTETS], *const high = window[(2 * step + 1) / OCTETS][(2 * step + 1) % OCTETS];
      const u64 b = advance_descriptor(filters, step / K_TILE_STEPS * K_TILE_BYTES + step % K_TILE_STEPS * K_STEP_BYTES);
      wgmma_from_registers<T, false>(accumulators, {low[0], low[1], high[0], high[1]}, b);
    }
    wgmma_commit(), wgmma_wait<0>();  // with a branch between them, ptxas may copy accumulators in flight
  }

  // `loaded` has the first window's rows, and then in its last ones those of the next step.
  static DEVICE void slide(const Params& p, Cursor& cursor, Row (&loaded)[R], Results& results) {
    Row window[R + 1] = {};  // the last fills an odd K up
    const auto word = [](auto& rows, int i) -> u32& { return rows[i / 2 / OCTETS][i / 2 % OCTETS][i % 2]; };
    const auto arrived = [&](int i) { return Window::masked(word(loaded, i), i / 2 % OCTETS); };
    constexpr int KEPT_WORDS = 2 * KEPT * OCTETS, NEW_WORDS = 2 * STRIDE * OCTETS;
    UNROLLED for (int i = 0; i < KEPT_WORDS; ++i) word(window, i + NEW_WORDS) = arrived(i);
    NOT_UNROLLED for (int left = cursor.steps; left; --left) {
      UNROLLED for (int i = 0; i < 4 * K_STEPS; ++i)
        pin_register(word(window, i) = i < KEPT_WORDS ? word(window, i + NEW_WORDS) : i < KEPT_WORDS + NEW_WORDS ? arrived(i) : 0);
      float accumulators[1][TILE_N / 2];
      Results::start(accumulators, shared().bias), pin(accumulators);
      UNROLLED for (int r = KEPT; r < R; ++r) cursor.load(p, loaded[r], left > 1);
      multiply(accumulators[0], window), pin(accumulators);
      if (left > PREFETCH_STEPS + 1) cursor.prefetch(p, PREFETCH_STEPS - 1);
      results.store(accumulators, [&](int half) { return cursor.pixels[half]; });
      UNROLLED for (int& pixel : cursor.pixels) pixel += pixel < 0 ? 0 : p.out_width.value;
    }
  }

  static DEVICE void run(const Params& p) {
    int step = (blockIdx.x * WARPGROUPS + warp_index() / 4) * p.warpgroup_steps;
    const int end = step + p.warpgroup_steps;
    Cursor cursor(p, step, end);
    Row loaded[R];
    grid_dependency_sync_after(cursor.present, u64(cursor.windows[0]), u64(cursor.windows[1]));
    cursor.start(p, loaded);
    Results results(p.epilogue, blockIdx.y * TILE_N, p.out_channels);
    results.template load_bias<THREADS>(shared().bias, blockIdx.y * TILE_N, p.out_channels);
    load_filters(p);
    NOT_UNROLLED for (;; cursor = Cursor(p, step, end), cursor.start(p, loaded)) {
      slide(p, cursor, loaded, results);
      if ((step += cursor.steps) == end) break;
    }
    results.template publish<THREADS>(blockIdx.x);
  }
};
}  // namespace conv::window
