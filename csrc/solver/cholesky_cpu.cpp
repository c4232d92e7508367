// Cholesky's method with pivoting, on the matrix of a radial kernel, which is never formed.
//
// Each step evaluates one column, at the point where the remainder's diagonal is greatest. The
// remainder is positive semidefinite, so that diagonal bounds all its entries. It takes one thread:
// the caller allows it about the time of one sum over all pairs.
#include <cmath>

#include "cpu/math.h"
#include "solver/args.h"

namespace fredholm::FH_ISA {
namespace {

using V = Vec<double>;
constexpr Index L = kLanes<double>;

void kernel_column(const Cholesky& args, Index pivot, double* column) {
  const Index n = args.points;
  const double* x = args.x.as<double>();
  Profiles<Math<double>>::choose(args.profile, [&](auto profile) {
    for (Index i = 0; i < n; i += L) {
      V square{};
      for (int a = 0; a < args.dimension; ++a) {
        const V d = (load(x + a * n + i, n - i) - x[a * n + pivot]) * args.scale.as<double>()[a];
        square += d * d;
      }
      store(column + i, profile(square).value);
    }
  });
}

template <class T>
void cholesky(const Cholesky& args, Context& context) {
  const Index n = args.points;
  const Index pitch = round_up(n, 4 * L);
  auto* diagonal = context.take<double>(pitch);
  auto* rows = context.take<double>(args.most * pitch);
  if (!context.ready()) return;

  for (Index i = 0; i < pitch; ++i) diagonal[i] = 1;
  *args.rank.as<Index>() = 0;
  for (Index rank = 0, pivot = 0; rank < args.most;) {
    double* row = rows + rank * pitch;
    for (Index i = n; i < pitch; ++i) row[i] = 0;
    kernel_column(args, pivot, row);
    const double gain = 1 / std::sqrt(diagonal[pivot]);
    for (Index i = 0; i < pitch; i += 4 * L) {
      V known[4] = {};
      for (const double* earlier = rows; earlier < row; earlier += pitch) {
        FH_UNROLL
        for (int v = 0; v < 4; ++v) known[v] += load(earlier + i + v * L) * earlier[pivot];
      }
      FH_UNROLL
      for (int v = 0; v < 4; ++v) {
        const V entry = (load(row + i + v * L) - known[v]) * gain;
        store(row + i + v * L, entry);
        store(diagonal + i + v * L, load(diagonal + i + v * L) - entry * entry);
      }
    }
    T* out = args.out.as<T>() + rank++ * n;
    // Tiny entries would make subnormal products, which are slow.
    for (Index i = 0; i < n; ++i)
      out[i] = std::fabs(row[i]) < 0x1p-60 ? T(0) : static_cast<T>(row[i]);

    double greatest = 0;
    for (Index i = 0; i < n; ++i) {
      if (diagonal[i] <= greatest) continue;
      if (std::isnan(diagonal[i])) return;
      greatest = diagonal[i];
      pivot = i;
    }
    if (greatest <= args.tolerance) {
      *args.rank.as<Index>() = rank;
      return;
    }
  }
}

}  // namespace

FH_ENTRY(Cholesky, cholesky)

}  // namespace fredholm::FH_ISA
