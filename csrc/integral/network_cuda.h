// A tile of 32 pairs, and the network's stages on it: what the forward and backward sums share.
//
// Blocks stay resident and split the list of all pairs evenly, so all pairs and a graph fill tiles
// alike. A stage is (features, 32 pairs), and a warp computes 16 of its features at a time. Stages
// lie in shared memory, or for wide networks in the block's own piece of workspace. In TF32, the
// same tiles go to the tensor cores.
//
// Results are added atomically in double precision. Their order varies, but only below the rounding
// of a float.
#pragma once

#include "cuda/math.h"
#include "cuda/tf32.h"
#include "integral/args.h"

namespace fredholm::cuda {

constexpr int kPairs = 32;
constexpr int kNetworkThreads = 128;
constexpr int kWarps = kNetworkThreads / 32;
template <class T>
constexpr int kPairPitch = pitch_for<T>(kPairs);

// Queries and sources count through all samples. A pair of factor 0 takes no part.
template <class T>
struct alignas(16) PairList {
  Index queries[kPairs];
  Index sources[kPairs];
  Index edge_rows[kPairs];
  T factors[kPairs];
  int used;
};

enum class Kept : std::uint8_t { kValues, kValuesAndSlopes };

template <class T>
struct NetworkTiles {
  static constexpr int kPitch = kPairPitch<T>;

  Network net;
  Index per_sample = 0;  // tiles
  Index blocks = 0;
  int size = 0;    // of all stages
  int copies = 0;  // 2 with slopes
  bool in_tf32;
  int shared_bytes = sizeof(PairList<T>);
  T* workspace = nullptr;

  NetworkTiles(const Network& network, Context& context, Kept kept, int resident)
      : net(network),
        per_sample(ceil_div(net.pairs.count(), kPairs)),
        copies(kept == Kept::kValuesAndSlopes ? 2 : 1),
        in_tf32(uses_tensor_cores(context)) {
    for (int l = 0; l < net.count; ++l) size += static_cast<int>(net.stages[l].padded) * kPitch;
    // One block of four warps would leave a multiprocessor idle, so there must be room for two.
    const Index room = larger(kSharedOnAnyCard, shared_limit(context.device) / 2 - 1024);
    const bool fits = shared_bytes + bytes_of<T>(copies * size) <= room;
    if (fits) shared_bytes += bytes_of<T>(copies * size);
    blocks = smaller(net.samples * per_sample, wave_size(context, resident, shared_bytes));
    if (!fits) workspace = context.take<T>(blocks * copies * size);
  }

  [[nodiscard]] FH_DEVICE static PairList<T>& list() { return *shared_memory<PairList<T>>(); }

  // Stage l's activations. Their slopes lie `size` further.
  [[nodiscard]] FH_DEVICE T* stage(Index block, int l) const {
    T* at = workspace != nullptr ? workspace + block * copies * size
                                 : reinterpret_cast<T*>(&list() + 1);
    for (int before = 0; before < l; ++before) at += net.stages[before].padded * kPitch;
    return at;
  }

  // Lane 4 g + t's sum[i, j] += narrow_(4 t + i) . wide_j. All lanes take part.
  template <bool kDown>
  FH_DEVICE void multiply(Patch<T>& sum, const Factor<T, kDown>& narrow,
                          const Factor<T, kDown>& wide, int depth) const {
#ifdef FH_TENSOR_CORES
    if constexpr (sizeof(T) == 4) {
      if (in_tf32) return multiply_tf32(sum, narrow, wide, depth);
    }
#endif
    const int own = thread_index() % 4 * 4 * (kDown ? 1 : narrow.pitch);
    cuda::multiply(sum, Factor<T, kDown>{narrow.first + own, narrow.pitch}, wide, depth);
  }

