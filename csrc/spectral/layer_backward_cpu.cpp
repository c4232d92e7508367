// The fused layer's gradients in one pass. With dz = grad * activation'(z):
//   grad_u = weight^T dz,  grad_weight = dz u^T,  grad_bias = sum dz,  grad_term = dz table^T.
//
// z is recomputed tile by tile, so the forward pass keeps nothing but its inputs. The last three
// gradients sum over points, and share one transposed copy of dz whose vectors run over channels.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "spectral/layer_cpu.h"
#include "spectral/tail_cpu.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
struct Backward {
  const LayerBackward& args;
  Tail tail, grad_tail;  // of a block
  const Layer& layer = args.layer;
  LayerTiling<T> tiles{layer};
  Index padded = round_up(layer.out_channels, kLanes<T>);
  Index term_row = layer.axis.modes * layer.out_channels;

  void differentiate(T* dz, const T* u, const LayerTile& tile, const LayerTile& next) const {
    const T* grad = layer.out.as<T>();
    if (layer.activation == Activation::kIdentity) {
      return tiles.pack(dz, grad, tile, layer.out_channels);
    }
    tiles.preactivate(dz, u, tile, next);
    VectorActivations<T>::choose(layer.activation, layer.slope, [&](auto activate) {
      tiles.for_vectors(tile, layer.out_channels, [=](Index at, Index from, Index lanes) FH_LAMBDA {
        store(dz + at, activate(load(dz + at)).derivative * load(grad + from, lanes));
      });
    });
  }

  // Adds `skipped`, if there is one. Also prefetches the gradient of the next tile.
  void input_gradient(const T* dz, const T* skipped, const LayerTile& tile,
                      const LayerTile& next) const {
    const Index stride = tiles.points;
    const Index total = tile.points();
    T* out = args.grad_u.as<T>() + tile.sample * layer.in_channels * stride;
    const T* ahead = layer.out.as<T>() + next.sample * layer.out_channels * stride;
    const Factors<T> product{layer.out_channels, layer.weight.as<T>(), 1, layer.in_channels, dz,
                             tiles.pitch};
    const Index pitch = tiles.pitch;
    gemm(layer.in_channels, total, product, [=](Index c, Index j, Vec<T> v) FH_LAMBDA {
      if (skipped != nullptr) v += load(skipped + c * pitch + j);
      store(out + c * stride + tile.offset(j), v, total - j);
      if (j % (64 / sizeof(T)) == 0) prefetch(ahead + c * stride + next.offset(j));
    });
  }

  // Adds one row of a tile to its coefficients' gradient. It folds `dz`, (length, padded), in
  // place.
  void term_gradient(T* out, T* dz, T* differences, const LayerTile& tile, bool add,
                     Lookahead& ahead) const {
    const Index half = half_length(layer.axis, tile.length);
    if (layer.axis.mirrored) {
      fold(dz, differences, padded, dz, dz + (tile.length - 1) * padded, padded, half, padded);
    }
    project_folded(layer.axis, tile.first, half, dz, differences, padded, layer.out_channels, out,
                   layer.out_channels, add, ahead, ahead);
  }

