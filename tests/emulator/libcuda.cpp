// Takes the place of libcuda.so.1, so that `cuda.bindings` finds the functions of driver.cpp. It is
// a library of its own, since the emulator must not hide a machine's real driver.
#include <dlfcn.h>

#include <cstdint>

extern "C" {

__attribute__((visibility("default"))) void* emulator_handle = nullptr;

__attribute__((visibility("default"))) int cuGetProcAddress_v2(const char* name, void** function,
                                                               int /*version*/,
                                                               std::uint64_t /*flags*/,
                                                               int* /*status*/) {
  *function = dlsym(emulator_handle, name);
  return 0;
}
}
