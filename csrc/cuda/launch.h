// Launching a kernel on the call's device and stream. Nothing here allocates, copies or waits, so
// every call can be captured in a CUDA graph.
//
// A kernel is a struct of arguments with `operator()(Index block)`, its largest block `kThreads`,
// and `kResident`, the blocks that one multiprocessor's registers must hold at once.
#pragma once

#include <cuda_runtime.h>

#include "common/context.h"
#include "cuda/device.h"

#define FH_DEVICE __device__ __forceinline__

namespace fredholm::cuda {

constexpr int kSharedDefault = 48 * 1024;  // more than this needs the opt-in attribute
constexpr int kSharedOnAnyCard = 64 * 1024;
constexpr Index kGridLimit = 0x7fffffff;

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

// Makes a device current, and then the caller's again, since torch shares that setting.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

// How many blocks the card runs at once, at up to `resident` on each multiprocessor.
Index wave_size(const Context& context, int resident, int shared_bytes);

// The most shared memory that a block can have on the card.
int shared_limit(int device);

// Whether a float call's products go to the tensor cores.
inline bool uses_tensor_cores(const Context& context) {
  return !context.is_double && context.precision != Precision::kFull &&
         has_tensor_cores(context.device);
}

// The shuffle shows the compiler that all lanes agree. It then keeps what follows from the result
// in the warp's own registers, and knows that branches on it do not diverge.
FH_DEVICE int warp_index() {
  return __shfl_sync(0xffffffffU, static_cast<int>(threadIdx.x / 32), 0);
}

// threadIdx.x, read anew each time. Otherwise the compiler hoists every address that depends on it
// out of a kernel's outer loops, and runs out of registers.
FH_DEVICE int thread_index() {
#ifdef FH_EMULATE
  return static_cast<int>(threadIdx.x);
#else
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
#endif
}

FH_DEVICE int lane_index() { return thread_index() % 32; }

// For the few addresses that are worth their registers.
FH_DEVICE int kept_lane_index() { return static_cast<int>(threadIdx.x % 32); }

// As thread_index(), for a block's or a loop's counter: what depends on the result is computed
// again, and not kept in registers since its last use.
template <class Integer>
FH_DEVICE Integer anew(Integer value) {
#ifndef FH_EMULATE
  if constexpr (sizeof(Integer) == 4) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
#endif
  return value;
}

template <class T>
FH_DEVICE T* shared_memory() {
#ifdef FH_EMULATE
  return static_cast<T*>(emulator::shared);
#else
  extern __shared__ __align__(16) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
#endif
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    entry(const __grid_constant__ Kernel kernel, Index first_block) {
  kernel(first_block + blockIdx.x);
}

template <class Kernel>
void launch(const Context& context, Kernel kernel, Index blocks, int shared_bytes,
            int threads = Kernel::kThreads) {
  const DeviceGuard guard(context.device);
  if (shared_bytes > kSharedDefault) {
    // Always the same value, so that two host threads cannot undo each other's request.
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit(context.device)),
          "reserving shared memory");
  }
  for (Index first = 0; first < blocks; first += kGridLimit) {
    const dim3 grid(static_cast<unsigned>(smaller(kGridLimit, blocks - first)));
    void* arguments[] = {&kernel, &first};
    check(cudaLaunchKernel(entry<Kernel>, grid, dim3(threads), arguments, shared_bytes,
                           static_cast<cudaStream_t>(context.stream)),
          "launching a kernel");
  }
}

// Takes the fastest digit, of the given base, off a block or tile number.
FH_INLINE Index pop_digit(Index& number, Index base) {
  const Index rest = number / base;
  const Index digit = number - rest * base;
  number = rest;
  return digit;
}

// How much of `remaining` goes into a tile of `most`.
FH_INLINE int clip(Index remaining, int most) {
  return static_cast<int>(larger(0, smaller(remaining, most)));
}

}  // namespace fredholm::cuda
