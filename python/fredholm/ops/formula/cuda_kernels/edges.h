// The sums of program.py over the edges of a graph, with a warp for each query and part.
//
// The lanes take 32 edges for the formula. For long blocks they then take 32 columns, so that each
// source's block arrives in one piece, and pass the edges round by shuffles. A query may have
// millions of edges, so the totals are doubles. The kernel needs no shared memory, so it also sums
// over all pairs for a program that is too wide for the other two.

constexpr int kShortLength = 8;  // up to here, each lane reads the blocks of its own source

template <class Number>
FH_DEVICE Number warp_sum(Number value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = joined(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Up to 32 edges of one query. The lanes beyond `count` repeat the last one.
struct Edges {
  const Arguments& args;
  const T* own;
  Index other;  // where the row of this lane's source starts in y
  int lane, count;

  FH_DEVICE T dot(int d) const {
    const T* a = own + args.query_block(kQuerySlotOfDot[d]);
    const T* b = args.y + args.source_block(kSourceSlotOfDot[d]);
    T result = 0;
    if (args.length <= kShortLength) {
#pragma unroll 1
      for (int r = 0; r < args.length; ++r) result = fma(a[r], b[other + r], result);
      return result;
    }
#pragma unroll 1
    for (int e = 0; e < count; ++e) {
      const T* block = b + __shfl_sync(kAllLanes, other, e);
      T sum = 0;
#pragma unroll 1
      for (Index r = lane; r < args.length; r += kWarp) sum = fma(a[r], block[r], sum);
      sum = warp_sum(sum);
      if (lane == e) result = sum;
    }
    return result;
  }

  // In both forms, column r of a product stays with lane r % 32.
  FH_DEVICE void add_short_products(const Terms& terms, Total* totals) const {
#pragma unroll 1
    for (int r = 0; r < args.length; ++r) {
      T sums[kProducts + 1] = {};
#pragma unroll
      for (int t = 0; t < kTerms; ++t) {
        const T factor = args.y[other + args.source_block(kSourceSlotOfTerm[t]) + r];
        sums[kProductOfTerm[t]] = fma(terms.coefficients[t], factor, sums[kProductOfTerm[t]]);
      }
#pragma unroll
      for (int w = 0; w < kProducts; ++w) {
        const T sum = warp_sum(terms.is_kept ? sums[w] : T(0));
        if (lane == r) totals[args.product_column(w) + r] += sum;
      }
    }
  }

  FH_DEVICE void add_long_products(const Terms& terms, unsigned kept, Total* totals) const {
#pragma unroll 1
    for (Index r = lane; r - lane < args.length; r += kWarp) {
      T sums[kProducts + 1] = {};
#pragma unroll kUnroll
      for (int e = 0; e < count; ++e) {
        const T* row = args.y + __shfl_sync(kAllLanes, other, e) + smaller(r, args.length - 1);
#pragma unroll
        for (int t = 0; t < kTerms; ++t) {
          const T coefficient = __shfl_sync(kAllLanes, terms.coefficients[t], e);
          const T factor = row[args.source_block(kSourceSlotOfTerm[t])];
          T& sum = sums[kProductOfTerm[t]];
          if (kept >> e & 1) sum = fma(coefficient, factor, sum);
        }
      }
#pragma unroll
      for (int w = 0; w < kProducts; ++w) {
        if (r < args.length) totals[args.product_column(w) + r] += sums[w];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    fredholm_formula_sum(const Arguments args) {
  static_assert(kQueries * kWarp == kThreads);
  const Task task(args, kQueries);
  const Index i = task.first_query + threadIdx.x / kWarp;
  if (i >= args.queries) return;
  const int lane = threadIdx.x % kWarp;
  const T* own = args.query(task.sample, i);
  Total* totals = args.totals_of(task.part, task.sample, i);
  T uniforms[kUniforms + 1], values[kQueryValues + 1];
  of_numbers(args.numbers, uniforms);
  of_query(uniforms, own, values);
  Total sums[kSums + 1] = {};
#pragma unroll
  for (int g = 0; g < kScores; ++g) sums[g] = no_peak();

  // The host does not know a query's degree, so the parts take turns.
  const Index begin = args.offsets ? args.offsets[i] : 0;
  const Index end = args.offsets ? args.offsets[i + 1] : args.sources;
#pragma unroll 1
  for (Index first = begin + task.part * kWarp; first < end; first += args.parts * kWarp) {
    const Index edge = smaller(first + lane, end - 1);
    const T* row = args.source(task.sample, args.offsets ? args.indices[edge] : edge);
    const Edges edges{args, own, row - args.y, lane, static_cast<int>(smaller(end - first, kWarp))};
    T source[kSourceValues + 1], dots[kDots + 1];
    of_source(uniforms, row, source);
    if (kHasMask && __ballot_sync(kAllLanes, may_keep(uniforms, values, source)) == 0) continue;
#pragma unroll
    for (int d = 0; d < kDots; ++d) dots[d] = edges.dot(d);
    Terms terms = of_pair(uniforms, values, source, dots);
    terms.is_kept = terms.is_kept && lane < edges.count;
#pragma unroll
    for (int g = 0; g < kScores; ++g) {
      T peak = higher(static_cast<T>(sums[g]), terms.is_kept ? terms.sums[g] : no_peak());
#pragma unroll
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        peak = higher(peak, __shfl_xor_sync(kAllLanes, peak, distance));
      }
      if (peak != sums[g]) scale_products(args, totals, g, raise_peak(sums, g, peak), lane, kWarp);
    }
    terms.weigh(sums);
#pragma unroll
    for (int o = kScores; o < kSums; ++o) {
      if (terms.is_kept) sums[o] = joined<Total>(sums[o], terms.sums[o]);
    }
    if (kTerms == 0) continue;
    if (args.length <= kShortLength) {
      edges.add_short_products(terms, totals);
    } else {
      edges.add_long_products(terms, __ballot_sync(kAllLanes, terms.is_kept), totals);
    }
  }

#pragma unroll
  for (int o = 0; o < kSums; ++o) {
    const Total sum = o < kScores ? sums[o] : warp_sum(sums[o]);
    if (lane == 0) totals[o] = sum;
  }
}
