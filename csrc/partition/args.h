// The arguments of the partition kernels. Arrays are contiguous and row-major unless steps are
// given, and no size is zero.
#pragma once

#include "common/context.h"

namespace fredholm {

// Two sets of vectors: x is (rows, length) and y is (count, length), or with a `y_step`, one such
// array per row of x.
struct Vectors {
  Array x, y;
  Array weights;  // (length)
  Index rows = 0;
  Index count = 0;
  Index length = 0;
  Index y_step = 0;

  template <class T>
  [[nodiscard]] FH_INLINE const T* x_row(Index i) const {
    return x.as<T>() + i * length;
  }
  template <class T>
  [[nodiscard]] FH_INLINE const T* y_row(Index i, Index j) const {
    return y.as<T>() + i * y_step + j * length;
  }
};

// Which formula an exponent p selects. 0 stands for no norm at all. No p selects kMoment.
enum class Norm : std::uint8_t { kNone, kSum, kEuclidean, kLargest, kPower, kMoment };

FH_INLINE Norm norm_of(double p) {
  if (p == 0) return Norm::kNone;
  if (p == 1) return Norm::kSum;
  if (p == 2) return Norm::kEuclidean;
  return p > 1e300 ? Norm::kLargest : Norm::kPower;
}

// out[i, j] = (sum_k weights[k] |x[i, k] - y[j, k]|^p)^(1 / p). An infinite p ignores the weights.
struct Distances : Vectors {
  Array origin;  // (length), for p = 2: any finite vector, best in the midst of the data
  Array out;
  double p = 0;

  // Tiles pay for their copies only if both sets have several vectors.
  [[nodiscard]] FH_INLINE bool suits_tiles() const {
    return norm_of(p) != Norm::kPower && smaller(rows, count) > 4;
  }
};

// One number for each pair whose `given` is not 0, and 0 for the others. Both are (rows, count).
struct PairSums : Vectors {
  enum class Kind : std::uint8_t {
    kDot,  // sum_k x[i, k] y[j, k]
    // The others look at the places k where |x[i, k] - y[j, k]| >= given[i, j].
    // For kPlace, weights[k] must be length + k.
    kPlace,  // k + 1 with the difference's sign if there is one, or else 1 over their number
    kLabel,  // the greatest of their weights, which are not negative
  };
  Array given, out;
  Kind kind = Kind::kDot;
};

// out[i, k] = weights[k] sum_j factors[i, j] term(i, j, k), over the factors that are not 0.
//
// With p = 0 the term is y[j, k], and there is no x. Otherwise it is the derivative of the norm:
// sign(e) (|e| / distances[i, j])^(p - 1) for e = x[i, k] - y[j, k], and 0 at the distance 0. The
// weights are optional. For an infinite p, `places` is PairSums' result, and ties share the term.
//
// With `is_moment`, the term is multiplied by e. That is p times the derivative in the weight.
struct Gather : Vectors {
  Array factors, distances, places;  // at [i * row_step + j * column_step]
  Index row_step = 0;
  Index column_step = 0;
  Array out;
  double p = 0;
  bool is_moment = false;  // for a finite p above 0
};

// out[i, j] = m[i, j] / sum_l m[i, l] for m = max(radii[j] - distances[i, j], 0), which is NaN in a
// row of zeros. With `grad`, out is the gradient of radii[j] - distances[i, j].
struct Hats {
  Array distances, radii, grad, out;
  Index rows = 0;
  Index count = 0;
};

// out[b] is the weighted L1 or L2 norm of x[b], or with the power 0 its weighted sum.
struct Lengths {
  Array x;        // (batch, rows, points)
  Array weights;  // (meshes, points), each for equally many samples in turn
  Array out;
  Index batch = 0;
  Index rows = 0;
  Index points = 0;
  Index meshes = 0;
  int power = 2;
};

// From `start` on, each centre is the first sample that is farthest from all before it, in a
// weighted L2 norm. It stops at a covering radius of 0 or below `enough`, and writes no more.
struct Farthest {
  Array x;               // (length, count)
  Array weights;         // (length)
  Array indices, radii;  // (most), the former in int64
  Index length = 0;
  Index count = 0;
  Index most = 0;
  Index start = 0;
  double enough = 0;
};

#define FH_PARTITION_CPU_KERNELS      \
  void run(const Lengths&, Context&); \
  void run(const Farthest&, Context&);

#define FH_PARTITION_KERNELS            \
  void run(const Distances&, Context&); \
  void run(const PairSums&, Context&);  \
  void run(const Gather&, Context&);    \
  void run(const Hats&, Context&);

// clang-format off
namespace baseline { FH_PARTITION_KERNELS FH_PARTITION_CPU_KERNELS }
namespace avx2 { FH_PARTITION_KERNELS FH_PARTITION_CPU_KERNELS }
namespace avx512 { FH_PARTITION_KERNELS FH_PARTITION_CPU_KERNELS }
namespace cuda { FH_PARTITION_KERNELS }
// clang-format on

}  // namespace fredholm
