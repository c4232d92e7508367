// The instructions of sm_80 and later that the tensor-core kernels use, one to a function. The
// emulator has a twin of each.
//
// Lane 4 g + t of a warp holds columns 2 t and 2 t + 1 of row g of an 8 x 8 matrix of 16-bit
// numbers, as the low and the high half of one word. All lanes take part in every matrix operation.
#pragma once

#include "cuda/tile.h"

#if defined(FH_EMULATE) || __CUDA_ARCH__ >= 800
#define FH_TENSOR_CORES
#endif

namespace fredholm::cuda {

using Word = std::uint32_t;

// A kernel that is launched only if has_tensor_cores(), and is left out of older cards' code.
template <class Kernel>
struct OnTensorCores : Kernel {
  FH_DEVICE void operator()([[maybe_unused]] Index block) const {
#ifdef FH_TENSOR_CORES
    Kernel::operator()(block);
#else
    __trap();
#endif
  }
};

}  // namespace fredholm::cuda

#ifdef FH_EMULATE
#include <ptx_twins.h>
#else
namespace fredholm::cuda::ptx {

// c += a b, where c is 16 x 8 and holds (g, 2 t), (g, 2 t + 1), (g + 8, 2 t) and (g + 8, 2 t + 1).
// a holds (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4), and b holds (t, g) and (t + 4, g).
// The 13 lowest bits of each factor are ignored.
FH_DEVICE void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// The same at depth 16. a holds the upper left, lower left, upper right and lower right 8 x 8
// matrix of its factor, and b the transposes of the upper and the lower one of its own.
template <Precision kFormat>
FH_DEVICE void mma(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
#define FH_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kFormat == Precision::kBfloat16) {
    FH_MMA("bf16");
  } else {
    FH_MMA("f16");
  }
#undef FH_MMA
}

FH_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Loads four matrices from shared memory. Lane 8 m + r points to row r of matrix m.
FH_DEVICE void load_matrices(Word (&to)[4], const Word* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, and transposes each of them.
FH_DEVICE void load_transposes(Word (&to)[4], const Word* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// Stores four matrices end to end in shared memory. Lane 8 m + r points to row r of matrix m.
FH_DEVICE void store_matrices(Word* to, const Word (&from)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(to + 4 * kept_lane_index())), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3])
               : "memory");
#else
  FH_UNROLL
  for (int m = 0; m < 4; ++m) to[32 * m + kept_lane_index()] = from[m];
#endif
}

// Lane 4 g + t gets rows 2 t and 2 t + 1 of column g.
FH_DEVICE Word transpose(Word matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

template <Precision kFormat>
FH_DEVICE Word pack(float low, float high) {
  Word word;
  if constexpr (kFormat == Precision::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// The low number for `half` 0, and the high one for 1.
template <Precision kFormat>
FH_DEVICE float unpack(Word word, int half) {
  if constexpr (kFormat == Precision::kBfloat16) {
    return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(word >> 16 * half)));
    return value;
  }
}

// Both numbers of a word times those of another.
template <Precision kFormat>
FH_DEVICE Word times(Word a, Word b) {
  if constexpr (kFormat == Precision::kBfloat16) {
    constexpr Word kNegativeZeros = 0x80008000U;  // sm_80 has no plain product of these
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kNegativeZeros));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// Its relative error is at most 2^-11.
FH_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// NaN stays NaN.
FH_DEVICE float positive_part(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// From global memory that the kernel does not write.
FH_DEVICE Quad<float> read_quad(const float* from) {
  const float4 quad = __ldg(reinterpret_cast<const float4*>(from));
  return {{quad.x, quad.y, quad.z, quad.w}};
}

// To global memory, atomically for each number.
FH_DEVICE void add_atomically(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" : : "l"(__cvta_generic_to_global(to)), "f"(value));
}

FH_DEVICE void add_atomically(float* to, const Quad<float>& quad) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(to)), "f"(quad.at[0]), "f"(quad.at[1]),
                 "f"(quad.at[2]), "f"(quad.at[3]));
#else
  FH_UNROLL
  for (int e = 0; e < 4; ++e) add_atomically(to + e, quad.at[e]);
#endif
}

}  // namespace fredholm::cuda::ptx
#endif
