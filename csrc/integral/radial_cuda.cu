// out[r, i] = sum_j profile(|scale (x_i - y_j)|^2) values[r, j] over all pairs, or its moments.
//
// A block owns 64 queries and walks through tiles of 64 sources, with a 4 x 4 patch of pairs per
// thread: two 16-byte loads per axis then feed 48 operations. Up to four rows, and the moments, are
// summed in registers. For more rows the patches meet in shared memory and a product applies them
// to 64 rows at once. With few queries, several blocks share the sources.
#include "cuda/gemm.h"
#include "cuda/math.h"
#include "cuda/reduce.h"
#include "integral/args.h"

namespace fredholm::cuda {
namespace {

constexpr int kTile = Radial::kTile;
constexpr int kBlock = 256;
constexpr int kRecent = 8;  // tiles between moves to the totals, which keeps the sums short

// The pairs of four sources, the patch's rows, with four queries.
template <class T>
struct PairPatch {
  const Radial& args;
  Index mesh, i, j;

  [[nodiscard]] FH_DEVICE Quad<T> of_queries(Array array, Index rows, Index row) const {
    return load_quad(array.as<T>() + (mesh * rows + row) * args.pairs.queries + i);
  }
  [[nodiscard]] FH_DEVICE Quad<T> of_sources(Array array, Index rows, Index row) const {
    return load_quad(array.as<T>() + (mesh * rows + row) * args.pairs.sources + j);
  }

  // Calls body(s, q, difference) on one axis.
  template <class Body>
  FH_DEVICE void for_differences(int axis, const Body& body) const {
    const Quad<T> x = of_queries(args.x, args.dimension, axis);
    const Quad<T> y = of_sources(args.y, args.dimension, axis);
    FH_UNROLL
    for (int e = 0; e < 16; ++e) body(e / 4, e % 4, x.at[e % 4] - y.at[e / 4]);
  }

  template <bool kDerivative>
  [[nodiscard]] FH_DEVICE Patch<T> evaluate() const {
    Patch<T> k{};
#pragma unroll 1
    for (int a = 0; a < args.dimension; ++a) {
      const T scale = args.scale.as<T>()[a];
      for_differences(a, [&](int s, int q, T d) { k.rows[s].at[q] += (d * scale) * (d * scale); });
    }
    Profiles<Math<T>>::choose(args.profile, [&](auto profile) {
      FH_UNROLL
      for (int e = 0; e < 16; ++e) {
        const auto result = profile(k.rows[e / 4].at[e % 4]);
        k.rows[e / 4].at[e % 4] = kDerivative ? result.derivative.x : result.value.x;
      }
    });
    const Pairs& pairs = args.pairs;
#pragma unroll 1
    for (int a = 0; a < pairs.rank; ++a) {
      const T* queries = pairs.keys_of_queries<T>(mesh) + a * pairs.queries + i;
      const T* sources = pairs.keys_of_sources<T>(mesh) + a * pairs.sources + j;
      const Quad<T> keys[2] = {load_quad(queries), load_quad(sources)};
      const Quad<T> shares[2] = {load_quad(queries + pairs.rank * pairs.queries),
                                 load_quad(sources + pairs.rank * pairs.sources)};
      FH_UNROLL
      for (int e = 0; e < 16; ++e) {
        k.rows[e / 4].at[e % 4] *= causal_factor(keys[0].at[e % 4], keys[1].at[e / 4],
                                                 shares[0].at[e % 4] * shares[1].at[e / 4], T(1));
      }
    }
    return k;
  }
};

template <class T>
struct Plan {
  Radial args;
  Index results;  // rows of the output
  Index groups;   // blocks that share them
  Split split;
  Partials<T> partials;

  struct Task {
    Index group, part, tile, mesh;
  };

  [[nodiscard]] FH_DEVICE Task task(Index block) const {
    const Index group = pop_digit(block, groups);
    const Index part = pop_digit(block, split.parts);
    const Index tile = pop_digit(block, args.pairs.queries / kTile);
    return {group, part, tile, block};
  }

  [[nodiscard]] FH_DEVICE T* out(const Task& t, Index row) const {
    return partials[t.part] + (t.mesh * results + row) * args.pairs.queries + t.tile * kTile;
  }

  // Calls add(patch) for each tile in reach, and flush() after every few and at the end.
  template <class Add, class Flush>
  FH_DEVICE void walk(const Task& t, const Add& add, const Flush& flush) const {
    const int thread = thread_index();
    int added = 0;
#pragma unroll 1
    for (Index other = split.begin(t.part), end = split.end(t.part); other < end; ++other) {
      other = args.template next_in_reach<T>(t.mesh, t.tile, other, end);
      if (other < end) {
        add(PairPatch<T>{args, t.mesh, t.tile * kTile + thread % 16 * 4,
                         other * kTile + thread / 16 * 4});
      }
      if (++added % kRecent == 0 || other + 1 >= end) flush();
    }
  }
};

// Sums up to four rows, or both moments on up to three axes.
template <class T, bool kMoments>
struct InRegisters {
  static constexpr int kThreads = kBlock;
  static constexpr int kResident = sizeof(T) == 4 ? 2 : 1;
  static constexpr int kSums = kMoments ? 6 : 4;
  static constexpr int kShared = 4 * kSums * kBlock;

  Plan<T> plan;

  FH_DEVICE void add_rows(Quad<T> (&sums)[kSums], const PairPatch<T>& patch) const {
    const Patch<T> k = patch.template evaluate<false>();
    FH_UNROLL
    for (int r = 0; r < kSums; ++r) {
      if (r >= plan.args.rows) break;
      const Quad<T> values = patch.of_sources(plan.args.values, plan.args.rows, r);
      FH_UNROLL
      for (int e = 0; e < 16; ++e) sums[r].at[e % 4] += k.rows[e / 4].at[e % 4] * values.at[e / 4];
    }
  }

