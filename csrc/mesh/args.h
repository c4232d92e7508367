// The arguments of the kernels on meshes. Arrays are contiguous and row-major, and no size is zero.
#pragma once

#include "integral/box_tree.h"

namespace fredholm {

// sums[i, t, r] = sum_k weights[i, k, t] (values[indices[i, 1 + k], r] - values[indices[i, 0], r]).
//
// With `is_transposed`, the transpose of that map reads `sums` and adds to `values`.
struct Stencil {
  Array values;   // (points, rows)
  Array sums;     // (stencils, outputs, rows)
  Array indices;  // (stencils, 1 + width) in int64
  Array weights;  // (stencils, width, outputs)
  Index points = 0;
  Index stencils = 0;
  Index width = 0;
  Index outputs = 0;
  Index rows = 0;
  bool is_transposed = false;

  // An index out of range reads the last point, so that no damaged graph reaches other memory.
  [[nodiscard]] FH_INLINE Index point(Index i, Index k) const {
    const Index found = indices.as<Index>()[i * (1 + width) + k];
    return found < 0 || found >= points ? points - 1 : found;
  }
};

// sums[p, i, c] = sum_k weights[i, k] values[p, indices[i] + k, c], or with `is_transposed` the
// transpose, which reads `sums`. A weight of 0 is left out.
struct Band {
  Array values;   // (outer, nodes, inner)
  Array sums;     // (outer, outputs, inner)
  Array indices;  // (outputs) in int64
  Array weights;  // (outputs, width), with no more than `nodes` in a row
  Index outer = 0;
  Index nodes = 0;
  Index inner = 0;
  Index outputs = 0;
  Index width = 0;
  bool is_transposed = false;

  [[nodiscard]] FH_INLINE Index first(Index i) const {
    return larger(0, smaller(indices.as<Index>()[i], nodes - width));
  }
};

// sums[m, r, p] is the polynomial through the nodes of values[m, r] from indices[m, :, p] on, up to
// four on each axis, at places[m, :, p] steps from there. The transpose adds to `values`.
struct Cubics {
  static constexpr int kMostAxes = 4;

  Array values;   // (meshes, rows, *nodes)
  Array sums;     // (meshes, rows, count)
  Array indices;  // (meshes, axes, count) in int64
  Array places;   // likewise
  Index meshes = 0;
  Index rows = 0;
  Index count = 0;
  bool is_transposed = false;
  int axes = 0;
  Index nodes[kMostAxes] = {1, 1, 1, 1};

  [[nodiscard]] FH_INLINE Index size() const { return nodes[0] * nodes[1] * nodes[2] * nodes[3]; }
};

// Weighted least-squares fits of polynomials, as weights on the differences from a centre's value.
// All numbers are doubles. python/fredholm/ops/fitting/least_squares.py has the formulas.
struct Fit {
  // The columns of `options`. The place of the fit follows them.
  enum Option : std::uint8_t { kSoftening, kInverseReach, kTolerance, kTerms, kOptions };

  Array points;   // (any, dimension)
  Array indices;  // (rows, 1 + width) in int64, the centre first
  Array options;  // (rows, kOptions + dimension)
  Array factors;  // (terms, 3) in int64: an axis, the earlier term that it multiplies or -1, and
                  // whether the result may end after this term
  Array wanted;   // (rows or 1, outputs, terms), or none for the value at the place
  Array weights;  // (rows, width, outputs)
  Array pivots;   // (rows, terms): the squared share of each term that the earlier ones leave
  Array rest;  // (rows), the share that no degree has taken; or none, to take all terms unchecked
  Index rows = 0;
  Index width = 0;
  Index dimension = 0;
  Index terms = 0;
  Index outputs = 0;
  bool is_shared = false;  // whether `wanted` has one row
  double safe = 0;         // the absolute sums of weights between which a degree fades out
  double unsafe = 0;
};

// Lists the nodes that are nearest to a target and that cells join to a start, nearest first.
// Without `points`, they are those in the fewest steps from the start.
struct Walk {
  Array offsets;   // (nodes + 1) in int64, into `incident`
  Array incident;  // int64, the cells of each node
  Array cells;     // (any, corners) in int64
  Array points;    // (nodes, dimension) doubles, or none
  Array starts;    // (rows) in int64
  Array targets;   // (rows, dimension) doubles
  Array found;     // (rows, count) in int64, padded with the start
  Array keys;      // (rows, count) doubles: squared distances or steps, padded with DBL_MAX
  Index rows = 0;
  Index count = 0;
  Index corners = 0;
  Index dimension = 0;
};

// Finds the nearest place on some cells of one type, for each query that has none as near yet.
//
// With `nearest`, it finds that place's rival: of the cells' nearest places, the one whose squared
// distance exceeds the least by the smallest multiple of the squared distance between the two.
// `squares` then holds that multiple, which must start at 1/4 or less.
//
// Points have three coordinates. All numbers are doubles, and indices are int64.
struct Locate {
  static constexpr int kLeaf = 4;
  static constexpr int kMostNodes = 64;

  BoxTree tree;        // of the cells, with one node at its top
  Array points;        // (any, 3)
  Array cells;         // (count, nodes), in the tree's order
  Array bulges;        // (count), how far each cell may reach beyond its nodes; or none
  Array exponents;     // (nodes, 3), of the monomials that span the shape functions
  Array coefficients;  // (nodes, nodes), from values at the nodes to those monomials
  Array faces;    // (face_count, 4, 3): a middle and directions, padded with 0. The cell first.
  Array walls;    // (wall_count, 4), which are not above 0 inside the reference cell
  Array queries;  // (rows, 3)
  Array nearest;  // (rows, 3), as seen from the query; or none
  Array squares;  // (rows), of the distance so far; 0 inside a solid cell
  Array found;    // (rows, 2): the cell and its face, where `squares` has changed
  Array places;   // (rows, 3) in the reference cell, likewise
  Index rows = 0;
  Index count = 0;
  int nodes = 0;
  int face_count = 0;  // with 1, a query must lie inside a solid cell
  int wall_count = 0;
  bool is_solid = false;  // whether the cells have the dimension of their space
  bool is_affine = false;
};

#define FH_MESH_KERNELS               \
  void run(const Stencil&, Context&); \
  void run(const Band&, Context&);    \
  void run(const Cubics&, Context&);  \
  void run(const Walk&, Context&);    \
  void run(const Locate&, Context&);

// clang-format off
namespace baseline { FH_MESH_KERNELS void run(const Fit&, Context&); }
namespace avx2 { FH_MESH_KERNELS void run(const Fit&, Context&); }
namespace avx512 { FH_MESH_KERNELS void run(const Fit&, Context&); }
namespace cuda { FH_MESH_KERNELS }
// clang-format on

}  // namespace fredholm
