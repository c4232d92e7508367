// The part of CUDA's driver that launches generated kernels. Its images are the paths of libraries
// that generated.py has built. Like the driver, it needs the right context on the calling thread.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <array>
#include <string>
#include <vector>

#include "hooks.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// The values of CUresult and CUdevice_attribute.
constexpr int kSuccess = 0, kInvalidValue = 1, kInvalidDevice = 101, kInvalidImage = 200;
constexpr int kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500, kLaunchFailed = 719;
constexpr int kMultiprocessorCount = 16;

struct Context {
  int unused;
};

struct Handle {  // of a module or a function
  const Context* context;
  void* address;
};

std::array<Context, 2> contexts;  // two cards, so that a test can mix them up
thread_local std::vector<const Context*> stack;
thread_local std::string message;
thread_local void* last_stream = nullptr;

int fail(int status, const std::string& text) {
  message = text;
  return status;
}

int require_context_of(const Handle* handle) {
  if (stack.empty()) return fail(kInvalidContext, "invalid device context");
  if (handle != nullptr && handle->context != stack.back()) {
    return fail(kInvalidHandle, "invalid resource handle");
  }
  return kSuccess;
}

}  // namespace

EXPORT void* emulator_last_stream() { return last_stream; }
EXPORT long emulator_contexts() { return static_cast<long>(stack.size()); }

EXPORT int cuInit(unsigned flags) { return flags == 0 ? kSuccess : fail(kInvalidValue, "flags"); }

EXPORT int cuDriverGetVersion(int* version) {
  *version = 12080;
  return kSuccess;
}

EXPORT int cuGetErrorString(int /*status*/, const char** text) {
  *text = message.c_str();
  return kSuccess;
}

EXPORT int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 || ordinal == 1 ? kSuccess : fail(kInvalidDevice, "invalid device ordinal");
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  if (attribute != kMultiprocessorCount) return fail(kInvalidValue, "unknown attribute");
  return cudaDeviceGetAttribute(value, cudaDevAttrMultiProcessorCount, 0);
}

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
  *context = &contexts.at(device);
  return kSuccess;
}

EXPORT int cuCtxPushCurrent(const Context* context) {
  if (context != &contexts[0] && context != &contexts[1]) {
    return fail(kInvalidContext, "invalid device context");
  }
  stack.push_back(context);
  return kSuccess;
}

EXPORT int cuCtxPopCurrent(const Context** context) {
  if (const int status = require_context_of(nullptr)) return status;
  *context = stack.back();
  stack.pop_back();
  return kSuccess;
}

EXPORT int cuModuleLoadData(Handle** module, const char* image) {
  if (const int status = require_context_of(nullptr)) return status;
  void* library = dlopen(image, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return fail(kInvalidImage, dlerror());
  *static_cast<emulator::Hooks*>(dlsym(library, "hooks")) = {&threadIdx.x,
                                                             &blockIdx.x,
                                                             &emulator::shared,
                                                             emulator::barrier,
                                                             emulator::meeting_place,
                                                             emulator::await_warp};
  *module = new Handle{stack.back(), library};
  return kSuccess;
}

EXPORT int cuModuleGetFunction(Handle** function, const Handle* module, const char* name) {
  if (const int status = require_context_of(module)) return status;
  void* address = dlsym(module->address, (std::string("run_") + name).c_str());
  if (address == nullptr) return fail(kNotFound, "named symbol not found");
  *function = new Handle{stack.back(), address};
  return kSuccess;
}

EXPORT int cuLaunchKernel(const Handle* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  if (const int status = require_context_of(function)) return status;
  if (parameters == nullptr || extra != nullptr) return fail(kInvalidValue, "invalid parameters");
  last_stream = stream;
  const auto run = reinterpret_cast<void (*)(void**)>(function->address);
  const cudaError_t status =
      emulator::launch(function->address, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                       shared_bytes, [=] { run(parameters); });
  if (status == cudaSuccess) return kSuccess;
  return fail(status == cudaErrorInvalidValue ? kInvalidValue : kLaunchFailed,
              cudaGetErrorString(cudaGetLastError()));
}
