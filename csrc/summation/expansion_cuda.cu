// Between the points of a box and its Chebyshev polynomials, in both directions.
//
// A block takes one leaf and a few rows. The polynomials of each axis on a tile of points go to
// shared memory. A thread then sums over the points for one term, or over the terms for one point.
#include "cuda/tile.h"
#include "summation/args.h"

namespace fredholm::cuda {
namespace {

constexpr int kPoints = 64;
constexpr int kRows = 4;
constexpr int kRowPitch = kPoints + 1;  // threads with different terms read different banks

template <class T>
struct LeafKernel {
  static constexpr int kThreads = kPoints;
  static constexpr int kResident = 8;

  Expansion args;

  // Where a term's three factors start in shared memory. A missing axis has the constant.
  struct Term {
    int starts[3] = {};

    [[nodiscard]] FH_DEVICE T at(int point) const {
      const T* table = shared_memory<T>() + point;
      return table[starts[0]] * table[starts[1]] * table[starts[2]];
    }
  };

  [[nodiscard]] FH_DEVICE Term term_at(Index index) const {
    Term term;
    FH_UNROLL
    for (int a = 0; a < 3; ++a) {
      if (a >= args.dimension) break;
      const auto exponent = args.exponents.as<Index>()[index * args.dimension + a];
      term.starts[a] = (a * (args.degree + 1) + static_cast<int>(exponent)) * kRowPitch;
    }
    return term;
  }

  FH_DEVICE void fill_column(Index leaf, Index point) const {
    T* to = shared_memory<T>() + thread_index();
    for (int a = 0; a < args.dimension; ++a) {
      const T t = args.in_box<T>(leaf, point, a);
      T before = t, now = 1;
      for (int k = 0; k <= args.degree; ++k, to += kRowPitch) {
        *to = now;
        now = 2 * t * now - before;
        before = *to;
      }
    }
  }

  [[nodiscard]] Index row_groups() const { return ceil_div(args.rows, kRows); }
  [[nodiscard]] int shared_bytes() const {
    return bytes_of<T>(args.dimension * (args.degree + 1) * kRowPitch);
  }
};

template <class T>
struct MomentsKernel : LeafKernel<T> {
  FH_DEVICE void operator()(Index block) const {
    const Expansion& args = this->args;
    const Index term = pop_digit(block, ceil_div(args.terms, kPoints)) * kPoints + thread_index();
    const Index first_row = pop_digit(block, ceil_div(args.rows, kRows)) * kRows;
    const int rows = clip(args.rows - first_row, kRows);
    const Expansion::Leaf leaf = args.leaves.as<Expansion::Leaf>()[block];
    const auto own = this->term_at(smaller(term, args.terms - 1));
    T totals[kRows] = {};
    for (Index first = leaf.points.begin; first < leaf.points.end; first += kPoints) {
      const int count = clip(leaf.points.end - first, kPoints);
      __syncthreads();
      if (thread_index() < count) this->fill_column(block, first + thread_index());
      __syncthreads();
      T sums[kRows] = {};
      const T* values = args.values.as<T>() + first * args.rows + first_row;
      for (int i = 0; i < count; ++i, values += args.rows) {
        const T polynomial = own.at(i);
        FH_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (r < rows) sums[r] += polynomial * values[r];
        }
      }
      FH_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r] += sums[r];
    }
    T* out = args.coefficients.as<T>() + (leaf.box * args.rows + first_row) * args.terms;
    FH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r < rows && term < args.terms) out[r * args.terms + term] = totals[r];
    }
  }
};

// Each thread reads only the column that it has written, so none waits for another.
template <class T>
struct EvaluationKernel : LeafKernel<T> {
  FH_DEVICE void operator()(Index block) const {
    const Expansion& args = this->args;
    const Index first_row = pop_digit(block, ceil_div(args.rows, kRows)) * kRows;
    const int rows = clip(args.rows - first_row, kRows);
    const Expansion::Leaf leaf = args.leaves.as<Expansion::Leaf>()[block];
    const T* from = args.coefficients.as<T>() + (leaf.box * args.rows + first_row) * args.terms;
    for (Index i = leaf.points.begin + thread_index(); i < leaf.points.end; i += kPoints) {
      this->fill_column(block, i);
      T sums[kRows] = {};
      for (Index term = args.terms - 1; term >= 0; --term) {  // the small ones first
        const T polynomial = this->term_at(term).at(thread_index());
        FH_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (r < rows) sums[r] += polynomial * from[r * args.terms + term];
        }
      }
      FH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (r < rows) args.values.as<T>()[i * args.rows + first_row + r] += sums[r];
      }
    }
  }
};

template <class T>
void moments(const Moments& args, Context& context) {
  const MomentsKernel<T> kernel{{args}};
  const Index blocks = args.count * kernel.row_groups() * ceil_div(args.terms, kPoints);
  launch(context, kernel, blocks, kernel.shared_bytes());
}

template <class T>
void evaluation(const Evaluation& args, Context& context) {
  const EvaluationKernel<T> kernel{{args}};
  launch(context, kernel, args.count * kernel.row_groups(), kernel.shared_bytes());
}

}  // namespace

FH_ENTRY(Moments, moments)
FH_ENTRY(Evaluation, evaluation)

}  // namespace fredholm::cuda
