// How a kernel tells the host of a bad index or value. checks.py reads the report.
#pragma once
#include <compiler/codegen/elements.cuh>

constexpr int BAD_INDEX = 1;

// In host memory, so that the host can read it while the stream goes on.
struct Report { i64 code, value, size; };

// In device memory, so that of a million failing threads only the first crosses the bus.
struct Fault {
  u64 claimed;
  Report* report;
};

DEVICE void fail(Fault* fault, int code, i64 value, i64 size) {
  if (!atomicExch(&fault->claimed, u64(1))) *fault->report = {code, value, size};
}

template <class T> DEVICE void check(T value, bool valid, int code, Fault* fault) {
  if (valid) return;
  if constexpr (is_float<T>) fail(fault, code, bit_cast<i64>(double(value)), 0);
  else fail(fault, code, value, 0);
}

DEVICE bool check_index(i64 index, i64 size, Fault* fault) {
  if (u64(index) < u64(size)) return true;
  fail(fault, BAD_INDEX, index, size);
  return false;
}

// For an index that is said to be in range: a bad one is skipped all the same.
struct Unreported {};
DEVICE bool check_index(i64 index, i64 size, Unreported) { return u64(index) < u64(size); }
