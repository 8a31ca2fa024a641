// The weight gradient of layers with few channels in a group.
//
// GEMM view: M is (tap, input channel) in octets of channels, N is a bundle's output channels, and K is pixels.
// Tile: a warp keeps the sums of PAIRS pairs of octets by 8 * TILES output channels, for REUSE taps that lie one above
//   the other and so share their rows of fragments. That is its role. Warps with the same role share the strips.
// Pipeline: tiles of the input and of the output's gradient pass through the ring of tiles.cuh. At the end a role's
//   warps add their sums in shared memory, and the block writes one float32 partial. Of a bundle of merged groups, only
//   the diagonal blocks are written.
// Bound by: memory up to about 32 channels, and then by the rate of mma.sync.
#pragma once
#include <kernels/conv/narrow/tiles.cuh>

namespace conv::narrow {

template <class T, class Loader, int MAX_THREADS, int ROWS, int PAIRS, int TILES, int REUSE> struct NarrowWeightGrad {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1, OCTET_BYTES = 8 * sizeof(T), FRAGMENTS = REUSE * PAIRS * TILES;
  // ldmatrix cannot transpose float32, so there a lane loads its own words: of two pixels, and of both octets of a pair.
  static constexpr bool BY_WORDS = sizeof(T) == 4;
  static constexpr int POINTERS = BY_WORDS ? 2 : 1;
  using Sums = float[REUSE][PAIRS][TILES][4];

  struct Params {
    Ring<Loader, 2> ring;  // the input, and the output's gradient
    float* partials;
    int groups, group_out_channels, tap_count;
    FastDivmod group_in_channels;
    FastDivmod block_pieces, bundle_pieces, octet_sets, tap_octets;
    int sharers, octets;
    int reuse_taps;  // in the weight, from a tap to the one below it
    Tap taps[MAX_TAPS];
  };

  // Where a lane reads the top row of a strip.
  struct Pointers { u32 input[POINTERS], gradient[POINTERS], gradient_row_bytes[POINTERS]; };

  static DEVICE u32 load_word(u32 address) { return *reinterpret_cast<const u32*>(shared_memory() + (address - shared_address(shared_memory()))); }

  static DEVICE void load_input(u32 (&to)[4], const Pointers& at, const int (&octets)[POINTERS], int offset) {
    if constexpr (BY_WORDS) {
      UNROLLED for (int i = 0; i < 4; ++i) to[i] = load_word(at.input[i / 2] + octets[i % 2] + offset);
    } else {
      ldmatrix<true>(to, at.input[0] + octets[0] + offset);
    }
    round_fragments<T, Loader>(to);
  }

  static DEVICE void load_gradient(u32 (&to)[2 * TILES], const Pointers& at, int row) {
    if constexpr (BY_WORDS) {
      UNROLLED for (int i = 0; i < 2 * TILES; ++i) to[i] = load_word(at.gradient[i % 2] + row * at.gradient_row_bytes[i % 2] + i / 2 * OCTET_BYTES);
    } else {
      load_right_operands<true, TILES>(to, at.gradient[0] + row * at.gradient_row_bytes[0], OCTET_BYTES);
    }
    round_fragments<T, Loader>(to);
  }

  static DEVICE void multiply(const Params& p, Sums& sums, const Pointers& at, const int (&octets)[PAIRS][POINTERS]) {
    u32 gradients[ROWS][2 * TILES];
    UNROLLED for (int input_row = 0; input_row < ROWS + REUSE - 1; ++input_row) {
      if (input_row < ROWS) load_gradient(gradients[input_row], at, input_row);
      UNROLLED for (int pair = 0; pair < PAIRS; ++pair) {
        u32 values[4];
        load_input(values, at, octets[pair], input_row * p.ring.operands[0].cell_bytes.y);
        UNROLLED for (int tap = REUSE - 1; tap >= 0; --tap) {
          const int row = input_row - tap;
          if (row < 0 || row >= ROWS) continue;
          UNROLLED for (int tile = 0; tile < TILES; ++tile) mma<T>(sums[tap][pair][tile], values, gradients[row][2 * tile], gradients[row][2 * tile + 1]);
        }
      }
    }
  }

  // Adds the sums of the warps that have this role, and writes this warp's share of them.
  static DEVICE void write_partial(const Params& p, const Sums& sums, int sharer, int piece, int first_octet) {
    const int lane = lane_index(), sharer_stride = p.block_pieces.value * p.octet_sets.value * FRAGMENTS * WARP;
    auto* own = reinterpret_cast<Vector<float, 4>*>(ring_stages()) + warp_index() * FRAGMENTS * WARP + lane;
    __syncthreads();
    UNROLLED for (int i = 0; i < FRAGMENTS; ++i) own[i * WARP] = bit_cast<Vector<float, 4>>(sums[i / TILES % REUSE][i / TILES / REUSE][i % TILES]);
    __syncthreads();

    const int group_in = p.group_in_channels.value, row_cells = p.tap_count * group_in;
    const int first_out = (blockIdx.x * p.block_pieces.value + piece) * 8 * TILES + lane % 4 * 2;
    const int first_in = p.bundle_pieces.divide(blockIdx.x * p.block_pieces.value + piece) * p.tap_octets.value * 8 + lane / 4;
    float* partial = p.partials + (i64(blockIdx.y) * p.groups * p.group_out_channels + first_out) * row_cells;
    NOT_UNROLLED for (int line = sharer; line < REUSE * PAIRS; line += p.sharers) {
      Vector<float, 4> totals[TILES] = {};
#pragma unroll 2
      for (int other = 0; other < p.sharers; ++other) {
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
          const Vector<float, 4> part = own[(other - sharer) * sharer_stride + (line * TILES + tile) * WARP];
          UNROLLED for (int i = 0; i < 4; ++i) totals[tile][i] += part[i];
        }
      }
      UNROLLED for (int half = 0; half < 2; ++half) {
        int tap = first_octet + line / REUSE * 2 + half;
        if (tap >= p.octets) break;
        int group = first_in + p.tap_octets.divmod(tap) * 8;
        const int column = p.group_in_channels.divmod(group) + (p.taps[tap].index + line % REUSE * p.reuse_taps) * group_in;
        const u32 first_in_group = first_out - group * p.group_out_channels, outs = group < p.groups ? p.group_out_channels : 0;
        float* cells = partial + column;
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
          const int out = i / 2 * 8 + i % 2;
          float* cell = cells + out * row_cells;
          if (first_in_group + out < outs) *cell = totals[i / 2][2 * half + i % 2];
        }
      }
    }
  }

  static DEVICE void run(const Params& p) {
    preload_arguments(p);
    p.ring.prepare();
    const Operand<Loader>&input = p.ring.operands[0], &gradient = p.ring.operands[1];
    const int lane = lane_index();
    int sharer = warp_index();
    const int piece = p.block_pieces.divmod(sharer), first_octet = p.octet_sets.divmod(sharer) * 2 * PAIRS;
    const int word_offset = BY_WORDS ? lane / 4 * 4 : 0, tile_offset = BY_WORDS ? word_offset : lane / 16 * OCTET_BYTES;

    int octets[PAIRS][POINTERS];
    UNROLLED for (int i = 0; i < PAIRS * POINTERS; ++i) {
      int tap = min(first_octet + (BY_WORDS ? i : 2 * i + lane / 8 % 2), p.octets - 1);
      const int octet = p.bundle_pieces.divide(piece) * p.tap_octets.value + p.tap_octets.divmod(tap);
      octets[i / POINTERS][i % POINTERS] = p.taps[tap].pixel_offset + octet * OCTET_BYTES + word_offset;
    }
    for (int i = threadIdx.x; i < sizeof(RingHeader::zeros) / 4; i += blockDim.x) ring_header().zeros[i] = 0;
    grid_dependency_sync();
    p.ring.start();
    __syncthreads();

    Sums sums = {};
    p.ring.for_each_strip(sharer, p.sharers, [&](u32 stage, const Place&, int strip) {
      const Tiling& tiling = p.ring.tiling;
      const Place cell = tiling.top_of<ROWS>(strip * STRIP + lane % STRIP);
      const u32 input_top = stage + input.offset_of(cell), gradient_top = stage + gradient.offset_of(cell) + piece * TILES * OCTET_BYTES;
      NOT_UNROLLED for (int first = 0; first < STRIP; first += STRIP / POINTERS) {
        Pointers at;
        UNROLLED for (int i = 0; i < POINTERS; ++i) {
          const int column = BY_WORDS ? first + 4 * i + lane % 4 : lane % STRIP;
          const u32 top = BY_WORDS ? shuffle(gradient_top, column) : gradient_top;
          const bool repeated = strip * STRIP + column >= tiling.columns;
          at.input[i] = shuffle(input_top, BY_WORDS ? column : lane / 16 * 8 + lane % 8);
          at.gradient[i] = (repeated ? shared_address(ring_header().zeros) : top) + tile_offset;
          at.gradient_row_bytes[i] = repeated ? 0 : gradient.cell_bytes.y;
        }
        multiply(p, sums, at, octets);
      }
    });
    write_partial(p, sums, sharer, piece, first_octet);
  }
};
}  // namespace conv::narrow
