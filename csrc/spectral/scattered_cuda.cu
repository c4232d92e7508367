// out[r, k] = sum_p in[r, p] phi_k(x_p) on scattered points, and its transpose.
//
// A block takes 32 rows. It evaluates the basis into a tile of 32 functions by 128 points (64 in
// double) and multiplies at once, so the points-by-modes matrix never exists beyond that tile. The
// summed axis is split among blocks when it is long or there are too few tiles to fill the card.
#include "cuda/gemm.h"
#include "cuda/reduce.h"
#include "spectral/basis_cuda.h"

namespace fredholm::cuda {
namespace {

// A block takes a run of point tiles, and enough functions to repay filling the cache for each.
template <class T>
struct ScatteredProject {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 3;
  static constexpr int kInputSize = kTileSize<T>;
  static constexpr int kFunctions = 16 * kHeight;

  Basis<T> basis;
  Index row_tiles, tiles;
  Split split;
  Partials<T> out;

  static Index count_tiles(const Scattered& s) { return ceil_div(s.functions(), kFunctions); }
  static Index count_steps(const Scattered& s) { return ceil_div(s.count, kWidth<T>); }

  FH_DEVICE void operator()(Index block) const {
    const Scattered& s = basis.s;
    const Index row = pop_digit(block, row_tiles) * kHeight;
    const Index first = pop_digit(block, tiles) * kFunctions;
    const Index part = pop_digit(block, split.parts);
    const Index mesh = block;
    const int rows = clip(s.rows - row, kHeight);
    const int functions = clip(basis.functions - first, kFunctions);
    T* phi = shared_memory<T>();
    T* in = phi + kTileSize<T>;
    T* cache = in + kInputSize;
    T* totals = out[part] + (mesh * s.rows + row) * basis.functions + first;
    for (Index step = split.begin(part); step < split.end(part); ++step) {
      const Index start = step * kWidth<T>;
      const int count = clip(s.count - start, kWidth<T>);
      const T* x = basis.point(mesh, start, count);
      stage<kWidth<T>>(
          in, kPitch<T>,
          Window<T>{
              s.in.as<T>() + (mesh * s.rows + row) * s.count + start, s.count, rows, {count}});
      basis.fill_cache(cache, x);
      await_tiles();
      for (int k = 0; k < functions; k += kHeight) {
        basis.fill(phi, cache, x, first + k);
        __syncthreads();
        add_dots<T>({totals + k, basis.functions, step > split.begin(part)}, {in, kPitch<T>, rows},
                    {phi, kPitch<T>, min(kHeight, functions - k)}, count);
        __syncthreads();
      }
    }
  }
};

// A block takes one point tile, and a run of function tiles.
template <class T>
struct ScatteredExpand {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 3;
  static constexpr int kInputSize = kSquareSize<T>;

  Basis<T> basis;
  Index row_tiles, tiles;
  Split split;
  Partials<T> out;

  static Index count_tiles(const Scattered& s) { return ceil_div(s.count, kWidth<T>); }
  static Index count_steps(const Scattered& s) { return ceil_div(s.functions(), kHeight); }

  FH_DEVICE void operator()(Index block) const {
    const Scattered& s = basis.s;
    const Index row = pop_digit(block, row_tiles) * kHeight;
    const Index start = pop_digit(block, tiles) * kWidth<T>;
    const Index part = pop_digit(block, split.parts);
    const Index first_row = block * s.rows + row;  // counted over all meshes
    const Window<T> result{out[part] + first_row * s.count + start,
                           s.count,
                           clip(s.rows - row, kHeight),
                           {clip(s.count - start, kWidth<T>)}};
    const Place corner = place<kWidth<T>>();
    const T* x = basis.point(block, start, result.columns.length);
    T* phi = shared_memory<T>();
    T* in = phi + kTileSize<T>;
    T* cache = in + kInputSize;
    basis.fill_cache(cache, x);
    Patch<T> total{};
    for (Index step = split.begin(part); step < split.end(part); ++step) {
      const Index k = step * kHeight;
      const int depth = clip(basis.functions - k, kHeight);
      __syncthreads();
      stage<kHeight>(in, kSquarePitch<T>,
                     Window<T>{s.in.as<T>() + first_row * basis.functions + k,
                               basis.functions,
                               result.rows,
                               {depth}});
      basis.fill(phi, cache, x, k);
      await_tiles();
      Patch<T> sum{};  // apart from the total, since there may be thousands of functions
      multiply(sum, rows_of(in, kSquarePitch<T>, corner.row),
               columns_of(phi, kPitch<T>, corner.column), result.covers(corner) ? depth : 0);
      add_patch(total, sum);
    }
    write_patches(result, total, false, phi);
  }
};

template <class Kernel, class T>
void run_split(const Scattered& s, Context& context, Index out_size, Index shortest) {
  constexpr int kFixed = kTileSize<T> + Kernel::kInputSize;
  const Basis<T> basis(s, kSharedLimit / sizeof(T) - kFixed);
  const int shared_bytes = bytes_of<T>(kFixed + basis.cache_size());
  const Index row_tiles = ceil_div(s.rows, kHeight);
  const Index tiles = Kernel::count_tiles(s);
  const Index blocks = s.meshes * row_tiles * tiles;
  const Split split(Kernel::count_steps(s),
                    wave_size(context, Kernel::kResident, shared_bytes) / blocks, shortest,
                    kLongestSum);
  const Partials<T> out(context, s.out, s.meshes * s.rows * out_size, split.parts);
  if (!context.ready()) return;

  launch(context, Kernel{basis, row_tiles, tiles, split, out}, blocks * split.parts, shared_bytes);
  reduce(context, {out});
}

template <class T>
void scattered(const Scattered& s, Context& context) {
  if (s.expand) {
    run_split<ScatteredExpand<T>, T>(s, context, s.count, 4);
  } else {
    run_split<ScatteredProject<T>, T>(s, context, s.functions(), 1);
  }
}

}  // namespace

FH_ENTRY(Scattered, scattered)

}  // namespace fredholm::cuda
