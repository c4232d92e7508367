// out[r, k] = sum_p in[r, p] phi_k(x_p) on scattered points, and its transpose.
//
// Per tile of 64 points, each axis's functions come from a recurrence in double precision. Their
// products are formed for one run of the last axis at a time and go straight into the matrix
// kernel, so the points-by-modes matrix never exists beyond 64 x 64 numbers.
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/families.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kPoints = 64;
constexpr Index kFunctions = 64;

// Each of these fills out[k, p] with function k at x[p].
template <class T>
void fill_waves(T* out, Family family, int modes, int order, const double* x) {
  const int stride = family == Family::kFourier ? 2 : 1;
  double turn_cos[kPoints];
  double turn_sin[kPoints];
  double cosines[kPoints];
  double sines[kPoints];
  for (Index p = 0; p < kPoints; ++p) {
    turn_cos[p] = std::cos(kPi * stride * x[p]);
    turn_sin[p] = std::sin(kPi * stride * x[p]);
    cosines[p] = 1;
    sines[p] = 0;
  }
  for (int k = 0, reached = 0; k < modes; ++k, out += kPoints) {
    const Wave<double> wave(family, k, order);
    for (; reached < wave.half_cycles; reached += stride) {
      for (Index p = 0; p < kPoints; ++p) {
        const double c = cosines[p];
        cosines[p] = c * turn_cos[p] - sines[p] * turn_sin[p];
        sines[p] = c * turn_sin[p] + sines[p] * turn_cos[p];
      }
    }
    const double* values = wave.quarter_turns % 2 == 0 ? cosines : sines;
    const double factor = wave.quarter_turns % 3 == 0 ? wave.amplitude : -wave.amplitude;
    for (Index p = 0; p < kPoints; ++p) out[p] = static_cast<T>(factor * values[p]);
  }
}

template <class T>
void fill_legendre(T* out, int modes, int order, const double* x) {
  const LegendreRecurrence<double> rule{order};
  double previous[kPoints] = {};
  double current[kPoints];
  for (double& value : current) value = rule.first();
  clear(out, smaller(order, modes) * kPoints);
  for (int k = order; k < modes; ++k) {
    const double norm = rule.norm(k);
    const double forward = rule.forward(k);
    const double backward = rule.backward(k);
    for (Index p = 0; p < kPoints; ++p) {
      const double value = current[p];
      out[k * kPoints + p] = static_cast<T>(norm * value);
      current[p] = forward * (2 * x[p] - 1) * value - backward * previous[p];
      previous[p] = value;
    }
  }
}

// The basis on one tile of points.
template <class T>
struct BasisTile {
  const Scattered& s;
  T* factors;   // each axis's (modes, kPoints), one after the other
  T* products;  // (kFunctions, kPoints)

  void evaluate(const T* points, Index count) const {
    T* out = factors;
    for (int a = 0; a < s.rank; out += s.modes[a++] * kPoints) {
      double x[kPoints] = {};
      for (Index p = 0; p < count; ++p) x[p] = points[p * s.rank + a];
      if (s.families[a] == Family::kLegendre) {
        fill_legendre(out, s.modes[a], s.orders[a], x);
      } else if (s.families[a] == Family::kWavelet) {
        for (Index i = 0; i < s.modes[a] * kPoints; ++i) {
          out[i] = wavelet_value<T>(s.wavelets[a], static_cast<int>(i / kPoints), s.orders[a],
                                    x[i % kPoints]);
        }
      } else {
        fill_waves(out, s.families[a], s.modes[a], s.orders[a], x);
      }
    }
  }

  // Returns functions first to first + count, as rows of kPoints values.
  [[nodiscard]] const T* functions(Index first, Index count) const {
    if (s.rank == 1) return factors + first * kPoints;
    const T* axes[kMaxAxes] = {factors};
    for (int a = 1; a < s.rank; ++a) axes[a] = axes[a - 1] + s.modes[a - 1] * kPoints;
    const int last = s.rank - 1;
    for (Index k = first; k < first + count;) {
      T leading[kPoints];
      for (T& value : leading) value = 1;
      Index rest = k / s.modes[last];
      for (int a = last - 1; a >= 0; rest /= s.modes[a--]) {
        const T* row = axes[a] + rest % s.modes[a] * kPoints;
        for (Index p = 0; p < kPoints; ++p) leading[p] *= row[p];
      }
      for (Index i = k % s.modes[last]; i < s.modes[last] && k < first + count; ++i, ++k) {
        for (Index p = 0; p < kPoints; p += kLanes<T>) {
          store(products + (k - first) * kPoints + p,
                load(leading + p) * load(axes[last] + i * kPoints + p));
        }
      }
    }
    return products;
  }
};

