// A batch as one stack of strips, and how its rows reach shared memory. README.md has the picture.
#pragma once
#include <kernels/kit/fragments.cuh>
#include <kernels/kit/pipelines.cuh>

namespace conv::strips {

// A filter of PLANES x R x S. If the problem has no DEPTH, some index arithmetic is spared.
template <int PLANES_, int R_, int S_, bool DEPTH_, bool DGRAD_> struct Window {
  static constexpr int PLANES = PLANES_, R = R_, S = S_, TAPS = PLANES * R * S;
  static constexpr bool DEPTH = DEPTH_, DGRAD = DGRAD_;
};

// A tensor in the stack, after so much padding. Of a strip it fills the first `columns`.
struct Placed { int depth, height, width, channels, front, top, left, columns; };

// In wgrad, the source is the input and the result is the output's gradient.
struct Stack {
  FastDivmod pitch, height, depth;  // an image's columns and rows with its padding, and the result's planes in a sample
  int samples, rows, block_rows;
  Placed source, result;

  DEVICE int first_row() const { return blockIdx.y * block_rows; }
  DEVICE int own_rows() const { return min(block_rows, rows - first_row()); }
};

template <class T> struct WgradParams {
  const T *input, *gradient;
  float* workspace;
  Stack stack;
};

// A thread's pixels in one row after another. It has PIECE channels of each, in each of PLANES adjacent planes.
//
// A Row is a row's layout in shared memory. It has COLUMNS, CHANNELS, BYTES and `offset(column, channel)`, whose swizzle
// repeats after PERIOD columns. Block x has the channels from x * CHANNELS on.
template <class Row, int PIECE_, int THREADS, bool DEPTH, int PLANES = 1> struct RowCursor {
  static constexpr int PIECE = PIECE_, ACROSS = Row::CHANNELS / PIECE, APART = THREADS / ACROSS, COUNT = ceil_div(Row::COLUMNS, APART);
  static constexpr int ADDRESSES = APART % Row::PERIOD || THREADS % ACROSS || Row::COLUMNS % APART ? COUNT : 1;

  const Stack& stack;
  const Placed& tensor;
  int first_plane, strip, row;
  u32 addresses[ADDRESSES];
  u32 pixels[COUNT];  // in the top row of the first plane
  u32 present;        // a bit for each of those, in each plane
  static_assert(COUNT * PLANES <= 32);

  static DEVICE int column(int i) { return threadIdx.x / ACROSS + i * APART; }
  static DEVICE int channel() { return blockIdx.x * Row::CHANNELS + threadIdx.x % ACROSS * PIECE; }
  static DEVICE bool has(int i) { return (THREADS % ACROSS == 0 || column(0) < APART) && ((i + 1) * APART <= Row::COLUMNS || column(i) < Row::COLUMNS); }
  static DEVICE u32 offset(int i) { return Row::offset(has(i) ? column(i) : 0, threadIdx.x % ACROSS * PIECE); }
  DEVICE bool has_channel() const { return channel() < tensor.channels; }
  // Where pixel `i` lies in the row that is so many bytes after the first.
  DEVICE u32 address(int i, int bytes) const { return addresses[i % ADDRESSES] + bytes + (i - i % ADDRESSES) * APART * (Row::BYTES / Row::COLUMNS); }

  DEVICE RowCursor(const Stack& stack, const Placed& tensor, const char* first_row, int first_plane = 0)
      : stack(stack), tensor(tensor), first_plane(first_plane), strip(stack.first_row()) {
    row = stack.height.divmod(strip) - tensor.top;
    UNROLLED for (int i = 0; i < ADDRESSES; ++i) addresses[i] = in_register(shared_address(first_row) + offset(i));
    locate();
  }
  struct Place { int sample, z, x; };
  DEVICE Place place(int column) const {
    int sample = strip * stack.result.columns + column;
    const int x = stack.pitch.divmod(sample) - tensor.left, z = DEPTH ? stack.depth.divmod(sample) + first_plane - tensor.front : 0;
    return {sample, z, x};
  }
  DEVICE void locate() {
    present = 0;
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      const auto [sample, z, x] = place(column(i));
      pixels[i] = (DEPTH ? u32(sample) * tensor.depth + z : u32(sample)) * (u32(tensor.height) * tensor.width) + x;
      const bool inside = has(i) & has_channel() & sample < stack.samples & u32(x) < u32(tensor.width) & column(i) < tensor.columns;
      UNROLLED for (int plane = 0; plane < PLANES; ++plane) present |= u32(inside & (!DEPTH | u32(z + plane) < u32(tensor.depth))) << i * PLANES + plane;
    }
  }
  DEVICE void advance() {
    if (++row + tensor.top == stack.height.value) ++strip, row = -tensor.top, locate();
  }

