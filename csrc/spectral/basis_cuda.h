// A product basis on one tile of scattered points, 32 functions at a time.
//
// Each axis's functions are evaluated once per tile into a cache in shared memory, so that a
// product costs about one multiplication. An axis with more functions than the cache has room for
// is evaluated where it is needed instead. Two threads share each point.
#pragma once

#include "cuda/math.h"
#include "spectral/families.h"

namespace fredholm::cuda {

// The Legendre recurrence from degree k to the next. It runs in double, since in float it would
// lose a digit or two near the ends of the interval.
struct LegendreStep {
  double forward, backward, norm;
};

// Tabulates the steps of one axis per block, which spares every point their divisions.
struct LegendreSteps {
  static constexpr int kThreads = 64;
  static constexpr int kResident = 1;

  Scattered s;
  LegendreStep* steps[kMaxAxes];

  FH_DEVICE void operator()(Index axis) const {
    if (steps[axis] == nullptr) return;
    const LegendreRecurrence<double> rule{s.orders[axis]};
    for (int k = rule.order + thread_index(); k < s.modes[axis]; k += kThreads) {
      steps[axis][k] = {rule.forward(k), rule.backward(k), rule.norm(k)};
    }
  }
};

template <class T>
struct Basis {
  static constexpr int kShare = kHeight * kWidth<T> / kTileThreads<T>;  // functions per thread

  Scattered s;
  LegendreStep* steps[kMaxAxes] = {};
  Index functions;
  int cached[kMaxAxes] = {};  // each axis's first row in the cache, or -1
  int cache_rows = 0;

  // The cache may take `room` numbers. The last axis changes fastest, so it has the first claim.
  Basis(const Scattered& args, int room, Context& context) : s(args), functions(args.functions()) {
    for (int a = s.rank - 1; a >= 0; --a) {
      const bool fits = s.rank > 1 && cache_rows + s.modes[a] <= room / kPitch<T>;
      cached[a] = fits ? cache_rows : -1;
      if (fits) cache_rows += s.modes[a];
      if (s.families[a] == Family::kLegendre) steps[a] = context.take<LegendreStep>(s.modes[a]);
    }
  }

  // Fills the workspace. It comes before any kernel that uses the basis.
  void prepare(const Context& context) const {
    if (!steps[0] && !steps[1] && !steps[2] && !steps[3]) return;
    launch(context, LegendreSteps{s, {steps[0], steps[1], steps[2], steps[3]}}, s.rank, 0);
  }

  [[nodiscard]] int cache_size() const { return cache_rows * kPitch<T>; }

  // This thread's point among the `count` from `first` on, or null.
  [[nodiscard]] FH_DEVICE const T* point(Index mesh, Index first, int count) const {
    const int column = thread_index() % kWidth<T>;
    return column < count ? s.points.as<T>() + (mesh * s.count + first + column) * s.rank : nullptr;
  }

  FH_DEVICE void evaluate_legendre(T* out, int axis, T x, int first, int count) const {
    const LegendreRecurrence<double> rule{s.orders[axis]};
    const double t = 2 * static_cast<double>(x) - 1;
    double previous = 0;
    double current = rule.first();
#pragma unroll 1
    for (int k = 0; k < first + count; ++k) {
      T value = 0;
      if (k >= rule.order) {
        const LegendreStep step = steps[axis][k];
        const double next = step.forward * t * current - step.backward * previous;
        value = static_cast<T>(step.norm * current);
        previous = current;
        current = next;
      }
      if (k >= first) out[(k - first) * kPitch<T>] = value;
    }
  }

  // out[i * kPitch] = function first + i of an axis at x, for i < count.
  FH_DEVICE void evaluate(T* out, int axis, T x, int first, int count) const {
    if (s.families[axis] == Family::kLegendre) return evaluate_legendre(out, axis, x, first, count);
#pragma unroll 1
    for (int k = first; k < first + count; ++k, out += kPitch<T>) {
      if (s.families[axis] == Family::kWavelet) {
        *out = wavelet_value<T>(s.wavelets[axis], k, s.orders[axis], x);
      } else {
        const Wave<T> wave(s.families[axis], k, s.orders[axis]);
        *out = wave.amplitude * cosine_wave(wave.half_cycles, x, wave.quarter_turns);
      }
    }
  }

  FH_DEVICE void fill_cache(T* cache, const T* x) const {
    cache += thread_index() % kWidth<T>;
#pragma unroll 1
    for (int a = 0; x != nullptr && a < s.rank; ++a) {
      if (cached[a] < 0) continue;
      const int half = (s.modes[a] + 1) / 2;
      const int first = thread_index() / kWidth<T> * half;
      evaluate(cache + (cached[a] + first) * kPitch<T>, a, x[a], first,
               min(half, s.modes[a] - first));
    }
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
      const T* values = out;
      // The leading axes from last to first, and then the last axis.
#pragma unroll 1
      for (int turn = last - 1; turn >= -1; --turn) {
        const int a = turn < 0 ? last : turn;
        const int digit =
            turn < 0 ? k : static_cast<int>(a == 0 ? rest : pop_digit(rest, s.modes[a]));
        values = cached[a] < 0 ? out : cache + (cached[a] + digit) * kPitch<T>;
        if (cached[a] < 0) evaluate(out, a, x[a], digit, turn < 0 ? run : 1);
        if (turn >= 0) leading *= *values;
      }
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
