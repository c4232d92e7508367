// out[p, q, k] = sum_r a[p, r, k] b[r, q, k], real or complex: a small matrix product per mode.
//
// A block takes 16 x 16 entries for 16 consecutive numbers: 8 complex modes or 16 real ones. The
// tile is that narrow because there may be only a few dozen modes. A thread takes 2 x 4 entries for
// one pair of numbers. It keeps the products of their parts in separate sums, so that conjugation
// is only a sign at the end. A long depth, or too few tiles to fill the card, is split among
// blocks.
#include "cuda/reduce.h"
#include "cuda/tile.h"
#include "spectral/args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T x, y;
};

template <class T>
struct MixKernel {
  static constexpr int kThreads = 256;
  static constexpr int kResident = sizeof(T) == 4 ? 3 : 2;
  static constexpr int kSide = 16;
  static constexpr int kNumbers = 16;
  static constexpr int kDepth = 64 / sizeof(T);
  static constexpr int kLayer = kSide * kNumbers;  // a tile is [r][p or q][number]
  static constexpr int kShared = 2 * kDepth * kLayer;
  static constexpr int kRows = 2;
  static constexpr int kColumns = 4;
  static_assert(kLayer == kThreads);

  Mix mix;
  Index numbers;  // real numbers in a vector of modes
  Index row_tiles, column_tiles;
  Split split;
  Partials<T> out;

  struct Sums {
    T xx, yy, xy, yx;
  };

  // Each thread copies one number of each layer.
  static FH_DEVICE void stage(T* tile, const T* from, Index side_stride, Index depth_stride,
                              int sides, int depth, int count) {
    const int side = thread_index() / kNumbers;
    const int number = thread_index() % kNumbers;
    from += side * side_stride + number;
#pragma unroll 4
    for (int r = 0; r < depth; ++r, from += depth_stride) {
      copy_or_clear<1>(tile + r * kLayer + thread_index(), from, side < sides && number < count);
    }
  }

  template <bool kComplex>
  static FH_DEVICE void accumulate(Sums (&sums)[kRows][kColumns], const T* a, const T* b,
                                   int depth) {
#pragma unroll 2
    for (int r = 0; r < depth; ++r, a += kLayer, b += kLayer) {
      FH_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const auto left = *reinterpret_cast<const Pair<T>*>(a + i * kNumbers);
        FH_UNROLL
        for (int j = 0; j < kColumns; ++j) {
          const auto right = *reinterpret_cast<const Pair<T>*>(b + j * (kLayer / kColumns));
          sums[i][j].xx += left.x * right.x;
          sums[i][j].yy += left.y * right.y;
          if constexpr (kComplex) {
            sums[i][j].xy += left.x * right.y;
            sums[i][j].yx += left.y * right.x;
          }
        }
      }
    }
  }

  [[nodiscard]] FH_DEVICE Pair<T> combine(const Sums& s) const {
    if (!mix.is_complex) return {s.xx, s.yy};
    const T a_sign = mix.a.conjugate ? -1 : 1;
    const T b_sign = mix.b.conjugate ? -1 : 1;
    return {s.xx - a_sign * b_sign * s.yy, b_sign * s.xy + a_sign * s.yx};
  }

  FH_DEVICE void operator()(Index block) const {
    const Index q = pop_digit(block, column_tiles) * kSide;
    const Index p = pop_digit(block, row_tiles) * kSide;
    const Index part = pop_digit(block, split.parts);
    const Index k = block * kNumbers;
    const int rows = clip(mix.rows - p, kSide);
    const int columns = clip(mix.columns - q, kSide);
    const int count = clip(numbers - k, kNumbers);
    // A warp shares its rows, and reads 4 neighbouring columns at once.
    const int number = thread_index() % 8 * 2;
    const int column = thread_index() / 8 % 4;
    const int row = thread_index() / 32 * kRows;

    T* a = shared_memory<T>();
    T* b = a + kDepth * kLayer;
    Sums sums[kRows][kColumns] = {};
    for (Index step = split.begin(part); step < split.end(part); ++step) {
      const Index r = step * kDepth;
      const int depth = clip(mix.depth - r, kDepth);
      stage(a, mix.a.data.as<T>() + p * mix.a.row_stride + r * mix.a.column_stride + k,
            mix.a.row_stride, mix.a.column_stride, rows, depth, count);
      stage(b, mix.b.data.as<T>() + r * mix.b.row_stride + q * mix.b.column_stride + k,
            mix.b.column_stride, mix.b.row_stride, columns, depth, count);
      await_tiles();
      const T* left = a + row * kNumbers + number;
      const T* right = b + column * kNumbers + number;
      if (mix.is_complex) {
        accumulate<true>(sums, left, right, row < rows ? depth : 0);
      } else {
        accumulate<false>(sums, left, right, row < rows ? depth : 0);
      }
      __syncthreads();
    }

    // Through the tiles again, so that a warp writes whole sectors.
    FH_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FH_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        T* to = a + (row + i) * kLayer + (column + j * (kSide / kColumns)) * kNumbers + number;
        *reinterpret_cast<Pair<T>*>(to) = combine(sums[i][j]);
      }
    }
    __syncthreads();
    const int side = thread_index() / kNumbers;
    if (side >= columns || thread_index() % kNumbers >= count) return;
    T* to = out[part] + (p * mix.columns + q + side) * numbers + k + thread_index() % kNumbers;
#pragma unroll 4
    for (int i = 0; i < rows; ++i) to[i * mix.columns * numbers] = a[i * kLayer + thread_index()];
  }
};

template <class T>
void mix(const Mix& m, Context& context) {
  using Kernel = MixKernel<T>;
  const int shared_bytes = bytes_of<T>(Kernel::kShared);
  const Index numbers = m.is_complex ? 2 * m.modes : m.modes;
  const Index row_tiles = ceil_div(m.rows, Kernel::kSide);
  const Index column_tiles = ceil_div(m.columns, Kernel::kSide);
  const Index tiles = row_tiles * column_tiles * ceil_div(numbers, Kernel::kNumbers);
  const Split split(ceil_div(m.depth, Kernel::kDepth),
                    wave_size(context, Kernel::kResident, shared_bytes) / tiles,
                    64 / Kernel::kDepth, 2 * kLongestSum / Kernel::kDepth);
  const Partials<T> out(context, m.out, m.rows * m.columns * numbers, split.parts);
  if (!context.ready()) return;

  launch(context, Kernel{m, numbers, row_tiles, column_tiles, split, out}, tiles * split.parts,
         shared_bytes);
  reduce(context, {out});
}

}  // namespace

FH_ENTRY(Mix, mix)

}  // namespace fredholm::cuda
