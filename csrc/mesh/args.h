// The arguments of the stencil kernels. Arrays are contiguous and row-major, and no size is zero.
#pragma once

#include "common/context.h"

namespace fredholm {

// sums[i, t, r] = sum_k weights[i, k, t] (values[indices[i, 1 + k], r] - values[indices[i, 0], r]).
//
// With `is_transposed`, the transpose of that map reads `sums` and adds to `values`.
struct Stencil {
  Array values;   // (points, rows)
  Array sums;     // (stencils, outputs, rows)
  Array indices;  // (stencils, 1 + width) in int64
  Array weights;  // (stencils, width, outputs)
  Index points = 0;
  Index stencils = 0;
  Index width = 0;
  Index outputs = 0;
  Index rows = 0;
  bool is_transposed = false;

  // An index out of range reads the last point, so that no damaged graph reaches other memory.
  [[nodiscard]] FH_INLINE Index point(Index i, Index k) const {
    const Index found = indices.as<Index>()[i * (1 + width) + k];
    return found < 0 || found >= points ? points - 1 : found;
  }
};

// clang-format off
namespace baseline { void run(const Stencil&, Context&); }
namespace avx2 { void run(const Stencil&, Context&); }
namespace avx512 { void run(const Stencil&, Context&); }
namespace cuda { void run(const Stencil&, Context&); }
// clang-format on

}  // namespace fredholm
