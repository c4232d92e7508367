// The partition kernels' formulas, for SIMD vectors and CUDA threads alike. See cpu/line.h.
#pragma once

#include <cmath>

#include "partition/args.h"

namespace fredholm {

template <class M>
struct Formulas {
  using T = typename M::Scalar;
  using V = typename M::Value;

  // Between these, a sum of squares has lost nothing to overflow or underflow.
  static constexpr double kLeast = sizeof(T) == 4 ? 1e-25 : 1e-280;
  static constexpr double kMost = sizeof(T) == 4 ? 1e37 : 1e307;
  static constexpr Index kCountable = Index{1} << (sizeof(T) == 4 ? 23 : 52);
  static constexpr T kWhole = 0.75;  // stands for a single place on a line too long to count

  // Whether |a|^2 + |b|^2 - 2 a.b has lost at most four bits of the first two terms' sum.
  static FH_INLINE bool is_accurate(double square, double terms) {
    const bool is_large = square > terms / 16, is_normal = square > kLeast, fits = terms < kMost;
    return is_large && is_normal && fits;  // all are compared first, so that a loop vectorises
  }

  template <class Line>
  static FH_INLINE T distance(const Line& line, double p) {
    const Norm norm = norm_of(p);
    if (norm == Norm::kSum) {
      return static_cast<T>(line.sum([](V x, V y, V w) FH_LAMBDA { return w * M::abs(x - y); }));
    }
    if (norm == Norm::kEuclidean) {
      const double sum = line.sum([](V x, V y, V w) FH_LAMBDA { return w * (x - y) * (x - y); });
      if (sum > kLeast && sum < kMost) return static_cast<T>(std::sqrt(sum));
    }
    const T top = line.largest([](V x, V y, V /*w*/) FH_LAMBDA { return M::abs(x - y); });
    if (norm == Norm::kLargest || top == 0 || !(top * 0 == 0)) return top;
    const T scale = reciprocal(top);
    const auto exponent = static_cast<T>(p);
    const double sum = line.sum(
        [=](V x, V y, V w) FH_LAMBDA { return w * power(M::abs(x - y) * scale, exponent); });
    return static_cast<T>(std::exp2(std::log2(sum) / p) / scale);
  }

  template <class Line>
  static FH_INLINE T pair_sum(const Line& line, PairSums::Kind kind, T given) {
    if (kind == PairSums::Kind::kDot) {
      return static_cast<T>(line.sum([](V x, V y, V /*w*/) FH_LAMBDA { return x * y; }));
    }
    const V level = V{} + given;
    const auto reached = [=](V x, V y, V w) FH_LAMBDA { return M::abs(x - y) < level ? V{} : w; };
    if (kind == PairSums::Kind::kLabel) return line.largest(reached);
    // Any two weights add up to more than any one.
    const double place = line.sum(reached) - static_cast<double>(line.length);
    if (place >= 0 && place < static_cast<double>(line.length) && line.length <= kCountable) {
      const auto k = static_cast<Index>(place);
      return std::copysign(static_cast<T>(k + 1), line.x[k] - line.y[k]);
    }
    const double ties =
        line.sum([=](V x, V y, V /*w*/) FH_LAMBDA { return reached(x, y, V{} + T(1)); });
    return ties > 1 ? static_cast<T>(1 / ties) : kWhole;
  }

  // The line holds a row of distances, the radii, and the gradient if there is one.
  template <class Line>
  static FH_INLINE void hats(const Line& line, bool backward, T* out) {
    const auto hat = [](V d, V r) FH_LAMBDA { return r < d ? V{} : r - d; };
    const auto total = static_cast<T>(line.sum([=](V d, V r, V) FH_LAMBDA { return hat(d, r); }));
    if (!backward) {
      return line.write(out, [=](V d, V r, V) FH_LAMBDA { return M::divide(hat(d, r), total); });
    }
    const auto mean = static_cast<T>(line.sum(
        [=](V d, V r, V g) FH_LAMBDA { return d < r ? g * M::divide(r - d, total) : V{}; }));
    line.write(out,
               [=](V d, V r, V g) FH_LAMBDA { return d < r ? M::divide(g - mean, total) : V{}; });
  }

