// The instructions of ptx.cuh, by the PTX ISA's definitions. Compiled in one unit with scheduler.cpp.

namespace emulator {

using u16 = uint16_t;

char* shared_at(unsigned address, unsigned bytes, unsigned alignment) {
  address &= 0xFFFFFF;
  if (address % alignment) fail("misaligned shared memory address");
  if (uint64_t(address) + bytes > unsigned(shared_limit)) fail("shared memory address out of bounds");
  return shared + address;
}

// The thread that starts a TMA load must have fenced since the last ordinary read of its target.
uint64_t& last_read(unsigned address) { return block->read_at[(address & 0xFFFFFF) / 128]; }
void note_read(unsigned address) { last_read(address) = ++moment; }
// The warp that starts a TMA store must have fenced since the last stmatrix to its source.
uint64_t& last_write(unsigned address) { return block->written_at[(address & 0xFFFFFF) / 128]; }
void fence_async_proxy() { current->fenced_at = moment; }

float half_to_float(u16 bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values;
    for (int i = 0; i < 1 << 16; ++i) values.push_back(__builtin_bit_cast(_Float16, u16(i)));
    return values;
  }();
  return table[bits];
}

u16 narrow(Element element, float value) {
  if (element == HALF) return __builtin_bit_cast(u16, _Float16(value));
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float element_at(Element element, const void* data, int index) {
  if (element == TF32) return __builtin_bit_cast(float, static_cast<const unsigned*>(data)[index] & ~0x1FFFu);
  const u16 bits = static_cast<const u16*>(data)[index];
  return element == HALF ? half_to_float(bits) : __builtin_bit_cast(float, unsigned(bits) << 16);
}

unsigned shuffle(unsigned value, int source) {
  struct Operands { unsigned value, result; int source; } own{value, 0, source};
  across_warp(own, [](Operands** lanes) { for (int l = 0; l < 32; ++l) lanes[l]->result = lanes[lanes[l]->source & 31]->value; });
  return own.result;
}

unsigned ballot(bool condition) {
  unsigned votes = condition;
  across_warp(votes, [](unsigned** lanes) {
    unsigned all = 0;
    for (int l = 0; l < 32; ++l) all |= *lanes[l] << l;
    for (int l = 0; l < 32; ++l) *lanes[l] = all;
  });
  return votes;
}

bool any_in_block(bool condition) {
  block->votes += condition;
  sync_block();
  const bool any = block->votes;
  if (arrive(block->all, block->all.members)) block->votes = 0, block->all.release();
  return any;
}

void grid_dependency_sync() { current->sees_previous_kernel = true; }
// Plain loads and stores pass unseen.
void note_global_access() {
  if (!current->sees_previous_kernel) fail("a thread uses global memory before it has waited for the previous kernel");
}

// The target is poisoned at once and filled by the wait, so both an early read and a late one show.
void cp_async(unsigned target, const void* source, int bytes, int read_bytes) {
  note_global_access();
  if (read_bytes < 0 || read_bytes > bytes) fail("cp.async reads more than it writes");
  if (read_bytes && uintptr_t(source) % bytes) fail("misaligned cp.async source");
  char* to = static_cast<char*>(memset(shared_at(target, bytes, bytes), 0xFF, bytes));
  current->copies.open.push_back([=] { memcpy(memset(to, 0, bytes), source, read_bytes); });
}
void cp_async_commit() { current->copies.commit(); }
void cp_async_wait(int pending) { current->copies.wait(pending); }

void move_matrices(unsigned* fragments, int count, unsigned row, bool transpose, bool store) {
  struct Operands { u16* elements; unsigned row; } own{reinterpret_cast<u16*>(fragments), row};
  across_warp(own, [&](Operands** lanes) {
    for (int matrix = 0; matrix < count; ++matrix)
      for (int r = 0; r < 8; ++r) {
        u16* cells = reinterpret_cast<u16*>(shared_at(lanes[8 * matrix + r]->row, 16, 16));
        (store ? last_write : last_read)(lanes[8 * matrix + r]->row) = ++moment;
        for (int c = 0; c < 8; ++c) {
          const int major = transpose ? c : r, minor = transpose ? r : c;
          u16& held = lanes[4 * major + minor / 2]->elements[2 * matrix + minor % 2];
          store ? cells[c] = held : held = cells[c];
        }
      }
  });
}

void mma(Element element, int halves, float* sum, const unsigned* a, const unsigned* b) {
  struct Operands { float* sum; const unsigned *a, *b; } own{sum, a, b};
  across_warp(own, [&](Operands** lanes) {
    const int per_word = element == TF32 ? 1 : 2;
    float total[16][8] = {}, right[8];
    for (int half = 0; half < halves; ++half)
      for (int t = 0; t < 4; ++t)
        for (int i = 0; i < per_word; ++i) {
          for (int column = 0; column < 8; ++column) right[column] = element_at(element, lanes[4 * column + t]->b + half, i);
          for (int row = 0; row < 16; ++row) {
            const float left = element_at(element, lanes[row % 8 * 4 + t]->a + 2 * half + row / 8, i);
            for (int column = 0; column < 8; ++column) total[row][column] += left * right[column];
          }
        }
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 4; ++i) lanes[l]->sum[i] += total[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2];
  });
}

