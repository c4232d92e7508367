// From Python to a back end: tensors become pointers, and the kernel runs without the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "bindings/recording.h"
#include "bindings/signals.h"
#include "integral/args.h"
#include "integral/attention_args.h"
#include "integral/formula_args.h"
#include "integral/nearest_args.h"
#include "mesh/args.h"
#include "partition/args.h"
#include "partition/slices_args.h"
#include "solver/args.h"
#include "spectral/args.h"
#include "spectral/gridding_args.h"
#include "spectral/sphere_args.h"
#include "summation/args.h"

// An Array is None, or anything with a data_ptr() method.
template <>
struct pybind11::detail::type_caster<fredholm::Array> {
  PYBIND11_TYPE_CASTER(fredholm::Array, const_name("Tensor | None"));

  bool load(handle source, bool /*convert*/) {
    value.data = source.is_none() ? nullptr : PyLong_AsVoidPtr(source.attr("data_ptr")().ptr());
    return PyErr_Occurred() == nullptr;
  }
};

template <>
struct pybind11::detail::type_caster<fredholm::Values> {
  PYBIND11_TYPE_CASTER(fredholm::Values, const_name("Tensor | None"));

  bool load(handle source, bool /*convert*/) {
    value = {source.cast<fredholm::Array>(),
             !source.is_none() && source.attr("itemsize").cast<int>() == 2};
    return true;
  }
};

namespace fredholm {

// The back end's name, is_double, threads, device, stream, Precision, an allocator of bytes, and
// None or the Recording that shall keep the call.
using Call = std::tuple<std::string, bool, int, int, std::uintptr_t, int, pybind11::function,
                        pybind11::object>;

using BlocksFields = std::tuple<Array, Array, Index>;
using TreeFields = std::tuple<Array, Index, int>;

inline Context context_of(const Call& call) {
  const auto& [backend, is_double, threads, device, stream, precision, allocate, recording] = call;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives the stream as an integer
  Context context{is_double, threads, device, reinterpret_cast<void*>(stream)};
  context.precision = static_cast<Precision>(precision);
  return context;
}

// Prepares the second run of a kernel that was not ready, with an array of `used` bytes.
inline void give_workspace(Context& context, Array bytes) {
  context.workspace = bytes.as<char>();
  context.capacity = context.used;
  context.used = 0;
}

template <class Args>
void run_on(const std::string& backend, [[maybe_unused]] const Args& args,
            [[maybe_unused]] Context& context) {
  const pybind11::gil_scoped_release release;
#ifdef FH_CUDA
  if constexpr (requires { cuda::run(args, context); }) {
    if (backend == "cuda") return cuda::run(args, context);
  }
#endif
#ifndef FH_EMULATE  // the emulator's module has no CPU kernels
#ifdef FH_WIDE_VECTORS
  if (backend == "avx512") return avx512::run(args, context);
  if (backend == "avx2") return avx2::run(args, context);
#endif
  if (backend == "baseline" || backend == "neon") return baseline::run(args, context);
#endif
  throw std::invalid_argument("this build has no back end named " + backend);
}

template <class Args>
void invoke(const Call& call, const Args& args) {
  const auto& backend = std::get<std::string>(call);
  Context context = context_of(call);
  if (const auto& recording = std::get<pybind11::object>(call); !recording.is_none()) {
    recording.cast<Recording&>().add(args, context.precision, run_on<Args>);
  }
  Signals signals;
  context.interrupted = signals.interrupt();
  run_on(backend, args, context);
  if (context.ready()) return signals.raise_if_any();
  const pybind11::object workspace = std::get<pybind11::function>(call)(context.used);
  give_workspace(context, workspace.cast<Array>());
  run_on(backend, args, context);
  signals.raise_if_any();
}

template <class Struct, class Fields>
Struct make(const Fields& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields);
}

void bind_integral(pybind11::module_& module);
void bind_mesh(pybind11::module_& module);
void bind_partition(pybind11::module_& module);
void bind_replay(pybind11::module_& module);
void bind_solver(pybind11::module_& module);
void bind_spectral(pybind11::module_& module);
void bind_summation(pybind11::module_& module);

}  // namespace fredholm
