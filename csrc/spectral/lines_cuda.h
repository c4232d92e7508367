// An array (outer, size, inner) seen as outer * inner lines of `size` positions, and the share of
// each thread in moving 16 positions of kLines lines between it and a tile [position][line].
//
// Neighbouring threads take neighbouring lines. On the last axis, where inner is 1, they take
// neighbouring positions instead. So global memory is always met in runs, and one kernel serves
// every axis.
#pragma once

#include "cuda/narrow.h"

namespace fredholm::cuda {

constexpr int kStrip = 16;

template <class T, int kLines, class Stored = T>
class Lines {
 public:
  static constexpr int kEach = kStrip * kLines / kTileThreads<T>;
  static constexpr int kLinePitch = pitch_for<T>(kLines);

  // This thread's way along the lines, a strip at a time.
  struct Walk {
    Stored* at;
    int left;  // positions from this thread's first to the end
  };

  // Lines `first` to `first + kLines` of the array's `total`.
  FH_DEVICE Lines(Stored* array, Index first, Index total, Index size, Index inner)
      : inner_(inner) {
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

  // Over `count` positions, going up from `from`, or down if `direction` is -1.
  [[nodiscard]] FH_DEVICE Walk walk(Index from, int count, int direction = 1) const {
    return {start_ + (from + direction * position_) * inner_, count - position_};
  }

  // Calls body(i, address, exists) for this thread's numbers of a strip, and moves to the next.
  template <int kDirection, class Body>
  FH_DEVICE void advance(Walk& walk, const Body& body) const {
    const int down = (walk.left + kPositionStep - 1) / kPositionStep;
    const int count = inner_ == 1 ? (walk.left > 0 ? lines_ : 0) : (lines_ > 0 ? down : 0);
    const Index step = inner_ == 1 ? step_ : kDirection * step_;
    Stored* at = walk.at;
    FH_UNROLL
    for (int i = 0; i < kEach; ++i, at += step) body(i, at, i < count);
    walk = {walk.at + kDirection * kStrip * inner_, walk.left - kStrip};
  }

  // Reads the next strip, with zeros past its end.
  template <int kDirection>
  FH_DEVICE void read(Walk& walk, T (&values)[kEach]) const {
    advance<kDirection>(walk, [&](int i, const Stored* at, bool exists) {
      values[i] = exists ? read_number(at) : T(0);
    });
  }

  // Starts to copy `count` positions to a tile. Zeros fill the last strip.
  FH_DEVICE void stage(T* tile, Index from, int count) const {
    Walk way = walk(from, count);
#pragma unroll 1
    for (; count > 0; count -= kStrip, tile += kStrip * kLinePitch) {
      advance<1>(way, [&](int i, const T* at, bool exists) {
        copy_or_clear<1>(tile + in_tile(i), at, exists);
      });
    }
  }

  template <int kDirection = 1>
  FH_DEVICE void write(const T* tile, Index from, int count, bool add = false) const {
    Walk way = walk(from, count, kDirection);
#pragma unroll 1
    for (; count > 0; count -= kStrip, tile += kStrip * kLinePitch) {
      // All loads first: the compiler would not move one past a store.
      T values[kEach];
      Walk ahead = way;
      advance<kDirection>(ahead, [&](int i, const Stored* at, bool exists) {
        values[i] = exists ? tile[in_tile(i)] + (add ? widened(*at) : T(0)) : T(0);
      });
      advance<kDirection>(way, [&](int i, Stored* at, bool exists) {
        if (exists) assign(*at, values[i]);
      });
    }
  }

 private:
  static constexpr int kLineStep = kTileThreads<T> / kStrip;
  static constexpr int kPositionStep = kTileThreads<T> / kLines;

  Stored* start_;
  Index inner_, step_;
  int position_, in_tile_;
  int lines_;  // how many of this thread's lines exist
};

}  // namespace fredholm::cuda