struct MemoryBarrier {
  unsigned phase : 1, arrivals : 15, pending : 16;
  int bytes;

  void settle() { if (!pending && !bytes) phase ^= 1, pending = arrivals; }
};
MemoryBarrier& barrier_at(unsigned address) { return *reinterpret_cast<MemoryBarrier*>(shared_at(address, 8, 8)); }

void mbarrier_init(unsigned barrier, int arrivals) { barrier_at(barrier) = {0, unsigned(arrivals), unsigned(arrivals), 0}; }
void mbarrier_arrive(unsigned address, int bytes) {
  MemoryBarrier& barrier = barrier_at(address);
  if (!barrier.pending) fail("too many arrivals at a barrier");
  barrier.bytes += bytes, --barrier.pending, barrier.settle();
}
void mbarrier_arrive_in_cluster(unsigned barrier, int rank) { as_block(rank, [=] { mbarrier_arrive(barrier, 0); }); }
void mbarrier_wait(unsigned barrier, unsigned parity) { block_while(reinterpret_cast<unsigned&>(barrier_at(barrier)), 1, parity); }
bool mbarrier_test(unsigned barrier, unsigned parity) { return (reinterpret_cast<unsigned&>(barrier_at(barrier)) & 1) != parity; }
void deliver(unsigned address, int bytes) {
  MemoryBarrier& barrier = barrier_at(address);
  barrier.bytes -= bytes, barrier.settle();
}

// Swizzles depend on the absolute address alone.
unsigned swizzled(unsigned address, int span) { return span ? address ^ (address >> 7 & (span / 16 - 1)) << 4 : address; }

struct Map {
  const char* data;
  int64_t strides[4];
  int sizes[5];
  short box[5], steps[5], lower[3], upper[3], rank, element_bytes, swizzle, round_to_tf32;
};

