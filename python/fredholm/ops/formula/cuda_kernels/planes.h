// The sums of program.py over all pairs, for blocks of any length.
//
// A block owns 64 queries and walks through tiles of sources. A plane in shared memory holds one
// number for each pair of a tile. First, matrix products fill the planes with the dots. Then the
// formula replaces those by the coefficients, and further matrix products apply these to the
// sources' blocks. The products go through the blocks in chunks, so the registers do not depend on
// the length, and the formula runs once for each pair. Each tile's sums go to the totals.

constexpr int kColumns = 64;                     // of a chunk of the result
constexpr int kDepth = 128 / sizeof(T);          // of a chunk of a dot
constexpr int kPitch = kDepth + 16 / sizeof(T);  // puts neighbouring rows in different banks
constexpr int kAcross = kQueries / 4;            // threads that share sources or columns
constexpr int kDown = kThreads / kAcross;        // threads that share four queries
constexpr int kShares = kThreads / kQueries;     // threads that evaluate the formula for one query

struct alignas(16) Quad {
  T at[4];
};

struct Shared {
  T planes[kPlanes][kSources][kQueries];
  union {
    T columns[kSources][kColumns];
    T rows[kQueries + kSources][kPitch];
    T peaks[kScores + 1][kShares][kQueries];
  };
  T sources[kSources][kSourceWidth];
};

static_assert(sizeof(Shared) <= kSharedBytes);

FH_DEVICE Quad quad_at(const T& first) { return reinterpret_cast<const Quad&>(first); }

// The coefficient of a masked pair is -0, and no other is.
FH_DEVICE T marked(T coefficient, bool is_kept) { return is_kept ? coefficient + T(0) : -T(0); }
FH_DEVICE bool is_masked(T coefficient) { return coefficient == 0 && signbit(coefficient); }

// Some rows of x or y.
struct Rows {
  const T* first;
  Index width;
  int count;

  // Copies `available` numbers from `start` on, pads them with zeros, and says if any is not
  // finite.
  template <int kRows, int kWide, int kStride>
  FH_DEVICE bool stage(T (*to)[kStride], Index start, Index available) const {
    constexpr int kStep = kThreads / kWide;
    const int column = threadIdx.x % kWide, row = threadIdx.x / kWide;
    const int rows = column < available ? count : 0;
    const T* from = first + row * width + start + column;
    bool is_special = false;
#pragma unroll 8
    for (int k = 0; k < kRows; k += kStep, from += kStep * width) {
      const T value = row + k < rows ? *from : T(0);
      to[row + k][column] = value;
      is_special |= !isfinite(value);
    }
    return is_special;
  }
};

