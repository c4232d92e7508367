// A block's tail on one tile of the fused layer, forward and backward. args.h has the formula.
//
// It takes a tile in pieces of 64 points, whose intermediate results stay in L1. Vectors run along
// the points. The two weights' gradients sum over points, so they transpose their hidden factor,
// which is the narrower one.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"
#include "spectral/layer_cpu.h"

namespace fredholm::FH_ISA {

template <class T>
class TileTail {
  static constexpr Index L = kLanes<T>;
  static constexpr Index kPoints = kLayerPoints / 2;  // so that a piece is contiguous in an array
  static constexpr Index kPitch = tile_pitch<T>(kPoints);

  const Tail& tail_;
  const LayerTiling<T>& tiles_;
  Index in_ = tiles_.layer.in_channels;
  Index out_ = tiles_.layer.out_channels;
  Index hidden_ = tail_.hidden;
  Index wide_hidden_ = round_up(hidden_, L);
  Index wide_out_ = round_up(out_, L);

  // Where each gradient starts among a worker's sums. A bias or a gate has a vector for each entry.
  Index weight2_at_ = out_ * wide_hidden_;
  Index bias1_at_ = 2 * weight2_at_;
  Index bias2_at_ = bias1_at_ + hidden_ * L;
  Index skip_at_ = bias2_at_ + out_ * L;

  // Some points of a tile. `u` and `z` have the tile's pitch, and the others `kPitch`.
  struct Piece {
    Index count, whole;  // the points, and those rounded up to whole vectors
    const T* u;
    T* z;
    T *inner, *sums, *hidden, *slopes, *tall;
  };

 public:
  TileTail(const Tail& tail, const LayerTiling<T>& tiles) : tail_(tail), tiles_(tiles) {}

  [[nodiscard]] Index scratch_size() const {
    return 2 * (out_ + hidden_) * kPitch + kPoints * larger(wide_hidden_, wide_out_);
  }
  [[nodiscard]] Index sums_size() const {
    return skip_at_ + (tail_.is_gated ? out_ * L : in_ * wide_out_);
  }

  // From the layer's pre-activation z to the block's output.
  void forward(T* scratch, const T* u, T* z, const LayerTile& tile) const {
    for (Index first = 0; first < tile.points(); first += kPoints) {
      const Piece p = piece(scratch, u, z, first, tile);
      evaluate<false>(p);
      T* out = in_array(tiles_.layer.out, tile, first, out_);
      finish(p, [=, stride = tiles_.points](Index c, Index j, auto y)
                    FH_LAMBDA { store(out + c * stride + j, y.value, p.count - j); });
    }
  }

  // Turns z into its gradient, and adds to `totals`. `of_u` gets the gradient through the skip.
  void backward(T* scratch, const T* u, T* z, T* of_u, T* totals, const LayerTile& tile) const {
    for (Index first = 0; first < tile.points(); first += kPoints) {
      const Piece p = piece(scratch, u, z, first, tile);
      evaluate<true>(p);
      const T* grad = in_array(tiles_.layer.out, tile, first, out_);
      if (tail_.last == Activation::kIdentity) {
        pack(p.sums, kPitch, grad, tiles_.points, out_, p.count);
      } else {
        finish(p, [=, stride = tiles_.points](Index c, Index j, auto y) FH_LAMBDA {
          store(p.sums + c * kPitch + j, y.derivative * load(grad + c * stride + j, p.count - j));
        });
      }
      pull_skip(p, of_u + first, totals);
      pull_network(p, totals);
    }
  }

  void read(const LongSums<T>& sums, Index start, const Tail& grads) const {
    sums.read(grads.weight1.as<T>(), start, hidden_, 1, out_, wide_hidden_);
    sums.read(grads.weight2.as<T>(), start + weight2_at_, out_, wide_hidden_, hidden_, 1);
    sums.read_lanes(grads.bias1.as<T>(), start + bias1_at_, hidden_);
    sums.read_lanes(grads.bias2.as<T>(), start + bias2_at_, out_);
    if (tail_.is_gated) return sums.read_lanes(grads.skip.as<T>(), start + skip_at_, out_);
    sums.read(grads.skip.as<T>(), start + skip_at_, out_, 1, in_, wide_out_);
  }

 private:
  Piece piece(T* scratch, const T* u, T* z, Index first, const LayerTile& tile) const {
    const Index count = smaller(kPoints, tile.points() - first);
    T* hidden = scratch + 2 * out_ * kPitch;
    return {count,
            round_up(count, L),
            u + first,
            z + first,
            scratch,
            scratch + out_ * kPitch,
            hidden,
            hidden + hidden_ * kPitch,
            hidden + 2 * hidden_ * kPitch};
  }

  [[nodiscard]] T* in_array(Array array, const LayerTile& tile, Index first, Index channels) const {
    return array.as<T>() + tile.sample * channels * tiles_.points + tile.offset(first);
  }

