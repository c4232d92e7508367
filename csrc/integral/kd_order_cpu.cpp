// The k-d order, by selecting each run's middle point rather than sorting the run, which takes
// n log n in all. Equal coordinates keep the order of their positions, so that copies of one point
// lie in that order too.
#include <algorithm>
#include <limits>

#include "cpu/parallel.h"
#include "integral/nearest_args.h"

namespace fredholm::FH_ISA {
namespace {

template <class T>
struct Entry {
  T key;
  Index position;
};

// The points of one mesh. A run starts at `begin`, and has `length` points unless the mesh ends.
template <class T>
struct Runs {
  static constexpr T kAbsent = std::numeric_limits<T>::infinity();

  const KdOrder& args;
  const T* points;
  Entry<T>* entries;

  [[nodiscard]] T coordinate(Index i, int axis) const {
    return points[entries[i].position * args.dimension + axis];
  }

  [[nodiscard]] int longest_axis(Index begin, Index end) const {
    int longest = 0;
    T most = 0;
    for (int a = 0; a < args.dimension; ++a) {
      T low = kAbsent;
      T high = -kAbsent;
      for (Index i = begin; i < end; ++i) {
        const T value = coordinate(i, a);
        if (value == kAbsent) continue;
        low = value < low ? value : low;
        high = value > high ? value : high;
      }
      longest = high - low > most ? a : longest;
      most = high - low > most ? high - low : most;
    }
    return longest;
  }

  void cut(Index begin, Index length) const {
    const Index middle = begin + length / 2;
    const Index end = smaller(args.count, begin + length);
    if (middle >= end) return;
    const int axis = longest_axis(begin, end);
    for (Index i = begin; i < end; ++i) entries[i].key = coordinate(i, axis);
    std::nth_element(entries + begin, entries + middle, entries + end,
                     [](const Entry<T>& a, const Entry<T>& b) {
                       return a.key < b.key || (a.key == b.key && a.position < b.position);
                     });
  }

  void cut_to_leaves(Index begin, Index length) const {
    if (length == args.leaf || begin >= args.count) return;
    cut(begin, length);
    cut_to_leaves(begin, length / 2);
    cut_to_leaves(begin + length / 2, length / 2);
  }
};

template <class T>
void kd_order(const KdOrder& args, Context& context) {
  const Index total = args.meshes * args.count;
  auto* entries = context.take<Entry<T>>(total);
  if (!context.ready()) return;
  for (Index mesh = 0; mesh < args.meshes; ++mesh) {
    for (Index i = 0; i < args.count; ++i) entries[mesh * args.count + i].position = i;
  }

  Index length = args.leaf;
  while (length < args.count) length *= 2;
  // Level by level until every thread has several runs. Each run is then finished while it is in
  // the cache.
  for (bool is_last = false; !is_last && length > args.leaf; length /= 2) {
    const Index per_mesh = ceil_div(args.count, length);
    const Index tasks = args.meshes * per_mesh;
    is_last = tasks >= Index{8} * context.threads;
    const int workers = count_workers(context, tasks, 32 * total);
    parallel_for(context, workers, tasks, [&](int /*worker*/, Index begin, Index end) {
      for (Index task = begin; task < end; ++task) {
        const Index first = task / per_mesh * args.count;
        const Runs<T> runs{args, args.points.as<T>() + first * args.dimension, entries + first};
        const Index start = task % per_mesh * length;
        is_last ? runs.cut_to_leaves(start, length) : runs.cut(start, length);
      }
    });
  }
  for (Index i = 0; i < total; ++i) args.order.as<Index>()[i] = entries[i].position;
}

}  // namespace

FH_ENTRY(KdOrder, kd_order)

}  // namespace fredholm::FH_ISA
