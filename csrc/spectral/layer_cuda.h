// The tiling of the fused layer, and its pre-activation z = weight u + term + bias on one tile.
//
// A tile is 32 output channels of 128 points (64 in double). Short rows go several to a tile, each
// padded to whole quads so that a thread's four points lie in one row; a long row is cut into
// pieces. The expansion is then only more steps of the same product, with the row's coefficients in
// place of the weights and the table in place of u. It leaves the mirror symmetry unused, which
// keeps a tile's points consecutive in memory.
#pragma once

#include "spectral/args.h"
#include "spectral/linear_cuda.h"

namespace fredholm::cuda {

template <class T, Cores kCores>
struct LayerTile : PointTile<T, kCores> {
  Index row;    // its first row, counted over all samples
  Index first;  // its first node on the axis
};

template <class T>
struct LayerSlots {
  Slot<T> input, weights, table;
  T* term;
};

template <class T, Cores kCores>
struct LayerTiling {
  // What the backward pass leaves of shared memory for the table and the term.
  static constexpr int kRoom =
      kSharedOnAnyCard / sizeof(T) - kCursorSize<T> - 2 * kTileSize<T> - kSquareSize<T>;
  static constexpr int kSkew = 8;  // keeps the coefficients of neighbouring rows in different banks
  // From one mode's coefficients to the next. Tensor cores read four modes at once.
  static constexpr int kModePitch = kCores == Cores::kTensor ? kSquarePitch<T> : kHeight;

  Layer layer;
  Linear<T, kCores> linear;
  Index rows, nodes;     // without a table, a sample is one long row
  Index pieces, groups;  // tiles along a row, and down a sample
  int span, rows_per_tile, reciprocal;
  int modes = 0;
  int chunk = 0;  // modes in shared memory at once
  int table_pitch = 0;
  int term_pitch = 0;  // from one row's coefficients to the next
  int steps;

  explicit LayerTiling(const Layer& l)
      : layer(l),
        linear(l.weight, l.bias, l.in_channels, l.out_channels),
        rows(l.axis.table ? l.rows : 1),
        nodes(l.rows * l.axis.nodes / rows),
        pieces(ceil_div(nodes, kWidth<T>)),
        span(whole_quads(clip(nodes, kWidth<T>))),
        rows_per_tile(clip(rows, kWidth<T> / span)),
        reciprocal(rows_per_tile > 1 ? Columns::reciprocal_of(span) : 0),
        steps(static_cast<int>(ceil_div(l.in_channels, kHeight))) {
    groups = ceil_div(rows, rows_per_tile);
    if (!l.axis.table) return;
    modes = static_cast<int>(l.axis.modes);
    table_pitch = pitch_for<T>(span);
    const int most =
        (kRoom - rows_per_tile * kSkew) / (table_pitch + rows_per_tile * kModePitch) & ~3;
    const Index chunks = ceil_div(modes, most);
    chunk = whole_quads(static_cast<int>(ceil_div(modes, chunks)));
    term_pitch = chunk * kModePitch + kSkew;
    steps = static_cast<int>(larger(steps, chunks));
  }

  // The numbers of shared memory that `slots` uses.
  [[nodiscard]] int shared_size() const {
    return kTileSize<T> + kSquareSize<T> +
           (modes > 0 ? chunk * table_pitch + rows_per_tile * term_pitch : kTileSize<T>);
  }

  [[nodiscard]] FH_DEVICE LayerSlots<T> slots(T* shared) const {
    T* table = shared + kTileSize<T> + kSquareSize<T>;
    return {{shared}, {shared + kTileSize<T>}, {table}, table + chunk * table_pitch};
  }

  // `group` counts over all samples.
  [[nodiscard]] FH_DEVICE LayerTile<T, kCores> tile(Index group, Index piece) const {
    const Index row = pop_digit(group, groups) * rows_per_tile;
    const Index first = piece * kWidth<T>;
    const Columns columns{clip(nodes - first, kWidth<T>), clip(rows - row, rows_per_tile),
                          reciprocal};
    return {{group, row * nodes + first, rows * nodes, columns}, group * rows + row, first};
  }

