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

void covariances(const Call& call, Array x, Array y, Array scale, Array out, Index blocks,
                 Index rows, Index columns, int dimension, int profile, double factor) {
  invoke(call, Covariances{x, y, scale, out, blocks, rows, columns, dimension,
                           static_cast<Profile>(profile), factor});
}

void low_rank(const Call& call, Array u, Array out, Array weights, Array factor, Array transposed,
              Index rows, Index rows_of_mesh, Index points, Index rank, int activation,
              double slope) {
  invoke(call, LowRank{u, out, weights, factor, transposed, rows, rows_of_mesh, points, rank,
                       static_cast<Activation>(activation), slope});
}

}  // namespace

void bind_solver(pybind11::module_& module) {
  module.def("anderson", &anderson);
  module.def("cholesky", &cholesky);
  module.def("covariances", &covariances);
  module.def("low_rank", &low_rank);
}

}  // namespace fredholm
