// out[p, q, k] = sum_r a[p, r, k] b[r, q, k], real or complex: a small matrix product per mode.
//
// Vectors run along the modes, so no size of the matrices needs padding. A worker packs b, and a
// strip of a at a time, for a few vectors of modes. That turns their long strides into consecutive
// memory and splits complex numbers into a real and an imaginary vector.
#include "cpu/caches.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/args.h"

namespace fredholm::FH_ISA {
namespace {

// kParts is 1 for real numbers and 2 for complex ones.
template <class T, int kParts>
struct Mixer {
  static constexpr Index L = kLanes<T>;
  static constexpr Index kEntry = kParts * L;  // numbers in one vector of modes
  static constexpr int kRows = kParts == 2 && kRegisters == 16 ? 2 : 4;
  static constexpr int kColumns = kParts == 2 && kRegisters == 16 ? 2 : 3;

  // The modes in a vector may be in any order, so parts are split within 128-bit blocks, where
  // shuffles are cheap; join undoes it.
  static constexpr int kBlock = 16 / sizeof(T);
  template <int kPart>
  static FH_INLINE Vec<T> split(Vec<T> low, Vec<T> high) {
    return shuffle<T>(low, high, [](int l) {
      return (l % kBlock >= kBlock / 2 ? L : 0) + l - l % kBlock + 2 * l % kBlock + kPart;
    });
  }
  template <int kHalf>
  static FH_INLINE Vec<T> join(Vec<T> real, Vec<T> imaginary) {
    return shuffle<T>(real, imaginary, [](int l) {
      return l % 2 * L + l - (l % kBlock + 1) / 2 + kHalf * kBlock / 2;
    });
  }

  // to[v][line][r] holds vector v of entry (line, r), for `count` numbers from `from` on.
  static void pack_factor(T* to, const T* from, Index lines, Index line_stride, Index depth,
                          Index depth_stride, Index count, bool conjugate) {
    const Index panel = panel_size(lines, depth);
    for (Index line = 0; line < lines; ++line) {
      for (Index r = 0; r < depth; ++r) {
        const T* entry = from + line * line_stride + r * depth_stride;
        T* target = to + (line * depth + r) * kEntry;
        for (Index j = 0; j < count; j += kEntry, target += panel) {
          prefetch(entry + line_stride + j);
          const Vec<T> low = load(entry + j, count - j);
          if constexpr (kParts == 1) {
            store(target, low);
          } else {
            const Vec<T> high = load(entry + j + L, larger(0, count - j - L));
            store(target, split<0>(low, high));
            store(target + L, conjugate ? -split<1>(low, high) : split<1>(low, high));
          }
        }
      }
    }
  }

  static Index panel_size(Index lines, Index depth) {
    return tile_pitch<T>(lines * depth * kEntry);
  }

  template <int R, int C>
  static FH_INLINE void tile(const T* a, const T* b, Index depth, T* out, Index row_stride,
                             Index column_stride, Index count) {
    Vec<T> real[R][C] = {};
    Vec<T> imaginary[R][C] = {};
    const Index line = depth * kEntry;
    for (Index r = 0; r < line; r += kEntry) {
      FH_UNROLL
      for (int i = 0; i < R; ++i) {
        FH_UNROLL
        for (int j = 0; j < C; ++j) {
          const T* x = a + i * line + r;
          const T* y = b + j * line + r;
          real[i][j] += load(x) * load(y);
          if constexpr (kParts == 2) {
            imaginary[i][j] += load(x) * load(y + L);
            real[i][j] -= load(x + L) * load(y + L);
            imaginary[i][j] += load(x + L) * load(y);
          }
        }
      }
    }
    FH_UNROLL
    for (int i = 0; i < R; ++i) {
      FH_UNROLL
      for (int j = 0; j < C; ++j) {
        T* to = out + i * row_stride + j * column_stride;
        if constexpr (kParts == 1) {
          store(to, real[i][j], count);
        } else {
          store(to, join<0>(real[i][j], imaginary[i][j]), count);
          store(to + L, join<1>(real[i][j], imaginary[i][j]), larger(0, count - L));
        }
      }
    }
  }

  // R rows of the product, for the `count` numbers that were packed.
  template <int R>
  static void strip(const Mix& m, const T* a, const T* b, T* out, Index count) {
    const Index length = m.modes * kParts;
    const Index a_panel = panel_size(R, m.depth);
    const Index b_panel = panel_size(m.columns, m.depth);
    const auto columns = [&](auto c, Index q) FH_LAMBDA {
      for (Index j = 0, v = 0; j < count; j += kEntry, ++v) {
        tile<R, decltype(c)::value>(a + v * a_panel, b + v * b_panel + q * m.depth * kEntry,
                                    m.depth, out + q * length + j, m.columns * length, length,
                                    count - j);
      }
    };
    Index q = 0;
    for (; q + kColumns <= m.columns; q += kColumns) columns(Int<kColumns>{}, q);
    if (m.columns - q == 2) columns(Int<2>{}, q);
    if (m.columns - q == 1) columns(Int<1>{}, q);
  }

  static void run(const Mix& m, Context& context) {
    const Index length = m.modes * kParts;
    const Index vectors = ceil_div(length, kEntry);
    const Index a_panel = panel_size(kRows, m.depth);
    const Index b_panel = panel_size(m.columns, m.depth);
    const Index bytes = (a_panel + b_panel) * Index{sizeof(T)};
    const Index block = smaller(larger(1, second_level_bytes() * 7 / 16 / bytes), 16);
    const int workers =
        count_workers(context, vectors, m.rows * m.columns * m.depth * length * kParts);
    const PerWorker<T> packed(context, workers, block * (a_panel + b_panel));
    if (!context.ready()) return;

    parallel_for(context, workers, vectors, [&](int worker, Index begin, Index end) {
      T* a = packed[worker];
      T* b = a + block * a_panel;
      for (Index v = begin; v < end; v += block) {
        const Index first = v * kEntry;
        const Index count = smaller(smaller(v + block, end) * kEntry, length) - first;
        pack_factor(b, m.b.data.as<T>() + first, m.columns, m.b.column_stride, m.depth,
                    m.b.row_stride, count, m.b.conjugate);
        for (Index p = 0; p < m.rows;) {
          const bool whole = p + kRows <= m.rows;
          pack_factor(a, m.a.data.as<T>() + p * m.a.row_stride + first, whole ? kRows : 1,
                      m.a.row_stride, m.depth, m.a.column_stride, count, m.a.conjugate);
          (whole ? strip<kRows> : strip<1>)(m, a, b, m.out.as<T>() + p * m.columns * length + first,
                                            count);
          p += whole ? kRows : 1;
        }
      }
    });
  }
};

template <class T>
void mix(const Mix& m, Context& context) {
  (m.is_complex ? Mixer<T, 2>::run : Mixer<T, 1>::run)(m, context);
}

}  // namespace

FH_ENTRY(Mix, mix)

}  // namespace fredholm::FH_ISA