  FH_DEVICE void add_moments(Quad<T> (&sums)[kSums], const PairPatch<T>& patch,
                             int first_axis) const {
    const Radial& args = plan.args;
    Patch<T> t = patch.template evaluate<true>();
    Patch<T> dots{};
#pragma unroll 1
    for (Index r = 0; r < args.rows; ++r) {
      const Quad<T> grad = patch.of_queries(args.grad, args.rows, r);
      const Quad<T> values = patch.of_sources(args.values, args.rows, r);
      FH_UNROLL
      for (int e = 0; e < 16; ++e) dots.rows[e / 4].at[e % 4] += grad.at[e % 4] * values.at[e / 4];
    }
    FH_UNROLL
    for (int e = 0; e < 16; ++e) t.rows[e / 4].at[e % 4] *= dots.rows[e / 4].at[e % 4];
    FH_UNROLL
    for (int a = 0; a < kSums / 2; ++a) {
      if (first_axis + a >= args.dimension) break;
      patch.for_differences(first_axis + a, [&](int s, int q, T d) {
        const T term = t.rows[s].at[q] * d;
        sums[2 * a].at[q] += term;
        sums[2 * a + 1].at[q] += term * d;
      });
    }
  }

  FH_DEVICE void operator()(Index block) const {
    const auto task = plan.task(block);
    const int first_axis = 3 * static_cast<int>(task.group);
    T* totals = shared_memory<T>();  // (kSums, 16 groups of sources, 64 queries)
    Quad<T> sums[kSums] = {};
    FH_UNROLL
    for (int r = 0; r < kSums; ++r) store_quad(totals + 4 * (r * kBlock + thread_index()), sums[r]);
    plan.walk(
        task,
        [&](const PairPatch<T>& patch) {
          if constexpr (kMoments) {
            add_moments(sums, patch, first_axis);
          } else {
            add_rows(sums, patch);
          }
        },
        [&] {
          FH_UNROLL
          for (int r = 0; r < kSums; ++r) {
            add_quad(totals + 4 * (r * kBlock + thread_index()), sums[r]);
            sums[r] = {};
          }
        });
    __syncthreads();
    for (int item = thread_index(); item < kSums * kTile; item += kBlock) {
      const int r = item / kTile;
      if (kMoments ? first_axis + r / 2 >= plan.args.dimension : r >= plan.args.rows) break;
      T total = 0;
      for (int s = 0; s < 16; ++s) total += totals[(r * 16 + s) * kTile + item % kTile];
      plan.out(task, kMoments ? r % 2 * plan.args.dimension + first_axis + r / 2
                              : r)[item % kTile] = total;
    }
  }
};

// Sums 64 rows, of a number that is a multiple of 4.
template <class T>
struct ThroughShared {
  static constexpr int kThreads = kBlock;
  static constexpr int kResident = sizeof(T) == 4 ? 2 : 1;
  static constexpr int kPitch = pitch_for<T>(kTile);
  static constexpr int kShared = kTile * kPitch;

  Plan<T> plan;

  FH_DEVICE void operator()(Index block) const {
    const Radial& args = plan.args;
    const auto task = plan.task(block);
    const int down = thread_index() / 16 * 4;
    const int across = thread_index() % 16 * 4;
    const Index row = task.group * kTile + down;
    const Index m = args.pairs.queries;
    const Index n = args.pairs.sources;
    T* out = plan.out(task, row) + across;
    T* tile = shared_memory<T>();
    Patch<T> sums{};
    if (row < args.rows) {
      FH_UNROLL
      for (int r = 0; r < 4; ++r) store_quad(out + r * m, sums.rows[r]);
    }
    plan.walk(
        task,
        [&](const PairPatch<T>& patch) {
          const Patch<T> k = patch.template evaluate<false>();
          __syncthreads();
          put_patch(tile + down * kPitch + across, kPitch, k);
          __syncthreads();
          if (row >= args.rows) return;
          const T* values =
              args.values.as<T>() + (task.mesh * args.rows + row) * n + patch.j - down;
          multiply(sums, Factor<T, false, Index>{values, n}, columns_of<T>(tile, kPitch, across),
                   kTile);
        },
        [&] {
          if (row >= args.rows) return;
          FH_UNROLL
          for (int r = 0; r < 4; ++r) add_quad(out + r * m, sums.rows[r]);
          sums = {};
        });
  }
};

template <class Kernel, class T>
void start(const Radial& args, Context& context, Index results, Index groups) {
  const int shared = bytes_of<T>(Kernel::kShared);
  const Index tasks = args.meshes * (args.pairs.queries / kTile) * groups;
  const Index tiles = args.pairs.sources / kTile;
  const Split split(tiles, 4 * wave_size(context, Kernel::kResident, shared) / tasks, 4, tiles);
  const Partials<T> partials(context, args.out, args.meshes * results * args.pairs.queries,
                             split.parts);
  if (!context.ready()) return;
  launch(context, Kernel{{args, results, groups, split, partials}}, tasks * split.parts, shared);
  reduce<T>(context, {partials});
}

template <class T>
void radial(const Radial& args, Context& context) {
  if (args.grad) {
    start<InRegisters<T, true>, T>(args, context, 2 * args.dimension, ceil_div(args.dimension, 3));
  } else if (args.rows <= 4) {
    start<InRegisters<T, false>, T>(args, context, args.rows, 1);
  } else {
    start<ThroughShared<T>, T>(args, context, args.rows, ceil_div(args.rows, kTile));
  }
}

}  // namespace

FH_ENTRY(Radial, radial)

}  // namespace fredholm::cuda
