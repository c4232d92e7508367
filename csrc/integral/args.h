// The arguments of the integral kernels. Arrays are contiguous and row-major, and no size is zero.
// A query i is a point where the integral is evaluated, and a source j a point that it sums over.
#pragma once

#include "common/context.h"
#include "common/profile.h"
#include "integral/box_tree.h"

namespace fredholm {

// One axis's factor in a causal sum: 1 for an earlier source, 0 for a later one, and the product of
// both shares on a tie.
template <class V>
FH_INLINE V causal_factor(V query_key, V source_key, V tie, V one) {
  return source_key < query_key ? one : (source_key > query_key ? V{} : tie);
}

// Which pairs a sum runs over, and with what factor: all of them, or the edges of a graph.
struct Pairs {
  Index queries = 0;
  Index sources = 0;
  // Causal sums only: (key_meshes, 2 * rank, points), every axis's keys and then their shares.
  Array query_keys, source_keys;
  Index key_meshes = 0;
  int rank = 0;
  // Graphs only: query i has the sources indices[offsets[i] : offsets[i + 1]], both int64.
  Array offsets, indices;
  Array factors;  // one per edge, or null
  Index edges = 0;

  [[nodiscard]] FH_INLINE Index count() const { return offsets ? edges : queries * sources; }
  [[nodiscard]] FH_INLINE Index first_edge(Index i) const {
    return offsets ? offsets.as<Index>()[i] : i * sources;
  }
  [[nodiscard]] FH_INLINE Index source(Index i, Index edge) const {
    return offsets ? indices.as<Index>()[edge] : edge - i * sources;
  }

  template <class T>
  [[nodiscard]] FH_INLINE const T* keys_of_queries(Index mesh) const {
    return query_keys.as<T>() + (key_meshes > 1 ? mesh : 0) * 2 * rank * queries;
  }
  template <class T>
  [[nodiscard]] FH_INLINE const T* keys_of_sources(Index mesh) const {
    return source_keys.as<T>() + (key_meshes > 1 ? mesh : 0) * 2 * rank * sources;
  }

  template <class T>
  [[nodiscard]] FH_INLINE T factor(Index mesh, Index i, Index j, Index edge) const {
    T product = factors ? factors.as<T>()[edge] : T(1);
    FH_ROLLED
    for (int a = 0; a < rank; ++a) {
      const T* q = keys_of_queries<T>(mesh) + a * queries + i;
      const T* s = keys_of_sources<T>(mesh) + a * sources + j;
      product *= causal_factor(*q, *s, q[rank * queries] * s[rank * sources], T(1));
    }
    return product;
  }
};

// With k_ij = factor_ij profile(sum_a (scale_a (x_ia - y_ja))^2): out[r, i] = sum_j k_ij values[r,
// j].
//
// With `grad`, out instead holds the moments sum_j t_ij (x_ia - y_ja)^p for each axis, first for
// p = 1 and then for p = 2, where t_ij = k'_ij sum_r grad[r, i] values[r, j] and k' takes the
// profile's derivative. The gradients of x and of the scale are multiples of these.
//
// Over all pairs, every array is (meshes, rows or axes, points), and the points fill whole tiles.
// On a graph, there is one mesh and arrays are (points, rows or axes).
struct Radial {
  static constexpr int kTile = 64;

  Pairs pairs;
  Array x, y, scale, values, grad, out;
  // Optional, (meshes, tiles, 2, boxed axes): each tile's least and greatest coordinates, if the
  // profile is Wendland's, followed by those of its keys. The sources' tiles are the leaves of a
  // tree of such boxes.
  Array query_boxes;
  BoxTree source_boxes;
  Index meshes = 0;
  Index rows = 0;
  int dimension = 0;
  Profile profile = Profile::kGaussian;

  // The first tile of sources from `tile` on that is not apart from the queries' tile, or a number
  // that is at least `end`. It passes over whole branches of the tree, so that a query's tile does
  // not test every tile of sources.
  template <class T>
  [[nodiscard]] FH_INLINE Index next_in_reach(Index mesh, Index query_tile, Index tile,
                                              Index end) const {
    if (!query_boxes) return tile;
    FH_ROLLED
    while (tile < end) {
      int level = 0;  // of the largest branch that starts here
      FH_ROLLED
      while (level < source_boxes.top && (tile >> level & 1) == 0) ++level;
      FH_ROLLED
      for (; !apart<T>(mesh, query_tile, level, tile >> level); --level) {
        if (level == 0) return tile;
      }
      tile += Index{1} << level;
    }
    return tile;
  }

