// The arguments of the spectral kernels. Arrays are contiguous and row-major unless they come with
// strides, and no size is zero: Python answers empty calls itself.
#pragma once

#include "common/activation.h"
#include "common/context.h"

namespace fredholm {

constexpr int kMaxAxes = 4;

// The values of `modes` functions at the `nodes` of one grid axis.
struct Axis {
  Array table;  // (modes, pitch), zero past `nodes`; pitch is a multiple of 16
  Index modes = 0;
  Index nodes = 0;
  Index pitch = 0;
  // If mirrored, the first `even` functions are equal at nodes j and nodes - 1 - j, and the rest
  // are opposite there. Otherwise even == modes.
  Index even = 0;
  bool mirrored = false;
};

// Applies each axis's table, from (planes, *nodes, inner) to (planes, *modes, inner), or with
// `expand` its transpose, the other way.
struct Transform {
  Values in, out;  // only the one on the nodes may be narrow
  Index planes = 0;
  Index inner = 1;
  bool expand = false;
  bool adds = false;  // an expansion, to what `out` holds
  int rank = 0;
  Axis axes[kMaxAxes];

  [[nodiscard]] FH_INLINE Index size_in(int axis) const {
    return expand ? axes[axis].modes : axes[axis].nodes;
  }
  [[nodiscard]] FH_INLINE Index size_out(int axis) const {
    return expand ? axes[axis].nodes : axes[axis].modes;
  }
};

// One axis of a Transform, seen in one plane as (outer, size, inner). Projection starts at the
// first axis and expansion ends there, so the pass over the full grid reads or writes whole rows.
struct Step {
  Axis axis;
  Index outer = 1;
  Index inner = 1;
  Index in_size = 0;
  Index out_size = 0;

  Step() = default;
  FH_INLINE Step(const Transform& t, int step) : inner(t.inner) {
    const int current = t.expand ? t.rank - 1 - step : step;
    axis = t.axes[current];
    for (int a = 0; a < current; ++a) outer *= t.axes[a].modes;
    for (int a = current + 1; a < t.rank; ++a) inner *= t.axes[a].nodes;
    in_size = outer * t.size_in(current) * inner;
    out_size = outer * t.size_out(current) * inner;
  }
};

// A sparse matrix in CSR form, applied to each channel's vector:
// out[b, c, j] = sum_t values[t] in[b, c, columns[t]] for starts[j] <= t < starts[j + 1].
struct Remap {
  Array in, out;
  Array starts, columns;  // int32
  Array values;
  Index batch = 0;
  Index channels = 0;
  Index in_size = 0;
  Index out_size = 0;
  bool in_channels_last = false;  // (batch, size, channels) in place of (batch, channels, size)
  bool out_channels_last = false;
};

// A matrix of contiguous vectors over the modes. Strides count real numbers.
struct ModeMatrix {
  Array data;
  Index row_stride = 0;
  Index column_stride = 0;
  bool conjugate = false;
};

// A matrix product per mode: out[p, q, k] = sum_r a[p, r, k] b[r, q, k].
struct Mix {
  ModeMatrix a, b;
  Array out;
  Index rows = 0;
  Index columns = 0;
  Index depth = 0;
  Index modes = 0;
  bool is_complex = false;  // real and imaginary parts alternate
};

// out = activation(weight u + term + bias), on (batch, channels, rows, axis.nodes).
// With a table, term is (batch, rows, axis.modes, out_channels) and is expanded along the last axis
// on the way. Without one it has the shape of out.
struct Layer {
  Values u;
  Array weight, bias, term;
  Values out;
  Axis axis;
  Index batch = 0;
  Index in_channels = 0;
  Index out_channels = 0;
  Index rows = 0;
  Activation activation = Activation::kIdentity;
  double slope = 0;
};

// Here `layer.out` holds the gradient of the output. grad_u may be null.
struct LayerBackward {
  Layer layer;
  Values grad_u;
  Array grad_weight, grad_bias, grad_term;
};

// What follows a Layer in an FNO's block. If `inner` is the layer's output, the block's is
//   last(skip u + weight2 middle(weight1 inner + bias1) + bias2).
struct Tail {
  Array weight1, bias1, weight2, bias2, skip;
  Index hidden = 0;
  bool is_gated = false;  // `skip` is the diagonal of a square matrix
  Activation middle = Activation::kIdentity;
  double middle_slope = 0;
  Activation last = Activation::kIdentity;
  double last_slope = 0;
};

// These two have kernels on the CPU alone.
struct LayerBlock {
  Layer layer;
  Tail tail;
};

struct LayerBlockBackward {
  LayerBackward head;
  Tail tail, grad_tail;
};

// out = weight2 activation(weight1 u + bias1) + bias2, on (batch, channels, points).
struct Mlp {
  Values u;
  Array weight1, bias1, weight2, bias2;
  Values out;
  Index batch = 0;
  Index in_channels = 0;
  Index hidden = 0;
  Index out_channels = 0;
  Index points = 0;
  Activation activation = Activation::kIdentity;
  double slope = 0;
};

// Here `mlp.out` holds the gradient of the output. grad_u may be null.
struct MlpBackward {
  Mlp mlp;
  Values grad_u;
  Array grad_weight1, grad_bias1, grad_weight2, grad_bias2;
};

// A basis names these by its `_code`.
enum class Family : std::uint8_t { kFourier, kCosine, kSine, kLegendre, kWavelet };

// A mother wavelet on [start, start + support), piecewise linear in `resolution` cells per unit.
struct Wavelet {
  Array cells;  // (support * resolution, 2): the value at each cell's left end, and its slope
  int start = 0;
  int support = 0;
  int resolution = 0;
};

// out[b, r, k] = sum_p in[b, r, p] phi_k(points[b, p]), or with `expand` the transpose. phi_k is a
// product over the axes of their families' functions on [0, 1], differentiated orders[axis] times.
struct Scattered {
  Array in, out;
  Array points;  // (meshes, count, rank)
  Index meshes = 0;
  Index rows = 0;
  Index count = 0;
  bool expand = false;
  int rank = 0;
  Family families[kMaxAxes] = {};
  Wavelet wavelets[kMaxAxes] = {};
  int modes[kMaxAxes] = {};
  int orders[kMaxAxes] = {};

  [[nodiscard]] FH_INLINE Index functions() const {
    Index product = 1;
    for (int a = 0; a < rank; ++a) product *= modes[a];
    return product;
  }
};

#define FH_SPECTRAL_KERNELS                 \
  void run(const Transform&, Context&);     \
  void run(const Remap&, Context&);         \
  void run(const Mix&, Context&);           \
  void run(const Layer&, Context&);         \
  void run(const LayerBackward&, Context&); \
  void run(const Mlp&, Context&);           \
  void run(const MlpBackward&, Context&);   \
  void run(const Scattered&, Context&);

#define FH_BLOCK_KERNELS                 \
  void run(const LayerBlock&, Context&); \
  void run(const LayerBlockBackward&, Context&);

// clang-format off
namespace baseline { FH_SPECTRAL_KERNELS FH_BLOCK_KERNELS }
namespace avx2 { FH_SPECTRAL_KERNELS FH_BLOCK_KERNELS }
namespace avx512 { FH_SPECTRAL_KERNELS FH_BLOCK_KERNELS }
namespace cuda { FH_SPECTRAL_KERNELS }
// clang-format on

}  // namespace fredholm
