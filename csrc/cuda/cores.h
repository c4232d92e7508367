// One kernel source for both kinds of cores: the choice between gemm.h and tf32.h.
//
// Tiles are float in shared memory, and reading them bounds a product on tensor cores. Rounding to
// bfloat16 or float16 would save no reads, so those precisions get TF32, which is no coarser.
#pragma once

#include <type_traits>

#include "cuda/tf32.h"

namespace fredholm::cuda {

// What to launch for a kernel that was written for kCores.
template <Cores kCores, class Kernel>
using On = std::conditional_t<kCores == Cores::kTensor, OnTensorCores<Kernel>, Kernel>;

// add_dots of gemm.h.
template <Cores kCores, class T>
FH_DEVICE int add_dots_on(const Totals<T>& totals, const Rows<T>& a, const Rows<T>& b, int depth,
                          int turn = 0) {
  if constexpr (kCores == Cores::kTensor) {
    return add_dots_tf32(totals, a, b, depth, turn);
  } else {
    return add_dots(totals, a, b, depth, turn);
  }
}

}  // namespace fredholm::cuda

// FH_ENTRY for a function template that also takes its Cores.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FH_ENTRY_ON_CORES(Args, kernel)             \
  void run(const Args& args, Context& context) {    \
    if (context.is_double) {                        \
      kernel<double, Cores::kPlain>(args, context); \
    } else if (uses_tensor_cores(context)) {        \
      kernel<float, Cores::kTensor>(args, context); \
    } else {                                        \
      kernel<float, Cores::kPlain>(args, context);  \
    }                                               \
  }
// NOLINTEND(bugprone-macro-parentheses)
