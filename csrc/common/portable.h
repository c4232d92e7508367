// What CPU and CUDA code share. Everything here is force-inlined: an out-of-line copy compiled for
// AVX-512 could otherwise be the one that the linker keeps for the baseline path.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FH_INLINE __host__ __device__ __forceinline__
#define FH_UNROLL _Pragma("unroll")
#define FH_ROLLED _Pragma("unroll 1")
#else
#define FH_INLINE inline __attribute__((always_inline))
#define FH_UNROLL _Pragma("GCC unroll 16")
#define FH_ROLLED
#endif
#define FH_LAMBDA __attribute__((always_inline))

namespace fredholm {

using Index = std::int64_t;

FH_INLINE constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
FH_INLINE constexpr Index larger(Index a, Index b) { return a < b ? b : a; }
FH_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FH_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// An integer known at compile time, passed to generic lambdas.
template <int N>
struct Int {
  static constexpr int value = N;
};

}  // namespace fredholm
