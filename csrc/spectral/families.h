// The one-dimensional bases on [0, 1] and their derivatives, for the scattered-point kernels.
#pragma once

#include <cmath>

#include "spectral/args.h"

namespace fredholm {

constexpr double kPi = 3.14159265358979323846;

// Trigonometric function k is amplitude * cos(pi * (half_cycles * x + quarter_turns / 2)).
template <class T>
struct Wave {
  int half_cycles;
  int quarter_turns;
  T amplitude;

  FH_INLINE Wave(Family family, int k, int order) {
    const bool fourier = family == Family::kFourier;
    const bool sine = family == Family::kSine || (fourier && k > 0 && k % 2 == 0);
    half_cycles = fourier ? k + k % 2 : k + (sine ? 1 : 0);
    quarter_turns = (order + (sine ? 3 : 0)) % 4;
    amplitude = half_cycles == 0 ? T(1) : T(1.4142135623730951);
    for (int i = 0; i < order; ++i) amplitude *= T(kPi) * static_cast<T>(half_cycles);
  }
};

// Derivative `order` of the Legendre polynomials in t = 2 x - 1. It is 0 below degree `order`,
// `first()` at it, and P[k + 1] = forward(k) t P[k] - backward(k) P[k - 1] from there on.
template <class T>
struct LegendreRecurrence {
  int order;

  [[nodiscard]] FH_INLINE T first() const {
    T value = 1;
    for (int i = 1; i <= order; ++i) value *= static_cast<T>(4 * i - 2);
    return value;
  }
  [[nodiscard]] FH_INLINE T forward(int k) const { return T(2 * k + 1) / T(k - order + 1); }
  [[nodiscard]] FH_INLINE T backward(int k) const { return T(k + order) / T(k - order + 1); }
  [[nodiscard]] FH_INLINE T norm(int k) const { return static_cast<T>(::sqrt(2.0 * k + 1)); }
};

// Function 0 is the constant; function 2^l + s is 2^(l/2) psi(2^l x - s), with period 1.
template <class T>
FH_INLINE T wavelet_value(const Wavelet& wavelet, int k, int order, double x) {
  if (k == 0 || order > 1) return order == 0 ? T(1) : T(0);
  Index shifts = 1;
  while (2 * shifts <= k) shifts *= 2;
  const Index period = shifts * wavelet.resolution;
  const double position = (x - ::floor(x)) * static_cast<double>(period);
  if (!(position >= 0)) return static_cast<T>(position);  // NaN must not become an index
  const auto whole = static_cast<Index>(position);
  const T offset = static_cast<T>((position - static_cast<double>(whole)) / wavelet.resolution);
  const T* cells = wavelet.cells.as<T>();
  T sum = 0;
  for (Index cell = (whole - (k - shifts + wavelet.start) * wavelet.resolution) & (period - 1);
       cell < Index{wavelet.support} * wavelet.resolution; cell += period) {
    const T slope = cells[2 * cell + 1];
    sum += order == 0 ? cells[2 * cell] + offset * slope : slope * static_cast<T>(shifts);
  }
  return sum * static_cast<T>(::sqrt(static_cast<double>(shifts)));
}

}  // namespace fredholm
