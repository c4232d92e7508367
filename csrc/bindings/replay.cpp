// Starting a Recording, and repeating it.
#include <algorithm>
#include <vector>

#include "bindings/call.h"

namespace fredholm {
namespace {

// Scratch space and workspace are one allocation, once the steps' needs are known.
void replay(const Call& call, Recording& recording, std::vector<Array> arrays) {
  const auto& backend = std::get<std::string>(call);
  const auto& allocate = std::get<pybind11::function>(call);
  Context context = context_of(call);
  context.capacity = recording.workspace_bytes;
  pybind11::object scratch = pybind11::none();
  pybind11::object larger_workspace;
  if (const Index bytes = recording.scratch_bytes + context.capacity; bytes > 0) {
    scratch = allocate(bytes);
  }
  arrays.push_back(scratch.cast<Array>());
  context.workspace = arrays.back().as<char>() + recording.scratch_bytes;

  std::vector<void*> addresses;
  addresses.reserve(recording.places.size());
  for (const auto& [index, offset] : recording.places) {
    addresses.push_back(arrays.at(index).as<char>() + offset);
  }
  for (const Recording::Step& step : recording.steps) {
    context.precision = step.precision;
    context.used = 0;
    step.run(backend, context, &addresses.at(step.first_use));
    if (context.ready()) continue;
    recording.workspace_bytes = std::max(recording.workspace_bytes, context.used);
    larger_workspace = allocate(context.used);
    give_workspace(context, larger_workspace.cast<Array>());
    step.run(backend, context, &addresses.at(step.first_use));
  }
}

}  // namespace

void bind_replay(pybind11::module_& module) {
  pybind11::class_<Recording>(module, "_Recording", pybind11::module_local())
      .def_readonly("uses", &Recording::uses)
      .def_readonly("is_complete", &Recording::is_complete)
      .def_readwrite("places", &Recording::places)
      .def_readwrite("scratch_bytes", &Recording::scratch_bytes);
  module.def("start_recording", [](const Call& /*call*/) { return Recording{}; });
  module.def("replay", &replay);
}

}  // namespace fredholm
