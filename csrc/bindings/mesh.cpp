// The stencil kernel's Python signature. It takes the fields of mesh/args.h in order.
#include "bindings/call.h"

namespace fredholm {
namespace {

using StencilFields =
    std::tuple<Array, Array, Array, Array, Index, Index, Index, Index, Index, bool>;

void stencil(const Call& call, const StencilFields& fields) { invoke(call, make<Stencil>(fields)); }

}  // namespace

void bind_mesh(pybind11::module_& module) { module.def("stencil", &stencil); }

}  // namespace fredholm
