// The pointwise network's gradients in one pass. With z = weight1 u + bias1, h = activation(z) and
// dz = activation'(z) * weight2^T grad:
//   grad_weight2 = grad h^T,  grad_weight1 = dz u^T,  grad_u = weight1^T dz.
//
// One wave of blocks walks through tiles of 128 points (64 in double), each block with its own sums
// for the parameters. The hidden layer is recomputed 32 channels at a time, into one tile for h
// and one for dz. If u and grad are both wide there is no room for a fourth tile: h then takes the
// place of u, which is fetched again.
#include <utility>

#include "spectral/args.h"
#include "spectral/linear_cuda.h"

namespace fredholm::cuda {
namespace {

// Where the tiles start in shared memory. Those of u and grad have only the rows that they need.
template <class T>
struct Layout {
  static constexpr int kWeights = kCursorSize<T>;
  static constexpr int kDz = kWeights + kSquareSize<T>;
  static constexpr int kHidden = kDz + kTileSize<T>;
  static constexpr int kGrad = kHidden + kTileSize<T>;
  int input, size;

  explicit Layout(const Mlp& m)
      : input(kGrad + whole_quads(clip(m.out_channels, kHeight)) * kPitch<T>),
        size(input + whole_quads(clip(m.in_channels, kHeight)) * kPitch<T>) {
    if (bytes_of<T>(size) > kSharedOnAnyCard) size = std::exchange(input, kHidden);
  }

  [[nodiscard]] FH_DEVICE bool crowded() const { return input == kHidden; }
};

template <class T, Cores kCores>
struct MlpBackwardKernel {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 3;

  Layout<T> layout;
  Mlp mlp;
  Values grad_u;
  Linear<T, kCores> first, second;
  LinearSums<T, kCores> first_sums, second_sums;
  Index per_sample, blocks;

  struct Cursor {
    PointTile<T, kCores> tile;
    Index index;
    bool started;
  };
  static_assert(sizeof(Cursor) <= kCursorSize<T> * sizeof(T));

  struct Slots {
    T* hidden;
    T* dz;
    Slot<T> input, grad, weights;
  };

  // Puts h and dz for the hidden channels from `h` on in their tiles.
  FH_DEVICE void differentiate(Slots& slots, const PointTile<T, kCores>& tile, int h) const {
    Patch<T> dh{};
    for (int o = 0; o < second.outputs; o += kHeight) {
      __syncthreads();
      slots.grad.fetch(tile, mlp.out, second.outputs, o);
      second.fetch(slots.weights, o, h);
      if (o == 0) slots.input.fetch(tile, mlp.u, first.inputs, 0);  // to wait for both at once
      await_tiles();
      second.pull_back(dh, tile, slots.weights.data, slots.grad.data, o, h);
    }
    put_patch(own_quad<kCores>(slots.dz, 0), kPitch<T>, dh);
    Patch<T> z = first.evaluate(tile, mlp.u, slots.input, slots.weights, h);
    if (layout.crowded()) {
      __syncthreads();
      slots.input.forget();
    }
    const int rows = first.rows(h);
    if (!tile.occupies(rows)) return;
    activate(z, mlp.activation, mlp.slope,
             [&](int i, const Quad<T>& values, const Quad<T>& slopes) {
               T* dz = own_quad<kCores>(slots.dz, i);
               store_quad(dz, tile.masked(times(load_quad(dz), slopes), i, rows));
               store_quad(own_quad<kCores>(slots.hidden, i), tile.masked(values, i, rows));
               return values;
             });
  }

  // Both loops run backwards, because the slots still hold the last channels.
  FH_DEVICE void add_gradients(Slots& slots, const Cursor& cursor, Index block, int h) const {
    const PointTile<T, kCores>& tile = cursor.tile;
    for (int o = (second.outputs - 1) & -kHeight; o >= 0; o -= kHeight) {
      slots.grad.fetch(tile, mlp.out, second.outputs, o);
      await_tiles();
      second_sums.add(second, tile, block, cursor.started, slots.grad.data, slots.hidden, o, h);
      __syncthreads();
    }
    for (int i = (first.inputs - 1) & -kHeight; i >= 0; i -= kHeight) {
      slots.input.fetch(tile, mlp.u, first.inputs, i);
      first.fetch(slots.weights, h, i);
      await_tiles();
      first_sums.add(first, tile, block, cursor.started, slots.dz, slots.input.data, h, i);
      if (grad_u &&
          first.add_input_gradient(tile, grad_u, slots.hidden, slots.weights.data, slots.dz, h,
                                   i) &&
          layout.crowded()) {
        slots.input.forget();
      }
      if (i > 0) __syncthreads();
    }
  }

  FH_DEVICE void operator()(Index block) const {
    Cursor& cursor = *shared_memory<Cursor>();
    T* shared = shared_memory<T>();
    Slots slots{shared + Layout<T>::kHidden,
                shared + Layout<T>::kDz,
                {shared + layout.input},
                {shared + Layout<T>::kGrad},
                {shared + Layout<T>::kWeights}};
    if (thread_index() == 0) cursor.index = block - blocks;
    while (true) {
      __syncthreads();
      if (thread_index() == 0) {
        const Index index = cursor.index + blocks;
        cursor = {PointTile<T, kCores>::plain(index, per_sample, mlp.points), index,
                  index >= blocks};
      }
      __syncthreads();
      if (cursor.tile.sample >= mlp.batch) return;
      slots.input.forget();
      slots.grad.forget();
      for (int h = 0; h < first.outputs; h += kHeight) {
        differentiate(slots, cursor.tile, h);
        add_gradients(slots, cursor, block, h);
      }
    }
  }
};

template <class T, Cores kCores>
void backward(const MlpBackward& args, Context& context) {
  using Kernel = MlpBackwardKernel<T, kCores>;
  const Mlp& m = args.mlp;
  const Layout<T> layout(m);
  const int shared_bytes = bytes_of<T>(layout.size);
  const Index per_sample = ceil_div(m.points, kWidth<T>);
  const Index blocks =
      backward_blocks(m.batch * per_sample, wave_size(context, Kernel::kResident, shared_bytes));
  const Linear<T, kCores> first(m.weight1, m.bias1, m.in_channels, m.hidden, 0);
  const Linear<T, kCores> second(m.weight2, m.bias2, m.hidden, m.out_channels, 1);
  const LinearSums<T, kCores> sums1(context, first, args.grad_weight1, args.grad_bias1, blocks);
  const LinearSums<T, kCores> sums2(context, second, args.grad_weight2, args.grad_bias2, blocks);
  if (!context.ready()) return;

  const Kernel kernel{layout, m, args.grad_u, first, second, sums1, sums2, per_sample, blocks};
  launch(context, On<kCores, Kernel>{kernel}, blocks, shared_bytes);
  reduce(context, {sums1.weight, sums1.bias, sums2.weight, sums2.bias});
}

}  // namespace

FH_ENTRY_ON_CORES(MlpBackward, backward)

}  // namespace fredholm::cuda
