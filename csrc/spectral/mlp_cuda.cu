// out = weight2 activation(weight1 u + bias1) + bias2 at every point: lifting and projection.
//
// A block takes 128 points (64 in double). The hidden layer exists only in shared memory, as a
// panel of 64 channels. A wider one is several panels, each of which adds its share to out while
// that is still in L2, so nothing is computed twice.
#include "spectral/args.h"
#include "spectral/linear_cuda.h"

namespace fredholm::cuda {
namespace {

constexpr int kPanel = 2 * kHeight;

template <class T, Cores kCores>
struct MlpKernel {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = sizeof(T) == 4 ? 4 : 3;
  static constexpr int kShared = kTileSize<T> + kSquareSize<T> + kPanel * kPitch<T>;

  Mlp mlp;
  Linear<T, kCores> first, second;
  Index per_sample;

  FH_DEVICE void operator()(Index block) const {
    const auto tile = PointTile<T, kCores>::plain(block, per_sample, mlp.points);
    Slot<T> input{shared_memory<T>()};
    Slot<T> weights{input.data + kTileSize<T>};
    T* panel = weights.data + kSquareSize<T>;
    for (int begin = 0; begin < first.outputs; begin += kPanel) {
      const int end = min(begin + kPanel, first.outputs);
#pragma unroll 1
      for (int h = begin; h < end; h += kHeight) {
        Patch<T> z = first.evaluate(tile, mlp.u, input, weights, h);
        if (!tile.occupies(first.rows(h))) continue;
        activate(z, mlp.activation, mlp.slope, [&](int i, const Quad<T>& values, const Quad<T>&) {
          store_quad(own_quad<kCores>(panel, h - begin + i), tile.masked(values, i, first.rows(h)));
          return values;
        });
      }
      for (int o = 0; o < second.outputs; o += kHeight) {
        Patch<T> y = begin == 0 ? second.biases(o) : Patch<T>{};
#pragma unroll 1
        for (int h = begin; h < end; h += kHeight) {
          __syncthreads();
          second.fetch(weights, o, h);
          await_tiles();
          second.apply(y, tile, weights.data, panel + (h - begin) * kPitch<T>, o, h);
        }
        if (tile.store(mlp.out, second.outputs, o, y, begin > 0, input.data)) input.forget();
      }
    }
  }
};

template <class T, Cores kCores>
void forward(const Mlp& m, Context& context) {
  using Kernel = MlpKernel<T, kCores>;
  const Kernel kernel{m,
                      {m.weight1, m.bias1, m.in_channels, m.hidden, 0},
                      {m.weight2, m.bias2, m.hidden, m.out_channels, 1},
                      ceil_div(m.points, kWidth<T>)};
  launch(context, On<kCores, Kernel>{kernel}, m.batch * kernel.per_sample,
         bytes_of<T>(Kernel::kShared));
}

}  // namespace

FH_ENTRY_ON_CORES(Mlp, forward)

}  // namespace fredholm::cuda
