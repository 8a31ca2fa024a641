// How a block's warps share a row of a strip, and how they read and write it.
#pragma once
#include <kernels/conv/strips/rows.cuh>

namespace conv::rolling {

constexpr int OCTET = 8, OCTET_BYTES = 16;  // of channels

// A bundle is one group, or an octet of groups of GROUP channels each. It has SOURCES and RESULTS octets.
template <class Window_, int SOURCES_, int RESULTS_, int GROUP_> struct Layer {
  using Window = Window_;
  static constexpr int PLANES = Window::PLANES, R = Window::R, S = Window::S, SOURCES = SOURCES_, RESULTS = RESULTS_, GROUP = GROUP_;
};

// A warp has 16 units of FRAGMENTS adjacent columns, and fragment j is column j of each. A tap to the right then reads the next
// fragment, so three taps of four fragments need six loads. The 8 units of one `ldmatrix` trade vectors to meet no bank twice.
template <int OCTETS, int FRAGMENTS_, int UNITS> struct UnitRow {
  static constexpr int FRAGMENTS = FRAGMENTS_, COLUMNS = UNITS * FRAGMENTS, CHANNELS = OCTETS * OCTET, BYTES = COLUMNS * OCTETS * OCTET_BYTES;
  static constexpr int UNIT = OCTETS * FRAGMENTS, TRADING = UNIT % 2 ? 1 : UNIT % 4 ? 2 : UNIT % 8 ? 4 : 8, PERIOD = TRADING > 1 ? 8 * FRAGMENTS : 1;

  static DEVICE u32 vector_offset(u32 unit, u32 vector) { return (unit * UNIT + (vector ^ unit * TRADING / 8 % TRADING)) * OCTET_BYTES; }
  static DEVICE u32 offset(u32 column, u32 channel) { return vector_offset(column / FRAGMENTS, column % FRAGMENTS * OCTETS + channel / OCTET); }

  // One unit's addresses from an octet on. Units past the row's end wrap around.
  struct Addresses {
    u32 known[TRADING];

    DEVICE void set(const char* row, u32 unit, u32 octet) {
      UNROLLED for (int i = 0; i < TRADING; ++i) known[i] = in_register(shared_address(row) + vector_offset(unit % UNITS, octet + i));
    }
    DEVICE u32 operator()(int column, int octet) const {
      const int vector = column * OCTETS + octet;
      return known[vector % TRADING] + vector / TRADING * TRADING * OCTET_BYTES;
    }
  };
};

// A block has BUNDLES bundles. SHARERS warps share out the results of each, and STRETCHES such teams lie along the row.
template <class Layer_, int BUNDLES_, int SHARERS_, int STRETCHES_, int FRAGMENTS_> struct Block {
  using Layer = Layer_;
  static constexpr int BUNDLES = BUNDLES_, SHARERS = SHARERS_, STRETCHES = STRETCHES_, FRAGMENTS = FRAGMENTS_;
  static constexpr int THREADS = BUNDLES * SHARERS * STRETCHES * WARP, OWN = Layer::RESULTS / SHARERS;
  using SourceRow = UnitRow<BUNDLES * Layer::SOURCES, FRAGMENTS, STRETCHES * MMA_M>;
  using ResultRow = UnitRow<BUNDLES * Layer::RESULTS, FRAGMENTS, STRETCHES * MMA_M>;

  static DEVICE int stretch() { return threadIdx.x / WARP % STRETCHES; }
  static DEVICE int team_member() { return threadIdx.x / WARP / STRETCHES; }
  static DEVICE int bundle() { return BUNDLES > 1 ? team_member() / SHARERS : 0; }
  static DEVICE int first_result() { return BUNDLES * SHARERS > 1 ? team_member() * OWN : 0; }  // octet, in the block
};

// Reads OCTETS octets of a warp's first COLUMNS fragments. Each comes as two 8 x 8 matrices, of the first and the last 8 units.
template <class Row, int OCTETS, int COLUMNS> struct FragmentLoader {
  static constexpr int REACH = (COLUMNS + Row::FRAGMENTS - 1) / Row::FRAGMENTS;
  using Fragments = u32[COLUMNS][2 * OCTETS];
  typename Row::Addresses units[REACH];

  DEVICE FragmentLoader(const char* row, int stretch, int first_octet) {
    UNROLLED for (int i = 0; i < REACH; ++i) units[i].set(row, stretch * MMA_M + lane_index() % 16 + i, first_octet + (OCTETS > 1 ? lane_index() / 16 : 0));
  }
  template <bool TRANSPOSE> DEVICE void read(Fragments& to, int stage) const {
    UNROLLED for (int column = 0; column < COLUMNS; ++column)
      UNROLLED for (int octet = 0; octet < OCTETS; octet += 2) {
        const u32 address = units[column / Row::FRAGMENTS](column % Row::FRAGMENTS, octet) + stage;
        if (octet + 1 < OCTETS) ldmatrix<TRANSPOSE>(reinterpret_cast<u32(&)[4]>(to[column][2 * octet]), address);
        else ldmatrix<TRANSPOSE>(reinterpret_cast<u32(&)[2]>(to[column][2 * octet]), address);
      }
  }
};
}  // namespace conv::rolling
