// out = weight2 activation(weight1 u + bias1) + bias2 at every point: lifting and projection.
//
// The hidden layer exists only as a tile of 64 points in L1. Vectors run along the points, so one
// or three input or output channels waste no lanes.
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kPoints = 64;

template <class T>
void forward(const Mlp& m, Context& context) {
  const Index per_sample = ceil_div(m.points, kPoints);
  const Index tiles = m.batch * per_sample;
  const int workers = count_workers(
      context, tiles, m.batch * m.points * m.hidden * (m.in_channels + m.out_channels + 16));
  const PerWorker<T> inputs(context, workers, m.in_channels * kPoints);
  const PerWorker<T> hiddens(context, workers, m.hidden * kPoints);
  if (!context.ready()) return;

  parallel_for(context, workers, tiles, [&](int worker, Index begin, Index end) {
    T* u = inputs[worker];
    T* hidden = hiddens[worker];
    const T* bias1 = m.bias1.as<T>();
    const T* bias2 = m.bias2.as<T>();
    const Index stride = m.points;
    for (Index tile = begin; tile < end && !context.interrupted.after(tile); ++tile) {
      const Index first = tile % per_sample * kPoints;
      const Index count = smaller(kPoints, stride - first);
      const T* in = m.u.as<T>() + tile / per_sample * m.in_channels * stride + first;
      T* out = m.out.as<T>() + tile / per_sample * m.out_channels * stride + first;
      pack(u, kPoints, in, stride, m.in_channels, count);
      gemm<T>(m.hidden, count, {m.in_channels, m.weight1.as<T>(), m.in_channels, 1, u, kPoints},
              [=](Index h, Index j, Vec<T> v)
                  FH_LAMBDA { store(hidden + h * kPoints + j, v + bias1[h]); });
      VectorActivations<T>::choose(m.activation, m.slope, [&](auto activate) {
        for (Index h = 0; h < m.hidden; ++h) {
          if (h < m.in_channels) prefetch_row(in + h * stride + kPoints, kPoints);
          if (h < m.out_channels) prefetch_row(out + h * stride, kPoints);
          T* row = hidden + h * kPoints;
          for (Index j = 0; j < count; j += kLanes<T>)
            store(row + j, activate(load(row + j)).value);
        }
      });
      gemm<T>(m.out_channels, count, {m.hidden, m.weight2.as<T>(), m.hidden, 1, hidden, kPoints},
              [=](Index o, Index j, Vec<T> v)
                  FH_LAMBDA { store(out + o * stride + j, v + bias2[o], count - j); });
    }
  });
}

}  // namespace

FH_ENTRY(Mlp, forward)

}  // namespace fredholm::FH_ISA
