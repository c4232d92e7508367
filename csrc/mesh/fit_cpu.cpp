// Fits polynomials by Gram-Schmidt, one row in each lane of a vector. A card uses the twin.
//
// The design has a column for each term. Its lines are the centre, the neighbours and then the
// wanted combinations, which have no influence but follow each step.
#include "cpu/parallel.h"
#include "mesh/args.h"

namespace fredholm::FH_ISA {
namespace {

using V = Vec<double>;
constexpr int kRows = kLanes<double>;
constexpr double kTiny = 1e-300;
constexpr double kLeastPivot = 1e-8;  // near which a fit that moves with its place fades out

FH_INLINE V magnitude(V v) { return v < 0 ? -v : v; }

class Fitter {
 public:
  static Index size_of(const Fit& f) {
    return (2 + f.width + f.outputs) * f.terms + (1 + f.width) * (3 + f.outputs);
  }

  Fitter(const Fit& f, V* room)
      : f_(f),
        points_(1 + f.width),
        lines_(points_ + f.outputs),
        design_(room),
        influence_(design_ + lines_ * f.terms),
        dual_(influence_ + points_),
        blend_(dual_ + points_),
        sizes_(blend_ + points_),
        weights_(sizes_ + f.terms) {}

  void run(Index first) {
    first_ = first;
    read();
    V rest = broadcast(1.0), least = broadcast(1.0);
    for (Index j = 0; j < points_; ++j) blend_[j] = V{};
    for (Index t = 0; t < f_.terms; ++t) sizes_[t] = square_of(column(t));
    for (Index t = 0; t < f_.terms; ++t) {
      const V pivot = eliminate(t, sizes_[t]);
      least = pivot < least ? pivot : least;
      write(f_.pivots, f_.terms, t, pivot);
      if (f_.rest && factor(t, 2) != 0) rest *= 1 - blend_in(least);
    }
    if (f_.rest) write(f_.rest, 1, 0, rest);
    const V* result = f_.rest ? blend_ : weights_;
    for (Index j = 0; j < f_.width; ++j) {
      for (Index o = 0; o < f_.outputs; ++o) {
        write(f_.weights, f_.width * f_.outputs, j * f_.outputs + o, result[o * points_ + 1 + j]);
      }
    }
  }

 private:
  [[nodiscard]] V* column(Index term) const { return design_ + term * lines_; }
  [[nodiscard]] Index factor(Index term, int field) const {
    return f_.factors.as<Index>()[3 * term + field];
  }
  [[nodiscard]] Index row(int lane) const { return smaller(first_ + lane, f_.rows - 1); }

  [[nodiscard]] V lanes_of(Array array, Index stride, Index entry) const {
    V v{};
    FH_UNROLL
    for (int l = 0; l < kRows; ++l) v[l] = array.as<double>()[row(l) * stride + entry];
    return v;
  }
  [[nodiscard]] V option(Index entry) const {
    return lanes_of(f_.options, Fit::kOptions + f_.dimension, entry);
  }
  [[nodiscard]] V coordinate(Index j, Index axis) const {
    V v{};
    FH_UNROLL
    for (int l = 0; l < kRows; ++l) {
      const Index point = f_.indices.as<Index>()[row(l) * points_ + j];
      v[l] = f_.points.as<double>()[point * f_.dimension + axis];
    }
    return v;
  }
  void write(Array array, Index stride, Index entry, V v) const {
    FH_UNROLL
    for (int l = 0; l < kRows; ++l) array.as<double>()[row(l) * stride + entry] = v[l];
  }

  // Sets up the design, the influences, and the weights of the constant term.
  void read() {
    for (Index j = 0; j < points_; ++j) influence_[j] = V{};
    for (Index a = 0; a < f_.dimension; ++a) {  // the linear terms come first
      const V centre = coordinate(0, a), place = option(Fit::kOptions + a);
      for (Index j = 0; j < points_; ++j) {
        const V offset = column(a)[j] = coordinate(j, a) - centre;
        influence_[j] += (offset - place) * (offset - place);
      }
      column(a)[points_] = place;
    }
    for (Index t = f_.dimension; t < f_.terms; ++t) {
      const V *a = column(factor(t, 0)), *b = column(factor(t, 1));
      for (Index j = 0; j <= points_; ++j) column(t)[j] = a[j] * b[j];
    }

    const V softening = option(Fit::kSoftening), inverse = option(Fit::kInverseReach);
    const V gap = influence_[0], own = (1 - gap * inverse) * (1 - gap * inverse);
    V total{};
    for (Index j = 1; j < points_; ++j) {
      const V taper = 1 - influence_[j] * inverse;
      total += influence_[j] = taper * taper / (influence_[j] + softening + kTiny);
    }
    const V scale = 1 / (own + gap * total), pull = gap * scale;
    influence_[0] = own * pull * scale;
    for (Index j = 0; j < points_ * f_.outputs; ++j) weights_[j] = V{};
    if (f_.wanted) return read_wanted();
    for (Index j = 1; j < points_; ++j) weights_[j] = pull * influence_[j];
    for (Index t = 0; t < f_.terms; ++t) {
      V moment{};
      for (Index j = 1; j < points_; ++j) moment += influence_[j] * column(t)[j];
      column(t)[0] = -moment;
      for (Index j = 1; j <= points_; ++j) column(t)[j] -= pull * moment;
    }
  }

