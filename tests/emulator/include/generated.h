// What NVRTC gives a generated kernel without any header, on the host. Unlike cuda_runtime.h it
// needs nothing of the C++ library but the elementary functions, so that kernels compile quickly.
#include <math.h>

#include "hooks.h"

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(...)

extern "C" {
__attribute__((visibility("default"))) emulator::Hooks hooks;
}

struct Coordinates {
  unsigned x;
};

#define threadIdx (Coordinates{*hooks.thread})
#define blockIdx (Coordinates{*hooks.block})

// This turns the declaration of the array into that of a function which returns it.
#define shared_bytes (&running_shared())
inline unsigned char (&running_shared())
    [] { return *static_cast<unsigned char (*)[]>(*hooks.shared); }

inline void __syncthreads(int line = __builtin_LINE()) {
  hooks.barrier("the formula", line);
}

inline int __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  static int ayes;
  ayes += vote;
  __syncthreads(line);
  const bool is_carried = ayes > 0;
  __syncthreads(line);
  ayes -= vote;
  return is_carried;
}

template <class Value>
const Value* meet(Value value) {
  Value* lanes = static_cast<Value*>(hooks.meeting_place());
  lanes[threadIdx.x % 32] = value;
  hooks.await_warp();
  return lanes;
}

template <class Value>
Value __shfl_sync(unsigned /*all lanes*/, Value value, int lane) {
  return meet(value)[lane];
}

template <class Value>
Value __shfl_xor_sync(unsigned /*all lanes*/, Value value, int distance) {
  return meet(value)[threadIdx.x % 32 ^ distance];
}

inline unsigned __ballot_sync(unsigned /*all lanes*/, bool vote) {
  const bool* lanes = meet(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] ? 1U << lane : 0;
  return votes;
}

inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// What the driver calls. The kernel's one parameter is copied from the host's bytes.
#define EXPORT_KERNEL(name)                                                              \
  extern "C" __attribute__((visibility("default"))) void run_##name(void** parameters) { \
    Arguments arguments;                                                                 \
    __builtin_memcpy(&arguments, parameters[0], sizeof(arguments));                      \
    name(arguments);                                                                     \
  }
