// The sum of a radial profile, or of one of its derivatives, over some blocks of pairs.
//
// Vectors run along up to 64 queries. Their runs of sources are short, so those are packed end to
// end into tiles. The profile's values on a tile go to L1 once, and the matrix kernel applies them
// to every channel.
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "summation/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kQueries = 64;
constexpr Index kSources = 64;
constexpr int kAtOnce = 4;  // sources, to hide the profile's latency
constexpr Index kPlane = kQueries * kSources;

template <class T>
struct Tile {
  static constexpr Index L = kLanes<T>;

  const BlockSum& args;
  T* x;       // (3, kQueries)
  T* y;       // (kSources, dimension), and room for the rest of the last kAtOnce
  T* values;  // (kSources, inputs, channels)
  T* planes;  // two of (kSources, kQueries)
  T* sums;    // (outputs, channels, kQueries)
  Index queries;
  Index sources = 0;

  template <int kAxes, bool kIsScaled, class Function>
  __attribute__((noinline)) void fill(Function function) const {
    const Tile t = *this;
    T scale[kAxes] = {};
    for (int a = 0; a < kAxes && kIsScaled; ++a) scale[a] = args.scale.as<T>()[a];
    for (Index q = 0; q < t.queries; q += L) {
      Vec<T> own[kAxes];
      FH_UNROLL
      for (int a = 0; a < kAxes; ++a) own[a] = load(t.x + a * kQueries + q);
      for (Index first = 0; first < t.sources; first += kAtOnce) {
        Vec<T> squares[kAtOnce];
        FH_UNROLL
        for (int s = 0; s < kAtOnce; ++s) {
          FH_UNROLL
          for (int a = 0; a < kAxes; ++a) {
            Vec<T> gap = own[a] - t.y[(first + s) * kAxes + a];
            if constexpr (kIsScaled) gap *= scale[a];
            squares[s] = a == 0 ? gap * gap : gap * gap + squares[s];
          }
        }
        FH_UNROLL
        for (int s = 0; s < kAtOnce; ++s)
          store(t.planes + (first + s) * kQueries + q, function(squares[s]));
      }
    }
  }

  template <int kAxes, bool kIsScaled, class Function>
  void fill_for_form(Function profile) const {
    if (args.form == Form::kValue) {
      fill<kAxes, kIsScaled>([=](Vec<T> s) FH_LAMBDA { return profile(s).value; });
    } else {
      fill<kAxes, kIsScaled>([=](Vec<T> s) FH_LAMBDA { return profile(s).derivative; });
    }
  }

  // The first plane gets the profile or its derivative.
  void evaluate() const {
    if (args.profile == BlockSum::kLaplace) {
      if (args.dimension == 2) return fill_for_form<2, false>(Laplace<Math<T>, 2>{});
      return fill_for_form<3, false>(Laplace<Math<T>, 3>{});
    }
    Profiles<Math<T>>::choose(static_cast<Profile>(args.profile), [&](auto profile) {
      if (args.dimension == 1) return fill_for_form<1, true>(profile);
      if (args.dimension == 2) return fill_for_form<2, true>(profile);
      fill_for_form<3, true>(profile);
    });
  }

  // The second plane gets function(its value, the first plane's, the gap times its factor, the
  // gap).
  template <class Function>
  void along(int axis, Function function) const {
    const Tile t = *this;
    const Index pitch = args.dimension;
    const T factor = args.factors.as<T>()[axis];
    for (Index q = 0; q < t.queries; q += L) {
      const Vec<T> own = load(t.x + axis * kQueries + q);
      for (Index s = 0; s < t.sources; ++s) {
        T* at = t.planes + s * kQueries + q;
        const Vec<T> gap = own - t.y[s * pitch + axis];
        store(at + kPlane, function(load(at + kPlane), load(at), gap * factor, gap));
      }
    }
  }

  void add_product(const T* plane, Index input, Index output) const {
    const Index channels = args.channels;
    const Factors<T> factors{sources, values + input * channels, 1, args.inputs() * channels, plane,
                             kQueries};
    gemm_into<T>(sums + output * channels * kQueries, kQueries, channels, round_up(queries, L),
                 factors, kAdd);
  }

