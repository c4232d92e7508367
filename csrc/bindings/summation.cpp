// The summation kernels' Python signatures. They take the fields of summation/args.h in order.
#include "bindings/call.h"

namespace fredholm {
namespace {

using ExpansionFields =
    std::tuple<Array, Array, Array, Array, Array, Array, Index, Index, Index, int, int, double>;
using TranslationFields = std::tuple<Array, Array, Array, Array, Array, Array, Array, Array, Index,
                                     Index, Index, Index, int>;

void block_sum(const Call& call, const BlocksFields& blocks, Array x, Array y, Array scale,
               Array factors, Array values, Array out, Index channels, int dimension, int profile,
               int form) {
  invoke(call, BlockSum{make<Blocks>(blocks), x, y, scale, factors, values, out, channels,
                        dimension, profile, static_cast<Form>(form)});
}

template <class Direction>
void expansion(const Call& call, const ExpansionFields& fields) {
  const auto args = make<Expansion>(fields);
  if (args.dimension * (args.degree + 1) > Expansion::kMostFactors)
    throw std::invalid_argument("the degree of an expansion is too high");
  invoke(call, Direction{args});
}

void translation(const Call& call, const TranslationFields& fields) {
  invoke(call, make<Translation>(fields));
}

}  // namespace

void bind_summation(pybind11::module_& module) {
  module.def("block_sum", &block_sum);
  module.def("moments", &expansion<Moments>);
  module.def("evaluation", &expansion<Evaluation>);
  module.def("translation", &translation);
}

}  // namespace fredholm
