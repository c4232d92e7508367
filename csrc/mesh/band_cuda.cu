// A band matrix along one axis of a grid, with a thread for each sum. Neighbouring threads read
// neighbouring values on any axis. The transpose adds atomically, to values that are 0.
#include "cuda/launch.h"
#include "mesh/args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct BandKernel {
  static constexpr int kThreads = 256;
  static constexpr int kResident = 4;

  Band b;

  FH_DEVICE void operator()(Index block) const {
    const Index place = block * kThreads + thread_index();
    Index plane = place;
    const Index column = pop_digit(plane, b.inner);
    const Index i = pop_digit(plane, b.outputs);
    if (plane >= b.outer) return;
    const T* weights = b.weights.as<T>() + i * b.width;
    T* value = b.values.as<T>() + (plane * b.nodes + b.first(i)) * b.inner + column;
    T sum = b.is_transposed ? b.sums.as<T>()[place] : T(0);
    for (Index k = 0; k < b.width; ++k, value += b.inner) {
      if (weights[k] == 0) continue;
      if (b.is_transposed) {
        atomicAdd(value, weights[k] * sum);
      } else {
        sum += weights[k] * *value;
      }
    }
    if (!b.is_transposed) b.sums.as<T>()[place] = sum;
  }
};

template <class T>
void band(const Band& b, Context& context) {
  const Index blocks = ceil_div(b.outer * b.outputs * b.inner, BandKernel<T>::kThreads);
  launch(context, BandKernel<T>{b}, blocks, 0);
}

}  // namespace

FH_ENTRY(Band, band)

}  // namespace fredholm::cuda
