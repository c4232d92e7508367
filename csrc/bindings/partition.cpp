// The partition kernels' Python signatures. Tuples hold the fields of partition/args.h in order.
#include "bindings/call.h"

namespace fredholm {
namespace {

using VectorsFields = std::tuple<Array, Array, Array, Index, Index, Index, Index>;
using SlicesFields = std::tuple<Array, Array, Array, Array, Array, Array, Array, Array, Array,
                                Array, Index, Index, Index, int, int, int, int>;

void distances(const Call& call, const VectorsFields& vectors, Array origin, Array out, double p) {
  invoke(call, Distances{make<Vectors>(vectors), origin, out, p});
}

void pair_sums(const Call& call, const VectorsFields& vectors, Array given, Array out, int kind) {
  invoke(call, PairSums{make<Vectors>(vectors), given, out, static_cast<PairSums::Kind>(kind)});
}

void gather(const Call& call, const VectorsFields& vectors, Array factors, Array distances,
            Array places, Index row_step, Index column_step, Array out, double p) {
  invoke(call,
         Gather{make<Vectors>(vectors), factors, distances, places, row_step, column_step, out, p});
}

void moments(const Call& call, const VectorsFields& vectors, Array factors, Array distances,
             Array out, double p) {
  Gather args{make<Vectors>(vectors), factors, distances, Array{}, 0, 1, out, p};
  args.row_step = args.count;
  args.is_moment = true;
  invoke(call, args);
}

void hats(const Call& call, Array distances, Array radii, Array grad, Array out, Index rows,
          Index count) {
  invoke(call, Hats{distances, radii, grad, out, rows, count});
}

void slices(const Call& call, const SlicesFields& fields) { invoke(call, make<Slices>(fields)); }

void normalisation(const Call& call, Array u, Array grad, Array out, Index samples, Index channels,
                   Index points, double epsilon) {
  invoke(call, Normalisation{u, grad, out, samples, channels, points, epsilon});
}

void slice_block(const Call& call, int pass, const std::array<Array, 15>& arrays,
                 const std::array<Index, 6>& sizes, double epsilon) {
  const auto options = std::tuple(epsilon, static_cast<SliceBlock::Pass>(pass));
  invoke(call, make<SliceBlock>(std::tuple_cat(arrays, sizes, options)));
}

void lengths(const Call& call, Array x, Array weights, Array out, Index batch, Index rows,
             Index points, Index meshes, int power) {
  invoke(call, Lengths{x, weights, out, batch, rows, points, meshes, power});
}

void farthest(const Call& call, Array x, Array weights, Array indices, Array radii, Index length,
              Index count, Index most, Index start, double enough) {
  invoke(call, Farthest{x, weights, indices, radii, length, count, most, start, enough});
}

}  // namespace

void bind_partition(pybind11::module_& module) {
  module.def("distances", &distances);
  module.def("pair_sums", &pair_sums);
  module.def("gather", &gather);
  module.def("moments", &moments);
  module.def("hats", &hats);
  module.def("lengths", &lengths);
  module.def("farthest", &farthest);
  module.def("slices", &slices);
  module.def("slice_block", &slice_block);
  module.def("normalisation", &normalisation);
#ifdef FH_CUDA
  module.def("cuda_slices_fit", &cuda::slices_fit);
#endif
}

}  // namespace fredholm
