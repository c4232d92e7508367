// A tile of pairs, and the network's stages on it: what the forward and backward sums share.
//
// A tile is a list of 48 pairs, so all pairs, a causal triangle and a graph fill it equally well.
// Each pair is a row and vectors run along the features, which makes a gather a plain load.
#pragma once

#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "integral/args.h"

namespace fredholm::FH_ISA {

constexpr Index kPairs = 48;

template <class T>
struct PairTile {
  Index sample = 0;
  Index count = 0;
  Index next_edge = 0;
  Index queries[kPairs];
  Index sources[kPairs];
  Index edges[kPairs];
  T factors[kPairs];

  // Calls body(i, begin, end) for each run of pairs with one query.
  template <class Body>
  FH_INLINE void for_runs(const Body& body) const {
    for (Index begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && queries[end] == queries[begin]) ++end;
      body(queries[begin], begin, end);
    }
  }

  // Adds query i's pairs, except those of factor 0, and calls full() whenever the tile is.
  template <class Full>
  FH_INLINE void add_query(const Pairs& pairs, Index i, const Full& full) {
    const Index end = pairs.first_edge(i + 1);
    for (Index edge = pairs.first_edge(i); edge < end; ++edge) {
      const Index j = pairs.source(i, edge);
      const T factor = pairs.factor<T>(sample, i, j, edge);
      queries[count] = i;
      sources[count] = j;
      edges[count] = edge;
      factors[count] = factor;
      count += factor != 0 ? 1 : 0;
      next_edge = edge + 1;
      if (count == kPairs) finish(full);
    }
  }

  template <class Full>
  FH_INLINE void finish(const Full& full) {
    if (count > 0) full();
    count = 0;
  }
};

// to[0 : count] += from[0 : count], where `from` may be read up to a whole vector.
template <class T>
FH_INLINE void add_row(T* to, const T* from, Index count) {
  for (Index c = 0; c < count; c += kLanes<T>) {
    store(to + c, load(to + c, count - c) + load(from + c), count - c);
  }
}

// A sum for one query at a time. It moves to the result every few runs, so that a query with very
// many sources still adds numbers of like size.
template <class T>
class QuerySum {
 public:
  QuerySum(T* scratch, Index rows, Index columns)
      : recent_(scratch), rows_(rows), columns_(columns) {
    clear(recent_, rows * pitch(columns));
  }

  static Index pitch(Index columns) { return round_up(columns, 16); }

  // Where to add the next run of the query whose result is `out`.
  T* for_result(T* out) {
    if (out != out_ || ++runs_ == 32) flush();
    out_ = out;
    return recent_;
  }

  void flush() {
    for (Index r = 0; out_ != nullptr && r < rows_; ++r) {
      add_row(out_ + r * columns_, recent_ + r * pitch(columns_), columns_);
    }
    clear(recent_, rows_ * pitch(columns_));
    out_ = nullptr;
    runs_ = 0;
  }

 private:
  T* recent_;
  Index rows_, columns_;
  T* out_ = nullptr;
  int runs_ = 0;
};

// Rows that a graph scatters over memory. The activations ask for one per pair while they compute.
template <class T>
struct FarRows {
  const T* data = nullptr;
  Index width = 0;
  const Index* rows = nullptr;
  Index count = 0;

  FH_INLINE void fetch(Index p) const {
    if (p < count) prefetch_row(data + rows[p] * width, width);
  }
};

// Each stage's activations on a tile. A column of ones after them stands for the next stage's bias.
template <class T>
struct StageTiles {
  static constexpr Index L = kLanes<T>;

  const Network& net;
  Index pitches[kMaxStages] = {};
  T* values[kMaxStages] = {};
  T* slopes[kMaxStages] = {};  // the activations' derivatives, for backward; not of the identity

  static Index size(const Network& net) {
    Index total = 0;
    for (int l = 0; l < net.count; ++l) total += kPairs * tile_pitch<T>(net.stages[l].padded + 1);
    return total;
  }

