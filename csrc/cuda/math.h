// Elementary functions on one thread's numbers, and the activations built on them.
#pragma once

#include <cmath>

#include "common/activation.h"
#include "cuda/tile.h"

namespace fredholm::cuda {

template <class T>
struct Math {
  using Scalar = T;
  using Value = T;

  static FH_INLINE T abs(T x) { return std::fabs(x); }
  static FH_INLINE T exp2(T x) { return std::exp2(x); }
  static FH_INLINE T exp2m1(T x) { return std::expm1(x * T(0.6931471805599453)); }
};

// Replaces each row of a patch by body(i, values, derivatives) of its activation.
//
// The rows rotate through the patch instead of being indexed. So the patch stays in registers with
// the loop rolled, and a kernel holds 4 copies of each of the eight activations instead of 16.
template <class T, class Body>
FH_DEVICE void activate(Patch<T>& patch, Activation kind, double slope, const Body& body) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    Quad<T> values{};
    Quad<T> derivatives{};
    Activations<Math<T>>::choose(kind, slope, [&](auto function) {
      FH_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Activated<T> result = function(patch.rows[0].at[j]);
        values.at[j] = result.value;
        derivatives.at[j] = result.derivative;
      }
    });
    patch = {{patch.rows[1], patch.rows[2], patch.rows[3], body(i, values, derivatives)}};
  }
}

// cos(pi (n x + quarter_turns / 2)). The fused multiply-add takes whole turns off the exact product
// n x, so the error does not grow with n.
template <class T>
FH_DEVICE T cosine_wave(int n, T x, int quarter_turns) {
  const T frequency = static_cast<T>(n);
  const T phase = std::fma(frequency, x, T(-2) * std::rint(T(0.5) * frequency * x));
  T value;
  if constexpr (sizeof(T) == 4) {
    value = quarter_turns % 2 == 0 ? cospif(phase) : sinpif(phase);
  } else {
    value = quarter_turns % 2 == 0 ? cospi(phase) : sinpi(phase);
  }
  return quarter_turns % 3 == 0 ? value : -value;
}

}  // namespace fredholm::cuda
