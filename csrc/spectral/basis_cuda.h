// A product basis on one tile of scattered points, 32 functions at a time.
//
// Each axis's functions are evaluated once per tile into a cache in shared memory, so that a
// product costs about one multiplication. An axis with more functions than the cache has room for
// is evaluated where it is needed instead. Two threads share each point.
#pragma once

#include "cuda/math.h"
#include "spectral/families.h"

namespace fredholm::cuda {

// out[i * kPitch] = function first + i of an axis at x, for i < count. It is long and has three
// callers, so it stays out of line.
template <class T>
__device__ __attribute__((noinline)) void evaluate_axis(T* out, const Scattered& s, int axis, T x,
                                                        int first, int count) {
  const int order = s.orders[axis];
  if (s.family == Family::kLegendre) {
    // In float the recurrence would lose a digit or two near the ends of the interval.
    const LegendreRecurrence<double> rule{order};
    const double t = 2 * static_cast<double>(x) - 1;
    double previous = 0;
    double current = rule.first();
#pragma unroll 1
    for (int k = 0; k < first + count; ++k) {
      if (k >= first) {
        out[(k - first) * kPitch<T>] = k < order ? T(0) : static_cast<T>(rule.norm(k) * current);
      }
      if (k < order) continue;
      const double next = rule.forward(k) * t * current - rule.backward(k) * previous;
      previous = current;
      current = next;
    }
    return;
  }
#pragma unroll 1
  for (int k = first; k < first + count; ++k, out += kPitch<T>) {
    if (s.family == Family::kWavelet) {
      *out = wavelet_value<T>(s.wavelet, k, order, x);
    } else {
      const Wave<T> wave(s.family, k, order);
      *out = wave.amplitude * cosine_wave(wave.half_cycles, x, wave.quarter_turns);
    }
  }
}

template <class T>
struct Basis {
  static constexpr int kShare = kHeight * kWidth<T> / kTileThreads<T>;  // functions per thread

  Scattered s;
  Index functions;
  int cached[kMaxAxes] = {};  // each axis's first row in the cache, or -1
  int cache_rows = 0;

  // The cache may take `room` numbers. The last axis changes fastest, so it has the first claim.
  Basis(const Scattered& args, int room) : s(args), functions(args.functions()) {
    for (int a = s.rank - 1; a >= 0; --a) {
      const bool fits = s.rank > 1 && cache_rows + s.modes[a] <= room / kPitch<T>;
      cached[a] = fits ? cache_rows : -1;
      if (fits) cache_rows += s.modes[a];
    }
  }

  [[nodiscard]] int cache_size() const { return cache_rows * kPitch<T>; }

  // This thread's point among the `count` from `first` on, or null.
  [[nodiscard]] FH_DEVICE const T* point(Index mesh, Index first, int count) const {
    const int column = thread_index() % kWidth<T>;
    return column < count ? s.points.as<T>() + (mesh * s.count + first + column) * s.rank : nullptr;
  }

  FH_DEVICE void fill_cache(T* cache, const T* x) const {
    cache += thread_index() % kWidth<T>;
#pragma unroll 1
    for (int a = 0; x != nullptr && a < s.rank; ++a) {
      if (cached[a] < 0) continue;
      const int half = (s.modes[a] + 1) / 2;
      const int first = thread_index() / kWidth<T> * half;
      evaluate_axis(cache + (cached[a] + first) * kPitch<T>, s, a, x[a], first,
                    min(half, s.modes[a] - first));
    }
  }

  // Where to find `count` functions of an axis: in the cache, or in `spare` after evaluating them.
  FH_DEVICE const T* factors(const T* cache, T* spare, const T* x, int axis, int first,
                             int count) const {
    if (cached[axis] >= 0) return cache + (cached[axis] + first) * kPitch<T>;
    evaluate_axis(spare, s, axis, x[axis], first, count);
    return spare;
  }

  // Fills a tile with the functions from `first` on, and with zeros past the functions or points.
  FH_DEVICE void fill(T* tile, const T* cache, const T* x, Index first) const {
    const int column = thread_index() % kWidth<T>;
    const int row = thread_index() / kWidth<T> * kShare;
    const int last = s.rank - 1;
    const int count = x == nullptr ? 0 : clip(functions - first - row, kShare);
    T* out = tile + row * kPitch<T> + column;
    cache += column;
    int done = 0;
    // A run of functions differs only on the last axis.
    while (done < count) {
      Index rest = first + row + done;
      const int k = static_cast<int>(pop_digit(rest, s.modes[last]));
      const int run = min(s.modes[last] - k, count - done);
      T leading = 1;
#pragma unroll 1
      for (int a = last - 1; a >= 0; --a) {
        const Index digit = a == 0 ? rest : pop_digit(rest, s.modes[a]);
        leading *= *factors(cache, out, x, a, static_cast<int>(digit), 1);
      }
      const T* values = factors(cache, out, x, last, k, run);
#pragma unroll 4
      for (int i = 0; i < run; ++i) out[i * kPitch<T>] = leading * values[i * kPitch<T>];
      out += run * kPitch<T>;
      done += run;
    }
#pragma unroll 1
    for (; done < kShare; ++done, out += kPitch<T>) *out = 0;
  }
};

}  // namespace fredholm::cuda
