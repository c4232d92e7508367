// Two passes over weighted terms that plain torch would store: see `Lengths` and `Farthest`.
#include <cmath>

#include "cpu/parallel.h"
#include "partition/args.h"

namespace fredholm::FH_ISA {
namespace {

// In double precision, no square of a float overflows or vanishes, and no long sum drifts.
template <class T>
double squares(const T* x, const T* weights, Index count) {
  constexpr Index kSums = 16;
  double sums[kSums] = {}, total = 0;
  Index j = 0;
  for (; j + kSums <= count; j += kSums) {
#pragma omp simd
    for (Index l = 0; l < kSums; ++l) {
      const double own = x[j + l];
      sums[l] += own * own * weights[j + l];
    }
  }
  for (; j < count; ++j) total += static_cast<double>(x[j]) * x[j] * weights[j];
  for (const double sum : sums) total += sum;
  return total;
}

// Each lane sums only a few terms in T.
template <bool kAbsolute, class T>
double weighted(const T* x, const T* weights, Index count) {
  constexpr Index kVectors = 4, kRun = 16 * kVectors * kLanes<T>;
  double total = 0;
  for (Index first = 0; first < count; first += kRun) {
    Vec<T> sums[kVectors] = {};
    for (Index j = first; j < smaller(count, first + kRun); j += kVectors * kLanes<T>) {
      FH_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        const Index at = smaller(count, j + v * kLanes<T>);
        const Vec<T> own = load(x + at, count - at);
        sums[v] += (kAbsolute ? (own < 0 ? -own : own) : own) * load(weights + at, count - at);
      }
    }
    total += sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

template <class T>
void lengths(const Lengths& a, Context& context) {
  constexpr Index kPiece = 1 << 13;
  const Index pieces = ceil_div(a.points, kPiece), each = a.rows * pieces;
  auto* sums = context.take<double>(a.batch * each);
  if (!context.ready()) return;
  const auto sum = a.power == 2   ? squares<T>
                   : a.power == 1 ? weighted<true, T>
                                  : weighted<false, T>;
  const int workers = count_workers(context, a.batch * each, a.batch * a.rows * a.points);
  parallel_for(context, workers, a.batch * each, [&](int, Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index first = task % pieces * kPiece, mesh = task / each * a.meshes / a.batch;
      sums[task] =
          sum(a.x.as<T>() + task / pieces * a.points + first,
              a.weights.as<T>() + mesh * a.points + first, smaller(kPiece, a.points - first));
    }
  });
  for (Index sample = 0; sample < a.batch; ++sample) {
    double total = 0;
    for (Index k = 0; k < each; ++k) total += sums[sample * each + k];
    a.out.as<T>()[sample] = static_cast<T>(a.power == 2 ? std::sqrt(total) : total);
  }
}

// Lowers the squares of some samples to those from the centre, and gives the largest.
template <class T>
T lowered(const Farthest& a, T* nearest, Index centre, Index begin, Index end) {
  const T *x = a.x.as<T>(), *weights = a.weights.as<T>();
  Vec<T> largest{};
  for (Index j = begin; j < end; j += kLanes<T>) {
    Vec<T> square{};
    for (Index k = 0; k < a.length; ++k) {
      const Vec<T> gap = load(x + k * a.count + j, end - j) - x[k * a.count + centre];
      square += weights[k] * gap * gap;
    }
    const Vec<T> old = load(nearest + j, end - j), own = square < old ? square : old;
    store(nearest + j, own, end - j);
    largest = own > largest ? own : largest;
  }
  return largest_lane<T>(largest);
}

template <class T>
void farthest(const Farthest& a, Context& context) {
  constexpr Index kPiece = 1024;
  const Index pieces = ceil_div(a.count, kPiece);
  T *nearest = context.take<T>(a.count), *peaks = context.take<T>(pieces);
  if (!context.ready()) return;
  for (Index j = 0; j < a.count; ++j) nearest[j] = static_cast<T>(INFINITY);
  const int workers = count_workers(context, pieces, 2 * a.count * a.length);
  Index centre = a.start;
  for (Index step = 0; step < a.most && !context.interrupted(); ++step) {
    parallel_for(context, workers, pieces, [&](int, Index begin, Index end) {
      for (Index p = begin; p < end; ++p)
        peaks[p] = lowered(a, nearest, centre, p * kPiece, smaller(a.count, (p + 1) * kPiece));
    });
    Index best = 0;
    for (Index p = 1; p < pieces; ++p) best = peaks[p] > peaks[best] ? p : best;
    const T radius = a.radii.as<T>()[step] = std::sqrt(peaks[best]);
    a.indices.as<Index>()[step] = centre;
    if (radius == 0 || radius < a.enough) return;
    centre = best * kPiece;
    while (centre + 1 < a.count && nearest[centre] != peaks[best]) ++centre;
  }
}

}  // namespace

FH_ENTRY(Lengths, lengths)
FH_ENTRY(Farthest, farthest)

}  // namespace fredholm::FH_ISA
