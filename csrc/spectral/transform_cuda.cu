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
template <class T>
struct Pass {
  Axis axis;
  T* in;
  Index lines, inner;
  Index half;      // the nodes that stand for all of them
  Index mirrored;  // those of them that have an image other than themselves

  Pass(const Step& step, Index planes, T* from)
      : axis(step.axis),
        in(from),
        lines(planes * step.outer * step.inner),
        inner(step.inner),
        half(axis.mirrored ? (axis.nodes + 1) / 2 : axis.nodes),
        mirrored(axis.nodes - half) {}

  [[nodiscard]] FH_DEVICE Window<T> table(Index mode, int modes, Index node, int nodes) const {
    return {axis.table.as<T>() + mode * axis.pitch + node, axis.pitch, modes, {nodes}};
  }
};

// The rows of a projection's tiles: the even functions, padded to whole quads, then the odd ones.
FH_INLINE Index first_odd_row(const Axis& axis) { return round_up(axis.even, 4); }
FH_INLINE Index padded_modes(const Axis& axis) {
  return first_odd_row(axis) + axis.modes - axis.even;
}

// A block takes kModes functions on 128 * 32 / kModes lines (half as many in double), 16 folded
// nodes a step. The next step's numbers travel to registers, where they are folded, during the
// product. Long lines, or too few of them to fill the card, are split among blocks.
template <class T, int kModes>
struct Project {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 4;
  static constexpr int kLines = kWidth<T> * kHeight / kModes;
  using Tile = Lines<T, kLines>;
  static constexpr int kLinePitch = Tile::kLinePitch;
  static constexpr int kTablePitch = pitch_for<T>(kStrip);
  static constexpr int kTableSize = kModes * kTablePitch;
  static constexpr int kShared = kModes * kLinePitch + 2 * kTableSize;

  Pass<T> pass;
  Index mode_tiles;
  Split split;
  Partials<T> out;

  FH_DEVICE void operator()(Index block) const {
    const Axis& axis = pass.axis;
    const Index first_row = pop_digit(block, mode_tiles) * kModes;
    const Index part = pop_digit(block, split.parts);
    const int evens = clip(axis.even - first_row, kModes);
    const int odd_row = clip(larger(0, first_odd_row(axis) - first_row), kModes);
    const Index first_odd = axis.even + larger(0, first_row - first_odd_row(axis));
    const int odds = clip(axis.modes - first_odd, kModes - odd_row);

    T* sums = shared_memory<T>();
    T* differences = sums + kStrip * kLinePitch;
    T* tables = sums + kModes * kLinePitch;
    const Place corner = place<kLines>();
    const Tile in(pass.in, block * kLines, pass.lines, axis.nodes, pass.inner);
    const Index begin = split.begin(part) * kStrip;
    const int steps = static_cast<int>(split.end(part) - split.begin(part));
    T left[Tile::kEach];
    T right[Tile::kEach];
    Patch<T> sum{};
    // Round `step` loads that step and multiplies the one before.
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      if (step < steps) {
        const Index node = begin + step * kStrip;
        const auto front = in.share(node, clip(pass.half - node, kStrip));
        const auto back =
            in.share(axis.nodes - 1 - node, clip(larger(0, pass.mirrored - node), kStrip), -1);
        FH_UNROLL
        for (int i = 0; i < Tile::kEach; ++i) {
          left[i] = i < front.count ? front.at[i * front.step] : T(0);
          right[i] = i < back.count ? back.at[i * back.step] : T(0);
        }
        T* table = tables + step % 2 * kTableSize;
        stage<kStrip>(table, kTablePitch, pass.table(first_row, evens, node, kStrip));
        stage<kStrip>(table + odd_row * kTablePitch, kTablePitch,
                      pass.table(first_odd, odds, node, kStrip));
      }
      if (step > 0 && corner.row < odd_row + odds) {
        multiply(sum, rows_of(tables + (step - 1) % 2 * kTableSize, kTablePitch, corner.row),
                 columns_of(corner.row < odd_row ? sums : differences, kLinePitch, corner.column),
                 kStrip);
      }
      __syncthreads();
      if (step == steps) break;
      FH_UNROLL
      for (int i = 0; i < Tile::kEach; ++i) {
        sums[in.in_tile(i)] = left[i] + right[i];
        differences[in.in_tile(i)] = left[i] - right[i];
      }
      await_tiles();
    }

