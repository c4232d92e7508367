// out[b, c, j] = sum_t values[t] in[b, c, columns[t]]: the change between the order in which a
// transform computes its modes and the order in which users and couplings see them.
//
// A block takes 32 outputs of 32 vectors, and a thread one output of four vectors, which share
// their entries of the matrix. Neighbouring threads follow the input's layout while they sum and
// the output's while they write; a tile in shared memory lies between the two.
#include "cuda/tile.h"
#include "spectral/args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct RemapKernel {
  static constexpr int kThreads = 256;
  static constexpr int kResident = 4;
  static constexpr int kSide = 32;
  static constexpr int kRow = kSide + 1;
  static constexpr int kGroups = kThreads / kSide;
  static constexpr int kEach = kSide / kGroups;

  Remap remap;
  Index output_tiles;

  // This thread's output j and first vector within the tile. Its other vectors are kGroups apart.
  struct Share {
    int j, vector;
  };

  static FH_DEVICE Share share(bool channels_last) {
    const int thread = thread_index();
    return channels_last ? Share{thread / kGroups, thread % kGroups}
                         : Share{thread % kSide, thread / kSide};
  }

  // Where a vector, counted over batch and channels, starts.
  [[nodiscard]] FH_DEVICE Index start(Index vector, Index size, bool channels_last) const {
    if (!channels_last) return vector * size;
    const Index channel = pop_digit(vector, remap.channels);
    return vector * remap.channels * size + channel;
  }

  FH_DEVICE void operator()(Index block) const {
    const Remap& r = remap;
    const Index first_j = pop_digit(block, output_tiles) * kSide;
    const Index first_vector = block * kSide;
    const int outputs = clip(r.out_size - first_j, kSide);
    const int vectors = clip(r.batch * r.channels - first_vector, kSide);
    T* tile = shared_memory<T>();

    if (const Share mine = share(r.in_channels_last); mine.j < outputs && mine.vector < vectors) {
      const T* in[kEach];
      FH_UNROLL
      for (int i = 0; i < kEach; ++i) {
        // Past the last vector a thread repeats it, and nothing reads that sum.
        const int vector = min(mine.vector + i * kGroups, vectors - 1);
        in[i] = r.in.as<T>() + start(first_vector + vector, r.in_size, r.in_channels_last);
      }
      const auto* starts = r.starts.as<std::int32_t>() + first_j + mine.j;
      const Index step = r.in_channels_last ? r.channels : 1;
      T sums[kEach] = {};
#pragma unroll 2
      for (int t = starts[0], end = starts[1]; t < end; ++t) {
        const T value = r.values.as<T>()[t];
        const Index at = r.columns.as<std::int32_t>()[t] * step;
        FH_UNROLL
        for (int i = 0; i < kEach; ++i) sums[i] += value * in[i][at];
      }
      FH_UNROLL
      for (int i = 0; i < kEach; ++i) tile[(mine.vector + i * kGroups) * kRow + mine.j] = sums[i];
    }
    __syncthreads();

    const Share mine = share(r.out_channels_last);
    T* out = r.out.as<T>() + (first_j + mine.j) * (r.out_channels_last ? r.channels : 1);
#pragma unroll 1
    for (int vector = mine.vector; mine.j < outputs && vector < vectors; vector += kGroups) {
      out[start(first_vector + vector, r.out_size, r.out_channels_last)] =
          tile[vector * kRow + mine.j];
    }
  }
};

template <class T>
void remap(const Remap& r, Context& context) {
  using Kernel = RemapKernel<T>;
  const Index output_tiles = ceil_div(r.out_size, Kernel::kSide);
  launch(context, Kernel{r, output_tiles},
         output_tiles * ceil_div(r.batch * r.channels, Kernel::kSide),
         bytes_of<T>(Kernel::kSide * Kernel::kRow));
}

}  // namespace

FH_ENTRY(Remap, remap)

}  // namespace fredholm::cuda
