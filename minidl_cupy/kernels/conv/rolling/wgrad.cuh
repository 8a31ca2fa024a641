// The weight gradient of a narrow layer at stride 1.
//
//   GEMM view   M = the filter's rows x output channels, N = its columns x input channels, K = the pixels of one row.
//   Tile        A block slides down a strip, and an input row meets the last R rows of the gradient, which stay in registers.
//               Block z has one plane of the filter. At the end a block adds its stretches up, and writes split y of the workspace.
//   Pipeline    cp.async, with one barrier a row.
//   Bound by    memory, or the tensor cores from 32 channels a group on.
#pragma once
#include <kernels/conv/rolling/block.cuh>

namespace conv::rolling {

template <class T, class Block, int STAGES, int BLOCKS> struct Wgrad {
  using Layer = typename Block::Layer;
  using InputRow = typename Block::SourceRow;
  using GradientRow = typename Block::ResultRow;
  static constexpr int THREADS = Block::THREADS, MIN_BLOCKS = BLOCKS, R = Layer::R, S = Layer::S, OWN = Block::OWN, INS = Layer::SOURCES;
  static constexpr int FRAGMENTS = Block::FRAGMENTS, M_FRAGMENTS = (R * OWN + 1) / 2, SUMS = M_FRAGMENTS * S * INS;
  static constexpr int TEAM = THREADS / Block::STRETCHES, HANDED_BYTES = Block::STRETCHES > 1 ? TEAM * SUMS * 16 : 0;
  static constexpr int STAGES_BYTES = STAGES * (InputRow::BYTES + GradientRow::BYTES), SHARED_BYTES = STAGES_BYTES > HANDED_BYTES ? STAGES_BYTES : HANDED_BYTES;
  using InputLoader = FragmentLoader<InputRow, INS, FRAGMENTS + S - 1>;
  using GradientLoader = FragmentLoader<GradientRow, OWN, FRAGMENTS>;
  using Sums = Vector<float, 4>[SUMS];

  using Params = strips::WgradParams<T>;

  // Each stretch hands its total on to the one before it.
  static DEVICE void add_stretches(Sums& sums) {
    auto* const handed = reinterpret_cast<Vector<float, 4>*>(shared_memory()) + Block::team_member() * WARP + lane_index();
    NOT_UNROLLED for (int giver = Block::STRETCHES - 1; giver > 0; --giver) {
      if (giver == Block::STRETCHES - 1) __syncthreads();
      if (Block::stretch() == giver) UNROLLED for (int i = 0; i < SUMS; ++i) handed[i * TEAM] = sums[i];
      __syncthreads();
      if (Block::stretch() == giver - 1) UNROLLED for (int i = 0; i < SUMS; ++i) {
        const Vector<float, 4> part = handed[i * TEAM];
        UNROLLED for (int j = 0; j < 4; ++j) sums[i][j] += part[j];
      }
    }
  }

  // Of an octet of groups, only the blocks on the diagonal exist.
  static DEVICE void write_split(const Params& p, const Sums& sums) {
    constexpr int WIDTH = Layer::GROUP ? Layer::GROUP : INS * OCTET, TAPS = Layer::Window::TAPS;
    const int row = accumulator_row(0, lane_index()), column = accumulator_column(0, lane_index()), channels = p.stack.result.channels;
    const int channel = blockIdx.x * GradientRow::CHANNELS + Block::first_result() * OCTET + row;
    float* const first = p.workspace + ((i64(blockIdx.y) * channels + channel) * TAPS + blockIdx.z * R * S) * WIDTH + column % WIDTH;
    if (channel >= channels || (Layer::GROUP && column / max(WIDTH, 2) != row / max(WIDTH, 2))) return;
    UNROLLED for (int m = 0; m < R * OWN; ++m)
      UNROLLED for (int n = 0; n < S * INS; ++n) {
        const Vector<float, 4>& sum = sums[m / 2 * S * INS + n];
        float* const target = first + (m % OWN * OCTET * TAPS + m / OWN * S + n / INS) * WIDTH + n % INS * OCTET;
        if constexpr (WIDTH == 1) *target = row % 2 ? sum[m % 2 * 2 + 1] : sum[m % 2 * 2];
        else store_vector(target, Vector<float, 2>{sum[m % 2 * 2], sum[m % 2 * 2 + 1]});
      }
  }

  static DEVICE void run(const Params& p) {
    const char* const stages = shared_memory();
    strips::RowPairs<T, InputRow, GradientRow, OCTET, THREADS, typename Layer::Window, STAGES> rows(p, stages);
    const InputLoader input_loader(stages, Block::stretch(), Block::bundle() * INS);
    const GradientLoader gradient_loader(stages + InputRow::BYTES, Block::stretch(), Block::first_result());
    Sums sums = {};
    u32 a[FRAGMENTS][M_FRAGMENTS][4] = {};  // row r of the filter takes the gradient from r steps ago
    NOT_UNROLLED for (int steps = p.stack.own_rows() + R - 1; steps; --steps) {
      const int stage = strips::next_stage(rows.pipeline);
      typename InputLoader::Fragments inputs;
      typename GradientLoader::Fragments gradients;
      gradient_loader.template read<true>(gradients, stage);
      input_loader.template read<true>(inputs, stage);
      rows.load();
      UNROLLED for (int j = 0; j < FRAGMENTS; ++j) {
        const auto word = [&](int m, int half) -> u32& { return a[j][m / 2][m % 2 + 2 * half]; };
        UNROLLED for (int i = 2 * R * OWN - 1; i >= 0; --i) word(i / 2, i % 2) = i < 2 * OWN ? gradients[j][i] : word(i / 2 - OWN, i % 2);
        UNROLLED for (int i = 0; i < SUMS; ++i) {
          const u32* const b = inputs[j + i / INS % S] + i % INS * 2;
          mma<T>(sums[i].values, a[j][i / (S * INS)], b[0], b[1]);
        }
      }
      rows.advance();
    }
    cp_async_wait<0>();
    add_stretches(sums);
    if (Block::stretch() == 0) write_split(p, sums);
  }
};
}  // namespace conv::rolling
