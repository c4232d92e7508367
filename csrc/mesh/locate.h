// One query of a `Locate`, for CPU and CUDA.
//
// The nearest place on a cell lies inside the cell itself, or inside one of its faces, edges or
// corners. Gauss-Newton steps find it on each of those, and the nearest that lies in the cell wins.
#pragma once

#include "mesh/args.h"

namespace fredholm {

struct Vector {
  double x = 0, y = 0, z = 0;

  static FH_INLINE Vector at(const double* p) { return {p[0], p[1], p[2]}; }
  [[nodiscard]] FH_INLINE double dot(const Vector& o) const { return x * o.x + y * o.y + z * o.z; }
  FH_INLINE void add(double factor, const Vector& o) {
    x += factor * o.x;
    y += factor * o.y;
    z += factor * o.z;
  }
};

class Locator {
 public:
  FH_INLINE Locator(const Locate& args, Index row)
      : l_(args), row_(row), query_(args.queries.as<double>() + 3 * row) {}

  FH_INLINE void run() {
    bound_ = {l_.squares.as<double>()[row_], 0};
    if (!(bound_.square > 0)) return;
    if (l_.face_count == 1) bound_.square = kTouching;
    if (l_.nearest) bound_.square = 3 * nearest().dot(nearest());
    walk_boxes(
        l_.tree.top, bound_,
        [&](int level, Index node) FH_LAMBDA {
          const auto* low = l_.tree.box<double>(0, level, node, 3);
          return of_box(low, low + 3, 0);
        },
        [&](Index leaf) FH_LAMBDA {
          const Index end = smaller(l_.count, (leaf + 1) * Locate::kLeaf);
          for (Index cell = leaf * Locate::kLeaf; cell < end; ++cell) visit(cell);
        });
  }

 private:
  static constexpr double kTouching = 1e-300;
  static constexpr double kSlack = 1e-9;  // in the reference cell
  static constexpr double kSamePlace = 1e-6;
  static constexpr int kMostSteps = 30;

  [[nodiscard]] FH_INLINE Candidate of_box(const double* low, const double* high,
                                           double bulge) const {
    double square = 0;
    for (int a = 0; a < 3; ++a) {
      const double below = low[a] - bulge - query_[a], above = query_[a] - high[a] - bulge;
      const double gap = below > above ? below : above;
      square += gap > 0 ? gap * gap : 0;
    }
    return {square, 0};
  }

  [[nodiscard]] FH_INLINE const double* node(Index cell, int k) const {
    return l_.points.as<double>() + 3 * l_.cells.as<Index>()[cell * l_.nodes + k];
  }

  FH_INLINE void visit(Index cell) {
    double low[3], high[3];
    for (int k = 0; k < l_.nodes; ++k) {
      const double* p = node(cell, k);
      for (int a = 0; a < 3; ++a) {
        low[a] = k == 0 || p[a] < low[a] ? p[a] : low[a];
        high[a] = k == 0 || p[a] > high[a] ? p[a] : high[a];
      }
    }
    if (!of_box(low, high, l_.bulges ? l_.bulges.as<double>()[cell] : 0).beats(bound_)) return;

    // The cell's map less the query, as a sum of monomials. The first of those is 1.
    const Vector origin = Vector::at(node(cell, 0));
    for (int t = 0; t < l_.nodes; ++t) map_[t] = {};
    for (int k = 1; k < l_.nodes; ++k) {
      Vector offset = Vector::at(node(cell, k));
      offset.add(-1, origin);
      for (int t = 0; t < l_.nodes; ++t) {
        map_[t].add(l_.coefficients.as<double>()[t * l_.nodes + k], offset);
      }
    }
    Vector start = origin;
    start.add(-1, Vector::at(query_));
    map_[0].add(1, start);

    Vector best;
    double least = bound_.square;
    int best_face = -1;
    for (int face = 0; face < l_.face_count; ++face) {
      Vector place;
      double square = 0;
      if (!descend(l_.faces.as<double>() + Index{12} * face, place, square)) continue;
      if (face == 0 && l_.is_solid) square = 0;
      if (square < least) {
        best = place;
        least = square;
        best_face = face;
      }
      if (face == 0) break;
    }
    if (best_face >= 0) keep(cell, best_face, best, least);
  }

