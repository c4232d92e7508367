// One head's work on a tile of points, which the kernels of a learned partition of unity share.
//
// A *plane* is some rows of kPlane points each. Vectors run along the points, so the softmax needs
// no sum across lanes. The shares stay unnormalised, and their scale joins the narrow factor of
// each product. Sums over the points take that factor transposed.
#pragma once

#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/tile.h"

namespace fredholm::FH_ISA {

constexpr int kPlaneVectors = 4;
template <class T>
constexpr Index kPlane = Index{kPlaneVectors} * kLanes<T>;

// Calls body(v, the place of vector v in a row).
template <class T, class Body>
FH_INLINE void across(const Body& body) {
  FH_UNROLL
  for (int v = 0; v < kPlaneVectors; ++v) body(v, Index{v} * kLanes<T>);
}

// The same with the places in all rows of a plane.
template <class T, class Body>
FH_INLINE void over_plane(Index rows, const Body& body) {
  for (Index row = 0; row < rows * kPlane<T>; row += kPlane<T>)
    across<T>([&](int v, Index j) FH_LAMBDA { body(v, row + j); });
}

// A number for each point, in registers.
template <class T>
struct Row {
  Vec<T> at[kPlaneVectors] = {};

  static FH_INLINE Row from(const T* numbers, Index count = kPlane<T>) {
    Row row;
    across<T>([&](int v, Index j)
                  FH_LAMBDA { row.at[v] = load(numbers + j, larger(0, count - j)); });
    return row;
  }
  FH_INLINE void write(T* numbers) const {
    across<T>([&](int v, Index j) FH_LAMBDA { store(numbers + j, at[v]); });
  }
};

// Rows of `count` points become a plane, which is 0 beyond them.
template <class T>
void take_plane(T* to, const T* from, Index pitch, Index rows, Index count) {
  for (Index r = 0; r < rows; ++r) Row<T>::from(from + r * pitch, count).write(to + r * kPlane<T>);
}

// A sum over points for each slice: of a product with some rows, and of a product with one more.
// The last is kept as a vector of partial sums, or it would waste a vector of the matrix kernel.
template <class T>
struct SliceSums {
  static constexpr int kRows = kRegisters / 2;  // of a register tile, which is one vector wide

  Index slices, width;

  [[nodiscard]] Index pitch() const { return round_up(width, kLanes<T>) + kLanes<T>; }
  [[nodiscard]] Index size() const { return round_up(slices, kRows) * pitch(); }
  [[nodiscard]] Index scratch_size() const { return 2 * pitch() * kPlane<T>; }

  // sums[g] += sum_j plane[g, j] scales[j] (rows[:, j], 1)
  void add(T* sums, const T* plane, const T* rows, const T* scales, T* scratch) const {
    constexpr Index L = kLanes<T>;
    const Index step = pitch(), wide = step - L;
    const Row<T> own = Row<T>::from(scales);
    T* transposed = scratch + width * kPlane<T>;
    over_plane<T>(width, [&](int v, Index at)
                             FH_LAMBDA { store(scratch + at, load(rows + at) * own.at[v]); });
    transpose(transposed, wide, scratch, kPlane<T>, width, kPlane<T>, kPadded);
    for (Index g = 0; g < slices; g += kRows, plane += kRows * kPlane<T>, sums += kRows * step) {
      for (Index e = 0; e < wide; e += L) {
        const Factors<T> factors{kPlane<T>, plane, kPlane<T>, 1, transposed + e, wide};
        const RegisterTile<T, kRows, 1> tile(factors, 0, 0);
        FH_UNROLL
        for (int r = 0; r < kRows; ++r)
          store(sums + r * step + e, load(sums + r * step + e) + tile.sums[r][0]);
      }
      for (int r = 0; r < kRows; ++r) {
        Vec<T> sum = load(sums + r * step + wide);
        across<T>([&](int v, Index j)
                      FH_LAMBDA { sum += load(plane + r * kPlane<T> + j) * own.at[v]; });
        store(sums + r * step + wide, sum);
      }
    }
  }

