// Spreading to a grid, and interpolating from it. See gridding_args.h.
//
// Vectors run over the rows, so one weight serves a vector of functions. The work goes from line to
// line. All points of one line of cells meet the same lines of nodes, which stay in L1 meanwhile.
#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/gridding_args.h"

namespace fredholm::FH_ISA {
namespace {

// One vector of rows on one mesh. The points' arrays are sorted by the line of cells.
template <class T>
struct Gridder {
  static constexpr Index L = kLanes<T>;
  static constexpr int W = kTaps<T>;
  using Taps [[gnu::vector_size(W * sizeof(T)), gnu::aligned(sizeof(T))]] = T;

  const Gridding& g;
  Context& context;
  int nodes = g.last().nodes;
  Index line_length = nodes + W;  // with the nodes beyond both ends
  Index lines = g.lines(), cell_lines = g.lines(1);
  // The numbers in a point or a node. With fewer rows than lanes, vectors overlap their neighbours.
  // Very few rows go one by one, with a vector over the taps.
  Index pitch = g.rows <= 3 ? 1 : smaller(g.rows, L);
  int workers =
      count_workers(context, context.threads, g.count * 64 * W * g.rank + 16 * lines * nodes);
  T* weights = context.take<T>(g.count * g.rank * W);
  int* cells = context.take<int>(g.count * g.rank);
  Index* position = context.take<Index>(g.count);  // of each point in that order
  Index* ends = context.take<Index>(cell_lines + 1);
  T* values = context.take<T>(g.count * pitch + L);
  T* grid = context.take<T>(g.interpolate ? lines * line_length * pitch + L : 0);
  PerWorker<T> buffers{context, g.interpolate ? 0 : static_cast<int>(smaller(workers, lines)),
                       2 * line_length * L};
  Index mesh = 0, row = 0, rows = 0;

  static Taps& taps_at(T* first) { return *reinterpret_cast<Taps*>(first); }
  [[nodiscard]] Index start(Index line) const { return line == 0 ? 0 : ends[line - 1]; }
  [[nodiscard]] double place(Index point, int axis) const {
    return g.places.as<double>()[(mesh * g.count + point) * g.rank + axis];
  }
  [[nodiscard]] T* grid_line(Index line) const {
    return g.grid.as<T>() + ((mesh * g.rows + row) * lines + line) * nodes;
  }

  // Workers take runs in turn, since points may crowd into a few lines.
  template <class Body>
  void for_lines(Index count, const Body& body) const {
    const int team = static_cast<int>(smaller(workers, count));
    const Index run = larger(1, count / (8 * Index{team}));
    parallel_for(context, team, team, [&](int worker, Index, Index) {
      for (Index first = worker * run; first < count; first += team * run) {
        for (Index line = first; line < smaller(count, first + run); ++line) {
          if (line % 64 == 0 && context.interrupted()) return;
          body(worker, line);
        }
      }
    });
  }

  void sort() const {
    std::fill_n(ends, cell_lines + 1, 0);
    for (Index point = 0; point < g.count; ++point) {
      Index line = 0;
      for (int a = 0; a + 1 < g.rank; ++a)
        line = line * (g.axes[a].nodes + 1) + g.axes[a].cell(place(point, a));
      ++ends[(position[point] = line) + 1];
    }
    for (Index line = 0; line < cell_lines; ++line) ends[line + 1] += ends[line];
    for (Index point = 0; point < g.count; ++point) position[point] = ends[position[point]]++;
  }

  void weigh() const {
    constexpr Index kAtOnce = 4;  // whose chains of products overlap
    T* window = g.window.as<T>();
    parallel_for(context, workers, ceil_div(g.count, kAtOnce), [&](int, Index begin, Index end) {
      for (Index first = begin * kAtOnce; first < end * kAtOnce; first += kAtOnce) {
        for (int a = 0; a < g.rank; ++a) {
          T x[kAtOnce];
          Index at[kAtOnce];
          Taps sums[kAtOnce] = {};
          FH_UNROLL
          for (Index i = 0; i < kAtOnce; ++i) {
            const Index point = smaller(first + i, g.count - 1);
            at[i] = position[point] * g.rank + a;
            cells[at[i]] = g.axes[a].cell(place(point, a));
            x[i] = static_cast<T>(2 * (place(point, a) - cells[at[i]]) - 1);
          }
          for (Index k = 0; k < g.terms; ++k) {
            FH_UNROLL
            for (Index i = 0; i < kAtOnce; ++i) sums[i] = sums[i] * x[i] + taps_at(window + k * W);
          }
          FH_UNROLL
          for (Index i = 0; i < kAtOnce; ++i) taps_at(weights + at[i] * W) = sums[i];
        }
      }
    });
  }

