// Tiles in shared memory, and their way from and to global memory.
//
// The usual tile is 32 rows of 512 bytes, and each of a block's threads owns a 4 x 4 patch of it.
// Tiles keep the layout of the array they come from, so they arrive by asynchronous copies, which
// need no registers and are all in flight at once (before sm_80 they are plain loads and stores).
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/launch.h"

namespace fredholm::cuda {

constexpr int kHeight = 32;
template <class T>
constexpr int kWidth = 512 / sizeof(T);
template <class T>
constexpr int kTileThreads = kHeight * kWidth<T> / 16;

// With 16 spare bytes, rows that are four apart lie in opposite halves of the banks.
template <class T>
FH_INLINE constexpr int pitch_for(int columns) {
  return (columns + 7) / 8 * 8 + 16 / static_cast<int>(sizeof(T));
}
template <class T>
constexpr int kPitch = pitch_for<T>(kWidth<T>);
template <class T>
constexpr int kTileSize = kHeight * kPitch<T>;
// The same for a square tile, of weights for example.
template <class T>
constexpr int kSquarePitch = pitch_for<T>(kHeight);
template <class T>
constexpr int kSquareSize = kHeight * kSquarePitch<T>;

// The start of shared memory, where a long kernel keeps its place in the arrays. In registers, that
// and the addresses derived from it would crowd out the products.
template <class T>
constexpr int kCursorSize = 128 / sizeof(T);

template <class T>
constexpr int bytes_of(int count) {
  return count * static_cast<int>(sizeof(T));
}

FH_INLINE constexpr int whole_quads(int count) { return (count + 3) & ~3; }

template <class T>
struct alignas(16) Quad {
  T at[4];
};

template <class T>
FH_DEVICE Quad<T> load_quad(const T* from) {
  return *reinterpret_cast<const Quad<T>*>(from);
}

template <class T>
FH_DEVICE void store_quad(T* to, const Quad<T>& quad) {
  *reinterpret_cast<Quad<T>*>(to) = quad;
}

template <class T>
FH_DEVICE void add_quad(T* to, Quad<T> quad) {
  const Quad<T> before = load_quad(to);
  FH_UNROLL
  for (int i = 0; i < 4; ++i) quad.at[i] += before.at[i];
  store_quad(to, quad);
}

template <class T>
struct Patch {
  Quad<T> rows[4];
};

// What multiplies a kernel's tiles: fused multiply-adds, or tensor cores in TF32.
enum class Cores : std::uint8_t { kPlain, kTensor };

// The corner of this thread's patch, in a tile of kColumns. A warp covers 16 x 32.
//
// On plain cores, lanes that differ only in bit 0 share their columns and those that differ only in
// bit 1 their rows, which lets shared memory serve a 16-byte load in two cycles instead of four.
// Tensor cores dictate that lane 4 g + t has its corner at (4 t, 4 g).
struct Place {
  int row, column;
};

template <int kColumns>
FH_DEVICE Place warp_place() {
  const int warp = thread_index() / 32;
  constexpr int kAcross = kColumns / 32;
  return {warp / kAcross * 16, warp % kAcross * 32};
}

template <int kColumns, Cores kCores = Cores::kPlain>
FH_DEVICE Place place() {
  const int thread = thread_index();
  const int lane = thread % 32;
  const int warp = thread / 32;
  constexpr int kAcross = kColumns / 32;
  constexpr bool kPlain = kCores == Cores::kPlain;
  return {warp / kAcross * 16 + (kPlain ? lane / 16 * 8 + lane % 2 * 4 : lane % 4 * 4),
          warp % kAcross * 32 + (kPlain ? lane / 2 % 8 : lane / 4) * 4};
}

// A tile's columns: `runs` runs of `length` numbers. In the array they follow one another; in the
// tile each is padded to whole quads, its `span`.
struct Columns {
  int length;
  int runs = 1;
  int reciprocal = 0;  // of the span, in 16 bits; 0 will do for a single run

  static int reciprocal_of(int span) { return 65536 / span + 1; }

  [[nodiscard]] FH_DEVICE int span() const { return whole_quads(length); }
  [[nodiscard]] FH_DEVICE int width() const { return runs * span(); }
  [[nodiscard]] FH_DEVICE int run(int column) const { return column * reciprocal >> 16; }
  [[nodiscard]] FH_DEVICE int within_run(int column) const { return column - run(column) * span(); }
  // The numbers left in a column's run: none or fewer in the padding.
  [[nodiscard]] FH_DEVICE int left(int column) const { return length - within_run(column); }
  [[nodiscard]] FH_DEVICE int offset(int column) const {
    return run(column) * length + within_run(column);
  }
};

// The part of a global array that a tile stands for.
template <class T>
struct Window {
  T* data;
  Index stride;
  int rows;
  Columns columns;

