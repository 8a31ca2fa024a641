// The filter of fprop and dgrad, as the MMAs' B. N is its rows times the result's channels, so that one source row feeds all
// the result rows that it reaches. K is its columns times the source's channels.
#pragma once
#include <kernels/conv/rolling/block.cuh>

namespace conv::rolling {

// In shared memory it is 8 x 8 matrices, by bundle, plane, K and N. Their rows are output channels, so dgrad's are transposed.
template <class T, class Block> struct StagedFilter {
  using Layer = typename Block::Layer;
  static constexpr bool DGRAD = Layer::Window::DGRAD;
  static constexpr int S = Layer::S, PAIRED = Layer::SOURCES / 2 * 2, MATRIX_BYTES = OCTET * OCTET_BYTES;
  static constexpr int K_OCTETS = S * Layer::SOURCES, N_OCTETS = Layer::R * Layer::RESULTS;
  static constexpr int K_PITCH = N_OCTETS * MATRIX_BYTES, PLANE_BYTES = K_OCTETS * K_PITCH, BUNDLE_BYTES = Layer::PLANES * PLANE_BYTES;
  static constexpr int BYTES = Block::BUNDLES * BUNDLE_BYTES;

  // Two octets that one `ldmatrix` brings make a K step, so the odd ones come last.
  static DEVICE int k_of(int column, int octet) { return octet < PAIRED ? column * PAIRED + octet : S * PAIRED + column; }
  // Word `half` of octet `k` of fragment `j`'s A.
  template <class Fragments> static DEVICE u32 a_word(const Fragments& source, int j, int k, int half) {
    if (k >= K_OCTETS) return 0;
    if constexpr (PAIRED > 0)
      if (k < S * PAIRED) return source[j + k / PAIRED][k % PAIRED * 2 + half];
    return source[j + k - S * PAIRED][2 * PAIRED + half];
  }

  // Starts to copy it. A thread takes one octet of one output channel, for every tap. Adjacent threads share a sector if they can.
  static DEVICE void load(char* target, const T* weight, int out_channels) {
    constexpr u32 OUTS = DGRAD ? Layer::SOURCES : Layer::RESULTS, INS = DGRAD ? Layer::RESULTS : Layer::SOURCES, PAIR = 2 - INS % 2;
    constexpr int TAPS = Layer::Window::TAPS, GROUP = Layer::GROUP;
    NOT_UNROLLED for (u32 index = threadIdx.x; index < Block::BUNDLES * OUTS * INS * OCTET; index += Block::THREADS) {
      const u32 row = index / PAIR % OCTET, in = index / (PAIR * OCTET) % (INS / PAIR) * PAIR + index % PAIR, out = index / (OCTET * INS);
      const u32 source = DGRAD ? out % OUTS : in, result = DGRAD ? in : out % OUTS;
      const int channel = min((blockIdx.x * Block::BUNDLES * OUTS + out) * OCTET + row, u32(out_channels - 1));
      const u32 first = shared_address(target) + out / OUTS * BUNDLE_BYTES + result * MATRIX_BYTES + row * OCTET_BYTES;
      const T* const from = weight + (channel * TAPS * INS + in) * (GROUP ? GROUP : OCTET);
      const auto address_of = [&](int stored_tap) {
        const int tap = DGRAD ? TAPS - 1 - stored_tap : stored_tap;
        return first + k_of(tap % S, source) * K_PITCH + tap / (Layer::R * S) * PLANE_BYTES + tap / S % Layer::R * Layer::RESULTS * MATRIX_BYTES;
      };
      if constexpr (GROUP > 0) {
        Vector<T, GROUP> own[TAPS];
        UNROLLED for (int tap = 0; tap < TAPS; ++tap) own[tap] = load_vector<GROUP>(from + tap * GROUP);
        UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
          Vector<u32, 4> words;
          UNROLLED for (int i = 0; i < 4; ++i) {
            const u32 word = GROUP == 1 ? u32(own[tap][0].bits) << row % 2 * 16 : own[tap][2 * i % GROUP].bits | u32(own[tap][(2 * i + 1) % GROUP].bits) << 16;
            words[i] = 2 * i / max(GROUP, 2) == row / max(GROUP, 2) ? word : 0;
          }
          *shared_pointer<Vector<u32, 4>>(address_of(tap)) = words;
        }
      } else {
        UNROLLED for (int tap = 0; tap < TAPS; ++tap) cp_async<OCTET_BYTES>(address_of(tap), from + tap * INS * OCTET);
      }
    }
  }
};

