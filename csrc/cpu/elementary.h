// Elementary functions on SIMD vectors for any argument, with the special values of the C library.
// Those of math.h are quicker, but serve only the ranges that activations need.
#pragma once

#include <cmath>

#include "cpu/math.h"

namespace fredholm::FH_ISA {

template <class T>
struct Elementary {
  using V = Vec<T>;
  using Integers = Vec<Bits<T>>;
  using Limits = std::numeric_limits<T>;
  using Quick = Math<T>;
  static constexpr bool kIsFloat = sizeof(T) == 4;
  static constexpr int kMantissa = Limits::digits - 1;
  static constexpr T kPi = std::numbers::pi_v<T>;

  static FH_INLINE V all(T value) { return broadcast(value); }

  template <class Mask>
  static FH_INLINE bool any(Mask mask) {
    return sum_lanes<T>(mask ? all(1) : V{}) != 0;
  }

  // To the nearest whole number, and on a tie to the even one.
  static FH_INLINE V round(V x) {
    constexpr T kWhole = T(Bits<T>{1} << kMantissa);  // from here on, every number is
    const V size = Quick::abs(x);
    return size < kWhole ? Quick::times_sign((size + kWhole) - kWhole, x) : x;
  }

  static FH_INLINE V floor(V x) {
    const V nearest = round(x);
    return nearest > x ? nearest - T(1) : nearest;
  }

  // Exact, as in the C library, which serves where a fused multiply-add would not be.
  static FH_INLINE V fmod(V a, V b) {
#if defined(__FMA__) || defined(__aarch64__)
    const V size = Quick::abs(a);
    const V unit = Quick::abs(b);
    const V times = floor(size / unit);  // or one too many
    if (!any(~((times < T(Bits<T>{1} << kMantissa)) & (unit < Limits::infinity())))) {
      V rest;
      for (int l = 0; l < kLanes<T>; ++l) rest[l] = fused(-times[l], unit[l], size[l]);
      return Quick::times_sign(rest < 0 ? rest + unit : rest, a);
    }
#endif
    for (int l = 0; l < kLanes<T>; ++l) a[l] = static_cast<T>(::fmod(double{a[l]}, double{b[l]}));
    return a;
  }

  static FH_INLINE V exp(V x) {
    const Split s = split(x);
    return scaled(s.rest + T(1), s.whole);
  }

  static FH_INLINE V expm1(V x) {
    const Split s = split(x);
    const V power = scaled(all(1), s.whole);
    return x > T(40) ? scaled(s.rest + T(1), s.whole) : power * s.rest + (power - T(1));
  }

  static FH_INLINE V log(V x) {
    constexpr T kLift = T(Bits<T>{1} << kMantissa);
    const auto is_subnormal = x < Limits::min();
    const V found =
        Quick::log2(is_subnormal ? x * kLift : x) - (is_subnormal ? all(kMantissa) : V{});
    const V special = x == 0 ? all(-Limits::infinity()) : (x > 0 ? x : all(Limits::quiet_NaN()));
    return ((x > 0) & (x < Limits::infinity())) ? found * std::numbers::ln2_v<T> : special;
  }

  // The quotient makes up for the rounding of 1 + x.
  static FH_INLINE V log1p(V x) {
    const V sum = x + T(1);
    const V kept = sum - T(1);
    return kept == 0 ? x : log(sum) * (kept == x ? all(1) : x / kept);
  }

  static FH_INLINE V pow(V a, V b) {
    const V size = Quick::abs(a) == 1 ? all(1) : exp(b * log(Quick::abs(a)));
    const V of_negative = round(b * T(0.5)) * T(2) == b ? size : -size;
    const V whole_or_not =
        round(b) == b ? of_negative : (a < Limits::lowest() ? size : all(Limits::quiet_NaN()));
    return b == 0 ? all(1) : (a < 0 ? whole_or_not : size);
  }

  // sin(x + kQuarters pi / 2).
  template <int kQuarters>
  static FH_INLINE V wave(V x) {
    const V shifted = x * (2 / kPi) + kRound;
    const V turns = shifted - kRound;
    V r;  // pi / 2 is in parts, of which all but the last have exact products with `turns`
    if constexpr (kIsFloat) {
      r = x - turns * 1.5703125F - turns * 4.837512969970703125e-4F;
      r = r - turns * 7.549533620476723e-8F - turns * 2.5633440682570896e-12F;
    } else {
      r = x - turns * 1.57079632673412561417 - turns * 6.07710050630396597660e-11;
      r = r - turns * 2.02226624879595063154e-21;
    }
    const Integers quarter = reinterpret_cast<Integers>(shifted) + kQuarters;
    const V sine = r - r * (r * r) * series<3, 2, kIsFloat ? 4 : 8>(-(r * r));
    const V cosine = series<0, 2, kIsFloat ? 6 : 10>(-(r * r));
    const V size = (quarter & 1) != 0 ? cosine : sine;
    const V found = (quarter & 2) != 0 ? -size : size;
    return any(Quick::abs(x) > T(kIsFloat ? 1e4 : 1e6)) ? far_wave(x, found, kQuarters) : found;
  }

