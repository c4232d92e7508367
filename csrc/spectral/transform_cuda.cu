// The separable transform: out[k1, .., kd] = sum_j table1[k1, j1] .. tabled[kd, jd] in[j1, .., jd],
// and its transpose. Each axis is one launch over the lines of lines_cuda.h. Only one launch
// touches the full grid, and its few multiply-adds per number leave it bound by memory.
//
// On a mirrored axis, even functions see only x[j] + x[n-1-j] and odd ones only the difference, so
// both directions work on half of the nodes and take half of the multiplications.
#include "cuda/gemm.h"
#include "cuda/reduce.h"
#include "spectral/args.h"
#include "spectral/lines_cuda.h"

namespace fredholm::cuda {
namespace {

// One axis over all planes.
struct Pass {
  Axis axis;
  Array in;
  Index lines, inner;
  Index half;      // the nodes that stand for all of them
  Index mirrored;  // those of them that have an image other than themselves

  Pass(const Step& step, Index planes, Array from)
      : axis(step.axis),
        in(from),
        lines(planes * step.outer * step.inner),
        inner(step.inner),
        half(axis.mirrored ? (axis.nodes + 1) / 2 : axis.nodes),
        mirrored(axis.nodes - half) {}
};

// The rows of a projection's tiles: the even functions, padded to whole quads, then the odd ones.
FH_INLINE Index first_odd_row(const Axis& axis) { return round_up(axis.even, 4); }
FH_INLINE Index padded_modes(const Axis& axis) {
  return first_odd_row(axis) + axis.modes - axis.even;
}

// A block takes kModes functions on 128 * 32 / kModes lines (half as many in double), 16 folded
// nodes a step. The next step's numbers travel to registers, where they are folded, during the
// product. Long lines, or too few of them to fill the card, are split among blocks.
template <class T, int kModes, class In>
struct Project {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = kIsSm80 && std::is_same_v<In, Narrow> ? 2 : 3;
  static constexpr int kLines = kWidth<T> * kHeight / kModes;
  using Tile = Lines<T, kLines>;
  static constexpr int kLinePitch = Tile::kLinePitch;
  static constexpr int kTablePitch = pitch_for<T>(kStrip);
  static constexpr int kTableSize = kModes * kTablePitch;
  static constexpr int kShared = kModes * kLinePitch + 2 * kTableSize;
  static constexpr int kCopies = kModes * kStrip / kThreads;  // of the table, per thread and step

  Pass pass;
  Index mode_tiles;
  Split split;
  Partials<T> out;

  // The functions in a block's rows: `evens` from row 0 on, and `odds` from `odd_row` on.
  struct Functions {
    Index first_even, first_odd;
    int evens, odd_row, odds;

    FH_DEVICE Functions(const Axis& axis, Index first_row)
        : first_even(first_row),
          first_odd(axis.even + larger(0, first_row - first_odd_row(axis))),
          evens(clip(axis.even - first_row, kModes)),
          odd_row(clip(first_odd_row(axis) - first_row, kModes)),
          odds(clip(axis.modes - first_odd, kModes - odd_row)) {}

    // A row of padding repeats a function. Nothing reads its results.
    [[nodiscard]] FH_DEVICE Index mode(const Axis& axis, int row) const {
      return smaller(axis.modes - 1, row < odd_row ? first_even + row : first_odd + row - odd_row);
    }
  };

  struct Job {
    Functions functions;
    Index part, first_line;
  };

  [[nodiscard]] FH_DEVICE Job locate(Index block) const {
    const Functions functions(pass.axis, pop_digit(block, mode_tiles) * kModes);
    const Index part = pop_digit(block, split.parts);
    return {functions, part, block * kLines};
  }

  // The first of the table's numbers that this thread copies in each step.
  static FH_DEVICE Place table_share() {
    const int first = thread_index() * kCopies;
    return {first / kStrip, first % kStrip};
  }

