// The part of CUDA that the kernels use, on the host. With this folder on the include path, the .cu
// files compile unchanged as C++.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <functional>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline

#define __launch_bounds__(threads, blocks)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned a = 1, unsigned b = 1, unsigned c = 1) : x(a), y(b), z(c) {}
};

inline dim3 threadIdx;
inline dim3 blockIdx;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {
  int ptxVersion;
};
using cudaStream_t = struct CUstream_st*;

namespace emulator {

inline void* shared = nullptr;          // the running block's shared memory
inline bool is_first_to_go_on = false;  // of its warp, since that last met

void barrier(const char* file, int line);
void require_whole_warp(unsigned mask, int lane);
void require_shared(const void* start, std::size_t bytes);
int ptx_version();
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const void* kernel, dim3 grid, dim3 block, std::size_t shared_bytes,
                   const std::function<void()>& body);

constexpr std::size_t kMostPublished = 48;
void* meeting_place();
void await_warp();

// Waits for the warp, and returns the values of all its lanes. They last until it meets again.
template <class T>
const T* meet(const T& value) {
  static_assert(sizeof(T) <= kMostPublished);
  T* lanes = static_cast<T*>(meeting_place());
  lanes[threadIdx.x % 32] = value;
  await_warp();
  return lanes;
}

}  // namespace emulator

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::barrier(file, line);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  emulator::require_whole_warp(mask, lane);
  return emulator::meet(value)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  emulator::require_whole_warp(mask, 0);
  const bool* lanes = emulator::meet(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] ? 1U << lane : 0;
  return votes;
}

inline void __syncwarp() { emulator::meet(0); }

inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Fibers switch only at barriers and shuffles.
inline void atomicAdd(double* to, double value) { *to += value; }
inline void atomicAdd(float* to, float value) { *to += value; }

template <class T>
T __ldg(const T* from) {
  return *from;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline double cospi(double x) { return std::cos(M_PI * std::remainder(x, 2.0)); }
inline double sinpi(double x) { return std::sin(M_PI * std::remainder(x, 2.0)); }
inline float cospif(float x) { return static_cast<float>(cospi(x)); }
inline float sinpif(float x) { return static_cast<float>(sinpi(x)); }

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* /*kernel*/) {
  attributes->ptxVersion = emulator::ptx_version();
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute /*name*/, int value) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), value);
}

template <class A, class B>
cudaError_t cudaLaunchKernel(void (*kernel)(A, B), dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t /*stream*/) {
  return emulator::launch(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, [=] {
    kernel(*static_cast<A*>(arguments[0]), *static_cast<B*>(arguments[1]));
  });
}
