// Spreading to a grid, and interpolating from it. See gridding_args.h.
//
// A first kernel writes each point's weights in the sorted order, in which neighbouring threads
// meet the same points and nodes. Then a thread takes one node or one point, and a few rows.
#include "cuda/reduce.h"
#include "cuda/tile.h"
#include "spectral/gridding_args.h"

namespace fredholm::cuda {
namespace {

constexpr int kRows = 8;

template <class T>
struct Sorted {
  static constexpr int kThreads = 128;
  static constexpr int kResident = 4;
  static constexpr int W = kTaps<T>;

  Gridding g;
  T* weights;  // (points, rank, taps)
  int* cells;  // (points, rank)
  T* values;   // (groups of rows, points, kRows), only for spreading

  [[nodiscard]] FH_INLINE Index points() const { return g.meshes * g.count; }
  [[nodiscard]] FH_INLINE Index groups() const { return ceil_div(g.rows, kRows); }
  [[nodiscard]] FH_INLINE Index all_nodes() const { return g.lines() * g.last().nodes; }

  // The first row of the point with the place p in the order.
  [[nodiscard]] FH_DEVICE T* given(Index p) const {
    return g.values.as<T>() + g.order.as<Index>()[p] + p / g.count * (g.rows - 1) * g.count;
  }
};

template <class T>
struct Weigh : Sorted<T> {
  FH_DEVICE void operator()(Index block) const {
    constexpr int W = Sorted<T>::W;
    const auto& [g, weights, cells, values] = *this;
    const Index p = block * Sorted<T>::kThreads + thread_index();
    if (p >= this->points()) return;
#pragma unroll 1
    for (int a = 0; a < g.rank; ++a) {
      const double place =
          g.places.template as<double>()[g.order.template as<Index>()[p] * g.rank + a];
      const int cell = cells[p * g.rank + a] = g.axes[a].cell(place);
      const T x = static_cast<T>(2 * (place - cell) - 1);
      T sums[W] = {};
#pragma unroll 1
      for (int term = 0; term < g.terms; ++term) {
        FH_UNROLL
        for (int k = 0; k < W; ++k) sums[k] = sums[k] * x + g.window.template as<T>()[term * W + k];
      }
      FH_UNROLL
      for (int k = 0; k < W; ++k) weights[(p * g.rank + a) * W + k] = sums[k];
    }
    if (g.interpolate) return;
    const T* from = this->given(p);
#pragma unroll 4
    for (Index r = 0; r < this->groups() * kRows; ++r)
      values[(r / kRows * this->points() + p) * kRows + r % kRows] =
          r < g.rows ? from[r * g.count] : T(0);
  }
};

template <class T>
struct Spread : Sorted<T> {
  // The first point from `begin` to `end` whose last cell is at least `cell`.
  [[nodiscard]] FH_DEVICE Index first_from(int cell, Index begin, Index end) const {
    while (begin < end) {
      const Index middle = (begin + end) / 2;
      const bool is_before = this->cells[(middle + 1) * this->g.rank - 1] < cell;
      begin = is_before ? middle + 1 : begin;
      end = is_before ? end : middle;
    }
    return begin;
  }

  FH_DEVICE void operator()(Index block) const {
    constexpr int W = Sorted<T>::W;
    const Gridding& g = this->g;
    Index rest = block * Sorted<T>::kThreads + thread_index();
    const int node = static_cast<int>(pop_digit(rest, g.last().nodes));
    const Index line = pop_digit(rest, g.lines());
    const Index group = pop_digit(rest, this->groups()), mesh = rest;
    if (mesh >= g.meshes) return;
    const Index* starts = g.starts.as<Index>() + mesh * g.lines(1);
    const T* values = this->values + group * this->points() * kRows;
    T recent[kRows] = {}, totals[kRows] = {};
    int added = 0;
    g.for_sources<W>(line, [&](const Crossing& crossing) {
      const Index end = starts[crossing.line + 1];
#pragma unroll 1
      for (int which = 0; which < g.last().images(node, W); ++which) {
        const SignedNode image = g.last().image(node, which);
#pragma unroll 1
        for (Index p = first_from(image.node + 1 - W / 2, starts[crossing.line], end); p < end;
             ++p) {
          const int tap = image.node + W / 2 - this->cells[(p + 1) * g.rank - 1];
          if (tap < 0) break;
          const T* own = this->weights + p * g.rank * W;
          const T weight = g.leading_weight(own, crossing) * own[(g.rank - 1) * W + tap] *
                           static_cast<T>(image.sign);
          const bool moves_on = ++added % kLongestSum == 0;
          FH_UNROLL
          for (int r = 0; r < kRows; ++r) {
            recent[r] += weight * values[p * kRows + r];
            totals[r] += moves_on ? recent[r] : T(0);
            recent[r] = moves_on ? T(0) : recent[r];
          }
        }
      }
    });
    T* out = g.grid.as<T>() + (mesh * g.rows + group * kRows) * this->all_nodes() +
             line * g.last().nodes + node;
    FH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (group * kRows + r < g.rows) out[r * this->all_nodes()] = totals[r] + recent[r];
    }
  }
};

template <class T>
struct Interpolate : Sorted<T> {
  FH_DEVICE void operator()(Index block) const {
    constexpr int W = Sorted<T>::W;
    const Gridding& g = this->g;
    Index group = block * Sorted<T>::kThreads + thread_index();
    const Index p = pop_digit(group, this->points()), stride = this->all_nodes();
    const int rows = clip(g.rows - group * kRows, kRows);
    if (rows == 0) return;
    const T* grid = g.grid.as<T>() + (p / g.count * g.rows + group * kRows) * stride;
    const T* own = this->weights + p * g.rank * W;
    const int* cells = this->cells + p * g.rank;
    T totals[kRows] = {};
    g.for_targets<W>(cells, [&](const Crossing& crossing) {
      T sums[kRows] = {};
#pragma unroll 2
      for (int k = 0; k < W; ++k) {
        const SignedNode at = g.last().inside(cells[g.rank - 1] - W / 2 + k);
        const T weight = own[(g.rank - 1) * W + k] * static_cast<T>(at.sign);
        const T* from = grid + crossing.line * g.last().nodes + at.node;
        FH_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] += r < rows ? weight * from[r * stride] : T(0);
      }
      const T leading = g.leading_weight(own, crossing);
      FH_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r] += leading * sums[r];
    });
    T* out = this->given(p) + group * kRows * g.count;
    FH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) out[r * g.count] = totals[r];
    }
  }
};

template <class T>
void gridding(const Gridding& g, Context& context) {
  const Index points = g.meshes * g.count;
  const Sorted<T> sorted{g, context.take<T>(points * g.rank * kTaps<T>),
                         context.take<int>(points * g.rank),
                         context.take<T>(g.interpolate ? 0 : points * round_up(g.rows, kRows))};
  if (!context.ready()) return;
  const auto blocks = [](Index threads) { return ceil_div(threads, Sorted<T>::kThreads); };
  launch(context, Weigh<T>{sorted}, blocks(points), 0);
  if (g.interpolate) {
    launch(context, Interpolate<T>{sorted}, blocks(points * sorted.groups()), 0);
  } else {
    launch(context, Spread<T>{sorted}, blocks(g.meshes * sorted.groups() * sorted.all_nodes()), 0);
  }
}

}  // namespace

FH_ENTRY(Gridding, gridding)

}  // namespace fredholm::cuda
