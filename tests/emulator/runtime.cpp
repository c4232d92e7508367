// The CUDA runtime of the card that FREDHOLM_EMULATOR_CARD names.
#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "block.h"

namespace {

constexpr int kSharedPerMultiprocessor = 228 * 1024;
constexpr std::size_t kSharedDefault = std::size_t{48} * 1024;

struct Card {
  int multiprocessors;
  int shared_per_block;
  int architecture;
};

// With only two multiprocessors, small inputs already make a block walk through several tiles.
constexpr Card kSmall{2, 64 * 1024, 80};
constexpr Card kLarge{132, 227 * 1024, 90};
constexpr Card kOld{2, 64 * 1024, 75};

Card current_card() {
  const char* setting = std::getenv("FREDHOLM_EMULATOR_CARD");
  const std::string name = setting != nullptr ? setting : "small";
  if (name == "small") return kSmall;
  if (name == "large") return kLarge;
  if (name == "old") return kOld;
  throw std::runtime_error("FREDHOLM_EMULATOR_CARD is " + name +
                           "; it must be small, large or old");
}

std::atomic<long> launches{0};
std::array<long, 64> recent_blocks{};
std::mutex running;  // kernels run without the GIL, and the fibers are global
std::map<const void*, std::size_t> allowed_shared;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string last_message;

cudaError_t report(cudaError_t status, const std::string& message) {
  last_message = message;
  return last_error = status;
}

cudaError_t require_device(int device) {
  return device == 0 ? cudaSuccess : report(cudaErrorInvalidValue, "invalid device ordinal");
}

}  // namespace

// How many kernels this process has launched. Tests call it through ctypes.
extern "C" __attribute__((visibility("default"))) long emulator_launches() { return launches; }

// The number of blocks in one of the latest launches, which count from 0.
extern "C" __attribute__((visibility("default"))) long emulator_blocks(long launch) {
  return recent_blocks[launch % recent_blocks.size()];
}

int emulator::ptx_version() { return current_card().architecture; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaSuccess ? "no error" : last_message.c_str();
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return require_device(device); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  switch (name) {
    case cudaDevAttrMultiProcessorCount:
      *value = current_card().multiprocessors;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = kSharedPerMultiprocessor;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = current_card().shared_per_block;
      break;
  }
  return require_device(device);
}

cudaError_t emulator::allow_shared(const void* kernel, int bytes) {
  if (bytes > current_card().shared_per_block)
    return report(cudaErrorInvalidValue, "too much shared memory");
  const std::lock_guard lock(running);
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t emulator::launch(const void* kernel, dim3 grid, dim3 block, std::size_t shared_bytes,
                             const std::function<void()>& body) {
  const std::lock_guard lock(running);
  try {
    if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) {
      throw std::invalid_argument("the emulator runs only one-dimensional launches");
    }
    if (grid.x < 1 || grid.x > 0x7fffffffU) throw std::invalid_argument("invalid grid size");
    if (block.x < 1 || block.x > 1024) throw std::invalid_argument("invalid block size");
    const auto allowed = allowed_shared.find(kernel);
    if (shared_bytes > (allowed == allowed_shared.end() ? kSharedDefault : allowed->second) ||
        std::cmp_greater(shared_bytes, current_card().shared_per_block)) {
      throw std::invalid_argument("too much shared memory");
    }
    const char* name = std::getenv("FREDHOLM_EMULATOR_ORDER");
    Order order(name != nullptr ? name : "forward");
    recent_blocks[launches++ % recent_blocks.size()] = grid.x;
    std::vector<unsigned> blocks;
    order.arrange(blocks, grid.x);
    for (const unsigned index : blocks) {
      blockIdx = {index, 0, 0};
      run_block(block.x, shared_bytes, order, body);
    }
    return cudaSuccess;
  } catch (const std::invalid_argument& error) {
    return report(cudaErrorInvalidValue, error.what());
  } catch (const std::runtime_error& error) {
    return report(cudaErrorLaunchFailure, error.what());
  }
}
