// 16 x 16 matrices spread over a warp, and their products in bfloat16 or float16.
//
// A product leaves its result where the next one wants its left factor, so a chain of them stays in
// registers. Lane 4 g + t holds rows g and g + 8, and columns 2 t, 2 t + 1, 2 t + 8 and 2 t + 9.
// Those columns stand for the features 4 t to 4 t + 3, which one 16-byte access moves.
#pragma once

#include "cuda/ptx.h"

namespace fredholm::cuda {

constexpr int kFragment = 16;
// In shared memory, a matrix is its upper left, lower left, upper right and lower right quarter.
constexpr int kFragmentWords = 128;

// The feature that a column stands for.
FH_DEVICE int feature_at(int column) { return column % 8 / 2 * 4 + column / 8 * 2 + column % 2; }

struct Sums {
  float halves[2][4];

  // Feature 4 t + e of row g + 8 r.
  FH_DEVICE float& at(int r, int e) { return halves[e / 2][2 * r + e % 2]; }
  [[nodiscard]] FH_DEVICE float at(int r, int e) const { return halves[e / 2][2 * r + e % 2]; }
  [[nodiscard]] FH_DEVICE Quad<float> row(int r) const {
    return {{at(r, 0), at(r, 1), at(r, 2), at(r, 3)}};
  }
};

// Where this lane points in a matrix in shared memory, to take its quarters by columns or by rows.
FH_DEVICE int by_columns() { return 4 * kept_lane_index(); }
FH_DEVICE int by_rows() {
  const int lane = kept_lane_index();
  return 4 * (lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16);
}

template <Precision kFormat>
struct Left {
  Word quarters[4];

  static FH_DEVICE Left rounded(const Sums& sums) {
    Left left;
    FH_UNROLL
    for (int m = 0; m < 4; ++m) {
      left.quarters[m] =
          ptx::pack<kFormat>(sums.at(m % 2, m / 2 * 2), sums.at(m % 2, m / 2 * 2 + 1));
    }
    return left;
  }
  static FH_DEVICE Left load(const Word* matrix) {
    Left left;
    ptx::load_matrices(left.quarters, matrix + by_columns());
    return left;
  }
  static FH_DEVICE Left load_transposed(const Word* matrix) {
    Left left;
    ptx::load_transposes(left.quarters, matrix + by_rows());
    return left;
  }
  FH_DEVICE void store(Word* matrix) const { ptx::store_matrices(matrix, quarters); }

  [[nodiscard]] FH_DEVICE float at(int r, int e) const {
    return ptx::unpack<kFormat>(quarters[e / 2 * 2 + r], e % 2);
  }

  // Number by number.
  [[nodiscard]] FH_DEVICE Left times(const Left& other) const {
    Left left;
    FH_UNROLL
    for (int m = 0; m < 4; ++m)
      left.quarters[m] = ptx::times<kFormat>(quarters[m], other.quarters[m]);
    return left;
  }
};

struct Right {
  Word quarters[4];

  static FH_DEVICE Right load(const Word* matrix) {
    Right right;
    ptx::load_transposes(right.quarters, matrix + by_columns());
    return right;
  }
  static FH_DEVICE Right load_transposed(const Word* matrix) {
    Right right;
    ptx::load_matrices(right.quarters, matrix + by_rows());
    return right;
  }
};

template <Precision kFormat>
FH_DEVICE void add_product(Sums& sums, const Left<kFormat>& left, const Right& right) {
  ptx::mma<kFormat>(sums.halves[0], left.quarters, right.quarters[0], right.quarters[1]);
  ptx::mma<kFormat>(sums.halves[1], left.quarters, right.quarters[2], right.quarters[3]);
}

// to[f] += the sum over the warp of feature f, where each lane has its four in `quad`.
FH_DEVICE void add_column_sums(float* to, const Quad<float>& quad) {
  const int lane = lane_index();
  const auto share = [lane](float first, float second, int distance) {
    const bool upper = (lane & distance) != 0;
    return (upper ? second : first) +
           __shfl_xor_sync(0xffffffffU, upper ? first : second, distance);
  };
  const float even = share(quad.at[0], quad.at[2], 16);
  const float odd = share(quad.at[1], quad.at[3], 16);
  const float half = share(even, odd, 8);
  const float total = half + __shfl_xor_sync(0xffffffffU, half, 4);
  if ((lane & 4) == 0) ptx::add_atomically(to + lane % 4 * 4 + lane / 8, total);
}

}  // namespace fredholm::cuda