  // What a term of `Gather` needs of its pair. A factor of 0 means that there is no term.
  struct Pair {
    T factor, scale;
  };

  static FH_INLINE Pair pair_at(const Gather& args, Norm norm, Index i, Index j) {
    const Index at = i * args.row_step + j * args.column_step;
    const T factor = args.factors.as<T>()[at];
    if (factor == 0 || norm == Norm::kNone || norm == Norm::kSum) return {factor, 0};
    const T d = args.distances.as<T>()[at];
    if (d == 0) return {0, 0};
    if (norm == Norm::kEuclidean) return euclidean_pair(factor, reciprocal(d));
    if (norm == Norm::kPower) return {factor, reciprocal(d)};
    if (norm == Norm::kMoment) return {factor * d, reciprocal(d)};
    const T share = std::fabs(args.places.as<T>()[at]);
    return {share < kWhole ? factor * share : factor, d};
  }

  template <Norm kNorm>
  static FH_INLINE V add_term(V sum, V x, V y, V factor, V scale, T p) {
    if constexpr (kNorm == Norm::kNone) {
      return sum + factor * y;
    } else if constexpr (kNorm == Norm::kEuclidean) {
      return sum + factor * ((x - y) * scale);
    } else if constexpr (kNorm == Norm::kLargest) {
      return M::abs(x - y) < scale ? sum : sum + M::times_sign(factor, x - y);
    } else if constexpr (kNorm == Norm::kSum) {
      return sum + factor * M::sign(x - y);
    } else if constexpr (kNorm == Norm::kMoment) {
      const V ratio = M::abs(x - y) * scale;
      if (p == 1) return sum + factor * ratio;
      return sum + factor * (p == 2 ? ratio * ratio : power(ratio, p));
    } else {
      return sum + M::times_sign(factor * power(M::abs(x - y) * scale, p - 1), x - y);
    }
  }

 private:
  // The scale joins the factor and becomes 1, unless it would take that out of range.
  static FH_INLINE Pair euclidean_pair(T factor, T scale) {
    constexpr T kFar = sizeof(T) == 4 ? T(1e10) : T(1e100);
    const T joined = factor * scale;
    const bool vanishes = scale < 1 / kFar && scale > 0 && std::fabs(joined) < T(kLeast);
    const bool overflows = scale > kFar && std::fabs(joined) > T(kMost);
    return vanishes || overflows ? Pair{factor, scale} : Pair{joined, 1};
  }

  // Finite for every positive number.
  static FH_INLINE T reciprocal(T x) {
    constexpr T kSmallest = sizeof(T) == 4 ? T(1.2e-38) : T(2.3e-308);
    return T(1) / (x < kSmallest ? kSmallest : x);
  }

  static FH_INLINE V power(V x, T exponent) { return x > V{} ? M::exp2(M::log2(x) * exponent) : x; }
};

// Calls body(Int<norm>{}).
template <class Body>
void with_norm(double p, const Body& body) {
  switch (norm_of(p)) {
      // clang-format off
    case Norm::kNone: return body(Int<static_cast<int>(Norm::kNone)>{});
    case Norm::kSum: return body(Int<static_cast<int>(Norm::kSum)>{});
    case Norm::kEuclidean: return body(Int<static_cast<int>(Norm::kEuclidean)>{});
    case Norm::kLargest: return body(Int<static_cast<int>(Norm::kLargest)>{});
    default: return body(Int<static_cast<int>(Norm::kPower)>{});
      // clang-format on
  }
}

template <class Body>
void with_term(const Gather& args, const Body& body) {
  if (args.is_moment) return body(Int<static_cast<int>(Norm::kMoment)>{});
  with_norm(args.p, body);
}

}  // namespace fredholm
