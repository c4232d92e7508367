// Some rectangles of the matrix of all pairs. ops/blocks.py builds them.
#pragma once

#include "common/context.h"

namespace fredholm {

struct Run {
  Index begin, end;  // never empty

  [[nodiscard]] FH_INLINE Index size() const { return end - begin; }
};

// Each task joins a run of queries to some runs of sources. No two tasks share a query.
struct Blocks {
  static constexpr int kMostQueries = 128;

  struct Task {
    Run queries, runs;
  };

  Array tasks, runs;
  Index count = 0;

  [[nodiscard]] FH_INLINE Task task(Index index) const { return tasks.as<Task>()[index]; }
  [[nodiscard]] FH_INLINE Run sources(Index run) const { return runs.as<Run>()[run]; }
};

}  // namespace fredholm
