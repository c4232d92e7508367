// A whole block of a mesh transformer in two passes over the points, and its gradients in two more.
// slices_args.h has the formulas.
//
// Everything of a tile stays in L2, as planes of all channels. Between passes, only the keys and
// the gradient of the heads go through memory, tile by tile. Backward computes the rest again. It
// leaves the softmax's gradient to its second pass, which takes that of pooling and blending at
// once. The large products fetch the rows that the next tile needs.
#include "cpu/parallel.h"
#include "partition/slices_args.h"
#include "partition/slices_cpu.h"

namespace fredholm::FH_ISA {
namespace {

using Pass = SliceBlock::Pass;
enum Map : std::uint8_t { kKey, kValue, kJoin, kFirst, kSecond, kMaps };
constexpr int kBiases = kMaps - kJoin;

// The planes of all channels, and the maps between them.
template <class T>
struct Channels {
  using V = Vec<T>;
  static constexpr Index P = kPlane<T>;

  const SliceBlock& args;
  Index count = args.channels;
  Index wide = round_up(count, kLanes<T>);
  Lookahead ahead{};

  // Calls emit(a vector's place in a plane, its row, the vector) for matrices[map] from.
  template <class Emit>
  FH_INLINE void times(Array matrices, Map map, const T* from, const Emit& emit) {
    const T* matrix = matrices.as<T>() + map * count * count;
    gemm<T, PacedFactors>(count, P, {{count, matrix, count, 1, from, P}, &ahead},
                          [=](Index r, Index j, V v) FH_LAMBDA { emit(r * P + j, r, v); });
  }

  // to = matrices[map] from + bias + skip, where the last two may be null.
  __attribute__((noinline)) void map(T* to, Array matrices, Map map, const T* from,
                                     const T* bias = nullptr, const T* skip = nullptr) {
    times(matrices, map, from, [=](Index at, Index r, V v) FH_LAMBDA {
      if (bias != nullptr) v += bias[r];
      store(to + at, skip != nullptr ? v + load(skip + at) : v);
    });
  }

  [[nodiscard]] const T* bias(Map map) const { return args.biases.as<T>() + (map - kJoin) * count; }

  // Gives the factor of each point.
  Row<T> normalise(T* to, const T* from) const {
    const T share = T(1) / static_cast<T>(count);
    Row<T> means, scales;
    over_plane<T>(count,
                  [&](int v, Index at) FH_LAMBDA { means.at[v] += load(from + at) * share; });
    over_plane<T>(count, [&](int v, Index at) FH_LAMBDA {
      const V difference = load(from + at) - means.at[v];
      scales.at[v] += difference * difference;
    });
    for (V& scale : scales.at)
      scale = T(1) / Math<T>::sqrt(scale * share + static_cast<T>(args.epsilon));
    over_plane<T>(count, [&](int v, Index at) FH_LAMBDA {
      store(to + at, (load(from + at) - means.at[v]) * scales.at[v]);
    });
    return scales;
  }

  // Adds the gradient of the input of `normalise`, given that of its result.
  void add_through_norm(T* to, const T* grad, const T* normalised, const Row<T>& scales) const {
    const T share = T(1) / static_cast<T>(count);
    Row<T> means, slopes;
    over_plane<T>(count, [&](int v, Index at) FH_LAMBDA {
      const V part = load(grad + at) * share;
      means.at[v] += part;
      slopes.at[v] += part * load(normalised + at);
    });
    over_plane<T>(count, [&](int v, Index at) FH_LAMBDA {
      const V centred = load(grad + at) - means.at[v] - load(normalised + at) * slopes.at[v];
      store(to + at, load(to + at) + centred * scales.at[v]);
    });
  }

  // The sums for one map: its matrix, and then a vector of partial sums for each bias.
  [[nodiscard]] Index sums_size() const { return count * (wide + kLanes<T>); }

  void transposed(T* to, const T* plane) const { transpose(to, wide, plane, P, count, P, kPadded); }

  void add_sums(T* sums, const T* grad, const T* transposed_input) {
    gemm<T, PacedFactors>(count, wide, {{P, grad, P, 1, transposed_input, wide}, &ahead},
                          [sums, pitch = wide](Index r, Index j, V v) FH_LAMBDA {
                            store(sums + r * pitch + j, load(sums + r * pitch + j) + v);
                          });
    sums += count * wide;
    for (Index r = 0; r < count; ++r, sums += kLanes<T>) {
      V sum = load(sums);
      across<T>([&](int, Index j) FH_LAMBDA { sum += load(grad + r * P + j); });
      store(sums, sum);
    }
  }
};

template <class T>
struct Tile {
  using V = Vec<T>;
  static constexpr Index P = kPlane<T>;
  static constexpr int kPlanes = 7;

