// The input gradient of a 2-D layer whose windows tile the image is one matrix product: its rows are the windows, and its
// columns their (tap, channel). This epilogue hands each element to the layer's own, at its pixel and channel.
#pragma once
#include <kernels/kit/epilogue.cuh>

namespace conv {

template <class T, class Epilogue> struct PatchesEpilogue {
  Epilogue inner;
  FastDivmod channels, filter_width, windows_across;
  int width, lower_pixels;  // of the image; and of a row of windows, below its top row

  static constexpr bool GATHERS_STATISTICS = false;  // a channel is in many columns

  DEVICE bool has_bias() const { return inner.has_bias(); }
  DEVICE Compute<T> bias(int column) const { return inner.bias(channels.divmod(column)); }

  template <int COUNT> struct Fragment {
    using Inner = typename Epilogue::template Fragment<COUNT>;
    using Fetched = typename Inner::Fetched;
    Inner inner;
    int tap_offset;

    DEVICE Fragment(const PatchesEpilogue& epilogue, int column) : inner(epilogue.inner, epilogue.channels.divmod(column)) {
      const int across = epilogue.filter_width.divmod(column);
      tap_offset = column * epilogue.width + across;
    }
    DEVICE int pixel(const PatchesEpilogue& epilogue, u32 window) const {
      return window * epilogue.filter_width.value + u32(epilogue.windows_across.divide(window)) * epilogue.lower_pixels + tap_offset;
    }
    DEVICE Fetched fetch(const PatchesEpilogue& epilogue, i64 window) const { return inner.fetch(epilogue.inner, pixel(epilogue, window)); }
    DEVICE void prefetch(const PatchesEpilogue& epilogue, i64 window) const { inner.prefetch(epilogue.inner, pixel(epilogue, window)); }
    template <class Exists = Always>
    DEVICE void store(const PatchesEpilogue& epilogue, i64 window, const Vector<T, COUNT>& values, const Fetched& fetched, Exists exists = {}) {
      inner.store(epilogue.inner, pixel(epilogue, window), values, fetched, exists);
    }
  };
};
}  // namespace conv
