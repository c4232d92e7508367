// How a generated kernel, which is a library of its own, reaches the emulator.
#pragma once

namespace emulator {

struct Hooks {
  const unsigned* thread;
  const unsigned* block;
  void* const* shared;
  void (*barrier)(const char* file, int line);
  void* (*meeting_place)();
  void (*await_warp)();
};

}  // namespace emulator
