// Local polynomials of a grid at scattered places, or the transpose. See `Cubics` in args.h.
//
// The weights of a block of places serve all rows. In the transpose, a worker has rows of its own.
#include "cpu/parallel.h"
#include "mesh/cubics.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kBlock = 512;

template <class T, int kAxes>
void on_block(const Cubics c, Index mesh, Index block, Index first_row, Index end_row) {
  Cubic<T, kAxes> each[kBlock];
  const Index first = block * kBlock, count = smaller(kBlock, c.count - first);
  for (Index i = 0; i < count; ++i) each[i] = {c, mesh, first + i};
  for (Index row = mesh * c.rows + first_row; row < mesh * c.rows + end_row; ++row) {
    T *values = c.values.as<T>() + row * c.size(), *sums = c.sums.as<T>() + row * c.count + first;
    for (Index i = 0; i < count; ++i) {
      if (c.is_transposed) {
        each[i].for_nodes(c, [=, sum = sums[i]](Index node, T w) { values[node] += w * sum; });
      } else {
        sums[i] = each[i].interpolate(c, values);
      }
    }
  }
}

template <class T>
void cubics(const Cubics& c, Context& context) {
  if (!context.ready()) return;
  constexpr decltype(&on_block<T, 1>) kByAxes[] = {on_block<T, 1>, on_block<T, 2>, on_block<T, 3>,
                                                   on_block<T, Cubics::kMostAxes>};
  const auto run = kByAxes[c.axes - 1];
  const Index blocks = ceil_div(c.count, kBlock), each = c.is_transposed ? c.rows : blocks;
  const int workers = count_workers(context, c.meshes * each, c.meshes * c.rows * c.count * 64);
  parallel_for(context, workers, c.meshes * each, [&](int, Index begin, Index end) {
    for (Index mesh = begin / each; mesh * each < end; ++mesh) {
      const Index low = larger(0, begin - mesh * each), high = smaller(each, end - mesh * each);
      for (Index b = c.is_transposed ? 0 : low; b < (c.is_transposed ? blocks : high); ++b) {
        if (context.interrupted()) return;
        run(c, mesh, b, c.is_transposed ? low : 0, c.is_transposed ? high : c.rows);
      }
    }
  });
}

}  // namespace

FH_ENTRY(Cubics, cubics)

}  // namespace fredholm::FH_ISA