  [[nodiscard]] FH_DEVICE int modes_in(int step) const { return min(chunk, modes - step * chunk); }

  // Where a step's coefficients for row r of a tile and the channels from o on start.
  [[nodiscard]] FH_DEVICE Index term_offset(const LayerTile<T, kCores>& tile, int r, int step,
                                            int o) const {
    return ((tile.row + r) * modes + step * chunk) * linear.outputs + o;
  }

  // Starts the copies of one step: 32 channels of u, their weights, and a chunk of the table.
  FH_DEVICE void fetch(LayerSlots<T>& slots, const LayerTile<T, kCores>& tile, int o,
                       int step) const {
    if (const int i = step * kHeight; i < linear.inputs) {
      slots.input.fetch(tile, layer.u, linear.inputs, i);
      linear.fetch(slots.weights, o, i);
    }
    if (modes_in(step) > 0 && slots.table.claim(step)) {
      const Axis& axis = layer.axis;
      stage<kWidth<T>>(slots.table.data, table_pitch,
                       Window<T>{axis.table.as<T>() + step * chunk * axis.pitch + tile.first,
                                 axis.pitch,
                                 modes_in(step),
                                 {tile.columns.span()}});
    }
  }

  FH_DEVICE void fetch_term(T* to, const LayerTile<T, kCores>& tile, int o, int step) const {
    if (modes == 0 && step == 0) {
      stage<kWidth<T>>(to, kPitch<T>, tile.window(layer.term, linear.outputs, o));
    }
#pragma unroll 1
    for (int r = 0; modes_in(step) > 0 && r < tile.columns.runs; ++r) {
      stage<kHeight>(to + r * term_pitch, kModePitch,
                     Window<T>{layer.term.as<T>() + term_offset(tile, r, step, o),
                               linear.outputs,
                               modes_in(step),
                               {linear.rows(o)}});
    }
  }

  // z += term^T table, for `depth` modes of `channels` channels.
  FH_DEVICE void expand(Patch<T>& z, const LayerSlots<T>& slots, const LayerTile<T, kCores>& tile,
                        int channels, int depth) const {
    const Columns& columns = tile.columns;
    const Place corner = place<kWidth<T>, kCores>();
    const int own = columns.run(corner.column);
    const auto table = columns_of(slots.table.data, table_pitch, columns.within_run(corner.column));
    if constexpr (kCores == Cores::kTensor) {
      // A warp's lanes share the left factor, so it takes the rows that it meets one by one. NaN in
      // one row's coefficients thus reaches its neighbours, as it has along the other axes.
      const Place warp = warp_place<kWidth<T>>();
      if (depth <= 0 || warp.row >= channels || warp.column >= columns.width()) return;
      const int last = min(columns.run(warp.column + 31), columns.runs - 1);
#pragma unroll 1
      for (int r = columns.run(warp.column); r <= last; ++r) {
        multiply_tf32(z, columns_of(slots.term + r * term_pitch, kModePitch, warp.row), table,
                      depth, r == own && corner.column < columns.width());
      }
    } else {
      multiply(z, columns_of(slots.term + own * term_pitch, kModePitch, corner.row), table,
               tile.occupies(channels) ? depth : 0);
    }
  }

  // This thread's patch of z, for the channels from o on. No thread may still be reading the slots.
  FH_DEVICE Patch<T> preactivate(LayerSlots<T>& slots, const LayerTile<T, kCores>& tile,
                                 int o) const {
    Patch<T> z = linear.biases(o);
    for (int step = 0; step < steps; ++step) {
      if (step > 0) __syncthreads();
      fetch(slots, tile, o, step);
      fetch_term(slots.term, tile, o, step);
      await_tiles();
      linear.apply(z, tile, slots.weights.data, slots.input.data, o, step * kHeight);
      expand(z, slots, tile, linear.rows(o), modes_in(step));
    }
    if (modes == 0) add_patch(z, rows_of(own_quad<kCores>(slots.term, 0), kPitch<T>, 0).fetch(0));
    return z;
  }
};

}  // namespace fredholm::cuda
