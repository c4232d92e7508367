// The SIMD vector type, on compiler vector extensions. CPU kernels are compiled once per
// instruction set, with FH_ISA naming their namespace and FH_VECTOR_BYTES the register width.
// Every helper lives in that namespace, so that no copy is shared between instruction sets.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/portable.h"

namespace fredholm::FH_ISA {

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(FH_VECTOR_BYTES)]] = T;
  using Unaligned [[gnu::vector_size(FH_VECTOR_BYTES), gnu::aligned(sizeof(T))]] = T;
};

template <class T>
using Vec = typename VectorOf<T>::Type;

// The integer as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <class T>
constexpr int kLanes = FH_VECTOR_BYTES / sizeof(T);

#if FH_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T>
FH_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // unlike adding zero, this is exact for -0 and compiles to nothing
}

template <class T>
FH_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
FH_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = value;
}

template <class V, class Pick, int... lane>
FH_INLINE V shuffle_lanes(V a, V b, Pick pick, std::integer_sequence<int, lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, pick(lane)...);
}

// Lane l of the result is lane pick(l) of a and b laid end to end.
template <class T, class Pick>
FH_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, Pick pick) {
  return shuffle_lanes(a, b, pick, std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T>
FH_INLINE Vec<T> reversed(Vec<T> v) {
  return shuffle<T>(v, v, [](int l) { return kLanes<T> - 1 - l; });
}

template <class T, int kHalf = kLanes<T> / 2>
FH_INLINE T sum_lanes(Vec<T> v) {
  if constexpr (kHalf == 0) {
    return v[0];
  } else {
    return sum_lanes<T, kHalf / 2>(v + shuffle<T>(v, v, [](int l) { return l ^ kHalf; }));
  }
}

template <class T, int kHalf = kLanes<T> / 2>
FH_INLINE T largest_lane(Vec<T> v) {
  if constexpr (kHalf == 0) {
    return v[0];
  } else {
    const Vec<T> other = shuffle<T>(v, v, [](int l) { return l ^ kHalf; });
    return largest_lane<T, kHalf / 2>(other > v ? other : v);
  }
}

// All ones in the first `count` lanes.
template <class T>
FH_INLINE auto first_lanes(Index count) {
  Vec<Bits<T>> lane{};
  FH_UNROLL
  for (int l = 0; l < kLanes<T>; ++l) lane[l] = l;
  return lane < static_cast<Bits<T>>(count);
}

// Reads at most `count` >= 0 elements; the other lanes are zero.
template <class T>
FH_INLINE Vec<T> load(const T* from, Index count) {
  if (__builtin_expect(count >= kLanes<T>, 1)) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps((1U << count) - 1, from);
  } else {
    return _mm512_maskz_loadu_pd((1U << count) - 1, from);
  }
#elif defined(__AVX2__) && FH_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(first_lanes<T>(count)));
  } else {
    return _mm256_maskload_pd(from, reinterpret_cast<__m256i>(first_lanes<T>(count)));
  }
#else
  T lanes[kLanes<T>] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return load(lanes);
#endif
}

// Writes at most `count` >= 0 elements.
template <class T>
FH_INLINE void store(T* to, Vec<T> value, Index count) {
  if (__builtin_expect(count >= kLanes<T>, 1)) return store(to, value);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, (1U << count) - 1, value);
  } else {
    _mm512_mask_storeu_pd(to, (1U << count) - 1, value);
  }
#elif defined(__AVX2__) && FH_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 4) {
    _mm256_maskstore_ps(to, reinterpret_cast<__m256i>(first_lanes<T>(count)), value);
  } else {
    _mm256_maskstore_pd(to, reinterpret_cast<__m256i>(first_lanes<T>(count)), value);
  }
#else
  T lanes[kLanes<T>];
  store(lanes, value);
  std::memcpy(to, lanes, count * sizeof(T));
#endif
}

// Asks for a cache line that the next tile needs. It goes to L2: rows a power of two apart would
// evict each other from L1 before their use.
FH_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T>
FH_INLINE void prefetch_row(const T* row, Index count) {
  for (Index j = 0; j < count; j += 64 / sizeof(T)) prefetch(row + j);
}

}  // namespace fredholm::FH_ISA
