// The network on a tile of 16 pairs, in bfloat16 or float16: what its forward and backward share.
//
// A warp takes a tile through all stages alone, with the pairs as the rows of its fragments, so the
// activations stay in registers. The block rounds the weights once, into shared memory. Features
// come in panels of 32. A kernel has registers for 2, 4 or 8 panels and skips those that a stage
// lacks, so three kernels serve all widths up to 256.
//
// Only the factors of the products are rounded. The first stage's sum, the biases, the activations'
// arithmetic and the sums over pairs are in float.
#pragma once

#include "cuda/quick_activation.h"
#include "integral/pair_walk_cuda.h"

namespace fredholm::cuda {

constexpr int kPanel = 2 * kFragment;
constexpr int kMostPanels = 8;
constexpr int kHalfWarps = 8;  // the most in a block
// A square of weights joins a panel of inputs to one of outputs. It is four fragments, by rows.
constexpr int kSquareWords = 4 * kFragmentWords;
// Each bias is there twice, as a lane's sums want it.
constexpr int kBiasWords = 2 * kPanel;

// What a pair that takes no part reads in place of its points' parts.
alignas(16) static __device__ const float kNoPart[kMostPanels * kPanel] = {};

struct HalfStage {
  QuickActivation activation;
  int panels;
  int first_square;  // counting through all stages
  int first_panel;   // the same
};

// One stage's numbers for a tile.
template <int kPanels>
using StageSums = Sums[2 * kPanels];
template <Precision kFormat, int kPanels>
using StageFactors = Left<kFormat>[2 * kPanels];

// Calls body(f) for the fragments of the first `panels` panels. It unrolls, so that f can index
// registers.
template <int kPanels, class Body>
FH_DEVICE void for_fragments(int panels, const Body& body) {
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    if (p > 0 && p >= panels) break;
    body(2 * p);
    body(2 * p + 1);
  }
}

// to[f] = make(f) for those fragments, and zero for the others. Left as they were, those would hold
// on to their registers through the whole kernel.
template <int kPanels, class Fragment, class Make>
FH_DEVICE void fill_fragments(Fragment (&to)[2 * kPanels], int panels, const Make& make) {
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    if (p == 0 || p < panels) {
      to[2 * p] = make(2 * p);
      to[2 * p + 1] = make(2 * p + 1);
    } else {
      to[2 * p] = to[2 * p + 1] = {};
    }
  }
}

// Shared memory starts with all squares, and then the biases of all panels.
struct HalfNetwork {
  Network net;
  HalfStage stages[kMaxStages] = {};
  int squares = 0;
  int panels = 0;
  int widest = 0;  // in panels

  HalfNetwork(const Network& network, Precision format) : net(network) {
    for (int l = 0; l < net.count; ++l) {
      const Stage& stage = net.stages[l];
      const int count = static_cast<int>(ceil_div(stage.width, kPanel));
      stages[l] = {{stage.activation, stage.slope, format}, count, squares, panels};
      if (l > 0) squares += stages[l - 1].panels * count;
      panels += count;
      if (count > widest) widest = count;
    }
  }

  [[nodiscard]] FH_INLINE int shared_words() const {
    return squares * kSquareWords + panels * kBiasWords;
  }

  [[nodiscard]] bool fits_registers() const {
    const Index points = net.samples * larger(net.pairs.queries, net.pairs.sources);
    return widest <= kMostPanels &&
           larger(points, net.pairs.edges / kFragment) < PairRuns::kMostPoints;
  }

  // Calls body(Int<kPanels>) with the smallest kernel's size that will do.
  template <class Body>
  void choose_size(const Body& body) const {
    if (widest <= 2) return body(Int<2>{});
    if (widest <= 4) return body(Int<4>{});
    body(Int<kMostPanels>{});
  }

  [[nodiscard]] FH_DEVICE Word* weights(int l) const {
    return shared_memory<Word>() + stages[l].first_square * kSquareWords;
  }
  [[nodiscard]] FH_DEVICE float* biases(int l) const {
    return shared_memory<float>() + squares * kSquareWords + stages[l].first_panel * kBiasWords;
  }

