// What the half-precision backward pass keeps of a tile, and the weights' gradient from it.
//
// grad_weights = sum over pairs of activations^T delta has too many numbers for one warp. So each
// warp leaves its tile's factors in its stash in shared memory. After a barrier the warps share out
// the squares of weights, and each sums its squares over all stashes, into the block's totals.
//
// In float16, a pair's delta is divided by a power of two of its own, its scale: quadrature weights
// would otherwise push it below the format's range. A sum takes it relative to the largest scale.
#pragma once

#include "cuda/gemm.h"
#include "integral/network_half_cuda.h"

namespace fredholm::cuda {

// Each lane's sums for a square: four fragments, and a quad for the biases.
constexpr int kTotalsSize = 9 * 4 * 32;
constexpr int kScales = kHalfWarps * kFragment;
constexpr int kPanelWords = 2 * kFragmentWords;

// The most warps in a block. Two blocks of the narrowest kernel share a multiprocessor, and with
// eight warps each, a thread would have too few registers.
constexpr int backward_warps(int panels) { return panels <= 2 ? 6 : kHalfWarps; }

// The rest of shared memory: the scales, the stashes, and the totals if there is room for them.
// A stash has the slopes of all stages, which the deltas replace, and then the activations.
struct StashLayout {
  int scales, stashes;  // where they start
  int slope_words, stash_words;
  int warps;
  int totals = 0;  // where they start, or 0 if they lie in the workspace
  int shared_words;

  StashLayout(const HalfNetwork& network, int device)
      : scales(network.shared_words()),
        stashes(scales + kScales),
        slope_words(network.panels * kPanelWords),
        stash_words(slope_words + network.stages[network.net.count - 1].first_panel * kPanelWords) {
    const int room = shared_limit(device) / static_cast<int>(sizeof(Word));
    warps = clip((room - stashes) / stash_words, backward_warps(network.widest));
    shared_words = stashes + warps * stash_words;
    if (shared_words + network.squares * kTotalsSize > room) return;
    totals = shared_words;
    shared_words += network.squares * kTotalsSize;
  }
};

template <Precision kFormat>
struct Stash {
  const HalfNetwork& network;
  const StashLayout& layout;
  int warp;

  [[nodiscard]] FH_DEVICE Word* deltas(int l, int f) const {
    return shared_memory<Word>() + layout.stashes + warp * layout.stash_words +
           network.stages[l].first_panel * kPanelWords + f * kFragmentWords;
  }
  [[nodiscard]] FH_DEVICE Word* activations(int l, int f) const {
    return deltas(l, f) + layout.slope_words;
  }
  // Pairs 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 lie together. A warp without a tile has scales of 0.
  [[nodiscard]] FH_DEVICE float* scales() const {
    return shared_memory<float>() + layout.scales + warp * kFragment;
  }

  FH_DEVICE void values(int l, int f, const Left<kFormat>& h) const { h.store(activations(l, f)); }
  FH_DEVICE void slopes(int l, int f, const Sums& sums) const {
    Left<kFormat>::rounded(sums).store(deltas(l, f));
  }
  FH_DEVICE void set_scales(const float (&own)[2]) const {
    const int r = lane_index() % 4;
    if (r < 2) scales()[feature_at(lane_index() / 4 + 8 * r)] = r == 0 ? own[0] : own[1];
  }

  FH_DEVICE void clear() const {
    set_scales({0, 0});
#pragma unroll 1
    for (int word = 4 * lane_index(); word < layout.stash_words; word += kFragmentWords) {
      store_quad(deltas(0, 0) + word, Quad<Word>{});
    }
  }
};

// A warp's squares of the block's totals. No other warp touches them.
template <Precision kFormat>
struct WeightTotals {
  static constexpr bool kScaled = kFormat == Precision::kFloat16;

  const HalfNetwork& network;
  const StashLayout& layout;
  float* totals;

  // The largest scale in the block, which is 0 once no warp has a tile.
  [[nodiscard]] FH_DEVICE float peak() const {
    const float* scales = shared_memory<float>() + layout.scales;
    const int lane = lane_index();
    const Quad<float> quad = lane < 4 * layout.warps ? load_quad(scales + 4 * lane) : Quad<float>{};
    if (!kScaled) return __ballot_sync(0xffffffffU, quad.at[0] != 0) != 0 ? 1 : 0;
    float most = std::fmax(std::fmax(quad.at[0], quad.at[1]), std::fmax(quad.at[2], quad.at[3]));
    FH_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      most = std::fmax(most, from_lane(most, distance));
    }
    return most;
  }

  FH_DEVICE void clear() const {
    for_each_square([&](const Square& square) {
#pragma unroll 1
      for (int at = 0; at < kTotalsSize; at += 4 * 32) store_quad(square.own + at, Quad<float>{});
    });
  }