void load_tensor(unsigned target, const void* encoded, unsigned barrier, int rank, const int* start, const u16* offset) {
  note_global_access();
  const Map& map = *static_cast<const Map*>(encoded);
  if (rank != map.rank || target % 128) fail("wrong rank or target for a tensor map");
  if (start[0] * map.element_bytes % 16) fail("a tensor map's row must start at a multiple of 16 bytes");
  const int row_bytes = map.box[0] * map.element_bytes, pitch = map.swizzle ? map.swizzle : row_bytes;
  int at[5], rows = offset ? map.box[1] : 1;
  std::copy(start, start + rank, at);
  for (int axis = 1; axis < rank; ++axis) {
    if (!offset) rows *= (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
    else if (axis < rank - 1 && (at[axis] < map.lower[axis - 1] || at[axis] >= map.sizes[axis] + map.upper[axis - 1])) fail("im2col start outside its corners");
    else if (axis < rank - 1 && offset[axis - 1] >> (rank == 3 ? 16 : rank == 4 ? 8 : 5)) fail("im2col offset too large");
  }
  for (int row = 0; row < rows; ++row) {
    alignas(16) char cells[1024] = {};
    bool inside = true;
    const char* source = map.data;
    for (int axis = 1; axis < rank; ++axis) {
      const int position = at[axis] + (offset && axis < rank - 1 ? offset[axis - 1] : 0);
      inside &= position >= 0 && position < map.sizes[axis];
      source += position * map.strides[axis - 1];
    }
    const int first = std::max(at[0], 0), end = std::min(at[0] + map.box[0], map.sizes[0]);
    if (inside && first < end) memcpy(cells + (first - at[0]) * map.element_bytes, source + int64_t(first) * map.element_bytes, (end - first) * map.element_bytes);
    for (int i = 0; map.round_to_tf32 && i < map.box[0]; ++i) {
      unsigned& bits = reinterpret_cast<unsigned*>(cells)[i];
      if ((bits & 0x7F800000) != 0x7F800000) bits = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
    }
    for (int i = 0; i < row_bytes; i += 16) memcpy(shared_at(swizzled(target + row * pitch + i, map.swizzle), 16, 16), cells + i, 16);
    if (last_read(target + row * pitch) > current->fenced_at) fail("TMA overwrites what was read, with no proxy fence between");
    for (int axis = 1; axis < rank; ++axis) {
      at[axis] += map.steps[axis];
      if (axis == rank - 1 || at[axis] < (offset ? map.sizes[axis] + map.upper[axis - 1] : start[axis] + map.box[axis])) break;
      at[axis] = offset ? map.lower[axis - 1] : start[axis];
    }
  }
  deliver(barrier, rows * row_bytes);
}

void multicast_tensor(unsigned target, const void* map, unsigned barrier, int rank, const int* start, unsigned ranks) {
  for (int to = 0; to < 16; ++to)
    if (ranks >> to & 1) as_block(to, [=] { load_tensor(target, map, barrier, rank, start, nullptr); });
}

// Shared memory is read by the wait, so a buffer that is filled again too early shows.
void store_tensor(unsigned source, const void* encoded, int rank, const int* at) {
  note_global_access();
  const Map map = *static_cast<const Map*>(encoded);
  const int column = at[0], top = at[1], matrix = at[2], stack = rank > 3 ? at[3] : 0, size = map.element_bytes, pitch = map.box[0] * size;
  if (map.rank != rank || map.box[2] * map.box[3] != 1 || source % 128 || pitch != map.swizzle) fail("wrong box or source for a TMA store");
  if (column < 0 || top < 0 || matrix < 0 || stack < 0 || column * size % 16) fail("illegal start of a TMA store");
  const Fiber* lanes = current - current->thread % 32;
  for (int l = 0; l < 32; ++l)
    if (last_write(source) > lanes[l].fenced_at) fail("TMA stores what was written, with no proxy fence between");
  current->stores.open.push_back([=] {
    for (int row = 0; matrix < map.sizes[2] && stack < map.sizes[3] && row < std::min<int>(map.box[1], map.sizes[1] - top); ++row) {
      char* target = const_cast<char*>(map.data) + stack * map.strides[2] + matrix * map.strides[1] + (top + row) * map.strides[0];
      for (int i = 0; i < std::min<int>(map.box[0], map.sizes[0] - column); ++i)
        memcpy(target + int64_t(column + i) * size, shared_at(swizzled(source + row * pitch + i * size, pitch), size, size), size);
    }
  });
}
void tma_store_commit() { current->stores.commit(); }
void tma_store_wait(int pending) { current->stores.wait(pending); }

// Element `depth` of row (or column) `index` of the matrix that a wgmma descriptor names.
float described(Element element, uint64_t descriptor, bool transposed, int index, int depth) {
  const unsigned start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  const int span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0, size = element == TF32 ? 4 : 2, along = (transposed ? index : depth) * size;
  unsigned address;
  if (!transposed) address = index / 8 * stride + (span ? index % 8 * span + along : index % 8 * 16 + along / 16 * leading + along % 16);
  else if (span) address = along / span * leading + along % span + depth % 8 * span + depth / 8 * stride;
  else address = along / 16 * stride + along % 16 + depth % 8 * 16 + depth / 8 * leading;
  return element_at(element, shared_at(swizzled(start + address, span), size, size), 0);
}

void wgmma(Element element, bool transpose_a, bool transpose_b, bool adds, float* sum, int width, unsigned long long a, const unsigned* held_a, unsigned long long b) {
  if (element == TF32 && (transpose_a || transpose_b)) fail("TF32 operands cannot be transposed");
  struct Operands { float* sum; const unsigned* a; } own{sum, held_a};
  across_warp(own, [&](Operands** lanes) {
    std::vector<float*> sums;
    std::vector<unsigned> held;
    for (int i = 0; held_a && i < 128; ++i) held.push_back(lanes[i / 4]->a[i % 4]);
    for (int l = 0; l < 32; ++l) sums.push_back(lanes[l]->sum);
    const int first_row = current->thread / 32 % 4 * 16, per_word = element == TF32 ? 1 : 2, depth = 8 * per_word;
    own_warp().products.open.push_back([=] {
      for (int l = 0; !adds && l < 32; ++l) std::fill_n(sums[l], width / 2, 0.0f);
      float left[16][16];
      for (int k = 0; k < depth; ++k)
        for (int row = 0; row < 16; ++row)
          left[k][row] = held_a ? element_at(element, &held[(row % 8 * 4 + k / per_word % 4) * 4 + k / per_word / 4 * 2 + row / 8], k % per_word)
                                : described(element, a, transpose_a, first_row + row, k);
      for (int column = 0; column < width; ++column) {
        float total[16] = {};
        for (int k = 0; k < depth; ++k) {
          const float right = described(element, b, transpose_b, column, k);
          for (int row = 0; row < 16; ++row) total[row] += left[k][row] * right;
        }
        for (int row = 0; row < 16; ++row) sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2] += total[row];
      }
    });
  });
}
void wgmma_commit() { across_warp(*current, [](Fiber**) { own_warp().products.commit(); }); }
void wgmma_wait(int pending) { across_warp(*current, [=](Fiber**) { own_warp().products.wait(pending); }); }

}  // namespace emulator
