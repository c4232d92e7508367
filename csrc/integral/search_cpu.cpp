// The radius search. Queries come sorted by cell, so neighbours in the loop share their runs of
// sources, and the binary searches for those happen once per cell.
#include "cpu/parallel.h"
#include "integral/args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
void search(const Search& args, Context& context) {
  const int workers = count_workers(context, args.queries, 512 * args.queries);
  parallel_for(context, workers, args.queries, [&](int /*worker*/, Index begin, Index end) {
    const Search s = args;  // a private copy, which the results cannot alias
    Index bounds[9][2] = {};
    for (Index i = begin, known = -1; i < end; ++i) {
      const Index cell = s.query_cells.as<Index>()[i];
      for (int run = 0; cell != known && run < s.runs; ++run) {
        bounds[run][0] = s.first_source(cell + s.shifts[run]);
        bounds[run][1] = s.first_source(cell + s.shifts[run] + 3);
      }
      known = cell;
      s.visit<T>(i, [&](int run, int side) { return bounds[run][side]; });
    }
  });
}

}  // namespace

FH_ENTRY(Search, search)

}  // namespace fredholm::FH_ISA
