// out[i, g, o] = sum_j factor_ij k(query_part_i + source_part_j)_o values[j, g, (o)], with the
// network's products in bfloat16 or float16.
//
// Once the block has loaded the weights, its warps never meet again. Each walks through tiles of 16
// pairs, and adds one sum for each of a tile's queries atomically.
#include <stdexcept>

#include "integral/network_values_cuda.h"

namespace fredholm::cuda {
namespace {

struct KeepNothing {
  template <class Fragment>
  FH_DEVICE void values(int /*stage*/, int /*fragment*/, const Fragment& /*values*/) const {}
  FH_DEVICE void slopes(int /*stage*/, int /*fragment*/, const Sums& /*slopes*/) const {}
};

template <Precision kFormat, int kPanels>
struct HalfKernel {
  static constexpr int kThreads = 32 * kHalfWarps;
  static constexpr int kResident = kPanels <= 2 ? 2 : 1;

  HalfNetwork network;
  ValuesShape shape;
  PairRuns runs;

  FH_DEVICE void operator()(Index block) const {
    const Network& net = network.net;
    network.load_weights<kFormat>(kThreads);
    __syncthreads();
    PairWalk walk(runs, block * kHalfWarps + warp_index());
    PairTile tile{};
#pragma unroll 1
    while (walk.advance(tile, net.pairs, runs)) {
      StageSums<kPanels> k;
      network.evaluate<kFormat, kPanels>(k, tile, KeepNothing{});
      if (net.per_feature) {
        PerFeature<kPanels>{net, shape, tile}.add(k);
      } else {
        SharedValues<kFormat, kPanels>{net, shape, tile}.add(k);
      }
    }
  }
};

template <Precision kFormat>
void forward(const Network& net, const Context& context) {
  const HalfNetwork network(net, kFormat);
  network.choose_size([&](auto panels) {
    using Kernel = HalfKernel<kFormat, decltype(panels)::value>;
    const int shared_bytes = bytes_of<Word>(network.shared_words());
    const PairRuns runs(net, wave_size(context, Kernel::kResident, shared_bytes), kHalfWarps);
    launch(context, OnTensorCores<Kernel>{{network, ValuesShape(net), runs}}, runs.blocks,
           shared_bytes);
  });
}

}  // namespace

bool half_forward_fits(const Network& net, int device) {
  const HalfNetwork network(net, Precision::kBfloat16);
  return has_tensor_cores(device) && network.fits_registers() &&
         bytes_of<Word>(network.shared_words()) <= shared_limit(device);
}

void run_in_half(const Network& net, Context& context) {
  if (!half_forward_fits(net, context.device)) {
    throw std::invalid_argument("this network has no half-precision form on this card");
  }
  if (context.precision == Precision::kBfloat16) return forward<Precision::kBfloat16>(net, context);
  forward<Precision::kFloat16>(net, context);
}

}  // namespace fredholm::cuda
