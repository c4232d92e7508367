// The nearest sources of each query, by the walk in nearest.h. Queries come in k-d order, so
// neighbours in the loop find the same boxes and leaves in the cache.
#include "cpu/parallel.h"
#include "integral/nearest.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kQueriesPerTask = 256;

template <int kAxes>
void nearest(const Nearest& args, Context& context) {
  const Index queries = args.meshes * args.queries;
  const Index tasks = ceil_div(queries, kQueriesPerTask);
  const int workers = count_workers(context, tasks, 1024 * queries);
  const PerWorker<Candidate> heaps(context, workers, args.indices ? args.most : 0);
  if (!context.ready()) return;

  // Workers take turns, since the absent queries, which cost nothing, lie together.
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    const Nearest own = args;  // a private copy, which the results cannot alias
    for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
      const Index end = smaller(queries, (task + 1) * kQueriesPerTask);
      for (Index i = task * kQueriesPerTask; i < end; ++i) {
        const NearestQuery<kAxes> query(own, i);
        own.indices ? query.list({heaps[worker], 1}) : query.count();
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
