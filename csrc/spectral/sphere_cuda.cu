// The sums along the meridians. See sphere_args.h.
//
// A block takes one order and 32 planes, each with a cosine and a sine. Its first warp runs the
// recurrence for 32 latitudes, and leaves 32 degrees at a time in shared memory. Each thread then
// multiplies four degrees or latitudes by two planes. Neighbouring blocks take neighbouring orders,
// so that they share their cache lines.
#include "cuda/tile.h"
#include "spectral/sphere_args.h"

namespace fredholm::cuda {
namespace {

constexpr int kSide = 32;
constexpr int kTablePitch = kSide + 1;
constexpr int kDataPitch = 2 * kSide + 16;  // so that even and odd rows lie in other banks

template <class T>
struct MeridianTile {
  static constexpr int kThreads = 128;
  static constexpr int kResident = 3;

  Meridians s;

  static FH_DEVICE T* table() { return shared_memory<T>(); }
  static FH_DEVICE T* data() { return table() + kSide * kTablePitch; }

  // One latitude's recurrence, in a lane of the first warp.
  struct Recurrence {
    double z = 0, current = 0, previous = 0;

    FH_DEVICE Recurrence(const Meridians& s, Index m, Index first) {
      if (thread_index() >= kSide || m >= s.degree) return;
      z = s.heights.as<double>()[first + thread_index()];
      current = s.seeds.as<double>()[m * s.padded_half() + first + thread_index()];
    }

    FH_DEVICE void fill(const double* steps, int degrees) {
      if (thread_index() >= kSide) return;
#pragma unroll 4
      for (int i = 0; i < kSide; ++i) {
        table()[i * kTablePitch + thread_index()] = i < degrees ? static_cast<T>(current) : T(0);
        if (i >= degrees) continue;
        const double next = steps[2 * i] * z * current - steps[2 * i + 1] * previous;
        previous = current;
        current = next;
      }
    }
  };
};

template <class T>
struct MeridianProject : MeridianTile<T> {
  using Tile = MeridianTile<T>;
  static constexpr int kDataRows = 2 * kSide;  // the even and the odd part of each latitude

  FH_DEVICE void take_waves(Index m, Index plane, Index first) const {
    const Meridians& s = this->s;
    const T* turn = s.turns.template as<T>() + 4 * m;
#pragma unroll 2
    for (int i = thread_index(); i < kSide * kSide; i += Tile::kThreads) {
      const Index p = plane + i % kSide, j = first + i / kSide, image = s.latitudes - 1 - j;
      const auto part = [&](Index latitude, bool is_present, int k) {
        return is_present && p < s.planes ? s.wave<T>(p, latitude, m)[k] : T(0);
      };
      const T a = part(j, j <= image, 0), b = part(j, j <= image, 1);
      const T c = part(image, j < image, 0), d = part(image, j < image, 1);
      T* to = Tile::data() + i / kSide * 2 * kDataPitch + i % kSide * 2;
      FH_UNROLL
      for (int k = 0; k < 2; ++k) {
        to[k] = turn[2 * k] * (a + c) + turn[2 * k + 1] * (b + d);
        to[kDataPitch + k] = turn[2 * k] * (a - c) + turn[2 * k + 1] * (b - d);
      }
    }
  }

  FH_DEVICE void add_degrees(Index m, Index plane, Index l, bool is_started) const {
    const Meridians& s = this->s;
    const int own = thread_index() % 8, pair = thread_index() / 8;
    const T* waves = Tile::data() + own % 2 * kDataPitch + 4 * pair;
    T sums[4][4] = {};
#pragma unroll 4
    for (int j = 0; j < kSide; ++j) {
      FH_UNROLL
      for (int e = 0; e < 16; ++e) {
        sums[e / 4][e % 4] +=
            Tile::table()[(own + e / 4 * 8) * kTablePitch + j] * waves[2 * j * kDataPitch + e % 4];
      }
    }
    FH_UNROLL
    for (int e = 0; e < 16; ++e) {
      const Index degree = l + own + e / 4 * 8, p = plane + 2 * pair + e % 4 / 2;
      if (degree >= s.degree || p >= s.planes || (m == 0 && e % 2 == 1)) continue;
      T& to = s.centre<T>(p, degree)[e % 2 == 0 ? m : -m];
      to = sums[e / 4][e % 4] + (is_started ? to : T(0));
    }
  }

