// Fibers and barriers. A warp runs as far ahead as it can before the next gets a turn, so a missing barrier shows.
#include <machine.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int STACK_BYTES = 128 << 10, MAX_CLUSTER = 8, MAX_FIBERS = 1024 * MAX_CLUSTER, SHARED_BYTES = 256 << 10;

// Asynchronous work happens at the last moment that its wait allows.
struct Deferred {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> groups;

  void commit() { groups.push_back(std::move(open)), open.clear(); }
  void clear() { open.clear(), groups.clear(); }
  void wait(size_t pending) {
    for (; groups.size() > pending; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

struct Barrier {
  int members = 0, arrived = 0;
  unsigned phase = 0;
  void release() { arrived = 0, ++phase; }
};

struct Warp {
  Barrier barrier;
  void* posted[32];
  Deferred products;
};

struct Block {
  Barrier all, named[16];
  Warp warps[32];
  int votes;
  uint64_t read_at[SHARED_BYTES / 128], written_at[SHARED_BYTES / 128];
};

struct Fiber {
  void* context[5];
  int thread;
  bool finished, sees_previous_kernel;
  const unsigned* awaited;  // blocked while its low bits, under `mask`, equal `blocking`
  unsigned mask, blocking;
  Deferred copies, stores;
  uint64_t fenced_at;

  bool ready() const { return !finished && (!awaited || (*awaited & mask) != blocking); }
};

Fiber fibers[MAX_FIBERS], *current;
Block blocks[MAX_CLUSTER], *block;
Barrier whole_cluster;
uint64_t moment;  // counts accesses to shared memory
int cluster_size, shared_limit, started_fibers;
void* scheduler_context[5];
void (*running_kernel)();
sigjmp_buf on_fault;
char fault[256];
alignas(1024) char shared_memories[MAX_CLUSTER][SHARED_BYTES];
char* shared;

void fail(const char* message) {
  snprintf(fault, sizeof fault, "%s (block %u, thread %u)", message, blockIdx.x, threadIdx.x);
  siglongjmp(on_fault, 1);
}

[[gnu::noinline]] void jump(void** context) { __builtin_longjmp(context, 1); }
[[gnu::noinline]] void switch_context(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

void block_while(const unsigned& word, unsigned mask, unsigned value) {
  if ((word & mask) != value) return;
  current->awaited = &word, current->mask = mask, current->blocking = value;
  switch_context(current->context, scheduler_context);
}

// Returns true in the last thread to arrive, which must release the barrier.
bool arrive(Barrier& barrier, int members, bool wait = true) {
  if (++barrier.arrived == members) return true;
  if (wait) block_while(barrier.phase, ~0u, barrier.phase);
  return false;
}
void meet(Barrier& barrier) { if (arrive(barrier, barrier.members)) barrier.release(); }
void leave(Barrier& barrier) { if (--barrier.members == barrier.arrived) barrier.release(); }
Warp& own_warp() { return block->warps[current->thread / 32]; }

// Every lane posts its operands, and the last to arrive carries the instruction out for all.
template <class Operands, class Work> void across_warp(Operands& operands, Work work) {
  Warp& warp = own_warp();
  warp.posted[current->thread % 32] = &operands;
  if (!arrive(warp.barrier, 32)) return;
  work(reinterpret_cast<Operands**>(warp.posted));
  warp.barrier.release();
}

char* shared_base() { return shared; }
void sync_block() { meet(block->all); }
void sync_warp() { meet(own_warp().barrier); }
void cluster_sync() { meet(whole_cluster); }
int cluster_rank() { return block - blocks; }
const void* in_block(unsigned address, int bytes, int rank) {
  address &= 0xFFFFFF;
  if (rank < 0 || rank >= cluster_size || !blocks[rank].all.members) fail("read from a block that is not running");
  if (address + bytes > shared_limit) fail("read past the end of shared memory");
  return shared_memories[rank] + address;
}
// Carries `work` out on the shared memory of the cluster's block `rank`.
template <class Work> void as_block(int rank, Work work) {
  if (rank < 0 || rank >= cluster_size || !blocks[rank].all.members) fail("write to a block that is not running");
  const int own = cluster_rank();
  block = &blocks[rank], shared = shared_memories[rank];
  work();
  block = &blocks[own], shared = shared_memories[own];
}
void named_barrier(int number, int threads, bool wait) {
  if (number < 0 || number > 15 || threads % 32) fail("illegal named barrier");
  Barrier& barrier = block->named[number];
  if (arrive(barrier, threads, wait)) barrier.release();
}

void fiber_main() {
  for (;;) {
    switch_context(current->context, scheduler_context);
    running_kernel();
    if (!current->stores.open.empty() || !current->stores.groups.empty()) fail("a thread ends before TMA has read what it stores");
    current->finished = true;
    leave(block->all), leave(whole_cluster);
    if (--own_warp().barrier.members == 0) own_warp().barrier.release();
  }
}

void start_fibers(int count) {
  for (; started_fibers < count; ++started_fibers) {
    static char* stacks = static_cast<char*>(mmap(nullptr, size_t(MAX_FIBERS) * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + size_t(started_fibers) * STACK_BYTES;
    context.uc_stack.ss_size = STACK_BYTES - started_fibers % 64 * 320;  // staggered, to spare the cache's sets
    makecontext(&context, fiber_main, 0);
    current = &fibers[started_fibers];
    [](ucontext_t* first) __attribute__((noinline)) { if (!__builtin_setjmp(scheduler_context)) setcontext(first); }(&context);
  }
}

bool run_warp(Fiber* lanes, int count) {
  bool ran = false;
  for (bool again = true; again; ran |= again) {
    again = false;
    for (current = lanes; current < lanes + count; ++current) {
      if (!current->ready()) continue;
      threadIdx = {unsigned(current->thread), 0, 0}, current->awaited = nullptr;
      switch_context(scheduler_context, current->context);
      again = true;
    }
  }
  return ran;
}

void start_block(int rank, int threads) {
  blocks[rank] = {{threads}};
  memset(shared_memories[rank], 0xFF, shared_limit + 1024);
  for (int t = 0; t < threads; ++t) {
    Fiber& fiber = fibers[rank * threads + t];
    fiber.thread = t, fiber.finished = false, fiber.awaited = nullptr;
    fiber.copies.clear(), fiber.stores.clear(), fiber.sees_previous_kernel = false;
    ++blocks[rank].warps[t / 32].barrier.members;
  }
}

// Runs a block until it is done or waits for another.
bool run_block(int rank, int threads) {
  block = &blocks[rank], shared = shared_memories[rank];
  const int warps = (threads + 31) / 32;
  bool ran = false;
  for (bool again = true; again && block->all.members; ran |= again) {
    again = false;
    for (int turn = 0; turn < warps; ++turn) {
      const int first = 32 * (blockIdx.x % 2 ? warps - 1 - turn : turn);  // either order of the warps must work
      again |= run_warp(fibers + rank * threads + first, std::min(32, threads - first));
    }
  }
  for (int i = 0; i < 1024; ++i)
    if (shared[shared_limit + i] != char(0xFF)) fail("write past the end of shared memory");
  return ran;
}

void run_cluster(Dim3 first, int threads) {
  whole_cluster = {cluster_size * threads};
  for (int rank = 0; rank < cluster_size; ++rank) start_block(rank, threads);
  while (whole_cluster.members) {
    bool ran = false;
    for (int rank = 0; rank < cluster_size; ++rank) blockIdx = {first.x + rank, first.y, first.z}, ran |= run_block(rank, threads);
    if (!ran) fail("deadlock");
  }
}

const char* run_grid(void (*kernel)(), const int* grid, int cluster, int threads, int shared_bytes) {
  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction handler = {}, saved[5];
  handler.sa_handler = [](int signal) { fail(signal == SIGSEGV ? "access out of bounds" : signal == SIGFPE ? "division by zero" : "misaligned access"); };
  for (int i = 0; i < 5; ++i) sigaction(signals[i], &handler, &saved[i]);
  running_kernel = kernel, shared_limit = shared_bytes, cluster_size = cluster;
  gridDim = {unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])}, blockDim = {unsigned(threads), 1, 1};
  const bool failed = sigsetjmp(on_fault, 1);
  if (failed) {
    started_fibers = 0;  // they are stuck in the middle of the kernel
  } else {
    start_fibers(threads * cluster);
    for (unsigned z = 0; z < gridDim.z; ++z)
      for (unsigned y = 0; y < gridDim.y; ++y)
        for (unsigned x = 0; x < gridDim.x; x += cluster) run_cluster({x, y, z}, threads);
  }
  for (int i = 0; i < 5; ++i) sigaction(signals[i], &saved[i], nullptr);
  return failed ? fault : nullptr;
}

}  // namespace emulator
