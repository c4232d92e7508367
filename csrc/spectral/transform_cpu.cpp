// The separable transform: out[k1, .., kd] = sum_j table1[k1, j1] .. tabled[kd, jd] in[j1, .., jd],
// and its transpose.
//
// Each worker takes a few planes through all the axes, so the grid is read or written once and the
// smaller intermediates stay in cache. With too few planes for that, the workers share each axis.
//
// Vectors run across the axis being summed, so a mode count needs no padding. The last axis is
// contiguous: projection transposes a tile of rows first, and expansion runs vectors along it.
#include "cpu/caches.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "spectral/axis_cpu.h"

namespace fredholm::FH_ISA {
namespace {

constexpr Index kDepth = 64;      // folded nodes per tile; also bounds the length of a plain sum
constexpr Index kColumns = 128;   // columns per tile on a leading axis
constexpr Index kRows = 32;       // rows per tile on the last axis
constexpr Index kSegment = 1024;  // nodes per tile when expanding the last axis

template <class T>
Index scratch_size(const Step& step) {
  return 2 * kDepth * tile_pitch<T>(kColumns) + step.axis.modes * tile_pitch<T>(kColumns);
}

// The nodes that a projection reads after it has `done` of them: more of its tile, or the start of
// the `next`. Without a next tile the input is in cache, and the count is 0.
template <class T>
struct Upcoming {
  const T* tile;
  Index left, right, count;

