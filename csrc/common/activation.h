// Activations and their derivatives, written once for SIMD vectors and for CUDA scalars.
//
// `Math` names the value type and its scalar, and gives abs, and exp2 and exp2m1 (2^x - 1) for
// x <= 0. Every comparison is ordered so that NaN passes through.
#pragma once

#include "common/portable.h"

namespace fredholm {

// In the order of ACTIVATIONS in ops/pointwise/activation.py.
enum class Activation : std::uint8_t {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kGelu,
  kGeluTanh,
  kSilu,
  kTanh,
  kSigmoid
};

template <class V>
struct Activated {
  V value;
  V derivative;
};

// c0 + c1 x + c2 x^2 + ... in precision T.
template <class T, class V, class... Rest>
FH_INLINE V polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return static_cast<T>(c0) - V{};
  } else {
    return polynomial<T>(x, rest...) * x + static_cast<T>(c0);
  }
}

template <class Math>
struct Activations {
  using V = typename Math::Value;
  using T = typename Math::Scalar;
  static constexpr T kLog2e = T(1.4426950408889634);

  static FH_INLINE V constant(T value) { return value - V{}; }

  static FH_INLINE V at_most(V x, T limit) {
    const V top = constant(limit);
    return top < x ? top : x;
  }

  // P(Z > a) exp(a^2 / 2) for a standard normal Z and a >= 0: minimax fits in t = 1 / (1 + p a).
  // The error of P(Z > a) is below 3e-8 in float and 5e-17 in double, before rounding.
  static FH_INLINE V scaled_tail(V a) {
    if constexpr (sizeof(T) == 4) {
      const V t = T(1) / (a * T(0.28125) + T(1));
      return t * polynomial<T>(t, 0.115497247, 0.0782682971, 0.241505485, -0.199408428, 0.365278703,
                               -0.101141282);
    } else {
      const V t = T(1) / (a * T(0.1875) + T(1));
      return t * polynomial<T>(t, 0.074801690683896592, 0.074801081998033911, 0.072184165600630507,
                               0.066761351374330424, 0.060558586394329743, 0.042384018968926437,
                               0.072760345759126554, -0.083291619147663786, 0.31061734024920404,
                               -0.57483748030614847, 0.91631500322968156, -1.0851885657372679,
                               0.9725191093712103, -0.63463006448568283, 0.28115757354088021,
                               -0.078183898721572861, 0.01201285831632804, -0.00074149708824241191);
    }
  }

  static FH_INLINE Activated<V> gelu(V x) {
    const V a = at_most(Math::abs(x), T(40));
    const V bell = Math::exp2(a * a * (T(-0.5) * kLog2e));
    const V tail = scaled_tail(a);
    const V left_derivative = bell * (tail - a * T(0.3989422804014327));
    const V positive_part = V{} > x ? V{} : x;
    return {positive_part - a * bell * tail, x < V{} ? left_derivative : T(1) - left_derivative};
  }

  static FH_INLINE Activated<V> sigmoid(V x) {
    const V e = Math::exp2(Math::abs(x) * -kLog2e);
    const V upper = T(1) / (T(1) + e);
    const V lower = e * upper;
    return {x < V{} ? lower : upper, lower * upper};
  }

  template <Activation kind>
  static FH_INLINE Activated<V> apply(V x, [[maybe_unused]] T slope) {
    if constexpr (kind == Activation::kIdentity) {
      return {x, constant(1)};
    } else if constexpr (kind == Activation::kRelu) {
      return {V{} > x ? V{} : x, x > V{} ? constant(1) : V{}};
    } else if constexpr (kind == Activation::kLeakyRelu) {
      const V factor = x > V{} ? constant(1) : constant(slope);
      return {x * factor, factor};
    } else if constexpr (kind == Activation::kGelu) {
      return gelu(x);
    } else if constexpr (kind == Activation::kGeluTanh) {
      const T linear = T(1.5957691216057308);  // 2 sqrt(2 / pi)
      const V cubic = at_most(x * x, T(1e4)) * (linear * T(0.044715));
      const Activated<V> s = sigmoid(x * (cubic + linear));
      return {x * s.value, s.value + x * s.derivative * (cubic * T(3) + linear)};
    } else if constexpr (kind == Activation::kSilu) {
      const Activated<V> s = sigmoid(x);
      return {x * s.value, s.value + x * s.derivative};
    } else if constexpr (kind == Activation::kTanh) {
      const V e = Math::exp2m1(Math::abs(x) * (T(-2) * kLog2e));
      const V negative = e / (e + T(2));
      return {x < V{} ? negative : -negative, T(1) - negative * negative};
    } else {
      return sigmoid(x);
    }
  }

  template <Activation kind>
  struct Function {
    T slope;
    FH_INLINE Activated<V> operator()(V x) const { return apply<kind>(x, slope); }
  };

  // Calls body(f), where f(x) is the activation, so that the choice stays outside body's loops.
  template <class Body>
  static FH_INLINE void choose(Activation kind, double slope, const Body& body) {
    const T s = static_cast<T>(slope);
    switch (kind) {
      case Activation::kIdentity:
        return body(Function<Activation::kIdentity>{s});
      case Activation::kRelu:
        return body(Function<Activation::kRelu>{s});
      case Activation::kLeakyRelu:
        return body(Function<Activation::kLeakyRelu>{s});
      case Activation::kGelu:
        return body(Function<Activation::kGelu>{s});
      case Activation::kGeluTanh:
        return body(Function<Activation::kGeluTanh>{s});
      case Activation::kSilu:
        return body(Function<Activation::kSilu>{s});
      case Activation::kTanh:
        return body(Function<Activation::kTanh>{s});
      case Activation::kSigmoid:
        return body(Function<Activation::kSigmoid>{s});
    }
  }
};

}  // namespace fredholm
