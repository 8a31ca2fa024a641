// How the Hopper kernel's results leave. Each warp works alone, so no barrier is needed: it lays a panel of ROWS x COLUMNS
// out in its own shared memory, and then stores that by whole rows. A panel is one or two strips of 16 rows, which lie
// STRIP_STEP rows apart in the result.
//
// `store(params, buffers, number, place, lay_out)` calls lay_out(buffer) to fill the warp's `number`th panel.
#pragma once
#include <kernels/kit/epilogue.cuh>

namespace matmul {

struct PanelPlace { int matrix, top, left; };

// The plain result, by TMA. The warp waits only if all its BUFFERS are still being read.
template <class T, int ROWS, int COLUMNS, int STRIP_STEP, int BUFFERS> struct TmaPanels {
  using Panel = SwizzledTile<T, ROWS, COLUMNS>;
  static constexpr int WARP_BYTES = BUFFERS * Panel::BYTES;
  struct Params { TensorMap result; };

  template <class Epilogue, class LayOut>
  static DEVICE void store(const Params& p, const Epilogue&, char* buffers, u32 number, PanelPlace place, LayOut lay_out) {
    char* const buffer = buffers + number % BUFFERS * Panel::BYTES;
    tma_store_wait<BUFFERS - 1>();
    __syncwarp();
    lay_out(buffer);
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {  // always the same lane, so its groups are the ones that the wait counts
      UNROLLED for (int strip = 0; strip < ROWS / MMA_M; ++strip) {
        const int at[] = {place.left, place.top + strip * STRIP_STEP, place.matrix};
        tma_store(shared_address(buffer) + strip * MMA_M * Panel::PITCH, p.result, at);
      }
      tma_store_commit();
    }
  }
  static DEVICE void finish() { tma_store_wait<0>(); }
};

// Any epilogue, in vectors of VECTOR. Each panel publishes its statistics, in a slot that it shares with those beside it.
template <class T, int ROWS, int COLUMNS, int STRIP_STEP, int VECTOR> struct EpiloguePanels {
  using Panel = SwizzledTile<T, ROWS, COLUMNS>;
  static constexpr int WARP_BYTES = Panel::BYTES, ACROSS = COLUMNS / VECTOR, ROW_STEP = WARP / ACROSS, PASSES = ROWS / ROW_STEP;
  static constexpr int SPAN = ROWS / MMA_M * STRIP_STEP, SPAN_SLOTS = STRIP_STEP / MMA_M;  // of panels that interleave
  struct Params { int rows, columns, matrix_slots; };

  template <class Epilogue, class LayOut>
  static DEVICE void store(const Params& p, const Epilogue& epilogue, char* buffer, u32, PanelPlace place, LayOut lay_out) {
    using Fragment = typename Epilogue::template Fragment<VECTOR>;
    using Fetched = typename Fragment::Fetched;
    constexpr int FITTING = sizeof(Fetched) <= 16 ? 8 : sizeof(Fetched) <= 32 ? 4 : 2, BATCH = PASSES < FITTING ? PASSES : FITTING;
    const int own_row = lane_index() / ACROSS, own_column = lane_index() % ACROSS * VECTOR;
    const bool valid = place.left + own_column < p.columns;
    Fragment fragment(epilogue, valid ? place.left + own_column : 0);
    __syncwarp();
    lay_out(buffer);
    __syncwarp();

    const int top = place.top + own_row, first_row = place.matrix * p.rows + top;
    const auto below = [](u32 pass) -> int { return pass * ROW_STEP / MMA_M * STRIP_STEP + pass * ROW_STEP % MMA_M; };
    const auto values = [&](int pass) { return load_vector<VECTOR>(Panel::at(buffer, own_row + pass * ROW_STEP, own_column)); };
    if (valid && top + below(PASSES - 1) < p.rows) {  // with no branch between rows, their arithmetic overlaps
      NOT_UNROLLED for (int pass = 0; pass < PASSES; pass += BATCH) {
        Fetched fetched[BATCH];
        UNROLLED for (int i = 0; i < BATCH; ++i) fetched[i] = fragment.fetch(epilogue, first_row + below(pass + i));
        UNROLLED for (int i = 0; i < BATCH; ++i) fragment.store(epilogue, first_row + below(pass + i), values(pass + i), fetched[i]);
      }
    } else if (valid) {
      NOT_UNROLLED for (int pass = 0; top + below(pass) < p.rows; ++pass)
        fragment.store(epilogue, first_row + below(pass), values(pass), fragment.fetch(epilogue, first_row + below(pass)));
    }

    if constexpr (Epilogue::GATHERS_STATISTICS) {
      auto total = fragment.statistics();
      UNROLLED for (int gap = ACROSS; gap < WARP; gap *= 2) total.merge(shuffle(total, lane_index() ^ gap));
      const int slot = place.top / SPAN * SPAN_SLOTS + place.top % STRIP_STEP / MMA_M;
      if (valid && !own_row && slot < p.matrix_slots) fragment.publish(epilogue, place.matrix * p.matrix_slots + slot, total);
    }
  }
  static DEVICE void finish() {}
};
}  // namespace matmul