  FH_DEVICE void add_stashes(float peak) const {
    const float inverse = __uint_as_float(0x7f000000U - __float_as_uint(peak));  // a power of two
    for_each_square([&](const Square& square) {
      const Word ones = ptx::pack<kFormat>(1, 1);
      Sums sums[2][2] = {};  // outputs by inputs
      float biases[2][4] = {};
#pragma unroll 2
      for (int warp = 0; warp < layout.warps; ++warp) {
        const Stash<kFormat> stash{network, layout, warp};
        const Word* inputs = stash.activations(square.stage - 1, 2 * square.input);
        const Right h[2] = {Right::load(inputs), Right::load(inputs + kFragmentWords)};
        FH_UNROLL
        for (int o = 0; o < 2; ++o) {
          auto delta =
              Left<kFormat>::load_transposed(stash.deltas(square.stage, 2 * square.output + o));
          if constexpr (kScaled) delta = delta.times(ratios(stash, inverse));
          add_product(sums[o][0], delta, h[0]);
          add_product(sums[o][1], delta, h[1]);
          ptx::mma<kFormat>(biases[o], delta.quarters, ones, ones);
        }
      }
      // Tensor cores round their sums toward zero, so the long sum stays out of them.
      const auto add = [&](int index, const Quad<float>& terms) {
        Quad<float> quad = load_quad(square.own + index * 4 * 32);
        FH_UNROLL
        for (int e = 0; e < 4; ++e) quad.at[e] += kScaled ? peak * terms.at[e] : terms.at[e];
        store_quad(square.own + index * 4 * 32, quad);
      };
      FH_UNROLL
      for (int n = 0; n < 8; ++n) add(n, sums[n / 4][n % 2].row(n / 2 % 2));
      add(8, {{biases[0][0], biases[0][2], biases[1][0], biases[1][2]}});
    });
  }

  // Adds the totals to the result, and clears them.
  FH_DEVICE void flush(float* grad_weights) const {
    for_each_square([&](const Square& square) {
      const Network& net = network.net;
      float* matrix = grad_weights;
#pragma unroll 1
      for (int l = 1; l < square.stage; ++l)
        matrix += (net.stages[l - 1].width + 1) * net.stages[l].width;
      const int inputs = static_cast<int>(net.stages[square.stage - 1].width);
      const int outputs = static_cast<int>(net.stages[square.stage].width);
      const int t = lane_index() % 4;
      // `eighth` says which eight of the square's outputs this lane's is among.
      const auto add = [&](int row, int eighth, float total) {
        const int output = square.output * kPanel + eighth / 2 * kFragment +
                           feature_at(eighth % 2 * 8 + lane_index() / 4);
        if (output < outputs) ptx::add_atomically(matrix + row * outputs + output, total);
      };
#pragma unroll 1
      for (int n = 0; n < 8; ++n) {
        const Quad<float> quad = load_quad(square.own + n * 4 * 32);
        const int input = square.input * kPanel + n % 2 * kFragment + 4 * t;
        FH_UNROLL
        for (int e = 0; e < 4; ++e) {
          if (input + e < inputs) add(input + e, n / 2, quad.at[e]);
        }
      }
      if (square.input == 0) add(inputs, t, square.own[8 * 4 * 32 + t]);
    });
    clear();
  }

 private:
  struct Square {
    int stage, input, output;  // the last two are panels
    float* own;                // this lane's first quad; the next ones follow those of the others
  };

  template <class Body>
  FH_DEVICE void for_each_square(const Body& body) const {
    int l = 1;
#pragma unroll 1
    for (int index = warp_index(); index < network.squares; index += layout.warps) {
      while (l + 1 < network.net.count && network.stages[l + 1].first_square <= index) ++l;
      int input = 0;
      int output = index - network.stages[l].first_square;
#pragma unroll 1
      for (; output >= network.stages[l].panels; output -= network.stages[l].panels) ++input;
      body(Square{l, input, output, totals + index * kTotalsSize + 4 * lane_index()});
    }
  }

  // The scales of a stash over the largest, laid out like its transposed deltas.
  static FH_DEVICE Left<kFormat> ratios(const Stash<kFormat>& stash, float inverse) {
    const Quad<float> scales = load_quad(stash.scales() + lane_index() % 4 * 4);
    const Word left = ptx::pack<kFormat>(scales.at[0] * inverse, scales.at[1] * inverse);
    const Word right = ptx::pack<kFormat>(scales.at[2] * inverse, scales.at[3] * inverse);
    return {{left, left, right, right}};
  }
};

}  // namespace fredholm::cuda
