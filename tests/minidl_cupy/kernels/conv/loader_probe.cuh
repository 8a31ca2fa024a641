// Loads every step of the input gradient's two operands for one phase, and copies the tiles out.
template <int VECTOR, bool DIRECT> struct LoaderProbe {
  using Cores = TensorCores<bfloat16, 64, 64, DIRECT>;
  static constexpr int THREADS = Cores::THREADS, MIN_BLOCKS = 1, BYTES = 2 * 64 * STEP_BYTES;
  struct Params { const bfloat16 *dy, *filter; char* tiles; WalkAxis axes[2]; Divisor out_channels; int in_channels, cells, taps; };
  static DEVICE void run(const Params& p) {
    const Phase<2> phase(p.axes, blockIdx.y);
    const PatchMatrix<bfloat16, 2> patches{p.dy, p.out_channels.value, p.out_channels, p.axes, phase};
    const PhaseFilterMatrix<bfloat16, 2> filter{p.filter, p.in_channels, p.taps, p.out_channels, p.axes, phase};
    const int terms = phase.tap_count * p.out_channels.value;
    Operand<Cores, PatchMatrix<bfloat16, 2>, 64, false, VECTOR>(patches, 0, p.cells).load(shared_memory(), 64 * blockIdx.x, terms, false);
    Operand<Cores, PhaseFilterMatrix<bfloat16, 2>, 64, true, VECTOR>(filter, 0, p.in_channels).load(shared_memory() + BYTES / 2, 64 * blockIdx.x, terms, false);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    for (int i = threadIdx.x; i < BYTES; i += THREADS) p.tiles[(blockIdx.y * gridDim.x + blockIdx.x) * BYTES + i] = shared_memory()[i];
  }
};
