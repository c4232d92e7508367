// Products with one axis's table, shared by the transform and the fused layer.
//
// On a mirrored axis, even functions see only x[j] + x[n-1-j] and odd ones only the difference, so
// both directions work on half of the nodes and take half of the multiplications.
#pragma once

#include "cpu/gemm.h"
#include "spectral/args.h"

namespace fredholm::FH_ISA {

// The nodes that stand for all `length` of them.
FH_INLINE Index half_length(const Axis& axis, Index length) {
  return axis.mirrored ? (length + 1) / 2 : length;
}

// sums[j] = left[j] + right[-j] and differences[j] = left[j] - right[-j], for `count` rows. A row
// that is its own mirror image counts once. Steps and pitches count numbers.
template <class T>
FH_INLINE void fold(T* sums, T* differences, Index pitch, const T* left, const T* right, Index step,
                    Index count, Index columns) {
  for (; count > 0; --count, left += step, right -= step, sums += pitch, differences += pitch) {
    if (left == right) {
      for (Index c = 0; c < columns; c += kLanes<T>) {
        store(sums + c, load(left + c, columns - c));
        store(differences + c, Vec<T>{});
      }
      continue;
    }
    for (Index c = 0; c < columns; c += kLanes<T>) {
      const Vec<T> a = load(left + c, columns - c);
      const Vec<T> b = load(right + c, columns - c);
      store(sums + c, a + b);
      store(differences + c, a - b);
    }
  }
}

// out[k, :] (+)= sum_j table[k, first + j] folded[j, :] over `count` folded rows.
template <class T>
FH_INLINE void project_folded(const Axis& axis, Index first, Index count, const T* sums,
                              const T* differences, Index pitch, Index columns, T* out,
                              Index out_pitch, bool add, Lookahead& even_ahead,
                              Lookahead& odd_ahead) {
  const T* table = axis.table.as<T>() + first;
  const FetchingFactors<T> even{{count, table, axis.pitch, 1, sums, pitch}, &even_ahead};
  gemm_into(out, out_pitch, axis.even, columns, even, add);
  const FetchingFactors<T> odd{
      {count, table + axis.even * axis.pitch, axis.pitch, 1, differences, pitch}, &odd_ahead};
  gemm_into(out + axis.even * out_pitch, out_pitch, axis.modes - axis.even, columns, odd, add);
}

// Expands along contiguous rows: out[r, j] = sum_k in[r * in_row + k * in_step] table[k, first + j]
// for j < count, and on a mirrored axis also out[r, length - 1 - j], the image of that node.
//
// `count` is a multiple of the lanes or reaches the middle of the axis. A vector that crosses the
// middle is still right, because the table holds the whole axis.
template <bool kAdds = false, class T>
void expand_rows(const Axis& axis, Index first, Index count, Index length, Index rows, const T* in,
                 Index in_row, Index in_step, T* out, Index out_pitch) {
  constexpr int L = kLanes<T>;
  const T* table = axis.table.as<T>() + first;
  const Factors<T> even{axis.even, in, in_row, in_step, table, axis.pitch};
  if (!axis.mirrored) return gemm_into(out, out_pitch, rows, count, even, kAdds);
  Factors<T> odd = even;
  odd.depth = axis.modes - axis.even;
  odd.a += axis.even * in_step;
  odd.b += axis.even * axis.pitch;
  gemm_pair(rows, count, even, odd, [=](Index r, Index j, Vec<T> e, Vec<T> o) FH_LAMBDA {
    T* row = out + r * out_pitch;
    if constexpr (kAdds) {  // where no node may be written twice
      if (2 * (j + L) <= length) {
        store(row + j, load(row + j) + (e + o));
        return store(row + length - j - L, load(row + length - j - L) + reversed<T>(e - o));
      }
      for (Index l = 0; l < L && 2 * (j + l) < length; ++l) {
        row[j + l] += e[l] + o[l];
        if (2 * (j + l) + 1 < length) row[length - 1 - j - l] += e[l] - o[l];
      }
      return;
    }
    store(row + j, e + o, length - j);
    // A vector that passes the row's end has itself written the nodes that its image would.
    if (j + L <= length) store(row + length - j - L, reversed<T>(e - o));
  });
}

}  // namespace fredholm::FH_ISA
