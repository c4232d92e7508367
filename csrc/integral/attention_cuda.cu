// Attention over the edges of a graph, as attention_args.h defines it.
//
// A group of lanes takes one head of one query, with four channels in each lane. A warp's groups
// are neighbouring heads, so a source's row arrives in one piece. Several edges are in flight at
// once, since the gathers' latency bounds the time. The sources' gradients are added atomically.
#include <limits>

#include "cuda/gemm.h"
#include "cuda/math.h"
#include "cuda/ptx.h"
#include "integral/attention_args.h"

namespace fredholm::cuda {
namespace {

constexpr int kGroupThreads = 128;
constexpr double kLog2E = 1.4426950408889634;

// One lane's channels of a head.
template <class T, int kQuads>
struct Channels {
  T at[4 * kQuads];

  FH_DEVICE void add(T factor, const Channels& other) {
    FH_UNROLL
    for (int c = 0; c < 4 * kQuads; ++c) at[c] += factor * other.at[c];
  }

  [[nodiscard]] FH_DEVICE Channels times(T factor) const {
    Channels result{};
    result.add(factor, *this);
    return result;
  }
};

template <class T, int kQuads, Precision kStored>
struct Group {
  using Own = Channels<T, kQuads>;
  static constexpr int kAtOnce = sizeof(T) * kQuads == 4 ? 4 : (sizeof(T) * kQuads == 8 ? 2 : 1);

  const Attention& args;
  int lanes;
  Index row;  // among all heads of all queries
  bool is_real;
  Index head, i, sample, edge, end;

  FH_DEVICE Group(const Attention& given, int size, Index block)
      : args(given), lanes(size), row(block * (kGroupThreads / size) + thread_index() / size) {
    is_real = row < args.samples * args.pairs.queries * args.heads;
    sample = row = is_real ? row : 0;
    head = pop_digit(sample, args.heads);
    i = pop_digit(sample, args.pairs.queries);
    edge = args.pairs.first_edge(i);
    end = is_real ? args.pairs.first_edge(i + 1) : edge;
  }

  [[nodiscard]] FH_DEVICE bool leads() const {
    return is_real && (thread_index() & (lanes - 1)) == 0;
  }

  // The whole warp goes on, since all its lanes take part in each shuffle.
  [[nodiscard]] FH_DEVICE bool has_more() const {
    return __ballot_sync(0xffffffffU, edge < end) != 0;
  }

  // Calls body(quad, its place in the array) for this lane's channels of a row.
  template <class Body>
  FH_DEVICE void each(Index at, Index width, const Body& body) const {
    FH_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int channel = 4 * ((thread_index() & (lanes - 1)) + q * lanes);
      if (channel < width) body(q, at * width + channel);
    }
  }

  template <Precision kFormat = Precision::kFull>
  [[nodiscard]] FH_DEVICE Own read(Array rows, Index at, Index width) const {
    struct alignas(8) Words {
      Word at[2];
    };
    Own own{};
    each(at, width, [&](int q, Index place) {
      if constexpr (kFormat == Precision::kFull) {
        const Quad<T> quad = load_quad(rows.as<T>() + place);
        FH_UNROLL
        for (int c = 0; c < 4; ++c) own.at[4 * q + c] = quad.at[c];
      } else {
        const Words words = rows.as<Words>()[place / 4];
        FH_UNROLL
        for (int c = 0; c < 4; ++c)
          own.at[4 * q + c] = ptx::unpack<kFormat>(words.at[c / 2], c % 2);
      }
    });
    return own;
  }

  template <bool kAdds>
  FH_DEVICE void write(Array rows, Index at, Index width, const Own& own) const {
    each(at, width, [&](int q, Index place) {
      const Quad<T> quad{{own.at[4 * q], own.at[4 * q + 1], own.at[4 * q + 2], own.at[4 * q + 3]}};
      if constexpr (!kAdds) {
        store_quad(rows.as<T>() + place, quad);
      } else if constexpr (sizeof(T) == 4) {
        ptx::add_atomically(rows.as<T>() + place, quad);
      } else {
        FH_UNROLL
        for (int c = 0; c < 4; ++c) atomicAdd(rows.as<T>() + place + c, quad.at[c]);
      }
    });
  }

  // Both directions must round these alike, since one unit of a large score is a large factor.
  [[nodiscard]] FH_DEVICE T dot(const Own& a, const Own& b) const {
    T sum = 0;
    FH_UNROLL
    for (int c = 0; c < 4 * kQuads; ++c) sum = std::fma(a.at[c], b.at[c], sum);
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) sum += from_lane(sum, distance);
    return sum;
  }

  [[nodiscard]] FH_DEVICE T share(T score, T peak) const {
    return quick_exp2((score - peak) * static_cast<T>(args.scale * kLog2E));
  }

  struct Source {
    Index row;
    T weight;
    Own key, value;
  };

