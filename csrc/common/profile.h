// The radial profiles as functions of s = r^2, and their derivatives in s, written once for SIMD
// vectors and for CUDA scalars. `Math` is as in activation.h, with sqrt. NaN passes through.
#pragma once

#include "common/activation.h"

namespace fredholm {

// In the order of PROFILES in kernels/profiles.py.
enum class Profile : std::uint8_t {
  kGaussian,
  kMatern12,
  kMatern32,
  kMatern52,
  kCauchy,
  kWendland
};

template <class Math>
struct Profiles {
  using V = typename Math::Value;
  using T = typename Math::Scalar;
  using Base = Activations<Math>;

  template <Profile kind>
  struct Function {
    // At s = factor * square, which the Gaussian has in one product with its own constant.
    FH_INLINE Activated<V> operator()(V square, T factor = 1) const {
      [[maybe_unused]] const V s = square * factor;
      if constexpr (kind == Profile::kGaussian) {
        const V bell = Math::exp2(square * (factor * T(-0.5) * Base::kLog2e));
        return {bell, bell * T(-0.5)};
      } else if constexpr (kind == Profile::kCauchy) {
        const V value = T(1) / (s + T(1));
        return {value, -value * value};
      } else if constexpr (kind == Profile::kWendland) {
        const V r = Math::sqrt(Base::at_most(s, T(1)));
        const V rest = T(1) - r;
        const V cube = rest * rest * rest;
        return {cube * rest * (r * T(4) + T(1)), cube * T(-10)};
      } else {
        const V finite = Base::at_most(s, T(1e8));  // or infinity would meet 0
        const V r = Math::sqrt(finite);
        const V decay = Math::exp2(r * -Base::kLog2e);
        if constexpr (kind == Profile::kMatern12) {
          return {decay, r > V{} ? decay * T(-0.5) / r : r};
        } else if constexpr (kind == Profile::kMatern32) {
          return {decay * (r + T(1)), decay * T(-0.5)};
        } else {
          return {decay * (finite * T(1.0 / 3) + r + T(1)), decay * (r + T(1)) * T(-1.0 / 6)};
        }
      }
    }
  };

  // Calls body(f), where f(s) is the profile, so that the choice stays outside body's loops.
  template <class Body>
  static FH_INLINE void choose(Profile kind, const Body& body) {
    switch (kind) {
      case Profile::kGaussian:
        return body(Function<Profile::kGaussian>{});
      case Profile::kMatern12:
        return body(Function<Profile::kMatern12>{});
      case Profile::kMatern32:
        return body(Function<Profile::kMatern32>{});
      case Profile::kMatern52:
        return body(Function<Profile::kMatern52>{});
      case Profile::kCauchy:
        return body(Function<Profile::kCauchy>{});
      case Profile::kWendland:
        return body(Function<Profile::kWendland>{});
    }
  }
};

}  // namespace fredholm
