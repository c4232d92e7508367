// All gradients of the network's sum over pairs, in one pass that recomputes each tile.
//
// A query belongs to one worker, but every worker meets every source. So each sums the sources'
// gradients in a copy of its own, and the copies move to the result after each round of about 256
// pairs per source and worker. That keeps the order fixed and the sums short.
#include "integral/network_cpu.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
struct Backward {
  static constexpr Index L = kLanes<T>;

  const NetworkBackward& args;
  const Network& net = args.network;
  Index width = net.last().width;
  Index padded = net.last().padded;
  Index first_width = net.stages[net.entry()].width;
  Index wide_groups = round_up(net.groups, L);
  Index per_source = first_width + (args.grad_values ? net.values_per_source() : 0);

  // One worker's memory.
  struct Scratch {
    StageTiles<T> stages;
    T* delta;  // the gradient of k
    T* scaled;
    T* upstream;  // one query's gradient, padded or transposed
    T* sources;   // (sources, per_source): the gradients of source_part and of values
    T* weights;
    QuerySum<T> query;
  };

  [[nodiscard]] const T* upstream_of(const PairTile<T>& tile, Index i) const {
    return net.out.as<T>() + (tile.sample * net.pairs.queries + i) * net.groups * net.features();
  }

  void pull_per_feature(const Scratch& s, const PairTile<T>& tile) const {
    const Index pitch = s.stages.pitches[net.count - 1];
    const Index groups = net.groups;
    const Index size = width;
    const bool need_values = static_cast<bool>(args.grad_values);
    for (Index p = 0; p < tile.count; ++p) {
      const T* upstream = upstream_of(tile, tile.queries[p]);
      const T* values = s.stages.source_values(tile, p);
      T* grad_values = s.sources + tile.sources[p] * per_source + first_width;
      for (Index o = 0; o < padded; o += L) {
        const Index lanes = larger(0, size - o);
        const Vec<T> k = tile.factors[p] * load(s.stages.values[net.count - 1] + p * pitch + o);
        Vec<T> total{};
        for (Index at = o; at < o + groups * size; at += size) {
          const Vec<T> grad = load(upstream + at, lanes);
          total += grad * load(values + at, lanes);
          if (need_values) store(grad_values + at, load(grad_values + at, lanes) + k * grad, lanes);
        }
        store(s.delta + p * pitch + o, tile.factors[p] * total);
      }
    }
  }

  void pull_moments(const Scratch& s, const PairTile<T>& tile) const {
    const Index pitch = s.stages.pitches[net.count - 1];
    s.stages.scale_values(s.scaled, wide_groups, tile);
    tile.for_runs([&](Index i, Index begin, Index end) {
      clear(s.upstream, net.groups * padded);
      pack(s.upstream, padded, upstream_of(tile, i), width + 1, net.groups, width);
      T* scaled = s.scaled + begin * wide_groups;
      gemm_into<T>(s.delta + begin * pitch, pitch, end - begin, padded,
                   {net.groups, scaled, wide_groups, 1, s.upstream, padded}, kOverwrite);
      if (!args.grad_values) return;
      transpose(s.upstream, wide_groups, upstream_of(tile, i), width + 1, net.groups, width + 1,
                kPadded);
      const T* k = s.stages.values[net.count - 1] + begin * pitch;
      gemm_into<T>(scaled, wide_groups, end - begin, wide_groups,
                   {width, k, pitch, 1, s.upstream, wide_groups}, kOverwrite);
      for (Index p = begin; p < end; ++p, scaled += wide_groups) {
        for (Index g = 0; g < wide_groups; g += L) {
          store(scaled + g,
                tile.factors[p] * (load(scaled + g) + load(s.upstream + width * wide_groups + g)));
        }
        add_row(s.sources + tile.sources[p] * per_source + first_width, scaled, net.groups);
      }
    });
  }

  [[nodiscard]] bool has_slopes(int l) const {
    return net.stages[l].activation != Activation::kIdentity ||
           net.stages[l].map == StageMap::kNorm;
  }

