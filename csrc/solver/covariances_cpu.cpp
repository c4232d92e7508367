// A radial kernel on all pairs within each of many blocks of points, added to their matrices.
//
// A row is one pass over its sources, which lie axis by axis. Plain torch takes a pass for each
// step of the formula, which made these matrices cost more than their Cholesky factors.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "solver/args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T, class Function>
void add_row(const Covariances& args, Index row, const Function& profile) {
  const Index n = args.columns;
  const T* x = args.x.as<T>() + row * args.dimension;
  const T* y = args.y.as<T>() + row / args.rows * args.dimension * n;
  const T* scale = args.scale.as<T>();
  const auto factor = static_cast<T>(args.factor);
  T* out = args.out.as<T>() + row * n;
  for (Index j = 0; j < n; j += kLanes<T>) {
    Vec<T> square{};
    for (int a = 0; a < args.dimension; ++a) {
      const Vec<T> gap = (load(y + a * n + j, n - j) - x[a]) * scale[a];
      square += gap * gap;
    }
    store(out + j, load(out + j, n - j) + profile(square).value * factor, n - j);
  }
}

template <class T>
void covariances(const Covariances& args, Context& context) {
  if (!context.ready()) return;
  const Index rows = args.blocks * args.rows;
  const int workers = count_workers(context, rows, 16 * rows * args.columns);
  parallel_for(context, workers, rows, [&](int, Index begin, Index end) {
    Profiles<Math<T>>::choose(args.profile, [&](auto profile) {
      for (Index row = begin; row < end; ++row) add_row<T>(args, row, profile);
    });
  });
}

}  // namespace

FH_ENTRY(Covariances, covariances)

}  // namespace fredholm::FH_ISA
