// Pooling into slices, blending from them, and the gradients of both. See slices_args.h.
//
// A block takes one head and a run of tiles of 64 points. The shares exist only as a plane in
// shared memory, which their gradient then replaces. Every other step is a small matrix product
// there, on tensor cores if the precision allows. A row of ones under the keys and the values gives
// the biases and the masses. The sums over points stay in shared memory until the run ends.
#include <type_traits>

#include "cuda/math.h"
#include "cuda/reduce.h"
#include "cuda/tf32.h"
#include "partition/slices_args.h"

namespace fredholm::cuda {
namespace {

constexpr int kPoints = 64;
constexpr int kBlock = 128;
constexpr int kPlanePitch = kPoints + 8;

// A matrix in shared memory.
template <class T>
struct View {
  T* data;
  int down, across;

  FH_DEVICE T& operator()(int row, int column) const { return data[row * down + column * across]; }
  [[nodiscard]] FH_DEVICE View transposed() const { return {data, across, down}; }
};

// Calls emit(row, column, entry) for a b. The rows are a multiple of 16, and the other sizes of 8.
// A warp takes 16 x 32 entries at a time, in the tensor cores' layout. Wide results keep four
// products on each load of `a`.
template <bool kOnTensorCores, class T, class Emit>
FH_DEVICE void product(View<T> a, View<T> b, int rows, int columns, int depth, const Emit& emit) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  const int strips = (columns + 31) / 32;
#pragma unroll 1
  for (int job = thread_index() / 32; job < rows / 16 * strips; job += kBlock / 32) {
    const int row = job / strips * 16 + g, first = job % strips * 32;
    T sums[4][4] = {};
    if constexpr (kOnTensorCores) {
#pragma unroll 1
      for (int k = t; k < depth; k += 8) {
        const float left[4] = {for_tf32(a(row, k)), for_tf32(a(row + 8, k)),
                               for_tf32(a(row, k + 4)), for_tf32(a(row + 8, k + 4))};
        FH_UNROLL
        for (int n = 0; n < 4; ++n) {
          if (first + 8 * n >= columns) break;
          const int column = first + 8 * n + g;
          ptx::mma_tf32(sums[n], left, for_tf32(b(k, column)), for_tf32(b(k + 4, column)));
        }
      }
    } else {
#pragma unroll 2
      for (int k = 0; k < depth; ++k) {
        const T left[2] = {a(row, k), a(row + 8, k)};
        FH_UNROLL
        for (int e = 0; e < 16; ++e) {
          if (first + e / 4 * 8 >= columns) break;
          sums[e / 4][e % 4] += left[e % 4 / 2] * b(k, first + e / 4 * 8 + 2 * t + e % 2);
        }
      }
    }
    FH_UNROLL
    for (int e = 0; e < 16; ++e) {
      if (first + e / 4 * 8 >= columns) break;
      emit(row + e % 4 / 2 * 8, first + e / 4 * 8 + 2 * t + e % 2, sums[e / 4][e % 4]);
    }
  }
}

// The padded sizes, and where each matrix starts in shared memory.
struct Layout {
  int slices, key_rows, value_rows;
  int keys, values, blended, weights, means, matrix, tokens, token_sums, matrix_sums, size;

  Layout(int slice_count, int key_width, int value_width, bool has_gradients)
      : slices((slice_count + 15) / 16 * 16),
        key_rows(key_width / 8 * 8 + 8),
        value_rows(value_width / 8 * 8 + 8),
        keys(slices * kPlanePitch),
        values(keys + key_rows * kPlanePitch),
        blended(values + value_rows * kPlanePitch),
        weights(blended + (has_gradients ? value_rows * kPlanePitch : 0)),
        means(weights + kPoints),
        matrix(means + kPoints),
        tokens(matrix + slices * (key_rows + 4)),
        token_sums(tokens + slices * (value_rows + 4)),
        matrix_sums(token_sums + slices * value_rows),
        size(matrix_sums + (has_gradients ? slices * key_rows : 0)) {}
};

template <class T, bool kOnTensorCores>
struct SlicesKernel {
  static constexpr int kThreads = kBlock;
  static constexpr int kResident = sizeof(T) == 4 ? 3 : 2;

  Slices args;
  Layout at;
  Split split;
  Partials<T> of_tokens, of_matrix;

  static FH_DEVICE View<T> plane(int start) { return {shared_memory<T>() + start, kPlanePitch, 1}; }
  static FH_DEVICE View<T> table(int start, int pitch) {
    return {shared_memory<T>() + start, pitch, 1};
  }
  [[nodiscard]] FH_DEVICE View<T> matrix() const { return table(at.matrix, at.key_rows + 4); }
  [[nodiscard]] FH_DEVICE View<T> tokens() const { return table(at.tokens, at.value_rows + 4); }