  void pull_dense(const Scratch& s, int l, const T* delta, Index count) const {
    const StageTiles<T>& t = s.stages;
    const Index inputs = net.stages[l - 1].padded;
    const Index outputs = net.stages[l].padded;
    const Index pitch = t.pitches[l - 1];
    const auto add_weight_rows = [&](Index first, Index rows) {
      gemm(rows, outputs, Factors<T>{count, t.values[l - 1] + first, 1, pitch, delta, t.pitches[l]},
           [outputs, to = s.weights + net.weight_offset(l) + first * outputs](Index r, Index c,
                                                                              Vec<T> v)
               FH_LAMBDA { store(to + r * outputs + c, load(to + r * outputs + c) + v); });
    };
    const bool reads_edges = l == net.entry();
    add_weight_rows(0, reads_edges ? net.stages[0].width : inputs + 1);
    if (reads_edges) add_weight_rows(inputs, 1);
    if (reads_edges && !args.grad_edge_values) return;
    const Factors<T> factors{outputs, delta, t.pitches[l], 1, net.stages[l].transposed.as<T>(),
                             inputs};
    if (has_slopes(l - 1)) return gemm_scaling<T>(t.slopes[l - 1], pitch, count, inputs, factors);
    gemm_into<T>(t.slopes[l - 1], pitch, count, inputs, factors, kOverwrite);
  }

  void pull_scale(const Scratch& s, int l, const T* delta, Index count) const {
    const StageTiles<T>& t = s.stages;
    const Index size = net.stages[l].padded;
    const Index pitch = t.pitches[l];
    const T* inputs = t.values[l - 1];
    T* to = t.slopes[l - 1];
    T* weights = s.weights + net.weight_offset(l);
    const bool scales = has_slopes(l - 1);
    for (Index c = 0; c < size; c += L) {
      const Vec<T> gain = load(net.stages[l].weight.as<T>() + c);
      Vec<T> of_gain{};
      Vec<T> of_bias{};
      for (Index at = c; at < count * pitch; at += pitch) {
        const Vec<T> own = load(delta + at);
        of_gain += own * load(inputs + at);
        of_bias += own;
        store(to + at, scales ? own * gain * load(to + at) : own * gain);
      }
      store(weights + c, load(weights + c) + of_gain);
      store(weights + size + c, load(weights + size + c) + of_bias);
    }
  }

  // The padding of `delta` is 0.
  void pull_norm(const Scratch& s, int l, const T* delta, Index count) const {
    const StageTiles<T>& t = s.stages;
    const Index size = net.stages[l].padded;
    const Index real = net.stages[l].width;
    const Index pitch = t.pitches[l];
    const T* normal = t.values[l];
    T* to = t.slopes[l - 1];
    const bool scales = has_slopes(l - 1);
    T means[kPairs];
    T alongs[kPairs];
    for (Index p = 0; p < count; ++p) {
      Vec<T> sum{};
      Vec<T> along{};
      for (Index at = p * pitch; at < p * pitch + size; at += L) {
        sum += load(delta + at);
        along += load(delta + at) * load(normal + at);
      }
      means[p] = sum_lanes<T>(sum) / static_cast<T>(real);
      alongs[p] = sum_lanes<T>(along) / static_cast<T>(real);
    }
    for (Index p = 0; p < count; ++p) {
      for (Index c = 0, at = p * pitch; c < size; c += L, at += L) {
        Vec<T> own = load(delta + at) - means[p] - alongs[p] * load(normal + at);
        if (c + L > real) own = first_lanes<T>(real - c) ? own : Vec<T>{};
        store(to + at, scales ? own * load(to + at) : own);
      }
    }
  }

  // From the gradient of k to that of the parts. Each stage's replaces its slopes.
  const T* pull_stages(const Scratch& s, Index count) const {
    const StageTiles<T>& t = s.stages;
    const int last = net.count - 1;
    for (Index p = 0, row = 0; has_slopes(last) && p < count; ++p, row += t.pitches[last]) {
      for (Index at = row; at < row + padded; at += L)
        store(s.delta + at, load(s.delta + at) * load(t.slopes[last] + at));
    }
    const auto delta = [&](int l) { return l == last ? s.delta : t.slopes[l]; };
    for (int l = last; l > 0; --l) {
      const StageMap map = net.stages[l].map;
      if (map == StageMap::kDense) pull_dense(s, l, delta(l), count);
      if (map == StageMap::kScale) pull_scale(s, l, delta(l), count);
      if (map == StageMap::kNorm) pull_norm(s, l, delta(l), count);
    }
    return delta(net.entry());
  }

  void add(Scratch& s, const PairTile<T>& tile) const {
    s.stages.evaluate(tile,
                      {s.sources, per_source, tile.sources, net.pairs.offsets ? tile.count : 0});
    net.per_feature ? pull_per_feature(s, tile) : pull_moments(s, tile);
    const T* delta = pull_stages(s, tile.count);
    for (Index p = 0; args.grad_edge_values && p < tile.count; ++p) {
      add_row(args.grad_edge_values.as<T>() + net.edge_row(tile.sample, tile.edges[p]),
              s.stages.slopes[0] + p * s.stages.pitches[0], net.stages[0].width);
    }
    const Index pitch = s.stages.pitches[net.entry()];
    const Index size = first_width;
    const Index stride = per_source;
    T* sources = s.sources;
    tile.for_runs([&](Index i, Index begin, Index end) {
      T* sum = s.query.for_result(args.grad_query_part.as<T>() +
                                  (tile.sample * net.pairs.queries + i) * size);
      for (Index c = 0; c < size; c += L) {
        Vec<T> total{};
        for (Index p = begin; p < end; ++p) {
          const Vec<T> v = load(delta + p * pitch + c);
          T* to = sources + tile.sources[p] * stride + c;
          total += v;
          store(to, load(to, size - c) + v, size - c);
        }
        store(sum + c, load(sum + c) + total);
      }
    });
  }