  [[nodiscard]] FH_DEVICE Patch<T> integrate(const Job& job) const {
    const auto& [functions, part, first_line] = job;
    const Axis& axis = pass.axis;
    const Index node = split.begin(part) * kStrip;
    const int most = static_cast<int>(split.length) * kStrip;
    const int nodes = clip(pass.half - node, most);
    const Lines<T, kLines, In> in(pass.in.as<In>(), first_line, pass.lines, axis.nodes, pass.inner);
    auto front = in.walk(node, nodes);
    auto back = in.walk(axis.nodes - 1 - node, clip(pass.mirrored - node, most), -1);

    T* sums = shared_memory<T>();
    T* differences = sums + kStrip * kLinePitch;
    T* tables = sums + kModes * kLinePitch;
    const Place source = table_share();
    const T* table =
        axis.table.as<T>() + functions.mode(axis, source.row) * axis.pitch + node + source.column;
    const Place own = place<kLines>();
    const auto folded =
        columns_of(own.row < functions.odd_row ? sums : differences, kLinePitch, own.column);
    const bool busy = own.row < functions.odd_row + functions.odds;

    Patch<T> sum{};
    // Each round loads one step and multiplies the one before. The table has two buffers for that.
#pragma unroll 1
    for (int todo = nodes, depth = 0;; todo -= kStrip, table += kStrip) {
      const int buffer = (todo & kStrip) != 0 ? kTableSize : 0;
      T left[Tile::kEach];
      T right[Tile::kEach];
      in.template read<1>(front, left);
      in.template read<-1>(back, right);
      if (todo > 0) {
        const Place share = table_share();
        T* to = tables + buffer + share.row * kTablePitch + share.column;
        FH_UNROLL
        for (int i = 0; i < kCopies; ++i) __pipeline_memcpy_async(to + i, table + i, sizeof(T));
      }
      multiply(sum, rows_of(tables + kTableSize - buffer, kTablePitch, place<kLines>().row), folded,
               depth);
      depth = busy ? kStrip : 0;
      __syncthreads();
      if (todo <= 0) return sum;
      FH_UNROLL
      for (int i = 0; i < Tile::kEach; ++i) {
        sums[in.in_tile(i)] = left[i] + right[i];
        differences[in.in_tile(i)] = left[i] - right[i];
      }
      await_tiles();
    }
  }

  FH_DEVICE void operator()(Index block) const {
    const Patch<T> sum = integrate(locate(block));
    const auto [functions, part, first_line] = locate(anew(block));
    T* tile = shared_memory<T>();
    const Place corner = place<kLines>();
    put_patch(tile + corner.row * kLinePitch + corner.column, kLinePitch, sum);
    __syncthreads();
    const Tile result(out[part], first_line, pass.lines, pass.axis.modes, pass.inner);
    result.write(tile, functions.first_even, functions.evens);
    result.write(tile + functions.odd_row * kLinePitch, functions.first_odd, functions.odds);
  }
};

// A block takes 32 nodes and their images on 128 lines (64 in double), with up to 32 even and 32
// odd functions a step. The results leave through the tiles that the coefficients came in.
template <class T, class Out>
struct Expand {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = sizeof(T) == 4 ? 4 : 3;
  static constexpr int kShared = kCursorSize<T> + 2 * (kTileSize<T> + kSquareSize<T>);
  using Tile = Lines<T, kWidth<T>>;

  Pass pass;
  Out* out;
  Index node_tiles;
  bool adds;

  struct Job {
    Index node, first_line;
    int nodes;
  };

  FH_DEVICE void operator()(Index block) const {
    const Axis& axis = pass.axis;
    auto& [node, first_line, nodes] = *shared_memory<Job>();  // kept out of the registers
    if (thread_index() == 0) {
      node = pop_digit(block, node_tiles) * kHeight;
      first_line = block * kWidth<T>;
      nodes = clip(pass.half - node, kHeight);
    }
    __syncthreads();
    T* tiles = shared_memory<T>() + kCursorSize<T>;
    T* tables = tiles + 2 * kTileSize<T>;

    Patch<T> sums[2] = {};  // over the even functions, and over the odd ones
    const auto count = [&](int odd, int done) {
      return clip((odd == 0 ? axis.even : axis.modes - axis.even) - done, kHeight);
    };
    for (int done = 0; count(0, done) + count(1, done) > 0; done += kHeight) {
      const Tile in(pass.in.as<T>(), first_line, pass.lines, axis.modes, pass.inner);
#pragma unroll 1
      for (int odd = 0; odd < 2; ++odd) {
        const Index mode = odd * axis.even + done;
        in.stage(tiles + odd * kTileSize<T>, mode, count(odd, done));
        stage<kHeight>(tables + odd * kSquareSize<T>, kSquarePitch<T>,
                       Window<T>{axis.table.as<T>() + mode * axis.pitch + node,
                                 axis.pitch,
                                 count(odd, done),
                                 {whole_quads(nodes)}});
      }
      await_tiles();
      const Place corner = place<kWidth<T>>();
      FH_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        multiply(sums[odd], columns_of(tables + odd * kSquareSize<T>, kSquarePitch<T>, corner.row),
                 columns_of(tiles + odd * kTileSize<T>, kPitch<T>, corner.column),
                 corner.row < nodes ? count(odd, done) : 0);
      }
      __syncthreads();
    }