  void add_to_sums() const {
    using V = Vec<T>;
    evaluate();
    if (args.form == Form::kValue) return add_product(planes, 0, 0);
    for (int a = 0; a < args.dimension; ++a) {
      if (args.form != Form::kSpread) {
        along(a, [](V, V slope, V scaled, V) { return slope * scaled; });
        const bool is_dipole = args.form == Form::kDipole;
        add_product(planes + kPlane, is_dipole ? a : 0, is_dipole ? 0 : a);
      } else if (a == 0) {
        along(a, [](V, V slope, V scaled, V gap) { return slope * scaled * gap; });
      } else {
        along(a, [](V sum, V slope, V scaled, V gap) { return slope * scaled * gap + sum; });
      }
    }
    if (args.form == Form::kSpread) add_product(planes + kPlane, 0, 0);
  }

  // The last query fills its vector.
  void take_queries(Index first) const {
    for (int a = 0; a < args.dimension; ++a) {
      const T* from = args.x.as<T>() + first * args.dimension + a;
      for (Index i = 0; i < round_up(queries, L); ++i)
        x[a * kQueries + i] = from[smaller(i, queries - 1) * args.dimension];
    }
  }

  // As many of the run as fit. Says how many that is.
  Index take_sources(Run run) {
    const Index count = smaller(run.size(), kSources - sources);
    const Index d = args.dimension;
    const Index width = args.inputs() * args.channels;
    std::memcpy(y + sources * d, args.y.as<T>() + run.begin * d, count * d * sizeof(T));
    std::memcpy(values + sources * width, args.values.as<T>() + run.begin * width,
                count * width * sizeof(T));
    sources += count;
    return count;
  }
};

template <class T>
void block_sum(const BlockSum& args, Context& context) {
  constexpr Index kParts = Blocks::kMostQueries / kQueries;
  const Index results = args.outputs() * args.channels;
  const Index jobs = args.blocks.count * kParts;
  const int workers = static_cast<int>(smaller(context.threads, jobs));
  const PerWorker<T> points(context, workers, 3 * (kQueries + kSources + kAtOnce));
  const PerWorker<T> values(context, workers, kSources * args.inputs() * args.channels);
  const PerWorker<T> planes(context, workers, 2 * kPlane);
  const LongSums<T> sums(context, workers, results * kQueries);
  if (!context.ready()) return;

  // Workers take turns, since the jobs differ in cost.
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    clear(points[worker], points.stride);
    clear(planes[worker], planes.stride);
    for (Index job = worker; job < jobs && !context.interrupted(); job += workers) {
      const Blocks::Task task = args.blocks.task(job % args.blocks.count);
      const Index first = task.queries.begin + job / args.blocks.count * kQueries;
      if (first >= task.queries.end) continue;
      Tile<T> tile{args,
                   points[worker],
                   points[worker] + 3 * kQueries,
                   values[worker],
                   planes[worker],
                   sums.start(worker),
                   smaller(kQueries, task.queries.end - first)};
      tile.take_queries(first);
      Index added = 0;
      for (Index index = task.runs.begin; index < task.runs.end; ++index) {
        for (Run run = args.blocks.sources(index); run.size() > 0;) {
          run.begin += tile.take_sources(run);
          if (tile.sources < kSources && index + 1 < task.runs.end) continue;
          tile.add_to_sums();
          tile.sources = 0;
          sums.tile_done(worker, ++added);
          if (context.interrupted.after(added)) return;
        }
      }
      sums.tile_done(worker, 0);
      T* out = args.out.as<T>() + first * results;
      const double* totals = sums.totals(worker);
      for (Index i = 0; i < tile.queries; ++i) {
        for (Index r = 0; r < results; ++r)
          out[i * results + r] += static_cast<T>(totals[r * kQueries + i]);
      }
    }
  });
}

}  // namespace

FH_ENTRY(BlockSum, block_sum)

}  // namespace fredholm::FH_ISA
