// out = activation(weight u + term + bias) in one pass: u is read once, out is written once, and
// the term is expanded along the last axis inside the tile. layer_cuda.h has the tiling.
//
// A block takes one tile. The blocks for the other output channels of the same points come next in
// the grid, so they find u in L2.
#include "spectral/layer_cuda.h"

namespace fredholm::cuda {
namespace {

template <class T, Cores kCores>
struct LayerKernel {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = kIsSm80 && kCores == Cores::kTensor ? 2 : 4;

  LayerTiling<T, kCores> tiles;
  Index channel_tiles;

  FH_DEVICE void operator()(Index block) const {
    const int o = static_cast<int>(pop_digit(block, channel_tiles)) * kHeight;
    const Index piece = pop_digit(block, tiles.pieces);
    const LayerTile<T, kCores> tile = tiles.tile(block, piece);
    LayerSlots<T> slots = tiles.slots(shared_memory<T>());
    Patch<T> z = tiles.preactivate(slots, tile, o);
    const Layer& layer = tiles.layer;
    if (tile.occupies(tiles.linear.rows(o))) {
      activate(z, layer.activation, layer.slope,
               [](int, const Quad<T>& values, const Quad<T>&) { return values; });
    }
    tile.store(layer.out, tiles.linear.outputs, o, z, /*add=*/false, slots.input.data);
  }
};

template <class T, Cores kCores>
void forward(const Layer& layer, Context& context) {
  using Kernel = LayerKernel<T, kCores>;
  const LayerTiling<T, kCores> tiles(layer);
  const Index channel_tiles = ceil_div(layer.out_channels, kHeight);
  launch(context, On<kCores, Kernel>{Kernel{tiles, channel_tiles}},
         layer.batch * tiles.groups * tiles.pieces * channel_tiles,
         bytes_of<T>(tiles.shared_size()));
}

}  // namespace

FH_ENTRY_ON_CORES(Layer, forward)

}  // namespace fredholm::cuda
