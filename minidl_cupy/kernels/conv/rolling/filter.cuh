// The filter of fprop and dgrad, as the MMAs' B. N is its rows times the result's channels, so that one source row feeds all
// the result rows that it reaches. K is its columns times the source's channels.
#pragma once
#include <kernels/conv/rolling/block.cuh>
#include <kernels/kit/tiles.cuh>

namespace conv::rolling {

// The block's output channels in shared memory, as they lie in global memory. All SMs want the same lines at once, so any copy
// but a plain one would queue up in L2. Their pitch is an odd number of vectors, for the banks.
template <class T, class Block> struct RawFilter {
  using Layer = typename Block::Layer;
  static constexpr bool DGRAD = Layer::Window::DGRAD;
  static constexpr int S = Layer::S, TAPS = Layer::Window::TAPS, PAIRED = Layer::SOURCES / 2 * 2, K_OCTETS = S * Layer::SOURCES, K_STEPS = (K_OCTETS + 1) / 2;
  static constexpr int OUTS = DGRAD ? Layer::SOURCES : Layer::RESULTS, INS = DGRAD ? Layer::RESULTS : Layer::SOURCES;
  static constexpr int CHANNELS = Block::BUNDLES * OUTS * OCTET, VECTORS = TAPS * INS, PITCH = (VECTORS / 2 * 2 + 1) * OCTET_BYTES, BYTES = CHANNELS * PITCH;

  // Starts the copy. In an octet of groups, a channel has zeros for the other groups.
  static DEVICE void load(char* target, const T* weight, int out_channels) {
    constexpr int GROUP = Layer::GROUP, WIDTH = GROUP ? GROUP : OCTET, COUNT = CHANNELS * VECTORS, TURNS = ceil_div(COUNT, Block::THREADS);
    const u32 first = blockIdx.x * COUNT, last = out_channels * VECTORS - 1;
    const auto from = [&](u32 index) { return weight + min(first + index, last) * WIDTH; };
    const auto to = [&](u32 index) { return shared_address(target) + index * OCTET_BYTES + index / VECTORS * (PITCH - VECTORS * OCTET_BYTES); };
    if constexpr (GROUP == 0) {
      NOT_UNROLLED for (u32 index = threadIdx.x; index < COUNT; index += Block::THREADS) cp_async<OCTET_BYTES>(to(index), from(index));
    } else {
      Vector<T, GROUP> own[TURNS];
      UNROLLED for (int turn = 0; turn < TURNS; ++turn) own[turn] = load_vector<GROUP>(from(threadIdx.x + turn * Block::THREADS));
      UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const u32 index = threadIdx.x + turn * Block::THREADS, row = index / VECTORS % OCTET;
        Vector<T, OCTET> spread;
        UNROLLED for (int i = 0; i < OCTET; ++i) spread[i] = T{u16(i / GROUP == row / GROUP ? own[turn][i % GROUP].bits : 0)};
        if (index < COUNT) store_vector(shared_pointer<T>(to(index)), spread);
      }
    }
  }

  // K goes by octets. Two that one `ldmatrix` brings make a K step, so those of all columns come before the odd ones.
  static DEVICE int column_of(int k) { return k < S * PAIRED ? k / max(PAIRED, 1) : k - S * PAIRED; }
  static DEVICE int source_of(int k) { return k < S * PAIRED ? k % max(PAIRED, 1) : PAIRED; }
  template <class Fragments> static DEVICE void gather_a(u32 (&a)[4], const Fragments& source, int fragment, int step) {
    UNROLLED for (int word = 0; word < 4; ++word) {
      const int k = 2 * step + word / 2;
      a[word] = k < K_OCTETS ? source[fragment + column_of(k)][2 * source_of(k) + word % 2] : 0;
    }
  }

  // B is made of 8 x 8 matrices whose rows are output channels, so dgrad's are transposed. A row's offset is the sum of these.
  static DEVICE int row_offset(int bundle, int result, int row) {
    return (bundle * OUTS * OCTET + row) * PITCH + result * (DGRAD ? OCTET_BYTES : OCTET * PITCH);
  }
  static DEVICE int tap_offset(int filter_row, int k) {
    const int tap = filter_row * S + column_of(k);
    return (DGRAD ? TAPS - 1 - tap : tap) * INS * OCTET_BYTES + source_of(k) * (DGRAD ? OCTET * PITCH : OCTET_BYTES);
  }
};

// For `mma.sync`: each warp takes its part to registers, and shared memory is then free.
template <class T, class Block> struct HeldFilter {
  using Raw = RawFilter<T, Block>;
  using Layer = typename Block::Layer;
  static constexpr bool STAYS_SHARED = false;
  static constexpr int OWN = Block::OWN, N_OCTETS = Layer::R * OWN, BYTES = Raw::BYTES;
  using Sums = float[Block::FRAGMENTS][4 * N_OCTETS];
  u32 b[Layer::PLANES][Raw::K_STEPS][N_OCTETS][2];

  DEVICE HeldFilter(const char* raw) {
    const u32 first = shared_address(raw) + Raw::row_offset(Block::bundle(), Block::first_result() % Layer::RESULTS, lane_index() % 8);
    UNROLLED for (int i = 0; i < Layer::PLANES * Raw::K_STEPS * N_OCTETS; ++i) {
      const int plane = i / N_OCTETS / Raw::K_STEPS, step = i / N_OCTETS % Raw::K_STEPS, n = i % N_OCTETS, row = plane * Layer::R + n / OWN;
      const int second = Raw::tap_offset(row, min(2 * step + 1, Raw::K_OCTETS - 1)) - Raw::tap_offset(row, 2 * step);
      ldmatrix<Raw::DGRAD>(b[plane][step][n], first + lane_index() / 8 % 2 * second + Raw::tap_offset(row, 2 * step) + Raw::row_offset(0, n % OWN, 0));
    }
  }

  template <class Fragments> DEVICE void multiply(Sums& sums, const Fragments& source, int plane) const {
    UNROLLED for (int step = 0; step < Raw::K_STEPS; ++step)
      UNROLLED for (int j = 0; j < Block::FRAGMENTS; ++j) {
        u32 a[4];
        Raw::gather_a(a, source, j, step);
        UNROLLED for (int n = N_OCTETS - 1; n >= 0; --n) {
          auto& sum = reinterpret_cast<float(&)[4]>(sums[j][4 * n]);
          if (2 * step + 1 < Raw::K_OCTETS) mma<T>(sum, a, b[plane][step][n][0], b[plane][step][n][1]);
          else mma_half_k<T>(sum, a[0], a[1], b[plane][step][n][0]);
        }
      }
  }
  DEVICE void wait(Sums&) const {}
  static DEVICE float moved(float sum) { return sum; }
};

