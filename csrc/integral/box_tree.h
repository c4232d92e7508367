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

}  // namespace fredholm
