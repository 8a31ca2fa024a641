// The filter of fprop and dgrad, as the MMAs' B. N is its rows times the result's channels, so that one source row feeds all
// the result rows that it reaches. K is its columns times the source's channels.
#pragma once
#include <kernels/conv/rolling/block.cuh>

namespace conv::rolling {

// In shared memory it is 8 x 8 matrices, by bundle, plane, K and N. Their rows are output channels, so dgrad's are transposed.
template <class T, class Block, bool DGRAD> struct StagedFilter {
  using Layer = typename Block::Layer;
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

  // Starts to copy it. Adjacent threads take a sector of one output channel, and then the same of the next.
  static DEVICE void load(char* target, const T* weight, int out_channels) {
    constexpr int TAPS = Layer::PLANES * Layer::R * S, OUTS = DGRAD ? Layer::SOURCES : Layer::RESULTS, INS = DGRAD ? Layer::RESULTS : Layer::SOURCES;
    constexpr int VECTORS = TAPS * INS, SECTORS = (VECTORS + 1) / 2, COUNT = Block::BUNDLES * OUTS * SECTORS * 2 * OCTET, GROUP = Layer::GROUP;
#pragma unroll 6
    for (u32 index = threadIdx.x; index < COUNT; index += Block::THREADS) {
      const u32 row = index / 2 % OCTET, vector = index / (2 * OCTET) % SECTORS * 2 + index % 2, out = index / (2 * OCTET * SECTORS);
      const u32 tap = DGRAD ? TAPS - 1 - vector / INS : vector / INS, source = DGRAD ? out % OUTS : vector % INS, result = DGRAD ? vector % INS : out % OUTS;
      const int channel = min((blockIdx.x * Block::BUNDLES * OUTS + out) * OCTET + row, u32(out_channels - 1));
      char* const to = target + out / OUTS * BUNDLE_BYTES + tap / (Layer::R * S) * PLANE_BYTES + k_of(tap % S, source) * K_PITCH +
                       (tap / S % Layer::R * Layer::RESULTS + result) * MATRIX_BYTES + row * OCTET_BYTES;
      if constexpr (GROUP > 0) {
        const auto own = load_vector<GROUP>(weight + (channel * VECTORS + min(vector, u32(VECTORS - 1))) * GROUP);
        Vector<T, OCTET> spread;
        UNROLLED for (int i = 0; i < OCTET; ++i) spread[i] = T{u16(i / GROUP == row / GROUP ? own[i % GROUP].bits : 0)};
        if (vector < VECTORS) store_vector(reinterpret_cast<T*>(to), spread);
      } else if (vector < VECTORS) {
        cp_async<OCTET_BYTES>(shared_address(to), weight + (channel * VECTORS + vector) * OCTET);
      }
    }
  }
};

// For `mma.sync`: each warp takes its part to registers, and shared memory is then free.
template <class T, class Block, bool DGRAD> struct HeldFilter {
  using Staged = StagedFilter<T, Block, DGRAD>;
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
      if (2 * step + 1 < K_OCTETS) ldmatrix<DGRAD>(b[plane][step][n], address);
      else ldmatrix<DGRAD>(reinterpret_cast<u32(&)[1]>(b[plane][step][n]), address);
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

// For `wgmma`, which reads it where it is. The block has one bundle, and each warp all of its results. An odd N takes in
// the next matrix, for sums that are dropped, and an odd K the zeros that follow the filter.
template <class T, class Block, bool DGRAD> struct SharedFilter {
  using Staged = StagedFilter<T, Block, DGRAD>;
  static constexpr bool STAYS_SHARED = true;
  static constexpr int N_OCTETS = (Staged::N_OCTETS + 1) / 2 * 2, K_OCTETS = Staged::K_OCTETS, K_STEPS = (K_OCTETS + 1) / 2;
  static constexpr int ZEROS = K_OCTETS % 2 ? N_OCTETS : Staged::N_OCTETS % 2, ZERO_BYTES = ZEROS * Staged::MATRIX_BYTES;
  static constexpr int BYTES = Staged::BYTES + ZERO_BYTES;
  using Sums = float[Block::FRAGMENTS][4 * N_OCTETS];
  u32 start;

  static DEVICE void prepare(char* staged) {
    for (int at = threadIdx.x * OCTET_BYTES; at < ZERO_BYTES; at += Block::THREADS * OCTET_BYTES)
      store_vector(reinterpret_cast<u32*>(staged + Staged::BYTES + at), Vector<u32, 4>{});
  }
  DEVICE SharedFilter(const char* staged) : start(shared_address(staged) >> 4 & 0x3FFF) {}

  // With no swizzle, a descriptor gives the distances between matrices along K and along N.
  DEVICE u64 descriptor(int plane, int step) const {
    const int first = plane * Staged::PLANE_BYTES + 2 * step * Staged::K_PITCH, to_second = 2 * step + 1 < K_OCTETS ? Staged::K_PITCH : Staged::BYTES - first;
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
      UNROLLED for (int j = 0; j < Block::FRAGMENTS; ++j) wgmma_from_registers<T, DGRAD>(sums[j], a[step][j], descriptor(plane, step));
    wgmma_commit();
  }
  DEVICE void wait(Sums& sums) const { wgmma_wait<0>(), pin(sums); }
  // The compiler would put a plain copy off until the accumulators are in flight.
  static DEVICE float moved(float sum) { return sum + 0.0f; }
};
}  // namespace conv::rolling
