// Local polynomials of a grid, with a thread for each place and row. The transpose adds atomically.
#include "cuda/launch.h"
#include "mesh/cubics.h"

namespace fredholm::cuda {
namespace {

template <class T, int kAxes>
struct CubicsKernel {
  static constexpr int kThreads = 128;
  static constexpr int kResident = 2;

  Cubics c;

  FH_DEVICE void operator()(Index block) const {
    const Index place = block * kThreads + thread_index();
    Index row = place;
    const Index point = pop_digit(row, c.count);
    if (row >= c.meshes * c.rows) return;
    const Cubic<T, kAxes> cubic(c, row / c.rows, point);
    T *values = c.values.as<T>() + row * c.size(), &sum = c.sums.as<T>()[place];
    if (c.is_transposed) {
      cubic.for_nodes(c, [=](Index node, T weight) { atomicAdd(values + node, weight * sum); });
    } else {
      sum = cubic.interpolate(c, values);
    }
  }
};

template <class T, int kAxes = Cubics::kMostAxes>
void cubics(const Cubics& c, Context& context) {
  if constexpr (kAxes > 1) {
    if (c.axes < kAxes) return cubics<T, kAxes - 1>(c, context);
  }
  using Kernel = CubicsKernel<T, kAxes>;
  launch(context, Kernel{c}, ceil_div(c.meshes * c.rows * c.count, Kernel::kThreads), 0);
}

}  // namespace

FH_ENTRY(Cubics, cubics)

}  // namespace fredholm::cuda
