// All gradients of the network's sum over pairs, in one pass that recomputes each tile.
//
// Each stage's gradient replaces its slopes. A block sums the weights' gradients in a copy of its
// own, laid out as its threads hold them, and adds that to the result every 32 tiles.
#include "integral/network_cuda.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct NetworkBackwardKernel {
  static constexpr int kThreads = kNetworkThreads;
  static constexpr int kResident = sizeof(T) == 4 ? 3 : 2;
  static constexpr int kPitch = kPairPitch<T>;
  static constexpr int kRecent = 32;

  NetworkTiles<T> tiles;
  Array grad_query_part, grad_source_part, grad_values, grad_weights, grad_edge_values;
  T* recent;

  [[nodiscard]] FH_DEVICE T* delta(Index block, int l) const {
    return tiles.stage(block, l) + tiles.size;
  }

  FH_DEVICE void pull_output(Index block) const {
    const Network& net = tiles.net;
    const PairList<T>& list = tiles.list();
    const int padded = static_cast<int>(net.last().padded);
    const Index width = net.last().width;
    const Index features = net.features();
    const Index stride = net.values_per_source();
    const T* k = tiles.stage(block, net.count - 1);
    T* slopes = delta(block, net.count - 1);
#pragma unroll 1
    for (int item = thread_index(); item < padded * kPairs; item += kThreads) {
      const int o = item % padded;
      const int p = item / padded;
      const T factor = list.factors[p];
      T total = 0;
      for (Index g = 0; factor != 0 && o < width && g < net.groups; ++g) {
        const T grad = factor * net.out.as<T>()[(list.queries[p] * net.groups + g) * features + o];
        const Index at = list.sources[p] * stride + (net.per_feature ? g * width + o : g);
        total += grad * net.values.as<T>()[at];
        if (net.per_feature && grad_values) {
          atomicAdd(grad_values.as<double>() + at, static_cast<double>(grad * k[o * kPitch + p]));
        }
      }
      slopes[o * kPitch + p] *= total;
    }
    const int p = thread_index() % kPairs;
    if (net.per_feature || !grad_values || list.factors[p] == 0) return;
#pragma unroll 1
    for (Index g = thread_index() / kPairs; g < net.groups; g += kWarps) {
      const T* grad = net.out.as<T>() + (list.queries[p] * net.groups + g) * features;
      T total = grad[width];
      for (int o = 0; o < width; ++o) total += grad[o] * k[o * kPitch + p];
      atomicAdd(grad_values.as<double>() + list.sources[p] * stride + g,
                static_cast<double>(list.factors[p] * total));
    }
  }

  // Adds `depth` pairs to the block's copy, which is empty if `fresh`. `flush` moves it on.
  FH_DEVICE void add_weight_gradients(Index block, int l, int depth, bool fresh, bool flush) const {
    const Network& net = tiles.net;
    if (net.stages[l].map == StageMap::kNorm) return;
    const bool is_dense = net.stages[l].map == StageMap::kDense;
    const int inputs = is_dense ? static_cast<int>(net.stages[l - 1].padded) : 1;
    const int outputs = static_cast<int>(net.stages[l].padded);
    T* copy = recent + block * net.weight_offset(net.count) + net.weight_offset(l);
    double* result = grad_weights.as<double>() + net.weight_offset(l);
#pragma unroll 1
    for (int job = thread_index() / 32; job < inputs / 32 * (outputs / 16); job += kWarps) {
      const int lane = thread_index() % 32;
      const int input = job / (outputs / 16) * 32;
      const int output = job % (outputs / 16) * 16;
      T* own = copy + job * 512 + lane * 4;
      Patch<T> sum{};
      FH_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (!fresh) sum.rows[i] = load_quad(own + i * 128);
      }
      // A lane's inputs are interleaved with the others', which spreads them over the banks.
      tiles.template multiply<false>(
          sum, {delta(block, l) + output * kPitch, kPitch},
          {tiles.stage(block, l - 1) + (input + lane / 4) * kPitch, 8 * kPitch}, depth);
      if (!flush) {
        put_patch(own, 128, sum);
        continue;
      }
      double* to = result + (input + lane / 4) * outputs + output + lane % 4 * 4;
      FH_UNROLL
      for (int e = 0; e < 16; ++e)
        atomicAdd(to + e % 4 * 8 * outputs + e / 4, static_cast<double>(sum.rows[e / 4].at[e % 4]));
    }
    for (int o = thread_index(); o < outputs; o += kThreads) {
      T sum = 0;
      for (int p = 0; p < depth; p += 4) {
        const Quad<T> quad = load_quad(delta(block, l) + o * kPitch + p);
        sum += (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
      }
      const int at = inputs * outputs + o;
      copy[at] = fresh ? sum : copy[at] + sum;
      if (flush) atomicAdd(result + at, static_cast<double>(copy[at]));
      if (is_dense) continue;
      T of_gain = fresh ? T(0) : copy[o];
      for (int p = o * kPitch; p < o * kPitch + depth; ++p)
        of_gain += delta(block, l)[p] * tiles.stage(block, l - 1)[p];
      copy[o] = of_gain;
      if (flush) atomicAdd(result + o, static_cast<double>(of_gain));
    }
  }

  FH_DEVICE void pull_elementwise(Index block, int l) const {
    const Stage& stage = tiles.net.stages[l];
    const int width = static_cast<int>(stage.width);
    const int padded = static_cast<int>(stage.padded);
    const T* own = delta(block, l);
    T* to = delta(block, l - 1);
    if (stage.map == StageMap::kScale) {
      const T* gain = stage.weight.as<T>();
      return tiles.for_features(padded, [&](int at, int c) { to[at] *= own[at] * gain[c]; });
    }
    const T* normal = tiles.stage(block, l);
    const T mean = tiles.mean_of(width, [&](int at) { return own[at]; });
    const T along = tiles.mean_of(width, [&](int at) { return own[at] * normal[at]; });
    tiles.for_features(padded, [&](int at, int c) {
      to[at] *= c < width ? own[at] - mean - along * normal[at] : T(0);
    });
  }

  FH_DEVICE void pull_stage(Index block, int l) const {
    const Network& net = tiles.net;
    const int inputs = static_cast<int>(net.stages[l - 1].padded);
#pragma unroll 1
    for (int first = thread_index() / 32 * 16; first < inputs; first += kWarps * 16) {
      Patch<T> sum{};
      tiles.template multiply<true>(sum, {net.stages[l].transposed.as<T>() + first, inputs},
                                    {delta(block, l) + thread_index() % 32 / 4 * 4, kPitch},
                                    static_cast<int>(net.stages[l].padded));
      T* to = delta(block, l - 1) + (first + thread_index() % 4 * 4) * kPitch +
              thread_index() % 32 / 4 * 4;
      FH_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Quad<T> slopes = load_quad(to + i * kPitch);
        FH_UNROLL
        for (int p = 0; p < 4; ++p) sum.rows[i].at[p] *= slopes.at[p];
      }
      put_patch(to, kPitch, sum);
    }
  }

  FH_DEVICE void scatter(Index block) const {
    const int features = grad_edge_values ? static_cast<int>(tiles.net.stages[0].width) : 0;
    tiles.for_features(features, [&](int at, int c) {
      const int p = thread_index() / 4;
      if (tiles.list().factors[p] == 0) return;
      atomicAdd(grad_edge_values.as<T>() + tiles.list().edge_rows[p] + c, delta(block, 0)[at]);
    });
    const Index width = tiles.net.stages[tiles.net.entry()].width;
    tiles.share_sums(width, [&](int begin, int end, Index c) {
      const T* row = delta(block, tiles.net.entry()) + c * kPitch;
      tiles.add_by_query(grad_query_part.as<double>() + c, width, begin, end, [&](int p) {
        atomicAdd(grad_source_part.as<double>() + tiles.list().sources[p] * width + c,
                  static_cast<double>(row[p]));
        return row[p];
      });
    });
  }

  FH_DEVICE void operator()(Index block) const {
    int pending = 0;
    tiles.walk(block, [&] {
      pull_output(block);
      __syncthreads();
#pragma unroll 1
      for (int l = tiles.net.count - 1; l > 0; --l) {
        add_weight_gradients(block, l, kPairs, pending == 0, pending == kRecent - 1);
        if (tiles.net.stages[l].map != StageMap::kDense) {
          pull_elementwise(block, l);
        } else if (l > tiles.net.entry() || grad_edge_values) {
          pull_stage(block, l);
        }
        __syncthreads();
      }
      pending = (pending + 1) % kRecent;
      scatter(block);
    });
#pragma unroll 1
    for (int l = 1; pending > 0 && l < tiles.net.count; ++l)
      add_weight_gradients(block, l, /*depth=*/0, /*fresh=*/false, /*flush=*/true);
  }
};

template <class T>
void backward(const NetworkBackward& args, Context& context) {
  if (sizeof(T) == 4 && is_half(context.precision)) return run_in_half(args, context);
  const Network& net = args.network;
  const NetworkTiles<T> tiles(net, context, Kept::kValuesAndSlopes,
                              NetworkBackwardKernel<T>::kResident);
  T* recent = context.take<T>(tiles.blocks * net.weight_offset(net.count));
  if (!context.ready()) return;
  const NetworkBackwardKernel<T> kernel{tiles,
                                        args.grad_query_part,
                                        args.grad_source_part,
                                        args.grad_values,
                                        args.grad_weights,
                                        args.grad_edge_values,
                                        recent};
  launch(context, kernel, tiles.blocks, tiles.shared_bytes);
}

}  // namespace

FH_ENTRY(NetworkBackward, backward)

}  // namespace fredholm::cuda
