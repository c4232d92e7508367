// All gradients of the network's sum over pairs, with its products in bfloat16 or float16.
//
// A warp recomputes a tile of 16 pairs and takes its deltas back through the stages in registers:
//   delta_last = slopes_last * factor sum_g grad values,  delta_(l-1) = slopes_(l-1) * delta_l
//   W_l^T.
// The gradients of the two parts are sums of delta_0. Those of the sources stay in registers while
// the tiles' sources stay the same. network_stash_cuda.h has the gradient of the weights.
#include <stdexcept>

#include "cuda/reduce.h"
#include "integral/network_stash_cuda.h"
#include "integral/network_values_cuda.h"

namespace fredholm::cuda {
namespace {

// With fewer warps in a block, most of the card would idle.
constexpr int kFewestWarps = 2;

template <Precision kFormat, int kPanels>
struct HalfBackwardKernel {
  static constexpr int kThreads = 32 * backward_warps(kPanels);
  static constexpr int kResident = kPanels <= 2 ? 2 : 1;
  static constexpr bool kHoldsSources = kPanels < kMostPanels;  // or registers would run out

  HalfNetwork network;
  ValuesShape shape;
  StashLayout layout;
  PairRuns runs;
  Array grad_query_part, grad_source_part, grad_values, grad_weights;
  float* workspace;

  // The gradient of two sources' parts that has yet to be added to the result.
  struct Held {
    StageSums<kPanels> sums = {};
    int sources[2] = {-1, -1};
  };

  [[nodiscard]] FH_DEVICE float* part(Array array, int point) const {
    return array.as<float>() + Index{point} * (network.stages[0].panels * kPanel);
  }

  FH_DEVICE void add_to_source(const StageSums<kPanels>& sums, int r, int source) const {
    float* to = part(grad_source_part, source) + lane_index() % 4 * 4;
    for_fragments<kPanels>(network.stages[0].panels,
                           [&](int f) { ptx::add_atomically(to + f * kFragment, sums[f].row(r)); });
  }

  FH_DEVICE void hold(Held& held, int r, int source) const {
    if (held.sources[r] == source) return;
    if (held.sources[r] >= 0) add_to_source(held.sums, r, held.sources[r]);
    held.sources[r] = source;
#pragma unroll
    for (int n = 0; n < 8 * kPanels; ++n) held.sums[n / 4].at(r, n % 4) = 0;
  }

  // Divides a pair's deltas by the power of two that brings the largest between 16 and 32, and
  // returns it. They can then grow 2000 times, or shrink 200,000 times, and keep all their digits.
  FH_DEVICE float normalize(StageSums<kPanels>& delta, int r, int panels) const {
    float most = 0x1p-120F;
    for_fragments<kPanels>(panels, [&](int f) {
#pragma unroll
      for (int e = 0; e < 4; ++e) most = std::fmax(most, std::fabs(delta[f].at(r, e)));
    });
    most = std::fmax(most, from_lane(most, 1));
    most = std::fmax(most, from_lane(most, 2));
    const Word scale = (__float_as_uint(most) & 0x7f800000U) - (4U << 23);
    const float inverse = __uint_as_float(0x7f000000U - scale);
    for_fragments<kPanels>(panels, [&](int f) {
#pragma unroll
      for (int e = 0; e < 4; ++e) delta[f].at(r, e) *= inverse;
    });
    return __uint_as_float(scale);
  }

  // Fills the stash, and leaves delta_0 in z.
  FH_DEVICE void differentiate(StageSums<kPanels>& z, const PairTile& tile,
                               const Stash<kFormat>& stash) const {
    const Network& net = network.net;
    network.evaluate<kFormat, kPanels>(z, tile, stash);
    if (net.per_feature) {
      PerFeature<kPanels>{net, shape, tile}.pull_back(z, grad_values);
    } else {
      SharedValues<kFormat, kPanels>{net, shape, tile}.pull_back(z, grad_values);
    }
    float scales[2] = {1, 1};
    if constexpr (kFormat == Precision::kFloat16) {
      scales[0] = normalize(z, 0, network.stages[net.count - 1].panels);
      scales[1] = normalize(z, 1, network.stages[net.count - 1].panels);
    }
    stash.set_scales(scales);
    __syncwarp();
#pragma unroll 1
    for (int l = net.count - 1; l > 0; --l) {
      StageFactors<kFormat, kPanels> delta;
      fill_fragments<kPanels>(delta, network.stages[l].panels, [&](int f) {
        const auto product =
            Left<kFormat>::rounded(z[f]).times(Left<kFormat>::load(stash.deltas(l, f)));
        product.store(stash.deltas(l, f));
        return product;
      });
#pragma unroll
      for (Sums& sums : z) sums = {};
      network.apply<kFormat, kPanels, HalfNetwork::Direction::kBackward>(z, delta, l);
    }
    for_fragments<kPanels>(network.stages[0].panels, [&](int f) {
      const auto slopes = Left<kFormat>::load(stash.deltas(0, f));
#pragma unroll
      for (int e = 0; e < 8; ++e) z[f].at(e / 4, e % 4) *= slopes.at(e / 4, e % 4) * scales[e / 4];
    });
  }