  const SliceBlock& args;
  T* memory;
  T* head_sums;       // for the current sample
  T* parameter_sums;  // of the matrix, or else of nothing, and then of the pass's maps
  Index sample = 0, first = 0, count = 0, index = 0;

  Channels<T> channels{args};
  Index width = args.channels / args.heads;
  Index table = args.slices * (width + 1);
  SliceSums<T> sums{args.slices, width};
  T* transposed = plane(kPlanes);
  T* scales = transposed + channels.wide * P;
  T* scratch = scales + P;
  T* stacked = scratch + sums.scratch_size();  // (2 width + 1, P)
  T* all_shares = stacked + (2 * width + 1) * P;

  static Index size(const SliceBlock& args) {
    const Index width = args.channels / args.heads;
    const Index rows = kPlanes * args.channels + round_up(args.channels, kLanes<T>) + 2 * width + 2;
    const Index kept = args.pass == Pass::kPullNetwork ? args.heads : 2;
    return rows * P + SliceSums<T>{args.slices, width}.scratch_size() +
           kept * Shares<T>::size(args.slices);
  }

  [[nodiscard]] T* plane(int number) const { return memory + number * args.channels * P; }
  [[nodiscard]] Shares<T> shares(Index slot) const {
    return {args.slices, all_shares + slot * Shares<T>::size(args.slices)};
  }
  [[nodiscard]] const T* matrix(Index head) const { return args.matrix.as<T>() + head * table; }
  [[nodiscard]] T* rows_in(Array array) const {
    return array.as<T>() + sample * args.channels * args.points + first;
  }
  [[nodiscard]] T* tile_in(Array array) const { return array.as<T>() + index * args.channels * P; }
  [[nodiscard]] Row<T> weights() const {
    return Row<T>::from(args.weights.as<T>() + (args.meshes > 1 ? sample : 0) * args.points + first,
                        count);
  }

  void take(T* to, Array array) const {
    take_plane(to, rows_in(array), args.points, args.channels, count);
  }
  void give(Array array, const T* from) const {
    T* to = rows_in(array);
    for (Index r = 0; r < args.channels; ++r, to += args.points, from += P)
      across<T>([&](int, Index j)
                    FH_LAMBDA { store(to + j, load(from + j), larger(0, count - j)); });
  }

  // For the next product to fetch: the rows of this tile or of a later one, or a stored tile.
  void fetch_rows(Array array, Index later) {
    channels.ahead = {rows_in(array) + later * P, args.channels, P, args.points};
  }
  void fetch_tile(Array array, Index later) {
    channels.ahead = {tile_in(array) + later * args.channels * P, 1, args.channels * P, 0};
  }

  void blend_into(T* to, const T* left, Index pitch, const T* from, const T* factors) const {
    shares(0).blend(left, pitch, width, from, factors,
                    [=](Index r, Index j, V v) FH_LAMBDA { store(to + r * P + j, v); });
  }

  void pool() {
    T *normalised = plane(0), *values = plane(1), *keys = tile_in(args.keys);
    take(normalised, args.u);
    channels.normalise(normalised, normalised);
    fetch_tile(args.keys, 0);
    channels.map(values, args.maps, kValue, normalised);
    fetch_rows(args.u, 1);
    channels.map(keys, args.maps, kKey, normalised);
    const Shares<T> own = shares(0);
    for (Index head = 0, at = 0; head < args.heads; ++head, at += width * P) {
      own.compute(matrix(head), keys + at, width);
      own.weigh(scales, weights());
      sums.add(head_sums + head * sums.size(), own.plane, values + at, scales, scratch);
    }
  }

  // With `slots` of 1, each head's shares are kept.
  void spread(T* heads, const T* keys, Index slots) const {
    for (Index head = 0, at = 0; head < args.heads; ++head, at += width * P) {
      const Shares<T> own = shares(head * slots);
      const T* tokens = args.tokens.as<T>() + (sample * args.heads + head) * args.slices * width;
      own.compute(matrix(head), keys + at, width);
      blend_into(heads + at, tokens, width, own.plane, own.inverses);
    }
  }

  void finish() {
    T *state = plane(0), *one = plane(1), *other = plane(2);
    spread(one, tile_in(args.keys), 0);
    take(state, args.u);
    fetch_rows(args.out, 0);
    channels.map(state, args.maps, kJoin, one, channels.bias(kJoin), state);
    channels.normalise(one, state);
    fetch_rows(args.u, 1);
    channels.map(other, args.maps, kFirst, one, channels.bias(kFirst));
    over_plane<T>(args.channels, [=](int, Index at) FH_LAMBDA {
      store(other + at, VectorActivations<T>::gelu(load(other + at)).value);
    });
    fetch_tile(args.keys, 1);
    channels.map(state, args.maps, kSecond, other, channels.bias(kSecond), state);
    give(args.out, state);
  }

