// The nearest sources of each query, by the walk in nearest.h. Queries come in k-d order, so
// neighbours in the loop find the same boxes and leaves in the cache.
//
// They also reach about equally far. So a query first collects all sources within a little more
// than its predecessor's reach and ranks them by counting, which has none of a heap's branches.
#include <cmath>

#include "cpu/parallel.h"
#include "integral/nearest.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kQueriesPerTask = 256;
constexpr Index kFewestCounted = 8, kMostCounted = 128;
constexpr double kSurplus = 1.45;  // of the volume that is searched

// Room for the sources that one query collects.
struct Collected {
  double* squares;
  double* positions;
  Index capacity;

  // Gives the square of the last one's distance, or 0 if the guess held too few or too many.
  template <class Query>
  [[nodiscard]] FH_INLINE double list(const Query& query, double guess) const {
    const Index size = query.offset()[1] - query.offset()[0];
    if (size < kFewestCounted || size > kMostCounted || !(guess > 0)) return 0;
    Index count = 0;
    Candidate bound{guess, 0};
    query.scan(bound, [&](const Candidate& source) FH_LAMBDA {
      squares[count] = source.square;
      positions[count] = source.position;
      count += source.square < bound.square ? 1 : 0;
      if (count == capacity) bound.square = -1;  // which ends the walk
    });
    if (count < size || count == capacity) return 0;
    store(squares + count, broadcast(DBL_MAX));
    double reach = 0;
    for (Index i = 0; i < count; ++i) {
      Vec<Index> ahead{};
      for (Index j = 0; j < count; j += kLanes<double>) {
        const Vec<double> others = load(squares + j);
        ahead -=
            (others < squares[i]) | ((others == squares[i]) & (load(positions + j) < positions[i]));
      }
      const Index rank = sum_lanes<Index>(ahead);
      if (rank < size) query.put(rank, positions[i]);
      reach = rank == size - 1 ? squares[i] : reach;
    }
    return reach;
  }
};

template <int kAxes>
void nearest(const Nearest& args, Context& context) {
  const Index queries = args.meshes * args.queries;
  const Index tasks = ceil_div(queries, kQueriesPerTask);
  const int workers = count_workers(context, tasks, 1024 * queries);
  const PerWorker<Candidate> heaps(context, workers, args.indices ? args.most : 0);
  const Index capacity = 3 * smaller(args.most, kMostCounted), room = capacity + kLanes<double>;
  const PerWorker<double> lists(context, workers, 2 * room);
  if (!context.ready()) return;
  const double growth = std::pow(kSurplus, 2.0 / args.dimension);

  // Workers take turns, since the absent queries, which cost nothing, lie together.
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    const Nearest own = args;  // a private copy, which the results cannot alias
    const Collected collected{lists[worker], lists[worker] + room, capacity};
    double reach = 0;
    for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
      const Index end = smaller(queries, (task + 1) * kQueriesPerTask);
      for (Index i = task * kQueriesPerTask; i < end; ++i) {
        const NearestQuery<kAxes> query(own, i);
        if (!own.indices) {
          query.count();
          continue;
        }
        reach = collected.list(query, growth * reach);
        if (reach == 0) reach = query.list({heaps[worker], 1});
      }
    }
  });
}

}  // namespace

void run(const Nearest& args, Context& context) {
  if (args.dimension == 2) return nearest<2>(args, context);
  if (args.dimension == 3) return nearest<3>(args, context);
  nearest<0>(args, context);
}

}  // namespace fredholm::FH_ISA
