// Attention over the edges of a graph, as attention_args.h defines it.
//
// A query takes up to 64 of its edges at once, one head after another. Vectors run along a head's
// channels for the products, and along the edges for the softmax. In backward a worker owns some
// heads. Where those are too few, it owns some sources instead, and looks through all edges for
// them. So no two workers add to one row, and nothing is stored for an edge.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "integral/attention_args.h"
#include "integral/blocks.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kEdges = 64;
constexpr Index kQueries = 64;  // in one worker's turn

// Lane l of the result is the sum of the lanes of term(first + l), always in the same order.
template <class T, int kCount = kLanes<T>, class Term>
FH_INLINE Vec<T> lane_sums(const Term& term, Index first) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    constexpr int L = kLanes<T>;
    constexpr int kHalf = kCount / 2;
    const Vec<T> a = lane_sums<T, kHalf>(term, first);
    const Vec<T> b = lane_sums<T, kHalf>(term, first + kHalf);
    return shuffle<T>(a, b, [](int l) { return (l & kHalf) != 0 ? L + l : l; }) +
           shuffle<T>(a, b, [](int l) { return ((l & kHalf) != 0 ? L : 0) + (l ^ kHalf); });
  }
}

// One head's channels of a sample's sources. They fill kVectors vectors, or with 0 any number.
template <class T, int kVectors>
struct Head {
  static constexpr Index L = kLanes<T>;

  T* first;
  Index pitch, width;

  [[nodiscard]] FH_INLINE T* row(Index j) const { return first + j * pitch; }

  // Calls body(channel, lanes) for each vector.
  template <class Body>
  FH_INLINE void each(const Body& body) const {
    if constexpr (kVectors == 0) {
      for (Index c = 0; c < width; c += L) body(c, width - c);
    } else {
      FH_UNROLL
      for (Index v = 0; v < kVectors; ++v) body(v * L, L);
    }
  }
};

// Some edges of one query that count. The last one fills its vector, with the weight 0.
template <class T>
struct Chunk {
  static constexpr Index L = kLanes<T>;

  Index count = 0;
  Index sources[kEdges];
  alignas(64) T weights[kEdges];

  // From `edge` on, among the `wanted` sources. Gives the first edge that is left.
  Index fill(const Attention& args, Index sample, Index i, Index edge, Run wanted) {
    const Pairs& pairs = args.pairs;
    const T* own = args.weights.as<T>() + sample * pairs.sources;
    const Index end = pairs.first_edge(i + 1);
    for (count = 0; edge < end && count < kEdges; ++edge) {
      const Index j = sources[count] = pairs.indices.as<Index>()[edge];
      weights[count] = own[j] * pairs.factor<T>(sample, i, j, edge);
      count += static_cast<Index>((weights[count] != 0) & (j >= wanted.begin) & (j < wanted.end));
    }
    for (Index e = count; e % L != 0; ++e) {
      sources[e] = sources[count - 1];
      weights[e] = 0;
    }
    return edge;
  }

  template <int kVectors>
  FH_INLINE void fetch(const Head<T, kVectors>& head) const {
    for (Index e = 0; e < count; ++e) prefetch_row(head.row(sources[e]), head.width);
  }

  template <int kVectors>
  FH_INLINE Vec<T> dots(const T* own, const Head<T, kVectors>& head, Index first) const {
    const auto products = [&](Index e) FH_LAMBDA {
      const T* row = head.row(sources[e]);
      Vec<T> sum{};
      head.each([&](Index c, Index lanes)
                    FH_LAMBDA { sum += load(own + c, lanes) * load(row + c, lanes); });
      return sum;
    };
    return lane_sums<T>(products, first);
  }

  // to = scale to + sum_e factors_e row_e
  template <int kVectors>
  FH_INLINE void gather(T* to, T scale, const T* factors, const Head<T, kVectors>& head) const {
    head.each([&](Index c, Index lanes) FH_LAMBDA {
      Vec<T> sums[2] = {};
      for (Index e = 0; e < count; e += 2) {
        sums[0] += factors[e] * load(head.row(sources[e]) + c, lanes);
        sums[1] += factors[e + 1] * load(head.row(sources[e + 1]) + c, lanes);
      }
      store(to + c, load(to + c, lanes) * scale + (sums[0] + sums[1]), lanes);
    });
  }

  // row_e += factors_e own
  template <int kVectors>
  FH_INLINE void scatter(const T* own, const T* factors, const Head<T, kVectors>& head) const {
    for (Index e = 0; e < count; ++e) {
      T* row = head.row(sources[e]);
      const T factor = factors[e];
      head.each([&](Index c, Index lanes) FH_LAMBDA {
        store(row + c, load(row + c, lanes) + factor * load(own + c, lanes), lanes);
      });
    }
  }
};

