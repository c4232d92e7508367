// out[i] = sum_c copies[c, i], added in double precision.
//
// Neighbouring threads take neighbouring numbers. A weight's gradient has few numbers and hundreds
// of copies, so up to 32 threads share each number and meet in shared memory.
#include "cuda/reduce.h"

namespace fredholm::cuda {
namespace {

template <class T>
struct Reduce {
  static constexpr int kThreads = 256;
  static constexpr int kResident = 4;

  struct Job {
    Partials<T> partials;
    int width;  // numbers per block
    Index blocks;
  };
  Job jobs[4];

  FH_DEVICE void operator()(Index block) const {
    const Job* job = jobs;
    for (; block >= job->blocks; ++job) block -= job->blocks;
    const Partials<T> partials = job->partials;
    const int width = job->width;
    const int sharers = kThreads / width;
    const int thread = thread_index();
    const Index i = block * width + thread % width;

    double sum = 0;
    if (i < partials.size) {
#pragma unroll 8
      for (Index c = thread / width; c < partials.count; c += sharers) sum += partials[c][i];
    }
    double* sums = shared_memory<double>();
    sums[thread] = sum;
    __syncthreads();
    if (thread >= width || i >= partials.size) return;
    for (int other = thread + width; other < kThreads; other += width) sum += sums[other];
    partials.out[i] = static_cast<T>(sum);
  }
};

}  // namespace

template <class T>
void reduce(const Context& context, std::initializer_list<Partials<T>> results) {
  constexpr int kThreads = Reduce<T>::kThreads;
  Reduce<T> kernel{};
  auto* job = kernel.jobs;
  Index blocks = 0;
  for (const Partials<T>& result : results) {
    if (result.count <= 1) continue;
    int width = kThreads;
    while (width > 8 && result.count * width > 16 * kThreads) width /= 2;
    *job = {result, width, ceil_div(result.size, width)};
    blocks += job++->blocks;
  }
  if (blocks > 0) launch(context, kernel, blocks, kThreads * sizeof(double));
}

template void reduce(const Context&, std::initializer_list<Partials<float>>);
template void reduce(const Context&, std::initializer_list<Partials<double>>);

}  // namespace fredholm::cuda