  void add_sums(Index slot, const T* grad, const T* input) {
    channels.transposed(transposed, input);
    channels.add_sums(parameter_sums + slot * channels.sums_size(), grad, transposed);
  }

  void pull_network() {
    T *state = plane(0), *normalised = plane(1), *heads = plane(2), *hidden = plane(3);
    T *grad = plane(4), *of_hidden = plane(5), *keys = tile_in(args.keys);
    take(state, args.u);
    channels.normalise(normalised, state);
    fetch_rows(args.grad, 0);
    channels.map(keys, args.maps, kKey, normalised);
    spread(heads, keys, 1);
    channels.map(state, args.maps, kJoin, heads, channels.bias(kJoin), state);
    const Row<T> factors = channels.normalise(normalised, state);
    channels.map(hidden, args.maps, kFirst, normalised, channels.bias(kFirst));

    take(grad, args.grad);
    fetch_rows(args.out, 0);
    channels.map(of_hidden, args.transposes, kSecond, grad);
    over_plane<T>(args.channels, [=](int, Index at) FH_LAMBDA {
      const auto activated = VectorActivations<T>::gelu(load(hidden + at));
      store(hidden + at, activated.value);
      store(of_hidden + at, activated.derivative * load(of_hidden + at));
    });
    add_sums(kSecond - kJoin, grad, hidden);
    fetch_tile(args.of_heads, 0);
    add_sums(kFirst - kJoin, of_hidden, normalised);
    channels.map(state, args.transposes, kFirst, of_hidden);
    channels.add_through_norm(grad, state, normalised, factors);
    give(args.out, grad);

    fetch_tile(args.keys, 1);
    add_sums(0, grad, heads);
    T* of_heads = tile_in(args.of_heads);
    fetch_rows(args.u, 1);
    channels.map(of_heads, args.transposes, kJoin, grad);
    for (Index head = 0; head < args.heads; ++head) {
      const Shares<T> own = shares(head);
      sums.add(head_sums + head * sums.size(), own.plane, of_heads + head * width * P, own.inverses,
               scratch);
    }
  }

  // Its rows of `stacked` meet those of the tokens: weighted values, the weights, the heads'
  // gradient.
  void pull_head(Index head, const T* values, T* of_keys, T* of_values, T* matrix_sums) const {
    const Index at = head * width * P, pitch = 2 * width + 1;
    const T* tokens = args.tokens.as<T>() + (sample * args.heads + head) * args.slices * pitch;
    const T* keys = tile_in(args.keys) + at;
    const Shares<T> own = shares(0);
    const Row<T> given = weights();
    T* const rows = stacked;
    T* const slopes = shares(1).plane;
    over_plane<T>(width, [&](int v, Index i)
                             FH_LAMBDA { store(rows + i, load(values + at + i) * given.at[v]); });
    given.write(rows + width * P);
    std::memcpy(rows + (width + 1) * P, tile_in(args.of_heads) + at, width * P * sizeof(T));

    own.compute(matrix(head), keys, width);
    own.weigh(scales, given);
    blend_into(of_values + at, tokens, pitch, own.plane, scales);
    gemm<T>(args.slices, P, {pitch, tokens, pitch, 1, rows, P},
            [=](Index g, Index j, V v) FH_LAMBDA { store(slopes + g * P + j, v); });
    own.pull_back(slopes);
    blend_into(of_keys + at, matrix(head), width + 1, slopes, own.inverses);
    sums.add(matrix_sums + head * sums.size(), slopes, keys, own.inverses, scratch);
  }

  void pull_pool() {
    T *normalised = plane(0), *values = plane(1), *of_keys = plane(2), *of_values = plane(3);
    take(normalised, args.u);
    const Row<T> factors = channels.normalise(normalised, normalised);
    fetch_tile(args.of_heads, 0);
    channels.map(values, args.maps, kValue, normalised);
    for (Index head = 0; head < args.heads; ++head)
      pull_head(head, values, of_keys, of_values, parameter_sums + 2 * channels.sums_size());

    fetch_rows(args.out, 0);
    add_sums(kKey, of_keys, normalised);
    fetch_tile(args.keys, 1);
    channels.add_sums(parameter_sums + kValue * channels.sums_size(), of_values, transposed);
    T *of_normalised = values, *total = of_keys;
    fetch_rows(args.u, 1);
    channels.map(of_normalised, args.transposes, kKey, of_keys);
    channels.map(of_normalised, args.transposes, kValue, of_values, nullptr, of_normalised);
    take(total, args.out);
    channels.add_through_norm(total, of_normalised, normalised, factors);
    give(args.out, total);
  }

