// out = activation(weight u + term + bias) in one pass: u is read once, out is written once, and
// the term is expanded along the last axis inside the tile. layer_cpu.h has the tiling.
#include "spectral/layer_cpu.h"

#include "cpu/math.h"
#include "cpu/parallel.h"
#include "spectral/tail_cpu.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
void forward_with(const Layer& layer, const Tail& tail, Context& context) {
  const LayerTiling<T> tiles(layer);
  const TileTail<T> rest(tail, tiles);
  const int workers = count_workers(context, tiles.count, tiles.operations());
  const PerWorker<T> inputs(context, workers, layer.in_channels * tiles.pitch);
  const PerWorker<T> sums(context, workers, layer.out_channels * tiles.pitch);
  const PerWorker<T> scratch(context, workers, tail.weight1 ? rest.scratch_size() : 0);
  if (!context.ready()) return;

  parallel_for(context, workers, tiles.count, [&](int worker, Index begin, Index end) {
    T* u = inputs[worker];
    T* z = sums[worker];
    T* out = layer.out.as<T>();
    for (Index index = begin; index < end && !context.interrupted.after(index); ++index) {
      const LayerTile tile = tiles[index];
      tiles.pack(u, layer.u.as<T>(), tile, layer.in_channels);
      tiles.preactivate(z, u, tile, tiles[smaller(index + 1, end - 1)]);
      if (tail.weight1) {
        rest.forward(scratch[worker], u, z, tile);
        continue;
      }
      VectorActivations<T>::choose(layer.activation, layer.slope, [&](auto activate) {
        tiles.for_vectors(tile, layer.out_channels, [=](Index at, Index to, Index lanes) FH_LAMBDA {
          store(out + to, activate(load(z + at)).value, lanes);
        });
      });
    }
  });
}

template <class T>
void forward(const Layer& layer, Context& context) {
  forward_with<T>(layer, {}, context);
}

template <class T>
void block(const LayerBlock& args, Context& context) {
  forward_with<T>(args.layer, args.tail, context);
}

}  // namespace

FH_ENTRY(Layer, forward)
FH_ENTRY(LayerBlock, block)

}  // namespace fredholm::FH_ISA
