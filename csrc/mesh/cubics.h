// The nodes and weights of one place of `Cubics`, for both devices.
#pragma once

#include "mesh/args.h"

namespace fredholm {

template <class T, int kAxes>
struct Cubic {
  Index first = 0;
  T weights[kAxes][4];  // 0 beyond an axis of fewer nodes

  Cubic() = default;
  FH_INLINE Cubic(const Cubics& c, Index mesh, Index point) {
    FH_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const Index at = (mesh * kAxes + a) * c.count + point, width = smaller(4, c.nodes[a]);
      first =
          first * c.nodes[a] + larger(0, smaller(c.indices.as<Index>()[at], c.nodes[a] - width));
      const T t = c.places.as<T>()[at];
      FH_UNROLL
      for (int node = 0; node < 4; ++node) {
        T weight = node < width ? 1 : 0;
        FH_UNROLL
        for (int other = 0; other < 4; ++other) {
          if (other != node && other < width) weight *= (t - T(other)) * (T(1) / T(node - other));
        }
        weights[a][node] = weight;
      }
    }
  }

  // Calls body(node, weight) for the nodes that differ from `base` on the axes from kAxis on.
  template <int kAxis = 0, class Body>
  FH_INLINE void for_nodes(const Cubics& c, const Body& body, Index base = 0, T product = 1) const {
    FH_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (k >= c.nodes[kAxis]) break;
      const Index node = base * c.nodes[kAxis] + k;
      if constexpr (kAxis + 1 == kAxes) {
        body(first + node, product * weights[kAxis][k]);
      } else {
        for_nodes<kAxis + 1>(c, body, node, product * weights[kAxis][k]);
      }
    }
  }

  FH_INLINE T interpolate(const Cubics& c, const T* values) const {
    T sum = 0;
    for_nodes(c, [&](Index node, T weight) { sum += weight * values[node]; });
    return sum;
  }
};

}  // namespace fredholm
