// Weighted Lp distances between all pairs of two sets of vectors.
//
// For p = 1, 2 and infinity this is tiled like a matrix product. y is copied once, transposed, into
// panels of 32 or 64 vectors; SIMD vectors run across a panel, and x is broadcast. For p = 2 it is
// a matrix product, of the vectors less a common origin. The few pairs for which the expanded
// square cancels are then summed again from their differences.
#include "cpu/gemm.h"
#include "cpu/tile.h"
#include "partition/line_cpu.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kPanel = kRegisters == 32 ? 64 : 32;
constexpr Index kColumns = 256;  // of a task
constexpr Index kRows = 96;

template <class T>
__attribute__((noinline)) T exact_distance(const Distances& args, Index i, Index j) {
  return Formulas<Math<T>>::distance(line_of<T>(args, i, j), args.p);
}

template <class T, Norm kNorm>
class Tiles {
  static constexpr Index L = kLanes<T>;
  static constexpr Index kDepth =
      32768 / kPanel / sizeof(T);  // so that a panel's piece stays in L1
  static constexpr Index kPitch = tile_pitch<T>(kDepth);
  static constexpr bool kProduct = kNorm == Norm::kEuclidean;

 public:
  Tiles(const Distances& args, Context& context)
      : args_(args),
        down_(smaller(kRows, round_up(ceil_div(args.rows, context.threads), 12))),
        width_(smaller(kColumns, round_up(args.count, kPanel))),
        across_(ceil_div(args.count, width_)),
        tasks_(ceil_div(args.rows, down_) * across_),
        workers_(count_workers(context, tasks_, args.rows * args.count * args.length)),
        panels_(context.take<T>(round_up(args.count, kPanel) * args.length)),
        y_squares_(context.take<double>(args.count)),
        copies_(context, workers_, kRows * kPitch),
        sums_(context, workers_, down_ * width_) {}

  void run(const Context& context) const {
    parallel_for(context, workers_, ceil_div(args_.count, kPanel),
                 [&](int worker, Index begin, Index end) {
                   for (Index panel = begin; panel < end; ++panel)
                     pack_panel(worker, panel * kPanel);
                 });
    parallel_for(context, workers_, tasks_, [&](int worker, Index begin, Index end) {
      for (Index task = begin; task < end && !context.interrupted(); ++task) {
        block(worker, task / across_ * down_, task % across_ * width_);
      }
    });
  }

 private:
  // Copies a piece of some vectors. For the product it subtracts the origin, adds to their weighted
  // squares, and with kWeighted leaves the weights in the copy.
  template <bool kWeighted>
  void copy(T* to, const T* from, Index rows, Index k, Index depth, double* squares) const {
    if constexpr (!kProduct) return pack(to, kPitch, from + k, args_.length, rows, depth);
    const T* origin = args_.origin.as<T>() + k;
    const T* weights = args_.weights.as<T>() + k;
    for (Index i = 0; i < rows; ++i) {
      Vec<T> sum{};
      for (Index c = 0; c < depth; c += L) {
        const Index left = depth - c;
        const Vec<T> v = load(from + i * args_.length + k + c, left) - load(origin + c, left);
        const Vec<T> weighted = v * load(weights + c, left);
        sum += weighted * v;
        store(to + i * kPitch + c, kWeighted ? weighted : v);
      }
      squares[i] += sum_lanes<T>(sum);
    }
  }

  void pack_panel(int worker, Index j) const {
    const Index count = smaller(kPanel, args_.count - j);
    T* panel = panels_ + j * args_.length;
    clear(y_squares_ + j, count);
    if (count < kPanel) clear(panel, kPanel * args_.length);
    for (Index k = 0; k < args_.length; k += kDepth) {
      const Index depth = smaller(kDepth, args_.length - k);
      copy<true>(copies_[worker], args_.y_row<T>(0, j), count, k, depth, y_squares_ + j);
      transpose(panel + k * kPanel, kPanel, copies_[worker], kPitch, count, depth, kPadded);
    }
  }

