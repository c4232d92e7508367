// Pooling into slices, blending from them, and the gradients of both. See slices_args.h.
//
// One head's shares of 64 points exist only as a tile in L1. Vectors run along the points, so the
// softmax needs no sum across lanes. The shares stay unnormalised, and their scale joins the narrow
// factor of each product. Sums over the points take that factor transposed.
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "partition/slices_args.h"

namespace fredholm::FH_ISA {
namespace {

constexpr int kVectors = 4;

// A sum over points for each slice: of a product with some rows, and of a product with one more.
// The last is kept as a vector of partial sums, or it would waste a vector of the matrix kernel.
template <class T>
struct SliceSums {
  Index slices, width;

  [[nodiscard]] Index pitch() const { return round_up(width, kLanes<T>) + kLanes<T>; }
  [[nodiscard]] Index size() const { return slices * pitch(); }

  void add_totals(double* to, const double* totals) const {
    for (Index g = 0; g < slices; ++g, totals += pitch(), to += width + 1) {
      for (Index e = 0; e < width; ++e) to[e] += totals[e];
      for (Index l = pitch() - kLanes<T>; l < pitch(); ++l) to[width] += totals[l];
    }
  }
};

template <class T>
struct Tile {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>;
  static constexpr Index kPoints = kVectors * L;

  const Slices& args;
  T* memory;
  Index unit;
  Index first = 0;
  Index count = 0;

  Index slices = args.slices;
  T* shares = memory;                               // (slices, kPoints)
  T* slopes = shares + slices * kPoints;            // likewise
  T* keys = slopes + slices * kPoints;              // (key_width, kPoints)
  T* values = keys + args.key_width * kPoints;      // (value_width, kPoints)
  T* scales = values + args.value_width * kPoints;  // each point's weight over its shares' sum
  T* inverses = scales + kPoints;                   // of that sum
  T* transposed = inverses + kPoints;
  const T* matrix = args.matrix.as<T>() + unit % args.heads * slices * (args.key_width + 1);

  static Index size(const Slices& args) {
    const Index widest = round_up(larger(args.key_width, args.value_width), L);
    return (2 * Index{args.slices} + args.key_width + args.value_width + 2 + widest) * kPoints;
  }

  [[nodiscard]] const T* tokens() const {
    return args.tokens.as<T>() + unit * slices * (args.value_width + 1);
  }
  [[nodiscard]] T* rows_in(Array array, Index width) const {
    return array.as<T>() + unit * width * args.points + first;
  }

  void take(T* to, Array array, Index width) const {
    const T* from = rows_in(array, width);
    for (Index r = 0; r < width; ++r, from += args.points) {
      prefetch_row(from + 2 * kPoints, kPoints);
      FH_UNROLL
      for (Index j = 0; j < kPoints; j += L)
        store(to + r * kPoints + j, load(from + j, larger(0, count - j)));
    }
  }

  // out = left right + the last column of left, where left is (slices, width + 1).
  void affine(T* out, const T* left, const T* right, Index width) const {
    gemm<T>(slices, kPoints, {width, left, width + 1, 1, right, kPoints},
            [=](Index g, Index j, V v)
                FH_LAMBDA { store(out + g * kPoints + j, v + left[g * (width + 1) + width]); });
  }

  void softmax() const {
    V peaks[kVectors], sums[kVectors] = {};
    T* const end = shares + slices * kPoints;
    FH_UNROLL
    for (int v = 0; v < kVectors; ++v) peaks[v] = load(shares + v * L);
    for (T* row = shares; row < end; row += kPoints) {
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V logit = load(row + v * L);
        peaks[v] = logit > peaks[v] ? logit : peaks[v];
      }
    }
    for (T* row = shares; row < end; row += kPoints) {
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V share = Math<T>::exp2((load(row + v * L) - peaks[v]) * std::numbers::log2e_v<T>);
        store(row + v * L, share);
        sums[v] += share;
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const Index left = larger(0, count - v * L);
      const V weights = args.weights ? load(args.weights_of<T>(unit) + first + v * L, left)
                                     : (first_lanes<T>(left) ? broadcast(T(1)) : V{});
      store(inverses + v * L, T(1) / sums[v]);
      store(scales + v * L, weights / sums[v]);
    }
  }

