// The searches in a mesh's cells, with a thread for each row.
#include "cuda/launch.h"
#include "mesh/locate.h"
#include "mesh/walk.h"

namespace fredholm::cuda {
namespace {

template <class Args>
struct RowKernel {
  static constexpr int kThreads = 64;
  static constexpr int kResident = 8;

  Args args;

  FH_DEVICE void operator()(Index block) const {
    const Index row = block * kThreads + thread_index();
    if (row < args.rows) run_row(args, row);
  }
};

template <class Args>
void each_row(const Args& args, Context& context) {
  launch(context, RowKernel<Args>{args}, ceil_div(args.rows, RowKernel<Args>::kThreads), 0);
}

}  // namespace

void run(const Walk& args, Context& context) { each_row(args, context); }
void run(const Locate& args, Context& context) { each_row(args, context); }

}  // namespace fredholm::cuda