  // Calls body() for each of the block's tiles that has a pair, after evaluating the network on it.
  template <class Body>
  FH_DEVICE void walk(Index block, const Body& body) const {
    const Index total = net.samples * per_sample;
    const Index begin = total / blocks * block + smaller(block, total % blocks);
    const Index end = begin + total / blocks + (block < total % blocks ? 1 : 0);
    Index row = -1;
#pragma unroll 1
    for (Index tile = begin; tile < end; ++tile) {
      __syncthreads();
      if (thread_index() < kPairs) row = list_pair(tile, row);
      __syncthreads();
      if (list().used == 0) continue;
#pragma unroll 1
      for (int l = 0; l < net.count; ++l) {
        net.stages[l].map == StageMap::kNorm ? normalise(block, l) : evaluate(block, l);
        __syncthreads();
      }
      body();
    }
  }

  // The mean of term(place) over one pair's features in a stage. Four lanes share each pair.
  template <class Term>
  FH_DEVICE static T mean_of(int width, const Term& term) {
    static_assert(kNetworkThreads == 4 * kPairs);
    T sum = 0;
    for_features(width, [&](int place, int /*feature*/) { sum += term(place); });
    sum += from_lane(sum, 1);
    return (sum + from_lane(sum, 2)) * quick_reciprocal(static_cast<T>(width));
  }

  template <class Body>
  FH_DEVICE static void for_features(int count, const Body& body) {
#pragma unroll 2
    for (int c = thread_index() % 4; c < count; c += 4) body(c * kPitch + thread_index() / 4, c);
  }

  // Calls sum(first pair, last pair, item) so that the block covers all pairs of `items` sums.
  template <class Sum>
  FH_DEVICE static void share_sums(Index items, const Sum& sum) {
    const int length = items >= kNetworkThreads ? kPairs : kPairs / 4;
#pragma unroll 1
    for (Index job = thread_index(); job < items * (kPairs / length); job += kNetworkThreads) {
      const int first = static_cast<int>(job / items) * length;
      sum(first, first + length, job % items);
    }
  }

  // out[query * stride] += term(p), with one atomic addition per run of a query's pairs.
  template <class Term>
  FH_DEVICE static void add_by_query(double* out, Index stride, int begin, int end,
                                     const Term& term) {
    const PairList<T>& pairs = list();
    T sum = 0;
#pragma unroll 4
    for (int p = begin; p < end; ++p) {
      if (pairs.factors[p] != 0) sum += term(p);
      if (p + 1 < end && pairs.queries[p + 1] == pairs.queries[p]) continue;
      if (sum != 0) atomicAdd(out + pairs.queries[p] * stride, static_cast<double>(sum));
      sum = 0;
    }
  }

 private:
  // Fills this lane's entry. `row` is its previous query, from which a graph's offsets are scanned.
  FH_DEVICE Index list_pair(Index tile, Index row) const {
    const Pairs& pairs = net.pairs;
    const int lane = thread_index();
    const Index wanted = pop_digit(tile, per_sample) * kPairs + lane;
    const Index edge = smaller(wanted, pairs.count() - 1);
    if (!pairs.offsets) {
      row = edge / pairs.sources;
    } else if (row < 0 || pairs.first_edge(row) > edge ||
               pairs.first_edge(smaller(row + 8, pairs.queries)) <= edge) {
      row = 0;
      for (Index high = pairs.queries; high - row > 1;) {
        const Index middle = (row + high) / 2;
        (pairs.first_edge(middle) <= edge ? row : high) = middle;
      }
    } else {
      while (pairs.first_edge(row + 1) <= edge) ++row;
    }
    const Index j = pairs.source(row, edge);
    const T factor = wanted == edge ? pairs.factor<T>(tile, row, j, edge) : T(0);
    list().queries[lane] = tile * pairs.queries + row;
    list().sources[lane] = tile * pairs.sources + j;
    list().edge_rows[lane] = net.edge_row(tile, edge);
    list().factors[lane] = factor;
    int used = factor != 0 ? 1 : 0;
    FH_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) used |= from_lane(used, distance);
    if (lane == 0) list().used = used;
    return row;
  }

