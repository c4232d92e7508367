// Normalisation over the channels, or its gradient. See slices_args.h.
//
// A block takes 32 points, and its warps share their channels. So each load is a whole line, and
// the second and third passes find the block's few lines in the cache.
#include "cuda/tile.h"
#include "partition/slices_args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct NormalisationKernel {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kResident = 4;

  Normalisation args;

  // Over all warps, for this lane's point.
  [[nodiscard]] FH_DEVICE T mean_of(T sum) const {
    T* parts = shared_memory<T>();
    __syncthreads();
    parts[thread_index()] = sum;
    __syncthreads();
    T total = 0;
    FH_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) total += parts[32 * warp + lane_index()];
    return total / static_cast<T>(args.channels);
  }

  FH_DEVICE void operator()(Index block) const {
    const Index n = args.points;
    const Index point = pop_digit(block, ceil_div(n, 32)) * 32 + lane_index();
    const Index begin = (block * args.channels + thread_index() / 32) * n + point;
    const Index end = point < n ? (block + 1) * args.channels * n : 0;
    const T* u = args.u.as<T>();
    const T* grad = args.grad.as<T>();

    T sum = 0, squares = 0, grad_sum = 0, products = 0;
#pragma unroll 4
    for (Index at = begin; at < end; at += kWarps * n) sum += u[at];
    const T mean = mean_of(sum);
#pragma unroll 4
    for (Index at = begin; at < end; at += kWarps * n) {
      const T difference = u[at] - mean, upstream = grad != nullptr ? grad[at] : T(0);
      squares += difference * difference;
      grad_sum += upstream;
      products += upstream * difference;
    }
    const T variance = mean_of(squares) + static_cast<T>(args.epsilon);
    const T grad_mean = grad != nullptr ? mean_of(grad_sum) : T(0);
    const T slope = grad != nullptr ? mean_of(products) / variance : T(0);
    const T scale = T(1) / std::sqrt(variance);
#pragma unroll 4
    for (Index at = begin; at < end; at += kWarps * n) {
      const T difference = u[at] - mean;
      args.out.as<T>()[at] =
          scale * (grad != nullptr ? grad[at] - grad_mean - difference * slope : difference);
    }
  }
};

template <class T>
void normalisation(const Normalisation& args, Context& context) {
  using Kernel = NormalisationKernel<T>;
  launch(context, Kernel{args}, args.samples * ceil_div(args.points, 32),
         bytes_of<T>(Kernel::kThreads));
}

}  // namespace

FH_ENTRY(Normalisation, normalisation)

}  // namespace fredholm::cuda
