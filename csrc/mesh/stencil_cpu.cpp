// Applies stencils, or their transpose. Vectors run along the rows, which lie side by side for each
// point, so a neighbour costs one load however many functions there are.
//
// In the transpose, each worker reads all stencils and adds only to its own range of points. That
// needs no atomics and no reversed graph, and the sums repeat bit for bit.
#include "cpu/parallel.h"
#include "mesh/args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T, int kOutputs>
FH_INLINE void gather(const Stencil& s, Index i, Index first, Index r) {
  const Index lanes = s.rows - r;
  const T* values = s.values.as<T>() + r;
  const T* weights = s.weights.as<T>() + i * s.width * s.outputs + first;
  const Vec<T> centre = load(values + s.point(i, 0) * s.rows, lanes);
  Vec<T> sums[kOutputs] = {};
  for (Index k = 0; k < s.width; ++k, weights += s.outputs) {
    const Vec<T> step = load(values + s.point(i, 1 + k) * s.rows, lanes) - centre;
    FH_UNROLL
    for (int t = 0; t < kOutputs; ++t) sums[t] += weights[t] * step;
  }
  for (int t = 0; t < kOutputs; ++t) {
    store(s.sums.as<T>() + (i * s.outputs + first + t) * s.rows + r, sums[t], lanes);
  }
}

template <class T>
FH_INLINE void scatter(const Stencil& s, Index i, Index r, Index begin, Index end) {
  const Index lanes = s.rows - r;
  const T* sums = s.sums.as<T>() + i * s.outputs * s.rows + r;
  const auto add = [&](Index point, Vec<T> term) FH_LAMBDA {
    T* to = s.values.as<T>() + point * s.rows + r;
    store(to, load(to, lanes) + term, lanes);
  };
  const Index centre = s.point(i, 0);
  const bool has_centre = begin <= centre && centre < end;
  Vec<T> total{};
  for (Index k = 0; k < s.width; ++k) {
    const Index point = s.point(i, 1 + k);
    const bool is_own = begin <= point && point < end;
    if (!is_own && !has_centre) continue;
    const T* weights = s.weights.as<T>() + (i * s.width + k) * s.outputs;
    Vec<T> term{};
    for (Index t = 0; t < s.outputs; ++t) term += weights[t] * load(sums + t * s.rows, lanes);
    total += term;
    if (is_own) add(point, term);
  }
  if (has_centre) add(centre, -total);
}

template <class T>
void stencil(const Stencil& args, Context& context) {
  const Index tasks = args.is_transposed ? args.points : args.stencils;
  const int workers =
      count_workers(context, tasks, args.stencils * args.width * args.outputs * (args.rows + 8));
  parallel_for(context, workers, tasks, [&](int /*worker*/, Index begin, Index end) {
    const Stencil s = args;  // a private copy, which the results cannot alias
    for (Index i = s.is_transposed ? 0 : begin; i < (s.is_transposed ? s.stencils : end); ++i) {
      for (Index r = 0; r < s.rows; r += kLanes<T>) {
        if (s.is_transposed) {
          scatter<T>(s, i, r, begin, end);
          continue;
        }
        Index t = 0;
        for (; t + 3 <= s.outputs; t += 3) gather<T, 3>(s, i, t, r);
        if (t + 2 == s.outputs) gather<T, 2>(s, i, t, r);
        if (t + 1 == s.outputs) gather<T, 1>(s, i, t, r);
      }
    }
  });
}

}  // namespace

FH_ENTRY(Stencil, stencil)

}  // namespace fredholm::FH_ISA
