// out = activation(weight u + term + bias) in one pass: u is read once, out is written once, and
// the term is expanded along the last axis inside the tile. layer_cpu.h has the tiling.
#include "spectral/layer_cpu.h"

#include "cpu/math.h"
#include "cpu/parallel.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
void forward(const Layer& layer, Context& context) {
  const LayerTiling<T> tiles(layer);
  const int workers = count_workers(context, tiles.count, tiles.operations());
  const PerWorker<T> inputs(context, workers, layer.in_channels * tiles.pitch);
  const PerWorker<T> sums(context, workers, layer.out_channels * tiles.pitch);
  if (!context.ready()) return;

  parallel_for(context, workers, tiles.count, [&](int worker, Index begin, Index end) {
    T* u = inputs[worker];
    T* z = sums[worker];
    T* out = layer.out.as<T>();
    for (Index index = begin; index < end; ++index) {
      const LayerTile tile = tiles[index];
      tiles.pack(u, layer.u.as<T>(), tile, layer.in_channels);
      tiles.preactivate(z, u, tile, tiles[smaller(index + 1, end - 1)]);
      VectorActivations<T>::choose(layer.activation, layer.slope, [&](auto activate) {
        tiles.for_vectors(tile, layer.out_channels, [=](Index at, Index to, Index lanes) FH_LAMBDA {
          store(out + to, activate(load(z + at)).value, lanes);
        });
      });
    }
  });
}

}  // namespace

FH_ENTRY(Layer, forward)

}  // namespace fredholm::FH_ISA
