// The size of a core's own cache, from which kernels take the sizes of their larger tiles.
#pragma once

#include <unistd.h>

#include "common/portable.h"

namespace fredholm::FH_ISA {

inline Index second_level_bytes() {
  constexpr Index kLeast = Index{256} * 1024, kMost = Index{2048} * 1024;
  // Some systems report 0, and some a cache that several cores share.
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported <= 0 ? 2 * kLeast : larger(kLeast, smaller(reported, kMost));
}

}  // namespace fredholm::FH_ISA
