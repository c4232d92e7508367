// The arguments of the solvers' kernels. Arrays are contiguous and row-major, and no size is zero.
#pragma once

#include "common/context.h"
#include "common/profile.h"

namespace fredholm {

// One step of Anderson acceleration for u = f + image, on each of `rows` samples.
//
// With r = f - u + image, `norms` gets |roots r| and |roots u|. `next` gets u + damping r, less the
// mix of its last differences under which those of roots r come nearest to roots r.
struct Anderson {
  static constexpr int kDepth = 8;
  // The rows of a sample's history: two rings of differences, and the two latest vectors.
  static constexpr int kMoves = 0;
  static constexpr int kChanges = kDepth;
  static constexpr int kTarget = 2 * kDepth;
  static constexpr int kResidual = kTarget + 1;
  static constexpr int kHistory = kResidual + 1;

  Array f, u, image, roots, next;  // (rows, length)
  Array history;                   // (rows, kHistory, length)
  Array gram;                      // (rows, kDepth, kDepth) in double precision
  Array norms;                     // (rows, 2) in double precision
  Index rows = 0;
  Index length = 0;
  Index step = 0;  // how many calls have filled the history
  double damping = 1;
};

// The fewest rows of `out` with which sum_r out[r, i] out[r, j] is within `tolerance` of
// profile(sum_a (scale_a (x_ai - x_aj))^2) for all i and j. The profile must be positive definite.
struct Cholesky {
  Array x, scale;  // (dimension, points) and (dimension,), in double precision
  Array out;       // (most, points)
  Array rank;      // one int64: the number of rows, or 0 if `most` are too few
  Index points = 0;
  Index most = 0;
  int dimension = 0;
  Profile profile = Profile::kGaussian;
  double tolerance = 0;
};

// out = (weights activation(u)) transposed factor, and 0 where a weight is 0.
struct LowRank {
  static constexpr Index kLongestSum = 256;

  Array u, out;              // (rows, points)
  Array weights;             // (rows / rows_of_mesh, points)
  Array factor, transposed;  // (rank, points) and (points, rank), readable for a vector more
  Index rows = 0;
  Index rows_of_mesh = 0;
  Index points = 0;
  Index rank = 0;
  Activation activation = Activation::kIdentity;
  double slope = 0;

  template <class T>
  [[nodiscard]] FH_INLINE const T* weights_of(Index row) const {
    return weights.as<T>() + (rows_of_mesh == rows ? 0 : row / rows_of_mesh * points);
  }
};

// out[b, i, j] += factor * profile(sum_a (scale_a (x[b, i, a] - y[b, a, j]))^2)
struct Covariances {
  Array x, y;   // (blocks, rows, dimension) and (blocks, dimension, columns)
  Array scale;  // (dimension,)
  Array out;    // (blocks, rows, columns)
  Index blocks = 0;
  Index rows = 0;
  Index columns = 0;
  int dimension = 0;
  Profile profile = Profile::kGaussian;
  double factor = 1;
};

#define FH_SOLVER_KERNELS                 \
  void run(const Anderson&, Context&);    \
  void run(const Covariances&, Context&); \
  void run(const Cholesky&, Context&);    \
  void run(const LowRank&, Context&);

// clang-format off
namespace baseline { FH_SOLVER_KERNELS }
namespace avx2 { FH_SOLVER_KERNELS }
namespace avx512 { FH_SOLVER_KERNELS }
namespace cuda { void run(const Anderson&, Context&); }
// clang-format on

}  // namespace fredholm
