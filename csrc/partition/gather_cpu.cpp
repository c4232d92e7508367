// out[i, k] = weights[k] sum_j factors[i, j] term(x[i, k], y[j, k]): blending, and the gradients of
// distances.
//
// A task lists the factors of 64 rows that are not 0, so its cost follows their number. Each row
// then sums its list in registers. If the lists are long, pieces of y first go to L1, where all
// rows share them; otherwise y is read in place.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "partition/formulas.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kRows = 64;
constexpr Index kGroup = 64;  // vectors of y that go to L1 together
constexpr Index kGroups = 8;  // groups that are listed together

template <class T>
struct Entry {
  Index j;  // from the start of the list's range
  typename Formulas<Math<T>>::Pair pair;
};

template <class T, Norm kNorm>
struct Task {
  static constexpr Index L = kLanes<T>;
  static constexpr int kVectors = kRegisters / 4;
  static constexpr Index kPiece = kVectors * L;

  const Gather& args;
  Index top, rows, begin, end;
  Entry<T>* entries;  // `pitch` places for each row
  Index pitch;
  T* tile;
  Index cuts[kGroups + 1][kRows] = {};  // where each group starts in each row's list
  bool skipped = false;                 // whether the lists lack a scaled Euclidean pair

  // A maximum without a tie changes one number, and needs no entry.
  FH_INLINE bool add_at_place(const Gather& own, Index i, Index j, T factor) const {
    const T place = own.places.as<T>()[i * own.row_step + j * own.column_step];
    const auto k = static_cast<Index>(std::fabs(place)) - 1;
    if (k >= begin && k < end) {
      own.out.as<T>()[i * own.length + k] += factor * std::copysign(T(1), place);
    }
    return k >= 0;
  }

  // Whether the output holds anything before y[first] has its turn.
  static bool started(Index first) { return first > 0 || kNorm == Norm::kLargest; }

  // Lists the factors of y[first : first + count], reading them in their order in memory.
  Index list(Index first, Index count) {
    const Gather own = args;  // a copy, which stores to the lists cannot alias
    for (Index g = 0; g * kGroup < count; ++g) {
      Index* sizes = cuts[g + 1];
      std::memcpy(sizes, cuts[g], sizeof(cuts[g]));
      const auto visit = [&](Index i, Index j) FH_LAMBDA {
        const auto pair = Formulas<Math<T>>::pair_at(own, kNorm, top + i, first + j);
        if (pair.factor == 0) return;
        if (kNorm == Norm::kLargest && add_at_place(own, top + i, first + j, pair.factor)) return;
        if (kNorm == Norm::kEuclidean && pair.scale != 1) {
          skipped = true;
          return;
        }
        entries[i * pitch + sizes[i]++] = {j, pair};
      };
      const Index last = smaller(count, (g + 1) * kGroup);
      if (own.column_step <= own.row_step) {
        for (Index i = 0; i < rows; ++i) {
          for (Index j = g * kGroup; j < last; ++j) visit(i, j);
        }
      } else {
        for (Index j = g * kGroup; j < last; ++j) {
          for (Index i = 0; i < rows; ++i) visit(i, j);
        }
      }
    }
    Index total = 0;
    for (Index i = 0; i < rows; ++i) total += cuts[ceil_div(count, kGroup)][i];
    return total;
  }

  // Some entries of one row, and where their vectors lie: entry j at y + (j - base) * step.
  struct Run {
    const Entry<T>*first, *last;
    const T* y;
    Index base, step;
    bool adds;
  };

  template <int C>
  FH_INLINE void sum_vectors(const Run& run, Index i, Index k, Index shift, Index count) const {
    const Index at = (top + i) * args.length + k + shift;
    const auto p = static_cast<T>(args.p);
    Vec<T> x[C] = {};
    Vec<T> sums[C] = {};
    if constexpr (kNorm != Norm::kNone) {
      FH_UNROLL
      for (int c = 0; c < C; ++c) x[c] = load(args.x.as<T>() + at + c * L, count);
    }
    for (const Entry<T>* entry = run.first; entry != run.last; ++entry) {
      const T* y = run.y + (entry->j - run.base) * run.step + shift;
      const Vec<T> factor = broadcast(entry->pair.factor);
      const Vec<T> scale = broadcast(kNorm == Norm::kEuclidean ? T(1) : entry->pair.scale);
      FH_UNROLL
      for (int c = 0; c < C; ++c) {
        sums[c] = Formulas<Math<T>>::template add_term<kNorm>(sums[c], x[c], load(y + c * L, count),
                                                              factor, scale, p);
      }
    }
    T* out = args.out.as<T>() + at;
    const T* weights = args.weights.as<T>();
    FH_UNROLL
    for (int c = 0; c < C; ++c) {
      if (weights != nullptr) sums[c] *= load(weights + k + shift + c * L, count);
      store(out + c * L, run.adds ? sums[c] + load(out + c * L, count) : sums[c], count);
    }
  }

