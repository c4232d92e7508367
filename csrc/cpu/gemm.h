// The matrix micro-kernel: products of cache-resident tiles, handed to the caller in registers.
//
// The left factor is broadcast one number at a time, so it may have any strides. The right factor
// is read in whole vectors along its rows, which must be readable up to a multiple of the lanes.
#pragma once

#include "cpu/simd.h"

namespace fredholm::FH_ISA {

template <class T>
struct Factors {
  Index depth;
  const T* a;  // a[i * a_row + k * a_step]
  Index a_row;
  Index a_step;
  const T* b;  // b[k * b_step + j]
  Index b_step;
};

// A region that the next tile reads or writes. Products fetch it line by line between their
// multiplications, where a burst of requests would stall them.
struct Lookahead {
  const char* row = nullptr;
  Index rows = 0;
  Index width = 0;  // in bytes, like the next two
  Index pitch = 0;
  Index done = 0;

  Lookahead() = default;
  template <class T>
  Lookahead(const T* first, Index count, Index columns, Index step)
      : row(reinterpret_cast<const char*>(first)),
        rows(count),
        width(columns * Index{sizeof(T)}),
        pitch(step * Index{sizeof(T)}) {}

  template <int kLines = FH_VECTOR_BYTES == 64 ? 2 : 1>
  FH_INLINE void advance() {
    if (rows == 0) return;
    FH_UNROLL
    for (Index line = 0; line < kLines; ++line) prefetch(row + done + 64 * line);
    done += Index{64} * kLines;
    if (done < width) return;
    done = 0;
    row += pitch;
    --rows;
  }
};

template <class T>
struct FetchingFactors : Factors<T> {
  Lookahead* ahead;
};

// For deep products, which have time to fetch at the pace of memory: a line in four steps.
template <class T>
struct PacedFactors : Factors<T> {
  Lookahead* ahead;
};

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

template <class T, int R, int C>
struct RegisterTile {
  Vec<T> sums[R][C] = {};

  FH_INLINE RegisterTile(const Factors<T>& f, Index i, Index j) {
    multiply(f, i, j, []() FH_LAMBDA {});
  }

  FH_INLINE RegisterTile(const FetchingFactors<T>& f, Index i, Index j) {
    Lookahead ahead = *f.ahead;
    multiply(f, i, j, [&]() FH_LAMBDA { ahead.advance(); });
    *f.ahead = ahead;
  }

  FH_INLINE RegisterTile(const PacedFactors<T>& f, Index i, Index j) {
    constexpr Index kSteps = 4;
    Lookahead ahead = *f.ahead;
    Factors<T> part = f;
    for (Index left = f.depth; left > 0; left -= kSteps) {
      ahead.template advance<1>();
      if (left < kSteps) {
        part.depth = left;
        multiply(part, i, j, []() FH_LAMBDA {});
        break;
      }
      part.depth = kSteps;
      multiply(part, i, j, []() FH_LAMBDA {});
      part.a += kSteps * f.a_step;
      part.b += kSteps * f.b_step;
    }
    *f.ahead = ahead;
  }

  template <class Between>
  FH_INLINE void multiply(const Factors<T>& f, Index i, Index j, const Between& between) {
    const T* a = f.a + i * f.a_row;
    const T* b = f.b + j;
    for (Index k = f.depth; k > 0; --k, a += f.a_step, b += f.b_step) {
      between();
      Vec<T> right[C];
      FH_UNROLL
      for (int c = 0; c < C; ++c) right[c] = load(b + c * kLanes<T>);
      FH_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec<T> left = broadcast(a[r * f.a_row]);
        FH_UNROLL
        for (int c = 0; c < C; ++c) sums[r][c] += left * right[c];
      }
    }
  }
};

template <class T, int R, class Tile>
__attribute__((noinline)) void tile_strip(Index i, Index columns, const Tile& shared) {
  const Tile tile = shared;  // a private copy, which stores through pointers cannot alias
  // Fewer rows leave registers for more columns, which keeps enough sums in flight.
  constexpr int kWide = R <= 3 ? 4 : (R == 4 && kTileVectors < 3 ? 3 : kTileVectors);
  constexpr Index kStep = kLanes<T>;
  Index j = 0;
  for (; j + (kWide - 1) * kStep < columns; j += kWide * kStep) {
    if (kWide == 3 && ceil_div(columns - j, kStep) == 4) break;  // 2 + 2 beats 3 + 1
    tile(Int<R>{}, Int<kWide>{}, i, j);
  }
  if constexpr (kWide > 2) {
    for (; j + kStep < columns; j += 2 * kStep) tile(Int<R>{}, Int<2>{}, i, j);
  }
  if (j < columns) tile(Int<R>{}, Int<1>{}, i, j);
}

