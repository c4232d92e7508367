// The arguments of the kernels of fast summation, in one to three dimensions. Arrays are contiguous
// and row-major, with a row for each point or box. Indices are int64.
#pragma once

#include "common/profile.h"
#include "integral/blocks.h"

namespace fredholm {

// What multiplies the values, with the gap g = x - y and the profile f of s = |scale g|^2. In the
// order of Form in ops/summation/gap_kernel.py.
enum class Form : std::uint8_t {
  kValue,     // f(s)
  kGradient,  // f'(s) factor_a g_a, with an output for each axis
  kDipole,    // the same, with an input for each axis
  kSpread     // f'(s) sum_a factor_a g_a^2
};

// Adds the sums over some blocks of pairs to `out`, (queries, outputs, channels). `values` is
// (sources, inputs, channels).
struct BlockSum {
  static constexpr int kLaplace = -1;  // in place of a Profile; it has no scale

  Blocks blocks;
  Array x, y, scale, factors, values, out;
  Index channels = 0;
  int dimension = 0;
  int profile = 0;
  Form form = Form::kValue;

  [[nodiscard]] FH_INLINE int inputs() const { return form == Form::kDipole ? dimension : 1; }
  [[nodiscard]] FH_INLINE int outputs() const { return form == Form::kGradient ? dimension : 1; }
};

// Laplace's kernel as a profile. It is 0 at s = 0. `Math` is as in profile.h, with inverse_root.
template <class Math, int kDimension>
struct Laplace {
  using V = typename Math::Value;
  using T = typename Math::Scalar;
  static constexpr double kQuarterOverPi = 0.07957747154594767;

  FH_INLINE Activated<V> operator()(V s) const {
    const V inverse = Math::inverse_root(s);
    if constexpr (kDimension == 3) {
      const V value = inverse * T(kQuarterOverPi);
      return {value, value * inverse * inverse * T(-0.5)};
    } else {
      const V value = Math::log2(s) * T(-kQuarterOverPi * 0.6931471805599453);
      return {s > V{} ? value : s, inverse * inverse * T(-kQuarterOverPi)};
    }
  }
};

// Between the points of some boxes of one size, and the products of Chebyshev polynomials there.
// Those have a total degree of at most `degree`, and their exponents are in lexicographic order.
struct Expansion {
  static constexpr int kMostFactors = 96;  // dimension * (degree + 1)

  struct Leaf {
    Index box;
    Run points;
  };

  Array leaves;
  Array centres;       // (leaves, dimension), in double precision
  Array exponents;     // (terms, dimension)
  Array points;        // (points, dimension)
  Array values;        // (points, rows)
  Array coefficients;  // (boxes, rows, terms)
  Index count = 0;
  Index rows = 0;
  Index terms = 0;
  int dimension = 0;
  int degree = 0;
  double half_width = 0;

  // Between -1 and 1.
  template <class T>
  [[nodiscard]] FH_INLINE T in_box(Index leaf, Index point, int axis) const {
    const double centre = centres.as<double>()[leaf * dimension + axis];
    return static_cast<T>((points.as<T>()[point * dimension + axis] - centre) * (1 / half_width));
  }
};

// Writes each leaf's coefficients: the sums of its values times each polynomial.
struct Moments : Expansion {};
// The transpose: adds each leaf's polynomials to its values.
struct Evaluation : Expansion {};

// Adds each source box's moments, times the matrix of their offset, to the query boxes' expansions.
// Two boxes meet if their parents are partners. An index of -1 stands for no box.
struct Translation {
  struct Matrix {
    Index start, rows, columns;  // it acts on the leading numbers only; 0 rows leave it out
  };
  struct Route {
    Index partner, child;  // of the source's parent among the partners, and of the source in it
  };

  Array moments;          // (source boxes, channels, moment_width)
  Array expansions;       // (query boxes, channels, expansion_width)
  Array partners;         // (query parents, 3^dimension), with the indices of source parents
  Array query_children;   // (query parents, 2^dimension)
  Array source_children;  // (source parents, 2^dimension)
  Array routes;           // (7^dimension, 2^dimension), for each offset and child of a query parent
  Array places;           // a Matrix for each offset
  Array matrices;         // readable for a vector past the last one
  Index parents = 0;
  Index channels = 0;
  Index moment_width = 0;
  Index expansion_width = 0;
  int dimension = 0;
};

#define FH_SUMMATION_KERNELS           \
  void run(const BlockSum&, Context&); \
  void run(const Moments&, Context&);  \
  void run(const Evaluation&, Context&);

// On a card, translations are torch's matrix products.
// clang-format off
namespace baseline { FH_SUMMATION_KERNELS void run(const Translation&, Context&); }
namespace avx2 { FH_SUMMATION_KERNELS void run(const Translation&, Context&); }
namespace avx512 { FH_SUMMATION_KERNELS void run(const Translation&, Context&); }
namespace cuda { FH_SUMMATION_KERNELS }
// clang-format on

}  // namespace fredholm
