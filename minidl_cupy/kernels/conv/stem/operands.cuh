// Loads that the passes share.
#pragma once
#include <kernels/kit/pipelines.cuh>
#include <kernels/kit/tiles.cuh>

namespace conv::stem {

// Rows that are an odd number of 16 bytes apart let ldmatrix meet no bank twice.
template <int K_STEPS> constexpr int PADDED_ROW_BYTES = K_STEPS * K_STEP_BYTES + 16;

// An element's bits, or zero without a read if it does not exist.
template <class T> DEVICE u32 element_bits(const T* element, bool exists = true) {
  return exists ? *reinterpret_cast<const Choose<sizeof(T) == 2, u16, u32>*>(element) : 0;
}
DEVICE u32 word_at(const char* address) { return *reinterpret_cast<const u32*>(address); }

// Adjacent pixels of the output's gradient. Past `pixels` and `bytes` they read as zero.
struct PixelRange {
  const void* first;
  int pixels, pixel_bytes, bytes;
};

// Starts to copy BYTES of each of `count` pixels to rows of shared memory, ALIGNMENT bytes at a time. Rows with no
// padding between them are swizzled.
template <int ALIGNMENT, int BYTES, int PITCH, int THREADS>
DEVICE void copy_pixels(char* target, const PixelRange& from, int count) {
  constexpr int COPIES = BYTES / ALIGNMENT, LANES = COPIES < THREADS ? COPIES : THREADS, AT_ONCE = THREADS / LANES;
  const int own_pixel = threadIdx.x % THREADS / LANES;
  if (own_pixel >= AT_ONCE) return;
  const auto copy = [&](int pixel) {
    UNROLLED for (int done = 0; done < BYTES; done += LANES * ALIGNMENT) {
      const int byte = done + threadIdx.x % LANES * ALIGNMENT;
      if (COPIES % LANES && byte >= BYTES) break;
      const char* source = static_cast<const char*>(from.first) + u32(pixel * from.pixel_bytes + byte);
      const bool exists = pixel < (byte < from.bytes ? from.pixels : 0);
      const int place = PITCH == BYTES ? SwizzledTile<char, AT_ONCE, PITCH>::offset(own_pixel, byte) - own_pixel * PITCH : byte;
      if constexpr (ALIGNMENT > 2) cp_async<ALIGNMENT>(shared_address(target) + pixel * PITCH + place, source, exists);
      else *reinterpret_cast<u16*>(target + pixel * PITCH + byte) = element_bits(reinterpret_cast<const u16*>(source), exists);
    }
  };
#pragma unroll 4
  for (int round = 0; round < count / AT_ONCE; ++round) copy(round * AT_ONCE + own_pixel);
  if (own_pixel < count % AT_ONCE) copy(count / AT_ONCE * AT_ONCE + own_pixel);
}
}  // namespace conv::stem