  StageTiles(const Network& network, T* scratch, bool with_slopes) : net(network) {
    for (int l = 0; l < net.count; ++l) {
      pitches[l] = tile_pitch<T>(net.stages[l].padded + 1);
      values[l] = scratch;
      slopes[l] = with_slopes ? scratch + size(net) : nullptr;
      for (Index p = 0; p < kPairs; ++p) scratch[p * pitches[l] + net.stages[l].padded] = 1;
      scratch += kPairs * pitches[l];
    }
  }

  [[nodiscard]] const T* source_values(const PairTile<T>& tile, Index p) const {
    return net.values.as<T>() +
           (tile.sample * net.pairs.sources + tile.sources[p]) * net.values_per_source();
  }

  // scaled[p, g] = factor_p values[j_p, g], for sums that are not per feature.
  void scale_values(T* scaled, Index pitch, const PairTile<T>& tile) const {
    for (Index p = 0; p < tile.count; ++p) {
      const T* from = source_values(tile, p);
      for (Index g = 0; g < net.groups; g += L) {
        store(scaled + p * pitch + g, tile.factors[p] * load(from + g, net.groups - g));
      }
    }
  }

  // `later` is fetched on the way, and so is the next tile's input.
  void evaluate(const PairTile<T>& tile, const FarRows<T>& later = {}) const {
    const Pairs& pairs = net.pairs;
    FarRows<T> next;
    if (pairs.offsets) {
      const Index width = net.stages[net.entry()].width;
      next = {net.source_part.as<T>() + tile.sample * pairs.sources * width, width,
              pairs.indices.as<Index>() + tile.next_edge, pairs.edges - tile.next_edge};
    }
    const int entry = net.entry();
    gather(tile);
    if (entry > 0) add_edge_values(tile);
    activate(entry, tile.count, next);
    for (int l = entry + 1; l < net.count; ++l) {
      const StageMap map = net.stages[l].map;
      if (map == StageMap::kDense) {
        gemm(tile.count, net.stages[l].padded, product(l),
             [z = values[l], pitch = pitches[l]](Index p, Index c, Vec<T> v)
                 FH_LAMBDA { store(z + p * pitch + c, v); });
      }
      if (map == StageMap::kScale) scale(l, tile.count);
      if (map == StageMap::kNorm) normalise(l, tile.count);
      activate(l, tile.count, l == entry + 1 ? later : FarRows<T>{});
    }
  }

 private:
  [[nodiscard]] Factors<T> product(int l) const {
    return {net.stages[l - 1].padded + 1, values[l - 1],       pitches[l - 1], 1,
            net.stages[l].weight.as<T>(), net.stages[l].padded};
  }

  // The product passes over the padding, which is most of a few features.
  void add_edge_values(const PairTile<T>& tile) const {
    const Index width = net.stages[0].width;
    for (Index p = 0; p < tile.count; ++p) {
      const T* row = net.edge_values.as<T>() + net.edge_row(tile.sample, tile.edges[p]);
      pack(values[0] + p * pitches[0], 0, row, 0, 1, width);
    }
    Factors<T> factors = product(1);
    const T* bias = factors.b + net.stages[0].padded * net.stages[1].padded;
    factors.depth = width;
    gemm(tile.count, net.stages[1].padded, factors,
         [bias, z = values[1], pitch = pitches[1]](Index p, Index c, Vec<T> v) FH_LAMBDA {
           store(z + p * pitch + c, load(z + p * pitch + c) + (v + load(bias + c)));
         });
  }

  void scale(int l, Index count) const {
    const Index padded = net.stages[l].padded;
    const T* gain = net.stages[l].weight.as<T>();
    for (Index p = 0; p < count; ++p) {
      const T* from = values[l - 1] + p * pitches[l];
      T* to = values[l] + p * pitches[l];
      for (Index c = 0; c < padded; c += L)
        store(to + c, load(from + c) * load(gain + c) + load(gain + padded + c));
    }
  }

