// The edge with the highest score, for each query and channel. See `Winners` in args.h.
#include "cpu/parallel.h"
#include "integral/args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
void of_query(const Winners& a, Index sample, Index first, Index end) {
  using Marks = Vec<Bits<T>>;
  const Index* sources = a.sources.as<Index>();
  const T* weights = a.weights.as<T>() + sample * a.edges;
  Index* out = a.out.as<Index>() + (sample * a.queries + a.rows.as<Index>()[first]) * a.channels;
  for (Index c = 0; c < a.channels; c += kLanes<T>) {
    Vec<T> peak{};
    Marks winner{}, source{};
    for (Index e = first; e < end; ++e) {
      if (weights[e] == 0) continue;
      const Vec<T> score =
          load(a.scores.as<T>() + (sample * a.edges + e) * a.channels + c, a.channels - c);
      const Marks own = Marks{} + static_cast<Bits<T>>(sources[e]);
      // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself
      const Marks is_nan = score != score, was_nan = peak != peak;
      const Marks ties = (score == peak) | (is_nan & was_nan);
      const Marks wins =
          (winner == 0) | (score > peak) | (is_nan & ~was_nan) | (ties & (own < source));
      peak = wins ? score : peak;
      source = wins ? own : source;
      winner = wins ? Marks{} + static_cast<Bits<T>>(e + 1) : winner;
    }
    for (Index l = 0; l < smaller(kLanes<T>, a.channels - c); ++l) out[c + l] = winner[l];
  }
}

template <class T>
void winners(const Winners& a, Context& context) {
  if (!context.ready()) return;
  const Index* rows = a.rows.as<Index>();
  const int workers = count_workers(context, a.edges, a.samples * a.edges * (a.channels + 8) * 4);
  parallel_for(context, workers, a.edges, [&](int, Index first, Index last) {
    while (first > 0 && first < last && rows[first] == rows[first - 1]) ++first;
    for (Index end = first; first < last; first = end) {
      while (end < a.edges && rows[end] == rows[first]) ++end;
      for (Index sample = 0; sample < a.samples; ++sample) of_query<T>(a, sample, first, end);
    }
  });
}

}  // namespace

FH_ENTRY(Winners, winners)

}  // namespace fredholm::FH_ISA
