// A sequence of native calls, kept so that one call from Python can repeat it on other arrays.
// ops/dispatch/replay.py decides which sequences may be repeated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "spectral/args.h"

namespace fredholm {

// The arrays of a kernel that change from call to call. Its others are a plan's constants.
struct Operands {
  std::vector<Array*> read, written;
};

inline Operands operands(Transform& a) { return {{&a.in}, {&a.out}}; }
inline Operands operands(Remap& a) { return {{&a.in}, {&a.out}}; }
inline Operands operands(Mix& a) { return {{&a.a.data, &a.b.data}, {&a.out}}; }
inline Operands operands(Layer& a) { return {{&a.u, &a.weight, &a.bias, &a.term}, {&a.out}}; }
inline Operands operands(Mlp& a) {
  return {{&a.u, &a.weight1, &a.bias1, &a.weight2, &a.bias2}, {&a.out}};
}
inline Operands operands(LayerBackward& a) {
  Layer& l = a.layer;
  return {{&l.u, &l.weight, &l.bias, &l.term, &l.out},
          {&a.grad_u, &a.grad_weight, &a.grad_bias, &a.grad_term}};
}
inline Operands operands(MlpBackward& a) {
  Mlp& m = a.mlp;
  return {{&m.u, &m.weight1, &m.bias1, &m.weight2, &m.bias2, &m.out},
          {&a.grad_u, &a.grad_weight1, &a.grad_bias1, &a.grad_weight2, &a.grad_bias2}};
}

struct Recording {
  // Runs on a back end, with one address for each of its uses.
  struct Step {
    std::function<void(const std::string&, Context&, void* const*)> run;
    std::size_t first_use = 0;
    Precision precision = Precision::kFull;
  };

  std::vector<Step> steps;
  // Every operand in the order of use: its address when recorded, and whether it was written.
  std::vector<std::pair<std::uintptr_t, bool>> uses;
  bool is_complete = true;  // false after a kernel that has no `operands`

  // Where a replay finds each use: in which of its arrays, and at which byte. After the arrays
  // that it is given comes its scratch space.
  std::vector<std::pair<std::size_t, Index>> places;
  Index scratch_bytes = 0;
  Index workspace_bytes = 0;  // the most that a step has asked for

  template <class Args, class Run>
  void add(Args args, Precision precision, Run run) {
    if constexpr (requires { operands(args); }) {
      const auto step = [args, run](const std::string& backend, Context& context,
                                    void* const* addresses) {
        Args moved = args;
        const Operands arrays = operands(moved);
        for (Array* array : arrays.read) array->data = *addresses++;
        for (Array* array : arrays.written) array->data = *addresses++;
        run(backend, moved, context);
      };
      steps.push_back({step, uses.size(), precision});
      const Operands arrays = operands(args);
      for (const Array* array : arrays.read) uses.emplace_back(address(array), false);
      for (const Array* array : arrays.written) uses.emplace_back(address(array), true);
    } else {
      is_complete = false;
    }
  }

 private:
  static std::uintptr_t address(const Array* array) {
    return reinterpret_cast<std::uintptr_t>(array->data);
  }
};

}  // namespace fredholm
