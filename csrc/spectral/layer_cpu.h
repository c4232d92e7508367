// The tiling of the fused layer, and its pre-activation z = weight u + term + bias on one tile.
//
// A tile is all channels of about 128 points, which fits L1 beside the weights. Short rows go
// several to a tile. A long row is cut into pieces; on a mirrored axis a piece is a stretch of the
// left half followed by its image, so that it is itself a mirrored row.
#pragma once

#include "cpu/tile.h"
#include "spectral/axis_cpu.h"

namespace fredholm::FH_ISA {

constexpr Index kLayerPoints = 128;

struct LayerTile {
  Index sample, row, rows;
  Index first, length;  // the tile's first node on the axis, and its points per row
  Index start;          // its first point in a channel
  Index split, gap;     // from column `split` on, points lie `gap` further

  [[nodiscard]] Index points() const { return rows * length; }
  [[nodiscard]] Index offset(Index column) const {
    return start + column + (column < split ? 0 : gap);
  }
};

template <class T>
struct LayerTiling {
  const Layer& layer;
  Index nodes, points;
  Index rows_per_tile, pieces, per_sample, count;
  Index width, pitch;  // the most points in a tile, and the pitch of its scratch rows

  explicit LayerTiling(const Layer& l)
      : layer(l),
        nodes(l.axis.nodes),
        points(l.rows * nodes),
        rows_per_tile(smaller(l.rows, larger(1, kLayerPoints / nodes))),
        pieces(nodes <= 3 * kLayerPoints / 2 ? 1 : ceil_div(nodes, kLayerPoints)),
        per_sample(ceil_div(l.rows, rows_per_tile) * pieces),
        count(l.batch * per_sample),
        width(pieces > 1 ? kLayerPoints : rows_per_tile * nodes),
        pitch(tile_pitch<T>(width)) {}

  [[nodiscard]] LayerTile operator[](Index index) const {
    const Index row = index % per_sample / pieces * rows_per_tile;
    const Index done = index % pieces * kLayerPoints;
    const Index length = pieces > 1 ? smaller(kLayerPoints, nodes - done) : nodes;
    const bool mirrored = layer.axis.mirrored;
    const Index first = mirrored ? done / 2 : done;
    return {index / per_sample,
            row,
            smaller(rows_per_tile, layer.rows - row),
            first,
            length,
            row * nodes + first,
            kLayerPoints / 2,
            mirrored ? nodes - done - length : 0};
  }

  [[nodiscard]] Index operations() const {
    return layer.batch * points * layer.out_channels * (layer.in_channels + layer.axis.modes + 16);
  }

  // Calls body(at, in_array, lanes) for each vector of a tile, with its place in scratch and in a
  // (batch, channels, points) array. `lanes` may exceed a vector.
  template <class Body>
  FH_INLINE void for_vectors(const LayerTile& shared, Index channels, const Body& body) const {
    const LayerTile tile = shared;
    const Index stride = points;
    const Index step = pitch;
    const Index total = tile.points();
    for (Index c = 0; c < channels; ++c) {
      const Index base = (tile.sample * channels + c) * stride;
      for (Index j = 0; j < total; j += kLanes<T>)
        body(c * step + j, base + tile.offset(j), total - j);
    }
  }

  void pack(T* to, const T* array, const LayerTile& tile, Index channels) const {
    for_vectors(tile, channels, [=](Index at, Index from, Index lanes) FH_LAMBDA {
      store(to + at, load(array + from, lanes));
    });
  }

  // A tile of an array, without its image.
  [[nodiscard]] Lookahead region(const T* array, const LayerTile& tile, Index channels) const {
    return {array + tile.sample * channels * points + tile.start, channels,
            tile.gap == 0 ? tile.points() : tile.split, points};
  }

  // Where the expansion's coefficients for row r of a tile start.
  [[nodiscard]] Index term_offset(const LayerTile& tile, Index r) const {
    return (tile.sample * layer.rows + tile.row + r) * layer.axis.modes * layer.out_channels;
  }

  // Fills z from the packed u. Meanwhile it prefetches this tile of layer.out and the `next` tile
  // of u: a tile has too many short streams for the processor to follow by itself.
  void preactivate(T* z, const T* u, const LayerTile& tile, const LayerTile& next) const {
    const Index channels = layer.out_channels;
    const Index total = tile.points();
    const Index step = pitch;
    if (layer.axis.table) {
      for (Index c = 0; total % kLanes<T> != 0 && c < channels; ++c) {
        store(z + c * step + total - total % kLanes<T>, Vec<T>{});
      }
      for (Index r = 0; r < tile.rows; ++r) {
        expand_rows(layer.axis, tile.first, half_length(layer.axis, tile.length), tile.length,
                    channels, layer.term.as<T>() + term_offset(tile, r), 1, channels,
                    z + r * tile.length, step);
      }
    } else {
      pack(z, layer.term.as<T>(), tile, channels);
    }
    const T* bias = layer.bias.as<T>();
    const Index stride = points;
    const T* ahead = layer.u.as<T>() + next.sample * layer.in_channels * stride;
    const T* out = layer.out.as<T>() + tile.sample * channels * stride;
    const Factors<T> product{
        layer.in_channels, layer.weight.as<T>(), layer.in_channels, 1, u, step};
    gemm(channels, total, product, [=](Index c, Index j, Vec<T> v) FH_LAMBDA {
      store(z + c * step + j, v + load(z + c * step + j) + bias[c]);
      if (j % (64 / sizeof(T)) == 0) {
        prefetch(out + c * stride + tile.offset(j));
        prefetch(ahead + c * stride + next.offset(j));
      }
    });
  }
};

}  // namespace fredholm::FH_ISA
