// Moving tiles between arrays and scratch memory.
#pragma once

#include "cpu/simd.h"

namespace fredholm::FH_ISA {

// A row pitch for scratch tiles: an odd number of cache lines, so that rows use every cache set.
template <class T>
FH_INLINE constexpr Index tile_pitch(Index columns) {
  constexpr Index kLine = 64 / sizeof(T);
  return (ceil_div(columns, kLine) | 1) * kLine;
}

template <class T>
FH_INLINE void clear(T* to, Index count) {
  std::memset(to, 0, count * sizeof(T));
}

// Copies rows x columns into scratch, and zeroes the rest of each row's last vector.
template <class T>
FH_INLINE void pack(T* to, Index to_pitch, const T* from, Index pitch, Index rows, Index columns) {
  for (Index i = 0; i < rows; ++i, to += to_pitch, from += pitch) {
    for (Index j = 0; j < columns; j += kLanes<T>) store(to + j, load(from + j, columns - j));
  }
}

// Adds each row's vectors to that row's vector of `sums`.
template <class T>
void add_rows(T* sums, const T* tile, Index pitch, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) {
    Vec<T> sum = load(sums + r * kLanes<T>);
    for (Index j = 0; j < columns; j += kLanes<T>) sum += load(tile + r * pitch + j);
    store(sums + r * kLanes<T>, sum);
  }
}

// Transposes a square of vectors. Each stage interleaves pairs of rows, first by elements within
// 128-bit blocks and then by whole blocks, which are the shuffles that every instruction set has.
template <class T, int kStage = 1>
FH_INLINE void transpose_square(Vec<T> (&v)[kLanes<T>]) {
  constexpr int L = kLanes<T>;
  constexpr int kBlock = 16 / sizeof(T);
  if constexpr (kStage < L) {
    constexpr int kDistance = kStage < kBlock ? kBlock / 2 / kStage : kStage;
    FH_UNROLL
    for (int r = 0; r < L; ++r) {
      if ((r & kDistance) != 0) continue;
      const Vec<T> a = v[r];
      const Vec<T> b = v[r + kDistance];
      if constexpr (kStage < kBlock) {
        v[r] = shuffle<T>(a, b, [](int l) { return l % 2 * L + l - (l % kBlock + 1) / 2; });
        v[r + kDistance] = shuffle<T>(
            a, b, [](int l) { return l % 2 * L + l - (l % kBlock + 1) / 2 + kBlock / 2; });
      } else {
        v[r] = shuffle<T>(a, b, [](int l) { return (l & kStage) != 0 ? L + l - kStage : l; });
        v[r + kDistance] =
            shuffle<T>(a, b, [](int l) { return (l & kStage) != 0 ? L + l : l + kStage; });
      }
    }
    transpose_square<T, 2 * kStage>(v);
  }
}

constexpr bool kPadded = true, kUnpadded = false;

// to[j, i] = from[i, j] for a rows x columns source. With `pad`, the rest of each destination
// row's last vector is zeroed; without, nothing else is written.
template <class T>
void transpose(T* to, Index to_pitch, const T* from, Index pitch, Index rows, Index columns,
               bool pad) {
  constexpr int L = kLanes<T>;
  for (Index i = 0; i < rows; i += L) {
    for (Index j = 0; j < columns; j += L) {
      const T* source = from + i * pitch + j;
      T* target = to + j * to_pitch + i;
      Vec<T> v[L];
      if (i + L <= rows && j + L <= columns) {
        FH_UNROLL
        for (int r = 0; r < L; ++r) v[r] = load(source + r * pitch);
        transpose_square<T>(v);
        FH_UNROLL
        for (int r = 0; r < L; ++r) store(target + r * to_pitch, v[r]);
      } else {
        FH_UNROLL
        for (int r = 0; r < L; ++r) {
          v[r] = i + r < rows ? load(source + r * pitch, columns - j) : Vec<T>{};
        }
        transpose_square<T>(v);
        FH_UNROLL
        for (int r = 0; r < L; ++r) {
          if (j + r < columns) store(target + r * to_pitch, v[r], pad ? L : rows - i);
        }
      }
    }
  }
}

}  // namespace fredholm::FH_ISA
