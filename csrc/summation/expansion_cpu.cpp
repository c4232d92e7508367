// Between the points of a box and its Chebyshev polynomials, in both directions.
//
// The polynomials' values on a few points go to scratch memory, and the matrix kernel applies them
// to every row. Vectors run along the result: the terms for moments, and the points for values.
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "summation/args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kPoints = 32;

// The polynomials of each axis on some points. Missing axes come first, and have only the constant.
template <class T>
struct Chebyshev {
  static constexpr Index L = kLanes<T>;

  const Expansion& args;
  T* table;  // (3, degree + 1, kPoints)

  static Index size(const Expansion& args) { return 3 * (args.degree + Index{1}) * kPoints; }

  [[nodiscard]] T* row(int axis, Index exponent) const {
    return table + (axis * (args.degree + Index{1}) + exponent) * kPoints;
  }

  void fill(Index leaf, Index first, Index count) const {
    for (int axis = 0; axis < 3; ++axis) {
      const int own = axis + args.dimension - 3;
      T t[kPoints] = {};
      for (Index i = 0; i < count && own >= 0; ++i) t[i] = args.in_box<T>(leaf, first + i, own);
      for (Index i = 0; i < count; i += L) {
        Vec<T> before = load(t + i);
        Vec<T> now = broadcast(T(1));
        for (Index k = 0; k <= (own < 0 ? 0 : args.degree); ++k) {
          store(row(axis, k) + i, now);
          before = std::exchange(now, load(t + i) * now * T(2) - before);
        }
      }
    }
  }

  // Calls body(rows of the first two axes, first term, length) for each run along the last axis.
  template <class Body>
  FH_INLINE void for_runs(const Body& body) const {
    Index term = 0;
    for (Index i = 0; i <= (args.dimension == 3 ? args.degree : 0); ++i) {
      for (Index j = 0; j <= (args.dimension >= 2 ? args.degree - i : 0); ++j) {
        body(row(0, i), row(1, j), term, args.degree + 1 - i - j);
        term += args.degree + 1 - i - j;
      }
    }
  }
};

// Calls body(worker, the polynomials, the leaf, its first point, how many) for each few points.
template <class T, class Body>
void for_points(const Expansion& args, Context& context, int workers, const Body& body) {
  const PerWorker<T> tables(context, workers, Chebyshev<T>::size(args));
  if (!context.ready()) return;
  parallel_for(context, workers, args.count, [&](int worker, Index begin, Index end) {
    const Chebyshev<T> polynomials{args, tables[worker]};
    for (Index index = begin; index < end && !context.interrupted(); ++index) {
      const Expansion::Leaf leaf = args.leaves.as<Expansion::Leaf>()[index];
      for (Index first = leaf.points.begin; first < leaf.points.end; first += kPoints) {
        const Index count = smaller(kPoints, leaf.points.end - first);
        polynomials.fill(index, first, count);
        body(worker, polynomials, leaf, first, count);
      }
    }
  });
}

template <class T>
void moments(const Moments& args, Context& context) {
  constexpr Index L = kLanes<T>;
  const int workers = count_workers(context, args.count, args.count * kPoints * args.terms);
  const Index pitch = tile_pitch<T>(args.terms + L);  // a run's last vector may overhang
  const Index last_pitch = round_up(args.degree + 1, L);
  const PerWorker<T> bases(context, workers, kPoints * pitch);
  const PerWorker<T> last_axes(context, workers, kPoints * last_pitch);
  const auto add = [&](int worker, const Chebyshev<T>& polynomials, const Expansion::Leaf& leaf,
                       Index first, Index count) {
    T* basis = bases[worker];
    T* last = last_axes[worker];
    transpose<T>(last, last_pitch, polynomials.row(2, 0), kPoints, args.degree + 1, count, kPadded);
    polynomials.for_runs([=](const T* a, const T* b, Index term, Index length) FH_LAMBDA {
      for (Index k = 0; k < length; k += L) {
        for (Index i = 0; i < count; ++i)
          store(basis + i * pitch + term + k, load(last + i * last_pitch + k) * (a[i] * b[i]));
      }
    });
    const T* values = args.values.as<T>() + first * args.rows;
    T* out = args.coefficients.as<T>() + leaf.box * args.rows * args.terms;
    const bool is_started = first != leaf.points.begin;
    gemm_into<T>(out, args.terms, args.rows, args.terms,
                 {count, values, 1, args.rows, basis, pitch}, is_started);
  };
  for_points<T>(args, context, workers, add);
}

template <class T>
void evaluation(const Evaluation& args, Context& context) {
  const int workers = count_workers(context, args.count, args.count * kPoints * args.terms);
  const PerWorker<T> bases(context, workers, kPoints * args.terms);
  const auto add = [&](int worker, const Chebyshev<T>& polynomials, const Expansion::Leaf& leaf,
                       Index first, Index count) {
    T* basis = bases[worker];
    const T* last = polynomials.row(2, 0);
    polynomials.for_runs([=](const T* a, const T* b, Index term, Index length) FH_LAMBDA {
      for (Index i = 0; i < count; i += kLanes<T>) {
        const Vec<T> both = load(a + i) * load(b + i);
        for (Index k = 0; k < length; ++k)
          store(basis + (term + k) * kPoints + i, both * load(last + k * kPoints + i));
      }
    });
    const Index rows = args.rows;
    const T* coefficients = args.coefficients.as<T>() + leaf.box * rows * args.terms;
    T* out = args.values.as<T>() + first * rows;
    const Factors<T> factors{args.terms, coefficients, args.terms, 1, basis, kPoints};
    gemm(rows, count, factors, [=](Index r, Index i, Vec<T> sums) FH_LAMBDA {
      for (Index l = 0; l < smaller(kLanes<T>, count - i); ++l) out[(i + l) * rows + r] += sums[l];
    });
  };
  for_points<T>(args, context, workers, add);
}

}  // namespace

FH_ENTRY(Moments, moments)
FH_ENTRY(Evaluation, evaluation)

}  // namespace fredholm::FH_ISA
