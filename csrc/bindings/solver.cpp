// The solver kernels' Python signatures. They take the fields of solver/args.h in order.
#include "bindings/call.h"

namespace fredholm {
namespace {

using AndersonFields =
    std::tuple<Array, Array, Array, Array, Array, Array, Array, Array, Index, Index, Index, double>;

void anderson(const Call& call, const AndersonFields& fields) {
  invoke(call, make<Anderson>(fields));
}

void cholesky(const Call& call, Array x, Array scale, Array out, Array rank, Index points,
              Index most, int dimension, int profile, double tolerance) {
  invoke(call, Cholesky{x, scale, out, rank, points, most, dimension, static_cast<Profile>(profile),
                        tolerance});
}

}  // namespace

void bind_solver(pybind11::module_& module) {
  module.def("anderson", &anderson);
  module.def("cholesky", &cholesky);
}

}  // namespace fredholm
