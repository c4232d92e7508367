// Arrays of bfloat16, whose tiles hold float. They need sm_80, and halve a pass's traffic.
//
// An asynchronous copy cannot convert, so these numbers travel through registers.
#pragma once

#include "cuda/ptx.h"

namespace fredholm::cuda {

// On sm_80, two kernels that take such arrays would spill, and so keep fewer blocks resident.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 800
constexpr bool kIsSm80 = true;
#else
constexpr bool kIsSm80 = false;
#endif

struct Narrow {
  std::uint16_t bits;
};

struct alignas(8) NarrowQuad {
  Word words[2];
};

template <class T>
FH_DEVICE T widened(T number) {
  return number;
}

FH_DEVICE float widened(Narrow number) { return ptx::unpack<Precision::kBfloat16>(number.bits, 0); }

FH_DEVICE Quad<float> widened(NarrowQuad quad) {
  Quad<float> wide;
  FH_UNROLL
  for (int j = 0; j < 4; ++j)
    wide.at[j] = ptx::unpack<Precision::kBfloat16>(quad.words[j / 2], j % 2);
  return wide;
}

// From global memory that the kernel does not write.
template <class T>
FH_DEVICE T read_number(const T* from) {
  return __ldg(from);
}

FH_DEVICE float read_number(const Narrow* from) { return widened(Narrow{__ldg(&from->bits)}); }

template <class T>
FH_DEVICE void assign(T& to, T value) {
  to = value;
}

FH_DEVICE void assign(Narrow& to, float value) {
  to.bits = static_cast<std::uint16_t>(ptx::pack<Precision::kBfloat16>(value, 0));
}

// `stage` of tile.h, for a whole tile's width.
FH_DEVICE void stage_narrow(float* tile, const Window<Narrow>& window) {
  constexpr int kAcross = kWidth<float> / 4, kDown = kTileThreads<float> / kAcross;
  const int column = thread_index() % kAcross * 4, first = thread_index() / kAcross;
  if (column >= window.columns.width()) return;
  const Narrow* from = window.data + first * window.stride + window.columns.offset(column);
  tile += first * kPitch<float> + column;
  if (window.in_aligned_quads()) {
    NarrowQuad quads[kHeight / kDown] = {};  // all loads first, so that they overlap
    FH_UNROLL
    for (int i = 0; i < kHeight / kDown; ++i, from += kDown * window.stride) {
      if (first + i * kDown < window.rows) quads[i] = *reinterpret_cast<const NarrowQuad*>(from);
    }
    FH_UNROLL
    for (int i = 0; i < kHeight / kDown; ++i) {
      if (first + i * kDown < whole_quads(window.rows))
        store_quad(tile + i * kDown * kPitch<float>, widened(quads[i]));
    }
    return;
  }
#pragma unroll 1
  for (int row = first; row < whole_quads(window.rows); row += kDown) {
    const int count = row < window.rows ? window.columns.left(column) : 0;
    Quad<float> quad;
    FH_UNROLL
    for (int j = 0; j < 4; ++j) quad.at[j] = j < count ? widened(from[j]) : 0.0F;
    store_quad(tile, quad);
    from += kDown * window.stride;
    tile += kDown * kPitch<float>;
  }
}

// `write_patches` of tile.h, for the patches of tensor cores.
FH_DEVICE void write_narrow(const Window<Narrow>& window, const Patch<float>& patch, bool add) {
  const Place corner = place<kWidth<float>, Cores::kTensor>();
  if (!window.covers(corner)) return;
  Narrow* to = window.data + corner.row * window.stride + window.columns.offset(corner.column);
  const int count = window.in_aligned_quads() ? 0 : window.columns.left(corner.column);
  FH_UNROLL
  for (int i = 0; i < 4; ++i, to += window.stride) {
    if (corner.row + i >= window.rows) break;
    const float* own = patch.rows[i].at;
    if (count == 0) {
      auto& quad = *reinterpret_cast<NarrowQuad*>(to);
      const Quad<float> old = widened(add ? quad : NarrowQuad{});
      quad = {{ptx::pack<Precision::kBfloat16>(old.at[0] + own[0], old.at[1] + own[1]),
               ptx::pack<Precision::kBfloat16>(old.at[2] + own[2], old.at[3] + own[3])}};
    }
    FH_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (j < count) assign(to[j], own[j] + (add ? widened(to[j]) : 0.0F));
    }
  }
}

}  // namespace fredholm::cuda
