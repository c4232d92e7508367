// The integral kernels' Python signatures. Tuples hold the fields of integral/args.h in order.
#include <vector>

#include "bindings/call.h"

namespace fredholm {
namespace {

using PairsFields = std::tuple<Index, Index, Array, Array, Index, int, Array, Array, Array, Index>;
using RowsFields = std::tuple<Array, Index, Index>;
using CodeFields = std::tuple<Array, Index, Index, Index, Index>;
using StageFields = std::tuple<Index, Index, int, int, double, Array, Array>;
using NetworkFields = std::tuple<PairsFields, Array, Array, Array, Array, Array, Index, Index,
                                 Index, bool, std::vector<StageFields>>;

Network make_network(const NetworkFields& fields) {
  const auto& [pairs, queries, sources, values, edge_values, out, samples, edge_samples, groups,
               per_feature, stages] = fields;
  if (stages.empty() || stages.size() > kMaxStages)
    throw std::invalid_argument("networks have 1 to 16 stages");
  Network net{make<Pairs>(pairs), queries, sources,     values, edge_values, out, samples,
              edge_samples,       groups,  per_feature, 0,      {}};
  for (const auto& [width, padded, map, activation, slope, weight, transposed] : stages) {
    net.stages[net.count++] = {
        width,  padded,    static_cast<StageMap>(map), static_cast<Activation>(activation), slope,
        weight, transposed};
  }
  return net;
}

void radial(const Call& call, const PairsFields& pairs, Array x, Array y, Array scale, Array values,
            Array grad, Array out, Array query_boxes, const TreeFields& source_boxes, Index meshes,
            Index rows, int dimension, int profile) {
  const Radial args{make<Pairs>(pairs),
                    x,
                    y,
                    scale,
                    values,
                    grad,
                    out,
                    query_boxes,
                    make<BoxTree>(source_boxes),
                    meshes,
                    rows,
                    dimension,
                    static_cast<Profile>(profile)};
  args.pairs.offsets ? invoke(call, RadialGraph{args}) : invoke(call, args);
}

void network(const Call& call, const NetworkFields& fields) { invoke(call, make_network(fields)); }

void network_backward(const Call& call, const NetworkFields& fields, Array query_part,
                      Array source_part, Array values, Array weights, Array edge_values) {
  invoke(call, NetworkBackward{make_network(fields), query_part, source_part, values, weights,
                               edge_values});
}

using AttentionFields =
    std::tuple<Array, Array, Array, Array, Array, Array, Index, Index, Index, Index, double>;

Attention make_attention(const PairsFields& pairs, const AttentionFields& fields) {
  return make<Attention>(std::tuple_cat(std::tuple(make<Pairs>(pairs)), fields));
}

void attention(const Call& call, const PairsFields& pairs, const AttentionFields& fields) {
  invoke(call, make_attention(pairs, fields));
}

void attention_backward(const Call& call, const PairsFields& pairs, const AttentionFields& fields,
                        Array grad, Array queries, Array keys, Array values, Array weights) {
  invoke(call,
         AttentionBackward{make_attention(pairs, fields), grad, queries, keys, values, weights});
}

void formula(const Call& call, const PairsFields& pairs, const BlocksFields& blocks,
             const RowsFields& x, const RowsFields& y, const RowsFields& out, Index samples,
             Index block_length, Index scores, bool is_hard, const CodeFields& code,
             const std::vector<double>& constants) {
  invoke(call, Formula{make<Pairs>(pairs), make<Blocks>(blocks), make<Rows>(x), make<Rows>(y),
                       make<Rows>(out), samples, block_length, scores, is_hard, make<Code>(code),
                       constants.data()});
}

#ifdef FH_CUDA
// `points` counts the queries or the sources, whichever are more, through all samples.
template <bool (*kFits)(const Network&, int)>
bool half_fits(int device, const std::vector<Index>& widths, Index points, Index edges) {
  if (widths.empty() || widths.size() > kMaxStages) return false;
  Network net;
  net.samples = 1;
  net.pairs.queries = points;
  net.pairs.edges = edges;
  for (const Index width : widths) net.stages[net.count++].width = width;
  return kFits(net, device);
}
#endif

void search(const Call& call, Array x, Array y, Array query_cells, Array source_cells,
            Array query_order, Array source_order, Array offsets, Array indices, Array radius,
            Index queries, Index sources, int dimension, const std::vector<Index>& shifts) {
  Search args{x,       y,       query_cells, source_cells, query_order, source_order,
              offsets, indices, radius,      queries,      sources,     dimension};
  if (shifts.size() > std::size(args.shifts))
    throw std::invalid_argument("cells have three axes at most");
  for (const Index shift : shifts) args.shifts[args.runs++] = shift;
  invoke(call, args);
}

void kd_order(const Call& call, Array points, Array order, Index meshes, Index count, Index leaf,
              int dimension) {
  invoke(call, KdOrder{points, order, meshes, count, leaf, dimension});
}

void nearest(const Call& call, Array x, Array y, const TreeFields& tree, Array offsets,
             Array indices, Array radius_squared, Index meshes, Index queries, Index sources,
             int dimension, Index most, Index edges) {
  invoke(call, Nearest{x, y, make<BoxTree>(tree), offsets, indices, radius_squared, meshes, queries,
                       sources, dimension, most, edges});
}

using WinnersFields = std::tuple<Array, Array, Array, Array, Array, Index, Index, Index, Index>;

void winners(const Call& call, const WinnersFields& fields) { invoke(call, make<Winners>(fields)); }

}  // namespace

void bind_integral(pybind11::module_& module) {
  module.def("radial", &radial);
  module.def("formula", &formula);
  module.def("attention", &attention);
  module.def("attention_backward", &attention_backward);
  module.def("network", &network);
  module.def("network_backward", &network_backward);
#ifdef FH_CUDA
  module.def("cuda_half_forward_fits", &half_fits<cuda::half_forward_fits>);
  module.def("cuda_half_backward_fits", &half_fits<cuda::half_backward_fits>);
#endif
  module.def("winners", &winners);
  module.def("search", &search);
  module.def("kd_order", &kd_order);
  module.def("nearest", &nearest);
}

}  // namespace fredholm