template <class T, int kVectors>
struct Sample {
  static constexpr Index L = kLanes<T>;

  const Attention& args;
  Index sample;

  [[nodiscard]] FH_INLINE Head<T, kVectors> head(Array rows, Index width, Index h) const {
    const Index pitch = args.heads * width;
    return {rows.as<T>() + sample * args.pairs.sources * pitch + h * width, pitch, width};
  }

  [[nodiscard]] FH_INLINE T* at_query(Array rows, Index width, Index i, Index h) const {
    return rows.as<T>() + ((sample * args.pairs.queries + i) * args.heads + h) * width;
  }

  // Both directions must round these alike, since one unit of a large score is a large factor.
  __attribute__((noinline, flatten)) void scores(T* to, const Chunk<T>& chunk, Index i,
                                                 Index h) const {
    const T* query = at_query(args.queries, args.key_width, i, h);
    const auto keys = head(args.keys, args.key_width, h);
    for (Index e = 0; e < chunk.count; e += L) store(to + e, chunk.dots(query, keys, e));
  }

  [[nodiscard]] FH_INLINE Vec<T> shares(Vec<T> dots, T peak) const {
    return Math<T>::exp2((dots - peak) * static_cast<T>(args.scale * std::numbers::log2e));
  }

  // Calls body(i, chunk, next) for the chunks of those queries, each with the one to fetch.
  template <class Body>
  FH_INLINE void walk(Run queries, Run sources, const Body& body) const {
    Chunk<T> chunks[2];
    Index i = queries.begin;
    Index edge = args.pairs.first_edge(i);
    const auto advance = [&](Chunk<T>& chunk) FH_LAMBDA {
      for (chunk.count = 0; chunk.count == 0 && edge < args.pairs.first_edge(queries.end);) {
        while (edge >= args.pairs.first_edge(i + 1)) ++i;
        edge = chunk.fill(args, sample, i, edge, sources);
      }
    };
    advance(chunks[0]);
    for (int turn = 0; chunks[turn].count > 0; turn = 1 - turn) {
      const Index own = i;
      advance(chunks[1 - turn]);
      body(own, chunks[turn], chunks[1 - turn]);
    }
  }

  void forward(Run queries) const {
    const Index width = args.value_width;
    const Index rows = queries.size() * args.heads;
    T* const moments = at_query(args.moments, 2, queries.begin, 0);
    T* const out = at_query(args.out, width, queries.begin, 0);
    clear(out, rows * width);
    for (Index r = 0; r < rows; ++r) {
      moments[2 * r] = std::numeric_limits<T>::lowest();
      moments[2 * r + 1] = 0;
    }
    alignas(64) T terms[kEdges];
    walk(queries, {0, args.pairs.sources},
         [&](Index i, const Chunk<T>& chunk, const Chunk<T>& next) FH_LAMBDA {
           for (Index h = 0; h < args.heads; ++h) {
             const auto values = head(args.values, width, h);
             T* own = at_query(args.moments, 2, i, h);
             next.fetch(head(args.keys, args.key_width, h));
             scores(terms, chunk, i, h);
             Vec<T> top = broadcast(own[0]);
             for (Index e = 0; e < chunk.count; e += L)
               top = load(terms + e) > top ? load(terms + e) : top;
             const T peak = largest_lane<T>(top);
             Vec<T> total{};
             for (Index e = 0; e < chunk.count; e += L) {
               const Vec<T> term = shares(load(terms + e), peak) * load(chunk.weights + e);
               store(terms + e, term);
               total += term;
             }
             const T scale = own[1] == 0 ? T(0) : shares(broadcast(own[0]), peak)[0];
             own[0] = peak;
             own[1] = own[1] * scale + sum_lanes<T>(total);
             next.fetch(values);
             chunk.gather(at_query(args.out, width, i, h), scale, terms, values);
           }
         });
    for (Index r = 0; r < rows; ++r) {
      const T total = moments[2 * r + 1] == 0 ? T(1) : moments[2 * r + 1];
      for (Index c = r * width; c < (r + 1) * width; ++c) out[c] /= total;
    }
  }

