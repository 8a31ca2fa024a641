// The emulated machine, as kernels see it. Each CUDA thread is a fiber; clusters run one after another.
#pragma once

struct Dim3 { unsigned x, y, z; };
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Element { HALF, BFLOAT16, TF32 };

// Returns null, or what went wrong.
const char* run_grid(void (*kernel)(), const int* grid, int cluster, int threads, int shared_bytes);
[[noreturn]] void fail(const char* message);

char* shared_base();
void grid_dependency_sync();
void note_global_access();
void sync_block();
void sync_warp();
void cluster_sync();
int cluster_rank();  // which a shared address carries from bit 24 on
const void* in_block(unsigned address, int bytes, int rank);
void named_barrier(int barrier, int threads, bool wait);
unsigned shuffle(unsigned value, int source);
unsigned ballot(bool condition);
bool any_in_block(bool condition);

float half_to_float(unsigned short bits);
unsigned short narrow(Element element, float value);

void cp_async(unsigned target, const void* source, int bytes, int read_bytes);
void cp_async_commit();
void cp_async_wait(int pending);

void move_matrices(unsigned* fragments, int count, unsigned row, bool transpose, bool store);
void mma(Element element, int halves, float* sum, const unsigned* a, const unsigned* b);

void mbarrier_init(unsigned barrier, int arrivals);
void mbarrier_arrive(unsigned barrier, int bytes);
void mbarrier_wait(unsigned barrier, unsigned parity);
bool mbarrier_test(unsigned barrier, unsigned parity);
void mbarrier_arrive_in_cluster(unsigned barrier, int rank);
void note_read(unsigned address);
void fence_async_proxy();
void load_tensor(unsigned target, const void* map, unsigned barrier, int rank, const int* at, const unsigned short* offset);
void multicast_tensor(unsigned target, const void* map, unsigned barrier, int rank, const int* at, unsigned ranks);
void store_tensor(unsigned source, const void* map, int rank, const int* at);
void tma_store_commit();
void tma_store_wait(int pending);
void wgmma(Element element, bool transpose_a, bool transpose_b, bool adds, float* sum, int width, unsigned long long a, const unsigned* held_a, unsigned long long b);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
