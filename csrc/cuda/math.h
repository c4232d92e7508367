// Elementary functions on one thread's numbers, and the activations built on them.
#pragma once

#include <cmath>

#include "common/activation.h"
#include "cuda/tile.h"

namespace fredholm::cuda {

// The hardware's own float reciprocal, power of two and root, good to 2 ulp. Exact division would
// add a branch to each activation and profile, for subnormal numbers that they can do without.
template <class T>
FH_INLINE T quick_reciprocal(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return T(1) / x;
}

template <class T>
FH_INLINE T quick_exp2(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::exp2(x);
}

template <class T>
FH_INLINE T quick_sqrt(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::sqrt(x);
}

template <class T>
FH_INLINE T quick_inverse_root(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return rsqrtf(x);
  if constexpr (sizeof(T) == 8) return rsqrt(x);
#else
  return T(1) / std::sqrt(x);
#endif
}

template <class T>
struct Math {
  using Scalar = T;

  // A number that divides by quick_reciprocal.
  struct Value {
    T x;

    FH_INLINE Value(T value = 0) : x(value) {}
    friend FH_INLINE Value operator-(Value a) { return -a.x; }
    friend FH_INLINE Value operator+(Value a, Value b) { return a.x + b.x; }
    friend FH_INLINE Value operator-(Value a, Value b) { return a.x - b.x; }
    friend FH_INLINE Value operator*(Value a, Value b) { return a.x * b.x; }
    friend FH_INLINE Value operator/(Value a, Value b) { return a.x * quick_reciprocal(b.x); }
    friend FH_INLINE bool operator<(Value a, Value b) { return a.x < b.x; }
    friend FH_INLINE bool operator>(Value a, Value b) { return a.x > b.x; }
  };

  static FH_INLINE Value abs(Value a) { return std::fabs(a.x); }
  static FH_INLINE Value sqrt(Value a) { return quick_sqrt(a.x); }
  static FH_INLINE Value inverse_root(Value a) { return a.x == 0 ? T(0) : quick_inverse_root(a.x); }
  static FH_INLINE Value divide(Value a, T b) { return a.x / b; }
  static FH_INLINE Value sign(Value a) { return a.x == 0 ? T(0) : std::copysign(T(1), a.x); }
  static FH_INLINE Value times_sign(Value a, Value b) { return std::signbit(b.x) ? -a.x : a.x; }
  static FH_INLINE Value log2(Value a) { return std::log2(a.x); }
  static FH_INLINE Value exp2(Value a) { return quick_exp2(a.x); }
  static FH_INLINE Value exp2m1(Value a) { return std::expm1(a.x * T(0.6931471805599453)); }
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
        const auto result = function(patch.rows[0].at[j]);
        values.at[j] = result.value.x;
        derivatives.at[j] = result.derivative.x;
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
