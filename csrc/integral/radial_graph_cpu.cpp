// The radial sum, or its moments, over the edges of a graph.
//
// The profile runs in vectors along a run of edges, whichever queries those belong to. Each query
// then sums its part of the run in vectors along the rows, which lie side by side for each source.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "integral/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kEdges = 128;
constexpr Index kQueries = 128;  // in one worker's turn

template <class T>
struct Edges {
  static constexpr Index L = kLanes<T>;

  const Radial& args;
  Index i, first, count;
  const Index* sources = args.pairs.indices.as<Index>() + first;
  const T* x = args.x.as<T>() + i * args.dimension;

  [[nodiscard]] T difference(Index e, Index a) const {
    return x[a] - args.y.as<T>()[sources[e] * args.dimension + a];
  }
  [[nodiscard]] const T* values(Index e) const {
    return args.values.as<T>() + sources[e] * args.rows;
  }

  template <int kDimension>
  void measure(T* squares) const {
    const T *scale = args.scale.as<T>(), *y = args.y.as<T>();
    const Index dimension = kDimension > 0 ? kDimension : args.dimension;
    for (Index e = 0; e < count; ++e) {
      __builtin_prefetch(values(e));
      T square = 0;
      for (Index a = 0; a < dimension; ++a) {
        const T d = (x[a] - y[sources[e] * dimension + a]) * scale[a];
        square += d * d;
      }
      squares[e] = square;
    }
  }

  void add(double* sums, T* k) const {
    for (Index e = 0; args.pairs.rank > 0 && e < count; ++e) {
      k[e] *= args.pairs.factor<T>(0, i, sources[e], first + e);
    }
    args.grad ? add_moments(sums, k) : add_products(sums, k);
  }

  void add_products(double* sums, const T* k) const {
    if (args.rows == 1) {
      T sum = 0;
      for (Index e = 0; e < count; ++e) sum += k[e] * args.values.as<T>()[sources[e]];
      *sums += sum;
      return;
    }
    for (Index r = 0; r < args.rows; r += L) {
      const Index lanes = smaller(L, args.rows - r);
      Vec<T> sum{};
      for (Index e = 0; e < count; ++e) sum += k[e] * load(values(e) + r, lanes);
      for (Index l = 0; l < L; ++l) sums[r + l] += sum[l];
    }
  }

  void add_moments(double* sums, T* k) const {
    const T* grad = args.grad.as<T>() + i * args.rows;
    for (Index e = 0; e < count; ++e) {
      Vec<T> dot{};
      for (Index r = 0; r < args.rows; r += L) {
        dot += load(grad + r, args.rows - r) * load(values(e) + r, args.rows - r);
      }
      k[e] *= sum_lanes<T>(dot);
    }
    for (Index a = 0; a < args.dimension; ++a) {
      T first_moment = 0;
      T second_moment = 0;
      for (Index e = 0; e < count; ++e) {
        const T d = difference(e, a);
        first_moment += k[e] * d;
        second_moment += k[e] * d * d;
      }
      sums[a] += first_moment;
      sums[args.dimension + a] += second_moment;
    }
  }
};

// The queries from `begin` to `end`. `sums` has room for one query's results.
template <class T>
void take_turn(const Radial args, Index begin, Index end, double* sums, Index room) {
  const Pairs& pairs = args.pairs;
  const Index results = args.grad ? Index{2} * args.dimension : args.rows;
  const Index last = pairs.first_edge(end);
  alignas(64) T k[kEdges] = {};
  clear(sums, room);
  for (Index first = pairs.first_edge(begin); begin < end; first += kEdges) {
    const Index stop = smaller(last, first + kEdges);
    // Calls body(edges, place in the run, whether they are the query's last). Gives the next query.
    const auto for_parts = [&](const auto& body) FH_LAMBDA {
      Index i = begin;
      for (; i < end; ++i) {
        const Index from = smaller(stop, larger(first, pairs.first_edge(i)));
        const Index to = smaller(last, pairs.first_edge(i + 1));
        body(Edges<T>{args, i, from, smaller(stop, to) - from}, k + larger(0, from - first),
             to <= stop);
        if (to > stop) break;
      }
      return i;
    };
    for_parts([&](const Edges<T>& edges, T* own, bool) FH_LAMBDA {
      args.dimension == 2   ? edges.template measure<2>(own)
      : args.dimension == 3 ? edges.template measure<3>(own)
                            : edges.template measure<0>(own);
    });
    Profiles<Math<T>>::choose(args.profile, [&](auto profile) {
      for (Index e = 0; e < stop - first; e += kLanes<T>) {
        const auto result = profile(load(k + e));
        store(k + e, args.grad ? result.derivative : result.value);
      }
    });
    begin = for_parts([&](const Edges<T>& edges, T* own, bool is_whole) FH_LAMBDA {
      edges.add(sums, own);
      if (!is_whole) return;
      for (Index r = 0; r < results; ++r)
        args.out.as<T>()[edges.i * results + r] = static_cast<T>(std::exchange(sums[r], 0));
    });
  }
}

template <class T>
void radial(const Radial& args, Context& context) {
  const Pairs& pairs = args.pairs;
  const Index turns = ceil_div(pairs.queries, kQueries);
  const int workers = count_workers(context, turns, pairs.edges * (args.rows + 64));
  const PerWorker<double> totals(context, workers,
                                 args.grad ? Index{2} * args.dimension : args.rows);
  if (!context.ready()) return;

  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    for (Index turn = worker; turn < turns && !context.interrupted(); turn += workers) {
      const Index end = smaller((turn + 1) * kQueries, pairs.queries);
      take_turn<T>(args, turn * kQueries, end, totals[worker], totals.stride);
    }
  });
}

}  // namespace

FH_ENTRY(RadialGraph, radial)

}  // namespace fredholm::FH_ISA
