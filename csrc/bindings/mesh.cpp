// The mesh kernels' Python signatures. They take the fields of mesh/args.h in order.
#include "bindings/call.h"

namespace fredholm {
namespace {

using StencilFields =
    std::tuple<Array, Array, Array, Array, Index, Index, Index, Index, Index, bool>;

void stencil(const Call& call, const StencilFields& fields) { invoke(call, make<Stencil>(fields)); }

void band(const Call& call, const StencilFields& fields) { invoke(call, make<Band>(fields)); }

using CubicsFields = std::tuple<Array, Array, Array, Array, Index, Index, Index, bool>;

void cubics(const Call& call, const CubicsFields& fields, const std::vector<Index>& nodes) {
  auto args = make<Cubics>(fields);
  args.axes = static_cast<int>(smaller(Cubics::kMostAxes, static_cast<Index>(nodes.size())));
  std::copy_n(nodes.begin(), args.axes, args.nodes);
  invoke(call, args);
}

using FitFields = std::tuple<Array, Array, Array, Array, Array, Array, Array, Array, Index, Index,
                             Index, Index, Index, bool, double, double>;

void fit(const Call& call, const FitFields& fields) { invoke(call, make<Fit>(fields)); }

using WalkFields =
    std::tuple<Array, Array, Array, Array, Array, Array, Array, Array, Index, Index, Index, Index>;

void walk(const Call& call, const WalkFields& fields) { invoke(call, make<Walk>(fields)); }

using LocateFields = std::tuple<Array, Array, Array, Array, Array, Array, Array, Array, Array,
                                Array, Array, Array, Index, Index, int, int, int, bool, bool>;

void locate(const Call& call, const TreeFields& tree, const LocateFields& fields) {
  invoke(call, make<Locate>(std::tuple_cat(std::tuple(make<BoxTree>(tree)), fields)));
}

}  // namespace

void bind_mesh(pybind11::module_& module) {
  module.def("stencil", &stencil);
  module.def("band", &band);
  module.def("cubics", &cubics);
  module.def("fit", &fit);
  module.def("walk", &walk);
  module.def("locate", &locate);
}

}  // namespace fredholm