  // Whether every pair of a tile of queries and a node of sources has the factor 0 or lies outside
  // the support.
  template <class T>
  [[nodiscard]] FH_INLINE bool apart(Index mesh, Index query_tile, int level, Index node) const {
    const int spatial = profile == Profile::kWendland ? dimension : 0;
    const Index axes = spatial + pairs.rank;
    const T* q = query_boxes.as<T>() + (mesh * (pairs.queries / kTile) + query_tile) * 2 * axes;
    const T* s = source_boxes.box<T>(mesh, level, node, axes);
    T square = 0;
    for (int a = 0; a < spatial; ++a) {
      const T above = s[a] - q[axes + a];
      const T below = q[a] - s[axes + a];
      const T gap = (above > 0 ? above : (below > 0 ? below : T(0))) * scale.as<T>()[a];
      square += gap * gap;
    }
    bool later = false;
    for (int a = spatial; a < axes; ++a) later = later || s[a] > q[axes + a];
    return later || square > 1;
  }
};

constexpr int kMaxStages = 16;

// What a stage does before its activation. In the order of MAPS in ops/network/stages.py.
enum class StageMap : std::uint8_t {
  kDense,
  kScale,  // a gain and a bias for each feature
  kNorm    // to mean 0 and variance 1. It has no activation, and `slope` is added to the variance.
};

// One stage of a network on pairs. Its input and output are padded with zero weights.
struct Stage {
  Index width = 0;
  Index padded = 0;  // a multiple of 16; on CUDA, of 32 unless it is the last and dense
  StageMap map = StageMap::kDense;
  Activation activation = Activation::kIdentity;
  double slope = 0;
  // Both null in stage 0. If dense, `weight` is (inputs + 1, padded) and ends with the bias, and
  // `transposed` is (padded, inputs) without it. `inputs` is the previous stage's `padded`.
  Array weight, transposed;
};

// Stage 0 activates query_part[s, i] + source_part[s, j], and the last stage gives k[s, i, j, :].
// With `edge_values`, (edge_samples, edges, width), those are stage 0, and the parts join stage 1.
//
// With `per_feature`, values is (samples, sources, groups, width of k) and
//   out[s, i, g, o] += sum_j factor_ij k[s, i, j, o] values[s, j, g, o].
// Without, values is (samples, sources, groups), and k gets one more feature, the constant 1:
//   out[s, i, g, o] += sum_j factor_ij k[s, i, j, o] values[s, j, g].
//
// Results start as zeros. On CUDA they are double precision whatever the call's precision.
//
// The half form, which CUDA takes for kBfloat16 and kFloat16, has float results and its own layout.
// Its stages are dense, and it reads no edge values.
// Weights and their gradients are not padded, and there is no `transposed`. The parts are padded
// with zeros to a multiple of 32 features, and k in `values` and `out` to one of 16. The constant
// feature follows that padding, as the first of kConstantPitch more. All arrays but the weights are
// aligned to 16 bytes.
struct Network {
  static constexpr int kConstantPitch = 8;

  Pairs pairs;
  Array query_part, source_part, values, edge_values, out;
  Index samples = 0;
  Index edge_samples = 0;  // 1, or all
  Index groups = 0;
  bool per_feature = false;
  int count = 0;
  Stage stages[kMaxStages];

