// The host side of device.h and launch.h: errors, the current device, and the card's size.
#include "cuda/device.h"

#include <stdexcept>

#include "cuda/launch.h"

namespace fredholm::cuda {
namespace {

// It is built for the same architectures as every other kernel.
__global__ void probe() {}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "reading the device's properties");
  return value;
}

int loaded_architecture(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe), "loading the kernels");
  return attributes.ptxVersion;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later, unrelated check would report it again
  throw std::runtime_error(std::string("CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "finding the current device");
  // Setting the current device again would replace a context that torch has made current.
  if (previous_ != device) check(cudaSetDevice(device), "selecting the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Index wave_size(const Context& context, int resident, int shared_bytes) {
  constexpr int kReserved = 1024;  // the driver's share of each block's shared memory
  const int shared = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, context.device);
  return attribute(cudaDevAttrMultiProcessorCount, context.device) *
         larger(1, smaller(resident, shared / (shared_bytes + kReserved)));
}

int shared_limit(int device) { return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device); }

bool has_tensor_cores(int device) { return loaded_architecture(device) >= 80; }

std::string refusal(int device) {
  try {
    loaded_architecture(device);
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

// The kernels take channels 32 at a time, so any number fits. But each block of a backward pass
// has its own copy of the weights' gradient, and wider layers are plain matrix products anyway.
Index channel_limit(bool is_double) { return is_double ? 128 : 256; }

}  // namespace fredholm::cuda
