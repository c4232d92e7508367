// One block of a kernel, run on fibers.
#pragma once

#include <cstddef>
#include <functional>
#include <random>
#include <string>
#include <vector>

namespace emulator {

// The order in which blocks, warps and lanes take their turns.
class Order {
 public:
  // `name` is forward, reversed or shuffled. Throws std::invalid_argument otherwise.
  explicit Order(const std::string& name);

  // Fills `items` with 0 to count - 1.
  void arrange(std::vector<unsigned>& items, unsigned count);

 private:
  bool reversed_, shuffled_;
  std::minstd_rand random_;
};

// Runs `body` once for each thread, on fresh shared memory. Throws std::runtime_error on a fault.
void run_block(unsigned threads, std::size_t shared_bytes, Order& order,
               const std::function<void()>& body);

}  // namespace emulator