  [[nodiscard]] FH_INLINE const Stage& last() const { return stages[count - 1]; }
  [[nodiscard]] FH_INLINE int entry() const { return edge_values ? 1 : 0; }
  // Where an edge's values start.
  [[nodiscard]] FH_INLINE Index edge_row(Index sample, Index edge) const {
    return ((edge_samples > 1 ? sample : 0) * pairs.edges + edge) * stages[0].width;
  }
  [[nodiscard]] FH_INLINE Index features() const { return last().width + (per_feature ? 0 : 1); }
  [[nodiscard]] FH_INLINE Index values_per_source() const {
    return groups * (per_feature ? last().width : 1);
  }
  // Where a stage's weight starts when all lie end to end.
  [[nodiscard]] FH_INLINE Index weight_offset(int stage) const {
    Index offset = 0;
    FH_ROLLED
    for (int l = 1; l < stage; ++l) {
      const StageMap map = stages[l].map;
      offset += stages[l].padded * (map == StageMap::kDense ? stages[l - 1].padded + 1
                                                            : (map == StageMap::kScale ? 2 : 0));
    }
    return offset;
  }
};

// Here `network.out` holds the gradient of the output. grad_values and grad_edge_values may be
// null. The latter has the call's precision on CUDA too.
struct NetworkBackward {
  Network network;
  Array grad_query_part, grad_source_part, grad_values, grad_weights, grad_edge_values;
};

// Finds the sources within a radius of each query, among those in the cells around its own.
//
// Both sets come sorted by their cell's number. Those cells are `runs` runs of three consecutive
// numbers, which start at the query's number plus each of the `shifts`. A negative number marks an
// absent point. Without `indices`, the search writes each query's count to `offsets`.
struct Search {
  Array x, y;                       // (points, dimension), sorted
  Array query_cells, source_cells;  // int64, like all that follow
  Array query_order, source_order;  // the original position of each sorted point
  Array offsets, indices;
  Array radius;  // one number
  Index queries = 0;
  Index sources = 0;
  int dimension = 0;
  int runs = 0;
  Index shifts[9] = {};

  // The first source whose cell is at least `cell`.
  [[nodiscard]] FH_INLINE Index first_source(Index cell) const {
    const Index* cells = source_cells.as<Index>();
    Index low = 0;
    for (Index high = sources; low < high;) {
      const Index middle = (low + high) / 2;
      low = cells[middle] < cell ? middle + 1 : low;
      high = cells[middle] < cell ? high : middle;
    }
    return low;
  }

  // Counts the sources in [begin, end) that are near query i, and lists them if `out` is not null.
  template <class T>
  FH_INLINE Index scan(Index i, Index begin, Index end, Index* out) const {
    const T* query = x.as<T>() + i * dimension;
    const T limit = *radius.as<T>() * *radius.as<T>();
    Index found = 0;
    for (Index j = begin; j < end; ++j) {
      const T* source = y.as<T>() + j * dimension;
      T square = 0;
      for (int a = 0; a < dimension; ++a) square += (query[a] - source[a]) * (query[a] - source[a]);
      if (out != nullptr && square <= limit) out[found] = source_order.as<Index>()[j];
      found += square <= limit ? 1 : 0;
    }
    return found;
  }

  // Handles sorted query i. bound(run, 0) and bound(run, 1) are the ends of each run of sources.
  template <class T, class Bound>
  FH_INLINE void visit(Index i, const Bound& bound) const {
    Index* offset = offsets.as<Index>() + query_order.as<Index>()[i];
    Index found = 0;
    for (int run = 0; run < runs && query_cells.as<Index>()[i] >= 0; ++run) {
      Index* out = indices ? indices.as<Index>() + *offset + found : nullptr;
      found += scan<T>(i, bound(run, 0), bound(run, 1), out);
    }
    if (!indices) *offset = found;
  }
};

#define FH_INTEGRAL_KERNELS                   \
  void run(const Radial&, Context&);          \
  void run(const RadialGraph&, Context&);     \
  void run(const Network&, Context&);         \
  void run(const NetworkBackward&, Context&); \
  void run(const Search&, Context&);

struct RadialGraph : Radial {};

// Writes each query's edge with the highest score, counted from 1. NaN is the highest, a tie goes
// to the lowest source, and an edge of weight 0 takes no part. Sources are below 2^31.
struct Winners {
  Array scores;   // (samples, edges, channels)
  Array weights;  // (samples, edges)
  Array rows;     // (edges) in int64: their queries, ascending
  Array sources;  // likewise
  Array out;      // (samples, queries, channels) in int64
  Index samples = 0;
  Index edges = 0;
  Index channels = 0;
  Index queries = 0;
};

// clang-format off
namespace baseline { FH_INTEGRAL_KERNELS void run(const Winners&, Context&); }
namespace avx2 { FH_INTEGRAL_KERNELS void run(const Winners&, Context&); }
namespace avx512 { FH_INTEGRAL_KERNELS void run(const Winners&, Context&); }
namespace cuda { FH_INTEGRAL_KERNELS }
// clang-format on

namespace cuda {

// Whether the half form holds a network on a card. Only its sizes count.
bool half_forward_fits(const Network& net, int device);
bool half_backward_fits(const Network& net, int device);

// They throw std::invalid_argument if it does not.
void run_in_half(const Network& net, Context& context);
void run_in_half(const NetworkBackward& args, Context& context);

}  // namespace cuda

}  // namespace fredholm