  // Adds to (slices, width + 1).
  template <class Out>
  void add_totals(Out* to, const double* totals) const {
    for (Index g = 0; g < slices; ++g, totals += pitch(), to += width + 1) {
      double last = 0;
      for (Index e = 0; e < width; ++e) to[e] += static_cast<Out>(totals[e]);
      for (Index l = pitch() - kLanes<T>; l < pitch(); ++l) last += totals[l];
      to[width] += static_cast<Out>(last);
    }
  }
};

// A head's shares of the points, up to a factor for each point.
template <class T>
struct Shares {
  using V = Vec<T>;

  Index slices;
  T* inverses;  // of each point's sum
  T* plane = inverses + kPlane<T>;

  // `SliceSums` reads whole register tiles, so the spare rows should be cleared once.
  static Index size(Index slices) {
    return (round_up(slices, SliceSums<T>::kRows) + 1) * kPlane<T>;
  }

  // out = left right + the last column of left, where left is (slices, width + 1).
  void affine(T* out, const T* left, const T* right, Index width) const {
    gemm<T>(slices, kPlane<T>, {width, left, width + 1, 1, right, kPlane<T>},
            [=](Index g, Index j, V v)
                FH_LAMBDA { store(out + g * kPlane<T> + j, v + left[g * (width + 1) + width]); });
  }

  void compute(const T* matrix, const T* keys, Index width) const {
    // Smaller shares become 0. Their products with small gradients would be slow subnormal numbers.
    constexpr T kLeast = sizeof(T) == 4 ? -60 : -600;
    affine(plane, matrix, keys, width);
    T* const own = plane;
    Row<T> peaks = Row<T>::from(own), sums;
    over_plane<T>(slices, [&](int v, Index at) FH_LAMBDA {
      const V logit = load(own + at);
      peaks.at[v] = logit > peaks.at[v] ? logit : peaks.at[v];
    });
    over_plane<T>(slices, [&](int v, Index at) FH_LAMBDA {
      const V share =
          Math<T>::exp2((load(own + at) - peaks.at[v]) * std::numbers::log2e_v<T>, kLeast);
      store(own + at, share);
      sums.at[v] += share;
    });
    across<T>([&](int v, Index j) FH_LAMBDA { store(inverses + j, T(1) / sums.at[v]); });
  }

  void weigh(T* scales, const Row<T>& weights) const {
    across<T>([&](int v, Index j)
                  FH_LAMBDA { store(scales + j, weights.at[v] * load(inverses + j)); });
  }

  // Calls emit(r, j, scales[j] sum_g left[g * pitch + r] from[g, j]) for r below `width`.
  template <class Emit>
  FH_INLINE void blend(const T* left, Index pitch, Index width, const T* from, const T* scales,
                       const Emit& emit) const {
    gemm<T>(width, kPlane<T>, {slices, left, 1, pitch, from, kPlane<T>},
            [=](Index r, Index j, V v) FH_LAMBDA { emit(r, j, v * load(scales + j)); });
  }

  // `slopes` is the gradient of the true shares, and becomes that of the logits, but for
  // `inverses`. Gives each point's mean slope.
  Row<T> pull_back(T* slopes) const {
    const T* const own = plane;
    Row<T> means;
    over_plane<T>(slices, [&](int v, Index at)
                              FH_LAMBDA { means.at[v] += load(own + at) * load(slopes + at); });
    across<T>([&](int v, Index j) FH_LAMBDA { means.at[v] *= load(inverses + j); });
    over_plane<T>(slices, [&](int v, Index at) FH_LAMBDA {
      store(slopes + at, load(own + at) * (load(slopes + at) - means.at[v]));
    });
    return means;
  }
};

}  // namespace fredholm::FH_ISA
