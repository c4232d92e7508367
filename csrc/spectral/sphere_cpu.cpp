// The sums along the meridians. See sphere_args.h.
//
// A task takes some planes and a vector's worth of orders, so that it reads and writes whole cache
// lines on both sides. It transposes them to run vectors over the planes, and folds the two
// hemispheres. Each order is then two matrix products, for the even and the odd functions, with a
// table that the recurrence has just left in L1.
#include "cpu/caches.h"
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/sphere_args.h"

namespace fredholm::FH_ISA {
namespace {

// table[l - m, j] = P_lm(z_j)
template <class T>
void tabulate(const Meridians& s, Index m, T* table, Index pitch) {
  constexpr int kAtOnce = 4;  // chains of the recurrence in flight
  constexpr Index kStep = kLanes<double>;
  // Subnormal numbers would slow the products down.
  constexpr double kNegligible = sizeof(T) == 4 ? 1e-18 : 1e-100;
  using Rounded [[gnu::vector_size(kStep * sizeof(T))]] = T;
  for (Index j = 0; j < s.half(); j += kAtOnce * kStep) {
    Vec<double> z[kAtOnce], current[kAtOnce], previous[kAtOnce] = {};
    FH_UNROLL
    for (int v = 0; v < kAtOnce; ++v) {
      z[v] = load(s.heights.as<double>() + j + v * kStep);
      current[v] = load(s.seeds.as<double>() + m * s.padded_half() + j + v * kStep);
    }
    const double* step = s.steps_of(m);
    T* row = table + j;
    for (Index left = s.degree - m; left > 0; --left, step += 2, row += pitch) {
      const double forward = step[0], backward = step[1];
      FH_UNROLL
      for (int v = 0; v < kAtOnce; ++v) {
        const Vec<double> value = current[v];
        const auto rounded = __builtin_convertvector(
            Math<double>::abs(value) < kNegligible ? Vec<double>{} : value, Rounded);
        std::memcpy(row + v * kStep, &rounded, sizeof rounded);
        current[v] = (forward * z[v]) * value - backward * previous[v];
        previous[v] = value;
      }
    }
  }
}

// A row of scratch belongs to a latitude or a degree, and holds (orders, 2, width).
template <class T>
struct Task {
  static constexpr Index L = kLanes<T>;

  const Meridians& s;
  Index width, row, table_pitch;
  T *even, *odd, *by_degree, *table;
  Index plane, planes, first, orders;

  // Calls body(real part, imaginary part, turn) for each vector of one latitude's row.
  template <class Body>
  FH_INLINE void for_waves(Index j, const Body& body) const {
    for (Index i = 0; i < orders; ++i) {
      const T* from = s.turns.as<T>() + 4 * (first + i);
      const T turn[4] = {from[0], from[1], from[2], from[3]};
      for (Index p = 0; p < planes; p += L) {
        const Index at = j * row + 2 * i * width + p;
        body(at, at + width, turn);
      }
    }
  }

  void fetch_waves(Index j) const {
    for (Index p = 0; p < planes && j < s.half(); ++p) {
      prefetch_row(s.wave<T>(plane + p, j, first), 2 * orders + 1);
      prefetch_row(s.wave<T>(plane + p, s.latitudes - 1 - j, first), 2 * orders + 1);
    }
  }

  void take_waves() const {
    const Index stride = 2 * s.latitudes * s.pitch;
    for (Index j = 0; j < s.half(); ++j) {
      const Index image = s.latitudes - 1 - j;
      fetch_waves(j + 1);
      transpose(even + j * row, width, s.wave<T>(plane, j, first), stride, planes, 2 * orders,
                kPadded);
      if (image == j) {
        clear(odd + j * row, 2 * orders * width);
      } else {
        transpose(odd + j * row, width, s.wave<T>(plane, image, first), stride, planes, 2 * orders,
                  kPadded);
      }
      for_waves(j, [&](Index real, Index imaginary, const T* turn) FH_LAMBDA {
        const auto turned = [&](T* to, Vec<T> a, Vec<T> b) FH_LAMBDA {
          store(to + real, turn[0] * a + turn[1] * b);
          store(to + imaginary, turn[2] * a + turn[3] * b);
        };
        const Vec<T> a = load(even + real), b = load(even + imaginary);
        const Vec<T> c = load(odd + real), d = load(odd + imaginary);
        turned(even, a + c, b + d);
        turned(odd, a - c, b - d);
      });
    }
  }

