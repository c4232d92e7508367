// A pointwise linear map on one tile of points: what the fused layer and the MLP are made of.
//
// Channels go 32 at a time, so shared memory does not grow with their number. A slot remembers
// which 32 it holds, and a narrow layer therefore copies each tile only once. The products run on
// plain or on tensor cores, and a thread's patch lies where those want it.
#pragma once

#include "cuda/cores.h"
#include "cuda/math.h"
#include "cuda/narrow.h"
#include "cuda/reduce.h"

namespace fredholm::cuda {

enum class Square : std::uint8_t { kAsItIs, kTransposed };

// Some points of one sample, in arrays of shape (batch, channels, points).
template <class T, Cores kCores>
struct PointTile {
  Index sample, start, points;
  Columns columns;

  // The 32 channels from `first` on.
  template <class Stored = T>
  [[nodiscard]] FH_DEVICE Window<Stored> window(Array array, int channels, int first) const {
    return {array.as<Stored>() + (sample * channels + first) * points + start, points,
            min(kHeight, channels - first), columns};
  }

  // Starts to copy them to a tile.
  FH_DEVICE void load(T* to, const Values& array, int channels, int first) const {
    if constexpr (kCores == Cores::kTensor) {
      if (array.is_narrow) return stage_narrow(to, window<Narrow>(array, channels, first));
    }
    stage<kWidth<T>>(to, kPitch<T>, window(array, channels, first));
  }

  // `write_patches` for them.
  FH_DEVICE bool store(const Values& array, int channels, int first, const Patch<T>& patch,
                       bool add, T* scratch) const {
    if constexpr (kCores == Cores::kTensor) {
      if (array.is_narrow) {
        write_narrow(window<Narrow>(array, channels, first), patch, add);
        return false;
      }
    }
    return write_patches<T, kCores>(window(array, channels, first), patch, add, scratch);
  }

  // Tile `index`, when each sample is cut into `per_sample` full tiles.
  static FH_DEVICE PointTile plain(Index index, Index per_sample, Index points) {
    const Index start = pop_digit(index, per_sample) * kWidth<T>;
    return {index, start, points, {clip(points - start, kWidth<T>)}};
  }

  // Row i of this thread's patch, with zeros in the padding of a tile of `rows` rows. Multiplying
  // by the other factor's zeros would not do: the padding may hold infinities.
  [[nodiscard]] FH_DEVICE Quad<T> masked(Quad<T> quad, int i, int rows) const {
    const Place corner = place<kWidth<T>, kCores>();
    const int count = corner.row + i < rows ? columns.left(corner.column) : 0;
    FH_UNROLL
    for (int j = 0; j < 4; ++j) quad.at[j] = j < count ? quad.at[j] : T(0);
    return quad;
  }

  // Whether this thread has a patch in a tile of `rows` rows.
  [[nodiscard]] FH_DEVICE bool occupies(int rows) const {
    const Place corner = place<kWidth<T>, kCores>();
    return corner.row < rows && corner.column < columns.width();
  }

  // sum += square x, where the result has `rows` rows.
  template <Square kSquare>
  FH_DEVICE void add_product(Patch<T>& sum, const T* square, const T* x, int rows,
                             int depth) const {
    const Place corner = place<kWidth<T>, kCores>();
    constexpr bool kDown = kSquare == Square::kTransposed;
    const auto from_row = [square](int row) {
      return Factor<T, kDown>{square + row * (kDown ? 1 : kSquarePitch<T>), kSquarePitch<T>};
    };
    const Factor<T, true> right = columns_of(x, kPitch<T>, corner.column);
    if constexpr (kCores == Cores::kTensor) {
      // A warp multiplies as one. What its lanes compute outside the tile is never used.
      const Place warp = warp_place<kWidth<T>>();
      if (warp.row >= rows || warp.column >= columns.width()) return;
      multiply_tf32(sum, from_row(warp.row), right, depth);
    } else {
      multiply(sum, from_row(corner.row), right, occupies(rows) ? depth : 0);
    }
  }
};

// Row i of this thread's patch in a tile.
template <Cores kCores, class T>
FH_DEVICE T* own_quad(T* tile, int i) {
  const Place corner = place<kWidth<T>, kCores>();
  return tile + (corner.row + i) * kPitch<T> + corner.column;
}

template <class T>
FH_DEVICE Quad<T> times(Quad<T> a, const Quad<T>& b) {
  FH_UNROLL
  for (int j = 0; j < 4; ++j) a.at[j] *= b.at[j];
  return a;
}

// A tile, and a number that says what it holds.
template <class T>
struct Slot {
  T* data;
  int holds = -1;

  // Whether `wanted` has yet to be copied in.
  FH_DEVICE bool claim(int wanted) {
    const bool missing = holds != wanted;
    holds = wanted;
    return missing;
  }
  FH_DEVICE void forget() { holds = -1; }