  // Moves every worker's sums for source j into the results. Over many rounds, they pass through
  // `totals` in double precision.
  void collect(const PerWorker<T>& copies, int workers, double* totals, Index sample,
               Index j) const {
    const Index rest = per_source - first_width;
    const Index source = sample * net.pairs.sources + j;
    T* part = args.grad_source_part.as<T>() + source * first_width;
    T* values = rest > 0 ? args.grad_values.as<T>() + source * rest : nullptr;
    for (int worker = 0; worker < workers; ++worker) {
      T* row = copies[worker] + j * per_source;
      if (totals == nullptr) {
        add_row(part, row, first_width);
        add_row(values, row + first_width, rest);
      }
      for (Index c = 0; totals != nullptr && c < per_source; ++c) {
        totals[j * per_source + c] += row[c];
        (c < first_width ? part[c] : values[c - first_width]) =
            static_cast<T>(totals[j * per_source + c]);
      }
      clear(row, per_source);
    }
  }

  void run(Context& context) const {
    const Index m = net.pairs.queries;
    const Index n = net.pairs.sources;
    const Index turn = queries_per_turn(net.pairs);
    const int workers = count_workers(context, ceil_div(m, turn), 3 * network_operations(net));
    const Index round =
        turn * workers * larger(1, 256 * n * m / larger(1, net.pairs.count()) / turn);
    const PerWorker<T> activations(context, workers, 2 * StageTiles<T>::size(net));
    const PerWorker<T> deltas(context, workers, kPairs * tile_pitch<T>(padded + 1));
    const PerWorker<T> scaled(context, workers, kPairs * wide_groups);
    const PerWorker<T> upstream(context, workers, wide_groups * (padded + 1));
    const PerWorker<T> queries(context, workers, QuerySum<T>::pitch(first_width));
    const PerWorker<T> copies(context, workers, n * per_source + L);
    const LongSums<T> weights(context, workers, net.weight_offset(net.count));
    double* totals = m > 32 * round ? context.take<double>(n * per_source) : nullptr;
    if (!context.ready()) return;

    for (Index sample = 0; sample < net.samples; ++sample) {
      if (totals != nullptr) clear(totals, n * per_source);
      for (Index start = 0; start < m; start += round) {
        parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
          if (sample == 0 && start == 0) {
            clear(copies[worker], copies.stride);
            weights.start(worker);
          }
          Scratch s{{net, activations[worker], true},
                    deltas[worker],
                    scaled[worker],
                    upstream[worker],
                    copies[worker],
                    weights.recent(worker),
                    {queries[worker], 1, first_width}};
          const Pairs pairs = net.pairs;
          PairTile<T> tile;
          tile.sample = sample;
          Index added = 0;
          bool is_over = false;
          const auto full = [&] {
            if (is_over) return;
            add(s, tile);
            weights.tile_done(worker, ++added);
            is_over = context.interrupted.after(added);
          };
          for (Index first = start + worker * turn; first < smaller(start + round, m);
               first += workers * turn) {
            if (context.interrupted()) break;
            for (Index i = first; i < smaller(first + turn, m) && !is_over; ++i)
              tile.add_query(pairs, i, full);
          }
          tile.finish(full);
          s.query.flush();
          weights.tile_done(worker, 0);
        });
        if (context.interrupted()) return;
        // One thread for few sources, whose sums would share cache lines.
        parallel_for(context, n < Index{16} * workers ? 1 : workers, n,
                     [&](int /*worker*/, Index begin, Index end) {
                       for (Index j = begin; j < end; ++j)
                         collect(copies, workers, totals, sample, j);
                     });
      }
    }
    weights.read(args.grad_weights.as<T>(), 0, 1, 0, net.weight_offset(net.count), 1);
  }
};

template <class T>
void backward(const NetworkBackward& args, Context& context) {
  Backward<T>{args}.run(context);
}

}  // namespace

FH_ENTRY(NetworkBackward, backward)

}  // namespace fredholm::FH_ISA
