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

// What both directions share. `tiles` cuts up the output's last axis, and `split` the summed one.
template <class T>
struct ScatteredTiling {
  static constexpr int kThreads = kTileThreads<T>;
  static constexpr int kResident = 3;

  Basis<T> basis;
  Index row_tiles, tiles;
  Split split;
  Partials<T> out;

  struct Job {
    Index mesh, tile, part;
    Index row;  // the first, counted over all meshes
    int rows;
  };
  static_assert(sizeof(Job) <= kCursorSize<T> * sizeof(T));

  [[nodiscard]] FH_DEVICE const Job& locate(Index block) const {
    Job& job = *shared_memory<Job>();
    if (thread_index() == 0) {
      const Index row = pop_digit(block, row_tiles) * kHeight;
      const Index tile = pop_digit(block, tiles);
      const Index part = pop_digit(block, split.parts);
      job = {block, tile, part, block * basis.s.rows + row, clip(basis.s.rows - row, kHeight)};
    }
    __syncthreads();
    return job;
  }

  static FH_DEVICE T* phi() { return shared_memory<T>() + kCursorSize<T>; }
  static FH_DEVICE T* input() { return phi() + kTileSize<T>; }
};

// A block takes a run of point tiles, and enough functions to repay filling the cache for each.
template <class T>
struct ScatteredProject : ScatteredTiling<T> {
  static constexpr int kInputSize = kTileSize<T>;
  static constexpr int kFunctions = 16 * kHeight;

  static Index count_tiles(const Scattered& s) { return ceil_div(s.functions(), kFunctions); }
  static Index count_steps(const Scattered& s) { return ceil_div(s.count, kWidth<T>); }

  FH_DEVICE void operator()(Index block) const {
    const auto& [basis, row_tiles, tiles, split, out] = *this;
    const Scattered& s = basis.s;
    const auto& job = this->locate(block);
    T* phi = this->phi();
    T* in = this->input();
    T* cache = in + kInputSize;
    for (int step = 0; step < split.size(job.part); ++step) {
      const Index start = (split.begin(job.part) + step) * kWidth<T>;
      const int count = clip(s.count - start, kWidth<T>);
      const T* x = basis.point(job.mesh, start, count);
      stage<kWidth<T>>(
          in, kPitch<T>,
          Window<T>{s.in.as<T>() + job.row * s.count + start, s.count, job.rows, {count}});
      basis.fill_cache(cache, x);
      await_tiles();
      for (int k = 0; k < clip(basis.functions - job.tile * kFunctions, kFunctions); k += kHeight) {
        basis.fill(phi, cache, x, job.tile * kFunctions + k);
        __syncthreads();
        const Index first = job.tile * kFunctions + k;
        add_dots<T>({out[job.part] + job.row * basis.functions + first, basis.functions, step > 0},
                    {in, kPitch<T>, job.rows},
                    {phi, kPitch<T>, clip(basis.functions - first, kHeight)}, count);
        __syncthreads();
      }
    }
  }
};

// A block takes one point tile, and a run of function tiles.
template <class T>
struct ScatteredExpand : ScatteredTiling<T> {
  static constexpr int kInputSize = kSquareSize<T>;

  static Index count_tiles(const Scattered& s) { return ceil_div(s.count, kWidth<T>); }
  static Index count_steps(const Scattered& s) { return ceil_div(s.functions(), kHeight); }

  FH_DEVICE void operator()(Index block) const {
    const auto& [basis, row_tiles, tiles, split, out] = *this;
    const Scattered& s = basis.s;
    const auto& job = this->locate(block);
    const int count = clip(s.count - job.tile * kWidth<T>, kWidth<T>);
    const T* x = basis.point(job.mesh, job.tile * kWidth<T>, count);
    T* phi = this->phi();
    T* in = this->input();
    T* cache = in + kInputSize;
    basis.fill_cache(cache, x);
    Patch<T> total{};
    for (int step = 0; step < split.size(job.part); ++step) {
      __syncthreads();
      const Index k = (split.begin(job.part) + step) * kHeight;
      const int depth = clip(basis.functions - k, kHeight);
      stage<kHeight>(
          in, kSquarePitch<T>,
          Window<T>{
              s.in.as<T>() + job.row * basis.functions + k, basis.functions, job.rows, {depth}});
      basis.fill(phi, cache, x, k);
      await_tiles();
      const Place corner = place<kWidth<T>>();
      Patch<T> sum{};  // apart from the total, since there may be thousands of functions
      multiply(sum, rows_of(in, kSquarePitch<T>, corner.row),
               columns_of(phi, kPitch<T>, corner.column),
               corner.row < job.rows && corner.column < count ? depth : 0);
      add_patch(total, sum);
    }
    T* result = out[job.part] + job.row * s.count + job.tile * kWidth<T>;
    write_patches<T>({result, s.count, job.rows, {count}}, total, /*add=*/false, phi);
  }
};

template <class Kernel, class T>
void run_split(const Scattered& s, Context& context, Index out_size, Index shortest) {
  constexpr int kFixed = kCursorSize<T> + kTileSize<T> + Kernel::kInputSize;
  const Basis<T> basis(s, kSharedOnAnyCard / sizeof(T) - kFixed, context);
  const int shared_bytes = bytes_of<T>(kFixed + basis.cache_size());
  const Index row_tiles = ceil_div(s.rows, kHeight);
  const Index tiles = Kernel::count_tiles(s);
  const Index blocks = s.meshes * row_tiles * tiles;
  const Split split(Kernel::count_steps(s),
                    wave_size(context, Kernel::kResident, shared_bytes) / blocks, shortest,
                    kLongestSum);
  const Partials<T> out(context, s.out, s.meshes * s.rows * out_size, split.parts);
  if (!context.ready()) return;

  basis.prepare(context);
  launch(context, Kernel{{basis, row_tiles, tiles, split, out}}, blocks * split.parts,
         shared_bytes);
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