  template <Cores kCores>
  FH_DEVICE void fetch(const PointTile<T, kCores>& tile, const Values& array, int channels,
                       int first) {
    if (claim(first)) tile.load(data, array, channels, anew(first));
  }
};

// y = weight x + bias. Methods take the 32 outputs from `o` on and the 32 inputs from `i` on.
template <class T, Cores kCores>
struct Linear {
  Array weight, bias;
  int inputs, outputs;
  int id;  // tells apart two maps that share a slot

  Linear(Array w, Array b, Index in, Index out, int number = 0)
      : weight(w),
        bias(b),
        inputs(static_cast<int>(in)),
        outputs(static_cast<int>(out)),
        id(number) {}

  [[nodiscard]] FH_DEVICE int rows(int o) const { return min(kHeight, outputs - o); }
  [[nodiscard]] FH_DEVICE int depth(int i) const { return min(kHeight, inputs - i); }

  FH_DEVICE void fetch(Slot<T>& weights, int o, int i) const {
    if (!weights.claim(2 * (o * inputs + i) + id)) return;
    o = anew(o);
    i = anew(i);
    stage<kHeight>(weights.data, kSquarePitch<T>,
                   Window<T>{weight.as<T>() + o * inputs + i, inputs, rows(o), {depth(i)}});
  }

  [[nodiscard]] FH_DEVICE Patch<T> biases(int o) const {
    const int first = o + place<kWidth<T>, kCores>().row;
    Patch<T> patch;
    FH_UNROLL
    for (int i = 0; i < 4; ++i) {
      const T value = first + i < outputs ? bias.as<T>()[first + i] : T(0);
      patch.rows[i] = {{value, value, value, value}};
    }
    return patch;
  }

  // y += weight x
  FH_DEVICE void apply(Patch<T>& y, const PointTile<T, kCores>& tile, const T* weights, const T* x,
                       int o, int i) const {
    tile.template add_product<Square::kAsItIs>(y, weights, x, rows(o), depth(i));
  }

  // dx += weight^T dy
  FH_DEVICE void pull_back(Patch<T>& dx, const PointTile<T, kCores>& tile, const T* weights,
                           const T* dy, int o, int i) const {
    tile.template add_product<Square::kTransposed>(dx, weights, dy, depth(i), rows(o));
  }

  // The whole of y, from x in global memory.
  FH_DEVICE Patch<T> evaluate(const PointTile<T, kCores>& tile, const Values& x, Slot<T>& input,
                              Slot<T>& weights, int o) const {
    Patch<T> y = biases(o);
    for (int i = 0; i < inputs; i += kHeight) {
      __syncthreads();
      input.fetch(tile, x, inputs, i);
      fetch(weights, o, i);
      await_tiles();
      apply(y, tile, weights.data, input.data, o, i);
    }
    return y;
  }

  // Adds the share of these outputs to the gradient of x in global memory. Returns whether that
  // overwrote the tile `scratch`.
  FH_DEVICE bool add_input_gradient(const PointTile<T, kCores>& tile, const Values& grad_x,
                                    T* scratch, const T* weights, const T* dy, int o, int i) const {
    Patch<T> dx{};
    pull_back(dx, tile, weights, dy, o, i);
    return tile.store(grad_x, inputs, anew(i), dx, o > 0, scratch);
  }
};

// Each block's sums for the gradients of a Linear's parameters.
template <class T, Cores kCores>
struct LinearSums {
  Partials<T> weight, bias;

  LinearSums() = default;
  LinearSums(Context& context, const Linear<T, kCores>& map, Array grad_weight, Array grad_bias,
             Index blocks)
      : weight(context, grad_weight, Index{map.outputs} * map.inputs, blocks),
        bias(context, grad_bias, map.outputs, blocks) {}

  // grad_weight += dy x^T, and once for all i, grad_bias += sum dy.
  FH_DEVICE int add(const Linear<T, kCores>& map, const PointTile<T, kCores>& tile, Index block,
                    bool started, const T* dy, const T* x, int o, int i) const {
    const Rows<T> rows{dy, kPitch<T>, map.rows(o)};
    const int points = tile.columns.width();
    if (i == 0) add_row_sums<T>({bias[block] + o, 1, started}, rows, points);
    return add_dots_on<kCores, T>({weight[block] + o * map.inputs + i, map.inputs, started}, rows,
                                  {x, kPitch<T>, map.depth(i)}, points);
  }
};

// How many blocks share a backward pass of `tiles` tiles: one wave, unless its sums get too long.
inline Index backward_blocks(Index tiles, Index wave) {
  return smaller(tiles, wave * ceil_div(tiles, wave * kLongestSum));
}

}  // namespace fredholm::cuda
