// The surroundings of one native call: its precision, where it runs, and its workspace.
#pragma once

#include "common/portable.h"

namespace fredholm {

// An array that Python owns. Its element type is the call's precision unless stated.
struct Array {
  void* data = nullptr;

  template <class T>
  [[nodiscard]] FH_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  FH_INLINE explicit operator bool() const { return data != nullptr; }
};

// An array of a function's values, which for kernels on tensor cores may hold bfloat16.
struct Values : Array {
  bool is_narrow = false;
};

// Tells the CPU kernels, on any of their threads, that the user wants the call to end.
struct Interrupt {
  bool (*poll)(void* state) = nullptr;
  void* state = nullptr;

  // Loops over pairs ask once per task, and then leave their results unfinished.
  bool operator()() const { return poll != nullptr && poll(state); }
  // Within a task that may be long, they ask after each step with a running count.
  [[nodiscard]] bool after(Index steps) const { return steps % 64 == 63 && (*this)(); }
};

// What a float call may round the factors of its matrix products to, in order to use tensor cores.
// Sums stay in float. In the order of PRECISIONS in ops/dispatch/precision.py.
enum class Precision : std::uint8_t { kFull, kTf32, kBfloat16, kFloat16 };

FH_INLINE bool is_half(Precision precision) {
  return precision == Precision::kBfloat16 || precision == Precision::kFloat16;
}

// A kernel takes all the workspace that it needs, then returns untouched if `!ready()`. Python
// allocates `used` bytes and calls again.
struct Context {
  bool is_double = false;
  int threads = 1;
  int device = 0;
  void* stream = nullptr;
  Precision precision = Precision::kFull;
  char* workspace = nullptr;
  Index capacity = 0;
  Index used = 0;
  Interrupt interrupted{};

  template <class T>
  FH_INLINE T* take(Index count) {
    const Index start = used;
    used += round_up(count * static_cast<Index>(sizeof(T)), 64);
    return ready() ? reinterpret_cast<T*>(workspace + start) : nullptr;
  }
  [[nodiscard]] FH_INLINE bool ready() const { return used <= capacity; }
};

}  // namespace fredholm

// Defines a back end's entry point for `Args` from its function template `kernel<T>(args,
// context)`.
// NOLINTBEGIN(bugprone-macro-parentheses): a template name takes none
#define FH_ENTRY(Args, kernel)                   \
  void run(const Args& args, Context& context) { \
    if (context.is_double) {                     \
      kernel<double>(args, context);             \
    } else {                                     \
      kernel<float>(args, context);              \
    }                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)
