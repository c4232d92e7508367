// The radius search. Queries come sorted by cell, so neighbours in the loop share their runs of
// sources, and the binary searches for those happen once per cell.
#include "cpu/parallel.h"
#include "integral/args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
void search(const Search& args, Context& context) {
  const int workers = count_workers(context, args.queries, 512 * args.queries);
  constexpr Index kTurn = 128;  // workers take turns, since the queries of a cluster lie together
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    const Search s = args;  // a private copy, which the results cannot alias
    Index bounds[9][2] = {};
    for (Index first = worker * kTurn, known = -1; first < s.queries && !context.interrupted();
         first += workers * kTurn) {
      for (Index i = first; i < smaller(first + kTurn, s.queries); ++i) {
        const Index cell = s.query_cells.as<Index>()[i];
        for (int run = 0; cell != known && run < s.runs; ++run) {
          bounds[run][0] = s.first_source(cell + s.shifts[run]);
          bounds[run][1] = s.first_source(cell + s.shifts[run] + 3);
        }
        known = cell;
        s.visit<T>(i, [&](int run, int side) { return bounds[run][side]; });
      }
    }
  });
}

}  // namespace

FH_ENTRY(Search, search)

}  // namespace fredholm::FH_ISA
