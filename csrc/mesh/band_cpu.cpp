// A band matrix along one axis of a grid, or its transpose. See `Band` in args.h.
//
// Vectors run across the later axes, so one weight serves a whole vector. Along the last axis, a
// few lines are transposed into a buffer first, and so become such a vector.
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "mesh/args.h"

namespace fredholm::FH_ISA {
namespace {

// Both arrays have rows of `columns` numbers, `pitch` apart.
template <class T>
struct Plane {
  T* values;
  T* sums;
  Index pitch, columns;

  void gather(const Band& b, Index begin, Index end) const {
    for (Index i = begin; i < end; ++i) {
      const T* weights = b.weights.as<T>() + i * b.width;
      const T* from = values + b.first(i) * pitch;
      for (Index c = 0; c < columns; c += kLanes<T>) {
        Vec<T> sum{};
        for (Index k = 0; k < b.width; ++k)
          if (weights[k] != 0) sum += weights[k] * load(from + k * pitch + c, columns - c);
        store(sums + i * pitch + c, sum, columns - c);
      }
    }
  }

  void scatter(const Band& b) const {
    for (Index j = 0; j < b.nodes; ++j) std::memset(values + j * pitch, 0, columns * sizeof(T));
    for (Index i = 0; i < b.outputs; ++i) {
      const T* weights = b.weights.as<T>() + i * b.width;
      T* to = values + b.first(i) * pitch;
      for (Index c = 0; c < columns; c += kLanes<T>) {
        const Vec<T> sum = load(sums + i * pitch + c, columns - c);
        for (Index k = 0; k < b.width; ++k) {
          T* own = to + k * pitch + c;
          if (weights[k] != 0) store(own, load(own, columns - c) + weights[k] * sum, columns - c);
        }
      }
    }
  }
};

template <class T>
Plane<T> plane_of(const Band& b, Index plane, Index column, Index columns) {
  return {b.values.as<T>() + plane * b.nodes * b.inner + column,
          b.sums.as<T>() + plane * b.outputs * b.inner + column, b.inner,
          smaller(columns, b.inner - column)};
}

Index cost(const Band& b) { return b.outer * b.inner * (b.nodes + b.outputs * b.width); }

template <class T>
void along_lines(const Band& b, Context& context) {
  constexpr Index L = kLanes<T>;
  const Index tasks = ceil_div(b.outer, L);
  const int workers = count_workers(context, tasks, cost(b));
  const PerWorker<T> buffers(context, workers, (b.nodes + b.outputs) * L);
  if (!context.ready()) return;
  parallel_for(context, workers, tasks, [&](int worker, Index begin, Index end) {
    const Plane<T> own{buffers[worker], buffers[worker] + b.nodes * L, L, L};
    for (Index line = begin * L; line < end * L; line += L) {
      const Plane<T> given = plane_of<T>(b, line, 0, 1);
      const Index lines = smaller(L, b.outer - line);
      if (b.is_transposed) {
        transpose(own.sums, L, given.sums, b.outputs, lines, b.outputs, kPadded);
        own.scatter(b);
        transpose(given.values, b.nodes, own.values, L, b.nodes, lines, kUnpadded);
      } else {
        transpose(own.values, L, given.values, b.nodes, lines, b.nodes, kPadded);
        own.gather(b, 0, b.outputs);
        transpose(given.sums, b.outputs, own.sums, L, b.outputs, lines, kUnpadded);
      }
    }
  });
}

template <class T>
void gather_line(const Band& b, const Plane<T>& line, Index begin, Index end) {
  for (Index i = begin; i < end; ++i) {
    const T *weights = b.weights.as<T>() + i * b.width, *from = line.values + b.first(i);
    T sum = 0;
    for (Index k = 0; k < b.width; ++k) sum += weights[k] == 0 ? 0 : weights[k] * from[k];
    line.sums[i] = sum;
  }
}

template <class T>
void scatter_line(const Band& b, const Plane<T>& line) {
  std::memset(line.values, 0, b.nodes * sizeof(T));
  for (Index i = 0; i < b.outputs; ++i) {
    const T *weights = b.weights.as<T>() + i * b.width, sum = line.sums[i];
    T* to = line.values + b.first(i);
    FH_ROLLED
    for (Index k = 0; k < b.width; ++k) to[k] += weights[k] == 0 ? 0 : weights[k] * sum;
  }
}

template <class T>
void band(const Band& b, Context& context) {
  constexpr Index kColumns = 256, kOutputs = 64;
  if (b.inner == 1 && b.outer >= 3) return along_lines<T>(b, context);
  if (!context.ready()) return;
  const Index pieces =
      b.is_transposed ? ceil_div(b.inner, kColumns) : ceil_div(b.outputs, kOutputs);
  const int workers = count_workers(context, b.outer * pieces, cost(b));
  parallel_for(context, workers, b.outer * pieces, [&](int, Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index piece = task % pieces;
      if (b.is_transposed) {
        const Plane<T> own = plane_of<T>(b, task / pieces, piece * kColumns, kColumns);
        b.inner == 1 ? scatter_line(b, own) : own.scatter(b);
      } else {
        const Plane<T> own = plane_of<T>(b, task / pieces, 0, b.inner);
        const Index first = piece * kOutputs, last = smaller(b.outputs, first + kOutputs);
        b.inner == 1 ? gather_line(b, own, first, last) : own.gather(b, first, last);
      }
    }
  });
}

}  // namespace

FH_ENTRY(Band, band)

}  // namespace fredholm::FH_ISA