  [[nodiscard]] FH_DEVICE bool in_aligned_quads() const {
    const auto first = static_cast<Index>(reinterpret_cast<std::uintptr_t>(data) / sizeof(T));
    return ((first | stride | columns.length) & 3) == 0;
  }
  // Whether any of a patch lies inside.
  [[nodiscard]] FH_DEVICE bool covers(Place corner) const {
    return corner.row < rows && corner.column < columns.width();
  }
};

// Starts a copy of kCount numbers to shared memory, or writes zeros if there is nothing to copy.
template <int kCount, class T>
FH_DEVICE void copy_or_clear(T* to, const T* from, bool present) {
  constexpr int kBytes = kCount == 1 ? sizeof(T) : 16;
  if (present) {
    FH_UNROLL
    for (int i = 0; i < kCount; i += kBytes / sizeof(T)) {
      __pipeline_memcpy_async(to + i, from + i, kBytes);
    }
  } else if constexpr (kCount == 1) {
    *to = 0;
  } else {
    store_quad(to, Quad<T>{});
  }
}

// Waits for the whole block's copies.
FH_DEVICE void await_tiles() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

template <int kColumns, int kCount, class T>
FH_DEVICE void stage_by(T* tile, int pitch, const Window<T>& window) {
  constexpr int kAcross = kColumns / kCount;
  constexpr int kDown = kTileThreads<T> / kAcross;
  const int thread = thread_index();
  const int column = thread % kAcross * kCount;
  if (column >= window.columns.width()) return;
  const int rows = kCount > 1 || window.columns.left(column) > 0 ? window.rows : 0;
  int row = thread / kAcross;
  const T* from = window.data + row * window.stride + window.columns.offset(column);
#pragma unroll 1
  for (; row < whole_quads(window.rows); row += kDown, from += kDown * window.stride) {
    copy_or_clear<kCount>(tile + row * pitch + column, from, row < rows);
  }
}

// Starts to copy a window at most kColumns wide. Zeros pad it to whole quads in both directions;
// the rest of the tile keeps whatever it held.
template <int kColumns, class T>
FH_DEVICE void stage(T* tile, int pitch, const Window<T>& window) {
  if (window.in_aligned_quads()) {
    stage_by<kColumns, 4>(tile, pitch, window);
  } else {
    stage_by<kColumns, 1>(tile, pitch, window);
  }
}

template <class T>
FH_DEVICE void put_patch(T* corner, int pitch, const Patch<T>& patch) {
  FH_UNROLL
  for (int i = 0; i < 4; ++i) store_quad(corner + i * pitch, patch.rows[i]);
}

// Writes the block's patches to a window, or adds them. Unaligned rows pass through the tile
// `scratch`, so that a warp still writes whole sectors; the result says whether they did.
template <class T, Cores kCores = Cores::kPlain>
FH_DEVICE bool write_patches(const Window<T>& window, const Patch<T>& patch, bool add, T* scratch) {
  const Place corner = place<kWidth<T>, kCores>();
  if (window.in_aligned_quads()) {
    if (!window.covers(corner)) return false;
    T* to = window.data + corner.row * window.stride + corner.column;
    Patch<T> sum = patch;
    FH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (!add || corner.row + i >= window.rows) break;
      const Quad<T> before = load_quad(to + i * window.stride);
      FH_UNROLL
      for (int j = 0; j < 4; ++j) sum.rows[i].at[j] += before.at[j];
    }
    FH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (corner.row + i < window.rows) store_quad(to + i * window.stride, sum.rows[i]);
    }
    return false;
  }
  __syncthreads();
  put_patch(scratch + corner.row * kPitch<T> + corner.column, kPitch<T>, patch);
  __syncthreads();
  constexpr int kDown = kTileThreads<T> / kWidth<T>;
  const int column = thread_index() % kWidth<T>;
  if (column >= window.columns.width() || window.columns.left(column) <= 0) return true;
  int row = thread_index() / kWidth<T>;
  T* to = window.data + row * window.stride + window.columns.offset(column);
  // Four rows at a time, so that their loads overlap.
#pragma unroll 1
  for (; row < window.rows; row += 4 * kDown, to += 4 * kDown * window.stride) {
    T before[4] = {};
    FH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (add && row + i * kDown < window.rows) before[i] = to[i * kDown * window.stride];
    }
    FH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (row + i * kDown >= window.rows) break;
      to[i * kDown * window.stride] = before[i] + scratch[(row + i * kDown) * kPitch<T> + column];
    }
  }
  return true;
}

}  // namespace fredholm::cuda