  Upcoming(const Axis& axis, const T* in, const T* next, Index done) {
    const Index half = half_length(axis, axis.nodes);
    tile = done < half || next == nullptr ? in : next;
    left = done < half ? done : 0;
    count = next == nullptr ? 0 : smaller(kDepth, half - left);
    right = axis.mirrored ? axis.nodes - left - count : left;
  }
};

template <class T>
void project_columns(const Axis& axis, const T* in, T* out, Index inner, Index columns,
                     const T* next, T* scratch) {
  const Index pitch = tile_pitch<T>(columns);
  T* sums = scratch;
  T* differences = scratch + kDepth * pitch;
  const Index half = half_length(axis, axis.nodes);
  for (Index j = 0; j < half; j += kDepth) {
    const Index count = smaller(kDepth, half - j);
    if (axis.mirrored) {
      fold(sums, differences, pitch, in + j * inner, in + (axis.nodes - 1 - j) * inner, inner,
           count, columns);
    } else {
      pack(sums, pitch, in + j * inner, inner, count, columns);
    }
    const Upcoming<T> u(axis, in, next, j + count);
    Lookahead left(u.tile + u.left * inner, u.count, columns, inner);
    Lookahead right(u.tile + u.right * inner, u.count, columns, inner);
    project_folded(axis, j, count, sums, differences, pitch, columns, out, inner, j > 0, left,
                   right);
  }
}

template <class T>
void project_rows(const Axis& axis, const T* in, T* out, Index rows, const T* next, T* scratch) {
  constexpr Index kPitch = kRows;
  const Index columns = round_up(rows, kLanes<T>);
  T* sums = scratch;
  T* differences = sums + kDepth * kPitch;
  T* mirror = differences + kDepth * kPitch;
  T* result = mirror + kDepth * kPitch;
  const Index half = half_length(axis, axis.nodes);
  for (Index j = 0; j < half; j += kDepth) {
    const Index count = smaller(kDepth, half - j);
    if (!axis.mirrored) {
      transpose(sums, kPitch, in + j, axis.nodes, rows, count, kPadded);
    } else {
      // The last tile takes both halves in one piece, so that a middle node meets itself.
      const bool last = j + count == half;
      const Index span = last ? axis.nodes - 2 * j : count;
      T* left = last ? differences : sums;
      T* right = last ? differences : mirror;
      if (!last) transpose(left, kPitch, in + j, axis.nodes, rows, count, kPadded);
      transpose(right, kPitch, in + axis.nodes - j - span, axis.nodes, rows, span, kPadded);
      fold(sums, differences, kPitch, left, right + (span - 1) * kPitch, kPitch, count, columns);
    }
    const Upcoming<T> u(axis, in, next, j + count);
    Lookahead left(u.tile + u.left, u.count > 0 ? rows : 0, u.count, axis.nodes);
    Lookahead right(u.tile + u.right, left.rows, u.count, axis.nodes);
    project_folded(axis, j, count, sums, differences, kPitch, columns, result, kPitch, j > 0, left,
                   right);
  }
  transpose(out, axis.modes, result, kPitch, axis.modes, rows, kUnpadded);
}

template <bool kAdds, class T>
void expand_columns(const Axis& axis, const T* in, T* out, Index inner, Index columns,
                    const T* next, T* scratch) {
  const Index pitch = tile_pitch<T>(columns);
  pack(scratch, pitch, in, inner, axis.modes, columns);
  const T* table = axis.table.as<T>();
  Lookahead ahead(next, next == nullptr ? 0 : axis.nodes, columns, inner);
  const FetchingFactors<T> even{{axis.even, table, 1, axis.pitch, scratch, pitch}, &ahead};
  if (!axis.mirrored) return gemm_into(out, inner, axis.nodes, columns, even, kAdds);
  FetchingFactors<T> odd = even;
  odd.depth = axis.modes - axis.even;
  odd.a += axis.even * axis.pitch;
  odd.b += axis.even * pitch;
  T* last = out + (axis.nodes - 1) * inner;
  gemm_pair(half_length(axis, axis.nodes), columns, even, odd,
            [=](Index j, Index c, Vec<T> e, Vec<T> o) FH_LAMBDA {
              T *own = out + j * inner + c, *image = last - j * inner + c;
              const Vec<T> sum = kAdds ? load(own, columns - c) + (e + o) : e + o;
              store(image, kAdds ? load(image, columns - c) + (e - o) : e - o, columns - c);
              store(own, sum, columns - c);
            });
}

Index count_tiles(const Step& step, Index planes) {
  const Index outer = planes * step.outer;
  return step.inner == 1 ? ceil_div(outer, kRows) : outer * ceil_div(step.inner, kColumns);
}

template <class T>
void run_tiles(const Step& step, bool expand, bool adds, Index planes, const T* in, T* out,
               Index begin, Index end, bool cold, T* scratch) {
  const Axis& axis = step.axis;
  const Index in_size = (expand ? axis.modes : axis.nodes) * step.inner;
  const Index out_size = (expand ? axis.nodes : axis.modes) * step.inner;
  const Index across = ceil_div(step.inner, kColumns);
  const auto first_row = [&](Index tile) { return step.inner == 1 ? tile * kRows : tile / across; };
  const auto grid_tile = [&](Index tile) {
    return (expand ? out : in) + first_row(tile) * axis.nodes * step.inner +
           tile % across * kColumns;
  };
  for (Index tile = begin; tile < end; ++tile) {
    const Index outer = first_row(tile);
    const Index column = tile % across * kColumns;
    const T* from = in + outer * in_size + column;
    T* to = out + outer * out_size + column;
    const T* next = cold ? grid_tile(tile + 1) : nullptr;
    const Index rows = smaller(kRows, planes * step.outer - outer);
    const Index columns = smaller(kColumns, step.inner - column);
    if (step.inner > 1 && expand) {
      (adds ? expand_columns<true, T> : expand_columns<false, T>)(axis, from, to, step.inner,
                                                                  columns, next, scratch);
    } else if (step.inner > 1) {
      project_columns(axis, from, to, step.inner, columns, next, scratch);
    } else if (expand) {
      const Index half = half_length(axis, axis.nodes);
      for (Index j = 0; j < half; j += kSegment) {
        (adds ? expand_rows<true, T> : expand_rows<false, T>)(axis, j, smaller(kSegment, half - j),
                                                              axis.nodes - 2 * j, rows, from,
                                                              axis.modes, 1, to + j, axis.nodes);
      }
    } else {
      project_rows(axis, from, to, rows, next, scratch);
    }
  }
}

template <class T>
void transform(const Transform& t, Context& context) {
  Step steps[kMaxAxes];
  Index between = 1;  // the largest intermediate of one plane
  Index scratch_count = 0;
  Index operations = 0;
  for (int s = 0; s < t.rank; ++s) {
    const Step& step = steps[s] = Step(t, s);
    if (s > 0) between = larger(between, step.in_size);
    scratch_count = larger(scratch_count, scratch_size<T>(step));
    operations += t.planes * step.outer * step.inner * step.axis.nodes * step.axis.modes;
  }
  const int workers = count_workers(context, context.threads, operations);
  const bool by_planes = t.rank > 1 && (t.planes % workers == 0 || t.planes >= 8 * Index{workers});
  const Index cached = second_level_bytes() / 8 / Index{sizeof(T)};  // in a worker's intermediate
  const Index group =
      by_planes ? smaller(larger(1, cached / between), ceil_div(t.planes, workers)) : t.planes;
  const PerWorker<T> scratch(context, workers, scratch_count);
  const Index buffer_size = round_up(group * between, 16);
  const PerWorker<T> buffers(context, by_planes ? workers : 1, (t.rank > 2 ? 2 : 1) * buffer_size);
  if (!context.ready()) return;

  const int on_grid = t.expand ? t.rank - 1 : 0;  // the step whose data is not in cache
  // Takes `planes` planes through every axis; each(step, cold, in, out) runs one axis.
  const auto through_axes = [&](Index first, T* buffer, const auto& each) {
    const T* in = t.in.as<T>() + first * steps[0].in_size;
    for (int s = 0; s < t.rank; ++s) {
      T* out = s + 1 == t.rank ? t.out.as<T>() + first * steps[s].out_size
                               : buffer + s % 2 * buffer_size;
      each(steps[s], s == on_grid, in, out);
      in = out;
    }
  };
  if (by_planes) {
    parallel_for(context, workers, t.planes, [&](int worker, Index begin, Index end) {
      for (Index first = begin; first < end && !context.interrupted(); first += group) {
        const Index planes = smaller(group, end - first);
        through_axes(first, buffers[worker], [&](const Step& step, bool cold, const T* in, T* out) {
          run_tiles(step, t.expand, t.adds && cold, planes, in, out, 0, count_tiles(step, planes),
                    cold, scratch[worker]);
        });
      }
    });
  } else {
    through_axes(0, buffers[0], [&](const Step& step, bool cold, const T* in, T* out) {
      parallel_for(context, workers, count_tiles(step, t.planes),
                   [&](int worker, Index begin, Index end) {
                     run_tiles(step, t.expand, t.adds && cold, t.planes, in, out, begin, end, cold,
                               scratch[worker]);
                   });
    });
  }
}

}  // namespace

FH_ENTRY(Transform, transform)

}  // namespace fredholm::FH_ISA
