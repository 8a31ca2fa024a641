// The weight gradient (wgrad) of layers with few channels in a group.
//
//   GEMM view   M = (tap, input channel) in octets of 8 channels, two to a fragment. N = a bundle's output channels, and
//               K = points. Both operands are transposed.
//   Tile        A block has warps_m x warps_n x warps_k warps. A warp holds WARP_M x WARP_N for each of REUSE taps that lie
//               one above the other, and so share their fragments of A. The warps along K take the stacks in turn.
//   Pipeline    Boxes of the input and of the output's gradient pass through pipeline.cuh. At the end the warps along K
//               add their accumulators in shared memory, and the block writes one split of the split-K workspace.
//   Bound by    memory up to about 32 channels, and then by the rate of mma.sync.
#pragma once
#include <kernels/conv/narrow/pipeline.cuh>

namespace conv::narrow {

constexpr int OCTET = 8;

// A warp's accumulators of one MMA, on their way out through the stages' memory.
struct StagedFragment { Vector<float, 4> lanes[WARP]; };

template <class T, class Loader, int MAX_THREADS, int ROWS, int WARP_M, int WARP_N, int REUSE> struct Wgrad {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1, OCTET_BYTES = OCTET * sizeof(T);
  static constexpr int M_FRAGMENTS = WARP_M / MMA_M, N_FRAGMENTS = WARP_N / MMA_N, FRAGMENTS = REUSE * M_FRAGMENTS * N_FRAGMENTS;
  // ldmatrix cannot transpose float32, so there a lane loads its own words: of two pixels, and of both octets.
  static constexpr bool BY_WORDS = sizeof(T) == 4;
  static constexpr int POINTERS = BY_WORDS ? 2 : 1;
  using Accumulators = float[REUSE][M_FRAGMENTS][N_FRAGMENTS][4];
  using OctetOffsets = int[POINTERS];  // of an M fragment, in bytes from a point's pointer

  struct Params {
    Pipeline<Loader, 2> pipeline;  // the input, and the output's gradient
    float* workspace;
    int groups, group_out_channels, tap_count;
    FastDivmod group_in_channels;
    FastDivmod warps_n, bundle_warp_tiles, warps_m, tap_octets;
    int warps_k, octets;
    int reuse_taps;  // in the weight, from a tap to the one below it
    Tap taps[MAX_TAPS];
  };

  // Where a lane reads the top row of a stack.
  struct Pointers { u32 input[POINTERS], gradient[POINTERS], gradient_pitch[POINTERS]; };

  static DEVICE u32 load_word(u32 address) {
    return *reinterpret_cast<const u32*>(shared_memory() + (address - shared_address(shared_memory())));
  }

  static DEVICE void load_a(u32 (&to)[4], const Pointers& at, const OctetOffsets& octets, int offset) {
    if constexpr (BY_WORDS) {
      UNROLLED for (int i = 0; i < 4; ++i) to[i] = load_word(at.input[i / 2] + octets[i % 2] + offset);
    } else {
      ldmatrix<true>(to, at.input[0] + octets[0] + offset);
    }
    round_fragments<T, Loader>(to);
  }

  static DEVICE void load_b(u32 (&to)[2 * N_FRAGMENTS], const Pointers& at, int row) {
    if constexpr (BY_WORDS) {
      UNROLLED for (int i = 0; i < 2 * N_FRAGMENTS; ++i)
        to[i] = load_word(at.gradient[i % 2] + row * at.gradient_pitch[i % 2] + i / 2 * OCTET_BYTES);
    } else {
      load_b_fragments<true>(to, at.gradient[0] + row * at.gradient_pitch[0], OCTET_BYTES);
    }
    round_fragments<T, Loader>(to);
  }

  // One K step in each row of a stack.
  static DEVICE void multiply(const Params& p, Accumulators& accumulators, const Pointers& at, const OctetOffsets* octets) {
    u32 b[ROWS][2 * N_FRAGMENTS];
    UNROLLED for (int input_row = 0; input_row < ROWS + REUSE - 1; ++input_row) {
      if (input_row < ROWS) load_b(b[input_row], at, input_row);
      UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m) {
        u32 a[4];
        load_a(a, at, octets[m], input_row * p.pipeline.operands[0].pitch.y);
        UNROLLED for (int tap = REUSE - 1; tap >= 0; --tap) {
          const int row = input_row - tap;
          if (row < 0 || row >= ROWS) continue;
          UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n) mma<T>(accumulators[tap][m][n], a, b[row][2 * n], b[row][2 * n + 1]);
        }
      }
    }
  }

  // The warps along K add their accumulators, a row of fragments each in turn. Of a bundle only the diagonal is written.
  static DEVICE void write_split(const Params& p, const Accumulators& accumulators, int warp_k, int warp_n, int first_octet) {
    const int lane = lane_index(), k_stride = p.warps_n.value * p.warps_m.value * FRAGMENTS * WARP;
    Vector<float, 4>* own = reinterpret_cast<StagedFragment*>(first_stage())->lanes + warp_index() * FRAGMENTS * WARP + lane;
    __syncthreads();
    UNROLLED for (int i = 0; i < FRAGMENTS; ++i) {
      const int row = i / N_FRAGMENTS;
      own[i * WARP] = bit_cast<Vector<float, 4>>(accumulators[row % REUSE][row / REUSE][i % N_FRAGMENTS]);
    }
    __syncthreads();

    const int group_in = p.group_in_channels.value, filter_size = p.tap_count * group_in;
    const int warp_tile = blockIdx.x * p.warps_n.value + warp_n, first_out = warp_tile * WARP_N + accumulator_column(0, lane);
    const int first_in = p.bundle_warp_tiles.divide(warp_tile) * p.tap_octets.value * OCTET + accumulator_row(0, lane);
    float* split = p.workspace + (i64(blockIdx.y) * p.groups * p.group_out_channels + first_out) * filter_size;
    NOT_UNROLLED for (int row = warp_k; row < REUSE * M_FRAGMENTS; row += p.warps_k) {
      Vector<float, 4> totals[N_FRAGMENTS] = {};
#pragma unroll 2
      for (int other = 0; other < p.warps_k; ++other) {
        UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n) {
          const Vector<float, 4> part = own[(other - warp_k) * k_stride + (row * N_FRAGMENTS + n) * WARP];
          UNROLLED for (int i = 0; i < 4; ++i) totals[n][i] += part[i];
        }
      }
      UNROLLED for (int half = 0; half < 2; ++half) {
        int tap = first_octet + row / REUSE * 2 + half;  // an octet, and after the divmod its tap
        if (tap >= p.octets) break;
        int group = first_in + p.tap_octets.divmod(tap) * OCTET;  // likewise an input channel, and then its group
        const int column = p.group_in_channels.divmod(group) + (p.taps[tap].filter_tap + row % REUSE * p.reuse_taps) * group_in;
        const u32 first_in_group = first_out - group * p.group_out_channels, outs = group < p.groups ? p.group_out_channels : 0;
        float* top = split + column;
        UNROLLED for (int i = 0; i < 2 * N_FRAGMENTS; ++i) {
          const int out = accumulator_column(accumulator_in_row(half, i), 0);
          float* element = top + out * filter_size;
          if (first_in_group + out < outs) *element = totals[i / 2][2 * half + i % 2];
        }
      }
    }
  }

  static DEVICE void run(const Params& p) {
    preload_params(p);
    p.pipeline.init();
    const Operand<Loader>&input = p.pipeline.operands[0], &gradient = p.pipeline.operands[1];
    const int lane = lane_index();
    int warp_k = warp_index();
    const int warp_n = p.warps_n.divmod(warp_k), first_octet = p.warps_m.divmod(warp_k) * 2 * M_FRAGMENTS;
    const int word_offset = BY_WORDS ? lane / 4 * 4 : 0, n_offset = BY_WORDS ? word_offset : lane / 16 * OCTET_BYTES;

    OctetOffsets octets[M_FRAGMENTS];
    UNROLLED for (int i = 0; i < M_FRAGMENTS * POINTERS; ++i) {
      int tap = min(first_octet + (BY_WORDS ? i : 2 * i + lane / 8 % 2), p.octets - 1);
      const int octet = p.bundle_warp_tiles.divide(warp_n) * p.tap_octets.value + p.tap_octets.divmod(tap);
      octets[i / POINTERS][i % POINTERS] = p.taps[tap].pixel_offset + octet * OCTET_BYTES + word_offset;
    }
    for (int i = threadIdx.x; i < sizeof(SharedStorage::zeros) / 4; i += blockDim.x) shared().zeros[i] = 0;
    grid_dependency_sync();
    p.pipeline.start();
    __syncthreads();

    Accumulators accumulators = {};
    p.pipeline.for_each_stack(warp_k, p.warps_k, [&](u32 stage, const Coord&, int stack) {
      const Tiling& tiling = p.pipeline.tiling;
      const Coord point = tiling.top_of<ROWS>(stack * STACK_COLUMNS + lane % STACK_COLUMNS);
      const u32 input_top = stage + input.offset_of(point);
      const u32 gradient_top = stage + gradient.offset_of(point) + warp_n * N_FRAGMENTS * OCTET_BYTES;
      NOT_UNROLLED for (int first = 0; first < STACK_COLUMNS; first += STACK_COLUMNS / POINTERS) {
        Pointers at;
        UNROLLED for (int i = 0; i < POINTERS; ++i) {
          const int column = BY_WORDS ? first + 4 * i + lane % 4 : lane % STACK_COLUMNS;
          const u32 top = BY_WORDS ? shuffle(gradient_top, column) : gradient_top;
          const bool repeated = stack * STACK_COLUMNS + column >= tiling.columns;
          at.input[i] = shuffle(input_top, BY_WORDS ? column : 8 * matrix_half<true>(lane / 8) + lane % 8);
          at.gradient[i] = (repeated ? shared_address(shared().zeros) : top) + n_offset;
          at.gradient_pitch[i] = repeated ? 0 : gradient.pitch.y;
        }
        multiply(p, accumulators, at, octets);
      }
    });
    write_split(p, accumulators, warp_k, warp_n, first_octet);
  }
};
}  // namespace conv::narrow