  // A word that depends on all of its set-up.
  DEVICE u32 digest() const {
    u32 all = present ^ addresses[0];
    UNROLLED for (const u32 pixel : pixels) all ^= pixel;
    return all;
  }

  DEVICE bool exists(int i) const { return (u32(row) < u32(tensor.height) ? present : 0) & 1u << i * PLANES; }
  DEVICE int pixel(int i, int plane = 0) const { return pixels[i] + u32(plane * tensor.height + row) * tensor.width; }

  // Copies the row to a stage, or zeros unless it is `wanted`.
  template <class T> DEVICE void load(int stage, const T* data, bool wanted, int plane = 0) const {
    const u32 copied = wanted & u32(row) < u32(tensor.height) ? present : 0;
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      const char* source = stepped(data + channel(), pixel(i, plane), tensor.channels * sizeof(T));
      if (has(i)) cp_async<PIECE * sizeof(T)>(address(i, stage), source, copied & 1u << i * PLANES + plane);
    }
  }
};

// Waits for the next stage at the block's barrier, and returns its offset. One load must follow.
template <int STAGES> DEVICE int next_stage(CpAsyncPipeline<STAGES>& pipeline) {
  pipeline.consumer_wait();
  const int stage = pipeline.reading;
  pipeline.consumer_release();
  return stage;
}

// Brings the source's rows in turn, each as PLANES stages. It waits for the previous kernel once it is set up.
template <class T, class Row, int PIECE, int THREADS, class Window, int STAGES> struct SourceRows {
  static constexpr int PLANES = Window::PLANES;
  const T* data;
  RowCursor<Row, PIECE, THREADS, Window::DEPTH, PLANES> cursor;
  int rows_left;
  CpAsyncPipeline<STAGES> pipeline{Row::BYTES};

  DEVICE SourceRows(const T* data, const Stack& stack, const char* stages)
      : data(data), cursor(stack, stack.source, stages), rows_left(stack.own_rows() + Window::R - 1) { grid_dependency_sync_after(cursor.digest()); }

  // `count` says how many stages came before it, or that modulo PLANES. `advance` must follow. It may branch, so MMAs that
  // are to overlap the load's instructions come between the two.
  DEVICE void load(u32 count) {
    cursor.load(pipeline.writing, data, rows_left > 0, count % PLANES);
    pipeline.producer_commit();
  }
  DEVICE void advance(u32 count) { if (count % PLANES == PLANES - 1) cursor.advance(), --rows_left; }
  DEVICE void load(u32 first, u32 end) { NOT_UNROLLED for (u32 count = first; count < end; ++count) load(count), advance(count); }
};

// Likewise for wgrad, where a stage has a row of the input and then one of the gradient. The gradient's rows after the
// block's own are zero.
template <class T, class InputRow, class GradientRow, int PIECE, int THREADS, class Window, int STAGES> struct RowPairs {
  static constexpr int STAGE_BYTES = InputRow::BYTES + GradientRow::BYTES;
  const T *input_data, *gradient_data;
  RowCursor<InputRow, PIECE, THREADS, Window::DEPTH> input;
  RowCursor<GradientRow, PIECE, THREADS, Window::DEPTH> gradient;
  int rows_left;
  CpAsyncPipeline<STAGES> pipeline{STAGE_BYTES};

  DEVICE RowPairs(const WgradParams<T>& p, const char* stages)
      : input_data(p.input), gradient_data(p.gradient), input(p.stack, p.stack.source, stages, blockIdx.z),
        gradient(p.stack, p.stack.result, stages + InputRow::BYTES), rows_left(p.stack.own_rows()) {
    grid_dependency_sync_after(input.digest(), gradient.digest());
    NOT_UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) load(), advance();
  }
  DEVICE void load() {
    input.load(pipeline.writing, input_data, rows_left + Window::R - 1 > 0);
    gradient.load(pipeline.writing, gradient_data, rows_left-- > 0);
    pipeline.producer_commit();
  }
  DEVICE void advance() { input.advance(), gradient.advance(); }
};
}  // namespace conv::strips