  void run(Context& context) const {
    const int workers = count_workers(context, tiles.count, 3 * tiles.operations());
    // A row of ones below u makes the bias's gradient one more row of the weight's.
    const Index inputs = layer.in_channels + 1;
    const PerWorker<T> packed(context, workers, inputs * tiles.pitch);
    const PerWorker<T> wide(context, workers, layer.out_channels * tiles.pitch);
    const PerWorker<T> tall(context, workers, (tiles.width + (tiles.width + 1) / 2) * padded);
    const PerWorker<T> shared_rows(context, workers, term_row);
    const TileTail<T> rest(tail, tiles);
    const bool is_block = static_cast<bool>(tail.weight1);
    const PerWorker<T> scratch(context, workers, is_block ? rest.scratch_size() : 0);
    const PerWorker<T> skips(context, workers, is_block ? layer.in_channels * tiles.pitch : 0);
    const LongSums<T> sums(context, workers, inputs * padded + (is_block ? rest.sums_size() : 0));
    auto* shared_offsets = context.take<Index>(workers);
    if (!context.ready()) return;

    T* grad_term = args.grad_term.as<T>();
    parallel_for(context, workers, tiles.count, [&](int worker, Index begin, Index end) {
      T* u = packed[worker];
      T* dz = wide[worker];
      T* transposed = tall[worker];
      T* grad_weight = sums.start(worker);
      for (Index j = 0; j < tiles.width; ++j) u[layer.in_channels * tiles.pitch + j] = 1;
      // A row that the previous worker began is summed apart and added at the end.
      const Index shared_end = round_up(begin, tiles.pieces);
      shared_offsets[worker] = begin < shared_end ? tiles.term_offset(tiles[begin], 0) : -1;
      for (Index index = begin; index < end && !context.interrupted.after(index); ++index) {
        const LayerTile tile = tiles[index];
        const LayerTile next = tiles[smaller(index + 1, end - 1)];
        tiles.pack(u, layer.u.as<T>(), tile, layer.in_channels);
        if (is_block) {
          tiles.preactivate(dz, u, tile, next);
          rest.backward(scratch[worker], u, dz, skips[worker], grad_weight + inputs * padded, tile);
        } else {
          differentiate(dz, u, tile, next);
        }
        transpose(transposed, padded, dz, tiles.pitch, layer.out_channels, tile.points(), kPadded);
        Lookahead ahead =
            args.grad_u ? tiles.region(args.grad_u.as<T>(), tile, layer.in_channels) : Lookahead{};
        gemm_into(
            grad_weight, padded, inputs, padded,
            FetchingFactors<T>{{tile.points(), u, tiles.pitch, 1, transposed, padded}, &ahead},
            kAdd);
        // Without an activation, nothing has asked for the next tile of u yet.
        ahead = layer.activation == Activation::kIdentity && !is_block
                    ? tiles.region(layer.u.as<T>(), next, layer.in_channels)
                    : Lookahead{};
        sums.tile_done(worker, end - 1 - index);
        if (args.grad_u) input_gradient(dz, is_block ? skips[worker] : nullptr, tile, next);
        if (!layer.axis.table) {
          tiles.for_vectors(tile, layer.out_channels,
                            [=](Index at, Index to, Index lanes)
                                FH_LAMBDA { store(grad_term + to, load(dz + at), lanes); });
          continue;
        }
        for (Index r = 0; r < tile.rows; ++r) {
          T* out =
              index < shared_end ? shared_rows[worker] : grad_term + tiles.term_offset(tile, r);
          term_gradient(out, transposed + r * tile.length * padded,
                        transposed + tiles.width * padded, tile, tile.first > 0 && index > begin,
                        ahead);
        }
      }
    });
    for (int worker = 0; worker < workers; ++worker) {
      if (shared_offsets[worker] < 0) continue;
      for (Index i = 0; i < term_row; ++i)
        grad_term[shared_offsets[worker] + i] += shared_rows[worker][i];
    }
    sums.read(args.grad_weight.as<T>(), 0, layer.out_channels, 1, layer.in_channels, padded);
    sums.read(args.grad_bias.as<T>(), layer.in_channels * padded, layer.out_channels, 1, 1, 0);
    if (is_block) rest.read(sums, inputs * padded, grad_tail);
  }
};

template <class T>
void backward(const LayerBackward& args, Context& context) {
  Backward<T>{args, {}, {}}.run(context);
}

template <class T>
void block_backward(const LayerBlockBackward& args, Context& context) {
  Backward<T>{args.head, args.tail, args.grad_tail}.run(context);
}

}  // namespace

FH_ENTRY(LayerBackward, backward)
FH_ENTRY(LayerBlockBackward, block_backward)

}  // namespace fredholm::FH_ISA
