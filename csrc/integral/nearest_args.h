// The arguments of the k-d order and of the search for the nearest points. Arrays are contiguous
// and row-major, and no size is zero. An absent point has infinity for every coordinate.
#pragma once

#include "integral/box_tree.h"

namespace fredholm {

// Orders each mesh's points so that every aligned run of leaf << level of them, for level >= 1, is
// cut into its halves by a plane across its longest axis. Absent points fill the last leaves.
struct KdOrder {
  Array points;  // (meshes, count, dimension)
  Array order;   // (meshes, count), int64
  Index meshes = 0;
  Index count = 0;
  Index leaf = 0;
  int dimension = 0;
};

// Lists each query's nearest sources, by distance and then by position, always in double precision.
//
// Query i of all meshes gets offsets[i + 1] - offsets[i] sources, and its mesh must have that many.
// Without `indices`, the search instead writes to offsets[i] how many sources lie within the
// radius, up to `most`.
struct Nearest {
  static constexpr int kLeaf = 16;

  // (meshes, points, dimension + 1) in k-d order and in whole leaves. The last column is each
  // point's original position in its mesh, and the boxes cover that column too.
  Array x, y;
  BoxTree tree;            // of y, with one node at its top
  Array offsets, indices;  // int64
  Array radius_squared;    // one finite number
  Index meshes = 0;
  Index queries = 0;  // in each mesh, without the padding
  Index sources = 0;
  int dimension = 0;
  Index most = 0;  // no query gets more
  Index edges = 0;
};

#define FH_NEAREST_KERNELS            \
  void run(const KdOrder&, Context&); \
  void run(const Nearest&, Context&);

// clang-format off
namespace baseline { FH_NEAREST_KERNELS }
namespace avx2 { FH_NEAREST_KERNELS }
namespace avx512 { FH_NEAREST_KERNELS }
namespace cuda { void run(const Nearest&, Context&); }
// clang-format on

}  // namespace fredholm
