// Bounding boxes of consecutive runs of points, and above them the boxes of pairs of boxes.
#pragma once

#include "common/context.h"

namespace fredholm {

// Node k of a level covers the leaves [k << level, (k + 1) << level). Level 0 holds the leaves, and
// the others follow it in the array. A box without points runs from infinity to minus infinity.
struct BoxTree {
  Array boxes;       // (meshes, nodes, 2, axes): the least coordinates, and then the greatest
  Index leaves = 0;  // a multiple of 1 << top
  int top = 0;       // the highest level

  template <class T>
  [[nodiscard]] FH_INLINE const T* box(Index mesh, int level, Index node, Index axes) const {
    const Index first = mesh * (2 * leaves - (leaves >> top)) + 2 * (leaves - (leaves >> level));
    return boxes.as<T>() + (first + node) * 2 * axes;
  }
};

// An item of a search, or the best that a box could hold.
struct alignas(16) Candidate {
  double square, position;

  [[nodiscard]] FH_INLINE bool beats(const Candidate& other) const {
    return square < other.square || (square == other.square && position < other.position);
  }
};

// Calls visit(leaf) for each leaf whose of_box(level, node) beats `bound`, which `visit` may
// tighten. The tree has one node at its top.
//
// The nearer child comes first. One bit for each level says whether the other child is still to be
// seen, so the walk needs no stack, which a GPU would keep in slow memory.
template <class OfBox, class Visit>
FH_INLINE void walk_boxes(int level, const Candidate& bound, const OfBox& of_box,
                          const Visit& visit) {
  Index node = 0;
  Index pending = 0;  // bit k: the sibling of the ancestor k levels up
  for (bool is_open = true;;) {
    while (is_open && level > 0) {
      --level;
      const Candidate left = of_box(level, 2 * node);
      const Candidate right = of_box(level, 2 * node + 1);
      const int open = (left.beats(bound) ? 1 : 0) + (right.beats(bound) ? 1 : 0);
      node = 2 * node + (right.beats(left) ? 1 : 0);
      pending = 2 * pending + (open == 2 ? 1 : 0);
      is_open = open > 0;
    }
    if (is_open) visit(node);
    if (pending == 0) return;
    for (; (pending & 1) == 0; ++level) {
      pending >>= 1;
      node >>= 1;
    }
    pending ^= 1;
    node ^= 1;
    is_open = of_box(level, node).beats(bound);
  }
}

}  // namespace fredholm
