// From the moments of source boxes to the expansions of the query boxes that lie apart from them.
//
// A worker takes some neighbouring parents, whose boxes stay in its cache. For each offset it lists
// the pairs of boxes, and all their channels are the rows of one matrix product. The rows are read
// and added to where they lie, so nothing is gathered.
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "summation/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kRowsOfJob = 1024;

template <class T>
struct Row {
  const T* from;
  T* to;
};

// Adds kVectors vectors of the product, from `first` on, to rows that fill whole register tiles.
template <class T, int kVectors>
__attribute__((noinline)) void add_panel(const Row<T>* rows, Index count, const T* matrix,
                                         Translation::Matrix shape, Index first) {
  constexpr Index L = kLanes<T>;
  for (const Row<T>* row = rows; row < rows + count; row += kTileRows) {
    Vec<T> sums[kTileRows][kVectors] = {};
    const T* right = matrix + first;
    for (Index k = 0; k < shape.rows; ++k, right += shape.columns) {
      Vec<T> factors[kVectors];
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v) factors[v] = load(right + v * L);
      FH_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Vec<T> left = broadcast(row[r].from[k]);
        FH_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += left * factors[v];
      }
    }
    FH_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        T* to = row[r].to + first + v * L;
        const Index left = v + 1 < kVectors ? L : shape.columns - first - v * L;
        store(to, load(to, left) + sums[r][v], left);
      }
    }
  }
}

template <class T>
void add_product(const Row<T>* rows, Index count, const T* matrix, Translation::Matrix shape) {
  Index vectors = ceil_div(shape.columns, kLanes<T>);
  for (Index first = 0, panels = ceil_div(vectors, kTileVectors); panels > 0; --panels) {
    const Index width = ceil_div(vectors, panels);
    if (width == 1) add_panel<T, 1>(rows, count, matrix, shape, first);
    if (width == 2) add_panel<T, 2>(rows, count, matrix, shape, first);
    if constexpr (kTileVectors == 4) {
      if (width == 3) add_panel<T, 3>(rows, count, matrix, shape, first);
      if (width == 4) add_panel<T, 4>(rows, count, matrix, shape, first);
    }
    first += width * kLanes<T>;
    vectors -= width;
  }
}

Index power(Index base, int exponent) {
  return exponent == 0 ? 1 : base * power(base, exponent - 1);
}

// Lists the rows of one offset, and says how many there are.
template <class T>
Index list_rows(const Translation& args, Run parents, Index offset, Row<T>* rows) {
  const Index children = power(2, args.dimension);
  const Index partners = power(3, args.dimension);
  Index count = 0;
  for (Index child = 0; child < children; ++child) {
    const auto route = args.routes.as<Translation::Route>()[offset * children + child];
    for (Index parent = parents.begin; parent < parents.end && route.partner >= 0; ++parent) {
      const Index query = args.query_children.as<Index>()[parent * children + child];
      const Index partner = args.partners.as<Index>()[parent * partners + route.partner];
      if (query < 0 || partner < 0) continue;
      const Index source = args.source_children.as<Index>()[partner * children + route.child];
      for (Index c = 0; c < args.channels && source >= 0; ++c) {
        rows[count++] = {
            args.moments.as<T>() + (source * args.channels + c) * args.moment_width,
            args.expansions.as<T>() + (query * args.channels + c) * args.expansion_width};
      }
    }
  }
  return count;
}

template <class T>
void translation(const Translation& args, Context& context) {
  const Index rows_each = power(2, args.dimension) * args.channels;
  const Index each =
      larger(1, smaller(kRowsOfJob / rows_each, ceil_div(args.parents, context.threads)));
  const Index jobs = ceil_div(args.parents, each);
  const int workers = static_cast<int>(smaller(context.threads, jobs));
  const PerWorker<Row<T>> lists(context, workers, each * rows_each + kTileRows);
  const PerWorker<T> spare(context, workers,
                           args.expansion_width);  // for the rows that fill a tile
  if (!context.ready()) return;

  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    Row<T>* rows = lists[worker];
    clear(spare[worker], spare.stride);
    for (Index job = worker; job < jobs && !context.interrupted(); job += workers) {
      const Run parents{job * each, smaller(args.parents, (job + 1) * each)};
      for (Index offset = 0; offset < power(7, args.dimension); ++offset) {
        const auto shape = args.places.as<Translation::Matrix>()[offset];
        if (shape.rows == 0) continue;
        Index count = list_rows(args, parents, offset, rows);
        for (; count % kTileRows != 0; ++count) rows[count] = {rows[0].from, spare[worker]};
        add_product(rows, count, args.matrices.as<T>() + shape.start, shape);
      }
    }
  });
}

}  // namespace

FH_ENTRY(Translation, translation)

}  // namespace fredholm::FH_ISA
