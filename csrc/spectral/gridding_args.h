// Spreading values from scattered points to a grid, and the transpose, which interpolates.
#pragma once

#include <cmath>

#include "spectral/args.h"

namespace fredholm {

// The nodes on each axis that one point reaches, which is enough for the rounding of T.
template <class T>
constexpr int kTaps = 2 * sizeof(T);

// How an axis continues beyond its ends. In the order of Ends in ops/spectral/gridding.py.
enum class Ends : std::uint8_t { kPeriodic, kEven, kOdd };

// A node with the sign that it gets on the way past an end.
struct SignedNode {
  int node, sign;
};

// A point at the place t lies in the cell c = floor(t), from 0 to `nodes`. Its tap a falls on the
// node c - taps / 2 + a, with the weight window[:, a] as a polynomial in 2 (t - c) - 1.
struct GridAxis {
  int nodes = 0;  // at least the taps
  Ends ends = Ends::kPeriodic;

  [[nodiscard]] FH_INLINE int cell(double place) const {  // NaN must not become an index
    return place > 0 ? (place < nodes ? static_cast<int>(place) : nodes) : 0;
  }

  // The node of the grid for one that may lie beyond it.
  [[nodiscard]] FH_INLINE SignedNode inside(int node) const {
    if (node >= 0 && node < nodes) return {node, 1};
    if (ends == Ends::kPeriodic) return {node < 0 ? node + nodes : node - nodes, 1};
    return {node < 0 ? -1 - node : 2 * nodes - 1 - node, ends == Ends::kOdd ? -1 : 1};
  }

  // A node near an end also stands for one beyond the grid.
  [[nodiscard]] FH_INLINE int images(int node, int taps) const {
    return node < taps / 2 || node >= nodes - taps / 2 ? 2 : 1;
  }
  [[nodiscard]] FH_INLINE SignedNode image(int node, int which) const {
    const bool is_low = 2 * node < nodes;
    if (which == 0) return {node, 1};
    if (ends == Ends::kPeriodic) return {is_low ? node + nodes : node - nodes, 1};
    return {is_low ? -1 - node : 2 * nodes - 1 - node, ends == Ends::kOdd ? -1 : 1};
  }
};

// A line is all nodes, or all cells, that differ on the last axis alone. These are the taps on the
// other axes that join a line of cells to a line of nodes.
struct Crossing {
  Index line = 0;
  int taps[kMaxAxes - 1] = {};
  int sign = 1;  // 0 if there is no such line
};

// grid[b, r, i] = sum_p values[b, r, p] window(i - places[b, p]), or with `interpolate` the
// transpose.
//
// Each result is gathered by one thread in a fixed order, so no two threads ever add to one number.
struct Gridding {
  Array values;  // (meshes, rows, count)
  Array grid;    // (meshes, rows, *nodes)
  Array places;  // (meshes, count, rank) doubles
  Array order;   // int64, on a card: the meshes × count points, sorted by their mesh and cell
  Array starts;  // likewise: where each mesh's lines of cells start in that order, and the end
  Array window;  // (terms, taps), the highest power first
  Index meshes = 0;
  Index rows = 0;
  Index count = 0;
  int terms = 0;
  bool interpolate = false;
  int rank = 0;
  GridAxis axes[kMaxAxes];

  [[nodiscard]] FH_INLINE const GridAxis& last() const { return axes[rank - 1]; }
  [[nodiscard]] FH_INLINE Index lines(int extra = 0) const {
    Index product = 1;
    for (int a = 0; a + 1 < rank; ++a) product *= axes[a].nodes + extra;
    return product;
  }

  // Calls body(crossing) for each line of cells that reaches this line of nodes.
  template <int kWidth, class Body>
  FH_INLINE void for_sources(Index line, const Body& body) const {
    int nodes[kMaxAxes - 1] = {}, choices[kMaxAxes - 1] = {}, total = 1;
    FH_UNROLL
    for (int a = kMaxAxes - 2; a >= 0; --a) {
      if (a + 1 >= rank) continue;
      nodes[a] = static_cast<int>(line % axes[a].nodes);
      line /= axes[a].nodes;
      choices[a] = axes[a].images(nodes[a], kWidth) * kWidth;
      total *= choices[a];
    }
    FH_ROLLED
    for (int choice = 0; choice < total; ++choice) {
      Crossing crossing;
      unsigned rest = choice;
      FH_UNROLL
      for (int a = 0; a < kMaxAxes - 1; ++a) {
        if (a + 1 >= rank) continue;
        const int own = static_cast<int>(rest & (choices[a] - 1));  // a power of two
        rest = choices[a] == kWidth ? rest / kWidth : rest / (2 * kWidth);
        const SignedNode image = axes[a].image(nodes[a], own / kWidth);
        const int cell = image.node + kWidth / 2 - own % kWidth;
        crossing.taps[a] = own % kWidth;
        crossing.line = crossing.line * (axes[a].nodes + 1) + cell;
        crossing.sign *= cell >= 0 && cell <= axes[a].nodes ? image.sign : 0;
      }
      if (crossing.sign != 0) body(crossing);
    }
  }

  // Calls body(crossing) for each line of nodes that a point in these cells reaches.
  template <int kWidth, class Body>
  FH_INLINE void for_targets(const int* cells, const Body& body) const {
    int total = 1;
    for (int a = 0; a + 1 < rank; ++a) total *= kWidth;
    FH_ROLLED
    for (int choice = 0; choice < total; ++choice) {
      Crossing crossing;
      unsigned rest = choice;
      FH_UNROLL
      for (int a = 0; a < kMaxAxes - 1; ++a) {
        if (a + 1 >= rank) continue;
        crossing.taps[a] = static_cast<int>(rest % kWidth);
        rest /= kWidth;
        const SignedNode target = axes[a].inside(cells[a] - kWidth / 2 + crossing.taps[a]);
        crossing.line = crossing.line * axes[a].nodes + target.node;
        crossing.sign *= target.sign;
      }
      body(crossing);
    }
  }

  // The product of a point's `weights`, (rank, taps), on all axes but the last.
  template <class T>
  [[nodiscard]] FH_INLINE T leading_weight(const T* weights, const Crossing& crossing) const {
    T product = static_cast<T>(crossing.sign);
    FH_UNROLL
    for (int a = 0; a < kMaxAxes - 1; ++a) {
      if (a + 1 < rank) product *= weights[a * kTaps<T> + crossing.taps[a]];
    }
    return product;
  }
};

// clang-format off
namespace baseline { void run(const Gridding&, Context&); }
namespace avx2 { void run(const Gridding&, Context&); }
namespace avx512 { void run(const Gridding&, Context&); }
namespace cuda { void run(const Gridding&, Context&); }
// clang-format on

}  // namespace fredholm