  // Adds one piece to the sums or maxima of four rows by C vectors.
  template <int C>
  FH_INLINE void add_differences(T* sums, const T* x, const T* y, const T* w, Index depth) const {
    Vec<T> tile[4][C] = {};
    for (Index k = 0; k < depth; ++k) {
      FH_UNROLL
      for (int r = 0; r < 4; ++r) {
        FH_UNROLL
        for (int c = 0; c < C; ++c) {
          const Vec<T> size = Math<T>::abs(load(y + k * kPanel + c * L) - x[r * kPitch + k]);
          tile[r][c] =
              kNorm == Norm::kSum ? tile[r][c] + w[k] * size : greater<T>(tile[r][c], size);
        }
      }
    }
    FH_UNROLL
    for (int r = 0; r < 4; ++r) {
      FH_UNROLL
      for (int c = 0; c < C; ++c) {
        T* to = sums + r * width_ + c * L;
        store(to, kNorm == Norm::kSum ? load(to) + tile[r][c] : greater<T>(load(to), tile[r][c]));
      }
    }
  }

  __attribute__((noinline)) void add_piece(T* sums, const T* x, const T* y, Index rows,
                                           Index columns, Index k, Index depth) const {
    if constexpr (kProduct) {
      return gemm_into<T>(sums, width_, rows, columns, {depth, x, kPitch, 1, y, kPanel}, kAdd);
    }
    const T* w = args_.weights.as<T>() + k;
    for (Index i = 0; i < rows; i += 4, sums += 4 * width_, x += 4 * kPitch) {
      Index j = 0;
      for (; j + (kTileVectors - 1) * L < columns; j += kTileVectors * L) {
        add_differences<kTileVectors>(sums + j, x, y + j, w, depth);
      }
      for (; j < columns; j += L) add_differences<1>(sums + j, x, y + j, w, depth);
    }
  }

  void block(int worker, Index top, Index left) const {
    const Index rows = smaller(down_, args_.rows - top);
    const Index columns = smaller(width_, args_.count - left);
    T* x = copies_[worker];
    T* sums = sums_.start(worker);
    double x_squares[kRows] = {};
    clear(x + rows * kPitch, (round_up(rows, 4) - rows) * kPitch);
    for (Index k = 0; k < args_.length; k += kDepth) {
      const Index depth = smaller(kDepth, args_.length - k);
      copy<false>(x, args_.x_row<T>(top), rows, k, depth, x_squares);
      for (Index j = 0; j < columns; j += kPanel) {
        const T* y = panels_ + (left + j) * args_.length + k * kPanel;
        add_piece(sums + j, x, y, rows, smaller(kPanel, columns - j), k, depth);
      }
      if constexpr (kNorm != Norm::kLargest) sums_.tile_done(worker, k / kDepth + 1);
    }
    sums_.tile_done(worker, 0);
    for (Index i = 0; i < rows; ++i) {
      const double* totals = sums_.totals(worker) + i * width_;
      T* out = args_.out.as<T>() + (top + i) * args_.count + left;
      if constexpr (kProduct) {
        finish_squares(out, totals, x_squares[i], top + i, left, columns);
      } else {
        for (Index j = 0; j < columns; ++j) out[j] = static_cast<T>(totals[j]);
      }
    }
  }

  void finish_squares(T* out, const double* products, double own, Index i, Index left,
                      Index columns) const {
    const double* others = y_squares_ + left;
    for (Index j = 0; j < columns; ++j) {
      const double terms = own + others[j];
      const double square = terms - 2 * products[j];
      out[j] = static_cast<T>(Formulas<Math<T>>::is_accurate(square, terms) ? square : 0);
    }
    int zeros = 0;
    for (Index j = 0; j < columns; ++j) zeros += out[j] == 0 ? 1 : 0;
    for (Index j = 0; j < columns; j += L) {
      store(out + j, Math<T>::sqrt(load(out + j, columns - j)), columns - j);
    }
    for (Index j = 0; zeros > 0 && j < columns; ++j) {
      if (out[j] == 0) out[j] = exact_distance<T>(args_, i, left + j);
    }
  }

  const Distances& args_;
  Index down_, width_, across_, tasks_;
  int workers_;
  T* panels_;
  double* y_squares_;
  PerWorker<T> copies_;
  LongSums<T> sums_;
};

template <class T>
void distances(const Distances& args, Context& context) {
  if (!args.suits_tiles()) {
    return for_pairs(args, context, args.out.as<T>(),
                     [&](Index i, Index j) { return exact_distance<T>(args, i, j); });
  }
  with_norm(args.p, [&](auto code) {
    constexpr auto kNorm = static_cast<Norm>(decltype(code)::value);
    if constexpr (kNorm != Norm::kNone && kNorm != Norm::kPower) {
      const Tiles<T, kNorm> tiles(args, context);
      if (context.ready()) tiles.run(context);
    }
  });
}

}  // namespace

FH_ENTRY(Distances, distances)

}  // namespace fredholm::FH_ISA
