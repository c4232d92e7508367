// The arguments of the kernels of a learned partition of unity. Arrays are contiguous and
// row-major, and no size is zero.
#pragma once

#include "common/context.h"

namespace fredholm {

// For each sample and head, with a 1 appended to each point's key k and value v:
//
//   s_jg = softmax over g of matrix_g . k_j,     F = sum_j w_j sum_g s_jg (tokens_g . v_j).
//
// Each result is a derivative of F, and is computed if its array is given. Pooling is the one in
// the tokens, and blending the one in the values. Without `weights`, they are all 1.
// Weighted pooling comes alone, without any other result.
struct Slices {
  Array keys;     // (samples, heads, key_width, points)
  Array values;   // (samples, heads, value_width, points)
  Array weights;  // (meshes, points)
  Array matrix;   // (heads, slices, key_width + 1)
  Array tokens;   // (samples, heads, slices, value_width + 1)

  Array of_tokens, of_values, of_keys;
  Array of_matrix;   // (samples, heads, slices, key_width + 1); it comes with of_keys
  Array of_weights;  // (samples, heads, points); it needs of_keys

  Index samples = 0;
  Index meshes = 0;  // 1, or one for each sample
  Index points = 0;
  int heads = 0;
  int slices = 0;
  int key_width = 0;
  int value_width = 0;

  // `unit` counts through the samples and their heads.
  template <class T>
  [[nodiscard]] FH_INLINE const T* weights_of(Index unit) const {
    return weights.as<T>() + (meshes > 1 ? unit / heads : 0) * points;
  }
};

// out = (u - mean) / sqrt(variance + epsilon) over the channels of each point. With `grad`, out is
// instead the gradient of u. All are (samples, channels, points).
struct Normalisation {
  Array u, grad, out;
  Index samples = 0;
  Index channels = 0;
  Index points = 0;
  double epsilon = 0;
};

// One pass of a transformer's block, on the CPU. With n the normalisation above, and five maps:
//
//   sums = pooling of the values (value n(u)) by the keys (key n(u))
//   middle = u + join (blending of the tokens by those keys) + bias
//   out = middle + second gelu(first n(middle) + bias) + bias
//
// The tokens come from the sums, between two passes. A head has the width channels / heads.
struct SliceBlock {
  enum class Pass : std::uint8_t {
    kPool,         // gives the sums and the keys
    kFinish,       // gives out
    kPullNetwork,  // gives the keys, and the gradients of middle (in out), of the heads, of the
                   // tokens (in sums) and of the last three maps
    kPullPool,     // its tokens are the sums' gradient and then the tokens, side by side; it
                   // completes the gradient of u in out, and gives the remaining ones
  };

  Array u;        // (samples, channels, points), like grad and out
  Array weights;  // (meshes, points)
  Array matrix;   // (heads, slices, width + 1)
  Array maps;     // (5, channels, channels), like their transposes
  Array biases;   // (3, channels)
  Array keys;     // as large as u on a multiple of 64 points, in the kernel's own order
  Array transposes;
  Array tokens;  // (samples, heads, slices, width), or 2 width + 1 for kPullPool
  Array grad;
  Array of_heads;  // like the keys
  Array out;
  Array sums;  // (samples, heads, slices, width + 1)
  Array of_maps, of_biases, of_matrix;

  Index samples = 0;
  Index channels = 0;
  Index points = 0;
  Index meshes = 0;
  Index heads = 0;
  Index slices = 0;
  double epsilon = 0;
  Pass pass = Pass::kPool;
};

#define FH_SLICE_KERNELS             \
  void run(const Slices&, Context&); \
  void run(const Normalisation&, Context&);

// clang-format off
namespace baseline { FH_SLICE_KERNELS void run(const SliceBlock&, Context&); }
namespace avx2 { FH_SLICE_KERNELS void run(const SliceBlock&, Context&); }
namespace avx512 { FH_SLICE_KERNELS void run(const SliceBlock&, Context&); }
namespace cuda { FH_SLICE_KERNELS }
// clang-format on

namespace cuda {

// Whether a card's shared memory holds a head of these sizes.
bool slices_fit(int device, int slices, int key_width, int value_width, int itemsize);

}  // namespace cuda

}  // namespace fredholm
