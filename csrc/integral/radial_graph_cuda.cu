// The radial sum, or its moments, over the edges of a graph, with a warp per query.
//
// Lanes take 32 edges for the profile. For the sum they then take 32 rows, so that each source's
// values arrive in one piece, and pass the edges round by shuffles. With few queries, several
// warps share each query's edges, and their sums are added in a fixed order.
#include "cuda/gemm.h"
#include "cuda/math.h"
#include "cuda/reduce.h"
#include "integral/args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct GraphKernel {
  static constexpr int kThreads = 128;
  static constexpr int kResident = 4;
  static constexpr int kWarps = kThreads / 32;

  Radial args;
  Partials<T> partials;
  double* totals;  // a query may have millions of edges

  [[nodiscard]] FH_DEVICE T difference(Index i, Index j, int a) const {
    return args.x.as<T>()[i * args.dimension + a] - args.y.as<T>()[j * args.dimension + a];
  }

  FH_DEVICE void add_products(double* out, Index j, T k, int count) const {
    for (Index first = 0; first < args.rows; first += 32) {
      const Index r = first + thread_index() % 32;
      T sum = 0;
#pragma unroll 4
      for (int e = 0; e < count; ++e) {
        const Index source = __shfl_sync(0xffffffffU, j, e);
        const T weight = __shfl_sync(0xffffffffU, k, e);
        if (r < args.rows) sum += weight * args.values.as<T>()[source * args.rows + r];
      }
      if (r < args.rows) out[r] += sum;
    }
  }

  FH_DEVICE void add_moments(double* out, Index i, Index j, T k, bool present) const {
    T dot = 0;
    for (Index r = 0; r < args.rows; ++r) {
      dot += args.grad.as<T>()[i * args.rows + r] * args.values.as<T>()[j * args.rows + r];
    }
    const int lane = thread_index() % 32;
    for (int a = 0; a < args.dimension; ++a) {
      const T d = difference(i, j, a);
      const T first = warp_sum(present ? k * dot * d : T(0));
      const T second = warp_sum(present ? k * dot * d * d : T(0));
      // Each result stays with the lane that cleared it.
      if (lane == a % 32) out[a] += first;
      if (lane == (args.dimension + a) % 32) out[args.dimension + a] += second;
    }
  }

  FH_DEVICE void operator()(Index block) const {
    const Pairs& pairs = args.pairs;
    const Index warp = block * kWarps + thread_index() / 32;
    Index i = warp;
    const Index part = partials.count > 1 ? pop_digit(i, partials.count) : 0;
    if (i >= pairs.queries) return;
    const int lane = thread_index() % 32;
    const Index results = args.grad ? 2 * args.dimension : args.rows;
    double* out = totals + warp * results;
    for (Index r = lane; r < results; r += 32) out[r] = 0;
    for (Index first = pairs.first_edge(i) + 32 * part, end = pairs.first_edge(i + 1); first < end;
         first += 32 * partials.count) {
      const int count = clip(end - first, 32);
      const Index edge = first + min(lane, count - 1);
      const Index j = pairs.source(i, edge);
      T square = 0;
      for (int a = 0; a < args.dimension; ++a) {
        const T d = difference(i, j, a) * args.scale.as<T>()[a];
        square += d * d;
      }
      T k = pairs.factor<T>(0, i, j, edge);
      Profiles<Math<T>>::choose(args.profile, [&](auto profile) {
        const auto result = profile(square);
        k *= args.grad ? result.derivative.x : result.value.x;
      });
      if (args.grad) {
        add_moments(out, i, j, k, lane < count);
      } else {
        add_products(out, j, k, count);
      }
    }
    for (Index r = lane; r < results; r += 32) {
      partials[part][i * results + r] = static_cast<T>(out[r]);
    }
  }
};

template <class T>
void radial(const Radial& args, Context& context) {
  using Kernel = GraphKernel<T>;
  constexpr Index kFewestEdges = 128;  // for a warp, on average
  const Index queries = args.pairs.queries;
  const Index size = queries * (args.grad ? 2 * args.dimension : args.rows);
  const Index warps = 2 * wave_size(context, Kernel::kResident, 0) * Kernel::kWarps;
  const Index parts = larger(1, smaller(warps, args.pairs.edges / kFewestEdges) / queries);
  const Partials<T> partials(context, args.out, size, parts);
  double* totals = context.take<double>(parts * size);
  if (!context.ready()) return;
  launch(context, Kernel{args, partials, totals}, ceil_div(queries * parts, Kernel::kWarps), 0);
  reduce<T>(context, {partials});
}

}  // namespace

FH_ENTRY(RadialGraph, radial)

}  // namespace fredholm::cuda