FH_DEVICE void fill_with_dot(const Arguments& args, Shared& shared, int d, const Rows& own,
                             const Rows& other) {
  constexpr int kEach = kSources / kDown;
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  T dots[kEach][4] = {};
#pragma unroll 1
  for (Index start = 0; start < args.length; start += kDepth) {
    const Index left = args.length - start;
    own.stage<kQueries, kDepth>(shared.rows, args.query_block(kQuerySlotOfDot[d]) + start, left);
    other.stage<kSources, kDepth>(shared.rows + kQueries,
                                  args.source_block(kSourceSlotOfDot[d]) + start, left);
    __syncthreads();
    const int depth = static_cast<int>(smaller(left, kDepth));
#pragma unroll 1
    for (int r = 0; r < depth; r += 4) {
      Quad a[4];
#pragma unroll
      for (int q = 0; q < 4; ++q) a[q] = quad_at(shared.rows[across + q * kAcross][r]);
#pragma unroll
      for (int s = 0; s < kEach; ++s) {
        const Quad b = quad_at(shared.rows[kQueries + down + s * kDown][r]);
#pragma unroll
        for (int e = 0; e < 16; ++e) {
          dots[s][e % 4] = fma(a[e % 4].at[e / 4], b.at[e / 4], dots[s][e % 4]);
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int e = 0; e < 4 * kEach; ++e) {
    shared.planes[d][down + e / 4 * kDown][across + e % 4 * kAcross] = dots[e / 4][e % 4];
  }
}

// One thread's four queries by eight columns of a chunk of the result.
struct Patch {
  static constexpr int kEach = kColumns / kDown;

  T sums[kEach][4] = {};

  static FH_DEVICE int query() { return threadIdx.x % kAcross * 4; }
  static FH_DEVICE int column() { return threadIdx.x / kAcross * kEach; }

  // 0 times infinity is NaN. So if the columns are not finite, masked pairs must be passed over.
  template <bool kPassesOver>
  FH_DEVICE void add(const Shared& shared, int term, int count) {
#pragma unroll(kPassesOver ? 1 : 4)
    for (int s = 0; s < count; ++s) {
      const Quad a = quad_at(shared.planes[term][s][query()]);
#pragma unroll
      for (int c = 0; c < kEach; c += 4) {
        const Quad b = quad_at(shared.columns[s][column() + c]);
#pragma unroll
        for (int e = 0; e < 16; ++e) {
          if (kPassesOver && is_masked(a.at[e % 4])) continue;
          sums[c + e / 4][e % 4] = fma(a.at[e % 4], b.at[e / 4], sums[c + e / 4][e % 4]);
        }
      }
    }
  }

  // The totals' columns are padded to whole quads of queries.
  FH_DEVICE void add_to(Total* totals, Index stride, Index columns) const {
    totals += column() * stride + query();
#pragma unroll
    for (int c = 0; c < kEach; ++c, totals += stride) {
      if (column() + c >= columns) break;
      Quad total = quad_at(*totals);
#pragma unroll
      for (int q = 0; q < 4; ++q) total.at[q] += sums[c][q];
      reinterpret_cast<Quad&>(*totals) = total;
    }
  }
};

FH_DEVICE void add_product(const Arguments& args, Shared& shared, int product, int queries,
                           const Rows& other, Total* totals) {
#pragma unroll 1
  for (Index start = 0; start < args.length; start += kColumns) {
    const Index left = args.length - start;
    const bool has_work = Patch::query() < queries && Patch::column() < left;
    Patch patch;
#pragma unroll 1
    for (int t = kFirstTermOfProduct[product]; t < kFirstTermOfProduct[product + 1]; ++t) {
      const Index block = args.source_block(kSourceSlotOfTerm[t]);
      const bool is_special = other.stage<kSources, kColumns>(shared.columns, block + start, left);
      if (__syncthreads_or(kHasMask && is_special) && kHasMask) {
        if (has_work) patch.add<true>(shared, t, other.count);
      } else if (has_work) {
        patch.add<false>(shared, t, other.count);
      }
      __syncthreads();
    }
    const Index column = args.product_column(product) + start;
    if (has_work) patch.add_to(totals + column * args.column_stride, args.column_stride, left);
  }
}

// To the highest scores of a tile. Those read no dots, and cost little beside the products.
FH_DEVICE void raise_peaks(const Arguments& args, Shared& shared, const T* uniforms,
                           const T* values, int queries, int sources, T* sums, Total* totals) {
  const int query = threadIdx.x % kQueries, share = threadIdx.x / kQueries;
  T peaks[kScores + 1];
#pragma unroll
  for (int g = 0; g < kScores; ++g) peaks[g] = sums[g];
#pragma unroll kUnroll
  for (int s = share; s < sources; s += kShares) {
    const Terms terms = of_pair(uniforms, values, shared.sources[s], nullptr);
#pragma unroll
    for (int g = 0; g < kScores; ++g) {
      if (terms.is_kept) peaks[g] = higher(peaks[g], terms.sums[g]);
    }
  }
#pragma unroll
  for (int g = 0; g < kScores; ++g) shared.peaks[g][share][query] = peaks[g];
  __syncthreads();
#pragma unroll
  for (int g = 0; g < kScores; ++g) {
#pragma unroll
    for (int k = 0; k < kShares; ++k) peaks[g] = higher(peaks[g], shared.peaks[g][k][query]);
    if (peaks[g] == sums[g]) continue;
    const T scale = raise_peak(sums, g, peaks[g]);
    if (query < queries) scale_products(args, totals + query, g, scale, share, kShares);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    fredholm_formula_sum(const Arguments args) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Task task(args, kQueries);
  const Rows own{args.query(task.sample, task.first_query), args.query_width(),
                 static_cast<int>(smaller(args.queries - task.first_query, kQueries))};
  Total* totals = args.totals_of(task.part, task.sample, task.first_query);
  const int thread = threadIdx.x, query = thread % kQueries, share = thread / kQueries;
  T uniforms[kUniforms + 1], values[kQueryValues + 1], sums[kSums + 1] = {};
#pragma unroll
  for (int g = 0; g < kScores; ++g) sums[g] = no_peak();
  of_numbers(args.numbers, uniforms);
  of_query(uniforms, own.first + smaller(query, own.count - 1) * own.width, values);

#pragma unroll 1
  for (Index j = task.first_source; j < task.end_source; j += kSources) {
    const Rows other{args.source(task.sample, j), args.source_width(),
                     static_cast<int>(smaller(task.end_source - j, kSources))};
    if (thread < other.count) {
      of_source(uniforms, other.first + thread * other.width, shared.sources[thread]);
    }
    __syncthreads();
    if (kHasMask) {
      bool is_needed = false;
#pragma unroll 1
      for (int s = share; s < other.count && !is_needed; s += kShares) {
        is_needed = may_keep(uniforms, values, shared.sources[s]);
      }
      if (!__syncthreads_or(is_needed)) continue;
    }

#pragma unroll 1
    for (int d = 0; d < kDots; ++d) fill_with_dot(args, shared, d, own, other);
    if (kDots > 0) __syncthreads();

    if (kScores > 0)
      raise_peaks(args, shared, uniforms, values, own.count, other.count, sums, totals);

    T recent[kSums + 1] = {};
#pragma unroll kUnroll
    for (int s = share; s < other.count; s += kShares) {
      T dots[kDots + 1];
#pragma unroll
      for (int d = 0; d < kDots; ++d) dots[d] = shared.planes[d][s][query];
      Terms terms = of_pair(uniforms, values, shared.sources[s], dots);
      terms.weigh(sums);
#pragma unroll
      for (int o = kScores; o < kSums; ++o) {
        if (terms.is_kept) recent[o] = joined(recent[o], terms.sums[o]);
      }
#pragma unroll
      for (int t = 0; t < kTerms; ++t) {
        const T coefficient = terms.coefficients[t];
        shared.planes[t][s][query] = kHasMask ? marked(coefficient, terms.is_kept) : coefficient;
      }
    }
#pragma unroll
    for (int o = kScores; o < kSums; ++o) sums[o] = joined(sums[o], recent[o]);
    __syncthreads();

#pragma unroll 1
    for (int w = 0; w < kProducts; ++w) add_product(args, shared, w, own.count, other, totals);
  }

#pragma unroll 1
  for (int turn = 0; turn < kShares && kSums > 0; ++turn) {
    if (share == turn && query < own.count) {
#pragma unroll
      for (int o = 0; o < kSums; ++o) {
        Total& total = totals[o * args.column_stride + query];
        total = o < kScores ? sums[o] : joined(total, sums[o]);
      }
    }
    __syncthreads();
  }
}
