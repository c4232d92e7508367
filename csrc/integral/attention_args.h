// The arguments of attention over the edges of a graph. For each sample and head,
//
//   out_i = sum_j p_ij values_j,  p_ij = w_ij exp(scale (s_ij - peak_i)) / total_i,
//
// where s_ij = queries_i . keys_j, and w_ij is the source's weight times the pair's factor. A
// pair whose w is 0 is not read. A query without pairs has the result 0.
#pragma once

#include "integral/args.h"

namespace fredholm {

// On CUDA, both widths are multiples of 4 up to kWidestOnCard, arrays are aligned to 16 bytes, and
// at a half precision the keys and the values are stored in it.
struct Attention {
  static constexpr Index kWidestOnCard = 256;

  Pairs pairs;
  Array queries, keys, values;  // (samples, points, heads, width), like out
  Array weights;                // (samples, sources)
  Array out;
  Array moments;  // (samples, queries, heads, 2): the peak and the total
  Index samples = 0;
  Index heads = 0;
  Index key_width = 0;
  Index value_width = 0;
  double scale = 1;
};

// It reads `out` and `moments`. The gradients start as zeros.
struct AttentionBackward {
  Attention attention;
  Array grad;
  Array grad_queries, grad_keys, grad_values;
  Array grad_logs;  // null, or (samples, sources, heads): in the logarithm of the weights
};

#define FH_ATTENTION_KERNELS            \
  void run(const Attention&, Context&); \
  void run(const AttentionBackward&, Context&);

// clang-format off
namespace baseline { FH_ATTENTION_KERNELS }
namespace avx2 { FH_ATTENTION_KERNELS }
namespace avx512 { FH_ATTENTION_KERNELS }
namespace cuda { FH_ATTENTION_KERNELS }
// clang-format on

}  // namespace fredholm
