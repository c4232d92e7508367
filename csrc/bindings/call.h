// From Python to a back end: tensors become pointers, and the kernel runs without the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "bindings/signals.h"
#include "integral/args.h"
#include "partition/args.h"
#include "solver/args.h"
#include "spectral/args.h"

// An Array is None, or anything with a data_ptr() method.
template <>
struct pybind11::detail::type_caster<fredholm::Array> {
  PYBIND11_TYPE_CASTER(fredholm::Array, const_name("Tensor | None"));

  bool load(handle source, bool /*convert*/) {
    value.data = source.is_none() ? nullptr : PyLong_AsVoidPtr(source.attr("data_ptr")().ptr());
    return PyErr_Occurred() == nullptr;
  }
};

namespace fredholm {

// The back end's name, is_double, threads, device, stream, Precision, and an allocator of bytes.
using Call = std::tuple<std::string, bool, int, int, std::uintptr_t, int, pybind11::function>;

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
#ifdef __x86_64__
  if (backend == "avx512") return avx512::run(args, context);
  if (backend == "avx2") return avx2::run(args, context);
#endif
  if (backend == "baseline" || backend == "neon") return baseline::run(args, context);
#endif
  throw std::invalid_argument("this build has no back end named " + backend);
}

template <class Args>
void invoke(const Call& call, const Args& args) {
  const auto& [backend, is_double, threads, device, stream, precision, allocate] = call;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives the stream as an integer
  Context context{is_double, threads, device, reinterpret_cast<void*>(stream)};
  context.precision = static_cast<Precision>(precision);
  Signals signals;
  context.interrupted = signals.interrupt();
  run_on(backend, args, context);
  if (context.ready()) return signals.raise_if_any();
  const pybind11::object workspace = allocate(context.used);
  context.workspace = workspace.cast<Array>().as<char>();
  context.capacity = context.used;
  context.used = 0;
  run_on(backend, args, context);
  signals.raise_if_any();
}

template <class Struct, class Fields>
Struct make(const Fields& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields);
}

void bind_integral(pybind11::module_& module);
void bind_partition(pybind11::module_& module);
void bind_solver(pybind11::module_& module);
void bind_spectral(pybind11::module_& module);

}  // namespace fredholm
