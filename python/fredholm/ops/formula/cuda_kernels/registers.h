// The sums of program.py over all pairs or some tasks, where a point's blocks fit in registers.
//
// A thread holds kOwn queries with their blocks and their sums. The sources pass through shared
// memory in tiles, with what depends on them alone already computed. All lanes read the same
// source, so one 16-byte load feeds kOwn pairs in each lane. Blocks are padded with zeros to
// kLength. After each tile the sums move to the totals, which keeps them short.

struct alignas(16) Source {
  T at[kSourceWidth];  // its blocks, and then its values

  FH_DEVICE T block(int slot, int r) const { return at[slot * kLength + r]; }
  FH_DEVICE const T* values() const { return at + kSourceSlots * kLength; }
};

static_assert(sizeof(Source) * kSources <= kSharedBytes);

FH_DEVICE T if_kept(const Terms& terms, T a, T b) { return terms.is_kept ? a : b; }

struct Query {
  T values[kQueryValues + 1];
  T blocks[kQuerySlots + 1][kLength];
  T sums[kSums + 1];
  T products[kProducts + 1][kLength];
  T settled[kScores + 1];  // the peaks to which the totals belong

  FH_DEVICE void load(const Arguments& args, const T* uniforms, const T* row) {
    of_query(uniforms, row, values);
#pragma unroll
    for (int g = 0; g < kScores; ++g) sums[g] = settled[g] = no_peak();
#pragma unroll
    for (int e = 0; e < kQuerySlots * kLength; ++e) {
      const int slot = e / kLength, r = e % kLength;
      blocks[slot][r] = r < args.length ? row[args.query_block(slot) + r] : T(0);
    }
  }

  FH_DEVICE void clear() {
#pragma unroll
    for (int o = kScores; o < kSums; ++o) sums[o] = 0;
#pragma unroll
    for (int e = 0; e < kProducts * kLength; ++e) products[e / kLength][e % kLength] = 0;
  }

  FH_DEVICE Terms terms_with(const T* uniforms, const Source& source) const {
    T dots[kDots + 1];
#pragma unroll
    for (int e = 0; e < kDots * kLength; ++e) {
      const int d = e / kLength, r = e % kLength;
      const T own = blocks[kQuerySlotOfDot[d]][r], other = source.block(kSourceSlotOfDot[d], r);
      dots[d] = r == 0 ? own * other : fma(own, other, dots[d]);
    }
    return of_pair(uniforms, values, source.values(), dots);
  }

  // With `if`, the compiler would branch for each query, and load the blocks number by number.
  FH_DEVICE void add(Terms terms, const Source& source) {
#pragma unroll
    for (int g = 0; g < kScores; ++g) {
      if (!terms.is_kept || terms.sums[g] <= sums[g]) continue;
      const T scale = raise_peak(sums, g, higher(terms.sums[g], sums[g]));
#pragma unroll
      for (int e = 0; e < kProducts * kLength; ++e) {
        if (kScoreOfProduct[e / kLength] == g) products[e / kLength][e % kLength] *= scale;
      }
    }
    terms.weigh(sums);
#pragma unroll
    for (int o = kScores; o < kSums; ++o) {
      sums[o] = if_kept(terms, joined(sums[o], terms.sums[o]), sums[o]);
    }
#pragma unroll
    for (int e = 0; e < kTerms * kLength; ++e) {
      const int t = e / kLength, r = e % kLength;
      const T factor = source.block(kSourceSlotOfTerm[t], r);
      T& sum = products[kProductOfTerm[t]][r];
      sum = if_kept(terms, fma(terms.coefficients[t], factor, sum), sum);
    }
  }

  FH_DEVICE void add_to(const Arguments& args, Total* totals) {
    T scales[kScores + 1];
#pragma unroll
    for (int g = 0; g < kScores; ++g, totals += args.column_stride) {
      scales[g] = share_of(settled[g], sums[g]);
      *totals = settled[g] = sums[g];
    }
#pragma unroll
    for (int o = kScores; o < kSums; ++o, totals += args.column_stride) {
      *totals = joined(kScores > 0 ? *totals * scales[kScoreOfSum[o]] : *totals, sums[o]);
    }
#pragma unroll
    for (int e = 0; e < kProducts * kLength; ++e) {
      if (e % kLength >= args.length) continue;
      if (kScores > 0) *totals *= scales[kScoreOfProduct[e / kLength]];
      *totals += products[e / kLength][e % kLength];
      totals += args.column_stride;
    }
  }
};

FH_DEVICE void stage(const Arguments& args, const T* uniforms, const T* rows, int count,
                     Source* tile) {
  const int thread = threadIdx.x;
  if (thread < count) {
    T* values = tile[thread].at + kSourceSlots * kLength;
    of_source(uniforms, rows + thread * args.source_width(), values);
  }
#pragma unroll
  for (int slot = 0; slot < kSourceSlots; ++slot) {
#pragma unroll 4
    for (int item = thread; item < count * kLength; item += kThreads) {
      const int s = item / kLength, r = item % kLength;
      const Index place = s * args.source_width() + args.source_block(slot) + r;
      tile[s].at[slot * kLength + r] = r < args.length ? rows[place] : T(0);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    fredholm_formula_sum(const Arguments args) {
  static_assert(kSources <= kThreads && kQueries == kOwn * kThreads);
  Source* tile = reinterpret_cast<Source*>(shared_bytes);
  Task task(args, kQueries);
  // A warp's queries are neighbours, so that a causal mask tends to hold for all of them or none.
  const Index first = task.first_query + threadIdx.x / kWarp * kWarp * kOwn + threadIdx.x % kWarp;
  T uniforms[kUniforms + 1];
  of_numbers(args.numbers, uniforms);
  Query own[kOwn];
#pragma unroll
  for (int q = 0; q < kOwn; ++q) {
    const Index i = smaller(first + q * kWarp, task.end_query - 1);
    own[q].load(args, uniforms, args.query(task.sample, i));
  }

#pragma unroll 1
  for (; task.first_source < task.end_source; task.advance(args, kSources)) {
    const Index j = task.first_source;
    const int count = static_cast<int>(smaller(task.end_source - j, kSources));
    __syncthreads();
    stage(args, uniforms, args.source(task.sample, j), count, tile);
    __syncthreads();
    if (first >= task.end_query) continue;
#pragma unroll
    for (int q = 0; q < kOwn; ++q) own[q].clear();
#pragma unroll kUnroll
    for (int s = 0; s < count; ++s) {
      const Source& source = tile[s];
      bool is_needed = false;
#pragma unroll
      for (int q = 0; q < kOwn; ++q)
        is_needed |= may_keep(uniforms, own[q].values, source.values());
      if (!is_needed) continue;
      Terms terms[kOwn];
#pragma unroll
      for (int q = 0; q < kOwn; ++q) terms[q] = own[q].terms_with(uniforms, source);
#pragma unroll
      for (int q = 0; q < kOwn; ++q) own[q].add(terms[q], source);
    }
#pragma unroll
    for (int q = 0; q < kOwn; ++q) {
      const Index i = first + q * kWarp;
      if (i < task.end_query) own[q].add_to(args, args.totals_of(task.part, task.sample, i));
    }
  }
}