  void move_one_row() const {
    T* given = g.values.as<T>() + (mesh * g.rows + row) * g.count;
    parallel_for(context, workers, g.count, [&](int, Index begin, Index end) {
      for (Index i = begin; i < end; ++i)
        g.interpolate ? given[i] = values[position[i]] : values[position[i]] = given[i];
    });
  }

  void move_values() const {
    if (pitch == 1) return move_one_row();
    parallel_for(context, workers, ceil_div(g.count, L), [&](int, Index begin, Index end) {
      T square[L * L];
      for (Index first = begin * L; first < smaller(end * L, g.count); first += L) {
        const Index count = smaller(L, g.count - first);
        T* given = g.values.as<T>() + (mesh * g.rows + row) * g.count + first;
        if (!g.interpolate) transpose(square, L, given, g.count, rows, count, kPadded);
        for (Index i = 0; i < count; ++i) {
          if (first + i + L < g.count) prefetch(values + position[first + i + L] * pitch);
          T* own = values + position[first + i] * pitch;
          g.interpolate ? store(square + i * L, load(own))
                        : store(own, load(square + i * L), pitch);
        }
        if (g.interpolate) transpose(given, g.count, square, L, count, rows, kUnpadded);
      }
    });
  }

  template <int kRank, bool kOneRow>
  __attribute__((noinline)) void add_points(T* line, Crossing crossing, Index begin,
                                            Index end) const {
    T* own = weights + begin * kRank * W;
    const T* value = values + begin * pitch;
    const int* cell = cells + begin * kRank + kRank - 1;
    const Index step = pitch;
    for (Index left = end - begin; left > 0;
         --left, own += kRank * W, value += step, cell += kRank) {
      T leading = static_cast<T>(crossing.sign);
      for (int a = 0; a + 1 < kRank; ++a) leading *= own[a * W + crossing.taps[a]];
      if constexpr (kOneRow) {
        taps_at(line + *cell) += leading * *value * taps_at(own + (kRank - 1) * W);
        continue;
      }
      const Vec<T> scaled = leading * load(value);
      T* to = line + *cell * L;
      FH_UNROLL
      for (int k = 0; k < W; ++k)
        store(to + k * L, load(to + k * L) + own[(kRank - 1) * W + k] * scaled);
    }
  }

  template <int kRank>
  void spread_line(T* total, Index line) const {
    // Sums move on after so many points, so that a dense cluster loses no digits.
    const Index longest = larger(2048, line_length);
    const Index step = pitch == 1 ? 1 : L, length = round_up(line_length * step, L);
    T* recent = total + length;
    Index added = 0;
    const auto move_on = [&] {
      for (Index i = 0; i < length; i += L) {
        store(total + i, load(total + i) + load(recent + i));
        store(recent + i, Vec<T>{});
      }
      added = 0;
    };
    clear(total, 2 * length);
    g.for_sources<W>(line, [&](const Crossing& crossing) {
      const Index end = start(crossing.line + 1);
      for (Index p = start(crossing.line); p < end;) {
        const Index next = smaller(end, p + longest - added);
        pitch == 1 ? add_points<kRank, true>(recent, crossing, p, next)
                   : add_points<kRank, false>(recent, crossing, p, next);
        added += next - p;
        p = next;
        if (added == longest) move_on();
      }
    });
    move_on();
    T* first = total + W / 2 * step;
    for (int k = 0; k < W; ++k) {
      const int beyond = k < W / 2 ? -1 - k : nodes + k - W / 2;
      const auto [node, sign] = g.last().inside(beyond);
      for (Index r = 0; r < step; ++r)
        first[node * step + r] += static_cast<T>(sign) * first[beyond * step + r];
    }
    if (pitch == 1) {
      std::memcpy(grid_line(line), first, nodes * sizeof(T));
    } else {
      transpose(grid_line(line), lines * nodes, first, L, nodes, rows, kUnpadded);
    }
  }

