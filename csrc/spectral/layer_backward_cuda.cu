// The fused layer's gradients in one pass. With dz = grad * activation'(z):
//   grad_u = weight^T dz,  grad_weight = dz u^T,  grad_bias = sum dz,  grad_term = dz table^T.
//
// z is recomputed on the tiles of layer_cuda.h, and dz exists only in shared memory. One wave of
// blocks walks through the tiles, each with its own sums for the parameters. A block takes a run of
// a row's pieces at a time: the whole row if there are rows enough to fill the card, so that
// grad_term needs no second pass.
#include "spectral/layer_cuda.h"

namespace fredholm::cuda {
namespace {

template <class T, Cores kCores>
struct LayerBackwardKernel {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 3;

  LayerTiling<T, kCores> tiles;
  Values grad_u;
  Split runs;
  Index jobs, blocks;
  LinearSums<T, kCores> sums;
  Partials<T> grad_term;

  // Puts dz for the channels from o on in its tile, to be read after the next await_tiles. The
  // slots then hold the last step of z, so fetching that step overwrites nothing.
  FH_DEVICE void differentiate(T* dz, LayerSlots<T>& slots, const LayerTile<T, kCores>& tile,
                               int o) const {
    const Layer& layer = tiles.layer;
    tile.load(dz, layer.out, tiles.linear.outputs, o);
    if (layer.activation == Activation::kIdentity) return;
    Patch<T> z = tiles.preactivate(slots, tile, o);
    const int rows = tiles.linear.rows(o);
    if (!tile.occupies(rows)) return;
    activate(z, layer.activation, layer.slope, [&](int i, const Quad<T>&, const Quad<T>& slopes) {
      T* own = own_quad<kCores>(dz, i);
      store_quad(own, tile.masked(times(load_quad(own), slopes), i, rows));
      return slopes;
    });
  }

  FH_DEVICE void add_term_gradient(T* out, bool started, T* dz, const LayerSlots<T>& slots,
                                   const LayerTile<T, kCores>& tile, int o, int step,
                                   int turn) const {
    const Linear<T, kCores>& linear = tiles.linear;
    if (tiles.modes == 0 && step == 0) {
      write_patches<T, kCores>(tile.window({out}, linear.outputs, o),
                               rows_of(own_quad<kCores>(dz, 0), kPitch<T>, 0).fetch(0),
                               /*add=*/false, slots.term);
    }
    const int span = tile.columns.span();
#pragma unroll 1
    for (int r = 0; tiles.modes_in(step) > 0 && r < tile.columns.runs; ++r) {
      turn = add_dots_on<kCores, T>(
          {out + tiles.term_offset(tile, r, step, o), linear.outputs, started},
          {slots.table.data, tiles.table_pitch, tiles.modes_in(step)},
          {dz + r * span, kPitch<T>, linear.rows(o)}, span, turn);
    }
  }

  // A block's place in its walk.
  struct Cursor {
    LayerTile<T, kCores> tile;
    Index job, piece;
    T* grad_term;
    bool sums_started, term_started;
  };
  static_assert(sizeof(Cursor) <= kCursorSize<T> * sizeof(T));

  FH_DEVICE void move(Cursor& cursor, Index block, bool first) const {
    Index job = first ? block : cursor.job;
    const bool same_job = !first && cursor.piece + 1 < runs.end(job % runs.parts);
    if (!first && !same_job) job += blocks;
    Index group = job;
    const Index run = pop_digit(group, runs.parts);
    const Index piece = same_job ? cursor.piece + 1 : runs.begin(run);
    cursor = {tiles.tile(group, piece),
              job,
              piece,
              grad_term[tiles.modes > 0 ? run : 0],
              !first,
              same_job};
  }

  FH_DEVICE void operator()(Index block) const {
    const Linear<T, kCores>& linear = tiles.linear;
    Cursor& cursor = *shared_memory<Cursor>();
    const LayerTile<T, kCores>& tile = cursor.tile;
    T* dz = shared_memory<T>() + kCursorSize<T>;
    LayerSlots<T> slots = tiles.slots(dz + kTileSize<T>);
#pragma unroll 1
    for (bool first = true;; first = false) {
      if (thread_index() == 0) move(cursor, block, first);
      __syncthreads();
      if (cursor.job >= jobs) return;
      slots.input.forget();
      if (tiles.pieces > 1) slots.table.forget();
      for (int o = 0; o < linear.outputs; o += kHeight) {
        differentiate(dz, slots, tile, o);
        // Backwards, because the slots still hold the last step of z.
        for (int step = tiles.steps - 1; step >= 0; --step) {
          tiles.fetch(slots, tile, o, step);
          await_tiles();
          const int i = step * kHeight;
          const bool has_inputs = i < linear.inputs;
          const int turn = has_inputs ? sums.add(linear, tile, block, cursor.sums_started, dz,
                                                 slots.input.data, o, i)
                                      : 0;
          add_term_gradient(cursor.grad_term, cursor.term_started, dz, slots, tile, o, anew(step),
                            turn);
          if (has_inputs && grad_u &&
              linear.add_input_gradient(tile, grad_u, slots.input.data, slots.weights.data, dz, o,
                                        i)) {
            slots.input.forget();
          }
          __syncthreads();
        }
      }
    }
  }
};

template <class T, Cores kCores>
void backward(const LayerBackward& args, Context& context) {
  using Kernel = LayerBackwardKernel<T, kCores>;
  const Layer& layer = args.layer;
  const LayerTiling<T, kCores> tiles(layer);
  const int shared_bytes = bytes_of<T>(kCursorSize<T> + kTileSize<T> + tiles.shared_size());
  const Index wave = wave_size(context, Kernel::kResident, shared_bytes);
  const Index groups = layer.batch * tiles.groups;
  // Runs are long only to spare grad_term its copies. Single pieces balance the load better.
  const Split runs(tiles.pieces, wave / groups, 1, tiles.modes > 0 ? kLongestSum : 1);
  const Index jobs = groups * runs.parts;
  const Index blocks = smaller(jobs, backward_blocks(groups * tiles.pieces, wave));
  const LinearSums<T, kCores> sums(context, tiles.linear, args.grad_weight, args.grad_bias, blocks);
  const Partials<T> grad_term(context, args.grad_term,
                              layer.batch * layer.rows * tiles.modes * layer.out_channels,
                              tiles.modes > 0 ? runs.parts : 1);
  if (!context.ready()) return;

  const Kernel kernel{tiles, args.grad_u, runs, jobs, blocks, sums, grad_term};
  launch(context, On<kCores, Kernel>{kernel}, blocks, shared_bytes);
  reduce(context, {sums.weight, sums.bias, grad_term});
}

}  // namespace

FH_ENTRY_ON_CORES(LayerBackward, backward)

}  // namespace fredholm::cuda