  // Its slopes are the reciprocal of the deviation.
  FH_DEVICE void normalise(Index block, int l) const {
    const int width = static_cast<int>(net.stages[l].width);
    const T* from = stage(block, l - 1);
    T* to = stage(block, l);
    const T mean = mean_of(width, [&](int at) { return from[at]; });
    const T variance =
        mean_of(width, [&](int at) { return (from[at] - mean) * (from[at] - mean); });
    const T scale = quick_inverse_root(variance + static_cast<T>(net.stages[l].slope));
    for_features(static_cast<int>(net.stages[l].padded), [&](int at, int c) {
      to[at] = c < width ? (from[at] - mean) * scale : T(0);
      if (copies > 1) to[size + at] = scale;
    });
  }

  [[nodiscard]] FH_DEVICE Patch<T> gather_edges(int feature, int first_pair) const {
    Patch<T> z{};
    FH_UNROLL
    for (int p = 0; p < 4; ++p) {
      if (list().factors[first_pair + p] == 0) continue;
      const T* row = net.edge_values.as<T>() + list().edge_rows[first_pair + p] + feature;
      FH_UNROLL
      for (int c = 0; c < 4; ++c) {
        if (feature + c < net.stages[0].width) z.rows[c].at[p] = row[c];
      }
    }
    return z;
  }

  [[nodiscard]] FH_DEVICE Patch<T> gather(int feature, int first_pair) const {
    const Index width = net.stages[net.entry()].width;
    Patch<T> z{};
    FH_UNROLL
    for (int p = 0; p < 4; ++p) {
      if (list().factors[first_pair + p] == 0) continue;
      const T* own = net.query_part.as<T>() + list().queries[first_pair + p] * width + feature;
      const T* other = net.source_part.as<T>() + list().sources[first_pair + p] * width + feature;
      FH_UNROLL
      for (int c = 0; c < 4; ++c) {
        if (feature + c < width) z.rows[c].at[p] = own[c] + other[c];
      }
    }
    return z;
  }

  FH_DEVICE void evaluate(Index block, int l) const {
    const Stage& current = net.stages[l];
    const int outputs = static_cast<int>(current.padded);
#pragma unroll 1
    for (int first = thread_index() / 32 * 16; first < outputs; first += kWarps * 16) {
      const int feature = first + thread_index() % 4 * 4;
      const int pair = thread_index() % 32 / 4 * 4;
      const T* weight = current.weight.as<T>();
      Patch<T> z{};
      if (l <= net.entry())
        z = l == net.entry() ? gather(feature, pair) : gather_edges(feature, pair);
      if (current.map == StageMap::kScale) {
        FH_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Quad<T> input = load_quad(stage(block, l - 1) + (feature + i) * kPitch + pair);
          FH_UNROLL
          for (int p = 0; p < 4; ++p)
            z.rows[i].at[p] = input.at[p] * weight[feature + i] + weight[outputs + feature + i];
        }
      } else if (l > 0) {
        const int inputs = static_cast<int>(net.stages[l - 1].padded);
        const Quad<T> bias = load_quad(weight + inputs * outputs + feature);
        FH_UNROLL
        for (int e = 0; e < 16; ++e) z.rows[e / 4].at[e % 4] += bias.at[e / 4];
        multiply<true>(z, {weight + first, outputs}, {stage(block, l - 1) + pair, kPitch}, inputs);
      }
      T* to = stage(block, l) + feature * kPitch + pair;
      activate(z, current.activation, current.slope,
               [&](int i, const Quad<T>& values, const Quad<T>& slopes) {
                 store_quad(to + i * kPitch, values);
                 if (copies > 1) store_quad(to + size + i * kPitch, slopes);
                 return values;
               });
    }
  }
};

}  // namespace fredholm::cuda
