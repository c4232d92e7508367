// A small kernel with a choice of planted faults, to show that the emulator notices them.
#include <stdexcept>
#include <string>

#include "cuda/tile.h"

namespace fredholm::cuda {
namespace {

// In the order of FAULTS in test_cuda_kernels.py.
enum Fault : std::uint8_t {
  kNone,
  kMissingBarrier,
  kMissingWait,
  kUnwrittenShared,
  kDivergentBarrier,
  kEarlyExit,
  kDivergentShuffle,
  kSharedOverrun,
  kMisalignedCopy,
  kTooMuchShared,
  kTooManyThreads
};

// Reverses 64 numbers through shared memory.
template <int kBlock>
struct Reverse {
  static constexpr int kThreads = kBlock;
  static constexpr int kResident = 1;

  Fault fault;
  const float* in;
  float* out;

  FH_DEVICE void operator()(Index /*block*/) const {
    float* tile = shared_memory<float>();
    const int i = thread_index();
    if (fault == kEarlyExit && i >= 32) return;
    if (fault == kDivergentShuffle && i == 5) __shfl_xor_sync(0xffffffffU, 0.0F, 1);
    if (fault == kSharedOverrun) tile[i + 1] = 0;
    if (fault == kMisalignedCopy) __pipeline_memcpy_async(tile + 1, in, 16);
    if (fault != kUnwrittenShared || i != 5) copy_or_clear<1>(tile + i, in + i, true);
    __pipeline_commit();
    if (fault != kMissingWait) __pipeline_wait_prior(0);
    if (fault == kDivergentBarrier && i < 32) __syncthreads();
    if (fault != kMissingBarrier) __syncthreads();
    out[i] = tile[kThreads - 1 - i];
    __pipeline_wait_prior(0);
  }
};

}  // namespace

// Returns the launch's error, or an empty string.
extern "C" __attribute__((visibility("default"))) const char* reverse_with_fault(int code,
                                                                                 const float* in,
                                                                                 float* out) {
  const auto fault = static_cast<Fault>(code);
  static std::string message;
  message.clear();
  try {
    if (fault == kTooManyThreads) launch(Context{}, Reverse<2048>{fault, in, out}, 1, 0);
    launch(Context{}, Reverse<64>{fault, in, out}, 1,
           fault == kTooMuchShared ? shared_limit(0) + 4 : bytes_of<float>(64));
  } catch (const std::runtime_error& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace fredholm::cuda
