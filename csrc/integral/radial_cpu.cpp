// out[r, i] = sum_j profile(|scale (x_i - y_j)|^2) values[r, j] over all pairs, or its moments.
//
// Vectors run along the queries. The kernel's values on 64 sources by 64 queries go to L1 once, and
// the matrix kernel applies them to every row. Differences are taken before scaling and squaring,
// so points far from the origin lose nothing.
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "integral/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kTile = Radial::kTile;
constexpr int kVectors = 4;  // of queries at once, to hide the profile's latency

template <class T>
struct TilePair {
  static constexpr Index L = kLanes<T>;

  const Radial& args;
  Index mesh, i, j;  // the first query and source
  Index m = args.pairs.queries;
  Index n = args.pairs.sources;
  const T* x = args.x.as<T>() + mesh * args.dimension * m + i;
  const T* y = args.y.as<T>() + mesh * args.dimension * n + j;
  const T* values = args.values.as<T>() + mesh * args.rows * n + j;

  // Calls emit(place in a sources x queries tile, the profile there). kAxes is 0 for any dimension.
  template <int kAxes, class Function, class Emit>
  __attribute__((noinline)) void evaluate(Function profile, Emit emit) const {
    const int axes = kAxes > 0 ? kAxes : args.dimension;
    const TilePair t = *this;
    const T* scale = args.scale.as<T>();
    for (Index q = 0; q < kTile; q += kVectors * L) {
      for (Index s = 0; s < kTile; ++s) {
        const auto difference = [&](int a, int v) FH_LAMBDA {
          return (load(t.x + a * t.m + q + v * L) - t.y[a * t.n + s]) * scale[a];
        };
        Vec<T> squares[kVectors];
        FH_UNROLL
        for (int v = 0; v < kVectors; ++v) squares[v] = difference(0, v) * difference(0, v);
        for (int a = 1; a < axes; ++a) {
          FH_UNROLL
          for (int v = 0; v < kVectors; ++v) squares[v] += difference(a, v) * difference(a, v);
        }
        FH_UNROLL
        for (int v = 0; v < kVectors; ++v) emit(s * kTile + q + v * L, profile(squares[v]));
      }
    }
  }

  template <class Emit>
  void evaluate(const Emit& emit) const {
    Profiles<Math<T>>::choose(args.profile, [&](auto profile) {
      if (args.dimension == 2) return evaluate<2>(profile, emit);
      if (args.dimension == 3) return evaluate<3>(profile, emit);
      evaluate<0>(profile, emit);
    });
  }

  void apply_causal_factors(T* tile) const {
    const Index rank = args.pairs.rank;
    for (Index a = 0; a < rank; ++a) {
      const T* queries = args.pairs.keys_of_queries<T>(mesh) + a * m + i;
      const T* sources = args.pairs.keys_of_sources<T>(mesh) + a * n + j;
      for (Index q = 0; q < kTile; q += L) {
        const Vec<T> key = load(queries + q);
        const Vec<T> share = load(queries + rank * m + q);
        for (Index s = 0; s < kTile; ++s) {
          const Vec<T> factor = causal_factor(key, broadcast(sources[s]),
                                              share * sources[rank * n + s], broadcast(T(1)));
          store(tile + s * kTile + q, factor * load(tile + s * kTile + q));
        }
      }
    }
  }

  void add_products(T* sums, T* tile) const {
    evaluate([=](Index at, Activated<Vec<T>> k) FH_LAMBDA { store(tile + at, k.value); });
    apply_causal_factors(tile);
    gemm_into<T>(sums, kTile, args.rows, kTile, {kTile, values, n, 1, tile, kTile}, true);
  }

  void add_moments(T* sums, T* tile) const {
    const T* grad = args.grad.as<T>() + mesh * args.rows * m + i;
    gemm_into<T>(tile, kTile, kTile, kTile, {args.rows, values, 1, n, grad, m}, false);
    evaluate([=](Index at, Activated<Vec<T>> k)
                 FH_LAMBDA { store(tile + at, k.derivative * load(tile + at)); });
    apply_causal_factors(tile);
    for (Index a = 0; a < args.dimension; ++a) {
      for (Index q = 0; q < kTile; q += kVectors * L) {
        Vec<T> first[kVectors] = {};
        Vec<T> second[kVectors] = {};
        for (Index s = 0; s < kTile; ++s) {
          FH_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vec<T> d = load(x + a * m + q + v * L) - y[a * n + s];
            const Vec<T> term = load(tile + s * kTile + q + v * L) * d;
            first[v] += term;
            second[v] += term * d;
          }
        }
        FH_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          T* to = sums + a * kTile + q + v * L;
          store(to, load(to) + first[v]);
          store(to + args.dimension * kTile, load(to + args.dimension * kTile) + second[v]);
        }
      }
    }
  }
};

template <class T>
void radial(const Radial& args, Context& context) {
  const Index m = args.pairs.queries;
  const Index per_mesh = m / kTile;
  const Index source_tiles = args.pairs.sources / kTile;
  const Index tasks = args.meshes * per_mesh;
  const Index results = args.grad ? Index{2} * args.dimension : args.rows;
  const int workers =
      count_workers(context, tasks, args.meshes * args.pairs.count() * (args.rows + 20));
  const PerWorker<T> tiles(context, workers, kTile * kTile);
  const LongSums<T> sums(context, workers, results * kTile);
  if (!context.ready()) return;

  // Workers take turns, since the tiles of a causal sum grow in cost.
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
      const Index mesh = task / per_mesh;
      const Index own = task % per_mesh;
      T* recent = sums.start(worker);
      Index added = 0;
      for (Index other = 0; other < source_tiles; ++other) {
        other = args.next_in_reach<T>(mesh, own, other, source_tiles);
        if (other >= source_tiles) break;
        const TilePair<T> pair{args, mesh, own * kTile, other * kTile};
        args.grad ? pair.add_moments(recent, tiles[worker])
                  : pair.add_products(recent, tiles[worker]);
        sums.tile_done(worker, ++added);
      }
      sums.tile_done(worker, 0);
      for (Index r = 0; r < results; ++r) {
        T* out = args.out.as<T>() + (mesh * results + r) * m + own * kTile;
        sums.only(worker).read(out, r * kTile, 1, 0, kTile, 1);
      }
    }
  });
}

}  // namespace

FH_ENTRY(Radial, radial)

}  // namespace fredholm::FH_ISA