  // Up to the hidden layer. With `kKeepsSlopes`, the first activation's replace z.
  template <bool kKeepsSlopes>
  void evaluate(const Piece& p) const {
    VectorActivations<T>::choose(tiles_.layer.activation, tiles_.layer.slope, [&](auto activate) {
      each(out_, p.whole, [=, pitch = tiles_.pitch](Index c, Index j) FH_LAMBDA {
        const auto y = activate(load(p.z + c * pitch + j));
        store(p.inner + c * kPitch + j, y.value);
        if constexpr (kKeepsSlopes) store(p.z + c * pitch + j, y.derivative);
      });
    });
    gemm_into<T>(p.hidden, kPitch, hidden_, p.whole,
                 {out_, tail_.weight1.as<T>(), out_, 1, p.inner, kPitch}, kOverwrite);
    VectorActivations<T>::choose(tail_.middle, tail_.middle_slope, [&](auto activate) {
      each(hidden_, p.whole, [=, bias = tail_.bias1.as<T>()](Index c, Index j) FH_LAMBDA {
        const auto y = activate(load(p.hidden + c * kPitch + j) + bias[c]);
        store(p.hidden + c * kPitch + j, y.value);
        if constexpr (kKeepsSlopes) store(p.slopes + c * kPitch + j, y.derivative);
      });
    });
  }

  // Calls emit(c, j, y) with the last activation's result.
  template <class Emit>
  void finish(const Piece& p, const Emit& emit) const {
    const T* skip = tail_.skip.as<T>();
    const Index pitch = tiles_.pitch;
    if (tail_.is_gated) {
      each(out_, p.whole, [=](Index c, Index j) FH_LAMBDA {
        store(p.sums + c * kPitch + j, skip[c] * load(p.u + c * pitch + j));
      });
    } else {
      gemm_into<T>(p.sums, kPitch, out_, p.whole, {in_, skip, in_, 1, p.u, pitch}, kOverwrite);
    }
    gemm_into<T>(p.sums, kPitch, out_, p.whole,
                 {hidden_, tail_.weight2.as<T>(), hidden_, 1, p.hidden, kPitch}, kAdd);
    VectorActivations<T>::choose(tail_.last, tail_.last_slope, [&](auto activate) {
      each(out_, p.whole, [=, bias = tail_.bias2.as<T>()](Index c, Index j) FH_LAMBDA {
        emit(c, j, activate(load(p.sums + c * kPitch + j) + bias[c]));
      });
    });
  }

  // Here and below, `p.sums` holds the gradient of the last activation's input.
  void pull_skip(const Piece& p, T* of_u, T* totals) const {
    const T* skip = tail_.skip.as<T>();
    const Index pitch = tiles_.pitch;
    if (!tail_.is_gated) {
      transpose(p.tall, wide_out_, p.sums, kPitch, out_, p.count, kPadded);
      gemm_into<T>(totals + skip_at_, wide_out_, in_, wide_out_,
                   {p.count, p.u, pitch, 1, p.tall, wide_out_}, kAdd);
      return gemm_into<T>(of_u, pitch, in_, p.whole, {out_, skip, 1, in_, p.sums, kPitch},
                          kOverwrite);
    }
    for (Index c = 0; c < out_; ++c) {
      Vec<T> sum = load(totals + skip_at_ + c * L);
      for (Index j = 0; j < p.whole; j += L) {
        const Vec<T> grad = load(p.sums + c * kPitch + j);
        sum += grad * load(p.u + c * pitch + j);
        store(of_u + c * pitch + j, grad * skip[c]);
      }
      store(totals + skip_at_ + c * L, sum);
    }
  }

  void pull_network(const Piece& p, T* totals) const {
    const auto add_product = [&](T* to, const T* left, const T* hidden) {
      transpose(p.tall, wide_hidden_, hidden, kPitch, hidden_, p.count, kPadded);
      gemm_into<T>(to, wide_hidden_, out_, wide_hidden_,
                   {p.count, left, kPitch, 1, p.tall, wide_hidden_}, kAdd);
    };
    add_rows(totals + bias2_at_, p.sums, kPitch, out_, p.count);
    add_product(totals + weight2_at_, p.sums, p.hidden);
    gemm_scaling<T>(p.slopes, kPitch, hidden_, p.whole,
                    {out_, tail_.weight2.as<T>(), 1, hidden_, p.sums, kPitch});
    add_rows(totals + bias1_at_, p.slopes, kPitch, hidden_, p.count);
    add_product(totals, p.inner, p.slopes);
    gemm_scaling<T>(p.z, tiles_.pitch, out_, p.whole,
                    {hidden_, tail_.weight1.as<T>(), 1, out_, p.slopes, kPitch});
  }

  template <class Body>
  static FH_INLINE void each(Index rows, Index columns, const Body& shared) {
    const Body body = shared;  // a private copy, which stores through pointers cannot alias
    for (Index c = 0; c < rows; ++c) {
      for (Index j = 0; j < columns; j += L) body(c, j);
    }
  }
};

}  // namespace fredholm::FH_ISA
