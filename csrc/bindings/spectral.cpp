// The spectral kernels' Python signatures. Tuples hold the fields of their structs in order.
#include <vector>

#include "bindings/call.h"

namespace fredholm {
namespace {

using AxisFields = std::tuple<Array, Index, Index, Index, Index, bool>;
using MatrixFields = std::tuple<Array, Index, Index, bool>;
using WaveletFields = std::tuple<Array, int, int, int>;
using FamilyFields = std::tuple<int, WaveletFields, int, int>;
using MeridianFields =
    std::tuple<Array, Array, Array, Array, Array, Array, Index, Index, Index, Index, bool>;
using LayerFields = std::tuple<Values, Array, Array, Array, Values, AxisFields, Index, Index, Index,
                               Index, int, double>;
using TailFields =
    std::tuple<Array, Array, Array, Array, Array, Index, bool, int, double, int, double>;
using MlpFields = std::tuple<Values, Array, Array, Array, Array, Values, Index, Index, Index, Index,
                             Index, int, double>;

int checked_rank(std::size_t rank) {
  if (rank < 1 || rank > kMaxAxes) throw std::invalid_argument("kernels take one to four axes");
  return static_cast<int>(rank);
}

Layer make_layer(const LayerFields& fields) {
  const auto& [u, weight, bias, term, out, axis, batch, in, width, rows, activation, slope] =
      fields;
  return {u,
          weight,
          bias,
          term,
          out,
          make<Axis>(axis),
          batch,
          in,
          width,
          rows,
          static_cast<Activation>(activation),
          slope};
}

Tail make_tail(const TailFields& fields) {
  const auto& [w1, b1, w2, b2, skip, hidden, is_gated, middle, middle_slope, last, last_slope] =
      fields;
  return {w1,           b1,
          w2,           b2,
          skip,         hidden,
          is_gated,     static_cast<Activation>(middle),
          middle_slope, static_cast<Activation>(last),
          last_slope};
}

Mlp make_mlp(const MlpFields& fields) {
  const auto& [u, w1, b1, w2, b2, out, batch, in, hidden, width, points, activation, slope] =
      fields;
  return {u,     w1, b1,     w2,    b2,     out,
          batch, in, hidden, width, points, static_cast<Activation>(activation),
          slope};
}

void transform(const Call& call, Values in, Values out, Index planes, Index inner, bool expand,
               bool adds, const std::vector<AxisFields>& axes) {
  Transform args{in, out, planes, inner, expand, adds, checked_rank(axes.size()), {}};
  for (int a = 0; a < args.rank; ++a) args.axes[a] = make<Axis>(axes[a]);
  invoke(call, args);
}

void remap(const Call& call, Array in, Array out, Array starts, Array columns, Array values,
           Index batch, Index channels, Index in_size, Index out_size, bool in_last,
           bool out_last) {
  invoke(call, Remap{in, out, starts, columns, values, batch, channels, in_size, out_size, in_last,
                     out_last});
}

void mix(const Call& call, const MatrixFields& a, const MatrixFields& b, Array out, Index rows,
         Index columns, Index depth, Index modes, bool is_complex) {
  invoke(call, Mix{make<ModeMatrix>(a), make<ModeMatrix>(b), out, rows, columns, depth, modes,
                   is_complex});
}

void layer(const Call& call, const LayerFields& fields) { invoke(call, make_layer(fields)); }

void layer_backward(const Call& call, const LayerFields& fields, Values u, Array weight, Array bias,
                    Array term) {
  invoke(call, LayerBackward{make_layer(fields), u, weight, bias, term});
}

void block(const Call& call, const LayerFields& head, const TailFields& tail) {
  invoke(call, LayerBlock{make_layer(head), make_tail(tail)});
}

void block_backward(const Call& call, const LayerFields& head, const TailFields& tail, Values u,
                    Array weight, Array bias, Array term, const TailFields& grad_tail) {
  invoke(call,
         LayerBlockBackward{
             {make_layer(head), u, weight, bias, term}, make_tail(tail), make_tail(grad_tail)});
}

void mlp(const Call& call, const MlpFields& fields) { invoke(call, make_mlp(fields)); }

void mlp_backward(const Call& call, const MlpFields& fields, Values u, Array w1, Array b1, Array w2,
                  Array b2) {
  invoke(call, MlpBackward{make_mlp(fields), u, w1, b1, w2, b2});
}

void scattered(const Call& call, Array in, Array out, Array points, Index meshes, Index rows,
               Index count, bool expand, const std::vector<FamilyFields>& axes) {
  Scattered args{in, out, points, meshes, rows, count, expand, checked_rank(axes.size())};
  for (int a = 0; a < args.rank; ++a) {
    const auto& [family, wavelet, modes, order] = axes[a];
    args.families[a] = static_cast<Family>(family);
    args.wavelets[a] = make<Wavelet>(wavelet);
    args.modes[a] = modes;
    args.orders[a] = order;
  }
  invoke(call, args);
}

void gridding(const Call& call, Array values, Array grid, Array places, Array order, Array starts,
              Array window, Index meshes, Index rows, Index count, int terms, bool interpolate,
              const std::vector<std::pair<int, int>>& axes) {
  Gridding args{values, grid, places, order, starts,      window,
                meshes, rows, count,  terms, interpolate, checked_rank(axes.size()),
                {}};
  for (int a = 0; a < args.rank; ++a)
    args.axes[a] = {axes[a].first, static_cast<Ends>(axes[a].second)};
  invoke(call, args);
}

void meridians(const Call& call, const MeridianFields& fields) {
  invoke(call, make<Meridians>(fields));
}

}  // namespace

void bind_spectral(pybind11::module_& module) {
  module.def("transform", &transform);
  module.def("remap", &remap);
  module.def("mix", &mix);
  module.def("layer", &layer);
  module.def("layer_backward", &layer_backward);
  module.def("block", &block);
  module.def("block_backward", &block_backward);
  module.def("mlp", &mlp);
  module.def("mlp_backward", &mlp_backward);
  module.def("scattered", &scattered);
  module.def("gridding", &gridding);
  module.def("meridians", &meridians);
}

}  // namespace fredholm