template <class T>
struct Scatter {
  const Scattered& s;
  Context& context;
  Index functions = s.functions();
  Index per_mesh = ceil_div(s.count, kPoints);
  Index operations = s.meshes * s.count * functions * (s.rows + 8);

  [[nodiscard]] PerWorker<T> basis_scratch(int workers) const {
    Index rows = kFunctions;
    for (int a = 0; a < s.rank; ++a) rows += s.modes[a];
    return {context, workers, rows * kPoints};
  }

  // Calls body(first function, functions, their values) for all the functions on one tile.
  template <class Body>
  void for_functions(T* scratch, Index mesh, Index start, Index count, const Body& body) const {
    const BasisTile<T> basis{s, scratch + kFunctions * kPoints, scratch};
    basis.evaluate(s.points.as<T>() + (mesh * s.count + start) * s.rank, count);
    for (Index k = 0; k < functions; k += kFunctions) {
      const Index size = smaller(kFunctions, functions - k);
      body(k, size, basis.functions(k, size));
    }
  }

  void expand() const {
    const int workers = count_workers(context, s.meshes * per_mesh, operations);
    const PerWorker<T> scratch = basis_scratch(workers);
    const PerWorker<T> results(context, workers, s.rows * kPoints);
    if (!context.ready()) return;
    parallel_for(context, workers, s.meshes * per_mesh, [&](int worker, Index begin, Index end) {
      T* result = results[worker];
      for (Index tile = begin; tile < end && !context.interrupted(); ++tile) {
        const Index mesh = tile / per_mesh;
        const Index start = tile % per_mesh * kPoints;
        const Index count = smaller(kPoints, s.count - start);
        const T* in = s.in.as<T>() + mesh * s.rows * functions;
        for_functions(scratch[worker], mesh, start, count, [&](Index k, Index size, const T* phi) {
          gemm_into<T>(result, kPoints, s.rows, count, {size, in + k, functions, 1, phi, kPoints},
                       k > 0);
        });
        for (Index r = 0; r < s.rows; ++r) {
          std::memcpy(s.out.as<T>() + (mesh * s.rows + r) * s.count + start, result + r * kPoints,
                      count * sizeof(T));
        }
      }
    });
  }

  // Vectors run over the rows. Workers take whole meshes if there are enough, or share each one.
  void project() const {
    const Index padded = round_up(s.rows, kLanes<T>);
    const int workers = count_workers(context, s.meshes * per_mesh, operations);
    const bool by_meshes = s.meshes % workers == 0 || s.meshes >= 8 * Index{workers};
    const PerWorker<T> scratch = basis_scratch(workers);
    const PerWorker<T> inputs(context, workers, kPoints * padded);
    const LongSums<T> sums(context, workers, functions * padded);
    if (!context.ready()) return;

    const auto add_tiles = [&](int worker, Index mesh, Index begin, Index end) {
      T* in = inputs[worker];
      T* totals = sums.start(worker);
      for (Index tile = begin; tile < end && !context.interrupted(); ++tile) {
        const Index start = tile * kPoints;
        const Index count = smaller(kPoints, s.count - start);
        transpose(in, padded, s.in.as<T>() + mesh * s.rows * s.count + start, s.count, s.rows,
                  count, kPadded);
        for_functions(scratch[worker], mesh, start, count, [&](Index k, Index size, const T* phi) {
          gemm_into<T>(totals + k * padded, padded, size, padded,
                       {count, phi, kPoints, 1, in, padded}, kAdd);
        });
        sums.tile_done(worker, end - 1 - tile);
      }
    };
    const auto write = [&](const LongSums<T>& from, Index mesh) {
      from.read(s.out.as<T>() + mesh * s.rows * functions, 0, s.rows, 1, functions, padded);
    };
    if (by_meshes) {
      return parallel_for(context, workers, s.meshes, [&](int worker, Index begin, Index end) {
        for (Index mesh = begin; mesh < end; ++mesh) {
          add_tiles(worker, mesh, 0, per_mesh);
          write(sums.only(worker), mesh);
        }
      });
    }
    for (Index mesh = 0; mesh < s.meshes; ++mesh) {
      parallel_for(context, workers, per_mesh, [&](int worker, Index begin, Index end) {
        add_tiles(worker, mesh, begin, end);
      });
      write(sums, mesh);
    }
  }
};

template <class T>
void scattered(const Scattered& s, Context& context) {
  const Scatter<T> scatter{s, context};
  s.expand ? scatter.expand() : scatter.project();
}

}  // namespace

FH_ENTRY(Scattered, scattered)

}  // namespace fredholm::FH_ISA