  void run() {
    switch (args.pass) {
      case Pass::kPool:
        return pool();
      case Pass::kFinish:
        return finish();
      case Pass::kPullNetwork:
        return pull_network();
      case Pass::kPullPool:
        return pull_pool();
    }
  }
};

// Writes the gradients of the maps from `first` on, of their biases, and of the matrix.
template <class T>
void write_gradients(const SliceBlock& args, const LongSums<T>& totals, int workers, Map first,
                     int maps) {
  const Channels<T> channels{args};
  const Index c = args.channels;
  for (int slot = 0; slot < maps; ++slot) {
    const Index start = slot * channels.sums_size();
    totals.read(args.of_maps.as<T>() + (first + slot) * c * c, start, c, channels.wide, c, 1);
    for (Index r = 0; first == kJoin && r < c; ++r) {
      T lanes[kLanes<T>];
      totals.read(lanes, start + c * channels.wide + r * kLanes<T>, 1, 0, kLanes<T>, 1);
      args.of_biases.as<T>()[slot * c + r] = sum_lanes<T>(load(lanes));
    }
  }
  if (args.pass != Pass::kPullPool) return;
  const SliceSums<T> sums{args.slices, c / args.heads};
  const Index table = args.slices * (sums.width + 1);
  clear(args.of_matrix.as<T>(), args.heads * table);
  for (int worker = 0; worker < workers; ++worker) {
    const double* own = totals.totals(worker) + maps * channels.sums_size();
    for (Index head = 0; head < args.heads; ++head)
      sums.add_totals(args.of_matrix.as<T>() + head * table, own + head * sums.size());
  }
}

template <class T>
void block(const SliceBlock& args, Context& context) {
  const Index per_sample = ceil_div(args.points, kPlane<T>), tiles = args.samples * per_sample;
  const int workers =
      count_workers(context, tiles,
                    2 * args.samples * args.points * args.channels * (args.channels + args.slices));
  const SliceSums<T> sums{args.slices, args.channels / args.heads};
  const Index table = args.slices * (sums.width + 1),
              sample_size = args.sums ? args.heads * table : 0;
  const int maps =
      args.pass == Pass::kPullNetwork ? kBiases : (args.pass == Pass::kPullPool ? 2 : 0);
  const Index of_matrix = args.pass == Pass::kPullPool ? args.heads * sums.size() : 0;
  const PerWorker<T> memory(context, workers, Tile<T>::size(args));
  const LongSums<T> by_head(context, workers, args.sums ? args.heads * sums.size() : 0);
  const LongSums<T> parameters(context, workers, maps * Channels<T>{args}.sums_size() + of_matrix);
  const PerWorker<T> spares(context, workers, sample_size);  // for a sample that another has begun
  if (!context.ready()) return;

  const auto start_of = [&](int worker) { return tiles * worker / workers; };
  parallel_for(context, workers, tiles, [&](int worker, Index begin, Index end) {
    clear(memory[worker], Tile<T>::size(args));
    Tile<T> tile{args, memory[worker], by_head.recent(worker), parameters.start(worker)};
    for (Index from = begin, to = 0; from < end; from = to) {
      tile.sample = from / per_sample;
      to = smaller(end, (tile.sample + 1) * per_sample);
      by_head.start(worker);
      for (tile.index = from; tile.index < to && !context.interrupted.after(tile.index);
           ++tile.index) {
        tile.first = tile.index % per_sample * kPlane<T>;
        tile.count = smaller(kPlane<T>, args.points - tile.first);
        tile.run();
        by_head.tile_done(worker, to - 1 - tile.index);
        parameters.tile_done(worker, end - 1 - tile.index);
      }
      if (!args.sums) continue;
      T* out =
          from % per_sample == 0 ? args.sums.as<T>() + tile.sample * sample_size : spares[worker];
      clear(out, sample_size);
      for (Index head = 0; head < args.heads; ++head)
        sums.add_totals(out + head * table, by_head.totals(worker) + head * sums.size());
    }
  });
  for (int worker = 1; args.sums && worker < workers; ++worker) {
    if (start_of(worker) % per_sample == 0) continue;
    T* out = args.sums.as<T>() + start_of(worker) / per_sample * sample_size;
    for (Index i = 0; i < sample_size; ++i) out[i] += spares[worker][i];
  }
  write_gradients(args, parameters, workers, args.pass == Pass::kPullNetwork ? kJoin : kKey, maps);
}

}  // namespace

FH_ENTRY(SliceBlock, block)

}  // namespace fredholm::FH_ISA