  // The block must meet before it uses them.
  template <Precision kFormat>
  FH_DEVICE void load_weights(int threads) const {
#pragma unroll 1
    for (int l = 1; l < net.count; ++l) {
      const int inputs = static_cast<int>(net.stages[l - 1].width);
      const int outputs = static_cast<int>(net.stages[l].width);
      const auto weight = [&](int row, int output, bool exists) {
        return exists && output < outputs
                   ? __ldg(net.stages[l].weight.as<float>() + row * outputs + output)
                   : 0.0F;
      };
      const int across = stages[l].panels;
#pragma unroll 4
      for (int word = thread_index(); word < stages[l - 1].panels * across * kSquareWords;
           word += threads) {
        const int square = word / kSquareWords;
        const int fragment = word / kFragmentWords % 4;
        const int quarter = word / 32 % 4;
        const int input = square / across * kPanel + fragment / 2 * kFragment +
                          feature_at(quarter % 2 * 8 + word % 32 / 4);
        const int output = square % across * kPanel + fragment % 2 * kFragment +
                           feature_at(quarter / 2 * 8 + word % 4 * 2);
        weights(l)[word] = ptx::pack<kFormat>(weight(input, output, input < inputs),
                                              weight(input, output + 1, input < inputs));
      }
#pragma unroll 1
      for (int word = thread_index(); word < across * kBiasWords; word += threads) {
        biases(l)[word] = weight(inputs, word / 4 * 2 + word % 2, /*exists=*/true);
      }
    }
  }

  // Leaves the last stage's activations in z. It tells `keep` of the rounded ones before them, by
  // keep.values(l, f, fragment), and of all slopes, by keep.slopes(l, f, sums).
  template <Precision kFormat, int kPanels, class Keep>
  FH_DEVICE void evaluate(StageSums<kPanels>& z, const PairTile& tile, const Keep& keep) const {
    gather<kPanels>(z, tile);
#pragma unroll 1
    for (int l = 0;; ++l) {
      const int count = stages[l].panels;
      stages[l].activation.template choose<kFormat>([&](const auto& function) {
        for_fragments<kPanels>(count, [&](int f) {
          Sums slopes;
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            const Activated<float> result = function(z[f].at(e / 4, e % 4));
            z[f].at(e / 4, e % 4) = result.value;
            slopes.at(e / 4, e % 4) = result.derivative;
          }
          keep.slopes(l, f, slopes);
        });
      });
      if (l + 1 == net.count) return;
      StageFactors<kFormat, kPanels> h;
      fill_fragments<kPanels>(h, count, [&](int f) {
        const auto rounded = Left<kFormat>::rounded(z[f]);
        keep.values(l, f, rounded);
        return rounded;
      });
      const float* bias = biases(l + 1) + lane_index() % 4 * 8;
      fill_fragments<kPanels>(z, stages[l + 1].panels, [&](int f) {
        Sums sums;
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          sums.halves[e / 4][e % 4] = load_quad(bias + f * 2 * kFragment + e / 4 * 4).at[e % 4];
        }
        return sums;
      });
      apply<kFormat, kPanels, Direction::kForward>(z, h, l + 1);
    }
  }

  enum class Direction : std::uint8_t { kForward, kBackward };

  // z += x times stage l's weights, or backward their transpose.
  template <Precision kFormat, int kPanels, Direction kDirection>
  FH_DEVICE void apply(StageSums<kPanels>& z, const StageFactors<kFormat, kPanels>& x,
                       int l) const {
    constexpr bool kForward = kDirection == Direction::kForward;
    const int inputs = stages[l - 1].panels;
    const int outputs = stages[l].panels;
    const Word* first = weights(l);
#pragma unroll
    for (int k = 0; k < kPanels; ++k) {
      if (k > 0 && k >= (kForward ? inputs : outputs)) break;
#pragma unroll
      for (int n = 0; n < kPanels; ++n) {
        if (n > 0 && n >= (kForward ? outputs : inputs)) break;
        const Word* square = first + (kForward ? k * outputs + n : n * outputs + k) * kSquareWords;
        Right right[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          right[e] = kForward
                         ? Right::load(square + e * kFragmentWords)
                         : Right::load_transposed(square + (e % 2 * 2 + e / 2) * kFragmentWords);
        }
#pragma unroll
        for (int e = 0; e < 4; ++e) add_product(z[2 * n + e % 2], x[2 * k + e / 2], right[e]);
      }
    }
  }

 private:
  template <int kPanels>
  FH_DEVICE void gather(StageSums<kPanels>& z, const PairTile& tile) const {
    const int pitch = stages[0].panels * kPanel;
    const auto part = [&](Array parts, int point, int r) {
      return (tile.has(r) ? parts.as<float>() + Index{point} * pitch : kNoPart) +
             lane_index() % 4 * 4;
    };
    const float* own[2] = {part(net.query_part, tile.queries[0], 0),
                           part(net.query_part, tile.queries[1], 1)};
    const float* other[2] = {part(net.source_part, tile.sources[0], 0),
                             part(net.source_part, tile.sources[1], 1)};
    fill_fragments<kPanels>(z, stages[0].panels, [&](int f) {
      Sums sums;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Quad<float> a = ptx::read_quad(own[r] + f * kFragment);
        const Quad<float> b = ptx::read_quad(other[r] + f * kFragment);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums.at(r, e) = a.at[e] + b.at[e];
      }
      return sums;
    });
  }
};

}  // namespace fredholm::cuda
