// Normalisation over the channels, or its gradient. See slices_args.h.
//
// A tile is all channels of 512 points, which stays in L2 between the passes. Its rows are long
// enough for the processor to fetch ahead. The variance is that of the differences from the mean.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "partition/slices_args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kPoints = 512;

template <class T>
struct Tile {
  using V = Vec<T>;

  const Normalisation& args;
  Index start, count;

  // Calls body(a vector's place in the arrays, its place in a row, its lanes).
  template <class Body>
  FH_INLINE void for_vectors(const Body& body) const {
    const Index n = args.points;
    const Index whole = count - count % kLanes<T>;
    for (Index row = start, end = start + args.channels * n; row < end; row += n) {
      for (Index j = 0; j < whole; j += kLanes<T>) body(row + j, j, Index{kLanes<T>});
      if (whole < count) body(row + whole, whole, count - whole);
    }
  }

  void run(T* means) const {
    T* scales = means + kPoints;
    T* grad_means = scales + kPoints;
    T* slopes = grad_means + kPoints;
    const T* u = args.u.as<T>();
    const T* grad = args.grad.as<T>();
    T* out = args.out.as<T>();
    const T share = T(1) / static_cast<T>(args.channels);
    const auto add = [](T* to, V term) FH_LAMBDA { store(to, load(to) + term); };
    const auto centred = [=](Index at, Index j, Index lanes)
                             FH_LAMBDA { return load(u + at, lanes) - load(means + j); };

    clear(means, 4 * kPoints);
    for_vectors([=](Index at, Index j, Index lanes)
                    FH_LAMBDA { add(means + j, load(u + at, lanes) * share); });
    for_vectors([=](Index at, Index j, Index lanes) FH_LAMBDA {
      const V difference = centred(at, j, lanes);
      add(scales + j, difference * difference);
      if (grad == nullptr) return;
      add(grad_means + j, load(grad + at, lanes) * share);
      add(slopes + j, load(grad + at, lanes) * difference);
    });
    for (Index j = 0; j < count; j += kLanes<T>) {
      const V variance = load(scales + j) * share + static_cast<T>(args.epsilon);
      store(scales + j, T(1) / Math<T>::sqrt(variance));
      store(slopes + j, load(slopes + j) * share / variance);
    }
    for_vectors([=](Index at, Index j, Index lanes) FH_LAMBDA {
      V result = centred(at, j, lanes);
      if (grad != nullptr)
        result = load(grad + at, lanes) - load(grad_means + j) - result * load(slopes + j);
      store(out + at, result * load(scales + j), lanes);
    });
  }
};

template <class T>
void normalisation(const Normalisation& args, Context& context) {
  const Index per_sample = ceil_div(args.points, kPoints);
  const Index tiles = args.samples * per_sample;
  const int workers = count_workers(context, tiles, 8 * args.samples * args.channels * args.points);
  const PerWorker<T> memory(context, workers, 4 * kPoints);
  if (!context.ready()) return;
  parallel_for(context, workers, tiles, [&](int worker, Index begin, Index end) {
    for (Index tile = begin; tile < end; ++tile) {
      const Index first = tile % per_sample * kPoints;
      const Index start = tile / per_sample * args.channels * args.points + first;
      Tile<T>{args, start, smaller(kPoints, args.points - first)}.run(memory[worker]);
    }
  });
}

}  // namespace

FH_ENTRY(Normalisation, normalisation)

}  // namespace fredholm::FH_ISA
