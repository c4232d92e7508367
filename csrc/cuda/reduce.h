// Sums that several blocks share. Each block adds into its own copy of the result, and a second
// kernel adds the copies in a fixed order, so no result depends on the order in which blocks run.
#pragma once

#include <initializer_list>

#include "cuda/launch.h"

namespace fredholm::cuda {

// The most numbers that a kernel adds one after another in its own precision.
constexpr Index kLongestSum = 256;

// A sum of `steps` steps, cut into `parts` runs of `length`. None of the runs is empty.
struct Split {
  Index steps = 1;
  Index length = 1;
  Index parts = 1;

  Split() = default;
  // Aims at `wanted` parts, with runs of about `shortest` to `longest` steps.
  Split(Index count, Index wanted, Index shortest, Index longest) : steps(count) {
    const Index aim = smaller(longest, larger(shortest, ceil_div(steps, larger(1, wanted))));
    parts = ceil_div(steps, aim);
    length = ceil_div(steps, parts);
  }

  [[nodiscard]] FH_INLINE Index begin(Index part) const { return part * length; }
  [[nodiscard]] FH_INLINE Index end(Index part) const { return smaller(steps, begin(part + 1)); }
  [[nodiscard]] FH_INLINE int size(Index part) const {
    return static_cast<int>(end(part) - begin(part));
  }
};

// `count` copies of a result of `size` numbers. A single copy is the result itself.
template <class T>
struct Partials {
  T* out = nullptr;
  T* copies = nullptr;
  Index size = 0;
  Index count = 0;

  Partials() = default;
  Partials(Context& context, Array result, Index numbers, Index parts)
      : out(result.as<T>()),
        copies(parts > 1 ? context.take<T>(parts * numbers) : out),
        size(numbers),
        count(parts) {}

  FH_INLINE T* operator[](Index part) const { return copies + part * size; }
};

// Finishes up to four results in one launch, or in none if each has a single copy.
template <class T>
void reduce(const Context& context, std::initializer_list<Partials<T>> results);

}  // namespace fredholm::cuda