  FH_DEVICE void scatter(const StageSums<kPanels>& delta, const PairTile& tile, Held& held) const {
    const int panels = network.stages[0].panels;
    if constexpr (kHoldsSources) {
      for_fragments<kPanels>(panels, [&](int f) {
#pragma unroll
        for (int e = 0; e < 8; ++e) held.sums[f].at(e / 4, e % 4) += delta[f].at(e / 4, e % 4);
      });
    } else {
      if (tile.has(0)) add_to_source(delta, 0, tile.sources[0]);
      if (tile.has(1)) add_to_source(delta, 1, tile.sources[1]);
    }
    tile.for_each_query([&](int query, const bool (&belongs)[2]) {
      float* to = part(grad_query_part, query);
      for_fragments<kPanels>(panels, [&](int f) {
        Quad<float> sum;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          sum.at[e] = belongs[0] ? delta[f].at(0, e) : 0;
          if (belongs[1]) sum.at[e] += delta[f].at(1, e);
        }
        add_column_sums(to + f * kFragment, sum);
      });
    });
  }

  [[nodiscard]] FH_DEVICE WeightTotals<kFormat> totals(Index block) const {
    return {network, layout,
            layout.totals > 0 ? shared_memory<float>() + layout.totals
                              : workspace + anew(block) * network.squares * kTotalsSize};
  }

  FH_DEVICE void operator()(Index block) const {
    network.load_weights<kFormat>(32 * layout.warps);
    totals(block).clear();
    PairWalk walk(runs, block * layout.warps + warp_index());
    Held held;
#pragma unroll 1
    for (unsigned steps = 1;; ++steps) {
      PairTile tile{};
      const bool busy = walk.advance(tile, network.net.pairs, runs);
      if constexpr (kHoldsSources) {
        hold(held, 0, busy ? tile.sources[0] : -1);
        hold(held, 1, busy ? tile.sources[1] : -1);
      }
      __syncthreads();
      const Stash<kFormat> stash{network, layout, warp_index()};
      if (busy) {
        StageSums<kPanels> delta;
        differentiate(delta, tile, stash);
        scatter(delta, tile, held);
      } else {
        stash.clear();
      }
      __syncthreads();
      const WeightTotals<kFormat> sums = totals(block);
      const float peak = sums.peak();
      if (peak > 0) sums.add_stashes(peak);
      if (peak == 0 || steps % kLongestSum == 0) sums.flush(grad_weights.as<float>());
      if (peak == 0) return;
    }
  }
};

template <Precision kFormat>
void backward(const NetworkBackward& args, Context& context) {
  const HalfNetwork network(args.network, kFormat);
  const StashLayout layout(network, context.device);
  network.choose_size([&](auto panels) {
    using Kernel = HalfBackwardKernel<kFormat, decltype(panels)::value>;
    const int shared_bytes = bytes_of<Word>(layout.shared_words);
    const PairRuns runs(args.network, wave_size(context, Kernel::kResident, shared_bytes),
                        layout.warps);
    float* workspace = layout.totals > 0
                           ? nullptr
                           : context.take<float>(runs.blocks * network.squares * kTotalsSize);
    if (!context.ready()) return;
    const OnTensorCores<Kernel> kernel{{network, ValuesShape(args.network), layout, runs,
                                        args.grad_query_part, args.grad_source_part,
                                        args.grad_values, args.grad_weights, workspace}};
    launch(context, kernel, runs.blocks, shared_bytes, 32 * layout.warps);
  });
}

}  // namespace

bool half_backward_fits(const Network& net, int device) {
  const HalfNetwork network(net, Precision::kBfloat16);
  return has_tensor_cores(device) && network.fits_registers() &&
         StashLayout(network, device).warps >= kFewestWarps;
}

void run_in_half(const NetworkBackward& args, Context& context) {
  if (!half_backward_fits(args.network, context.device)) {
    throw std::invalid_argument("this network's gradient has no half-precision form on this card");
  }
  if (context.precision == Precision::kBfloat16)
    return backward<Precision::kBfloat16>(args, context);
  backward<Precision::kFloat16>(args, context);
}

}  // namespace fredholm::cuda
