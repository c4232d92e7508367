// Elementary functions on SIMD vectors, and the activations built on them.
#pragma once

#include <limits>
#include <numbers>

#include "common/activation.h"
#include "cpu/simd.h"

namespace fredholm::FH_ISA {

template <class T>
struct Math {
  using Scalar = T;
  using Value = Vec<T>;
  using Integers = Vec<Bits<T>>;

  static FH_INLINE Value abs(Value x) {
    return reinterpret_cast<Value>(reinterpret_cast<Integers>(x) &
                                   std::numeric_limits<Bits<T>>::max());
  }

  static FH_INLINE Value sqrt(Value x) {
#if defined(__AVX512F__)
    // With a mask, since g++ 12 takes the plain form's unused operand for an uninitialised one.
    if constexpr (sizeof(T) == 4) return _mm512_maskz_sqrt_ps(0xffff, x);
    if constexpr (sizeof(T) == 8) return _mm512_maskz_sqrt_pd(0xff, x);
#elif defined(__AVX2__) && FH_VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4) return _mm256_sqrt_ps(x);
    if constexpr (sizeof(T) == 8) return _mm256_sqrt_pd(x);
#else
    for (int l = 0; l < kLanes<T>; ++l) x[l] = static_cast<T>(__builtin_sqrt(x[l]));
    return x;
#endif
  }

  // 1 / sqrt(x), but 0 at 0. The hardware's estimate has 14 bits, and each Newton step doubles
  // them.
  static FH_INLINE Value inverse_root(Value x) {
#if defined(__AVX512F__)
    constexpr int kZeroOrInfinite = 0x0a;
    const auto step = [=](Value y) FH_LAMBDA { return y * (T(1.5) - (x * y) * (y * T(0.5))); };
    if constexpr (sizeof(T) == 4) {
      const Value y = _mm512_maskz_rsqrt14_ps(0xffff, x);
      return _mm512_mask_mov_ps(step(y), _mm512_fpclass_ps_mask(x, kZeroOrInfinite), Value{});
    } else {
      const Value y = _mm512_maskz_rsqrt14_pd(0xff, x);
      return _mm512_mask_mov_pd(step(step(y)), _mm512_fpclass_pd_mask(x, kZeroOrInfinite), Value{});
    }
#else
    return x == 0 ? x : T(1) / sqrt(x);
#endif
  }

  static FH_INLINE Value divide(Value a, T b) { return a / b; }

  // a, negated if the sign bit of b is set.
  static FH_INLINE Value times_sign(Value a, Value b) {
    const Integers sign = reinterpret_cast<Integers>(b) & std::numeric_limits<Bits<T>>::min();
    return reinterpret_cast<Value>(reinterpret_cast<Integers>(a) ^ sign);
  }

  // -1, 0 or 1; for NaN, any of them.
  static FH_INLINE Value sign(Value x) {
#if defined(__AVX512F__)
    // One digit per class of number, from the right: two NaNs, 0, 1, -inf, inf, negative, positive.
    const auto table = reinterpret_cast<__m512i>(broadcast(static_cast<Bits<T>>(0xa9a9a888U)));
    if constexpr (sizeof(T) == 4) return _mm512_fixupimm_ps(x, x, table, 0);
    if constexpr (sizeof(T) == 8) return _mm512_fixupimm_pd(x, x, table, 0);
#else
    return x != 0 ? times_sign(broadcast(T(1)), x) : Value{};
#endif
  }

  // For positive, finite x. Subnormal numbers count as about the least normal one.
  static FH_INLINE Value log2(Value x) {
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    // x = 2^whole m with m within a factor sqrt 2 of 1, and log m = 2 atanh s.
    const auto bits = reinterpret_cast<Integers>(x);
    const Integers whole =
        (bits - reinterpret_cast<Integers>(broadcast(T(0.70710678118654752)))) >> kMantissa;
    const auto m = reinterpret_cast<Value>(bits - whole * (Bits<T>{1} << kMantissa));
    const Value s = (m - T(1)) / (m + T(1));
    Value series{};
    FH_UNROLL
    for (int n = sizeof(T) == 4 ? 9 : 21; n > 0; n -= 2) {
      series = series * (s * s) + T(2 * std::numbers::log2e / n);
    }
    return __builtin_convertvector(whole, Value) + s * series;
  }

  static FH_INLINE Value exp2(Value x, T least = kFlush) {
    const Split s = split(x);
    return x < least ? Value{} : s.power * s.rest + s.power;
  }

  static FH_INLINE Value exp2m1(Value x) {
    const Split s = split(x);
    return x < kFlush ? broadcast(T(-1)) : s.power * s.rest + (s.power - T(1));
  }

 private:
  // Results this small become 0, which keeps slow subnormal numbers out of later products.
  static constexpr T kFlush = sizeof(T) == 4 ? -90 : -960;

  // 2^x = power * (1 + rest), where power is a whole power of two.
  struct Split {
    Value power, rest;
  };

  static FH_INLINE Split split(Value x) {
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    // Adding this rounds x to an integer and leaves its biased exponent in the lowest bits.
    constexpr T kRound =
        T(1.5) * T(Bits<T>{1} << kMantissa) + T(std::numeric_limits<T>::max_exponent - 1);
    const Value shifted = x + kRound;
    const Value f = x - (shifted - kRound);
    const auto power = reinterpret_cast<Value>(
        reinterpret_cast<Vec<std::make_unsigned_t<Bits<T>>>>(shifted) << kMantissa);
    if constexpr (sizeof(T) == 4) {
      return {power, f * polynomial<T>(f, 0.693147195, 0.24022349, 0.0555033385, 0.00966637312,
                                       0.00134001707)};
    } else {
      return {power, f * polynomial<T>(
                             f, 0.69314718055994531, 0.24022650695910098, 0.055504108664821659,
                             0.0096181291076068867, 0.0013333558146396292, 0.00015403530441738712,
                             1.5252733852957276e-5, 1.321544258650198e-6, 1.0178051876081221e-7,
                             7.0725862016654932e-9, 4.4566517720026629e-10)};
    }
  }
};

template <class T>
using VectorActivations = Activations<Math<T>>;

}  // namespace fredholm::FH_ISA
