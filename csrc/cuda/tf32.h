// Products of float tiles in shared memory, on tensor cores: the TF32 forms of those in gemm.h.
//
// A sum may take its terms in any order, and a result's rows and columns may have any names. Both
// are chosen here so that the tiles of tile.h are read in wide loads without bank conflicts.
#pragma once

#include "cuda/gemm.h"
#include "cuda/ptx.h"

namespace fredholm::cuda {

// Tensor cores cut a factor's low bits off. This adds half of their range first, on average, and so
// rounds without bias. The exact conversion takes three instructions, to keep NaN from wrapping.
FH_DEVICE float for_tf32(float x) { return x * 1.000352F; }

struct alignas(8) Couple {
  float at[2];
};

FH_DEVICE Couple load_couple(const float* from) { return *reinterpret_cast<const Couple*>(from); }

// One lane's share of a product's next eight steps: two steps of two narrow and four wide vectors.
struct Tf32Step {
  float narrow[2][2] = {};  // by vector, then by step
  float wide[4][2] = {};

  template <bool kDown, int kVectors>
  static FH_DEVICE void fetch(float (&to)[kVectors][2], const Factor<float, kDown>& from) {
    FH_UNROLL
    for (int i = 0; i < (kDown ? 2 : kVectors); ++i) {
      const float* first = from.first + i * from.pitch;
      if constexpr (kDown && kVectors == 4) {
        const Quad<float> quad = load_quad(first);
        FH_UNROLL
        for (int j = 0; j < 4; ++j) to[j][i] = quad.at[j];
      } else {
        const Couple couple = load_couple(first);
        FH_UNROLL
        for (int j = 0; j < 2; ++j) (kDown ? to[j][i] : to[i][j]) = couple.at[j];
      }
    }
  }

  FH_DEVICE void add_to(float (&sums)[4][4]) const {
    FH_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int j = n / 2 * 2;
      ptx::mma_tf32(sums[n],
                    {for_tf32(wide[j][0]), for_tf32(wide[j + 1][0]), for_tf32(wide[j][1]),
                     for_tf32(wide[j + 1][1])},
                    for_tf32(narrow[n % 2][0]), for_tf32(narrow[n % 2][1]));
    }
  }

  // Where number e of add_to's sums[n] lies in a patch.
  static FH_DEVICE float& in_patch(Patch<float>& patch, int n, int e) {
    return patch.rows[n % 2 + e % 2 * 2].at[n / 2 * 2 + e / 2];
  }
};

// Lane 4 g + t's sum[i, j] += narrow_(4 t + i) . wide_j. The warp shares 16 narrow vectors, and the
// lanes of one g four wide ones, which count as zero unless `wanted`. The depth is padded as for
// `multiply`.
template <bool kNarrowDown, bool kWideDown>
FH_DEVICE void multiply_tf32(Patch<float>& sum, Factor<float, kNarrowDown> narrow,
                             Factor<float, kWideDown> wide, int depth, bool wanted = true) {
  const int lane = lane_index();
  const int narrow_step = kNarrowDown ? narrow.pitch : 1;
  const int wide_step = kWideDown ? wide.pitch : 1;
  const int own = lane % 4 * 2;
  narrow.first += own * narrow_step + lane / 4 * 2 * (kNarrowDown ? 1 : narrow.pitch);
  wide.first += own * wide_step;
  float sums[4][4];
  FH_UNROLL
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = Tf32Step::in_patch(sum, i / 4, i % 4);
  const auto step = [&](bool present) {
    Tf32Step factors;
    if (present) Tf32Step::fetch(factors.narrow, narrow);
    if (present && wanted) Tf32Step::fetch(factors.wide, wide);
    factors.add_to(sums);
    narrow.first += 8 * narrow_step;
    wide.first += 8 * wide_step;
  };
#pragma unroll 1
  for (; depth > 28; depth -= 32) {
    FH_UNROLL
    for (int i = 0; i < 4; ++i) step(/*present=*/true);
  }
#pragma unroll 1
  for (; depth > 0; depth -= 8) step(own < depth);
  FH_UNROLL
  for (int i = 0; i < 16; ++i) Tf32Step::in_patch(sum, i / 4, i % 4) = sums[i / 4][i % 4];
}

// add_dots of gemm.h. A warp takes 16 x 16 results, so that four loads feed four products.
FH_DEVICE int add_dots_tf32(const Totals<float>& totals, const Rows<float>& a, const Rows<float>& b,
                            int depth, int turn) {
  constexpr int kWarps = kTileThreads<float> / 32;
  const int wide = b.count > 16 ? 1 : 0;
  const int jobs = (a.count + 15) / 16 << wide;
#pragma unroll 1
  for (int job = (thread_index() / 32 - turn) & (kWarps - 1); job < jobs; job += kWarps) {
    const int t = lane_index() % 4;
    const int g = lane_index() / 4;
    const int own = g % 2 * 4 + g / 2;  // of eight rows; neighbours in g meet in no bank
    const int row = (job >> wide) * 16 + own;
    const int column = (job & wide) * 16;
    const auto start = [](const Rows<float>& rows, int i) {
      return rows.data + min(i, rows.count - 1) * rows.pitch;
    };
    const float* left[2] = {start(a, row), start(a, row + 8)};
    const float* right[2] = {start(b, column + own), start(b, column + own + 8)};
    float sums[2][4] = {};
    const auto step = [&](int k, bool present) {
      const Quad<float> x = present ? load_quad(left[0] + k) : Quad<float>{};
      const Quad<float> y = present ? load_quad(left[1] + k) : Quad<float>{};
      FH_UNROLL
      for (int h = 0; h < 2; ++h) {
        const Quad<float> z = present ? load_quad(right[h] + k) : Quad<float>{};
        FH_UNROLL
        for (int s = 0; s < 4; s += 2) {
          ptx::mma_tf32(
              sums[h],
              {for_tf32(x.at[s]), for_tf32(y.at[s]), for_tf32(x.at[s + 1]), for_tf32(y.at[s + 1])},
              for_tf32(z.at[s]), for_tf32(z.at[s + 1]));
        }
      }
    };
    int k = 0;
#pragma unroll 1
    for (; k + 16 <= depth; k += 16) step(k + 4 * t, /*present=*/true);
    if (k < depth) step(k + 4 * t, k + 4 * t < depth);

    float* out = totals.data + row * totals.stride + column + t;
    const auto for_results = [&](const auto& body) {
      FH_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int down = n / 2 % 2 * 8;
        const int across = n / 4 * 8 + n % 2 * 4;
        if (row + down >= a.count || column + t + across >= b.count) continue;
        body(out[down * totals.stride + across], sums[n / 4][n % 4]);
      }
    };
    // All loads first: the compiler would not move one past a store.
    if (totals.started) for_results([](const float& total, float& sum) { sum += total; });
    for_results([](float& total, const float& sum) { total = sum; });
  }
  return turn + jobs;
}

}  // namespace fredholm::cuda