    const Place corner = place<kWidth<T>>();
    FH_UNROLL
    for (int image = 0; image < 2; ++image) {
      Patch<T> values = sums[0];
      add_patch(values, sums[1], T(image == 0 ? 1 : -1));
      put_patch(tiles + image * kTileSize<T> + corner.row * kPitch<T> + corner.column, kPitch<T>,
                values);
    }
    __syncthreads();
    const Lines<T, kWidth<T>, Out> result(out, first_line, pass.lines, axis.nodes, pass.inner);
    result.write(tiles, node, nodes, adds);
    result.template write<-1>(tiles + kTileSize<T>, axis.nodes - 1 - node,
                              clip(pass.mirrored - node, kHeight), adds);
  }
};

template <class Stored, class Kernel>
using For = std::conditional_t<std::is_same_v<Stored, Narrow>, OnTensorCores<Kernel>, Kernel>;

// These take their workspace, and launch only if `go`.
template <class T, int kModes, class In>
void project(const Pass& pass, T* out, Context& context, bool go) {
  using Kernel = Project<T, kModes, In>;
  const int shared_bytes = bytes_of<T>(Kernel::kShared);
  const Index mode_tiles = ceil_div(padded_modes(pass.axis), kModes);
  const Index tiles = mode_tiles * ceil_div(pass.lines, Kernel::kLines);
  // A part of a few steps would not repay the second launch, and one shorter than a few times the
  // modes would write about as much as it reads.
  const Index shortest = larger(4, ceil_div(pass.axis.modes, kStrip));
  const Split split(ceil_div(pass.half, kStrip),
                    wave_size(context, Kernel::kResident, shared_bytes) / tiles, shortest,
                    larger(kLongestSum / kStrip, 2 * shortest));
  const Partials<T> sums(context, {out}, pass.lines * pass.axis.modes, split.parts);
  if (!go) return;
  launch(context, For<In, Kernel>{Kernel{pass, mode_tiles, split, sums}}, tiles * split.parts,
         shared_bytes);
  reduce(context, {sums});
}

// `Stored` is the type on the side of the nodes.
template <class T, class Stored>
void along_axis(const Pass& pass, Array out, bool expand, bool adds, Context& context, bool go) {
  if (!expand) {
    return padded_modes(pass.axis) <= kHeight
               ? project<T, kHeight, Stored>(pass, out.as<T>(), context, go)
               : project<T, 2 * kHeight, Stored>(pass, out.as<T>(), context, go);
  }
  if (!go) return;
  using Kernel = Expand<T, Stored>;
  const Index node_tiles = ceil_div(pass.half, kHeight);
  launch(context, For<Stored, Kernel>{Kernel{pass, out.as<Stored>(), node_tiles, adds}},
         node_tiles * ceil_div(pass.lines, kWidth<T>), bytes_of<T>(Kernel::kShared));
}

template <class T>
void through_axes(const Transform& t, Context& context, bool go) {
  using Half = std::conditional_t<sizeof(T) == 4, Narrow, T>;
  Values in = t.in;
  for (int s = 0; s < t.rank; ++s) {
    const Step step(t, s);
    const bool is_last = s + 1 == t.rank;
    const Values out = is_last ? t.out : Values{{context.take<T>(t.planes * step.out_size)}};
    const auto run = in.is_narrow || out.is_narrow ? along_axis<T, Half> : along_axis<T, T>;
    run(Pass(step, t.planes, in), out, t.expand, t.adds && is_last, context, go);
    in = out;
  }
}

template <class T>
void transform(const Transform& t, Context& context) {
  // A rehearsal finds the workspace of all the axes before the first one is launched.
  const Index before = context.used;
  through_axes<T>(t, context, /*go=*/false);
  if (!context.ready()) return;
  context.used = before;
  through_axes<T>(t, context, /*go=*/true);
}

}  // namespace

FH_ENTRY(Transform, transform)

}  // namespace fredholm::cuda
