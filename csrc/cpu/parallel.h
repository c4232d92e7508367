// Threads, from the OpenMP pool that torch uses. Work is split by a fixed rule and partial sums are
// added in a fixed order, so results repeat bit for bit at one thread count.
#pragma once

#include "common/context.h"
#include "cpu/simd.h"

namespace fredholm::FH_ISA {

// One buffer per worker, on separate cache lines.
template <class T>
struct PerWorker {
  Index stride;
  T* data;

  PerWorker(Context& context, int workers, Index count)
      : stride(round_up(count, 16)), data(context.take<T>(stride * workers)) {}
  T* operator[](int worker) const { return data + worker * stride; }
};

// How many workers `tasks` can keep busy, when they take `operations` multiply-adds in all.
inline int count_workers(const Context& context, Index tasks, Index operations) {
  constexpr Index kWorthAThread = 1 << 16;
  return static_cast<int>(
      larger(1, smaller(smaller(context.threads, tasks), operations / kWorthAThread)));
}

// Calls body(worker, begin, end) for consecutive shares of [0, tasks).
template <class Body>
void parallel_for(const Context& context, int workers, Index tasks, const Body& body) {
  if (workers == 1) return body(0, Index{0}, tasks);
  // Always torch's full team: libgomp ends and restarts threads when the team size changes.
#pragma omp parallel for num_threads(context.threads) schedule(static, 1)
  for (int worker = 0; worker < workers; ++worker) {
    body(worker, tasks * worker / workers, tasks * (worker + 1) / workers);
  }
}

// Sums of very many terms, one set per worker. Kernels add into `recent`, which moves into double
// precision totals every few tiles, so that the error does not grow with the number of points.
template <class T>
class LongSums {
 public:
  LongSums(Context& context, int workers, Index count)
      : workers_(workers),
        count_(count),
        recent_(context, workers, count),
        totals_(context, workers, count) {}

  T* start(int worker) const {
    std::memset(totals_[worker], 0, count_ * sizeof(double));
    std::memset(recent_[worker], 0, count_ * sizeof(T));
    return recent_[worker];
  }

  [[nodiscard]] T* recent(int worker) const { return recent_[worker]; }
  [[nodiscard]] double* totals(int worker) const { return totals_[worker]; }

  // To be called after each tile with a running count, and last with 0.
  void tile_done(int worker, Index count) const {
    if (count % 32 != 0) return;
    T* recent = recent_[worker];
    double* totals = totals_[worker];
    for (Index i = 0; i < count_; ++i) {
      totals[i] += recent[i];
      recent[i] = 0;
    }
  }

  // The sums of one worker alone, for reading.
  [[nodiscard]] LongSums only(int worker) const {
    LongSums one = *this;
    one.workers_ = 1;
    one.totals_.data = totals_[worker];
    return one;
  }

  // Writes the rows x columns sums at offset + i * row_stride + j * column_stride, row by row.
  void read(T* out, Index offset, Index rows, Index row_stride, Index columns,
            Index column_stride) const {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) {
        const Index at = offset + i * row_stride + j * column_stride;
        double sum = 0;
        for (int worker = 0; worker < workers_; ++worker) sum += totals_[worker][at];
        out[i * columns + j] = static_cast<T>(sum);
      }
    }
  }

  // Writes `count` sums from `offset` on, each of which was kept as a vector.
  void read_lanes(T* out, Index offset, Index count) const {
    for (Index i = 0; i < count; ++i, offset += kLanes<T>) {
      double sum = 0;
      for (int worker = 0; worker < workers_; ++worker) {
        for (int l = 0; l < kLanes<T>; ++l) sum += totals_[worker][offset + l];
      }
      out[i] = static_cast<T>(sum);
    }
  }

 private:
  int workers_;
  Index count_;
  PerWorker<T> recent_;
  PerWorker<double> totals_;
};

}  // namespace fredholm::FH_ISA
