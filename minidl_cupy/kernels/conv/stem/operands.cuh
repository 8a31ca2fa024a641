// Loads that the passes share.
#pragma once
#include <kernels/kit/common.cuh>

namespace conv::stem {

// A word as the tensor cores should get it.
template <class T> DEVICE u32 as_operand(u32 word) { return same_type<T, float> ? round_to_tf32(word) : word; }

// An element's bits, or zero without a read if it does not exist.
template <class T> DEVICE u32 element_bits(const T* element, bool exists = true) {
  return exists ? *reinterpret_cast<const Choose<sizeof(T) == 2, u16, u32>*>(element) : 0;
}

// Adjacent pixels of the output's gradient. Past `pixels` and `bytes` they read as zero.
struct PixelRun {
  const void* first;
  int pixels, pixel_bytes, bytes;
};

// Starts to copy BYTES of each of `count` pixels, which are aligned to UNIT, to rows of shared memory.
template <int UNIT, int BYTES, int PITCH, int THREADS> DEVICE void copy_pixels(char* target, const PixelRun& run, int count) {
  constexpr int UNITS = BYTES / UNIT, LANES = UNITS < THREADS ? UNITS : THREADS, AT_ONCE = THREADS / LANES;
  const int own_pixel = threadIdx.x % THREADS / LANES;
  if (own_pixel >= AT_ONCE) return;
  const auto copy = [&](int pixel) {
    UNROLLED for (int done = 0; done < BYTES; done += LANES * UNIT) {
      const int byte = done + threadIdx.x % LANES * UNIT;
      if (UNITS % LANES && byte >= BYTES) break;
      const char* source = static_cast<const char*>(run.first) + u32(pixel * run.pixel_bytes + byte);
      const bool exists = pixel < (byte < run.bytes ? run.pixels : 0);
      if constexpr (UNIT > 2) cp_async<UNIT>(shared_address(target) + pixel * PITCH + byte, source, exists);
      else *reinterpret_cast<u16*>(target + pixel * PITCH + byte) = element_bits(reinterpret_cast<const u16*>(source), exists);
    }
  };
#pragma unroll 4
  for (int round = 0; round < count / AT_ONCE; ++round) copy(round * AT_ONCE + own_pixel);
  if (own_pixel < count % AT_ONCE) copy(count / AT_ONCE * AT_ONCE + own_pixel);
}
}  // namespace conv::stem