  FH_DEVICE void operator()(Index block) const {
    const Meridians& s = this->s;
    const Index m = pop_digit(block, s.degree), plane = block * kSide;
#pragma unroll 1
    for (Index first = 0; first < s.half(); first += kSide) {
      typename Tile::Recurrence recurrence(s, m, first);
      take_waves(m, plane, first);
#pragma unroll 1
      for (Index l = m; l < s.degree; l += kSide) {
        recurrence.fill(s.steps_of(m) + 2 * (l - m), clip(s.degree - l, kSide));
        __syncthreads();
        add_degrees(m, plane, l, first > 0);
        __syncthreads();
      }
    }
  }
};

// Here a block takes only one tile of latitudes.
template <class T>
struct MeridianExpand : MeridianTile<T> {
  using Tile = MeridianTile<T>;
  static constexpr int kDataRows = kSide;

  FH_DEVICE void take_degrees(Index m, Index plane, Index l) const {
    const Meridians& s = this->s;
#pragma unroll 4
    for (int i = thread_index(); i < kSide * 2 * kSide; i += Tile::kThreads) {
      const int column = i % (2 * kSide), row = i / (2 * kSide);
      const Index p = plane + column / 2;
      const bool is_present = l + row < s.degree && p < s.planes && (m > 0 || column % 2 == 0);
      Tile::data()[row * kDataPitch + column] =
          is_present ? s.centre<T>(p, l + row)[column % 2 == 0 ? m : -m] : T(0);
    }
  }

  FH_DEVICE void operator()(Index block) const {
    const Meridians& s = this->s;
    const Index m = pop_digit(block, s.pitch);
    const Index first = pop_digit(block, s.padded_half() / kSide) * kSide, plane = block * kSide;
    const int own = thread_index() % 8, pair = thread_index() / 8;
    typename Tile::Recurrence recurrence(s, m, first);
    T sums[2][4][4] = {};  // by parity, latitude and column
#pragma unroll 1
    for (Index l = m; l < s.degree; l += kSide) {
      take_degrees(m, plane, l);
      recurrence.fill(s.steps_of(m) + 2 * (l - m), clip(s.degree - l, kSide));
      __syncthreads();
#pragma unroll 1
      for (int even = 0; even < kSide; even += 2) {
        FH_UNROLL
        for (int e = 0; e < 32; ++e) {
          const int row = even + e / 16;
          sums[e / 16][e / 4 % 4][e % 4] += Tile::table()[row * kTablePitch + own + e / 4 % 4 * 8] *
                                            Tile::data()[row * kDataPitch + 4 * pair + e % 4];
        }
      }
      __syncthreads();
    }
    const T* turn = s.turns.template as<T>() + 4 * smaller(m, s.degree - 1);
    FH_UNROLL
    for (int e = 0; e < 16; ++e) {
      const int i = e / 4, column = e % 4 / 2 * 2;
      const Index j = first + own + 8 * i, p = plane + 2 * pair + column / 2;
      if (j >= s.half() || p >= s.planes) continue;
      const T sign = e % 2 == 0 ? T(-1) : T(1);  // the image first, since the equator is its own
      const T a = sums[0][i][column] + sign * sums[1][i][column];
      const T b = sums[0][i][column + 1] + sign * sums[1][i][column + 1];
      T* to = s.wave<T>(p, e % 2 == 0 ? s.latitudes - 1 - j : j, m);
      to[0] = turn[0] * a + turn[2] * b;
      to[1] = turn[1] * a + turn[3] * b;
    }
  }
};

template <class Kernel, class T>
void start(const Meridians& s, Context& context, Index blocks_per_group) {
  launch(context, Kernel{{s}}, ceil_div(s.planes, kSide) * blocks_per_group,
         bytes_of<T>(kSide * kTablePitch + Kernel::kDataRows * kDataPitch));
}

template <class T>
void meridians(const Meridians& s, Context& context) {
  if (s.expand) return start<MeridianExpand<T>, T>(s, context, s.pitch * s.padded_half() / kSide);
  start<MeridianProject<T>, T>(s, context, s.degree);
}

}  // namespace

FH_ENTRY(Meridians, meridians)

}  // namespace fredholm::cuda