  FH_DEVICE void take(Source (&sources)[kAtOnce]) {
    FH_UNROLL
    for (int k = 0; k < kAtOnce; ++k, ++edge) {
      sources[k] = {};
      if (edge >= end) continue;
      const Index j = args.pairs.indices.template as<Index>()[edge];
      const Index point = sample * args.pairs.sources + j;
      sources[k].row = point * args.heads + head;
      sources[k].weight =
          args.weights.template as<T>()[point] * args.pairs.template factor<T>(sample, i, j, edge);
    }
    FH_UNROLL
    for (Source& source : sources) {
      if (source.weight == 0) continue;
      source.key = read<kStored>(args.keys, source.row, args.key_width);
      source.value = read<kStored>(args.values, source.row, args.value_width);
    }
  }
};

template <class T, int kQuads, Precision kStored>
struct AttentionKernel {
  static constexpr int kThreads = kGroupThreads;
  static constexpr int kResident = 4;
  static constexpr T kLowest = std::numeric_limits<T>::lowest();
  using G = Group<T, kQuads, kStored>;

  Attention args;
  int lanes;

  FH_DEVICE void operator()(Index block) const {
    G group(args, lanes, block);
    const auto query = group.read(args.queries, group.row, args.key_width);
    typename G::Own sum{};
    T peak = kLowest;
    T total = 0;
#pragma unroll 1
    while (group.has_more()) {
      typename G::Source sources[G::kAtOnce];
      group.take(sources);
      FH_UNROLL
      for (const auto& source : sources) {
        const T score = group.dot(query, source.key);
        if (source.weight == 0) continue;
        if (score > peak) {
          const T scale = group.share(peak, score);
          sum = sum.times(scale);
          total *= scale;
          peak = score;
        }
        const T term = source.weight * group.share(score, peak);
        sum.add(term, source.value);
        total += term;
      }
    }
    if (!group.is_real) return;
    group.template write<false>(args.out, group.row, args.value_width,
                                sum.times(total == 0 ? T(0) : 1 / total));
    if (!group.leads()) return;
    args.moments.as<T>()[2 * group.row] = peak;
    args.moments.as<T>()[2 * group.row + 1] = total;
  }
};

template <class T, int kQuads, Precision kStored>
struct AttentionBackwardKernel {
  static constexpr int kThreads = kGroupThreads;
  static constexpr int kResident = 3;
  using G = Group<T, kQuads, kStored>;

  AttentionBackward b;
  int lanes;

  FH_DEVICE void operator()(Index block) const {
    const Attention& args = b.attention;
    G group(args, lanes, block);
    const T peak = args.moments.as<T>()[2 * group.row];
    const T inverse = 1 / args.moments.as<T>()[2 * group.row + 1];
    const auto query = group.read(args.queries, group.row, args.key_width);
    const auto grad = group.read(b.grad, group.row, args.value_width);
    const T mean = group.dot(grad, group.read(args.out, group.row, args.value_width));
    typename G::Own sum{};
#pragma unroll 1
    while (group.has_more()) {
      typename G::Source sources[G::kAtOnce];
      group.take(sources);
      FH_UNROLL
      for (const auto& source : sources) {
        const T part = source.weight * group.share(group.dot(query, source.key), peak) * inverse;
        const T of_score = part * (group.dot(grad, source.value) - mean);
        if (source.weight == 0) continue;
        const T pull = of_score * static_cast<T>(args.scale);
        sum.add(pull, source.key);
        group.template write<true>(b.grad_keys, source.row, args.key_width, query.times(pull));
        group.template write<true>(b.grad_values, source.row, args.value_width, grad.times(part));
        if (b.grad_logs && group.leads()) atomicAdd(b.grad_logs.as<T>() + source.row, of_score);
      }
    }
    if (group.is_real) group.template write<false>(b.grad_queries, group.row, args.key_width, sum);
  }
};

template <template <class, int, Precision> class Kernel, class T, int kQuads, class Args>
void launch_groups(const Args& own, const Attention& args, const Context& context) {
  int lanes = 1;
  while (Index{4} * kQuads * lanes < larger(args.key_width, args.value_width)) lanes *= 2;
  const Index blocks =
      ceil_div(args.samples * args.pairs.queries * args.heads, kGroupThreads / lanes);
  if constexpr (sizeof(T) == 4) {
    if (context.precision == Precision::kBfloat16)
      return launch(context, Kernel<T, kQuads, Precision::kBfloat16>{own, lanes}, blocks, 0);
    if (context.precision == Precision::kFloat16)
      return launch(context, Kernel<T, kQuads, Precision::kFloat16>{own, lanes}, blocks, 0);
  }
  launch(context, Kernel<T, kQuads, Precision::kFull>{own, lanes}, blocks, 0);
}

template <template <class, int, Precision> class Kernel, class T, class Args>
void launch_for_width(const Args& own, const Attention& args, const Context& context) {
  if (larger(args.key_width, args.value_width) <= Attention::kWidestOnCard / 2)
    return launch_groups<Kernel, T, 1>(own, args, context);
  launch_groups<Kernel, T, 2>(own, args, context);
}

template <class T>
void forward(const Attention& args, Context& context) {
  launch_for_width<AttentionKernel, T>(args, args, context);
}

template <class T>
void backward(const AttentionBackward& b, Context& context) {
  launch_for_width<AttentionBackwardKernel, T>(b, b.attention, context);
}

}  // namespace

FH_ENTRY(Attention, forward)
FH_ENTRY(AttentionBackward, backward)

}  // namespace fredholm::cuda
