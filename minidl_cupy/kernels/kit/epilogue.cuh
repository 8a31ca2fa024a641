// The epilogue: what a convolution kernel does with its finished sums. Bias, activations, residuals, casts and
// per-channel statistics all arrive through this one interface, so a kernel knows none of them.
//
// A kernel adds `bias(channel)` to each float sum and rounds it to T. Each thread then opens a Column of COUNT adjacent
// channels and feeds it any number of pixels. A pixel is the flat index over batch and space; the channel is a multiple
// of COUNT, and both are in bounds. `fetch` is apart from `store` so that many loads can be in flight at once.
#pragma once
#include <kernels/kit/common.cuh>

// The plain epilogue, and the model for generated ones.
template <class T> struct StoreEpilogue {
  T* output;
  const T* bias_values;  // or null
  int channels;

  // If true, Column also has:
  //   struct Statistics;         plain words, with `merge(const Statistics& later)`
  //   Statistics statistics();   of the pixels stored so far, which may be none
  //   void publish(const Epilogue&, int slot, const Statistics&);
  // The kernel publishes every channel exactly once in each of its plan's slots.
  static constexpr bool GATHERS_STATISTICS = false;

  DEVICE bool has_bias() const { return bias_values != nullptr; }
  DEVICE Compute<T> bias(int channel) const { return convert<Compute<T>>(bias_values[channel]); }

  template <int COUNT> struct Column {
    struct Fetched {};
    int channel;

    DEVICE Column(const StoreEpilogue&, int channel) : channel(channel) {}
    DEVICE Fetched fetch(const StoreEpilogue&, i64) const { return {}; }
    DEVICE void store(const StoreEpilogue& epilogue, i64 pixel, const Vector<T, COUNT>& values, const Fetched&) {
      store_vector(epilogue.output + pixel * epilogue.channels + channel, values);
    }
  };
};

// Feeds COUNT pixels to a column, with all their loads in flight together. A pixel of -1 is left out.
template <int COUNT, class Epilogue, class Column, class PixelOf, class ValuesOf>
DEVICE void store_pixels(const Epilogue& epilogue, Column& column, PixelOf pixel_of, ValuesOf values_of) {
  int pixels[COUNT];
  typename Column::Fetched fetched[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pixels[i] = pixel_of(i), fetched[i] = column.fetch(epilogue, max(pixels[i], 0));
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const auto values = values_of(i);
    if (pixels[i] >= 0) column.store(epilogue, pixels[i], values, fetched[i]);
  }
}

// Merges the statistics of THREADS threads in a fixed order, and publishes them in `slot`. Thread t holds column
// t % COLUMNS, which is `valid` unless it lies past the last channel. `scratch` is shared memory that nothing else
// uses by now; named barrier `barrier` joins the threads.
template <int COLUMNS, int THREADS, class Epilogue, class Column>
DEVICE void publish_statistics(const Epilogue& epilogue, Column& column, bool valid, int slot, int thread, char* scratch, int barrier) {
  if constexpr (Epilogue::GATHERS_STATISTICS) {
    using Statistics = typename Column::Statistics;
    constexpr bool WITHIN_WARP = COLUMNS < WARP && WARP % COLUMNS == 0;
    constexpr int STRIDE = WITHIN_WARP ? WARP : COLUMNS, HOLDERS = THREADS / STRIDE;
    Statistics total = column.statistics();
    if constexpr (WITHIN_WARP) {
#pragma unroll 1
      for (int distance = COLUMNS; distance < WARP; distance *= 2) total.merge(shuffle(total, lane_index() ^ distance));
    }
    Statistics* shared = reinterpret_cast<Statistics*>(scratch);  // HOLDERS * COLUMNS of them
    if (thread % STRIDE < COLUMNS && thread / STRIDE < HOLDERS) shared[thread / STRIDE * COLUMNS + thread % STRIDE] = total;
    sync_threads(barrier, THREADS);
    if (thread < COLUMNS && valid) {
#pragma unroll 1
      for (int holder = 1; holder < HOLDERS; ++holder) total.merge(shared[holder * COLUMNS + thread]);
      column.publish(epilogue, slot, total);
    }
  }
}
