// The pointwise network's gradients in one pass. With z = weight1 u + bias1, h = activation(z) and
// dz = activation'(z) * weight2^T grad:
//   grad_weight2 = grad h^T,  grad_weight1 = dz u^T,  grad_u = weight1^T dz.
//
// One wave of blocks walks through tiles of 128 points (64 in double), each block with its own sums
// for the parameters. The hidden layer is recomputed 32 channels at a time. One tile holds h and
// then dz, while activation'(z) waits in registers.
#include "spectral/args.h"
#include "spectral/linear_cuda.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct MlpBackwardKernel {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 3;
  static constexpr int kShared = 3 * kTileSize<T> + kSquareSize<T>;

  Mlp mlp;
  Array grad_u;
  Linear<T> first, second;
  LinearSums<T> first_sums, second_sums;
  Index per_sample, blocks;

  FH_DEVICE void operator()(Index block) const {
    T* hidden = shared_memory<T>();
    Slot<T> weights{hidden + 3 * kTileSize<T>};
    for (Index index = block; index < mlp.batch * per_sample; index += blocks) {
      const auto tile = PointTile<T>::plain(index, per_sample, mlp.points);
      const bool started = index > block;
      Slot<T> input{hidden + kTileSize<T>};
      Slot<T> grad{hidden + 2 * kTileSize<T>};
      for (int h = 0; h < first.outputs; h += kHeight) {
        const int rows = first.rows(h);
        Patch<T> slopes = first.evaluate(tile, mlp.u, input, weights, h);
        if (tile.occupies(rows)) {
          activate(slopes, mlp.activation, mlp.slope,
                   [&](int i, const Quad<T>& values, const Quad<T>& derivatives) {
                     store_quad(own_quad(hidden, i), tile.masked(values, i, rows));
                     return derivatives;
                   });
        }

        Patch<T> dh{};
        for (int o = 0; o < second.outputs; o += kHeight) {
          __syncthreads();
          grad.fetch(tile, mlp.out, second.outputs, o);
          second.fetch(weights, o, h);
          await_tiles();
          second_sums.add(second, tile, block, started, grad.data, hidden, o, h);
          second.pull_back(dh, tile, weights.data, grad.data, o, h);
        }
        __syncthreads();
        FH_UNROLL
        for (int i = 0; i < 4; ++i) {
          store_quad(own_quad(hidden, i), tile.masked(times(dh.rows[i], slopes.rows[i]), i, rows));
        }

        // Backwards, because the slot still holds the last channels of u.
        for (int i = (first.inputs - 1) / kHeight * kHeight; i >= 0; i -= kHeight) {
          __syncthreads();
          input.fetch(tile, mlp.u, first.inputs, i);
          if (grad_u) first.fetch(weights, h, i);
          await_tiles();
          first_sums.add(first, tile, block, started, hidden, input.data, h, i);
          if (grad_u) first.add_input_gradient(tile, grad_u, input, weights.data, hidden, h, i);
        }
      }
    }
  }
};

template <class T>
void backward(const MlpBackward& args, Context& context) {
  using Kernel = MlpBackwardKernel<T>;
  const Mlp& m = args.mlp;
  const int shared_bytes = bytes_of<T>(Kernel::kShared);
  const Index per_sample = ceil_div(m.points, kWidth<T>);
  const Index blocks =
      backward_blocks(m.batch * per_sample, wave_size(context, Kernel::kResident, shared_bytes));
  const Linear<T> first(m.weight1, m.bias1, m.in_channels, m.hidden, 0);
  const Linear<T> second(m.weight2, m.bias2, m.hidden, m.out_channels, 1);
  const LinearSums<T> sums1(context, first, args.grad_weight1, args.grad_bias1, blocks);
  const LinearSums<T> sums2(context, second, args.grad_weight2, args.grad_bias2, blocks);
  if (!context.ready()) return;

  launch(context, Kernel{m, args.grad_u, first, second, sums1, sums2, per_sample, blocks}, blocks,
         shared_bytes);
  reduce(context, {sums1.weight, sums1.bias, sums2.weight, sums2.bias});
}

}  // namespace

FH_ENTRY(MlpBackward, backward)

}  // namespace fredholm::cuda