  void give_waves() const {
    const Index stride = 2 * s.latitudes * s.pitch;
    for (Index j = 0; j < s.half(); ++j) {
      fetch_waves(j + 1);
      for_waves(j, [&](Index real, Index imaginary, const T* turn) FH_LAMBDA {
        const auto turned = [&](T* to, Vec<T> a, Vec<T> b) FH_LAMBDA {
          store(to + real, turn[0] * a + turn[2] * b);
          store(to + imaginary, turn[1] * a + turn[3] * b);
        };
        const Vec<T> a = load(even + real), b = load(even + imaginary);
        const Vec<T> c = load(odd + real), d = load(odd + imaginary);
        turned(even, a + c, b + d);
        turned(odd, a - c, b - d);
      });
      const auto give = [&](const T* from, Index latitude) {
        transpose(s.wave<T>(plane, latitude, first), stride, from + j * row, width, 2 * orders,
                  planes, kUnpadded);
        for (Index p = 0; p < planes && first + orders == s.degree; ++p)
          clear(s.wave<T>(plane + p, latitude, s.degree), 2 * (s.pitch - s.degree));
      };
      give(odd, s.latitudes - 1 - j);
      give(even, j);
    }
  }

  // The sines lie before the centre, in falling order.
  void move_coefficients() const {
    const Index stride = s.degree * s.degree;
    for (Index l = first; l < s.degree; ++l) {
      const Index count = smaller(orders, l - first + 1), last = first + count - 1;
      const Index sines = count - (first == 0 ? 1 : 0);
      T* centre = s.centre<T>(plane, l);
      T* own = by_degree + (l - first) * row;
      T* last_sine = own + (2 * count - 1) * width;
      for (Index p = 0; p < planes && l + 1 < s.degree; ++p) {
        prefetch_row(s.centre<T>(plane + p, l + 1) + first, L + 1);
        prefetch_row(s.centre<T>(plane + p, l + 1) - last, L + 1);
      }
      if (s.expand) {
        if (first == 0) clear(own + width, width);
        transpose(own, 2 * width, centre + first, stride, planes, count, kPadded);
        transpose(last_sine, -2 * width, centre - last, stride, planes, sines, kPadded);
      } else {
        transpose(centre + first, stride, own, 2 * width, count, planes, kUnpadded);
        transpose(centre - last, stride, last_sine, -2 * width, sines, planes, kUnpadded);
      }
    }
  }

  void multiply() const {
    for (Index i = 0; i < orders; ++i) {
      tabulate(s, first + i, table, table_pitch);
      for (Index parity = 0; parity < 2; ++parity) {
        const Index degrees = (s.degree - first - i + 1 - parity) / 2;
        const T* functions = table + parity * table_pitch;
        T* waves = (parity == 0 ? even : odd) + 2 * i * width;
        T* sums = by_degree + (i + parity) * row + 2 * i * width;
        if (s.expand) {
          gemm_into<T>(waves, row, s.half(), 2 * width,
                       {degrees, functions, 1, 2 * table_pitch, sums, 2 * row}, kOverwrite);
        } else {
          gemm_into<T>(sums, 2 * row, degrees, 2 * width,
                       {s.half(), functions, 2 * table_pitch, 1, waves, row}, kOverwrite);
        }
      }
    }
  }

  void run() const {
    s.expand ? move_coefficients() : take_waves();
    multiply();
    s.expand ? give_waves() : move_coefficients();
  }
};

template <class T>
void meridians(const Meridians& s, Context& context) {
  constexpr Index L = kLanes<T>;
  const Index rows = 2 * s.half() + s.degree + 1;
  const Index fitting = 3 * second_level_bytes() / 4 / (rows * 2 * L * Index{sizeof(T)});
  const Index groups = ceil_div(s.planes, larger(16, smaller(fitting, 64) / L * L));
  const Index width = round_up(ceil_div(s.planes, groups), L);
  const Index row = tile_pitch<T>(2 * L * width), table_pitch = tile_pitch<T>(s.padded_half());
  const Index blocks = ceil_div(s.degree, L), tasks = ceil_div(s.planes, width) * blocks;
  const int workers =
      count_workers(context, tasks, (s.planes + 8) * s.degree * s.degree * s.half());
  const PerWorker<T> scratch(context, workers, rows * row + (s.degree + 1) * table_pitch);
  if (!context.ready()) return;

  parallel_for(context, workers, tasks, [&](int worker, Index begin, Index end) {
    T* even = scratch[worker];
    T* odd = even + s.half() * row;
    for (Index task = begin; task < end && !context.interrupted(); ++task) {
      // Low orders have the most degrees, so they alternate with high ones.
      const Index turn = task % blocks, plane = task / blocks * width;
      const Index first = (turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2) * L;
      const Index planes = smaller(width, s.planes - plane);
      Task<T>{s,
              round_up(planes, L),
              row,
              table_pitch,
              even,
              odd,
              odd + s.half() * row,
              even + rows * row,
              plane,
              planes,
              first,
              smaller(L, s.degree - first)}
          .run();
    }
  });
}

}  // namespace

FH_ENTRY(Meridians, meridians)

}  // namespace fredholm::FH_ISA