  // Its slopes are the reciprocal of the deviation. Each step runs over all pairs, which hides the
  // latency of their sums.
  void normalise(int l, Index count) const {
    const Index width = net.stages[l].width;
    const Index padded = net.stages[l].padded;
    const Index pitch = pitches[l];
    const T share = T(1) / static_cast<T>(width);
    T* const to = values[l];
    alignas(64) T moments[kPairs] = {};
    for (Index p = 0; p < count; ++p) {
      Vec<T> sum{};
      for (Index c = 0; c < width; c += L) sum += load(values[l - 1] + p * pitch + c, width - c);
      moments[p] = sum_lanes<T>(sum) * share;
    }
    for (Index p = 0; p < count; ++p) {
      const T* from = values[l - 1] + p * pitch;
      Vec<T> squares{};
      for (Index c = 0; c < padded; c += L) {
        Vec<T> gap = load(from + c) - moments[p];
        if (c + L > width) gap = first_lanes<T>(width - c) ? gap : Vec<T>{};
        store(to + p * pitch + c, gap);
        squares += gap * gap;
      }
      moments[p] = sum_lanes<T>(squares) * share + static_cast<T>(net.stages[l].slope);
    }
    for (Index p = 0; p < count; p += L)
      store(moments + p, T(1) / Math<T>::sqrt(load(moments + p)));
    for (Index p = 0; p < count; ++p) {
      for (Index at = p * pitch; at < p * pitch + padded; at += L) {
        store(to + at, load(to + at) * moments[p]);
        if (slopes[l] != nullptr) store(slopes[l] + at, broadcast(moments[p]));
      }
    }
  }

  void gather(const PairTile<T>& tile) const {
    const int l = net.entry();
    const Index width = net.stages[l].width;
    const Index padded = net.stages[l].padded;
    const T* queries = net.query_part.as<T>() + tile.sample * net.pairs.queries * width;
    const T* sources = net.source_part.as<T>() + tile.sample * net.pairs.sources * width;
    for (Index p = 0; p < tile.count; ++p) {
      const T* own = queries + tile.queries[p] * width;
      const T* other = sources + tile.sources[p] * width;
      T* z = values[l] + p * pitches[l];
      prefetch(source_values(tile, p));
      Index c = 0;
      for (; c + L <= width; c += L) store(z + c, load(own + c) + load(other + c));
      for (; c < padded; c += L) {
        const Index lanes = larger(0, width - c);
        store(z + c, load(own + c, lanes) + load(other + c, lanes));
      }
    }
  }

  void activate(int l, Index count, FarRows<T> far) const {
    const Stage& stage = net.stages[l];
    if (stage.activation == Activation::kIdentity) {
      for (Index p = 0; p < count; ++p) far.fetch(p);
      return;
    }
    VectorActivations<T>::choose(stage.activation, stage.slope, [&](auto function) {
      const auto each = [count, far, pitch = pitches[l], width = stage.padded](auto body)
                            FH_LAMBDA {
                              for (Index p = 0, row = 0; p < count; ++p, row += pitch) {
                                far.fetch(p);
                                for (Index at = row; at < row + width; at += L) body(at);
                              }
                            };
      T* z = values[l];
      T* slope = slopes[l];
      if (slope == nullptr) {
        return each([=](Index at) FH_LAMBDA { store(z + at, function(load(z + at)).value); });
      }
      each([=](Index at) FH_LAMBDA {
        const auto result = function(load(z + at));
        store(z + at, result.value);
        store(slope + at, result.derivative);
      });
    });
  }
};

// How many multiply-adds one sample takes forward, and the queries in one worker's turn. Workers
// take turns because the rows of a causal sum or a graph differ in cost.
inline Index network_operations(const Network& net) {
  return net.pairs.count() * (net.weight_offset(net.count) + (net.groups + 16) * net.last().padded);
}

inline Index queries_per_turn(const Pairs& pairs) {
  return larger(1, smaller(64, 1024 * pairs.queries / larger(1, pairs.count())));
}

}  // namespace fredholm::FH_ISA
