// The search for one query's nearest sources, for CPU and CUDA.
//
// It walks down the tree of boxes, and passes over every box that cannot beat the worst source kept
// so far.
//
// Ties go to the earlier source, and each box knows its earliest. So the result does not depend on
// the tree, and a thousand copies of one point cost no more than a thousand different points. For
// both, a box and a point at one place must get the very same distance: no product is fused with a
// sum. CMakeLists.txt sees to that on the CPU.
#pragma once

#include <cfloat>

#include "integral/nearest_args.h"

namespace fredholm {

// A binary heap with the worst candidate in slot 0.
struct CandidateHeap {
  Candidate* slots;
  Index stride;

  FH_INLINE Candidate& operator[](Index slot) const { return slots[slot * stride]; }

  FH_INLINE void replace_worst(const Candidate candidate, Index size) const {
    Index slot = 0;
    for (Index child = 1; child < size; child = 2 * slot + 1) {
      if (child + 1 < size) child += (*this)[child].beats((*this)[child + 1]) ? 1 : 0;
      if (!candidate.beats((*this)[child])) break;
      (*this)[slot] = (*this)[child];
      slot = child;
    }
    (*this)[slot] = candidate;
  }
};

// kAxes is the dimension, or 0 for any.
template <int kAxes>
class NearestQuery {
 public:
  // `sorted` counts through the queries of all meshes, in their k-d order.
  FH_INLINE NearestQuery(const Nearest& args, Index sorted)
      : args_(args), mesh_(sorted / args.queries) {
    point_ = row(args.x, args.queries, sorted - mesh_ * args.queries);
    FH_UNROLL
    for (int a = 0; a < kAxes; ++a) kept_[a] = point_[a];
  }

  [[nodiscard]] FH_INLINE Index* offset() const {
    return args_.offsets.as<Index>() + mesh_ * args_.queries + static_cast<Index>(point_[axes()]);
  }

  FH_INLINE void count() const {
    Index found = 0;
    if (point_[0] <= DBL_MAX) {
      Candidate bound{*args_.radius_squared.as<double>(), DBL_MAX};
      walk(bound, [&](const Candidate& /*source*/) FH_LAMBDA {
        if (++found == args_.most) bound.square = -1;  // which ends the walk
      });
    }
    *offset() = found;
  }

  // Gives the square of the last one's distance.
  FH_INLINE double list(const CandidateHeap& heap) const {
    const Index size = offset()[1] - offset()[0];
    if (size == 0) return 0;
    Candidate bound{DBL_MAX, 0};  // every present source beats it
    for (Index slot = 0; slot < size; ++slot) heap[slot] = bound;
    walk(bound, [&](const Candidate& source) FH_LAMBDA {
      heap.replace_worst(source, size);
      bound = heap[0];
    });
    for (Index last = size - 1; last >= 0; --last) {
      put(last, heap[0].position);
      heap.replace_worst(heap[last], last);
    }
    return bound.square;
  }

  FH_INLINE void put(Index rank, double position) const {
    args_.indices.as<Index>()[*offset() + rank] =
        mesh_ * args_.sources + static_cast<Index>(position);
  }

  // Calls see(source) for all sources in each leaf that beats `bound`, which `see` may tighten.
  template <class See>
  FH_INLINE void scan(const Candidate& bound, const See& see) const {
    walk_boxes(
        args_.tree.top, bound, [&](int level, Index node) FH_LAMBDA { return of_box(level, node); },
        [&](Index leaf) FH_LAMBDA {
          const double* sources = row(args_.y, args_.sources, leaf * Nearest::kLeaf);
          FH_ROLLED
          for (Index j = 0; j < Nearest::kLeaf; ++j) see(of_source(sources + j * (axes() + 1)));
        });
  }

 private:
  [[nodiscard]] FH_INLINE int axes() const { return kAxes > 0 ? kAxes : args_.dimension; }
  [[nodiscard]] FH_INLINE double at(int axis) const {
    return kAxes > 0 ? kept_[axis] : point_[axis];
  }

  [[nodiscard]] FH_INLINE const double* row(Array points, Index count, Index index) const {
    return points.as<double>() + (mesh_ * round_up(count, Nearest::kLeaf) + index) * (axes() + 1);
  }

  static FH_INLINE double squared(double value) {
#ifdef __CUDA_ARCH__
    return __dmul_rn(value, value);
#else
    return value * value;
#endif
  }

  [[nodiscard]] FH_INLINE Candidate of_source(const double* source) const {
    double square = squared(at(0) - source[0]);
    for (int a = 1; a < axes(); ++a) square += squared(at(a) - source[a]);
    return {square, source[axes()]};
  }

  [[nodiscard]] FH_INLINE Candidate of_box(int level, Index node) const {
    const auto* low = args_.tree.box<double>(mesh_, level, node, axes() + 1);
    const double* high = low + axes() + 1;
    double square = 0;
    for (int a = 0; a < axes(); ++a) {
      const double below_high = at(a) < high[a] ? at(a) : high[a];
      square += squared(at(a) - (below_high > low[a] ? below_high : low[a]));
    }
    return {square, low[axes()]};
  }

  // Calls take(source) for each source that beats `bound`, which `take` may tighten.
  template <class Take>
  FH_INLINE void walk(const Candidate& bound, const Take& take) const {
    scan(bound, [&](const Candidate& source) FH_LAMBDA {
      if (source.beats(bound)) take(source);
    });
  }

  const Nearest& args_;
  Index mesh_;
  const double* point_ = nullptr;
  double kept_[kAxes > 0 ? kAxes : 1] = {};  // in registers, which the heap cannot alias
};

}  // namespace fredholm
