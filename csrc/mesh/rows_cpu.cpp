// The searches in a mesh's cells, whose rows are independent.
#include "cpu/parallel.h"
#include "mesh/locate.h"
#include "mesh/walk.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kRowsPerTask = 64;

// Workers take turns, since costly rows lie together.
template <class Args>
void each_row(const Args& args, Context& context) {
  const Index tasks = ceil_div(args.rows, kRowsPerTask);
  const int workers = count_workers(context, tasks, 1024 * args.rows);
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
      const Index end = smaller(args.rows, (task + 1) * kRowsPerTask);
      for (Index row = task * kRowsPerTask; row < end; ++row) run_row(args, row);
    }
  });
}

}  // namespace

void run(const Walk& args, Context& context) { each_row(args, context); }
void run(const Locate& args, Context& context) { each_row(args, context); }

}  // namespace fredholm::FH_ISA
