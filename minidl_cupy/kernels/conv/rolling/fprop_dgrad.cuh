// The forward pass and the input gradient of a narrow layer at stride 1.
//
//   GEMM view   M = the pixels of one source row, N = the filter's rows x result channels, K = its columns x source channels.
//   Tile        A block slides down a strip. After each source row the last of the R result rows is finished, and the others'
//               sums move on to the filter's next row.
//   Pipeline    cp.async, with one barrier a row. Results pass through shared memory, and leave during the next row's MMAs.
//   Bound by    memory, or the tensor cores from 32 channels a group on.
#pragma once
#include <kernels/conv/rolling/filter.cuh>
#include <kernels/conv/strips/repair.cuh>

namespace conv::rolling {

// The filter arrives with the first EARLY stages. Where it does not stay, it borrows the others and the results' rows.
template <class T, class Block, class Filter, int STAGES, int EARLY, int BLOCKS, class Epilogue> struct FpropDgrad {
  using Layer = typename Block::Layer;
  using Window = typename Layer::Window;
  using SourceRow = typename Block::SourceRow;
  using ResultRow = typename Block::ResultRow;
  static constexpr int THREADS = Block::THREADS, MIN_BLOCKS = BLOCKS, PLANES = Layer::PLANES, R = Layer::R, OWN = Block::OWN;
  static constexpr int RESULTS_START = STAGES * SourceRow::BYTES, RESULTS_END = RESULTS_START + 2 * ResultRow::BYTES;
  static constexpr int FILTER_START = Filter::STAYS_SHARED ? RESULTS_END : EARLY * SourceRow::BYTES;
  static constexpr int SHARED_BYTES = RESULTS_END > FILTER_START + Filter::BYTES ? RESULTS_END : FILTER_START + Filter::BYTES;
  using Loader = FragmentLoader<SourceRow, Layer::SOURCES, Block::FRAGMENTS + Layer::S - 1>;

  struct Params { strips::Pass<T, Epilogue> layer; };

  static DEVICE void run(const Params& params) {
    const strips::Pass<T, Epilogue>& p = params.layer;
    char *const stages = shared_memory(), *const results = stages + RESULTS_START, *const staged = stages + FILTER_START;
    const int steps = p.stack.own_rows() + R - 1, lane = lane_index();
    strips::SourceRows<T, SourceRow, OCTET, THREADS, Window, STAGES> source(p.source, p.stack, stages);
    Filter::Raw::load(staged, p.weight, Window::DGRAD ? p.stack.source.channels : p.stack.result.channels);
    cp_async_commit();
    source.load(0, EARLY);

    const int first_channel = blockIdx.x * ResultRow::CHANNELS + Block::first_result() * OCTET + accumulator_column(0, lane);
    float bias[OWN][2] = {};
    if (p.epilogue.has_bias() && first_channel < p.stack.result.channels)
      UNROLLED for (int i = 0; i < 2 * OWN; ++i) bias[i / 2][i % 2] = p.epilogue.bias(first_channel + i / 2 * OCTET + i % 2);
    strips::Drain<T, ResultRow, OCTET, THREADS, Window, Epilogue> drain(p, results);
    const Loader loader(stages, Block::stretch(), Block::bundle() * Layer::SOURCES);
    typename ResultRow::Addresses targets;
    targets.set(results + accumulator_column(0, lane) * sizeof(T), Block::stretch() * MMA_M + accumulator_row(0, lane), Block::first_result());

    cp_async_wait<EARLY>();
    __syncthreads();
    const Filter filter(staged);
    if constexpr (EARLY < STAGES - 1) __syncthreads();
    source.load(EARLY, STAGES - 1);

    typename Filter::Sums sums = {};  // by fragment, then by the filter's row, the octet and the MMA's four
    const auto roll = [&] {
      UNROLLED for (auto& sum : sums)
        UNROLLED for (int i = 4 * OWN * R - 1; i >= 0; --i) sum[i] = i < 4 * OWN ? bias[i / 4][i % 2] : Filter::moved(sum[i - 4 * OWN]);
    };
    const auto advance = [&](int plane, int step) { source.advance(plane + STAGES - 1), drain.advance(plane == 0 && step >= R); };
    roll();
    NOT_UNROLLED for (int step = 0; step < steps; ++step) {
      const int filling = (step & 1) * ResultRow::BYTES, draining = ResultRow::BYTES - filling;
      UNROLLED for (int plane = 0; plane < PLANES; ++plane) {
        typename Loader::Fragments fragments;
        loader.template read<false>(fragments, strips::next_stage(source.pipeline));
        if constexpr (Filter::STAYS_SHARED) filter.multiply(sums, fragments, plane);
        source.load(plane + STAGES - 1);
        if (plane == 0) drain.read(draining), drain.store(step >= R);
        if constexpr (!Filter::STAYS_SHARED) filter.multiply(sums, fragments, plane);
        if (Filter::STAYS_SHARED || plane < PLANES - 1) advance(plane, step);
        filter.wait(sums);
      }
      strips::Repair<T, ResultRow, Window, Layer::GROUP> repair;
      UNROLLED for (int i = 0; i < Block::FRAGMENTS * OWN * 2; ++i) {
        const int j = i / 2 / OWN, octet = i / 2 % OWN, lower = i % 2 * 8 * ResultRow::UNIT * OCTET_BYTES;
        const float* const two = sums[j] + 4 * ((R - 1) * OWN + octet) + i % 2 * 2;
        *shared_pointer<u32>(targets(j, octet) + lower + filling) = repair.watched(pack<T>(two[0], two[1]));
      }
      if constexpr (!Filter::STAYS_SHARED) advance(PLANES - 1, step);
      if constexpr (Layer::GROUP > 0) {
        constexpr int COLUMNS = MMA_M * Block::FRAGMENTS;
        if (step >= R - 1) repair.template run<COLUMNS, OCTET>(drain, results + filling, Block::stretch() * COLUMNS, Block::first_result() * OCTET);
      }
      roll();
    }
    __syncthreads();
    const int last = (steps - 1 & 1) * ResultRow::BYTES;
    drain.read(last), drain.store(true);
    drain.finish();
  }
};
}  // namespace conv::rolling