  __attribute__((noinline)) void sum_piece(const Run& run, Index i, Index k) const {
    if (run.adds && run.first == run.last) return;
    if (k + kPiece <= end) return sum_vectors<kVectors>(run, i, k, 0, L);
    for (Index shift = 0; k + shift < end; shift += L) {
      sum_vectors<1>(run, i, k, shift, end - k - shift);
    }
  }

  void sum_in_place(Index first, Index count) const {
    for (Index i = 0; i < rows; ++i) {
      const Entry<T>* list = entries + i * pitch;
      for (Index k = begin; k < end; k += kPiece) {
        sum_piece({list, list + cuts[ceil_div(count, kGroup)][i], args.y_row<T>(top + i, first) + k,
                   0, args.length, started(first)},
                  i, k);
      }
    }
  }

  void sum_from_tiles(Index first, Index count) const {
    for (Index g = 0; g * kGroup < count; ++g) {
      const Index base = g * kGroup;
      for (Index k = begin; k < end; k += kPiece) {
        pack(tile, kPiece, args.y_row<T>(0, first + base) + k, args.length,
             smaller(kGroup, count - base), smaller(kPiece, end - k));
        for (Index i = 0; i < rows; ++i) {
          const Entry<T>* list = entries + i * pitch;
          sum_piece(
              {list + cuts[g][i], list + cuts[g + 1][i], tile, base, kPiece, started(first + base)},
              i, k);
        }
      }
    }
  }

  // The pairs at extreme distances, which would cost every listed pair a further product.
  __attribute__((noinline)) void add_skipped() const {
    const T* weights = args.weights.as<T>();
    for (Index i = top; i < top + rows; ++i) {
      const T* x = args.x_row<T>(i);
      T* out = args.out.as<T>() + i * args.length;
      for (Index j = 0; j < args.count; ++j) {
        const auto [factor, scale] = Formulas<Math<T>>::pair_at(args, kNorm, i, j);
        if (factor == 0 || scale == 1) continue;
        const T* y = args.y_row<T>(i, j);
        for (Index k = begin; k < end; ++k) {
          out[k] += (x[k] - y[k]) * scale * (weights == nullptr ? T(1) : weights[k]) * factor;
        }
      }
    }
  }

  void run() {
    for (Index i = 0; i < rows && started(0); ++i) {
      clear(args.out.as<T>() + (top + i) * args.length + begin, end - begin);
    }
    for (Index first = 0; first < args.count; first += kGroups * kGroup) {
      const Index count = smaller(kGroups * kGroup, args.count - first);
      const bool shares = list(first, count) > 8 * count && args.y_step == 0;
      shares ? sum_from_tiles(first, count) : sum_in_place(first, count);
    }
    if (kNorm == Norm::kEuclidean && skipped) add_skipped();
  }
};

template <class T>
void gather(const Gather& args, Context& context) {
  constexpr Index kPiece = Task<T, Norm::kNone>::kPiece;
  const Index blocks = ceil_div(args.rows, kRows);
  const Index cuts = larger(ceil_div(context.threads, blocks), ceil_div(args.length, 2048));
  const Index span = round_up(ceil_div(args.length, cuts), kPiece);
  const Index tasks = blocks * ceil_div(args.length, span);
  const int workers = count_workers(context, tasks, args.rows * args.count * args.length);
  const Index pitch = smaller(kGroups * kGroup, args.count) + 4;
  const PerWorker<Entry<T>> entries(context, workers, smaller(kRows, args.rows) * pitch);
  const PerWorker<T> tiles(context, workers, kGroup * kPiece);
  if (!context.ready()) return;

  with_term(args, [&](auto code) {
    // Workers take turns, since neighbouring rows tend to have equally long lists.
    parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
      for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
        const Index top = task % blocks * kRows;
        const Index begin = task / blocks * span;
        Task<T, static_cast<Norm>(decltype(code)::value)>{args,
                                                          top,
                                                          smaller(kRows, args.rows - top),
                                                          begin,
                                                          smaller(args.length, begin + span),
                                                          entries[worker],
                                                          pitch,
                                                          tiles[worker]}
            .run();
      }
    });
  });
}

}  // namespace

FH_ENTRY(Gather, gather)

}  // namespace fredholm::FH_ISA
