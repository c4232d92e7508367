// out[i, k] = weights[k] sum_j factors[i, j] term(x[i, k], y[j, k]): blending, and the gradients of
// distances.
//
// A warp owns 1 kB of one row. Its lanes read 32 factors, and it visits those that are not 0, so
// the cost follows their number. A block's warps take the same places of eight rows, so that with
// many factors they find y in L1. No sum is shared, and none needs atomics.
#include "cuda/reduce.h"
#include "partition/line_cuda.h"

namespace fredholm::cuda {
namespace {

template <class T, Norm kNorm>
struct GatherKernel {
  static constexpr int kThreads = 256;
  static constexpr int kResident = 2;
  static constexpr int kRows = kThreads / 32;
  static constexpr int kEach = 32 / sizeof(T);  // places per lane
  using F = Formulas<Math<T>>;

  Gather args;

  FH_DEVICE void operator()(Index block) const {
    const Index i = pop_digit(block, ceil_div(args.rows, kRows)) * kRows + thread_index() / 32;
    if (i >= args.rows) return;
    const int lane = thread_index() % 32;
    const Index k = block * 32 * kEach + lane;
    const int places = clip(ceil_div(args.length - k, 32), kEach);
    const auto p = static_cast<T>(args.p);
    T x[kEach] = {};
    T recent[kEach] = {};
    T total[kEach] = {};
    FH_UNROLL
    for (int c = 0; c < kEach; ++c) {
      if (kNorm != Norm::kNone && c < places) x[c] = args.x_row<T>(i)[k + 32 * c];
    }
    for (Index first = 0; first < args.count; first += 32) {
      typename F::Pair pair{};
      if (first + lane < args.count) pair = F::pair_at(args, kNorm, i, first + lane);
      for_lanes(pair.factor != 0, [&](int other) {
        const T factor = __shfl_sync(0xffffffffU, pair.factor, other);
        T scale = 0;
        if constexpr (kNorm >= Norm::kEuclidean)
          scale = __shfl_sync(0xffffffffU, pair.scale, other);
        const T* row = args.y_row<T>(i, first + other);
        T y[kEach];
        FH_UNROLL
        for (int c = 0; c < kEach; ++c) y[c] = c < places ? __ldg(row + k + 32 * c) : T(0);
        FH_UNROLL
        for (int c = 0; c < kEach; ++c) {
          recent[c] = F::template add_term<kNorm>(recent[c], x[c], y[c], factor, scale, p).x;
        }
      });
      if ((first + 32) % kLongestSum != 0) continue;
      FH_UNROLL
      for (int c = 0; c < kEach; ++c) {
        total[c] += recent[c];
        recent[c] = 0;
      }
    }
    FH_UNROLL
    for (int c = 0; c < kEach; ++c) {
      if (c >= places) break;
      const T weight = args.weights ? args.weights.as<T>()[k + 32 * c] : T(1);
      args.out.as<T>()[i * args.length + k + 32 * c] = weight * (total[c] + recent[c]);
    }
  }
};

template <class T>
void gather(const Gather& args, Context& context) {
  with_term(args, [&](auto code) {
    using Kernel = GatherKernel<T, static_cast<Norm>(decltype(code)::value)>;
    const Index spans = ceil_div(args.length, 32 * Kernel::kEach);
    launch(context, Kernel{args}, ceil_div(args.rows, Kernel::kRows) * spans, 0);
  });
}

}  // namespace

FH_ENTRY(Gather, gather)

}  // namespace fredholm::cuda
