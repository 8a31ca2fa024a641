// Loads every K tile of the input gradient's two operands for one phase, and copies the tiles out.
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/matmul/mma_sync.cuh>

template <int VECTOR, bool CP_ASYNC> struct LoaderProbe {
  using Mma = matmul::MmaSync<bfloat16, 64, 64, 2, 2, ROW_BYTES, 1, 3, CP_ASYNC, false>;
  using Im2col = conv::implicit_gemm::Im2colMatrix<bfloat16, 2>;
  using Filter = conv::implicit_gemm::DgradFilterMatrix<bfloat16, 2>;
  static constexpr int THREADS = Mma::THREADS, MIN_BLOCKS = 1, BYTES = 2 * 64 * ROW_BYTES;

  struct Params {
    const bfloat16 *dy, *filter;
    char* tiles;
    conv::implicit_gemm::WalkAxis axes[2];
    FastDivmod out_channels;
    int in_channels, points, taps;
  };

  static DEVICE void run(const Params& p) {
    const conv::implicit_gemm::Phase<2> phase(p.axes, blockIdx.y);
    const Im2col im2col{p.dy, p.out_channels.value, p.out_channels, p.axes, phase};
    const Filter filter{p.filter, p.in_channels, p.taps, p.out_channels, p.axes, phase};
    const int k = 64 * blockIdx.x, k_end = phase.tap_count * p.out_channels.value;
    matmul::TileLoader<Mma, Im2col, 64, false, VECTOR>(im2col, 0, p.points).load(shared_memory(), k, k_end, false);
    matmul::TileLoader<Mma, Filter, 64, true, VECTOR>(filter, 0, p.in_channels).load(shared_memory() + BYTES / 2, k, k_end, false);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    for (int i = threadIdx.x; i < BYTES; i += THREADS) p.tiles[(blockIdx.y * gridDim.x + blockIdx.x) * BYTES + i] = shared_memory()[i];
  }
};
