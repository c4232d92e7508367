// One fiber per thread. Each warp runs alone up to the next barrier, and each of its lanes alone up
// to the next shuffle. That is as far apart as CUDA lets them drift, so in one order or its reverse
// a missing barrier reads NaN or a stale number.
//
// ucontext only starts the fibers. They switch with _setjmp and _longjmp, which unlike swapcontext
// make no system call, and they are reused from block to block.
#include "block.h"

#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <numeric>
#include <stdexcept>

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr std::size_t kStackBytes = std::size_t{128} * 1024;
constexpr unsigned char kPoison = 0xff;  // NaN as a float and as a double
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kMargin = 0;  // the sanitizer guards the ends itself, against reads too
// Its own _longjmp looks the stack up at each switch, which is far too slow.
const auto jump =
    reinterpret_cast<void (*)(jmp_buf, int)>(dlsym(dlopen("libc.so.6", RTLD_LAZY), "_longjmp"));
#else
constexpr auto jump = _longjmp;
constexpr std::size_t kMargin = 4096;  // on both sides of shared memory
#endif

enum class State : std::uint8_t { kAtBarrier, kAtShuffle, kDone, kFailed };

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
  std::size_t batch;
};

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf resume;
  bool started = false;
  State state = State::kDone;
  const char* where = "";  // the barrier's file, or the fault
  int line = 0;
  std::vector<Copy> copies;
  std::size_t batches = 0;
  unsigned shuffles = 0;
};

std::deque<Fiber> fibers;
Fiber* current = nullptr;
jmp_buf scheduler;
const std::function<void()>* kernel = nullptr;
std::size_t shared_size = 0;
// A lane may reach the next shuffle before the others have read this one, but no further.
alignas(16) unsigned char published[2][kWarp * kMostPublished];

void pause(State state, const char* where = "", int line = 0) {
  current->state = state;
  current->where = where;
  current->line = line;
  if (_setjmp(current->resume) == 0) jump(scheduler, 1);
}

void require(bool condition, const char* fault) {
  if (!condition) pause(State::kFailed, fault);
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void fiber_main() {
  while (true) {
    current->shuffles = 0;
    (*kernel)();
    require(current->copies.empty(), "a thread ended without waiting for its copies");
    pause(State::kDone);
  }
}

void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
}

void resume(unsigned thread) {
  current = &fibers[thread];
  threadIdx = {thread, 0, 0};
  if (_setjmp(scheduler) != 0) return;
  if (current->started) jump(current->resume, 1);
  start(*current);
}

[[noreturn]] void fail(const std::string& fault) {
  fibers.clear();  // they are stuck in the middle of the kernel
  throw std::runtime_error(fault + " in block " + std::to_string(blockIdx.x));
}

std::string describe(unsigned thread) {
  const Fiber& fiber = fibers[thread];
  const std::string name = "thread " + std::to_string(thread);
  if (fiber.state == State::kDone) return name + " has ended";
  if (fiber.state == State::kAtShuffle) return name + " is at a shuffle";
  return name + " is at " + fiber.where + ":" + std::to_string(fiber.line);
}

void require_together(unsigned first, unsigned count, unsigned step) {
  const Fiber& leader = fibers[first];
  for (unsigned thread = first + step; thread < first + count; thread += step) {
    const Fiber& other = fibers[thread];
    if (other.state == leader.state && other.line == leader.line &&
        (other.where == leader.where || std::strcmp(other.where, leader.where) == 0)) {
      continue;
    }
    fail("divergent barrier: " + describe(first) + " but " + describe(thread));
  }
}

void run_warp(unsigned first, const std::vector<unsigned>& lanes) {
  do {
    for (const unsigned lane : lanes) {
      is_first_to_go_on = lane == lanes.front();
      resume(first + lane);
      if (current->state == State::kFailed) fail(current->where);
    }
    require_together(first, kWarp, 1);
  } while (current->state == State::kAtShuffle);
}

}  // namespace

Order::Order(const std::string& name)
    : reversed_(name == "reversed"), shuffled_(name == "shuffled") {
  if (!reversed_ && !shuffled_ && name != "forward") {
    throw std::invalid_argument("FREDHOLM_EMULATOR_ORDER is " + name +
                                "; it must be forward, reversed or shuffled");
  }
}

void Order::arrange(std::vector<unsigned>& items, unsigned count) {
  items.resize(count);
  std::iota(items.begin(), items.end(), 0U);
  if (reversed_) std::reverse(items.begin(), items.end());
  if (shuffled_) std::shuffle(items.begin(), items.end(), random_);
}

void run_block(unsigned threads, std::size_t shared_bytes, Order& order,
               const std::function<void()>& body) {
  if (threads % kWarp != 0) fail("the emulator runs only whole warps");
  if (fibers.size() < threads) fibers.resize(threads);
  std::vector<unsigned char> memory(shared_bytes + 2 * kMargin, kPoison);
  shared = memory.data() + kMargin;
  shared_size = shared_bytes;
  kernel = &body;

  std::vector<unsigned> warps;
  std::vector<unsigned> lanes;
  do {
    order.arrange(warps, threads / kWarp);
    order.arrange(lanes, kWarp);
    for (const unsigned warp : warps) run_warp(warp * kWarp, lanes);
    require_together(0, threads, kWarp);
  } while (current->state == State::kAtBarrier);

  static const std::vector<unsigned char> untouched(kMargin, kPoison);
  if (!std::equal(untouched.begin(), untouched.end(), memory.begin()) ||
      !std::equal(untouched.begin(), untouched.end(), memory.end() - kMargin)) {
    fail("a write outside shared memory");
  }
}

void barrier(const char* file, int line) { pause(State::kAtBarrier, file, line); }

void* meeting_place() { return published[current->shuffles++ % 2]; }

void await_warp() { pause(State::kAtShuffle); }

void require_whole_warp(unsigned mask, int lane) {
  require(mask == 0xffffffffU && lane >= 0 && lane < static_cast<int>(kWarp),
          "the emulator shuffles only whole warps");
}

void require_shared(const void* start, std::size_t bytes) {
  require(
      address(start) >= address(shared) && address(start) + bytes <= address(shared) + shared_size,
      "an access outside shared memory");
}

}  // namespace emulator

using emulator::current;

void __pipeline_memcpy_async(void* to, const void* from, std::size_t bytes) {
  using emulator::address;
  emulator::require((bytes == 4 || bytes == 8 || bytes == 16) &&
                        ((address(to) | address(from)) & (bytes - 1)) == 0,
                    "a misaligned copy");
  emulator::require_shared(to, bytes);
  std::memset(to, emulator::kPoison, bytes);
  current->copies.push_back({to, from, bytes, current->batches});
}

void __pipeline_commit() { ++current->batches; }

void __pipeline_wait_prior(std::size_t batches_left) {
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->batch + batches_left < current->batches; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  current->copies.erase(current->copies.begin(), copy);
}
