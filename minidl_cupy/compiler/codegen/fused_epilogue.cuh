// A generated Body as a product's epilogue (see epilogue.cuh). Columns, or channels, are its fixed axis, and rows are swept.
#pragma once
#include <kernels/kit/epilogue.cuh>
#include <compiler/codegen/reducers.cuh>

template <class T, class Body, bool HAS_BIAS, bool REDUCES> struct FusedEpilogue {
  Body body;
  const T* bias_values;
  Partials partials;

  static constexpr bool GATHERS_STATISTICS = REDUCES;

  DEVICE bool has_bias() const { return HAS_BIAS; }
  DEVICE Compute<T> bias(int channel) const { return convert<Compute<T>>(bias_values[channel]); }

  template <int COUNT> struct Fragment {
    using Inner = typename Body::template Fragment<COUNT>;
    using Fetched = typename Inner::Fetched;
    using Statistics = decltype(typename Inner::Reducers().summary());
    Inner inner;
    int channel;

    DEVICE Fragment(const FusedEpilogue& epilogue, int channel) : inner(epilogue.body, channel), channel(channel) {}
    DEVICE Fetched fetch(const FusedEpilogue& epilogue, i64 pixel) const { return inner.fetch(epilogue.body, pixel); }
    DEVICE void prefetch(const FusedEpilogue& epilogue, i64 pixel) const { inner.prefetch(epilogue.body, pixel); }
    template <class Exists = Always>
    DEVICE void store(const FusedEpilogue& epilogue, i64 pixel, const Vector<T, COUNT>& values, const Fetched& fetched, Exists exists = {}) {
      inner.store(epilogue.body, pixel, values, fetched, exists);
    }
    DEVICE bool needs_samples() const { return inner.reducers.needs_samples(); }
    DEVICE Statistics statistics() const { return inner.reducers.summary(); }
    DEVICE void publish(const FusedEpilogue& epilogue, int slot, const Statistics& merged) {
      EACH_LANE epilogue.partials.put(slot, channel + i, merged.lane(i));
    }
  };
};