// Covers rows x columns with register tiles. Strips are nearly equal in height: 13 is 5 + 4 + 4.
template <class T, class Tile>
FH_INLINE void for_register_tiles(Index rows, Index columns, const Tile& tile) {
  for (Index i = 0, strips = ceil_div(rows, kTileRows); strips > 0; --strips) {
    const Index left = rows - i;
    const Index height = left > 5 * strips ? 6 : (left > 4 * strips ? 5 : smaller(left, 4));
    switch (height) {
        // clang-format off
      case 1: tile_strip<T, 1>(i, columns, tile); break;
      case 2: tile_strip<T, 2>(i, columns, tile); break;
      case 3: tile_strip<T, 3>(i, columns, tile); break;
      case 4: tile_strip<T, 4>(i, columns, tile); break;
      case 5: tile_strip<T, 5>(i, columns, tile); break;
      default: tile_strip<T, 6>(i, columns, tile);
        // clang-format on
    }
    i += height;
  }
}

// Calls emit(i, j, v) with the vector v of the product that starts at row i and column j.
template <class T, template <class> class F = Factors, class Emit>
FH_INLINE void gemm(Index rows, Index columns, const F<T>& f, const Emit& emit) {
  for_register_tiles<T>(rows, columns, [f, emit](auto r, auto c, Index i, Index j) FH_LAMBDA {
    constexpr int R = decltype(r)::value;
    constexpr int C = decltype(c)::value;
    const RegisterTile<T, R, C> tile(f, i, j);
    FH_UNROLL
    for (int n = 0; n < R; ++n) {
      FH_UNROLL
      for (int m = 0; m < C; ++m) emit(i + n, j + Index{m} * kLanes<T>, tile.sums[n][m]);
    }
  });
}

// The same for two products of one shape: emit(i, j, first, second).
template <class T, template <class> class F = Factors, class Emit>
FH_INLINE void gemm_pair(Index rows, Index columns, const F<T>& f, const F<T>& g,
                         const Emit& emit) {
  for_register_tiles<T>(rows, columns, [f, g, emit](auto r, auto c, Index i, Index j) FH_LAMBDA {
    constexpr int R = decltype(r)::value;
    constexpr int C = decltype(c)::value;
    RegisterTile<T, R, C> first(f, i, j);
    Vec<T> parked[R][C];
    FH_UNROLL
    for (int n = 0; n < R; ++n) {
      FH_UNROLL
      for (int m = 0; m < C; ++m) parked[n][m] = first.sums[n][m];
    }
    asm("" : "+m"(parked));  // in memory, so that the second product has all the registers
    const RegisterTile<T, R, C> second(g, i, j);
    FH_UNROLL
    for (int n = 0; n < R; ++n) {
      FH_UNROLL
      for (int m = 0; m < C; ++m) {
        emit(i + n, j + Index{m} * kLanes<T>, parked[n][m], second.sums[n][m]);
      }
    }
  });
}

constexpr bool kAdd = true, kOverwrite = false;

// Writes exactly rows x columns of the product to `out`, or adds them to it.
template <class T, template <class> class F = Factors>
void gemm_into(T* out, Index pitch, Index rows, Index columns, const F<T>& f, bool add) {
  gemm(rows, columns, f, [=](Index i, Index j, Vec<T> v) FH_LAMBDA {
    T* to = out + i * pitch + j;
    store(to, add ? v + load(to, columns - j) : v, columns - j);
  });
}

// Multiplies each entry of `out` by that of the product, in whole vectors.
template <class T>
void gemm_scaling(T* out, Index pitch, Index rows, Index columns, const Factors<T>& f) {
  gemm(rows, columns, f, [=](Index i, Index j, Vec<T> v) FH_LAMBDA {
    store(out + i * pitch + j, load(out + i * pitch + j) * v);
  });
}

}  // namespace fredholm::FH_ISA