  void read_wanted() {
    const Index stride = f_.is_shared ? 0 : f_.outputs * f_.terms;
    for (Index o = 0; o < f_.outputs; ++o) {
      for (Index t = 0; t < f_.terms; ++t) {
        column(t)[points_ + o] = lanes_of(f_.wanted, stride, o * f_.terms + t);
      }
    }
  }

  [[nodiscard]] V square_of(const V* a) const {
    V sum{};
    for (Index j = 0; j < points_; ++j) sum += influence_[j] * a[j] * a[j];
    return sum;
  }

  // Adds a term's weights, and takes it out of the later ones. Gives its pivot.
  V eliminate(Index t, V size) {
    const V* own = column(t);
    const V square = square_of(own), pivot = square / (size + kTiny);
    const auto is_kept =
        (pivot > option(Fit::kTolerance)) & (static_cast<double>(t) < option(Fit::kTerms));
    const V inverse = is_kept ? 1 / (square + kTiny) : V{};
    for (Index j = 0; j < points_; ++j) dual_[j] = influence_[j] * own[j] * inverse;
    for (Index o = 0; o < f_.outputs; ++o) {
      const V share = own[points_ + o];
      for (Index j = 1; j < points_; ++j) weights_[o * points_ + j] += share * dual_[j];
    }
    Index s = t + 1;
    for (; s + 4 <= f_.terms; s += 4) project<4>(own, column(s));
    for (; s + 2 <= f_.terms; s += 2) project<2>(own, column(s));
    if (s < f_.terms) project<1>(own, column(s));
    return pivot;
  }

  template <int kColumns>
  FH_INLINE void project(const V* own, V* later) const {
    const Index lines = lines_;
    V shares[kColumns] = {};
    for (Index j = 0; j < points_; ++j) {
      FH_UNROLL
      for (int c = 0; c < kColumns; ++c) shares[c] += dual_[j] * later[c * lines + j];
    }
    for (Index j = 0; j < lines; ++j) {
      const V value = own[j];
      FH_UNROLL
      for (int c = 0; c < kColumns; ++c) later[c * lines + j] -= shares[c] * value;
    }
  }

  // Moves the result towards the weights so far, by the share that is safe. Gives that share.
  V blend_in(V least_pivot) {
    V sum{}, bound{};
    for (Index j = 1; j < points_; ++j) {
      sum += weights_[j];
      bound += magnitude(weights_[j]);
    }
    bound +=
        f_.wanted ? 1 + magnitude(sum) : magnitude(1 - sum) + kLeastPivot / (least_pivot + kTiny);
    V step = (f_.unsafe - bound) / (f_.unsafe - f_.safe);
    step = step > 0 ? (step < 1 ? step : broadcast(1.0)) : V{};
    const V share = step * step * (3 - 2 * step);
    for (Index j = 1; j < points_; ++j) {
      blend_[j] = share > 0 ? share * weights_[j] + (1 - share) * blend_[j] : blend_[j];
    }
    return share;
  }

  const Fit f_;
  Index points_, lines_, first_ = 0;
  V *design_, *influence_, *dual_, *blend_, *sizes_, *weights_;
};

}  // namespace

void run(const Fit& args, Context& context) {
  const Index tasks = ceil_div(args.rows, kRows);
  const int workers =
      count_workers(context, tasks, args.rows * args.width * args.terms * args.terms);
  const PerWorker<double> rooms(context, workers, kRows * Fitter::size_of(args));
  if (!context.ready()) return;
  parallel_for(context, workers, tasks, [&](int worker, Index begin, Index end) {
    Fitter fitter(args, reinterpret_cast<V*>(rooms[worker]));
    for (Index task = begin; task < end && !context.interrupted.after(task); ++task) {
      fitter.run(task * kRows);
    }
  });
}

}  // namespace fredholm::FH_ISA
