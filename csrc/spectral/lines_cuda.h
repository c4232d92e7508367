// An array (outer, size, inner) seen as outer * inner lines of `size` positions, and the share of
// each thread in moving 16 positions of kLines lines between it and a tile [position][line].
//
// Neighbouring threads take neighbouring lines. On the last axis, where inner is 1, they take
// neighbouring positions instead. So global memory is always met in runs, and one kernel serves
// every axis.
#pragma once

#include "cuda/tile.h"

namespace fredholm::cuda {

constexpr int kStrip = 16;

template <class T, int kLines>
class Lines {
 public:
  static constexpr int kEach = kStrip * kLines / kTileThreads<T>;
  static constexpr int kLinePitch = pitch_for<T>(kLines);

  // This thread's numbers of a strip: the first `count` of at[0], at[step], ...
  struct Share {
    T* at;
    Index step;
    int count;
  };

  // Lines `first` to `first + kLines` of the array's `total`.
  FH_DEVICE Lines(T* array, Index first, Index total, Index size, Index inner) : inner_(inner) {
    const bool last = inner == 1;
    const int thread = thread_index();
    const int line = last ? thread / kStrip : thread % kLines;
    const int left = clip(total - first, kLines) - line;
    Index outer = first + line;
    const Index within = last ? 0 : pop_digit(outer, inner);
    position_ = last ? thread % kStrip : thread / kLines;
    start_ = array + outer * size * inner + within;
    step_ = last ? kLineStep * size : kPositionStep * inner;
    lines_ = last ? (left + kLineStep - 1) / kLineStep : left;
    in_tile_ = position_ * kLinePitch + line;
  }

  // Where this thread's number i lies in a strip of the tile.
  [[nodiscard]] FH_DEVICE int in_tile(int i) const {
    return in_tile_ + i * (inner_ == 1 ? kLineStep : kPositionStep * kLinePitch);
  }

  // Up to 16 of `count` positions, going up from `from`, or down if `direction` is -1.
  [[nodiscard]] FH_DEVICE Share share(Index from, int count, int direction = 1) const {
    T* at = start_ + (from + direction * position_) * inner_;
    const int left = count - position_;
    if (inner_ == 1) return {at, step_, left > 0 ? lines_ : 0};
    return {at, direction * step_, lines_ > 0 ? (left + kPositionStep - 1) / kPositionStep : 0};
  }

  // Starts to copy `count` positions to a tile. Zeros fill the last strip.
  FH_DEVICE void stage(T* tile, Index from, int count) const {
#pragma unroll 1
    for (int done = 0; done < count; done += kStrip, tile += kStrip * kLinePitch) {
      const Share mine = share(from + done, count - done);
      FH_UNROLL
      for (int i = 0; i < kEach; ++i) {
        copy_or_clear<1>(tile + in_tile(i), mine.at + i * mine.step, i < mine.count);
      }
    }
  }

  FH_DEVICE void write(const T* tile, Index from, int count, int direction = 1) const {
#pragma unroll 1
    for (int done = 0; done < count; done += kStrip, tile += kStrip * kLinePitch) {
      const Share mine = share(from + direction * done, count - done, direction);
      FH_UNROLL
      for (int i = 0; i < kEach; ++i) {
        if (i < mine.count) mine.at[i * mine.step] = tile[in_tile(i)];
      }
    }
  }

 private:
  static constexpr int kLineStep = kTileThreads<T> / kStrip;
  static constexpr int kPositionStep = kTileThreads<T> / kLines;

  T* start_;
  Index inner_, step_;
  int position_, in_tile_;
  int lines_;  // how many of this thread's lines exist
};

}  // namespace fredholm::cuda