  [[nodiscard]] FH_INLINE Vector nearest() const {
    return Vector::at(l_.nearest.as<double>() + 3 * row_);
  }

  FH_INLINE void keep(Index cell, int face, const Vector& place, double square) {
    if (l_.nearest) {
      Vector slopes[3];
      Vector apart = evaluate(place, l_.faces.as<double>() + 3, slopes);
      apart.add(-1, nearest());
      if (!(apart.dot(apart) > kSamePlace * square)) return;
      square = (square - nearest().dot(nearest())) / apart.dot(apart);
      if (!(square < l_.squares.as<double>()[row_])) return;
    } else {
      bound_.square = square;
    }
    l_.squares.as<double>()[row_] = square;
    l_.found.as<Index>()[2 * row_] = cell;
    l_.found.as<Index>()[2 * row_ + 1] = face;
    double* out = l_.places.as<double>() + 3 * row_;
    out[0] = place.x;
    out[1] = place.y;
    out[2] = place.z;
  }

  // x to the power e, and its slope. Only the apex of a pyramid divides by 0, with the limit 0.
  static FH_INLINE double power(double x, Index e, double& slope) {
    double lower = 1;
    for (Index k = 1; k < e; ++k) lower *= x;
    for (Index k = 1; e < 0 && k > e; --k) lower = x * x > 1e-60 ? lower / x : 0;
    slope = static_cast<double>(e) * lower;
    return e == 0 ? 1 : lower * x;
  }

  // The map at a place, and its slopes along a face's directions.
  FH_INLINE Vector evaluate(const Vector& place, const double* directions, Vector* slopes) const {
    Vector value;
    for (int a = 0; a < 3; ++a) slopes[a] = {};
    for (int t = 0; t < l_.nodes; ++t) {
      const Index* e = l_.exponents.as<Index>() + Index{3} * t;
      double dx = 0, dy = 0, dz = 0;
      const double x = power(place.x, e[0], dx), y = power(place.y, e[1], dy);
      const double z = power(place.z, e[2], dz);
      const Vector gradient{dx * y * z, x * dy * z, x * y * dz};
      value.add(x * y * z, map_[t]);
      for (int a = 0; a < 3; ++a) {
        slopes[a].add(gradient.dot(Vector::at(directions + Index{3} * a)), map_[t]);
      }
    }
    return value;
  }

  // Whether the nearest place on a face, if that had no end, lies in the cell.
  FH_INLINE bool descend(const double* face, Vector& place, double& square) const {
    place = Vector::at(face);
    for (int turn = 0; turn < kMostSteps; ++turn) {
      Vector slopes[3], ways[3], step;
      Vector left = evaluate(place, face + 3, slopes);
      for (int a = 0; a < 3; ++a) ways[a] = Vector::at(face + 3 + Index{3} * a);
      // Gram-Schmidt keeps the digits of a thin cell, which normal equations would lose.
      for (int a = 0; a < 3 && ways[a].dot(ways[a]) > 0; ++a) {
        const double size = slopes[a].dot(slopes[a]);
        if (!(size > 0)) return false;
        const double share = slopes[a].dot(left) / size;
        left.add(-share, slopes[a]);
        step.add(-share, ways[a]);
        for (int b = a + 1; b < 3; ++b) {
          const double overlap = slopes[a].dot(slopes[b]) / size;
          slopes[b].add(-overlap, slopes[a]);
          ways[b].add(-overlap, ways[a]);
        }
      }
      place.add(1, step);
      square = left.dot(left);
      if (l_.is_affine || step.dot(step) < 1e-14) return is_inside(place);
    }
    return false;
  }

  [[nodiscard]] FH_INLINE bool is_inside(const Vector& place) const {
    for (int w = 0; w < l_.wall_count; ++w) {
      const double* wall = l_.walls.as<double>() + Index{4} * w;
      if (!(Vector::at(wall).dot(place) + wall[3] < kSlack)) return false;
    }
    return true;
  }

  const Locate& l_;
  Index row_;
  const double* query_;
  Candidate bound_{};
  Vector map_[Locate::kMostNodes];
};

FH_INLINE void run_row(const Locate& args, Index row) { Locator(args, row).run(); }

}  // namespace fredholm
