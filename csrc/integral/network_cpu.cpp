// out[i, g, o] = sum_j factor_ij k(query_part_i + source_part_j)_o values[j, g, (o)].
//
// The network's activations exist for one tile of pairs at a time; network_cpu.h has that tile.
#include "integral/network_cpu.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
struct Forward {
  static constexpr Index L = kLanes<T>;

  const Network& net;
  StageTiles<T> stages;
  T* scaled;
  QuerySum<T> sum;
  const T* k = stages.values[net.count - 1];
  Index pitch = stages.pitches[net.count - 1];
  Index width = net.last().width;
  Index sum_pitch = QuerySum<T>::pitch(net.features());

  void add_per_feature(T* sums, const PairTile<T>& tile, Index begin, Index end) const {
    for (Index g = 0; g < net.groups; ++g) {
      for (Index o = 0; o < width; o += L) {
        Vec<T> total{};
        for (Index p = begin; p < end; ++p) {
          const Vec<T> value = load(stages.source_values(tile, p) + g * width + o, width - o);
          total += tile.factors[p] * load(k + p * pitch + o) * value;
        }
        store(sums + g * sum_pitch + o, load(sums + g * sum_pitch + o) + total);
      }
    }
  }

  void add_moments(T* sums, Index begin, Index end) const {
    const Index step = round_up(net.groups, L);
    gemm_into<T>(sums, sum_pitch, net.groups, width,
                 {end - begin, scaled + begin * step, 1, step, k + begin * pitch, pitch}, kAdd);
    for (Index g = 0; g < net.groups; g += L) {
      Vec<T> total{};
      for (Index p = begin; p < end; ++p) total += load(scaled + p * step + g);
      for (Index l = 0; l < smaller(L, net.groups - g); ++l)
        sums[(g + l) * sum_pitch + width] += total[l];
    }
  }

  void add(const PairTile<T>& tile) {
    stages.evaluate(tile);
    if (!net.per_feature) stages.scale_values(scaled, round_up(net.groups, L), tile);
    tile.for_runs([&](Index i, Index begin, Index end) {
      const Index query = tile.sample * net.pairs.queries + i;
      T* sums = sum.for_result(net.out.as<T>() + query * net.groups * net.features());
      net.per_feature ? add_per_feature(sums, tile, begin, end) : add_moments(sums, begin, end);
    });
  }
};

template <class T>
void forward(const Network& net, Context& context) {
  const Index m = net.pairs.queries;
  const Index turn = queries_per_turn(net.pairs);
  const Index per_sample = ceil_div(m, turn);
  const Index tasks = net.samples * per_sample;
  const int workers = count_workers(context, tasks, net.samples * network_operations(net));
  const PerWorker<T> activations(context, workers, StageTiles<T>::size(net));
  const PerWorker<T> scaled(context, workers, kPairs * round_up(net.groups, kLanes<T>));
  const PerWorker<T> sums(context, workers, net.groups * QuerySum<T>::pitch(net.features()));
  if (!context.ready()) return;

  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    Forward<T> state{net,
                     {net, activations[worker], false},
                     scaled[worker],
                     {sums[worker], net.groups, net.features()}};
    const Pairs pairs = net.pairs;
    PairTile<T> tile;
    Index added = 0;
    bool is_over = false;
    const auto add = [&] {
      is_over = is_over || context.interrupted.after(++added);
      if (!is_over) state.add(tile);
    };
    for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
      if (task / per_sample != tile.sample) tile.finish(add);
      tile.sample = task / per_sample;
      const Index first = task % per_sample * turn;
      for (Index i = first; i < smaller(first + turn, m) && !is_over; ++i)
        tile.add_query(pairs, i, add);
    }
    tile.finish(add);
    state.sum.flush();
  });
}

}  // namespace

FH_ENTRY(Network, forward)

}  // namespace fredholm::FH_ISA