  void take_line(Index line) const {
    T* first = grid + (line * line_length + W / 2) * pitch;
    if (pitch == 1) {
      std::memcpy(first, grid_line(line), nodes * sizeof(T));
    } else {
      transpose(first, pitch, grid_line(line), lines * nodes, rows, nodes, pitch == L);
    }
    for (int k = 0; k < W; ++k) {
      const int beyond = k < W / 2 ? -1 - k : nodes + k - W / 2;
      const auto [node, sign] = g.last().inside(beyond);
      store(first + beyond * pitch, static_cast<T>(sign) * load(first + node * pitch, pitch),
            pitch);
    }
  }

  // Up to kRun points, which all lie in one line of cells.
  static constexpr Index kRun = 64;
  template <int kRank>
  void interpolate_run(Index begin, Index end) const {
    Vec<T> sums[kRun];
    const Index step = pitch, count = end - begin;
    for (Index i = 0; i < count; ++i) sums[i] = Vec<T>{};
    g.for_targets<W>(cells + begin * kRank, [&](const Crossing& crossing) FH_LAMBDA {
      const T* line = grid + crossing.line * line_length * step;
      const T* own = weights + begin * kRank * W;
      for (Index i = 0; i < count; ++i, own += kRank * W) {
        const T* from = line + cells[(begin + i + 1) * kRank - 1] * step;
        T leading = static_cast<T>(crossing.sign);
        for (int a = 0; a + 1 < kRank; ++a) leading *= own[a * W + crossing.taps[a]];
        Vec<T> parts[2] = {};
        FH_UNROLL
        for (int k = 0; k < W; ++k)
          parts[k % 2] += own[(kRank - 1) * W + k] * load(from + k * step);
        sums[i] += leading * (parts[0] + parts[1]);
      }
    });
    for (Index i = 0; i < count; ++i) store(values + (begin + i) * step, sums[i], step);
  }

  template <int kRank>
  void interpolate_run_of_one(Index begin, Index end) const {
    T sums[kRun][W];
    const Index count = end - begin;
    std::memset(sums, 0, count * sizeof sums[0]);
    g.for_targets<W>(cells + begin * kRank, [&](const Crossing& crossing) FH_LAMBDA {
      T* line = grid + crossing.line * line_length;
      const T* own = weights + begin * kRank * W;
      for (Index i = 0; i < count; ++i, own += kRank * W) {
        T* from = line + cells[(begin + i + 1) * kRank - 1];
        T leading = static_cast<T>(crossing.sign);
        for (int a = 0; a + 1 < kRank; ++a) leading *= own[a * W + crossing.taps[a]];
        taps_at(sums[i]) += leading * taps_at(from);
      }
    });
    for (Index i = 0; i < count; ++i) {
      const T* last = weights + ((begin + i + 1) * kRank - 1) * W;
      Vec<T> total{};
      for (int k = 0; k < W; k += L) total += load(sums[i] + k, W - k) * load(last + k, W - k);
      values[begin + i] = sum_lanes<T>(total);
    }
  }

  template <int kRank>
  void run_rows() const {
    if (!g.interpolate) {
      move_values();
      return for_lines(lines,
                       [&](int worker, Index line) { spread_line<kRank>(buffers[worker], line); });
    }
    for_lines(lines, [&](int, Index line) { take_line(line); });
    for_lines(cell_lines, [&](int, Index line) {
      for (Index p = start(line), end = start(line + 1); p < end; p += kRun) {
        const Index next = smaller(end, p + kRun);
        pitch == 1 ? interpolate_run_of_one<kRank>(p, next) : interpolate_run<kRank>(p, next);
      }
    });
    move_values();
  }

  void run() {
    clear(values + g.count * pitch, L);
    if (g.interpolate) clear(grid + lines * line_length * pitch, L);
    for (mesh = 0; mesh < g.meshes; ++mesh) {
      sort();
      weigh();
      for (row = 0; row < g.rows && !context.interrupted(); row += pitch) {
        rows = smaller(pitch, g.rows - row);
        switch (g.rank) {
            // clang-format off
          case 1: run_rows<1>(); break;
          case 2: run_rows<2>(); break;
          case 3: run_rows<3>(); break;
          default: run_rows<kMaxAxes>();
            // clang-format on
        }
      }
    }
  }
};

template <class T>
void gridding(const Gridding& g, Context& context) {
  Gridder<T> gridder{g, context};
  if (context.ready()) gridder.run();
}

}  // namespace

FH_ENTRY(Gridding, gridding)

}  // namespace fredholm::FH_ISA