// For `wgmma`, where a warpgroup has one bundle with all of its results. The matrices are put in the order of plane, K, bundle
// and N, in the raw filter's place. An odd N takes in the next matrix, for sums that are dropped, and an odd K zeros from the end.
template <class T, class Block> struct SharedFilter {
  using Raw = RawFilter<T, Block>;
  using Layer = typename Block::Layer;
  static constexpr bool STAYS_SHARED = true;
  static constexpr int MATRIX_BYTES = OCTET * OCTET_BYTES, REAL_N = Layer::R * Layer::RESULTS, N_OCTETS = (REAL_N + 1) / 2 * 2;
  static constexpr int K_ROWS = Block::BUNDLES * REAL_N * OCTET, K_PITCH = K_ROWS * OCTET_BYTES, ALL_K = Layer::PLANES * Raw::K_OCTETS;
  static constexpr int ZEROS = Raw::K_OCTETS % 2 * K_PITCH + MATRIX_BYTES, END = ALL_K * K_PITCH + ZEROS, BYTES = END > Raw::BYTES ? END : Raw::BYTES;
  using Sums = float[Block::FRAGMENTS][4 * N_OCTETS];
  u32 start;

  DEVICE SharedFilter(char* filter) {
    constexpr int ROWS = Layer::PLANES * K_ROWS, TURNS = ceil_div(ROWS, Block::THREADS), FILTER_ROW = Raw::DGRAD ? -Layer::S : Layer::S;
    Vector<u32, 4> held[TURNS][Raw::K_OCTETS];  // a thread moves one row of the matrices of all of a plane's K
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
      const u32 own = min(threadIdx.x + turn * Block::THREADS, u32(ROWS - 1)), n = own / OCTET % REAL_N;
      const int filter_row = own / K_ROWS * Layer::R + n / Layer::RESULTS;
      const char* const first = filter + Raw::row_offset(own % K_ROWS / OCTET / REAL_N, n % Layer::RESULTS, own % OCTET) + filter_row * FILTER_ROW * Raw::INS * OCTET_BYTES;
      UNROLLED for (int k = 0; k < Raw::K_OCTETS; ++k) held[turn][k] = load_vector<4>(reinterpret_cast<const u32*>(first + Raw::tap_offset(0, k)));
    }
    __syncthreads();
    const auto put = [&](int at, const Vector<u32, 4>& row) { store_vector(reinterpret_cast<u32*>(filter + at), row); };
    UNROLLED for (int turn = 0; turn < TURNS; ++turn)
      if (const u32 own = threadIdx.x + turn * Block::THREADS; own < ROWS)
        UNROLLED for (int k = 0; k < Raw::K_OCTETS; ++k) put((own / K_ROWS * Raw::K_OCTETS + k) * K_PITCH + own % K_ROWS * OCTET_BYTES, held[turn][k]);
    NOT_UNROLLED for (int at = threadIdx.x * OCTET_BYTES; at < ZEROS; at += Block::THREADS * OCTET_BYTES) put(END - ZEROS + at, {});
    fence_async_proxy();  // the first row's barrier follows
    start = shared_address(filter) + (Block::BUNDLES > 1 ? warp_index() / Block::STRETCHES * REAL_N * MATRIX_BYTES : 0);
  }

  DEVICE u64 descriptor(int plane, int step) const {
    const int k = plane * Raw::K_OCTETS + 2 * step, to_second = 2 * step + 1 < Raw::K_OCTETS ? 1 : ALL_K - k;
    return advance_descriptor(make_plain_descriptor(start, to_second * K_PITCH), k * K_PITCH);
  }
  template <class Fragments> DEVICE void multiply(Sums& sums, const Fragments& source, int plane) const {
    u32 a[Raw::K_STEPS][Block::FRAGMENTS][4];
    UNROLLED for (int step = 0; step < Raw::K_STEPS; ++step)
      UNROLLED for (int j = 0; j < Block::FRAGMENTS; ++j) {
        Raw::gather_a(a[step][j], source, j, step);
        UNROLLED for (u32& word : a[step][j]) pin_register(word);
      }
    pin(sums);
    wgmma_fence();
    UNROLLED for (int step = 0; step < Raw::K_STEPS; ++step)
      UNROLLED for (int j = 0; j < Block::FRAGMENTS; ++j) wgmma_from_registers<T, Raw::DGRAD>(sums[j], a[step][j], descriptor(plane, step));
    wgmma_commit();
  }
  DEVICE void wait(Sums& sums) const { wgmma_wait<0>(), pin(sums); }
  // The compiler would put a plain copy off until the accumulators are in flight.
  static DEVICE float moved(float sum) { return sum + 0.0f; }
};
}  // namespace conv::rolling