  void backward(const AttentionBackward& b, Run queries, Run sources, Run heads, bool of_queries,
                bool of_sources) const {
    const Index width = args.value_width;
    alignas(64) T parts[kEdges];
    alignas(64) T pulls[kEdges];  // the gradients of the dot products
    const auto scale = static_cast<T>(args.scale);
    walk(queries, sources, [&](Index i, const Chunk<T>& chunk, const Chunk<T>& next) FH_LAMBDA {
      for (Index h = heads.begin; h < heads.end; ++h) {
        const auto keys = head(args.keys, args.key_width, h);
        const auto values = head(args.values, width, h);
        const T* own = at_query(args.moments, 2, i, h);
        const T* grad = at_query(b.grad, width, i, h);
        const T* out = at_query(args.out, width, i, h);
        Vec<T> products{};
        values.each([&](Index c, Index lanes)
                        FH_LAMBDA { products += load(grad + c, lanes) * load(out + c, lanes); });
        const T mean = lane_sums<T>([&](Index /*lane*/) FH_LAMBDA { return products; }, 0)[0];
        next.fetch(keys);
        scores(parts, chunk, i, h);
        next.fetch(values);
        for (Index e = 0; e < chunk.count; e += L) {
          const Vec<T> part = shares(load(parts + e), own[0]) * load(chunk.weights + e) / own[1];
          store(parts + e, part);
          store(pulls + e, part * (chunk.dots(grad, values, e) - mean) * scale);
        }
        if (of_queries) chunk.gather(at_query(b.grad_queries, keys.width, i, h), 1, pulls, keys);
        if (!of_sources) continue;
        next.fetch(head(b.grad_keys, keys.width, h));
        chunk.scatter(at_query(args.queries, keys.width, i, h), pulls,
                      head(b.grad_keys, keys.width, h));
        next.fetch(head(b.grad_values, width, h));
        chunk.scatter(grad, parts, head(b.grad_values, width, h));
        for (Index e = 0; b.grad_logs && e < chunk.count; ++e)
          *head(b.grad_logs, 1, h).row(chunk.sources[e]) += pulls[e] / scale;
      }
    });
  }
};

// Calls body(Int<kVectors>).
template <class T, class Body>
void with_width(const Attention& args, const Body& body) {
  const Index width = args.key_width == args.value_width ? args.key_width : 0;
  if (width == kLanes<T>) return body(Int<1>{});
  if (width == Index{2} * kLanes<T>) return body(Int<2>{});
  if (width == Index{4} * kLanes<T>) return body(Int<4>{});
  body(Int<0>{});
}

Index operations(const Attention& args) {
  return args.samples * args.pairs.edges * args.heads * (args.key_width + args.value_width + 16);
}

// Calls body(sample, queries). Workers take turns, since the queries may differ in their edges.
template <class Body>
void by_queries(const Attention& args, Context& context, const Body& body) {
  const Index m = args.pairs.queries;
  const Index turns = ceil_div(m, kQueries);
  const int workers = count_workers(context, args.samples * turns, operations(args));
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    for (Index task = worker; task < args.samples * turns && !context.interrupted();
         task += workers) {
      const Index first = task % turns * kQueries;
      body(task / turns, Run{first, smaller(first + kQueries, m)});
    }
  });
}

template <class T>
void forward(const Attention& args, Context& context) {
  with_width<T>(args, [&](auto vectors) {
    by_queries(args, context, [&](Index sample, Run queries) {
      Sample<T, decltype(vectors)::value>{args, sample}.forward(queries);
    });
  });
}

template <class T>
void backward(const AttentionBackward& b, Context& context) {
  const Attention& args = b.attention;
  const Index m = args.pairs.queries;
  const Index n = args.pairs.sources;
  const int workers = count_workers(context, args.samples * n, operations(args));
  // Shorter rows than 128 bytes would share cache lines.
  const Index most = args.heads * smaller(args.key_width, args.value_width) * sizeof(T) / 128;
  const Index wanted = ceil_div(workers, args.samples);
  const Index groups = larger(1, smaller(smaller(most, args.heads), wanted));
  const Index parts = wanted / groups;
  with_width<T>(args, [&](auto vectors) {
    using Own = Sample<T, decltype(vectors)::value>;
    parallel_for(context, workers, args.samples * groups * parts,
                 [&](int /*worker*/, Index task, Index end) {
                   for (; task < end; ++task) {
                     const Index part = task % parts;
                     const Index group = task / parts % groups;
                     const Run sources{n * part / parts, n * (part + 1) / parts};
                     const Run heads{args.heads * group / groups,
                                     args.heads * (group + 1) / groups};
                     for (Index i = 0; i < m && !context.interrupted(); i += kQueries) {
                       Own{args, task / parts / groups}.backward(b, {i, smaller(i + kQueries, m)},
                                                                 sources, heads, parts == 1, true);
                     }
                   }
                 });
    if (parts == 1) return;
    by_queries(args, context, [&](Index sample, Run queries) {
      Own{args, sample}.backward(b, queries, {0, n}, {0, args.heads}, true, false);
    });
  });
}

}  // namespace

FH_ENTRY(Attention, forward)
FH_ENTRY(AttentionBackward, backward)

}  // namespace fredholm::FH_ISA