// For `mma.sync`: each warp takes its part to registers, and shared memory is then free.
template <class T, class Block> struct HeldFilter {
  using Staged = StagedFilter<T, Block>;
  using Layer = typename Block::Layer;
  static constexpr bool STAYS_SHARED = false;
  static constexpr int N_OCTETS = Layer::R * Block::OWN, K_OCTETS = Staged::K_OCTETS, K_STEPS = (K_OCTETS + 1) / 2, BYTES = Staged::BYTES;
  using Sums = float[Block::FRAGMENTS][4 * N_OCTETS];
  u32 b[Layer::PLANES][K_STEPS][N_OCTETS][2];

  static DEVICE void prepare(char*) {}
  DEVICE HeldFilter(const char* staged) {
    const int lane = lane_index(), own = Block::bundle() * Staged::BUNDLE_BYTES + Block::first_result() % Layer::RESULTS * Staged::MATRIX_BYTES;
    const u32 first = shared_address(staged) + own + lane / 8 % 2 * Staged::K_PITCH + lane % 8 * OCTET_BYTES;
    UNROLLED for (int i = 0; i < Layer::PLANES * K_STEPS * N_OCTETS; ++i) {
      const int plane = i / N_OCTETS / K_STEPS, step = i / N_OCTETS % K_STEPS, n = i % N_OCTETS;
      const u32 address = first + plane * Staged::PLANE_BYTES + 2 * step * Staged::K_PITCH + (n / Block::OWN * Layer::RESULTS + n % Block::OWN) * Staged::MATRIX_BYTES;
      if (2 * step + 1 < K_OCTETS) ldmatrix<Staged::DGRAD>(b[plane][step][n], address);
      else ldmatrix<Staged::DGRAD>(reinterpret_cast<u32(&)[1]>(b[plane][step][n]), address);
    }
  }

  template <class Fragments> DEVICE void multiply(Sums& sums, const Fragments& source, int plane) const {
    UNROLLED for (int step = 0; step < K_STEPS; ++step)
      UNROLLED for (int j = 0; j < Block::FRAGMENTS; ++j) {
        u32 a[4];
        UNROLLED for (int word = 0; word < 4; ++word) a[word] = Staged::a_word(source, j, 2 * step + word / 2, word % 2);
        UNROLLED for (int n = N_OCTETS - 1; n >= 0; --n) {
          auto& sum = reinterpret_cast<float(&)[4]>(sums[j][4 * n]);
          if (2 * step + 1 < K_OCTETS) mma<T>(sum, a, b[plane][step][n][0], b[plane][step][n][1]);
          else mma_half_k<T>(sum, a[0], a[1], b[plane][step][n][0]);
        }
      }
  }
  DEVICE void wait(Sums&) const {}
  static DEVICE float moved(float sum) { return sum; }
};

// For `wgmma`, which reads it where it is. A warpgroup has one bundle, with all of its results. An odd N takes in
// the next matrix, for sums that are dropped, and an odd K the zeros that follow the filter.
template <class T, class Block> struct SharedFilter {
  using Staged = StagedFilter<T, Block>;
  static constexpr bool STAYS_SHARED = true;
  static constexpr int N_OCTETS = (Staged::N_OCTETS + 1) / 2 * 2, K_OCTETS = Staged::K_OCTETS, K_STEPS = (K_OCTETS + 1) / 2;
  static constexpr int ZEROS = K_OCTETS % 2 ? N_OCTETS : Staged::N_OCTETS % 2, ZERO_BYTES = ZEROS * Staged::MATRIX_BYTES;
  static constexpr int BYTES = Staged::BYTES + ZERO_BYTES;
  using Sums = float[Block::FRAGMENTS][4 * N_OCTETS];
  int bundle_start;
  u32 start;

  static DEVICE void prepare(char* staged) {
    for (int at = threadIdx.x * OCTET_BYTES; at < ZERO_BYTES; at += Block::THREADS * OCTET_BYTES)
      store_vector(reinterpret_cast<u32*>(staged + Staged::BYTES + at), Vector<u32, 4>{});
  }
  DEVICE SharedFilter(const char* staged) 
      : bundle_start(Block::BUNDLES > 1 ? warp_index() / Block::STRETCHES * Staged::BUNDLE_BYTES : 0), start(shared_address(staged) >> 4 & 0x3FFF) {}

  // With no swizzle, a descriptor gives the distances between matrices along K and along N.
  DEVICE u64 descriptor(int plane, int step) const {
    const int first = bundle_start + plane * Staged::PLANE_BYTES + 2 * step * Staged::K_PITCH, to_second = 2 * step + 1 < K_OCTETS ? Staged::K_PITCH : Staged::BYTES - first;
    return u64(Staged::MATRIX_BYTES >> 4) << 32 | start + (first >> 4) + (to_second >> 4 << 16);
  }
  template <class Fragments> DEVICE void multiply(Sums& sums, const Fragments& source, int plane) const {
    u32 a[K_STEPS][Block::FRAGMENTS][4];
    UNROLLED for (int i = 0; i < K_STEPS * Block::FRAGMENTS * 4; ++i) {
      const int step = i / 4 / Block::FRAGMENTS, j = i / 4 % Block::FRAGMENTS;
      pin_register(a[step][j][i % 4] = Staged::a_word(source, j, 2 * step + i % 4 / 2, i % 2));
    }
    pin(sums);
    wgmma_fence();
    UNROLLED for (int step = 0; step < K_STEPS; ++step)
      UNROLLED for (int j = 0; j < Block::FRAGMENTS; ++j) wgmma_from_registers<T, Staged::DGRAD>(sums[j], a[step][j], descriptor(plane, step));
    wgmma_commit();
  }
  DEVICE void wait(Sums& sums) const { wgmma_wait<0>(), pin(sums); }
  // The compiler would put a plain copy off until the accumulators are in flight.
  static DEVICE float moved(float sum) { return sum + 0.0f; }
};
}  // namespace conv::rolling
