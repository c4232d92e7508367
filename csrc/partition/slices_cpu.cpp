// Pooling into slices, blending from them, and the gradients of both. See slices_args.h.
//
// One head's shares of 64 points exist only as a plane in L1. slices_cpu.h has the steps.
#include "partition/slices_cpu.h"

#include "cpu/parallel.h"
#include "partition/slices_args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
struct Tile {
  using V = Vec<T>;
  static constexpr Index kPoints = kPlane<T>;

  const Slices& args;
  T* memory;
  Index unit;
  Index first = 0;
  Index count = 0;

  Shares<T> shares{args.slices, memory};
  T* slopes = memory + Shares<T>::size(args.slices);
  T* keys = slopes + Shares<T>::size(args.slices);
  T* values = keys + args.key_width * kPoints;
  T* scales = values + args.value_width * kPoints;  // each point's weight over its shares' sum
  T* scratch = scales + kPoints;
  const T* matrix = args.matrix.as<T>() + unit % args.heads * args.slices * (args.key_width + 1);

  static Index size(const Slices& args) {
    const SliceSums<T> widest{args.slices, larger(args.key_width, args.value_width)};
    return 2 * Shares<T>::size(args.slices) + widest.scratch_size() +
           (args.key_width + args.value_width + 1) * kPoints;
  }

  [[nodiscard]] const T* tokens() const {
    return args.tokens.as<T>() + unit * args.slices * (args.value_width + 1);
  }
  [[nodiscard]] T* rows_in(Array array, Index width) const {
    return array.as<T>() + unit * width * args.points + first;
  }

  void take(T* to, Array array, Index width) const {
    const T* from = rows_in(array, width);
    for (Index r = 0; r < width; ++r) prefetch_row(from + r * args.points + 2 * kPoints, kPoints);
    take_plane(to, from, args.points, width, count);
  }

  [[nodiscard]] Row<T> weights() const {
    if (args.weights) return Row<T>::from(args.weights_of<T>(unit) + first, count);
    Row<T> ones;
    across<T>([&](int v, Index j) FH_LAMBDA {
      ones.at[v] = first_lanes<T>(larger(0, count - j)) ? broadcast(T(1)) : V{};
    });
    return ones;
  }

  void blend(Array array, const T* left, const T* plane, Index width) const {
    shares.blend(left, width + 1, width, plane, scales,
                 [out = rows_in(array, width), n = args.points, m = count](Index r, Index j, V v)
                     FH_LAMBDA {
                       prefetch(out + r * n + j + 2 * kPoints);
                       store(out + r * n + j, v, larger(0, m - j));
                     });
  }

  void run(T* token_sums, T* matrix_sums) const {
    take(keys, args.keys, args.key_width);
    if (args.values) take(values, args.values, args.value_width);
    shares.compute(matrix, keys, args.key_width);
    shares.weigh(scales, weights());
    if (args.of_values) blend(args.of_values, tokens(), shares.plane, args.value_width);
    if (args.of_tokens)
      SliceSums<T>{args.slices, args.value_width}.add(token_sums, shares.plane, values, scales,
                                                      scratch);
    if (!args.of_keys) return;
    shares.affine(slopes, tokens(), values, args.value_width);
    const Row<T> means = shares.pull_back(slopes);
    if (args.of_weights) {
      across<T>([&](int v, Index j) FH_LAMBDA {
        store(rows_in(args.of_weights, 1) + j, means.at[v], larger(0, count - j));
      });
    }
    blend(args.of_keys, matrix, slopes, args.key_width);
    SliceSums<T>{args.slices, args.key_width}.add(matrix_sums, slopes, keys, scales, scratch);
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
    clear(memory[worker], Tile<T>::size(args));
    for (Index job = begin; job < end; ++job) {
      Tile<T> tile{args, memory[worker], job / parts};
      T* recent = sums.start(worker);
      const Index last = tiles * (job % parts + 1) / parts;
      for (Index index = tiles * (job % parts) / parts;
           index < last && !context.interrupted.after(index); ++index) {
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
