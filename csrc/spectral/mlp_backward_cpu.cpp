// The pointwise network's gradients in one pass. With z = weight1 u + bias1, h = activation(z) and
// dz = (weight2^T grad) activation'(z):
//   grad_weight2 = grad h^T,  grad_weight1 = dz u^T,  grad_u = weight1^T dz.
//
// The hidden layer is recomputed per tile of 48 points. Here vectors run along the hidden units,
// so that the sums over points need no transposes; only grad_u is transposed, on its way out.
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kPoints = 48;

template <class T>
void backward(const MlpBackward& args, Context& context) {
  constexpr Index L = kLanes<T>;
  const Mlp& m = args.mlp;
  const Index wide = round_up(m.hidden, L);
  const Index narrow = round_up(m.in_channels, L);
  const Index inputs = m.in_channels + 1;  // a row of ones below u stands for the bias
  const Index per_sample = ceil_div(m.points, kPoints);
  const Index tiles = m.batch * per_sample;
  const int workers = count_workers(
      context, tiles, 3 * m.batch * m.points * m.hidden * (m.in_channels + m.out_channels + 16));
  T* first_transposed = context.take<T>(inputs * wide);
  T* first = context.take<T>(m.hidden * narrow);
  T* second = context.take<T>(m.out_channels * wide);
  const PerWorker<T> packed(context, workers, (inputs + m.out_channels) * kPoints);
  const PerWorker<T> hiddens(context, workers, kPoints * (2 * wide + narrow));
  const Index second_at = inputs * wide;
  const Index bias2_at = second_at + m.out_channels * wide;
  const LongSums<T> sums(context, workers, bias2_at + m.out_channels * L);
  if (!context.ready()) return;

  transpose(first_transposed, wide, m.weight1.as<T>(), m.in_channels, m.hidden, m.in_channels,
            kPadded);
  pack(first_transposed + m.in_channels * wide, wide, m.bias1.as<T>(), 0, 1, m.hidden);
  pack(first, narrow, m.weight1.as<T>(), m.in_channels, m.hidden, m.in_channels);
  pack(second, wide, m.weight2.as<T>(), m.hidden, m.out_channels, m.hidden);

  parallel_for(context, workers, tiles, [&](int worker, Index begin, Index end) {
    T* u = packed[worker];
    T* grad = u + inputs * kPoints;
    T* h = hiddens[worker];
    T* dz = h + kPoints * wide;
    T* du = dz + kPoints * wide;
    T* totals = sums.start(worker);
    for (Index j = 0; j < kPoints; ++j) u[m.in_channels * kPoints + j] = 1;
    const Index stride = m.points;
    for (Index tile = begin; tile < end && !context.interrupted.after(tile); ++tile) {
      const Index start = tile % per_sample * kPoints;
      const Index count = smaller(kPoints, stride - start);
      const Index in_at = tile / per_sample * m.in_channels * stride + start;
      const T* in = m.u.as<T>() + in_at;
      const T* upstream = m.out.as<T>() + tile / per_sample * m.out_channels * stride + start;
      pack(u, kPoints, in, stride, m.in_channels, count);
      pack(grad, kPoints, upstream, stride, m.out_channels, count);
      gemm_into<T>(h, wide, count, wide, {inputs, u, 1, kPoints, first_transposed, wide},
                   kOverwrite);
      gemm_into<T>(dz, wide, count, wide, {m.out_channels, grad, 1, kPoints, second, wide},
                   kOverwrite);
      VectorActivations<T>::choose(m.activation, m.slope, [&](auto activate) {
        for (Index p = 0; p < count; ++p) {
          if (p < m.out_channels) prefetch_row(upstream + p * stride + kPoints, kPoints);
          if (p < m.in_channels) {
            prefetch_row(in + p * stride + kPoints, kPoints);
            if (args.grad_u) prefetch_row(args.grad_u.as<T>() + in_at + p * stride, kPoints);
          }
          for (Index at = p * wide; at < (p + 1) * wide; at += L) {
            const auto a = activate(load(h + at));
            store(h + at, a.value);
            store(dz + at, a.derivative * load(dz + at));
          }
        }
      });
      gemm_into<T>(totals, wide, inputs, wide, {count, u, kPoints, 1, dz, wide}, kAdd);
      gemm_into<T>(totals + second_at, wide, m.out_channels, wide,
                   {count, grad, kPoints, 1, h, wide}, kAdd);
      add_rows(totals + bias2_at, grad, kPoints, m.out_channels, count);
      sums.tile_done(worker, end - 1 - tile);
      if (args.grad_u) {
        gemm_into<T>(du, narrow, count, narrow, {m.hidden, dz, wide, 1, first, narrow}, kOverwrite);
        transpose(args.grad_u.as<T>() + in_at, stride, du, narrow, count, m.in_channels, kUnpadded);
      }
    }
  });
  sums.read(args.grad_weight1.as<T>(), 0, m.hidden, 1, m.in_channels, wide);
  sums.read(args.grad_bias1.as<T>(), m.in_channels * wide, m.hidden, 1, 1, 0);
  sums.read(args.grad_weight2.as<T>(), second_at, m.out_channels, wide, m.hidden, 1);
  sums.read_lanes(args.grad_bias2.as<T>(), bias2_at, m.out_channels);
}

}  // namespace

FH_ENTRY(MlpBackward, backward)

}  // namespace fredholm::FH_ISA
