// What all the generated kernels share. cuda_source.py puts a program's sizes and tables before
// this text, and its functions and one kernel after it. NVRTC has no headers, so none is included.
//
// The sources are split into parts. `fredholm_formula_sum` adds each part into totals of its own,
// which start as 0, and `fredholm_formula_finish` adds the parts in their order. Nothing is atomic,
// so results repeat bit for bit.
#define FH_DEVICE __device__ __forceinline__

using Index = long long;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

// In the order of _Arguments in cuda.py.
struct Arguments {
  const T* x;
  const T* y;
  const Index* offsets;  // null for all pairs; with kIsOnBlocks, these are the tasks and their runs
  const Index* indices;
  Total* totals;  // (parts, samples), and then queries and columns by the two strides
  T* out;
  Index samples, queries, sources;
  Index length;  // of a block
  Index parts;
  Index span;  // the sources in a part
  Index query_stride, column_stride, sample_stride;
  T numbers[kNumbers];

  FH_DEVICE Index query_width() const { return kQueryFeatures + kQueryBlocks * length; }
  FH_DEVICE Index source_width() const { return kSourceFeatures + kSourceBlocks * length; }

  FH_DEVICE const T* query(Index sample, Index i) const {
    return x + (sample * queries + i) * query_width();
  }
  FH_DEVICE const T* source(Index sample, Index j) const {
    return y + (sample * sources + j) * source_width();
  }

  // Where a block starts in its row. Slots count only the blocks that the program reads.
  FH_DEVICE Index query_block(int slot) const {
    return kQueryFeatures + kQueryBlockIn[slot] * length;
  }
  FH_DEVICE Index source_block(int slot) const {
    return kSourceFeatures + kSourceBlockIn[slot] * length;
  }

  // Columns hold the sums and then the products, without those that are always 0.
  FH_DEVICE Total* totals_of(Index part, Index sample, Index i) const {
    return totals + (part * samples + sample) * sample_stride + i * query_stride;
  }
  FH_DEVICE Index product_column(int product) const { return kSums + product * length; }
};

// The first kScores sums are scores. Their results are their peaks, and each other result is a
// multiple of one score's shares, which shrink whenever its peak rises.
FH_DEVICE T no_peak() { return T(__longlong_as_double(0xfff0000000000000LL)); }
FH_DEVICE T higher(T a, T b) { return a > b || a != a ? a : b; }

FH_DEVICE T share_of(T score, T peak) {
  if (kIsHard) return score >= peak || score != score;
  return exp(score == peak ? T(0) : score - peak);
}

template <class Number>
FH_DEVICE Number joined(Number a, Number b) {
  return kIsHard ? (a > b ? a : b) : a + b;
}

// Moves a score's peak among the sums, and gives the factor by which its shares have shrunk.
template <class Number>
FH_DEVICE T raise_peak(Number* sums, int score, T peak) {
  const T scale = share_of(static_cast<T>(sums[score]), peak);
#pragma unroll
  for (int o = kScores; o < kSums; ++o) {
    if (kScoreOfSum[o] == score) sums[o] *= scale;
  }
  sums[score] = peak;
  return scale;
}

// Every `step`th column of the score's products.
FH_DEVICE void scale_products(const Arguments& args, Total* totals, int score, T scale, int first,
                              int step) {
#pragma unroll 1
  for (int w = 0; w < kProducts; ++w) {
#pragma unroll 1
    for (Index r = first; kScoreOfProduct[w] == score && r < args.length; r += step) {
      totals[(args.product_column(w) + r) * args.column_stride] *= scale;
    }
  }
}

// The formula's values at one pair. No array may be empty, so each has a spare entry.
struct Terms {
  bool is_kept;
  T sums[kSums + 1];
  T coefficients[kTerms + 1];

