// out[b, c, j] = sum_t values[t] in[b, c, columns[t]]: the change between the order in which a
// transform computes its modes and the order in which users and couplings see them.
//
// One vector holds the same mode of neighbouring channels, so an entry of the matrix costs one
// multiply-add for all of them. Vectors too long to transpose in cache go one channel at a time.
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kLongest = 1 << 17;
constexpr Index kChunk = 256;  // outputs transposed at once

// Calls emit(j, sum) for outputs begin to end, where fetch(i) is input i.
template <class T, class Fetch, class Emit>
FH_INLINE void apply_rows(const Remap& r, Index begin, Index end, const Fetch& fetch,
                          const Emit& emit) {
  const auto* starts = r.starts.as<std::int32_t>();
  const auto* columns = r.columns.as<std::int32_t>();
  const T* values = r.values.as<T>();
  for (Index j = begin; j < end; ++j) {
    decltype(fetch(0)) sum{};
    for (Index t = starts[j]; t < starts[j + 1]; ++t) sum += values[t] * fetch(columns[t]);
    emit(j, sum);
  }
}

// `in` and `out` point at the first of `lanes` channels.
template <class T>
void remap_lanes(const Remap& r, const T* in, T* out, Index lanes, T* scratch) {
  constexpr Index L = kLanes<T>;
  T* chunk = scratch + r.in_size * L;
  if (r.in_channels_last) {
    pack(scratch, L, in, r.channels, r.in_size, lanes);
  } else {
    transpose(scratch, L, in, r.in_size, lanes, r.in_size, kPadded);
  }
  const auto fetch = [=](Index i) { return load(scratch + i * L); };
  const T* ahead = r.in_channels_last ? in : in + lanes * r.in_size;  // the next channels
  if (r.out_channels_last) {
    const Index pitch = r.channels;
    return apply_rows<T>(r, 0, r.out_size, fetch, [=](Index j, Vec<T> sum) {
      prefetch(ahead + j * L);
      store(out + j * pitch, sum, lanes);
    });
  }
  for (Index first = 0; first < r.out_size; first += kChunk) {
    const Index count = smaller(kChunk, r.out_size - first);
    apply_rows<T>(r, first, first + count, fetch, [=](Index j, Vec<T> sum) {
      prefetch(ahead + j * L);
      prefetch(out + j * L);
      store(chunk + (j - first) * L, sum);
    });
    transpose(out + first, r.out_size, chunk, L, count, lanes, kUnpadded);
  }
}

template <class T>
void remap(const Remap& r, Context& context) {
  const bool plain = !r.in_channels_last && !r.out_channels_last;
  const Index channels = plain ? r.batch * r.channels : r.channels;
  const Index width = r.in_size <= kLongest && channels > 1 ? kLanes<T> : 1;
  const Index groups = ceil_div(channels, width);
  const Index tasks = plain ? groups : r.batch * groups;
  const int workers =
      count_workers(context, tasks, 8 * r.batch * r.channels * (r.in_size + r.out_size));
  const PerWorker<T> scratch(context, workers, width > 1 ? (r.in_size + kChunk) * width : 0);
  if (!context.ready()) return;

  parallel_for(context, workers, tasks, [&](int worker, Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index first = task / groups * channels;
      const Index channel = task % groups * width;
      const T* in =
          r.in.as<T>() + first * r.in_size + channel * (r.in_channels_last ? 1 : r.in_size);
      T* out =
          r.out.as<T>() + first * r.out_size + channel * (r.out_channels_last ? 1 : r.out_size);
      if (width > 1) {
        remap_lanes(r, in, out, smaller(width, channels - channel), scratch[worker]);
      } else {
        const Index in_step = r.in_channels_last ? channels : 1;
        const Index out_step = r.out_channels_last ? channels : 1;
        apply_rows<T>(
            r, 0, r.out_size, [=](Index i) { return in[i * in_step]; },
            [=](Index j, T sum) { out[j * out_step] = sum; });
      }
    }
  });
}

}  // namespace

FH_ENTRY(Remap, remap)

}  // namespace fredholm::FH_ISA
