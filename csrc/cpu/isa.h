// The choice of instruction set, made at run time.
#pragma once

#include <string>
#include <vector>

namespace fredholm {

// The instruction sets that this build has and this processor runs, slowest first. The first is the
// compiler's default: SSE2 on x86-64 and NEON on Arm.
inline std::vector<std::string> supported_isas() {
#ifdef __aarch64__
  std::vector<std::string> names{"neon"};
#else
  std::vector<std::string> names{"baseline"};
#endif
#ifdef FH_WIDE_VECTORS
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.emplace_back("avx2");
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw")) {
    return names;
  }
  names.emplace_back("avx512");
#endif
  return names;
}

}  // namespace fredholm