  // sums[g] += sum_j plane[g, j] scales[j] (rows[:, j], 1). It scales the rows in place.
  void add_over_points(T* sums, const T* plane, T* rows, Index width) const {
    const Index pitch = SliceSums<T>{slices, width}.pitch();
    V own[kVectors];
    FH_UNROLL
    for (int v = 0; v < kVectors; ++v) own[v] = load(scales + v * L);
    for (T* row = rows; row < rows + width * kPoints; row += kPoints) {
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v) store(row + v * L, load(row + v * L) * own[v]);
    }
    transpose(transposed, pitch - L, rows, kPoints, width, kPoints, true);
    gemm_into<T>(sums, pitch, slices, pitch - L, {count, plane, kPoints, 1, transposed, pitch - L},
                 true);
    for (Index g = 0; g < slices; ++g) {
      V sum = load(sums + (g + 1) * pitch - L);
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v) sum += load(plane + g * kPoints + v * L) * own[v];
      store(sums + (g + 1) * pitch - L, sum);
    }
  }

  // out[:, j] = scales[j] sum_g left[g, :] plane[g, j]
  void write_over_slices(Array array, const T* left, const T* plane, Index width) const {
    T* out = rows_in(array, width);
    gemm<T>(width, count, {slices, left, 1, width + 1, plane, kPoints},
            [out, own = scales, n = args.points, m = count](Index r, Index j, V v) FH_LAMBDA {
              prefetch(out + r * n + j + 2 * kPoints);
              store(out + r * n + j, v * load(own + j), m - j);
            });
  }

  // The slopes become the gradient of the logits, but for `scales`.
  void pull_back() const {
    affine(slopes, tokens(), values, args.value_width);
    V means[kVectors] = {};
    for (Index at = 0; at < slices * kPoints; at += kPoints) {
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v)
        means[v] += load(shares + at + v * L) * load(slopes + at + v * L);
    }
    for (int v = 0; v < kVectors; ++v) {
      means[v] *= load(inverses + v * L);
      if (args.of_weights)
        store(rows_in(args.of_weights, 1) + v * L, means[v], larger(0, count - v * L));
    }
    for (Index at = 0; at < slices * kPoints; at += kPoints) {
      FH_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(slopes + at + v * L,
              load(shares + at + v * L) * (load(slopes + at + v * L) - means[v]));
    }
  }

  void run(T* token_sums, T* matrix_sums) const {
    take(keys, args.keys, args.key_width);
    if (args.values) take(values, args.values, args.value_width);
    affine(shares, matrix, keys, args.key_width);
    softmax();
    if (args.of_values) write_over_slices(args.of_values, tokens(), shares, args.value_width);
    if (args.of_keys) {
      pull_back();
      write_over_slices(args.of_keys, matrix, slopes, args.key_width);
      add_over_points(matrix_sums, slopes, keys, args.key_width);
    }
    if (args.of_tokens) add_over_points(token_sums, shares, values, args.value_width);
  }
};

template <class T>
void write_totals(Array out, const double* totals, Index units, Index parts, Index size) {
  for (Index i = 0; out && i < units * size; ++i) {
    double sum = 0;
    for (Index part = 0; part < parts; ++part)
      sum += totals[(i / size * parts + part) * size + i % size];
    out.as<T>()[i] = static_cast<T>(sum);
  }
}

template <class T>
void slices(const Slices& args, Context& context) {
  constexpr Index kPoints = Tile<T>::kPoints;
  const Index units = args.samples * args.heads;
  const Index tiles = ceil_div(args.points, kPoints);
  // A head is cut into parts only where the heads alone would leave threads idle.
  const Index parts = units % context.threads == 0 || units > Index{8} * context.threads
                          ? 1
                          : smaller(context.threads, ceil_div(tiles, 8));
  const Index jobs = units * parts;
  const int workers =
      count_workers(context, jobs, units * args.points * args.slices * (args.key_width + 16));
  const SliceSums<T> of_tokens{args.of_tokens ? args.slices : 0, args.value_width};
  const SliceSums<T> of_matrix{args.of_keys ? args.slices : 0, args.key_width};
  const Index token_size = of_tokens.slices * (args.value_width + 1);
  const Index matrix_size = of_matrix.slices * (args.key_width + 1);
  const PerWorker<T> memory(context, workers, Tile<T>::size(args));
  const LongSums<T> sums(context, workers, of_tokens.size() + of_matrix.size());
  auto* token_totals = context.take<double>(jobs * token_size);
  auto* matrix_totals = context.take<double>(jobs * matrix_size);
  if (!context.ready()) return;

  parallel_for(context, workers, jobs, [&](int worker, Index begin, Index end) {
    for (Index job = begin; job < end; ++job) {
      Tile<T> tile{args, memory[worker], job / parts};
      T* recent = sums.start(worker);
      const Index last = tiles * (job % parts + 1) / parts;
      for (Index index = tiles * (job % parts) / parts; index < last; ++index) {
        tile.first = index * kPoints;
        tile.count = smaller(kPoints, args.points - tile.first);
        tile.run(recent, recent + of_tokens.size());
        sums.tile_done(worker, last - 1 - index);
      }
      clear(token_totals + job * token_size, token_size);
      clear(matrix_totals + job * matrix_size, matrix_size);
      of_tokens.add_totals(token_totals + job * token_size, sums.totals(worker));
      of_matrix.add_totals(matrix_totals + job * matrix_size,
                           sums.totals(worker) + of_tokens.size());
    }
  });
  write_totals<T>(args.of_tokens, token_totals, units, parts, token_size);
  write_totals<T>(args.of_matrix, matrix_totals, units, parts, matrix_size);
}

}  // namespace

FH_ENTRY(Slices, slices)

}  // namespace fredholm::FH_ISA
