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
constexpr int kVectors = 4;   // of queries at once, to hide latency
constexpr Index kStrip = 16;  // sources at once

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

  // The scaled squares from `kStrip` sources on, by all queries. kAxes is 0 for any dimension.
  // With kIsotropic, the scale is left to the profile.
  template <int kAxes, bool kIsotropic>
  __attribute__((noinline)) void square(T* __restrict out, Index first) const {
    const int axes = kAxes > 0 ? kAxes : args.dimension;
    const TilePair t = *this;
    const T* scale = args.scale.as<T>();
    for (Index q = 0; q < kTile; q += kVectors * L) {
      for (Index s = 0; s < kStrip; ++s) {
        const auto difference = [&](int a, int v) FH_LAMBDA {
          const Vec<T> gap = load(t.x + a * t.m + q + v * L) - t.y[a * t.n + first + s];
          return kIsotropic ? gap : gap * scale[a];
        };
        Vec<T> squares[kVectors];
        FH_UNROLL
        for (int v = 0; v < kVectors; ++v) squares[v] = difference(0, v) * difference(0, v);
        for (int a = 1; a < axes; ++a) {
          FH_UNROLL
          for (int v = 0; v < kVectors; ++v) squares[v] += difference(a, v) * difference(a, v);
        }
        FH_UNROLL
        for (int v = 0; v < kVectors; ++v) store(out + s * kTile + q + v * L, squares[v]);
      }
    }
  }

  template <bool kIsotropic>
  void square(T* out, Index first) const {
    if (args.dimension == 2) return square<2, kIsotropic>(out, first);
    if (args.dimension == 3) return square<3, kIsotropic>(out, first);
    square<0, kIsotropic>(out, first);
  }

  // Only at ordinary scales, where no square that matters leaves the range of T.
  [[nodiscard]] bool is_isotropic() const {
    const T* scale = args.scale.as<T>();
    bool is_same = scale[0] > T(1e-6) && scale[0] < T(1e6);
    for (int a = 1; a < args.dimension; ++a) is_same = is_same && scale[a] == scale[0];
    return is_same;
  }

  // Calls emit(place in a sources x queries tile, the profile there). In one loop with the squares,
  // the chain of dependent steps would be longer than a processor looks ahead.
  template <class Emit>
  __attribute__((noinline)) void evaluate(Emit emit) const {
    alignas(64) T squares[kStrip * kTile];
    const bool is_same = is_isotropic();
    const T scale = is_same ? *args.scale.as<T>() : T(1);
    for (Index first = 0; first < kTile; first += kStrip) {
      is_same ? square<true>(squares, first) : square<false>(squares, first);
      for (Index a = 0; a < args.dimension; ++a) prefetch(y + a * n + kTile + first);
      for (Index r = 0; r < smaller(args.rows, 16); ++r) prefetch(values + r * n + kTile + first);
      Profiles<Math<T>>::choose(args.profile, [&](auto profile) FH_LAMBDA {
        for (Index start = 0; start < kStrip * kTile; start += kVectors * L) {
          FH_UNROLL
          for (Index v = 0; v < kVectors; ++v)
            emit(first * kTile + start + v * L,
                 profile(load(squares + start + v * L), scale * scale));
        }
      });
    }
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
    gemm_into<T>(sums, kTile, args.rows, kTile, {kTile, values, n, 1, tile, kTile}, kAdd);
  }

  void add_moments(T* sums, T* tile) const {
    const T* grad = args.grad.as<T>() + mesh * args.rows * m + i;
    gemm_into<T>(tile, kTile, kTile, kTile, {args.rows, values, 1, n, grad, m}, kOverwrite);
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
        if (context.interrupted.after(added)) return;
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
