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

// result[h].at[s] is entry k + s of vector 2 g + h, among the 16 that start at `narrow`.
template <bool kDown>
FH_DEVICE void fetch_couples(Couple (&result)[2], const Factor<float, kDown>& narrow, int g,
                             int k) {
  FH_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int at = kDown ? (k + i) * narrow.pitch + 2 * g : (2 * g + i) * narrow.pitch + k;
    const Couple couple = *reinterpret_cast<const Couple*>(narrow.first + at);
    FH_UNROLL
    for (int j = 0; j < 2; ++j) (kDown ? result[j].at[i] : result[i].at[j]) = couple.at[j];
  }
}

// Lane 4 g + t's sum[i, j] += narrow_(4 t + i) . wide_j, where all lanes of one g have the same
// four `wide` vectors. Those count as zero unless `wanted`. The depth is padded as for `multiply`.
template <bool kNarrowDown, bool kWideDown>
FH_DEVICE void multiply_tf32(Patch<float>& sum, const Factor<float, kNarrowDown>& narrow,
                             const Factor<float, kWideDown>& wide, int depth, bool wanted = true) {
  const int lane = thread_index() % 32;
  const auto step = [&](int k, bool present) {
    Couple few[2] = {};
    Quad<float> many[2] = {};
    if (present) fetch_couples(few, narrow, lane / 4, k);
    if (present && wanted) {
      if constexpr (kWideDown) {
        many[0] = load_quad(wide.first + k * wide.pitch);
        many[1] = load_quad(wide.first + (k + 1) * wide.pitch);
      } else {
        FH_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Couple couple = *reinterpret_cast<const Couple*>(wide.first + j * wide.pitch + k);
          many[0].at[j] = couple.at[0];
          many[1].at[j] = couple.at[1];
        }
      }
    }
    FH_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int h = n % 2;
      const int j = n / 2 * 2;
      float* upper = sum.rows[h].at + j;
      float* lower = sum.rows[h + 2].at + j;
      float c[4] = {upper[0], lower[0], upper[1], lower[1]};
      ptx::mma_tf32(c,
                    {for_tf32(many[0].at[j]), for_tf32(many[0].at[j + 1]), for_tf32(many[1].at[j]),
                     for_tf32(many[1].at[j + 1])},
                    for_tf32(few[h].at[0]), for_tf32(few[h].at[1]));
      upper[0] = c[0];
      lower[0] = c[1];
      upper[1] = c[2];
      lower[1] = c[3];
    }
  };
  const int own = lane % 4 * 2;
  int k = 0;
#pragma unroll 2
  for (; k + 4 < depth; k += 8) step(k + own, true);
  if (k < depth) step(k + own, own < 4);
}

// add_dots of gemm.h. A warp takes 16 x 8 results.
FH_DEVICE int add_dots_tf32(const Totals<float>& totals, const Rows<float>& a, const Rows<float>& b,
                            int depth, int turn) {
  constexpr int kWarps = kTileThreads<float> / 32;
  const int t = thread_index() % 4;
  const int g = thread_index() % 32 / 4;
  const int own = g % 2 * 4 + g / 2;
  const int across = b.count > 16 ? 2 : (b.count > 8 ? 1 : 0);  // as a power of two
  const int jobs = (a.count + 15) / 16 << across;
#pragma unroll 1
  for (int job = (thread_index() / 32 - turn) & (kWarps - 1); job < jobs; job += kWarps) {
    const int row = (job >> across) * 16 + own;
    const int column = (job & ((1 << across) - 1)) * 8;
    const auto exists = [&](int e) {
      return row + e / 2 * 8 < a.count && column + t + e % 2 * 4 < b.count;
    };
    float* out = totals.data + row * totals.stride + column + t;
    float before[4] = {};  // loaded early, to arrive during the product
    FH_UNROLL
    for (int e = 0; e < 4; ++e) {
      if (totals.started && exists(e)) before[e] = out[e / 2 * 8 * totals.stride + e % 2 * 4];
    }
    const float* upper = a.data + min(row, a.count - 1) * a.pitch;
    const float* lower = a.data + min(row + 8, a.count - 1) * a.pitch;
    const float* right = b.data + min(column + own, b.count - 1) * b.pitch;
    float sum[4] = {};
    const auto step = [&](int k, bool present) {
      const Quad<float> x = present ? load_quad(upper + k) : Quad<float>{};
      const Quad<float> y = present ? load_quad(lower + k) : Quad<float>{};
      const Quad<float> z = present ? load_quad(right + k) : Quad<float>{};
      FH_UNROLL
      for (int s = 0; s < 4; s += 2) {
        ptx::mma_tf32(
            sum,
            {for_tf32(x.at[s]), for_tf32(y.at[s]), for_tf32(x.at[s + 1]), for_tf32(y.at[s + 1])},
            for_tf32(z.at[s]), for_tf32(z.at[s + 1]));
      }
    };
    int k = 0;
#pragma unroll 2
    for (; k + 16 <= depth; k += 16) step(k + 4 * t, true);
    if (k < depth) step(k + 4 * t, k + 4 * t < depth);
    FH_UNROLL
    for (int e = 0; e < 4; ++e) {
      if (exists(e)) out[e / 2 * 8 * totals.stride + e % 2 * 4] = before[e] + sum[e];
    }
  }
  return turn + jobs;
}

}  // namespace fredholm::cuda
