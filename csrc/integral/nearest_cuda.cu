// The nearest sources of each query, by the walk in nearest.h, with a thread per query. Queries
// come in k-d order, so a warp walks through nearly the same boxes and its loads coincide.
//
// The heaps lie in shared memory, interleaved so that a warp's accesses to one slot do not collide.
// Those too long for it lie in the workspace, each at its query's offset.
#include "cuda/launch.h"
#include "integral/nearest.h"

namespace fredholm::cuda {
namespace {

template <int kAxes>
struct NearestKernel {
  static constexpr int kThreads = 64;
  static constexpr int kResident = 8;

  Nearest args;
  Candidate* long_heaps;  // or null

  FH_DEVICE void operator()(Index block) const {
    const Index i = block * kThreads + thread_index();
    if (i >= args.meshes * args.queries) return;
    const NearestQuery<kAxes> query(args, i);
    if (!args.indices) return query.count();
    query.list(long_heaps != nullptr
                   ? CandidateHeap{long_heaps + *query.offset(), 1}
                   : CandidateHeap{shared_memory<Candidate>() + thread_index(), kThreads});
  }
};

template <int kAxes>
void nearest(const Nearest& args, Context& context) {
  using Kernel = NearestKernel<kAxes>;
  const Index bytes = args.indices ? args.most * Kernel::kThreads * Index{sizeof(Candidate)} : 0;
  const bool fits = bytes <= kSharedDefault;
  Candidate* long_heaps = fits ? nullptr : context.take<Candidate>(args.edges);
  if (!context.ready()) return;
  launch(context, Kernel{args, long_heaps}, ceil_div(args.meshes * args.queries, Kernel::kThreads),
         fits ? static_cast<int>(bytes) : 0);
}

}  // namespace

void run(const Nearest& args, Context& context) {
  if (args.dimension == 2) return nearest<2>(args, context);
  if (args.dimension == 3) return nearest<3>(args, context);
  nearest<0>(args, context);
}

}  // namespace fredholm::cuda
