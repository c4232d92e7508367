// out[i, g, o] = sum_j factor_ij k(query_part_i + source_part_j)_o values[j, g, (o)].
//
// The network's activations exist for one tile of pairs at a time; network_cuda.h has that tile.
#include "integral/network_cuda.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct NetworkKernel {
  static constexpr int kThreads = kNetworkThreads;
  static constexpr int kResident = sizeof(T) == 4 ? 4 : 2;

  NetworkTiles<T> tiles;

  FH_DEVICE void operator()(Index block) const {
    const Network& net = tiles.net;
    tiles.walk(block, [&] {
      const PairList<T>& list = tiles.list();
      const Index results = net.groups * net.features();
      tiles.share_sums(results, [&](int begin, int end, Index item) {
        const Index o = item % net.features();
        const T* k = tiles.stage(block, net.count - 1) + o * kPairPitch<T>;
        const T* values = net.values.as<T>() + (net.per_feature ? item : item / net.features());
        const bool constant = o == net.last().width;
        const Index stride = net.values_per_source();
        tiles.add_by_query(net.out.as<double>() + item, results, begin, end, [&](int p) {
          return list.factors[p] * (constant ? T(1) : k[p]) * values[list.sources[p] * stride];
        });
      });
    });
  }
};

template <class T>
void forward(const Network& net, Context& context) {
  if (sizeof(T) == 4 && is_half(context.precision)) return run_in_half(net, context);
  const NetworkTiles<T> tiles(net, context, Kept::kValues, NetworkKernel<T>::kResident);
  if (context.ready()) launch(context, NetworkKernel<T>{tiles}, tiles.blocks, tiles.shared_bytes);
}

}  // namespace

FH_ENTRY(Network, forward)

}  // namespace fredholm::cuda