  // From (slices, width + 1), or zeros without it.
  FH_DEVICE void take_table(View<T> to, const T* from, int width, int rows) const {
    for (int i = thread_index(); i < at.slices * rows; i += kBlock) {
      const int g = i / rows, e = i % rows;
      to(g, e) =
          from != nullptr && g < args.slices && e <= width ? from[g * (width + 1) + e] : T(0);
    }
  }

  FH_DEVICE void give_table(T* to, View<T> from, int width) const {
    for (int i = thread_index(); i < args.slices * (width + 1); i += kBlock)
      to[i] = from(i / (width + 1), i % (width + 1));
  }

  FH_DEVICE void take_rows(int start, const T* from, int width, int rows, int count) const {
    const int j = thread_index() % kPoints;
#pragma unroll 4
    for (int r = thread_index() / kPoints; r < rows; r += kBlock / kPoints)
      plane(start)(r, j) = r < width && j < count ? from[r * args.points + j] : T(r == width);
  }

  // Two neighbouring lanes share a point. Their rows lie two apart, in other banks.
  FH_DEVICE void softmax() const {
    const int j = thread_index() / 2, half = thread_index() % 2;
    const auto for_own = [&](const auto& body) {
#pragma unroll 4
      for (int i = 0; i < at.slices / 2; ++i) {
        const int g = i / 2 * 4 + 2 * half + i % 2;
        body(plane(0)(g, j), g < args.slices);
      }
    };
    T peak = plane(0)(0, j), sum = 0;
    for_own([&](T& logit, bool is_real) { peak = is_real && logit > peak ? logit : peak; });
    peak = std::fmax(peak, from_lane(peak, 1));
    for_own([&](T& logit, bool is_real) {
      logit = is_real ? quick_exp2((logit - peak) * T(1.4426950408889634)) : T(0);
      sum += logit;
    });
    const T inverse = T(1) / (sum + from_lane(sum, 1));
    for_own([&](T& share, bool) { share *= inverse; });
  }

  // The shares become the gradient of the logits. A point's mean slope is its value times its
  // blend.
  FH_DEVICE void pull_back(Index unit, Index first, int count) const {
    T* means = shared_memory<T>() + at.means;
    const T* weights = shared_memory<T>() + at.weights;
    if (const int j = thread_index(); j < kPoints) {
      T mean = 0;
      for (int e = 0; e <= args.value_width; ++e)
        mean += plane(at.values)(e, j) * plane(at.blended)(e, j);
      means[j] = mean;
      if (args.of_weights && j < count)
        args.of_weights.as<T>()[unit * args.points + first + j] = mean;
    }
    __syncthreads();
    product<kOnTensorCores>(
        tokens(), plane(at.values), at.slices, kPoints, at.value_rows,
        [&](int g, int j, T slope) { plane(0)(g, j) *= weights[j] * (slope - means[j]); });
    __syncthreads();
    T* out = args.of_keys.as<T>() + unit * args.key_width * args.points + first;
    product<kOnTensorCores>(plane(0).transposed(), matrix(), kPoints, (args.key_width + 7) / 8 * 8,
                            at.slices, [&](int j, int r, T entry) {
                              if (j < count && r < args.key_width) out[r * args.points + j] = entry;
                            });
    const View<T> sums = table(at.matrix_sums, at.key_rows);
    product<kOnTensorCores>(plane(0), plane(at.keys).transposed(), at.slices, at.key_rows, kPoints,
                            [&](int g, int r, T entry) { sums(g, r) += entry; });
  }

  FH_DEVICE void blend(Index unit, Index first, int count) const {
    const T* weights = shared_memory<T>() + at.weights;
    const Index start = unit * args.value_width * args.points + first;
    const int columns = args.of_keys ? at.value_rows : (args.value_width + 7) / 8 * 8;
    product<kOnTensorCores>(
        plane(0).transposed(), tokens(), kPoints, columns, at.slices, [&](int j, int e, T entry) {
          if (args.of_keys) plane(at.blended)(e, j) = entry;
          if (args.of_values && j < count && e < args.value_width)
            args.of_values.as<T>()[start + e * args.points + j] = weights[j] * entry;
        });
  }

  // The values are already weighted.
  FH_DEVICE void pool() const {
    const View<T> values = plane(at.values), sums = table(at.token_sums, at.value_rows);
    product<kOnTensorCores>(plane(0), values.transposed(), at.slices, at.value_rows, kPoints,
                            [&](int g, int e, T entry) { sums(g, e) += entry; });
  }