    put_patch(sums + corner.row * kLinePitch + corner.column, kLinePitch, sum);
    __syncthreads();
    const Tile result(out[part], block * kLines, pass.lines, axis.modes, pass.inner);
    result.write(sums, first_row, evens);
    result.write(sums + odd_row * kLinePitch, first_odd, odds);
  }
};

// A block takes 32 nodes and their images on 128 lines (64 in double), with up to 32 even and 32
// odd functions a step. The results leave through the tiles that the coefficients came in.
template <class T>
struct Expand {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = sizeof(T) == 4 ? 4 : 3;
  static constexpr int kShared = 2 * (kTileSize<T> + kSquareSize<T>);
  using Tile = Lines<T, kWidth<T>>;

  Pass<T> pass;
  T* out;
  Index node_tiles;

  FH_DEVICE void operator()(Index block) const {
    const Axis& axis = pass.axis;
    const Index node = pop_digit(block, node_tiles) * kHeight;
    const int nodes = clip(pass.half - node, kHeight);
    T* tiles = shared_memory<T>();
    T* tables = tiles + 2 * kTileSize<T>;
    const Place corner = place<kWidth<T>>();
    const Tile in(pass.in, block * kWidth<T>, pass.lines, axis.modes, pass.inner);
    Patch<T> sums[2] = {};  // over the even functions, and over the odd ones
    for (Index done = 0; done < larger(axis.even, axis.modes - axis.even); done += kHeight) {
      const int counts[2] = {clip(axis.even - done, kHeight),
                             clip(axis.modes - axis.even - done, kHeight)};
      FH_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const Index mode = odd * axis.even + done;
        in.stage(tiles + odd * kTileSize<T>, mode, counts[odd]);
        stage<kHeight>(tables + odd * kSquareSize<T>, kSquarePitch<T>,
                       pass.table(mode, counts[odd], node, whole_quads(nodes)));
      }
      await_tiles();
      FH_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        multiply(sums[odd], columns_of(tables + odd * kSquareSize<T>, kSquarePitch<T>, corner.row),
                 columns_of(tiles + odd * kTileSize<T>, kPitch<T>, corner.column),
                 corner.row < nodes ? counts[odd] : 0);
      }
      __syncthreads();
    }

    FH_UNROLL
    for (int image = 0; image < 2; ++image) {
      Patch<T> values = sums[0];
      add_patch(values, sums[1], T(image == 0 ? 1 : -1));
      put_patch(tiles + image * kTileSize<T> + corner.row * kPitch<T> + corner.column, kPitch<T>,
                values);
    }
    __syncthreads();
    const Tile result(out, block * kWidth<T>, pass.lines, axis.nodes, pass.inner);
    result.write(tiles, node, nodes);
    result.write(tiles + kTileSize<T>, axis.nodes - 1 - node,
                 clip(larger(0, pass.mirrored - node), kHeight), -1);
  }
};

// These take their workspace, and launch only if `go`.
template <class T, int kModes>
void project(const Pass<T>& pass, T* out, Context& context, bool go) {
  using Kernel = Project<T, kModes>;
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
  launch(context, Kernel{pass, mode_tiles, split, sums}, tiles * split.parts, shared_bytes);
  reduce(context, {sums});
}

template <class T>
void expand(const Pass<T>& pass, T* out, Context& context, bool go) {
  if (!go) return;
  const Index node_tiles = ceil_div(pass.half, kHeight);
  launch(context, Expand<T>{pass, out, node_tiles}, node_tiles * ceil_div(pass.lines, kWidth<T>),
         bytes_of<T>(Expand<T>::kShared));
}

template <class T>
void through_axes(const Transform& t, Context& context, bool go) {
  T* in = t.in.as<T>();
  for (int s = 0; s < t.rank; ++s) {
    const Step step(t, s);
    const Pass<T> pass(step, t.planes, in);
    T* out = s + 1 == t.rank ? t.out.as<T>() : context.take<T>(t.planes * step.out_size);
    if (t.expand) {
      expand(pass, out, context, go);
    } else if (padded_modes(step.axis) <= kHeight) {
      project<T, kHeight>(pass, out, context, go);
    } else {
      project<T, 2 * kHeight>(pass, out, context, go);
    }
    in = out;
  }
}

template <class T>
void transform(const Transform& t, Context& context) {
  // A rehearsal finds the workspace of all the axes before the first one is launched.
  const Index before = context.used;
  through_axes<T>(t, context, false);
  if (!context.ready()) return;
  context.used = before;
  through_axes<T>(t, context, true);
}

}  // namespace

FH_ENTRY(Transform, transform)

}  // namespace fredholm::cuda
