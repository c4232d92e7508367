// Applies stencils, or their transpose, with a thread for each stencil and row. Neighbouring
// threads take neighbouring rows, so they share indices and weights, and their values lie side by
// side. The transpose adds atomically.
#include "cuda/launch.h"
#include "mesh/args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct StencilKernel {
  static constexpr int kThreads = 256;
  static constexpr int kResident = 4;
  static constexpr int kOutputs = 3;  // at once

  Stencil s;

  FH_DEVICE void operator()(Index block) const {
    Index i = block * kThreads + thread_index();
    const Index r = pop_digit(i, s.rows);
    if (i >= s.stencils) return;
    T* values = s.values.as<T>() + r;
    T* centre = values + s.point(i, 0) * s.rows;
    for (Index first = 0; first < s.outputs; first += kOutputs) {
      const int count = clip(s.outputs - first, kOutputs);
      const T* weights = s.weights.as<T>() + i * s.width * s.outputs + first;
      T* out = s.sums.as<T>() + (i * s.outputs + first) * s.rows + r;
      T sums[kOutputs] = {};
      FH_UNROLL
      for (int t = 0; t < kOutputs; ++t) {
        if (s.is_transposed && t < count) sums[t] = out[t * s.rows];
      }
      T own = s.is_transposed ? T(0) : *centre;
      for (Index k = 0; k < s.width; ++k, weights += s.outputs) {
        T* other = values + s.point(i, 1 + k) * s.rows;
        T term = s.is_transposed ? T(0) : *other - own;
        FH_UNROLL
        for (int t = 0; t < kOutputs; ++t) {
          if (t < count && s.is_transposed) term += weights[t] * sums[t];
          if (t < count && !s.is_transposed) sums[t] += weights[t] * term;
        }
        if (s.is_transposed) {
          atomicAdd(other, term);
          own -= term;
        }
      }
      if (s.is_transposed) atomicAdd(centre, own);
      FH_UNROLL
      for (int t = 0; t < kOutputs; ++t) {
        if (!s.is_transposed && t < count) out[t * s.rows] = sums[t];
      }
    }
  }
};

template <class T>
void stencil(const Stencil& s, Context& context) {
  launch(context, StencilKernel<T>{s}, ceil_div(s.stencils * s.rows, StencilKernel<T>::kThreads),
         0);
}

}  // namespace

FH_ENTRY(Stencil, stencil)

}  // namespace fredholm::cuda
