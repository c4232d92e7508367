// Activations and their derivatives for results that are rounded to bfloat16 or float16.
//
// They rest on the hardware's tanh, power of two and reciprocal. The arithmetic is in float: on
// packed halves it would take fewer instructions, but round six times.
#pragma once

#include "cuda/math.h"
#include "cuda/ptx.h"

namespace fredholm::cuda {

// x (1 + tanh(y)) / 2, where y = x (a + b x^2 + c x^4). The hardware's tanh is too coarse for this
// in float16, which takes the same function as x / (1 + 2^(kToPower y)).
struct Gate {
  static constexpr float kToPower = -2 * Activations<Math<float>>::kLog2e;

  float argument[3], twice_derivative[3];  // as polynomials in x^2; the first lacks a factor x

  Gate() = default;
  Gate(float a, float b, float c, Precision format)
      : argument{a, b, c}, twice_derivative{2 * a, 6 * b, 10 * c} {
    if (format != Precision::kFloat16) return;
    for (float& coefficient : argument) coefficient *= kToPower;
  }
};

struct QuickActivation {
  Activation kind;
  float slope;
  Gate gate;

  QuickActivation() = default;
  // The gates of the exact GELU are minimax fits. They err by 2.8e-4 for bfloat16 and by 2.6e-5 for
  // float16, which is a tenth of what either format loses in rounding a number just above 1.
  QuickActivation(Activation activation, double negative_slope, Precision format)
      : kind(activation),
        slope(static_cast<float>(negative_slope)),
        gate(0.79788456F, 0.035677408F, 0, format) {
    if (kind != Activation::kGelu) return;
    gate = format == Precision::kBfloat16
               ? Gate(0.80015709F, 0.034700891F, 0, format)
               : Gate(0.79750788F, 0.037005649F, -0.00035151712F, format);
  }

  template <Precision kFormat>
  static FH_DEVICE Activated<float> gated(float x, const Gate& gate) {
    constexpr bool kQuintic = kFormat == Precision::kFloat16;
    const float square = kQuintic ? std::fmin(x * x, 49.0F) : x * x;  // the quintic turns at 8.3
    const auto at_square = [square](const float (&c)[3]) {
      return (kQuintic ? c[2] * square + c[1] : c[1]) * square + c[0];
    };
    const float y = x * at_square(gate.argument);
    const float open = kFormat == Precision::kFloat16 ? quick_reciprocal(1 + quick_exp2(y))
                                                      : 0.5F * ptx::tanh(y) + 0.5F;
    const float value = x * open;
    return {value, (value - value * open) * at_square(gate.twice_derivative) + open};
  }

  // Through tanh it takes one instruction less, but loses its digits where it is small.
  static FH_DEVICE float sigmoid(float x) {
    return quick_reciprocal(1 + quick_exp2(x * -Activations<Math<float>>::kLog2e));
  }

  // Calls body(f), where f(x) is the activation, so that the choice stays outside body's loops.
  template <Precision kFormat, class Body>
  FH_DEVICE void choose(const Body& body) const {
    using Result = Activated<float>;
    if (kind == Activation::kGelu || kind == Activation::kGeluTanh) {
      body([copy = gate](float x) { return gated<kFormat>(x, copy); });
    } else if (kind == Activation::kIdentity) {
      body([](float x) { return Result{x, 1}; });
    } else if (kind == Activation::kRelu) {
      body([](float x) { return Result{ptx::positive_part(x), x > 0 ? 1.0F : 0.0F}; });
    } else if (kind == Activation::kLeakyRelu) {
      body([below = slope](float x) {
        const float factor = x > 0 ? 1.0F : below;
        return Result{x * factor, factor};
      });
    } else if (kind == Activation::kSilu) {
      body([](float x) {
        const float open =
            kFormat == Precision::kFloat16 ? sigmoid(x) : 0.5F * ptx::tanh(0.5F * x) + 0.5F;
        const float value = x * open;
        return Result{value, value - value * open + open};
      });
    } else if (kind == Activation::kTanh) {
      body([](float x) {
        const float value = ptx::tanh(x);
        return Result{value, 1 - value * value};
      });
    } else {
      body([](float x) {
        const float value = sigmoid(x);
        return Result{value, value - value * value};
      });
    }
  }
};

}  // namespace fredholm::cuda
