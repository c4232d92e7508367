// The radius search, with a thread per query. Queries come sorted by cell, so a warp walks through
// the same few runs of sources and its loads coincide.
#include "cuda/launch.h"
#include "integral/args.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct SearchKernel {
  static constexpr int kThreads = 128;
  static constexpr int kResident = 4;

  Search s;

  FH_DEVICE void operator()(Index block) const {
    const Index i = block * kThreads + thread_index();
    if (i >= s.queries) return;
    const Index cell = s.query_cells.as<Index>()[i];
    s.visit<T>(i,
               [&](int run, int side) { return s.first_source(cell + s.shifts[run] + 3 * side); });
  }
};

template <class T>
void search(const Search& s, Context& context) {
  launch(context, SearchKernel<T>{s}, ceil_div(s.queries, SearchKernel<T>::kThreads), 0);
}

}  // namespace

FH_ENTRY(Search, search)

}  // namespace fredholm::cuda
