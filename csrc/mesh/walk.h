// One row of a `Walk`, for CPU and CUDA.
//
// The list stays sorted. Its best node that is still open offers all nodes of its cells, until no
// node is open. An open node is stored as its complement.
#pragma once

#include <cfloat>

#include "mesh/args.h"

namespace fredholm {

class Walker {
 public:
  FH_INLINE Walker(const Walk& args, Index row)
      : w_(args),
        row_(row),
        found_(args.found.as<Index>() + row * args.count),
        keys_(args.keys.as<double>() + row * args.count) {}

  FH_INLINE void run() {
    const Index start = w_.starts.as<Index>()[row_];
    offer(start, 0);
    while (next_ < size_) {
      const Index node = ~found_[next_];
      const double steps = keys_[next_] + 1;
      if (node < 0) {
        ++next_;
        continue;
      }
      found_[next_] = node;
      if (w_.points || size_ < w_.count) expand(node, steps);
    }
    for (Index k = size_; k < w_.count; ++k) {
      found_[k] = start;
      keys_[k] = DBL_MAX;
    }
  }

 private:
  static constexpr int kRecent = 128;

  FH_INLINE void expand(Index node, double steps) {
    const Index* offsets = w_.offsets.as<Index>() + node;
    for (Index e = offsets[0]; e < offsets[1]; ++e) {
      const Index* cell = w_.cells.as<Index>() + w_.incident.as<Index>()[e] * w_.corners;
      for (Index c = 0; c < w_.corners; ++c) {
        Index& recent = recent_[cell[c] & (kRecent - 1)];
        if (recent == ~cell[c]) continue;
        recent = ~cell[c];
        if (!is_listed(cell[c])) offer(cell[c], steps);
      }
    }
  }

  [[nodiscard]] FH_INLINE bool is_listed(Index node) const {
    Index count = 0;
    for (Index k = 0; k < size_; ++k) count += (found_[k] == node) | (found_[k] == ~node);
    return count > 0;
  }

  FH_INLINE void offer(Index node, double key) {
    if (w_.points) {
      key = 0;
      for (Index a = 0; a < w_.dimension; ++a) {
        const double gap = w_.points.as<double>()[node * w_.dimension + a] -
                           w_.targets.as<double>()[row_ * w_.dimension + a];
        key += gap * gap;
      }
    }
    if (size_ == w_.count && !(key < keys_[size_ - 1])) return;
    size_ = smaller(size_ + 1, w_.count);
    Index slot = size_ - 1;
    for (; slot > 0 && key < keys_[slot - 1]; --slot) {
      keys_[slot] = keys_[slot - 1];
      found_[slot] = found_[slot - 1];
    }
    keys_[slot] = key;
    found_[slot] = ~node;
    next_ = smaller(next_, slot);
  }

  const Walk w_;
  Index row_, size_ = 0, next_ = 0;
  Index* found_;
  double* keys_;
  Index recent_[kRecent] = {};  // the complements of some nodes that need no second offer
};

FH_INLINE void run_row(const Walk& args, Index row) { Walker(args, row).run(); }

}  // namespace fredholm
