// The part of the spherical harmonic transform that runs along the meridians.
#pragma once

#include "common/context.h"

namespace fredholm {

// For each order m < degree, and each l from m up to the degree:
//
//   coefficients[p, l² + l + m], coefficients[p, l² + l - m] = sum_j P_lm(z_j) turns[m] waves[p, j,
//   m]
//
// or with `expand` the transpose, which gives 0 to the further waves. Order 0 has no second entry.
//
// The latitudes are symmetric about the equator, and P_lm(-z) = (-1)^(l - m) P_lm(z). So the tables
// hold the first half alone, with the equator. P is never stored: its recurrence over l runs in
// double, whose range holds sin^m of any latitude at which a degree below 1,900 is not negligible.
struct Meridians {
  Array waves;         // (planes, latitudes, pitch, 2): each circle's Fourier coefficients
  Array coefficients;  // (planes, degree²)
  Array heights;       // (padded half) doubles: z
  Array seeds;         // (degree, padded half) doubles: P_mm(z), times any quadrature weight
  Array steps;         // pairs (a, b) of doubles, where P_(l+1)m = a z P_lm - b P_(l-1)m
  Array turns;         // (degree, 2, 2)
  Index planes = 0;
  Index latitudes = 0;
  Index pitch = 0;
  Index degree = 0;
  bool expand = false;

  [[nodiscard]] FH_INLINE Index half() const { return (latitudes + 1) / 2; }
  [[nodiscard]] FH_INLINE Index padded_half() const { return round_up(half(), 32); }

  // The pairs of order m, from l = m on.
  [[nodiscard]] FH_INLINE const double* steps_of(Index m) const {
    return steps.as<double>() + m * (2 * degree - m + 1);
  }
  template <class T>
  [[nodiscard]] FH_INLINE T* wave(Index plane, Index latitude, Index m) const {
    return waves.as<T>() + ((plane * latitudes + latitude) * pitch + m) * 2;
  }
  // The coefficient of order 0.
  template <class T>
  [[nodiscard]] FH_INLINE T* centre(Index plane, Index l) const {
    return coefficients.as<T>() + plane * degree * degree + l * l + l;
  }
};

// clang-format off
namespace baseline { void run(const Meridians&, Context&); }
namespace avx2 { void run(const Meridians&, Context&); }
namespace avx512 { void run(const Meridians&, Context&); }
namespace cuda { void run(const Meridians&, Context&); }
// clang-format on

}  // namespace fredholm