  static FH_INLINE V atan2(V y, V x) {
    const V a = Quick::abs(x);
    const V b = Quick::abs(y);
    const V ratio = a == b ? (a == 0 ? V{} : all(1)) : (a < b ? a : b) / (a < b ? b : a);
    const auto is_steep = ratio > T(0.41421356237309503);  // tan(pi / 8)
    const V t = is_steep ? (ratio - T(1)) / (ratio + T(1)) : ratio;
    V sum{};
#pragma GCC unroll 21
    for (int n = kIsFloat ? 17 : 41; n > 0; n -= 2) sum = T(1.0 / n) - sum * (t * t);
    const V octant = t * sum + (is_steep ? all(kPi / 4) : V{});
    const V quadrant = a < b ? kPi / 2 - octant : octant;
    return Quick::times_sign(reinterpret_cast<Integers>(x) < 0 ? kPi - quadrant : quadrant, y);
  }

  static FH_INLINE V erfc(V x) {
    const V tail = upper_tail(Quick::abs(x));
    return x < 0 ? T(2) - tail : tail;
  }

  static FH_INLINE V erf(V x) {
    V sum{};
    FH_UNROLL
    for (int n = kIsFloat ? 6 : 12; n >= 0; --n) {
      sum = T(2 * std::numbers::inv_sqrtpi / (factorial(n) * (2 * n + 1))) - sum * (x * x);
    }
    const V size = Quick::abs(x);
    return size < T(0.5) ? x * sum : Quick::times_sign(T(1) - upper_tail(size), x);
  }

 private:
  // Adding this rounds a small number to a whole one, which is left in the lowest bits.
  static constexpr T kRound = T(1.5) * T(Bits<T>{1} << kMantissa);

  static FH_INLINE T fused(T a, T b, T c) {
    if constexpr (kIsFloat) return __builtin_fmaf(a, b, c);
    if constexpr (!kIsFloat) return __builtin_fma(a, b, c);
  }

  static constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

  // The sum of x^k / (kFirst + k kStep)! over k < kCount.
  template <int kFirst, int kStep, int kCount>
  static FH_INLINE V series(V x) {
    constexpr T kCoefficient = T(1 / factorial(kFirst));
    if constexpr (kCount == 1) {
      return all(kCoefficient);
    } else {
      return series<kFirst + kStep, kStep, kCount - 1>(x) * x + kCoefficient;
    }
  }

  // e^x = 2^whole (1 + rest)
  struct Split {
    V whole, rest;
  };

  static FH_INLINE Split split(V x) {
    const V limit = all(kIsFloat ? 110 : 750);
    x = limit < x ? limit : x;  // in this order, NaN passes
    x = -limit > x ? -limit : x;
    const V whole = (x * std::numbers::log2e_v<T> + kRound) - kRound;
    constexpr double kShort = kIsFloat ? 0.693359375 : 6.93147180369123816490e-1;  // near log 2
    constexpr double kLeft = kIsFloat ? -2.12194440054690583e-4 : 1.90821492927058770002e-10;
    const V r = x - whole * T(kShort) - whole * T(kLeft);
    return {whole, r * series<1, 1, kIsFloat ? 7 : 13>(r)};
  }

  // x 2^whole
  static FH_INLINE V scaled(V x, V whole) {
#ifdef __AVX512F__
    if constexpr (kIsFloat) return _mm512_maskz_scalef_ps(0xffff, x, whole);
    if constexpr (!kIsFloat) return _mm512_maskz_scalef_pd(0xff, x, whole);
#else
    const auto power = [](V n) FH_LAMBDA {
      using Unsigned = Vec<std::make_unsigned_t<Bits<T>>>;
      const V biased = n + (kRound + T(Limits::max_exponent - 1));
      return reinterpret_cast<V>(reinterpret_cast<Unsigned>(biased) << kMantissa);
    };
    const V half = (whole * T(0.5) + kRound) - kRound;  // one power may be out of range
    return x * power(half) * power(whole - half);
#endif
  }

  // Far from 0, only the C library reduces the argument exactly.
  __attribute__((noinline)) static V far_wave(V x, V found, int quarters) {
    for (int l = 0; l < kLanes<T>; ++l) {
      const double angle = x[l];
      if (::fabs(angle) > (kIsFloat ? 1e4 : 1e6)) {
        found[l] = static_cast<T>(quarters == 0 ? ::sin(angle) : ::cos(angle));
      }
    }
    return found;
  }

  // erfc(x) for x >= 0, from Chebyshev fits of (1 + 2 x) exp(x^2) erfc(x) in (x - 4) / (x + 4).
  static FH_INLINE V upper_tail(V x) {
    x = Activations<Quick>::at_most(x, T(kIsFloat ? 10.5 : 27.5));
    const V q = (x - T(4)) / (x + T(4));
    V fit;
    if constexpr (kIsFloat) {
      fit = polynomial<T>(q, 1.232995091, -0.1396205285, 0.01538250956, 0.0680748151, -0.1010991006,
                          0.09393150555, -0.06582960645, 0.03672477679, -0.01773490346,
                          0.004603514553);
    } else {
      fit =
          polynomial<T>(q, 1.23299511862555255, -0.139621116840562639, 0.0153796521026064346,
                        0.0680970542547107463, -0.101039066035593044, 0.0937328349977247735,
                        -0.0663303658271373971, 0.0371675155460058673, -0.0161977338962839298,
                        0.00503196992545469125, -0.000757774313551726117, -0.000199256578476321492,
                        0.000150625738372854062, -0.0000243989171536657064,
                        -0.0000112323425606320987, 5.70728322848927049e-6, 3.10460887018164098e-7,
                        -8.19080314845004045e-7, 5.82958602510365107e-8, 1.01815576392315893e-7,
                        -9.22978296490656823e-9, -8.82782413947626466e-9);
    }
    return fit / (x * T(2) + T(1)) * exp(-x * x);
  }
};

}  // namespace fredholm::FH_ISA
