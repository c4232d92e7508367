// A sum through a factor of low rank, with its activation and its weights.
//
// In torch it is five small ops. Here a few rows pass through all of them while they are in cache.
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "solver/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kRows = Index{2} * kTileRows;

template <class T>
void weigh(const LowRank& args, Index row, T* to) {
  const Index n = args.points;
  const T* u = args.u.as<T>() + row * n;
  const T* weights = args.weights_of<T>(row);
  VectorActivations<T>::choose(args.activation, args.slope, [&](auto g) {
    for (Index j = 0; j < n; j += kLanes<T>) {
      const Vec<T> weight = load(weights + j, n - j);
      const Vec<T> term = weight != 0 ? g(load(u + j, n - j)).value * weight : Vec<T>{};
      store(to + j, term, n - j);
    }
  });
}

template <class T>
void low_rank(const LowRank& args, Context& context) {
  const Index n = args.points;
  const Index rank = args.rank;
  const int workers = count_workers(context, args.rows, 2 * args.rows * n * rank);
  const PerWorker<T> coefficients(context, workers, kRows * rank);
  if (!context.ready()) return;
  parallel_for(context, workers, args.rows, [&](int worker, Index begin, Index end) {
    for (Index first = begin; first < end; first += kRows) {
      const Index rows = smaller(kRows, end - first);
      T* out = args.out.as<T>() + first * n;
      T* inner = coefficients[worker];
      for (Index r = 0; r < rows; ++r) weigh(args, first + r, out + r * n);
      for (Index j = 0; j < n; j += LowRank::kLongestSum) {
        const Index depth = smaller(LowRank::kLongestSum, n - j);
        const T* right = args.transposed.as<T>() + j * rank;
        gemm_into<T>(inner, rank, rows, rank, {depth, out + j, n, 1, right, rank}, j > 0);
      }
      const Factors<T> factors{rank, inner, rank, 1, args.factor.as<T>(), n};
      gemm(rows, n, factors, [&args, first, out, n](Index r, Index j, Vec<T> sums) FH_LAMBDA {
        const Vec<T> weight = load(args.weights_of<T>(first + r) + j, n - j);
        store(out + r * n + j, weight != 0 ? sums : Vec<T>{}, n - j);
      });
    }
  });
}

}  // namespace

FH_ENTRY(LowRank, low_rank)

}  // namespace fredholm::FH_ISA