  template <class Number>
  FH_DEVICE void weigh(const Number* peaks) {
    if (kScores == 0) return;
    T shares[kScores + 1];
#pragma unroll
    for (int g = 0; g < kScores; ++g) shares[g] = share_of(sums[g], static_cast<T>(peaks[g]));
#pragma unroll
    for (int o = kScores; o < kSums; ++o) sums[o] *= shares[kScoreOfSum[o]];
#pragma unroll
    for (int t = 0; t < kTerms; ++t) coefficients[t] *= shares[kScoreOfProduct[kProductOfTerm[t]]];
  }
};

extern __shared__ __align__(16) unsigned char shared_bytes[];

FH_DEVICE Index smaller(Index a, Index b) { return a < b ? a : b; }

// A block's share of all pairs: some queries of one sample, with one part of the sources. Or a task
// of ops/blocks.py, whose sources come in several runs.
struct Task {
  Index part = 0, sample = 0, first_query, end_query, first_source, end_source;
  Index run = 0, end_run = 0;

  FH_DEVICE Task(const Arguments& args, int queries_in_block) {
    const Index block = blockIdx.x;
    if constexpr (kIsOnBlocks) {
      const Index* own = args.offsets + 4 * block;
      first_query = own[0], end_query = own[1], run = own[2], end_run = own[3];
      next_run(args);
    } else {
      const Index tiles = (args.queries + queries_in_block - 1) / queries_in_block;
      first_query = block % tiles * queries_in_block;
      end_query = args.queries;
      part = block / tiles % args.parts;
      sample = block / tiles / args.parts;
      first_source = part * args.span;
      end_source = smaller(first_source + args.span, args.sources);
    }
  }

  // Passes over a tile of sources. Afterwards there are none left only if the task is done.
  FH_DEVICE void advance(const Arguments& args, int sources_in_tile) {
    first_source += sources_in_tile;
    if (kIsOnBlocks && first_source >= end_source && run < end_run) next_run(args);
  }

  FH_DEVICE void next_run(const Arguments& args) {
    first_source = args.indices[2 * run];
    end_source = args.indices[2 * run++ + 1];
  }
};

// Correctly rounded. In float32, `/` and `sqrt` are compiled to be quicker and up to 2 ulps off.
FH_DEVICE float exact_quotient(float a, float b) { return __fdiv_rn(a, b); }
FH_DEVICE double exact_quotient(double a, double b) { return a / b; }
FH_DEVICE float exact_root(float a) { return __fsqrt_rn(a); }
FH_DEVICE double exact_root(double a) { return sqrt(a); }

// A thread for each number of the result, in the order in which the totals lie.
extern "C" __global__ void __launch_bounds__(kThreads)
    fredholm_formula_finish(const Arguments args) {
  const Index width = kOutFeatures + kOutBlocks * args.length;
  const Index item = static_cast<Index>(blockIdx.x) * kThreads + threadIdx.x;
  const Index sample = item / (args.queries * width);
  if (sample >= args.samples) return;
  const bool is_by_column = args.query_stride == 1;
  const Index i = (is_by_column ? item : item / width) % args.queries;
  const Index place = (is_by_column ? item / args.queries : item) % width;
  Index column = -1;
  int score = 0;
  if (place < kOutFeatures) {
    column = kSumOfFeature[place];
    if (kScores > 0 && column >= 0) score = kScoreOfSum[column];
  } else {
    const int product = kProductOfBlock[(place - kOutFeatures) / args.length];
    if (product >= 0) column = args.product_column(product) + (place - kOutFeatures) % args.length;
    if (kScores > 0 && product >= 0) score = kScoreOfProduct[product];
  }
  const auto peak_of = [&](Index part) {
    return static_cast<T>(args.totals_of(part, sample, i)[score * args.column_stride]);
  };
  T peak = no_peak();
  for (Index part = 0; kScores > 0 && part < args.parts; ++part) peak = higher(peak, peak_of(part));
  double total = place < kScores ? peak : 0;
  for (Index part = 0; column >= kScores && part < args.parts; ++part) {
    const double own = args.totals_of(part, sample, i)[column * args.column_stride];
    total = joined(total, kScores > 0 ? own * share_of(peak_of(part), peak) : own);
  }
  args.out[(sample * args.queries + i) * width + place] = static_cast<T>(total);
}
