// Many independent sweeps in one launch, such as the update of every parameter. Each block looks up whose it is.
#pragma once
#include <compiler/codegen/sweeps.cuh>

// The whole table travels as kernel parameters, so a launch needs no upload. WORDS is its size.
template <int WORDS, class... Sweeps> struct Batch {
  static constexpr int THREADS = SWEEP_THREADS, MIN_BLOCKS = RESIDENT_BLOCKS;

  struct Entry {
    int first_block;
    u16 sweep, word;  // which of Sweeps, and where its Params begin
  };
  struct Params {
    i64 entry_count;
    u64 words[WORDS];  // the entries, and then their sweeps' Params
  };

  template <class Sweep> static DEVICE void run_entry(const Params& p, Entry entry) {
    const auto params = *reinterpret_cast<const typename Sweep::Params*>(p.words + entry.word);
    Sweep::run(params, blockIdx.x - entry.first_block);
  }

  static DEVICE void run(const Params& p) {
    const Entry* entries = reinterpret_cast<const Entry*>(p.words);
    int low = 0;
    for (int high = p.entry_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (entries[middle].first_block <= int(blockIdx.x)) low = middle;
      else high = middle;
    }
    const Entry entry = entries[low];
    int sweep = 0;
    ((sweep++ == entry.sweep ? run_entry<Sweeps>(p, entry) : void()), ...);
  }
};