  FH_DEVICE void run_tile(Index unit, Index first) const {
    const int count = clip(args.points - first, kPoints);
    T* weights = shared_memory<T>() + at.weights;
    const auto rows_in = [&](Array array, int width) {
      return array.as<T>() + unit * width * args.points + first;
    };
    __syncthreads();
    take_rows(at.keys, rows_in(args.keys, args.key_width), args.key_width, at.key_rows, count);
    const int j = thread_index() % kPoints;
    const T weight =
        j >= count ? T(0) : (args.weights ? args.weights_of<T>(unit)[first + j] : T(1));
    if (thread_index() < kPoints) weights[j] = weight;
    if (args.values)
      take_rows(at.values, rows_in(args.values, args.value_width), args.value_width, at.value_rows,
                count);
    if (args.of_tokens) {  // each thread weighs what it has just written
      for (int r = thread_index() / kPoints; r < at.value_rows; r += kBlock / kPoints)
        plane(at.values)(r, j) *= weight;
    }
    __syncthreads();
    product<kOnTensorCores>(matrix(), plane(at.keys), at.slices, kPoints, at.key_rows,
                            [&](int g, int point, T logit) { plane(0)(g, point) = logit; });
    __syncthreads();
    softmax();
    __syncthreads();
    if (args.of_tokens) pool();
    if (args.of_values || args.of_keys) blend(unit, first, count);
    if (!args.of_keys) return;
    __syncthreads();
    pull_back(unit, first, count);
  }

  FH_DEVICE void operator()(Index block) const {
    const Index part = pop_digit(block, split.parts), unit = block;
    const int key_size = args.slices * (args.key_width + 1);
    const int token_size = args.slices * (args.value_width + 1);
    const View<T> token_sums = table(at.token_sums, at.value_rows);
    const View<T> matrix_sums = table(at.matrix_sums, at.key_rows);
    take_table(matrix(), args.matrix.as<T>() + unit % args.heads * key_size, args.key_width,
               at.key_rows);
    if (args.tokens)
      take_table(tokens(), args.tokens.as<T>() + unit * token_size, args.value_width,
                 at.value_rows);
    if (args.of_tokens) take_table(token_sums, nullptr, 0, at.value_rows);
    if (args.of_keys) take_table(matrix_sums, nullptr, 0, at.key_rows);
#pragma unroll 1
    for (Index tile = split.begin(part); tile < split.end(part); ++tile)
      run_tile(unit, tile * kPoints);
    __syncthreads();
    if (args.of_tokens)
      give_table(of_tokens[part] + unit * token_size, token_sums, args.value_width);
    if (args.of_keys) give_table(of_matrix[part] + unit * key_size, matrix_sums, args.key_width);
  }
};

template <class T, bool kOnTensorCores>
void start(const Slices& args, Context& context) {
  using Plain = SlicesKernel<T, kOnTensorCores>;
  using Kernel = std::conditional_t<kOnTensorCores, OnTensorCores<Plain>, Plain>;
  const Layout at(args.slices, args.key_width, args.value_width, static_cast<bool>(args.of_keys));
  const int shared = bytes_of<T>(at.size);
  const Index units = args.samples * args.heads;
  const Index wanted = 2 * wave_size(context, Kernel::kResident, shared) / units;
  const Split split(ceil_div(args.points, kPoints), wanted, 4, kLongestSum);
  const auto partials = [&](Array result, int width) {
    return result ? Partials<T>(context, result, units * args.slices * (width + 1), split.parts)
                  : Partials<T>();
  };
  const Partials<T> of_tokens = partials(args.of_tokens, args.value_width);
  const Partials<T> of_matrix = partials(args.of_matrix, args.key_width);
  if (!context.ready()) return;
  const Plain kernel{args, at, split, of_tokens, of_matrix};
  launch(context, Kernel{kernel}, units * split.parts, shared);
  reduce<T>(context, {of_tokens, of_matrix});
}

template <class T>
void slices(const Slices& args, Context& context) {
  if constexpr (sizeof(T) == 4) {
    if (uses_tensor_cores(context)) return start<T, true>(args, context);
  }
  start<T, false>(args, context);
}

}  // namespace

bool slices_fit(int device, int slices, int key_width, int value_width, int itemsize) {
  constexpr int kMost = 1024;  // beyond any card, and far from overflow
  if (slices > kMost || key_width > kMost || value_width > kMost) return false;
  return Layout(slices, key_width, value_width, true).size * itemsize <= shared_limit(device);
}

FH_ENTRY(Slices, slices)

}  // namespace fredholm::cuda
